//! A serde deserializer over TOML values whose errors know their key, and hold no secret.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use toml::Value;

use super::error::Fault;
use super::hints::unknown_key;

/// Keys at or under which a value may be a secret, even one put there by mistake.
const PRIVATE: [&str; 12] = [
    "callbacks",
    "command",
    "credentials",
    "env",
    "headers",
    "password",
    "process",
    "secret",
    "tls",
    "upstream",
    "url",
    "token_file",
];

/// A table, or a group of the keys of one.
pub(super) trait Keys: DeserializeOwned {
    const KEYS: &[&str];

    /// Reads its own keys of a table, and passes over the others.
    fn pick(table: &toml::Table) -> Result<Self, Fault> {
        let own = table.iter().filter(|(key, _)| Self::KEYS.contains(&key.as_str()));
        read(&Value::Table(own.map(|(key, value)| (key.clone(), value.clone())).collect()))
    }
}

/// Declares keys as they are written, and refuses any other. The doc comment of each is its
/// description in the JSON Schema.
macro_rules! keys {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$doc:meta])* $key_vis:vis $key:ident: $type:ty,)*
    })*) => {$(
        #[derive(serde::Deserialize)]
        #[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        $(#[$meta])*
        $vis struct $name {
            $($(#[$doc])* $key_vis $key: $type,)*
        }

        impl $crate::config::de::Keys for $name {
            const KEYS: &[&str] = &[$(stringify!($key)),*];
        }
    )*};
}
pub(super) use keys;

/// Reads a whole document.
pub(super) fn read<T: DeserializeOwned>(document: &Value) -> Result<T, Fault> {
    T::deserialize(TomlValue(document)).map_err(|ReadError { mut key, cause }| {
        key.reverse();
        let cause = match cause {
            Cause::Said(cause) => cause,
            Cause::Expected(expected) => {
                let value = key.iter().fold(document, |table, key| table.get(key).unwrap_or(table));
                // In `tokens.NAME = "…"`, the string is likely that token.
                let private = key.iter().any(|key| PRIVATE.contains(&key.as_str()))
                    || (key.first().is_some_and(|key| key == "tokens") && key.len() <= 2);
                format!("is {}, expected {expected}", describe(value, private))
            }
        };
        Fault { key, cause }
    })
}

fn describe(value: &Value, private: bool) -> String {
    match value {
        Value::Array(items) if items.is_empty() => "an empty list".into(),
        Value::Array(_) => "a list".into(),
        Value::Table(_) => "a table".into(),
        Value::String(text) if private || text.len() > 40 => "a string".into(),
        Value::String(text) => format!("{text:?}"),
        Value::Integer(_) | Value::Float(_) if private => "a number".into(),
        other => other.to_string(),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause:?}")]
struct ReadError {
    /// From the inside out.
    key: Vec<String>,
    cause: Cause,
}

#[derive(Debug)]
enum Cause {
    /// What the value should have been.
    Expected(String),
    /// The rest of a sentence that starts with the key.
    Said(String),
}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(expected: T) -> Self {
        Self { key: Vec::new(), cause: Cause::Expected(expected.to_string()) }
    }

    fn invalid_type(_: de::Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::custom(expected)
    }

    fn invalid_value(_: de::Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        Self::custom(expected)
    }

    fn unknown_variant(_: &str, names: &'static [&'static str]) -> Self {
        let names: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
        Self::custom(format!("one of {}", names.join(", ")))
    }

    fn unknown_field(key: &str, names: &'static [&'static str]) -> Self {
        Self { key: Vec::new(), cause: Cause::Said(unknown_key(key, names)) }
    }

    fn missing_field(key: &'static str) -> Self {
        Self { key: vec![key.into()], cause: Cause::Said("is missing".into()) }
    }
}

struct TomlValue<'a>(&'a Value);

impl<'de> IntoDeserializer<'de, ReadError> for TomlValue<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for TomlValue<'de> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.0 {
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::Float(number) => visitor.visit_f64(*number),
            Value::Boolean(flag) => visitor.visit_bool(*flag),
            Value::Datetime(_) => Err(de::Error::custom("a string, in quotes")),
            Value::Array(items) => {
                visitor.visit_seq(de::value::SeqDeserializer::new(items.iter().map(TomlValue)))
            }
            Value::Table(table) => visitor.visit_map(Entries { rest: table.iter(), entry: None }),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        visitor.visit_some(self)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        if self.0.is_table() {
            self.deserialize_any(visitor)
        } else {
            Err(de::Error::custom("a table"))
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        visitor.visit_enum(self.0.as_str().unwrap_or_default().into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct identifier ignored_any
    }
}

struct Entries<'a> {
    rest: toml::map::Iter<'a, String, Value>,
    entry: Option<(&'a String, &'a Value)>,
}

fn under(key: &str, mut error: ReadError) -> ReadError {
    error.key.push(key.into());
    error
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = ReadError;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, ReadError> {
        self.entry = self.rest.next();
        let Some((key, _)) = self.entry else { return Ok(None) };
        seed.deserialize(key.as_str().into_deserializer()).map(Some).map_err(|e| under(key, e))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, ReadError> {
        let (key, value) = self.entry.expect("serde asks for a key before its value");
        seed.deserialize(TomlValue(value)).map_err(|e| under(key, e))
    }
}

/// A string, or a table that says where a secret is kept.
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema), schemars(untagged, inline))]
pub(super) enum TextOr<T> {
    Text(String),
    Table(T),
}

impl<'de, T: de::Deserialize<'de>> de::Deserialize<'de> for TextOr<T> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(std::marker::PhantomData<T>);

        impl<'de, T: de::Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a string in quotes, { env = "NAME" } or { file = "path" }"#)
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.into()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(TextOr::Table)
            }
        }

        deserializer.deserialize_any(Either(std::marker::PhantomData))
    }
}

/// One table that says where a secret is kept, or a list of them.
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema), schemars(untagged, inline))]
pub(super) enum OneOrList<T> {
    One(T),
    List(Vec<T>),
}

impl<T> OneOrList<T> {
    pub fn into_list(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::List(list) => list,
        }
    }
}

impl<'de, T: de::Deserialize<'de>> de::Deserialize<'de> for OneOrList<T> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(std::marker::PhantomData<T>);

        impl<'de, T: de::Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = OneOrList<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"{ file = "path" }, { env = "NAME" } or a list of those"#)
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                de::Deserialize::deserialize(SeqAccessDeserializer::new(list)).map(OneOrList::List)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(OneOrList::One)
            }
        }

        deserializer.deserialize_any(Either(std::marker::PhantomData))
    }
}
