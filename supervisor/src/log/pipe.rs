//! A worker's standard output and error, which outlast its processes.

use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use super::Log;

/// The rest of a longer line is dropped.
const MAX_LINE_BYTES: usize = 16 << 10;
const PIPE_BYTES: usize = 64 << 10;

pub struct Pipe {
    source: &'static str,
    log: Log,
    reader: PipeReader,
    writer: PipeWriter,
    unfinished: Vec<u8>,
}

impl Pipe {
    pub fn new(source: &'static str, log: &Log) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        Ok(Self { source, log: log.clone(), reader, writer, unfinished: Vec::new() })
    }

    pub fn writer(&self) -> &PipeWriter {
        &self.writer
    }

    /// Logs the whole lines that the pipe holds.
    pub fn relay(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); PIPE_BYTES];
        // One read takes all that a pipe holds.
        let Ok((bytes, _)) = rustix::io::read(&self.reader, &mut buffer) else { return };
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = MAX_LINE_BYTES - self.unfinished.len();
            self.unfinished.extend(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    /// Logs a dead process's last words too.
    pub fn relay_unfinished(&mut self) {
        self.relay();
        self.end_line();
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.unfinished);
        if !line.trim_ascii().is_empty() {
            self.log.record(self.source, &line);
        }
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
