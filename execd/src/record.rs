//! All that is kept of a job, in one file: a header and the log.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use ipc::jobs::{Exit, Info, Origin, Program, StdinState};
use serde::{Deserialize, Serialize};

use crate::log::{Cap, Extent, HEADER, Log, Stream};
use crate::strays::Mark;

/// Written after the header of a running job, so that its exit needs no new block.
const ROOM_FOR_EXIT: usize = 1024;

/// One line of JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub id: String,
    pub label: Option<String>,
    pub origin: Origin,
    /// Cut short, like the next two.
    pub program: Program,
    /// The file that is run.
    pub executable: String,
    pub directory: String,
    pub pid: Option<u32>,
    pub started_at: SystemTime,
    pub terminal: bool,
    pub stdin: StdinState,
    pub cap: Cap,
    pub mark: Mark,
    pub retention: Duration,
    pub is_undoable: bool,
    pub exit: Option<Exit>,
    pub ended_at: Option<SystemTime>,
    /// Its keeper still has processes or an exit to see to, and so holds a lock on the file.
    pub is_held: bool,
}

impl Header {
    /// `None` for a file that has no whole header.
    pub fn read(mut file: &File) -> Option<Self> {
        let mut line = Vec::new();
        file.seek(SeekFrom::Start(HEADER.start)).ok()?;
        BufReader::new(file.take(HEADER.end - HEADER.start)).read_until(b'\n', &mut line).ok()?;
        serde_json::from_slice(&line).ok()
    }

    pub fn expires_at(&self) -> Option<SystemTime> {
        self.ended_at.filter(|_| !self.is_held).map(|end| end + self.retention)
    }
}

pub struct Record {
    pub header: Header,
    pub log: Log,
    /// The disk had no room for it.
    pub is_in_memory: bool,
}

impl Record {
    pub fn read(file: File, is_in_memory: bool) -> Option<Self> {
        let (header, extent) = (Header::read(&file)?, Extent::read(&file).ok()?);
        Some(Self { log: Log::new(file, header.cap, extent), header, is_in_memory })
    }

    pub fn save_header(&self) -> io::Result<()> {
        let mut line = serde_json::to_vec(&self.header)?;
        let padding = if self.header.exit.is_none() { ROOM_FOR_EXIT } else { 0 };
        line.resize(line.len() + 1 + padding, b'\n');
        assert!(HEADER.start + line.len() as u64 <= HEADER.end, "a header's texts have limits");
        self.log.file().write_all_at(&line, HEADER.start)
    }

    /// Without its leftovers, which only its keeper knows.
    pub fn info(&self) -> Info {
        let Self { header, log, .. } = self;
        Info {
            id: header.id.clone(),
            label: header.label.clone(),
            program: header.program.clone(),
            pid: header.pid,
            started_at: header.started_at,
            terminal: header.terminal,
            stdin: header.stdin,
            last_seq: log.last_seq() + u64::from(header.exit.is_some()),
            whole_after: log.whole_after(),
            stdout_bytes: log.written_bytes(Stream::Stdout),
            stderr_bytes: log.written_bytes(Stream::Stderr),
            missing_stdout_bytes: log.missing_bytes(Stream::Stdout),
            missing_stderr_bytes: log.missing_bytes(Stream::Stderr),
            is_undoable: header.is_undoable,
            exit: header.exit.clone(),
            leftovers: Vec::new(),
        }
    }
}
