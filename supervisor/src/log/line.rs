//! A log line, and the settings that shape and select it.

use std::time::SystemTime;

use ipc::log::{Level, Record};
use serde_json::Value;

pub const SUPERVISOR: &str = "supervisor";
pub const SOURCES: [&str; 4] = [SUPERVISOR, "mountd", "execd", "rpcd"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// One level for each of [`SOURCES`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Levels([Level; 4]);

impl Default for Levels {
    fn default() -> Self {
        Self([Level::Info; 4])
    }
}

impl Levels {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const USAGE: &str = "must be error, warn, info or debug, alone or after supervisor=, \
                             mountd=, execd= or rpcd=, as in warn,rpcd=debug";
        // An image may set this variable for its own programs, in their words.
        let level = |name: &str| match name.trim() {
            "off" | "none" | "silent" | "fatal" | "critical" | "crit" | "err" => Ok(Level::Error),
            "warning" => Ok(Level::Warn),
            "notice" | "information" | "http" => Ok(Level::Info),
            "trace" | "verbose" | "silly" | "all" => Ok(Level::Debug),
            name => Level::ALL.into_iter().find(|level| level.name() == name).ok_or(USAGE),
        };
        let (mut default, mut own) = (Level::Info, [None; 4]);
        for item in text.to_lowercase().split(',').filter(|item| !item.trim().is_empty()) {
            match item.split_once('=') {
                Some((source, name)) => {
                    own[index(source.trim()).ok_or(USAGE)?] = Some(level(name)?)
                }
                None => default = level(item)?,
            }
        }
        Ok(Self(own.map(|level| level.unwrap_or(default))))
    }

    pub fn of(&self, source: &str) -> Level {
        index(source).map_or(Level::Info, |index| self.0[index])
    }
}

fn index(source: &str) -> Option<usize> {
    SOURCES.iter().position(|&known| known == source)
}

/// The keys that every line has, and no field may take.
const OWN_KEYS: [&str; 4] = ["time", "level", "worker", "message"];
/// With its prefixes, a name stays within journald's 64 bytes.
const MAX_NAME_CHARS: usize = 40;
const MAX_FIELDS: usize = 32;

pub struct Line {
    time: SystemTime,
    pub level: Level,
    pub source: &'static str,
    /// Free of control characters, so it can neither forge a line nor drive a terminal.
    message: String,
    /// Names are unique, and of `a-z`, `0-9` and `_`. Values are strings, numbers or booleans.
    fields: Vec<(String, Value)>,
}

impl Line {
    /// `record` is not trusted. `secret` is blanked wherever it turns up.
    pub fn new(source: &'static str, record: Record, secret: Option<&str>) -> Self {
        let blank = |text: String| secret.map_or(text.clone(), |s| text.replace(s, "[secret]"));
        let mut fields: Vec<(String, Value)> = Vec::new();
        for (name, value) in record.fields.into_iter().take(MAX_FIELDS) {
            let name = field_name(&name);
            let value = match value {
                Value::Number(_) | Value::Bool(_) => value,
                Value::String(text) => blank(text).into(),
                other => blank(other.to_string()).into(),
            };
            if fields.iter().all(|(taken, _)| *taken != name) {
                fields.push((name, value));
            }
        }
        let message = escape_controls(&blank(record.message));
        Self { time: SystemTime::now(), level: record.level, source, message, fields }
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        let of_field = |field: &(String, Value)| {
            size_of_val(field) + field.0.len() + field.1.as_str().map_or(0, str::len)
        };
        size_of::<Self>() + self.message.len() + self.fields.iter().map(of_field).sum::<usize>()
    }

