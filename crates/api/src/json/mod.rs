//! Google's JSON dialect for protobuf messages.
//!
//! In: either spelling of a name, enums by name or number, integers as numbers or strings, base64
//! in either alphabet, and `null` for the default. Out: camelCase, enums by name, 64-bit integers
//! as strings, and defaults left out.

mod google;
mod values;

use serde_json::{Map, Value};
use weirgate_gateway::Refusal;

pub(crate) use self::values::{from_timestamp, time_json, to_timestamp};

pub(crate) trait Json: Sized {
    fn from_json(value: Value) -> Result<Self, Refusal>;
    fn to_json(self) -> Value;
}

/// Whether two names differ only as snake_case and camelCase do.
pub(crate) fn is_same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

pub(crate) fn camel_case(snake: &str) -> String {
    let mut camel = String::with_capacity(snake.len());
    for (index, word) in snake.split('_').enumerate() {
        camel.push_str(word);
        let start = camel.len() - word.len();
        camel.get_mut(start..start + 1).filter(|_| index > 0).into_iter().for_each(str::make_ascii_uppercase);
    }
    camel
}

/// A fault of a value that does not yet know which field it is in.
fn wrong(rule: impl ToString) -> Refusal {
    Refusal::invalid("", rule)
}

/// Puts a field's name, or an index in brackets, before the path of a fault.
pub(crate) fn within(name: &str, refusal: Refusal) -> Refusal {
    let Refusal::Invalid { field, rule } = refusal else { return refusal };
    let dot = if field.is_empty() || field.starts_with('[') { "" } else { "." };
    Refusal::Invalid { field: format!("{name}{dot}{field}"), rule }
}

/// An object's fields, without those that are `null`.
pub(crate) fn fields(value: Value) -> Result<impl Iterator<Item = (String, Value)>, Refusal> {
    let Value::Object(object) = value else { return Err(wrong("must be an object")) };
    Ok(object.into_iter().filter(|(_, value)| !value.is_null()))
}

pub(crate) fn unknown_field(name: &str) -> Refusal {
    Refusal::invalid(Refusal::quote(name), "is not a field of this request")
}

pub(crate) fn put<T: Default + PartialEq>(
    object: &mut Map<String, Value>,
    name: &str,
    value: T,
    to_json: impl FnOnce(T) -> Value,
) {
    if value != T::default() {
        object.insert(camel_case(name), to_json(value));
    }
}

pub(crate) fn enum_from_json<E: Into<i32> + TryFrom<i32>>(
    value: Value,
    by_name: fn(&str) -> Option<E>,
) -> Result<i32, Refusal> {
    let named = value.as_str().and_then(|name| by_name(&name.to_ascii_uppercase()));
    let numbered = || E::try_from(i32::from_json(value.clone()).ok()?).ok();
    named.or_else(numbered).map(Into::into).ok_or_else(|| wrong("is not one of this enum's values"))
}

/// Implements [`Json`] for a message from the list of its fields.
///
/// `name as Enum` marks an enum. `one_of field: Type { name => Variant }` spreads a oneof over its
/// members. `lacking { … }` names fields that are answered with `UNIMPLEMENTED`.
macro_rules! message {
    ($type:ty { $($field:ident $(as $enum:ty)?),* $(,)? }
        $(one_of $one_of:ident: $choice:ty { $($member:ident => $variant:ident $(as $member_enum:ty)?),+ })?
        $(lacking { $($lacking:ident),+ })?
    ) => {
        impl $crate::json::Json for $type {
            #[allow(unused_mut, unused_variables, clippy::never_loop, reason = "some messages have no fields")]
            #[allow(deprecated, reason = "clients still send deprecated fields")]
            fn from_json(value: serde_json::Value) -> Result<Self, weirgate_gateway::Refusal> {
                let mut message = Self::default();
                for (name, value) in $crate::json::fields(value)? {
                    let is = |field| $crate::json::is_same_name(&name, field);
                    let within = |refusal| $crate::json::within(&$crate::json::camel_case(&name), refusal);
                    $(if is(stringify!($field)) {
                        message.$field = $crate::json::message!(@read value $($enum)?).map_err(within)?;
                        continue;
                    })*
                    $($(if is(stringify!($member)) {
                        let member = $crate::json::message!(@read value $($member_enum)?).map_err(within)?;
                        if message.$one_of.replace(<$choice>::$variant(member)).is_some() {
                            return Err(weirgate_gateway::Refusal::invalid(name, "cannot be given beside another of its kind"));
                        }
                        continue;
                    })+)?
                    $($(if is(stringify!($lacking)) {
                        if value.as_object().is_some_and(|it| it.is_empty()) || value.as_array().is_some_and(|it| it.is_empty()) {
                            continue;
                        }
                        return Err(weirgate_gateway::Refusal::Unimplemented(format!("The field {}", $crate::json::camel_case(&name))));
                    })+)?
                    return Err($crate::json::unknown_field(&name));
                }
                Ok(message)
            }

            #[allow(unused_mut, deprecated, reason = "as above")]
            fn to_json(self) -> serde_json::Value {
                let mut object = serde_json::Map::new();
                $($crate::json::put(&mut object, stringify!($field), self.$field, $crate::json::message!(@write $($enum)?));)*
                $(type Choice = $choice;
                #[allow(unreachable_patterns, reason = "a oneof may have members that are lacking")]
                match self.$one_of {
                    $(Some(Choice::$variant(member)) => {
                        object.insert($crate::json::camel_case(stringify!($member)), ($crate::json::message!(@write $($member_enum)?))(member));
                    })+
                    _ => {}
                })?
                object.into()
            }
        }
    };
    (@read $value:ident) => { $crate::json::Json::from_json($value) };
    (@read $value:ident $enum:ty) => { $crate::json::enum_from_json($value, <$enum>::from_str_name) };
    (@write) => { $crate::json::Json::to_json };
    (@write $enum:ty) => { |number: i32| <$enum>::try_from(number).map_or(serde_json::Value::from(number), |it| it.as_str_name().into()) };
}

/// Declares a request of our own APIs, which speak the same dialect.
macro_rules! request {
    ($name:ident { $($field:ident: $type:ty),* $(,)? }) => {
        #[derive(Default)]
        pub(crate) struct $name { $(pub(crate) $field: $type,)* }
        $crate::json::message!($name { $($field),* });
    };
}

pub(crate) use {message, request};
