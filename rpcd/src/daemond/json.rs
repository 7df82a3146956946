//! JSON as JavaScript callers write it, and as the stock launcher can read it.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Serializer, Value};

/// The stock launcher decodes each read by itself, and would corrupt a character split between two.
struct AsciiOnly;

impl Formatter for AsciiOnly {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.is_ascii() {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x80 => out.write_all(&[unit as u8]),
            _ => {
                let mut escape = *br"\u0000";
                hex::encode_to_slice(unit.to_be_bytes(), &mut escape[2..]).expect("four digits");
                out.write_all(&escape)
            }
        })
    }
}

pub fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    let mut out = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut out, AsciiOnly))
        .expect("keys are strings");
    out
}

/// Encodes an object without its closing brace, so that more members can follow.
pub fn encode_open(object: &Value) -> Vec<u8> {
    let mut out = encode(object);
    out.pop();
    out
}

/// JavaScript strings may hold half a surrogate pair, which here becomes U+FFFD, as in Node's UTF-8.
pub fn parse_json(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes).ok().or_else(|| {
        let mut text = String::from_utf8_lossy(bytes).into_owned().into_bytes();
        let unit_at = |text: &[u8], at: usize| {
            let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
            u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        };
        let mut at = 0;
        while at < text.len() {
            at += match (unit_at(&text, at), unit_at(&text, at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
                (Some(0xd800..0xe000), _) => {
                    text[at + 2..at + 6].copy_from_slice(b"fffd");
                    6
                }
                _ if text[at] == b'\\' => 2,
                _ => 1,
            };
        }
        serde_json::from_slice(&text).ok()
    })
}

/// Makes any value a string, and `null` nothing.
pub fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

/// At least one millisecond.
pub fn milliseconds(value: &Value) -> Option<Duration> {
    value.as_f64().map(|count| Duration::from_millis(count.max(1.0) as u64))
}

#[cfg(test)]
mod tests {
    #[test]
    fn replaces_only_unpaired_surrogates() {
        let parsed = super::parse_json(br#""\ud83d \ud83d\ude00 \\ud83d \ude00""#);
        assert_eq!(parsed.unwrap(), "\u{fffd} 😀 \\ud83d \u{fffd}");
    }

    #[test]
    fn writes_only_ascii() {
        assert_eq!(super::encode("é\n😀\"a"), br#""\u00e9\n\ud83d\ude00\"a""#);
    }
}
