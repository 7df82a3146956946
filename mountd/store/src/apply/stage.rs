//! Puts together every file of a plan, and checks that it fits, before the tree changes.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ipc::workspace::{CHUNK_BYTES, ErrorKind, Hash, SessionId};
use rustix::fs::{OFlags, Timespec};
use rustix::io::Errno;

use super::editor::{MAX_SINGLE_SYNCS, check_way};
use crate::error::{Context, Error, Result};
use crate::hashing::ZEROS;
use crate::path;
use crate::staging::Staged;
use crate::step::Step;
use crate::table::{Origin, Rev, Table};
use crate::tree::{Handle, KEEP_TIME, now, time_from_ms};
use crate::txn::Txn;
use crate::version::{Content, Version};

/// Gives a path the form that it has in a message.
pub type Show<'a> = &'a dyn Fn(&str) -> String;

/// Reads a chunk. False if it is missing.
pub type Source<'a> = &'a mut dyn FnMut(&Txn, &Hash, &mut Vec<u8>) -> Result<bool>;

/// For each step, what it puts in place. A file has nothing if only its mode changes.
pub fn stage(
    txn: &Txn,
    session: SessionId,
    steps: &[Step],
    source: Source,
    show: Show,
) -> Result<Vec<Option<Arc<Staged>>>> {
    let (mut buffer, mut clock) = (Vec::new(), Clock::new(txn, steps));
    let (mut changed, mut used, mut files) = (HashSet::new(), HashSet::new(), Vec::new());
    let mut stage_one = |step: &Step, is_first: bool| -> Result<Option<Arc<Staged>>> {
        let (staged, node, time) = match &step.version {
            Version::Symlink { target } => {
                let (staged, link) = txn.files.staging.create_symlink(target)?;
                (Arc::new(staged), link, time_from_ms(step.mtime_ms))
            }
            Version::File { mode, content } => {
                let old = txn.index.get(&step.path)?.filter(|row| !row.version.is_deleted());
                let has_bytes =
                    old.as_ref().is_some_and(|row| row.version.content() == Some(content));
                if is_first && has_bytes && is_only_name(&txn.files.tree, &step.path) {
                    return Ok(None);
                }
                let upload = txn.files.objects.uploaded_file(session, content);
                let upload = upload.filter(|_| !content.hashes.contains(&ZEROS));
                let (staged, file) = match upload.filter(|it| used.insert(Arc::as_ptr(it))) {
                    Some(staged) => (staged.clone(), staged.dir().open_file(&staged.name)?.0),
                    None => {
                        let (staged, file) = txn.files.staging.create_file("")?;
                        let read = |hash: &_, buffer: &mut _| source(txn, hash, buffer);
                        write_content(&file, content, &mut buffer, read, || show(&step.path))?;
                        (Arc::new(staged), file)
                    }
                };
                file.set_mode(*mode)?;
                (staged, file, clock.time(step, old.is_some()))
            }
            _ => return Ok(None),
        };
        node.set_times(KEEP_TIME, time)?;
        let is_file = step.version.content().is_some();
        files.extend((is_file && files.len() <= MAX_SINGLE_SYNCS).then_some(node));
        Ok(Some(staged))
    };
    let staged = steps.iter().map(|step| {
        stage_one(step, changed.insert(&step.path))
            .context(|| format!("cannot stage {:?}", show(&step.path)))
    });
    let staged: Vec<_> = staged.collect::<Result<_>>()?;
    match staged.iter().flatten().next().filter(|_| txn.is_durable) {
        Some(any) if files.len() > MAX_SINGLE_SYNCS => rustix::fs::syncfs(any.dir())?,
        Some(any) => files.iter().chain([any.dir()]).try_for_each(Handle::sync)?,
        None => {}
    }
    check_room(&txn.files.tree, steps, show)?;
    check_index_room(&txn.files.state, steps)?;
    Ok(staged)
}

/// A build tool overlooks a change that is older than its last output, so such a file gets the
/// present time. The order among the host's times is kept, as is that of local steps.
struct Clock {
    now: Timespec,
    written_ms: i64,
    times: Vec<i64>,
}

impl Clock {
    fn new(txn: &Txn, steps: &[Step]) -> Self {
        let times = BTreeSet::from_iter(steps.iter().map(|step| step.mtime_ms));
        // Writes under ignored paths go unseen, and commands have run once a host has fetched.
        let ledger = &txn.index.ledger;
        let is_blind = !ledger.ignore.is_empty() && ledger.seen_rev > Rev::START;
        let written_ms = if is_blind { i64::MAX } else { ledger.written_ms };
        Self { now: now(), written_ms, times: Vec::from_iter(times) }
    }

