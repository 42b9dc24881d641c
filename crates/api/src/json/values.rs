//! Scalars, lists, maps and the well-known types.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use prost_types::{Duration, FieldMask, Timestamp};
use serde_json::Value;
use weirgate_gateway::Refusal;
use weirgate_gateway::auth::decode_base64;
use weirgate_gateway::registry::UnixMicros;

use super::{Json, within, wrong};

pub(crate) fn to_timestamp(time: UnixMicros) -> Timestamp {
    Timestamp { seconds: time.div_euclid(1_000_000), nanos: time.rem_euclid(1_000_000) as i32 * 1_000 }
}

/// Held to the years 1 to 9999, as a timestamp is.
pub(crate) fn from_timestamp(time: Timestamp) -> UnixMicros {
    time.seconds.clamp(-62_135_596_800, 253_402_300_799) * 1_000_000
        + i64::from(time.nanos.clamp(0, 999_999_999) / 1_000)
}

pub(crate) fn time_json(time: UnixMicros) -> Value {
    to_timestamp(time).to_json()
}

impl Json for Value {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        Ok(value)
    }

    fn to_json(self) -> Value {
        self
    }
}

/// `google.protobuf.Empty`.
impl Json for () {
    fn from_json(_: Value) -> Result<Self, Refusal> {
        Ok(())
    }

    fn to_json(self) -> Value {
        serde_json::Map::new().into()
    }
}

impl Json for String {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        match value {
            Value::String(text) => Ok(text),
            // A `numId` where an id is expected.
            Value::Number(number) if number.is_u64() => Ok(number.to_string()),
            _ => Err(wrong("must be a string")),
        }
    }

    fn to_json(self) -> Value {
        self.into()
    }
}

impl Json for bool {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        value.as_bool().or_else(|| value.as_str()?.parse().ok()).ok_or_else(|| wrong("must be true or false"))
    }

    fn to_json(self) -> Value {
        self.into()
    }
}

macro_rules! integer {
    ($type:ty, $rule:literal, $to_json:expr) => {
        impl Json for $type {
            fn from_json(value: Value) -> Result<Self, Refusal> {
                let parsed = match value {
                    Value::String(text) => text.parse().ok(),
                    Value::Number(number) if number.is_f64() => {
                        number.as_f64().and_then(|float| float.to_string().parse().ok())
                    }
                    Value::Number(number) => number.to_string().parse().ok(),
                    _ => None,
                };
                parsed.ok_or_else(|| wrong($rule))
            }

            fn to_json(self) -> Value {
                $to_json(&self).into()
            }
        }
    };
}

integer!(i32, "must be a whole number of at most 32 bits", Clone::clone);
integer!(i64, "must be a whole number of at most 64 bits", ToString::to_string);
integer!(u64, "must be a whole number, 0 or more", ToString::to_string);

impl Json for Bytes {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        value
            .as_str()
            .and_then(|text| decode_base64(text.as_bytes()).ok())
            .map(Self::from)
            .ok_or_else(|| wrong("is not base64"))
    }

    fn to_json(self) -> Value {
        STANDARD.encode(self).into()
    }
}

impl<T: Json> Json for Option<T> {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        T::from_json(value).map(Some)
    }

    fn to_json(self) -> Value {
        self.map_or(Value::Null, T::to_json)
    }
}

impl<T: Json> Json for Vec<T> {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        let items = match value {
            Value::Array(items) => items,
            // A repeated query parameter that was given once.
            Value::String(_) => vec![value],
            _ => return Err(wrong("must be a list")),
        };
        let read =
            |(index, item)| T::from_json(item).map_err(|refusal| within(&format!("[{index}]"), refusal));
        items.into_iter().enumerate().map(read).collect()
    }

    fn to_json(self) -> Value {
        self.into_iter().map(T::to_json).collect()
    }
}

impl Json for BTreeMap<String, String> {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        let read = |(key, value): (String, Value)| match String::from_json(value) {
            Ok(value) => Ok((key, value)),
            Err(refusal) => Err(within(&Refusal::quote(&key), refusal)),
        };
        super::fields(value)?.map(read).collect()
    }

    fn to_json(self) -> Value {
        Value::Object(self.into_iter().map(|(key, value)| (key, value.into())).collect())
    }
}

impl Json for Timestamp {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        let text = value.as_str().unwrap_or_default();
        // The last instant of the year 9999 is a common way to say "never", and is past jiff's range.
        let time =
            text.parse().ok().or_else(|| text.starts_with("9999-12-31T").then_some(jiff::Timestamp::MAX));
        time.map(|time| to_timestamp(time.as_microsecond()))
            .ok_or_else(|| wrong("must be an RFC 3339 time, such as 2030-01-02T03:04:05Z"))
    }

    fn to_json(self) -> Value {
        let time = jiff::Timestamp::new(self.seconds, self.nanos).unwrap_or(jiff::Timestamp::MAX);
        if self.nanos == 0 { format!("{time:.0}") } else { format!("{time:.6}") }.into()
    }
}

impl Json for Duration {
    fn from_json(value: Value) -> Result<Self, Refusal> {
        value
            .as_str()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| wrong("must be a number of seconds, such as \"600s\""))
    }

    fn to_json(self) -> Value {
        self.to_string().into()
    }
}

impl Json for FieldMask {
    fn from_json(mut value: Value) -> Result<Self, Refusal> {
        let lists = Vec::<String>::from_json(value.get_mut("paths").map(Value::take).unwrap_or(value))?;
        let paths =
            lists.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|path| !path.is_empty());
        Ok(Self { paths: paths.map(str::to_owned).collect() })
    }

    fn to_json(self) -> Value {
        self.paths.join(",").into()
    }
}
