//! From JSON text to messages and values, in one pass. serde_json refuses nesting past 127 levels.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use base64::Engine;
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess,
    Visitor,
};

use super::Id;
use super::encode::BASE64;
use super::value::{Error, Reference, Value};

/// A value takes far more memory than the two bytes that can spell it.
const MAX_VALUES: usize = 1 << 20;

const UNSUPPORTED: [&str; 8] =
    ["remap", "promise", "export", "writable", "blob", "headers", "request", "response"];

pub enum Message {
    Push(Expression),
    Stream(Expression),
    Pipe,
    Pull(Id),
    Answer { id: Id, resolved: bool },
    Release { id: Id, count: u64 },
    Abort(Value),
}

pub struct Expression {
    pub value: Value,
    /// A tag inside it that this side does not implement.
    pub unsupported: Option<&'static str>,
}

pub fn decode_message(text: &str) -> serde_json::Result<Message> {
    decode(text, false, |context, json| json.deserialize_seq(MessageSeed(context)))
}

/// For JSON whose arrays are just arrays.
pub fn decode_plain(text: &str) -> serde_json::Result<Value> {
    decode(text, true, |context, json| ValueSeed(context).deserialize(json))
}

type Json<'a> = serde_json::Deserializer<serde_json::de::StrRead<'a>>;

fn decode<T>(
    text: &str,
    plain: bool,
    read: impl Fn(&Context, &mut Json<'_>) -> serde_json::Result<T>,
) -> serde_json::Result<T> {
    let attempt = |text: &str| {
        let mut json = serde_json::Deserializer::from_str(text);
        let decoded = read(&Context { plain, ..Context::default() }, &mut json)?;
        json.end().map(|()| decoded)
    };
    attempt(text).or_else(|error| match replace_lone_surrogates(text) {
        Some(mended) => attempt(&mended),
        None => Err(error),
    })
}

/// JavaScript strings may hold half a surrogate pair. Like Node, we read that as U+FFFD.
/// `None` if there is none in `text`, which is JSON.
pub fn replace_lone_surrogates(text: &str) -> Option<String> {
    let unit_at = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let mut mended: Option<String> = None;
    let mut next_escape = 0;
    for (at, _) in text.match_indices('\\') {
        if at < next_escape {
            continue;
        }
        next_escape = at + 2;
        match (unit_at(at), unit_at(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => next_escape = at + 12,
            (Some(0xd800..0xe000), _) => {
                mended.get_or_insert_with(|| text.to_owned()).replace_range(at..at + 6, "\\ufffd");
            }
            _ => {}
        }
    }
    mended
}

#[derive(Default)]
struct Context {
    plain: bool,
    values: Cell<usize>,
    unsupported: Cell<Option<&'static str>>,
}

/// Makes a visitor usable as the seed of an array item.
macro_rules! seed {
    ($visitor:ty, $deserialize:ident) => {
        impl<'de> DeserializeSeed<'de> for $visitor {
            type Value = <Self as Visitor<'de>>::Value;

            fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
                json.$deserialize(self)
            }
        }
    };
}

seed!(ValueSeed<'_>, deserialize_any);
seed!(ItemsSeed<'_>, deserialize_seq);
// As bytes, serde_json finds the end of a string with memchr and checks nothing else.
seed!(Base64Seed, deserialize_bytes);

fn required<'de, A: SeqAccess<'de>, S: DeserializeSeed<'de>>(
    items: &mut A,
    seed: S,
) -> Result<S::Value, A::Error> {
    items.next_element_seed(seed)?.ok_or_else(|| A::Error::custom("an array is too short"))
}

fn next<'de, A: SeqAccess<'de>, T: Deserialize<'de>>(items: &mut A) -> Result<T, A::Error> {
    required(items, std::marker::PhantomData)
}

fn skip_rest<'de, A: SeqAccess<'de>>(items: A) -> Result<(), A::Error> {
    IgnoredAny.visit_seq(items).map(drop)
}

struct MessageSeed<'a>(&'a Context);

impl<'de> Visitor<'de> for MessageSeed<'_> {
    type Value = Message;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Message, A::Error> {
        let expression = |items: &mut A| {
            let value = required(items, ValueSeed(self.0))?;
            Ok(Expression { value, unsupported: self.0.unsupported.get() })
        };
        let message = match next(&mut items)? {
            "push" => Message::Push(expression(&mut items)?),
            "stream" => Message::Stream(expression(&mut items)?),
            "pipe" => Message::Pipe,
            "pull" => Message::Pull(next(&mut items)?),
            tag @ ("resolve" | "reject") => {
                let id = next(&mut items)?;
                expression(&mut items)?;
                Message::Answer { id, resolved: tag == "resolve" }
            }
            "release" => Message::Release { id: next(&mut items)?, count: next(&mut items)? },
            "abort" => Message::Abort(expression(&mut items)?.value),
            tag => return Err(A::Error::custom(format_args!("unknown message '{tag:.40}'"))),
        };
        skip_rest(items).map(|()| message)
    }
}

