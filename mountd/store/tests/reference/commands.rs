//! What commands do to the tree, with the marks that a mount would leave.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use store::marks::Mark;
use store::{Files, path};

use crate::tree::{Run, any_length, any_mode, any_path, any_run};

#[derive(Clone, Debug)]
pub enum Command {
    Write { offset: usize, run: Run },
    Truncate(usize),
    MakeDir,
    Symlink(&'static str),
    Chmod(u32),
    Remove,
    Rename(&'static str),
    Link(&'static str),
}

pub fn any_command() -> impl Strategy<Value = (&'static str, Command)> {
    let command = prop_oneof![
        5 => (any_length(), any_run()).prop_map(|(offset, run)| Command::Write { offset, run }),
        1 => any_length().prop_map(Command::Truncate),
        3 => Just(Command::MakeDir),
        1 => any_path().prop_map(Command::Symlink),
        1 => any_mode().prop_map(Command::Chmod),
        2 => Just(Command::Remove),
        2 => any_path().prop_map(Command::Rename),
        1 => any_path().prop_map(Command::Link),
    ];
    (any_path(), command)
}

/// An error is the command's own, such as a missing parent. No symlink is followed.
pub fn run(files: &Arc<Files>, root: &Path, path: &str, command: &Command) -> std::io::Result<()> {
    let locate = |path| files.tree.open_dir(path::split(path).0).map(|_| root.join(path));
    let (at, stat) = (locate(path)?, || files.tree.open(path, rustix::fs::OFlags::PATH)?.stat());
    let mark = |path: &str, mark| files.changes.note(|marks| marks.mark_path(path.into(), mark));
    let write = |bytes, change: &dyn Fn(File) -> std::io::Result<()>| {
        if stat().is_err() {
            File::create(&at)?;
            let inode = stat()?.inode;
            files.changes.note(|marks| marks.mark_inode(inode, 0..u64::MAX));
        }
        let mut writing = files.begin_write(files.tree.open_file(path)?.1.inode, bytes);
        writing.save();
        change(File::options().write(true).open(&at)?)?;
        writing.end();
        mark(path, Mark::ENTRY);
        Ok(())
    };
    match *command {
        Command::Write { offset, run: (byte, length) } => {
            let bytes = offset as u64..(offset + length) as u64;
            return write(bytes, &|file| file.write_all_at(&vec![byte; length], offset as u64));
        }
        Command::Truncate(size) => {
            return write(size as u64..u64::MAX, &|file| file.set_len(size as u64));
        }
        Command::Chmod(_) if at.is_symlink() => return Ok(()),
        Command::Chmod(mode) => {
            fs::set_permissions(&at, Permissions::from_mode(mode))?;
            let inode = stat()?.inode;
            files.changes.note(|marks| marks.mark_inode(inode, 0..0));
        }
        Command::MakeDir => fs::create_dir(&at)?,
        Command::Symlink(target) => symlink(target, &at)?,
        Command::Remove if stat()?.is_dir() => fs::remove_dir_all(&at)?,
        Command::Remove => fs::remove_file(&at)?,
        Command::Rename(to) => fs::rename(&at, locate(to)?).map(|()| mark(to, Mark::SUBTREE))?,
        Command::Link(to) => fs::hard_link(&at, locate(to)?).map(|()| mark(to, Mark::ENTRY))?,
    }
    mark(path, Mark::SUBTREE);
    Ok(())
}
