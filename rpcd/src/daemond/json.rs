//! JSON as JavaScript callers write it, and as the stock launcher can read it.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Serializer, Value};

use crate::capnweb::replace_lone_surrogates;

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
        let text = String::from_utf8_lossy(bytes);
        serde_json::from_str(replace_lone_surrogates(&text).as_deref().unwrap_or(&text)).ok()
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
