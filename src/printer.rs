//! Writes a job's output on another thread, since its reader may block for any time.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use hyper::body::Bytes;
use rpcd::api::Stream;

pub struct Printer {
    /// Files, because standard output would search every write for its last line.
    files: Arc<[File; 2]>,
    queue: Vec<(Stream, Bytes)>,
    queued_bytes: usize,
}

impl Printer {
    pub fn new() -> io::Result<Self> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?.into();
        let stderr = io::stderr().as_fd().try_clone_to_owned()?.into();
        Ok(Self { files: Arc::new([stdout, stderr]), queue: Vec::new(), queued_bytes: 0 })
    }

    pub fn queue(&mut self, stream: Stream, bytes: Bytes) {
        self.queued_bytes += bytes.len() + size_of::<(Stream, Bytes)>();
        self.queue.push((stream, bytes));
    }

    /// With what it takes to keep them.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// Starts to write all that is queued. One print has to end before the next begins.
    pub fn print(&mut self) -> impl Future<Output = io::Result<()>> + use<> {
        let (files, queue) = (self.files.clone(), std::mem::take(&mut self.queue));
        self.queued_bytes = 0;
        let write = move || {
            queue.chunk_by(|one, other| one.0 == other.0).try_for_each(|run| {
                let mut file = BufWriter::new(&files[usize::from(run[0].0 == Stream::Stderr)]);
                run.iter().try_for_each(|(_, bytes)| file.write_all(bytes))?;
                file.flush()
            })
        };
        let written = tokio::task::spawn_blocking(write);
        async { written.await? }
    }
}
