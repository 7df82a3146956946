//! Where log lines go, each place behind a bounded queue.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::Context;
use ipc::log::{Level, Record};

use super::line::{Format, Line, SOURCES, SUPERVISOR};
use super::settings::LogSettings;
use crate::{capabilities, paths};

const MAX_QUEUED_BYTES: usize = 1 << 20;
const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

pub trait Sink: Send + 'static {
    fn write(&mut self, line: &Line);
    fn reopen(&mut self) {}
}

enum Task {
    Write(Arc<Line>),
    Reopen,
    Acknowledge(mpsc::Sender<()>),
}

pub struct Queue {
    tasks: mpsc::Sender<Task>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    dropped_lines: AtomicUsize,
}

impl Queue {
    pub fn start(mut sink: impl Sink) -> io::Result<Self> {
        let (tasks, queued) = mpsc::channel();
        let queue = Self { tasks, backlog: Arc::default() };
        let backlog = queue.backlog.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            if let Err(error) = capabilities::limit_log_thread() {
                tracing::warn!("the log's thread keeps its capabilities: {error:#}");
            }
            for task in queued {
                match task {
                    Task::Write(line) => backlog.write(&line, &mut sink),
                    Task::Reopen => sink.reopen(),
                    Task::Acknowledge(done) => drop(done),
                }
            }
        })?;
        Ok(queue)
    }

    pub fn push(&self, line: &Arc<Line>) {
        if self.backlog.bytes.load(Relaxed) > MAX_QUEUED_BYTES {
            self.backlog.dropped_lines.fetch_add(1, Relaxed);
        } else {
            self.backlog.bytes.fetch_add(line.weight(), Relaxed);
            let _ = self.tasks.send(Task::Write(line.clone()));
        }
    }

    pub fn reopen(&self) {
        let _ = self.tasks.send(Task::Reopen);
    }

    pub fn flush(&self, deadline: Instant) {
        let (done, acknowledged) = mpsc::channel();
        let _ = self.tasks.send(Task::Acknowledge(done));
        let _ = acknowledged.recv_timeout(deadline - Instant::now());
    }
}

impl Backlog {
    fn write(&self, line: &Line, sink: &mut impl Sink) {
        sink.write(line);
        let caught_up = self.bytes.fetch_sub(line.weight(), Relaxed) == line.weight();
        if caught_up && let dropped @ 1.. = self.dropped_lines.swap(0, Relaxed) {
            let message = format!("dropped {dropped} log lines while their reader was behind");
            sink.write(&Line::new(SUPERVISOR, Record::new(Level::Warn, message), None));
        }
    }
}

/// Standard output and error, or the journal if they lead there.
pub struct Console {
    format: Format,
    journal: Option<UnixDatagram>,
}

impl Console {
    pub fn new(format: Format) -> Self {
        let stream = rustix::fs::fstat(io::stdout()).map(|s| format!("{}:{}", s.st_dev, s.st_ino));
        let is_journal = stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream));
        Self { format, journal: is_journal.then(UnixDatagram::unbound).and_then(Result::ok) }
    }
}

impl Sink for Console {
    fn write(&mut self, line: &Line) {
        if let Some(journal) = &self.journal
            && journal.send_to(line.journal_entry().as_bytes(), JOURNAL_SOCKET).is_ok()
        {
            return;
        }
        let text = line.render(self.format);
        let _ = match line.level {
            Level::Error | Level::Warn => io::stderr().write_all(text.as_bytes()),
            Level::Info | Level::Debug => io::stdout().write_all(text.as_bytes()),
        };
    }
}

/// `LOG_FILE`, and the files of `LOG_DIR`.
pub struct LogFiles {
    format: Format,
    files: Vec<LogFile>,
}

struct LogFile {
    /// `None` takes every process's lines.
    source: Option<&'static str>,
    path: PathBuf,
    file: File,
}

/// Each file's setting, the process whose lines it takes, and its path.
fn file_paths(
    settings: &LogSettings,
) -> impl Iterator<Item = (&'static str, Option<&'static str>, PathBuf)> {
    let shared = settings.log_file.iter().map(|path| ("LOG_FILE", None, path.clone()));
    shared.chain(settings.log_dir.iter().flat_map(|directory| {
        SOURCES.map(|name| ("LOG_DIR", Some(name), directory.join(format!("{name}.log"))))
    }))
}

/// Changes nothing.
pub fn verify_files(settings: &LogSettings) -> anyhow::Result<()> {
    file_paths(settings).try_for_each(|(setting, _, path)| paths::ensure_file(setting, &path))
}

impl LogFiles {
    pub fn open(settings: &LogSettings) -> anyhow::Result<Self> {
        verify_files(settings)?;
        let files = file_paths(settings).map(|(setting, source, path)| {
            let file = append(&path).with_context(|| format!("{setting}: cannot open {path:?}"))?;
            Ok(LogFile { source, path, file })
        });
        Ok(Self { format: settings.log_format, files: files.collect::<anyhow::Result<_>>()? })
    }
}

impl Sink for LogFiles {
    fn write(&mut self, line: &Line) {
        let text = line.render(self.format);
        for log in self.files.iter_mut().filter(|log| log.source.is_none_or(|s| s == line.source)) {
            let _ = log.file.write_all(text.as_bytes());
        }
    }

    fn reopen(&mut self) {
        for log in &mut self.files {
            match append(&log.path) {
                Ok(file) => log.file = file,
                Err(error) => tracing::error!("cannot reopen {:?}: {error}", log.path),
            }
        }
    }
}

fn append(path: &Path) -> io::Result<File> {
    paths::ensure_no_planted_link(path)?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().append(true).create(true).mode(0o640).open(path)
}
