//! A log line, and the settings that shape and select it.

use std::time::SystemTime;

use ipc::log::Level;

use super::SOURCES;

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

pub struct Line {
    time: SystemTime,
    pub level: Level,
    pub source: &'static str,
    /// Free of control characters, so it can neither forge a line nor drive a terminal.
    pub message: String,
}

impl Line {
    pub fn new(level: Level, source: &'static str, text: &str) -> Self {
        let mut message = String::with_capacity(text.len());
        for character in text.chars() {
            if character.is_control() {
                message.extend(character.escape_default());
            } else {
                message.push(character);
            }
        }
        Self { time: SystemTime::now(), level, source, message }
    }

    pub fn render(&self, format: Format) -> String {
        let time = humantime::format_rfc3339_millis(self.time);
        let (level, worker) = (self.level.name(), self.source);
        match format {
            Format::Text => format!("{time} [{level}] {worker}: {}\n", self.message),
            Format::Json => format!(
                "{{\"time\":\"{time}\",\"level\":\"{level}\",\"worker\":\"{worker}\",\"message\":{}}}\n",
                serde_json::Value::from(self.message.as_str())
            ),
        }
    }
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
        let line = Line::new(Level::Warn, "rpcd", "a\r\n\x1b[2J\"é");
        assert!(line.render(Format::Text).ends_with("Z [warn] rpcd: a\\r\\n\\u{1b}[2J\"é\n"));
        let json: serde_json::Value = serde_json::from_str(&line.render(Format::Json)).unwrap();
        assert_eq!(json["message"], line.message);
    }
}
