//! From values to JSON text.

use std::io::Write;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurposeConfig, Simd};

use super::Id;
use super::value::{Error, MAX_INTEGER, Value};

pub(super) static BASE64: LazyLock<Simd> = LazyLock::new(|| {
    let config = GeneralPurposeConfig::new().with_encode_padding(false);
    Simd::standard(config.with_decode_padding_mode(DecodePaddingMode::Indifferent))
});

/// Gives a stub or a stream its tag and id, or refuses to send it.
pub type Export<'a> = &'a mut dyn FnMut(&Value) -> Option<(&'static str, Id)>;

/// `head`, which opens the message's arrays, then `value`, then `tail`.
pub fn encode_message(
    head: std::fmt::Arguments<'_>,
    value: &Value,
    tail: &str,
    export: Export<'_>,
) -> Vec<u8> {
    let mut out = Vec::with_capacity(256);
    let mut encoder = Encoder { out: &mut out, list: ("[[", "]]"), export };
    encoder.format(head);
    encoder.value(value);
    encoder.text(tail);
    out
}

/// Appends JSON whose arrays are just arrays.
pub fn encode_plain(value: &Value, out: &mut Vec<u8>) {
    Encoder { out, list: ("[", "]"), export: &mut |_| None }.value(value);
}

struct Encoder<'a, 'b> {
    out: &'a mut Vec<u8>,
    list: (&'static str, &'static str),
    export: Export<'b>,
}

impl Encoder<'_, '_> {
    fn value(&mut self, value: &Value) {
        match value {
            Value::Undefined => self.text(r#"["undefined"]"#),
            Value::Null => self.text("null"),
            Value::Bool(value) => self.json(value),
            Value::Number(number) => self.number(*number),
            Value::String(text) => self.json(text),
            Value::Bytes(bytes) => self.bytes(bytes),
            Value::List(items) => self.join(self.list, items, Self::value),
            Value::Object(members) => self.join(("{", "}"), members, |this, (key, value)| {
                this.json(key);
                this.text(":");
                this.value(value);
            }),
            Value::Error(error) => self.error(error),
            other => match (self.export)(other) {
                Some((tag, id)) => self.format(format_args!(r#"["{tag}",{id}]"#)),
                None => self.error(&Error::type_error("this value cannot be sent")),
            },
        }
    }

    fn number(&mut self, number: f64) {
        match number {
            f64::INFINITY => self.text(r#"["inf"]"#),
            f64::NEG_INFINITY => self.text(r#"["-inf"]"#),
            _ if number.is_nan() => self.text(r#"["nan"]"#),
            _ if number.fract() == 0.0 && number.abs() <= MAX_INTEGER => self.json(number as i64),
            _ => self.json(number),
        }
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.text(r#"["bytes",""#);
        let (start, length) = (self.out.len(), (bytes.len() * 4).div_ceil(3));
        // With room for the rest of the message, so that the payload is not moved.
        self.out.reserve(length + 64);
        self.out.resize(start + length, 0);
        BASE64.encode_slice(bytes, &mut self.out[start..]).expect("the length is exact");
        self.text(r#""]"#);
    }

    fn error(&mut self, error: &Error) {
        self.format(format_args!(r#"["error","{}","#, error.name));
        self.json(&error.message);
        let extra = [("code", error.code), ("path", error.path.as_deref())];
        let extra = extra.into_iter().filter_map(|(key, text)| Some((key.into(), text?.into())));
        let extra: Vec<_> = extra.collect();
        if !extra.is_empty() {
            self.text(",null,");
            self.value(&Value::Object(extra));
        }
        self.text("]");
    }

    fn join<T>(&mut self, ends: (&str, &str), items: &[T], write: impl Fn(&mut Self, &T)) {
        self.text(ends.0);
        for (index, item) in items.iter().enumerate() {
            self.text(if index > 0 { "," } else { "" });
            write(self, item);
        }
        self.text(ends.1);
    }

    fn text(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    fn format(&mut self, text: std::fmt::Arguments<'_>) {
        self.out.write_fmt(text).expect("a Vec takes any write");
    }

    fn json(&mut self, scalar: impl serde::Serialize) {
        serde_json::to_writer(&mut *self.out, &scalar).expect("a Vec takes any write");
    }
}