#[derive(Clone, Copy)]
struct ValueSeed<'a>(&'a Context);

impl ValueSeed<'_> {
    fn counted<E: serde::de::Error>(self, value: Value) -> Result<Value, E> {
        self.0.values.set(self.0.values.get() + 1);
        if self.0.values.get() > MAX_VALUES {
            return Err(E::custom(format_args!("more than {MAX_VALUES} values")));
        }
        Ok(value)
    }

    fn tagged<'de, A: SeqAccess<'de>>(self, tag: &str, items: &mut A) -> Result<Value, A::Error> {
        Ok(match tag {
            "undefined" => Value::Undefined,
            "bytes" => required(items, Base64Seed)?,
            "readable" => Value::Readable(next(items)?),
            "pipeline" | "import" => {
                let id = next(items)?;
                let path = items.next_element_seed(ItemsSeed(self.0))?;
                let args = match path {
                    Some(_) => items.next_element_seed(ItemsSeed(self.0))?,
                    None => None,
                };
                let path = path.into_iter().flatten().map(|step| match step {
                    Value::String(name) => Ok(name),
                    Value::Number(index) => Ok(index.to_string()),
                    _ => Err(A::Error::custom("a path holds only strings and numbers")),
                });
                let path = path.collect::<Result<_, _>>()?;
                Value::Reference(Box::new(Reference { id, path, args }))
            }
            "error" => {
                next::<_, IgnoredAny>(items)?;
                Error::new(next::<_, String>(items)?).into()
            }
            "inf" => Value::Number(f64::INFINITY),
            "-inf" => Value::Number(f64::NEG_INFINITY),
            "nan" => Value::Number(f64::NAN),
            "date" | "bigint" | "url" => Value::Opaque,
            _ => {
                let known = UNSUPPORTED.into_iter().find(|known| *known == tag);
                let unknown = || A::Error::custom(format_args!("unknown value '{tag:.40}'"));
                self.0.unsupported.set(Some(known.ok_or_else(unknown)?));
                Value::Opaque
            }
        })
    }
}

impl<'de> Visitor<'de> for ValueSeed<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E: serde::de::Error>(self) -> Result<Value, E> {
        self.counted(Value::Null)
    }

    fn visit_bool<E: serde::de::Error>(self, value: bool) -> Result<Value, E> {
        self.counted(value.into())
    }

    fn visit_u64<E: serde::de::Error>(self, value: u64) -> Result<Value, E> {
        self.counted(value.into())
    }

    fn visit_i64<E: serde::de::Error>(self, value: i64) -> Result<Value, E> {
        self.counted(value.into())
    }

    fn visit_f64<E: serde::de::Error>(self, value: f64) -> Result<Value, E> {
        self.counted(Value::Number(value))
    }

    fn visit_str<E: serde::de::Error>(self, value: &str) -> Result<Value, E> {
        self.counted(value.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut members = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            members.push((Cow::Owned(key), map.next_value_seed(self)?));
        }
        self.counted(Value::Object(members))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        if self.0.plain {
            return self.counted(Value::List(ItemsSeed(self.0).visit_seq(items)?));
        }
        let value = match required(&mut items, HeadSeed(self.0))? {
            Head::List(list) => return self.counted(Value::List(list)),
            Head::Tag(tag) => self.tagged(tag, &mut items)?,
        };
        skip_rest(items)?;
        self.counted(value)
    }
}

/// The first item of an array: a wrapped list, or the tag of a special value.
enum Head<'de> {
    List(Vec<Value>),
    Tag(&'de str),
}

struct HeadSeed<'a>(&'a Context);
seed!(HeadSeed<'_>, deserialize_any);

impl<'de> Visitor<'de> for HeadSeed<'_> {
    type Value = Head<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tag or an array")
    }

    fn visit_borrowed_str<E>(self, tag: &'de str) -> Result<Head<'de>, E> {
        Ok(Head::Tag(tag))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Head<'de>, A::Error> {
        ItemsSeed(self.0).visit_seq(items).map(Head::List)
    }
}

struct ItemsSeed<'a>(&'a Context);

impl<'de> Visitor<'de> for ItemsSeed<'_> {
    type Value = Vec<Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<Value>, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(ValueSeed(self.0)).transpose()).collect()
    }
}

struct Base64Seed;

impl Visitor<'_> for Base64Seed {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("base64 text")
    }

    fn visit_bytes<E: serde::de::Error>(self, text: &[u8]) -> Result<Value, E> {
        let bytes = BASE64.decode(text).map_err(|e| E::custom(format_args!("base64: {e}")))?;
        Ok(Value::Bytes(bytes.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_half_a_surrogate_pair_as_the_replacement_character() {
        let text = r#""\ud800 \ud83d\ude00 \\ud800 \udc00\ud800\u0041""#;
        let Value::String(text) = decode_plain(text).unwrap() else { panic!("not a string") };
        assert_eq!(text, "\u{fffd} \u{1f600} \\ud800 \u{fffd}\u{fffd}A");
    }
}
