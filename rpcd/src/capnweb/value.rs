//! What calls carry.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Id;

pub type Member = (Cow<'static, str>, Value);

/// JavaScript's `Number.MAX_SAFE_INTEGER`.
pub const MAX_INTEGER: f64 = ((1u64 << 53) - 1) as f64;

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Undefined,
    Null,
    Bool(bool),
    Number(f64),
    String(String),
    Bytes(Bytes),
    List(Vec<Value>),
    Object(Vec<Member>),
    Error(Box<Error>),
    /// The root object, or one of its properties.
    Stub(Vec<String>),
    /// A stream from the peer, which lasts as long as the call that names it.
    Readable(Id),
    /// A stream to the peer.
    Source(Source),
    /// Never reaches a method: it is replaced by what it stands for.
    Reference(Box<Reference>),
    /// A type that no method takes, such as a date.
    Opaque,
}

/// A property of an earlier result, or with `args` a call of it.
#[derive(Clone, Debug)]
pub struct Reference {
    pub id: Id,
    pub path: Vec<String>,
    pub args: Option<Vec<Value>>,
}

impl Value {
    pub fn object<const N: usize>(members: [(&'static str, Value); N]) -> Self {
        Self::Object(members.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// About how many bytes of memory this takes.
    pub(super) fn weight(&self) -> usize {
        let text = |parts: &[String]| parts.iter().map(|s| size_of::<String>() + s.len()).sum();
        let own = match self {
            Self::String(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Object(members) => members.iter().map(|m| size_of_val(&m.0) + m.0.len()).sum(),
            Self::Error(error) => error.weight(),
            Self::Stub(path) => text(path),
            Self::Reference(reference) => size_of::<Reference>() + text(&reference.path),
            _ => 0,
        };
        size_of::<Self>() + own + self.children().map(Self::weight).sum::<usize>()
    }

    pub(super) fn depth(&self) -> usize {
        1 + self.children().map(Self::depth).max().unwrap_or(0)
    }

    pub(super) fn children(&self) -> impl Iterator<Item = &Self> {
        let (items, members): (&[Self], &[Member]) = match self {
            Self::List(items) => (items, &[]),
            Self::Object(members) => (&[], members),
            Self::Reference(reference) => (reference.args.as_deref().unwrap_or(&[]), &[]),
            _ => (&[], &[]),
        };
        items.iter().chain(members.iter().map(|(_, value)| value))
    }

    pub(super) fn children_mut(&mut self) -> impl Iterator<Item = &mut Self> {
        let (items, members): (&mut [Self], &mut [Member]) = match self {
            Self::List(items) => (items, &mut []),
            Self::Object(members) => (&mut [], members),
            Self::Reference(call) => (call.args.as_deref_mut().unwrap_or(&mut []), &mut []),
            _ => (&mut [], &mut []),
        };
        items.iter_mut().chain(members.iter_mut().map(|(_, value)| value))
    }
}

macro_rules! into_value {
    ($($type:ty => $convert:expr),* $(,)?) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

into_value! {
    bool => Self::Bool,
    String => Self::String,
    Bytes => Self::Bytes,
    &str => |text: &str| Self::String(text.to_owned()),
    u32 => |number| Self::Number(f64::from(number)),
    u64 => |number| Self::Number(number as f64),
    i64 => |number| Self::Number(number as f64),
    Error => |error| Self::Error(Box::new(error)),
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// A JavaScript error. Clients tell errors apart by `code`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub name: &'static str,
    pub message: String,
    pub code: Option<&'static str>,
    pub path: Option<String>,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { name: "Error", message: message.to_string(), code: None, path: None }
    }

    pub fn coded(code: &'static str, message: impl fmt::Display) -> Self {
        Self { code: Some(code), ..Self::new(message) }
    }

    pub fn type_error(message: impl fmt::Display) -> Self {
        Self { name: "TypeError", ..Self::new(message) }
    }

    pub fn not_a_function(path: &[String]) -> Self {
        Self::type_error(format_args!("'{:.200}' is not a function.", path.join(".")))
    }

    pub(super) fn weight(&self) -> usize {
        size_of::<Self>() + self.message.len() + self.path.as_ref().map_or(0, String::len)
    }
}

type Start = Box<dyn FnOnce(Id) + Send>;

/// A stream that starts when it is sent, so one in a result that nobody pulls costs nothing.
#[derive(Clone)]
pub struct Source(Arc<Mutex<Option<Start>>>);

impl Source {
    /// `start` gets the pipe's id. It runs inside the session, and must not call back into it.
    pub fn new(start: impl FnOnce(Id) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(start)))))
    }

    pub(super) fn take(&self) -> Option<Start> {
        self.0.lock().take()
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Source")
    }
}