    pub fn render(&self, format: Format) -> String {
        let time = humantime::format_rfc3339_millis(self.time);
        let (level, worker) = (self.level.name(), self.source);
        match format {
            Format::Text => format!("{time} [{level}] {}\n", self.text()),
            Format::Json => {
                let message = Value::from(self.message.as_str());
                let fields = self.each_field(|name, value| format!(",\"{name}\":{value}"));
                format!(
                    "{{\"time\":\"{time}\",\"level\":\"{level}\",\"worker\":\"{worker}\",\
                     \"message\":{message}{fields}}}\n"
                )
            }
        }
    }

    /// In journald's native protocol. The prefix keeps fields apart from those that mean something to it.
    pub fn journal_entry(&self) -> String {
        let fields = self.each_field(|name, value| {
            let value = value.as_str().map_or_else(|| value.to_string(), escape_controls);
            format!("COMPUTERD_{}={value}\n", name.to_uppercase())
        });
        let (priority, worker, text) = (self.level as u8, self.source, self.text());
        format!(
            "PRIORITY={priority}\nSYSLOG_IDENTIFIER=computerd\nWORKER={worker}\nMESSAGE={text}\n{fields}"
        )
    }

    fn text(&self) -> String {
        let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, '"' | '=' | '\\');
        let fields = self.each_field(|name, value| match value.as_str() {
            Some(text) if !text.is_empty() && text.chars().all(is_plain) => {
                format!(" {name}={text}")
            }
            Some(text) => format!(" {name}={text:?}"),
            None => format!(" {name}={value}"),
        });
        format!("{}: {}{fields}", self.source, self.message)
    }

    fn each_field(&self, render: impl Fn(&str, &Value) -> String) -> String {
        self.fields.iter().map(|(name, value)| render(name, value)).collect()
    }
}

fn field_name(wanted: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    let name: String = wanted.chars().take(MAX_NAME_CHARS).map(plain).collect();
    if name.is_empty() || OWN_KEYS.contains(&&*name) { format!("field_{name}") } else { name }
}

fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_for_one_worker_wins_wherever_it_stands() {
        let levels = Levels::parse(" RPCD = Debug, warn,\r\n").unwrap();
        assert_eq!(levels, Levels([Level::Warn, Level::Warn, Level::Warn, Level::Debug]));
        assert!(Levels::parse("loud").is_err() && Levels::parse("httpd=info").is_err());
    }

    #[test]
    fn text_cannot_leave_its_line() {
        let line = Line::new("rpcd", Record::new(Level::Warn, "a\r\n\x1b[2J\"é"), None);
        assert!(line.render(Format::Text).ends_with("Z [warn] rpcd: a\\r\\n\\u{1b}[2J\"é\n"));
        let json: serde_json::Value = serde_json::from_str(&line.render(Format::Json)).unwrap();
        assert_eq!(json["message"], line.message);
    }

    #[test]
    fn fields_come_out_in_every_format_and_forge_nothing() {
        let sent = "<6>ended\texit=0\tid=\"a b\\nPRIORITY=0\"\tworker=\"x\"\tPriority=\"hunter22\"\texit=1";
        let line = Line::new("execd", Record::parse(sent), Some("hunter22"));
        let text = r#"execd: ended exit=0 id="a b\nPRIORITY=0" field_worker=x priority=[secret]"#;
        assert!(line.render(Format::Text).ends_with(&format!("Z [info] {text}\n")));
        let json = r#"Z","level":"info","worker":"execd","message":"ended","exit":0,"id":"a b\nPRIORITY=0","field_worker":"x","priority":"[secret]"}"#;
        assert!(line.render(Format::Json).ends_with(&format!("{json}\n")));
        let entry = [
            "PRIORITY=6",
            "SYSLOG_IDENTIFIER=computerd",
            "WORKER=execd",
            &format!("MESSAGE={text}"),
            "COMPUTERD_EXIT=0",
            r"COMPUTERD_ID=a b\nPRIORITY=0",
            "COMPUTERD_FIELD_WORKER=x",
            "COMPUTERD_PRIORITY=[secret]",
        ];
        assert_eq!(line.journal_entry().lines().collect::<Vec<_>>(), entry);
    }
}
