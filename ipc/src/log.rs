//! How log lines reach the supervisor: one event a line, after a syslog priority such as `<6>`.

use std::fmt;

use serde::{Deserialize, Serialize};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// The discriminants are syslog priorities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    Error = 3,
    Warn = 4,
    Info = 6,
    Debug = 7,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::Error, Self::Warn, Self::Info, Self::Debug];

    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }

    fn for_tracing(self) -> tracing::Level {
        match self {
            Self::Error => tracing::Level::ERROR,
            Self::Warn => tracing::Level::WARN,
            Self::Info => tracing::Level::INFO,
            Self::Debug => tracing::Level::DEBUG,
        }
    }
}

/// Sends this process's `tracing` events to `writer`.
pub fn init<W>(level: Level, writer: W)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    tracing_subscriber::fmt()
        .with_max_level(level.for_tracing())
        // Reporting a closed stderr would panic, and a keeper may outlive the supervisor.
        .log_internal_errors(false)
        .event_format(OneLine)
        .with_writer(writer)
        .init();
}

/// A line without a priority came from the runtime or the C library, and is an error.
pub fn parse(line: &str) -> (Level, &str) {
    let prefixed = |level: Level| {
        let priority = char::from(b'0' + level as u8);
        Some((level, line.strip_prefix('<')?.strip_prefix(priority)?.strip_prefix('>')?))
    };
    Level::ALL.into_iter().find_map(prefixed).unwrap_or((Level::Error, line))
}

struct OneLine;

impl<S, N> FormatEvent<S, N> for OneLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = Level::ALL.into_iter().find(|l| l.for_tracing() == *event.metadata().level());
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(line, "<{}>{}", level.unwrap_or(Level::Debug) as u8, text.replace('\n', "\\n"))
    }
}
