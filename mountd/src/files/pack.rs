//! A directory as a tar stream.

use std::io;
use std::os::unix::net::UnixStream;

use ipc::workspace::Filter;
use rustix::fs::FileType;
use store::tree::{Handle, Stat, present};
use store::{Context, Result, Store};
use tarball::{Entry, Kind, Writer};

use super::caller::Reading;
use super::node::PIECE_BYTES;
use super::refusal::worded;
use super::walk::{Node, Walk};

pub struct Packing<'a> {
    top: (&'a str, Stat),
    walk: Walk<'a>,
}

impl<'a> Packing<'a> {
    pub fn new(store: &'a Store, path: &'a str) -> Result<Self> {
        let tree = &store.files.tree;
        let walk = Walk::new(tree, path, &Filter::default(), true)?;
        Ok(Self { top: (path, tree.open_dir(path)?.stat()?), walk })
    }

    /// What is removed meanwhile is left out. What cannot be read ends the stream.
    pub fn send_to(self, socket: UnixStream) -> Result<()> {
        let Self { top: (top, stat), walk } = self;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, PIECE_BYTES)?;
        let mut writer = Writer::new(socket);
        writer.add(&entry(&[], Kind::Dir, &stat), io::empty())?;
        let prefix = if top.is_empty() { 0 } else { top.len() + 1 };
        for node in walk.filter_map(Result::transpose) {
            let opened = node.and_then(|node| {
                let opened = present(open(&node, &node.path[prefix..]));
                opened.context(|| format!("at {:?}", String::from_utf8_lossy(&node.path)))
            });
            match worded("archive", top, opened) {
                Ok(Some((entry, Some(file)))) => writer
                    .add(&entry, Reading(&file, None))
                    .context(|| format!("at {:?}", String::from_utf8_lossy(&entry.path)))?,
                Ok(Some((entry, None))) => writer.add(&entry, io::empty())?,
                Ok(None) => {}
                Err(error) => {
                    writer.fail(&error.to_string())?;
                    return Err(error);
                }
            }
        }
        Ok(writer.finish().map(drop)?)
    }
}

fn open(node: &Node, path: &[u8]) -> rustix::io::Result<(Entry, Option<Handle>)> {
    let (dir, name) = (&node.dir, node.name());
    if node.kind == FileType::RegularFile {
        let (file, stat) = dir.open_file(name)?;
        return Ok((entry(path, Kind::File { size: stat.size }, &stat), Some(file)));
    }
    let stat = dir.with_mode_lifted(|| dir.stat_child(name))?;
    let kind = match stat.kind {
        FileType::Directory => Kind::Dir,
        FileType::Symlink => {
            Kind::Symlink { target: dir.with_mode_lifted(|| dir.read_link(name))? }
        }
        FileType::Fifo => Kind::Special,
        // As tar does, which has no entry for a socket.
        _ => return Err(rustix::io::Errno::NOENT),
    };
    Ok((entry(path, kind, &stat), None))
}

fn entry(path: &[u8], kind: Kind, stat: &Stat) -> Entry {
    Entry { path: path.into(), kind, mode: stat.mode, mtime_ms: stat.mtime_ms() }
}