    fn time(&mut self, step: &Step, is_replacing: bool) -> Timespec {
        let Step { origin, mtime_ms, .. } = *step;
        if origin == Origin::Local {
            self.now += Timespec { tv_sec: 0, tv_nsec: 1 };
            return self.now;
        }
        let given = time_from_ms(mtime_ms);
        if given > self.now || !(is_replacing || mtime_ms <= self.written_ms) {
            return given;
        }
        let rank = self.times.partition_point(|&other| other < mtime_ms);
        self.now + Timespec { tv_sec: 0, tv_nsec: rank as i64 }
    }
}

/// Changing the mode of any other file would change more than was asked for.
fn is_only_name(tree: &Handle, path: &str) -> bool {
    let stat = tree.reach(path, OFlags::PATH).and_then(|file| file.stat());
    let own_group = rustix::process::getegid().as_raw();
    stat.is_ok_and(|stat| stat.links == 1 && stat.is_own() && stat.gid == own_group)
}

/// New directories and names take room too, and a plan must not be refused half-way.
fn check_room(tree: &Handle, steps: &[Step], show: Show) -> Result<()> {
    let (mut parents, mut dirs, mut name_bytes) = (HashSet::new(), 0, 0);
    for step in steps.iter().filter(|step| !step.version.is_deleted()) {
        let (parent, name) = path::split(&step.path);
        let is_new_dir = step.version.is_dir() && tree.open_dir(&step.path).is_err();
        if (is_new_dir || !step.version.is_dir()) && parents.insert(parent) {
            check_way(tree, &step.path).context(|| {
                format!(
                    "cannot apply {:?}: the workspace user may not write there",
                    show(&step.path)
                )
            })?;
        }
        if is_new_dir {
            dirs += u64::from(parents.insert(&step.path));
        }
        name_bytes += 2 * (name.len() as u64 + 16);
    }
    let room = rustix::fs::fstatvfs(tree)?;
    // A filesystem that reports no total has no fixed limit.
    let lacks_blocks =
        room.f_blocks > 0 && room.f_bavail < dirs + name_bytes.div_ceil(room.f_frsize.max(1));
    if lacks_blocks || (room.f_files > 0 && room.f_favail < dirs) {
        return Err(Errno::NOSPC).context(|| "the workspace has no room for the push");
    }
    Ok(())
}

/// Without room to record them, applied steps would keep every later transaction from committing.
fn check_index_room(state: &Handle, steps: &[Step]) -> Result<()> {
    let chunks = |step: &Step| step.version.content().map_or(0, |content| content.hashes.len());
    // The intent, and then each row with its keys, in the log and in the file.
    let needed: usize =
        steps.iter().map(|step| 512 + 5 * step.path.len() + 192 * chunks(step)).sum();
    let room = rustix::fs::fstatvfs(state)?;
    if room.f_blocks > 0 && room.f_bavail * room.f_frsize < needed as u64 {
        return Err(Errno::NOSPC).context(|| "the index has no room for the push");
    }
    Ok(())
}

fn write_content(
    file: &Handle,
    content: &Content,
    buffer: &mut Vec<u8>,
    mut read: impl FnMut(&Hash, &mut Vec<u8>) -> Result<bool>,
    shown: impl Fn() -> String,
) -> Result<()> {
    let mut ends_in_a_hole = false;
    for (position, chunk) in content.chunks().enumerate() {
        ends_in_a_hole = chunk.size as usize == CHUNK_BYTES && chunk.hash == *ZEROS;
        if ends_in_a_hole {
            continue;
        }
        let problem = match read(&chunk.hash, buffer)? {
            true if buffer.len() == chunk.size as usize => {
                file.write_all_at(buffer, content.span(position).start)?;
                continue;
            }
            true => format!("has {} bytes, not {}", buffer.len(), chunk.size),
            false => "is missing".to_owned(),
        };
        let (path, hash) = (shown(), hex::encode(chunk.hash.0));
        let message = format!("cannot apply {path:?}: object {hash} {problem}");
        return Err(Error::refusal(ErrorKind::MissingChunk, message, Some(&path)));
    }
    if ends_in_a_hole {
        rustix::fs::ftruncate(file, content.size)?;
    }
    Ok(())
}
