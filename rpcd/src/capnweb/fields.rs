//! Typed access to arguments, with errors that name the field.

use bytes::Bytes;

use super::value::{Error, MAX_INTEGER, Member, Value};

pub trait FromValue: Sized {
    /// The error says what the value must be.
    fn from_value(value: Value) -> Result<Self, String>;

    /// `name` is what an error calls the value.
    fn named(name: &str, value: Value) -> Result<Self, Error> {
        Self::from_value(value).map_err(|cause| Error::coded("EINVAL", format!("'{name}' {cause}")))
    }
}

/// An object's members. Missing, `null` and `undefined` are alike, and unknown keys are ignored.
#[derive(Default)]
pub struct Fields(Vec<Member>);

impl Fields {
    pub fn take<T: FromValue>(&mut self, key: &str) -> Result<T, Error> {
        let member = self.0.iter_mut().rfind(|(name, _)| name == key);
        T::named(key, member.map(|(_, value)| std::mem::take(value)).unwrap_or_default())
    }

    /// Reads an object that is itself a field.
    pub fn nested<T>(
        value: Value,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, String> {
        read(&mut Self::from_value(value)?).map_err(|error| format!("is invalid: {error}"))
    }

    pub fn into_members(self) -> impl Iterator<Item = (String, Value)> {
        self.0.into_iter().map(|(key, value)| (key.into_owned(), value))
    }
}

macro_rules! from_value {
    ($($type:ty, $expected:literal: $pattern:pat $(if $guard:expr)? => $result:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value) -> Result<Self, String> {
                match value {
                    $pattern $(if $guard)? => Ok($result),
                    _ => Err(concat!("must be ", $expected).to_owned()),
                }
            }
        }
    )*};
}

from_value! {
    bool, "true or false": Value::Bool(value) => value;
    String, "a string": Value::String(text) => text;
    Bytes, "bytes": Value::Bytes(bytes) => bytes;
    Fields, "an object": Value::Object(members) => Fields(members);
    f64, "a number": Value::Number(n) if !n.is_nan() => n;
    u64, "a whole number from 0 to 2^53": Value::Number(n) if is_whole(n, MAX_INTEGER) => n as u64;
    u32, "a whole number from 0 to 2^32": Value::Number(n) if is_whole(n, u32::MAX.into()) => n as u32;
}

fn is_whole(number: f64, most: f64) -> bool {
    number.fract() == 0.0 && (0.0..=most).contains(&number)
}

impl FromValue for Value {
    fn from_value(value: Value) -> Result<Self, String> {
        Ok(value)
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Result<Self, String> {
        match value {
            Value::Undefined | Value::Null => Ok(None),
            value => T::from_value(value).map(Some),
        }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: Value) -> Result<Self, String> {
        let Value::List(items) = value else { return Err("must be an array".to_owned()) };
        let item = |(at, item)| T::from_value(item).map_err(|cause| format!("item {at} {cause}"));
        items.into_iter().enumerate().map(item).collect()
    }
}
