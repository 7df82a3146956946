//! The one log of all four processes. Writing to it never waits.

mod line;
mod pipe;
mod settings;
mod sink;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipc::log::{Level, Record};

pub use self::line::Levels;
use self::line::{Line, SUPERVISOR};
pub use self::pipe::Pipe;
pub use self::settings::LogSettings;
pub use self::sink::verify_files;
use self::sink::{Console, LogFiles, Queue, Sink};

const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    /// Each has its own thread, so a blocked terminal does not hold up the files.
    queues: Vec<Queue>,
    secret: Option<String>,
}

impl Log {
    /// Also takes this process's `tracing` events. `secret` is blanked wherever it turns up.
    pub fn start(settings: &LogSettings, secret: Option<&str>) -> anyhow::Result<Self> {
        let mut queues = vec![Queue::start(Console::new(settings.log_format))?];
        if settings.log_file.is_some() || settings.log_dir.is_some() {
            queues.push(Queue::start(LogFiles::open(settings)?)?);
        }
        // Blanking a very short secret would garble the log, and so give the secret away.
        let secret = secret.filter(|secret| secret.len() >= 8).map(str::to_owned);
        let log = Self(Arc::new(Shared { queues, secret }));
        let writer = log.clone();
        ipc::log::init(settings.log_level.of(SUPERVISOR), move || writer.clone());
        Ok(log)
    }

    /// `bytes` is one line in the form of [`ipc::log`], from a process that is not trusted.
    fn record(&self, source: &'static str, bytes: &[u8]) {
        let record = Record::parse(String::from_utf8_lossy(bytes).trim_end());
        let line = Arc::new(Line::new(source, record, self.0.secret.as_deref()));
        self.0.queues.iter().for_each(|queue| queue.push(&line));
    }

    pub fn reopen(&self) {
        self.0.queues.iter().for_each(Queue::reopen);
    }

    /// Gives the sinks a moment to write what is queued.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        self.0.queues.iter().for_each(|queue| queue.flush(deadline));
    }
}

/// For the supervisor's own events, which come one line to a call.
impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.record(SUPERVISOR, line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For a failure before the log has started.
pub fn report_early(settings: &LogSettings, use_files: bool, error: &anyhow::Error) {
    let line = Line::new(SUPERVISOR, Record::new(Level::Error, format!("{error:#}")), None);
    Console::new(settings.log_format).write(&line);
    if use_files && let Ok(mut files) = LogFiles::open(settings) {
        files.write(&line);
    }
}
