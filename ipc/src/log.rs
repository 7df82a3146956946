//! How log lines reach the supervisor: one event a line.
//!
//! A line is a syslog priority such as `<6>`, the message, and for each field a tab and `name=JSON`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// Keepers share one pipe, on which only this much is written in one piece.
const MAX_LINE_BYTES: usize = libc::PIPE_BUF;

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

/// What one line says.
#[derive(Debug, PartialEq)]
pub struct Record {
    pub level: Level,
    pub message: String,
    pub fields: Vec<(String, Value)>,
}

impl Record {
    pub fn new(level: Level, message: impl Into<String>) -> Self {
        Self { level, message: message.into(), fields: Vec::new() }
    }

    /// A line in another form came from the runtime or the C library, and is an error.
    pub fn parse(line: &str) -> Self {
        let field = |text: &str| {
            let (name, json) = text.split_once('=')?;
            Some((name.to_owned(), serde_json::from_str(json).ok()?))
        };
        let at_level = |level: Level| {
            let priority = char::from(b'0' + level as u8);
            let rest = line.strip_prefix('<')?.strip_prefix(priority)?.strip_prefix('>')?;
            let mut parts = rest.split('\t');
            let message = parts.next()?.to_owned();
            Some(Self { level, message, fields: parts.map(field).collect::<Option<_>>()? })
        };
        Level::ALL.into_iter().find_map(at_level).unwrap_or_else(|| Self::new(Level::Error, line))
    }

    /// Cuts the longest texts until the line fits, so that no field is lost to another's length.
    fn into_line(mut self) -> String {
        let mut room = MAX_LINE_BYTES;
        loop {
            let values = self.fields.iter_mut().filter_map(|(_, value)| match value {
                Value::String(text) => Some(text),
                _ => None,
            });
            for text in values.chain([&mut self.message]).filter(|text| text.len() > room) {
                text.truncate(text.floor_char_boundary(room));
                text.push('…');
            }
            let message = self.message.replace('\n', "\\n").replace('\t', "\\t");
            let mut line = format!("<{}>{message}", self.level as u8);
            line.extend(self.fields.iter().map(|(name, value)| format!("\t{name}={value}")));
            line.push('\n');
            if line.len() <= MAX_LINE_BYTES || room == 0 {
                return line;
            }
            room = room * 7 / 8;
        }
    }

    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(text)) if self.message.is_empty() => self.message = text,
            (name, value) => self.fields.push((name.to_owned(), value)),
        }
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, value);
    }
}

struct OneLine;

impl<S, N> FormatEvent<S, N> for OneLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = Level::ALL.into_iter().find(|l| l.for_tracing() == *event.metadata().level());
        let mut record = Record::new(level.unwrap_or(Level::Debug), "");
        event.record(&mut record);
        line.write_str(&record.into_line())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::sync::Arc;

    use serde_json::json;

    use super::*;

    fn line_of(event: impl FnOnce()) -> String {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let subscriber =
            tracing_subscriber::fmt().event_format(OneLine).with_writer(Arc::new(writer));
        tracing::subscriber::with_default(subscriber.finish(), event);
        let mut line = String::new();
        reader.read_to_string(&mut line).unwrap();
        line.strip_suffix('\n').filter(|line| !line.contains('\n')).unwrap().to_owned()
    }

    #[test]
    fn fields_keep_their_types_and_text_stays_text() {
        let text = "a\tb=1\n<3>\"c\"";
        let line = line_of(|| tracing::warn!(id = text, exit = -1, ok = true, "saw {text}"));
        let record = Record::parse(&line);
        assert_eq!((record.level, &*record.message), (Level::Warn, r#"saw a\tb=1\n<3>"c""#));
        let fields = [("id", json!(text)), ("exit", json!(-1)), ("ok", json!(true))];
        assert_eq!(record.fields, fields.map(|(name, value)| (name.to_owned(), value)));
    }

    #[test]
    fn a_long_text_is_cut_and_the_other_fields_stay() {
        let line = line_of(|| tracing::info!(source = "é\n".repeat(1 << 20), id = "j1", "started"));
        assert!((MAX_LINE_BYTES / 2..MAX_LINE_BYTES).contains(&line.len()));
        let Record { message, fields, .. } = Record::parse(&line);
        assert!(message == "started" && fields[0].1.as_str().unwrap().ends_with('…'));
        assert_eq!(fields[1].1, "j1");
    }
}
