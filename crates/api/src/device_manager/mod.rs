//! `google.cloud.iot.v1.DeviceManager`.

mod device_messages;
pub(crate) mod devices;
pub(crate) mod iam;
pub(crate) mod import;
pub(crate) mod registries;

use google_iot::google::cloud::iot::v1 as iot;
use prost_types::FieldMask;
use weirgate_gateway::Refusal;
use weirgate_gateway::registry::LogLevel;

use crate::json::is_same_name;

const LOG_LEVELS: [(iot::LogLevel, LogLevel); 4] = [
    (iot::LogLevel::None, LogLevel::None),
    (iot::LogLevel::Error, LogLevel::Error),
    (iot::LogLevel::Info, LogLevel::Info),
    (iot::LogLevel::Debug, LogLevel::Debug),
];

/// Our value for one of Google's enum numbers. Zero, which is "unspecified", has none.
fn from_number<G: Into<i32> + Copy, T: Copy>(
    field: &str,
    pairs: &[(G, T)],
    number: i32,
) -> Result<Option<T>, Refusal> {
    match pairs.iter().find(|(google, _)| (*google).into() == number) {
        None if number != 0 => Err(Refusal::invalid(field, "is not one of this enum's values")),
        found => Ok(found.map(|(_, ours)| *ours)),
    }
}

fn to_number<G: Into<i32> + Copy, T: PartialEq>(pairs: &[(G, T)], value: Option<T>) -> i32 {
    pairs.iter().find(|(_, ours)| Some(ours) == value.as_ref()).map_or(0, |(google, _)| (*google).into())
}

/// The fields that an update names, or all of them for a create.
struct Mask(Option<Vec<String>>);

impl Mask {
    const ALL: Self = Self(None);

    fn of_update(mask: Option<FieldMask>, mutable: &[&str]) -> Result<Self, Refusal> {
        let paths = mask.unwrap_or_default().paths;
        let choices = || mutable.join(", ");
        if paths.is_empty() {
            return Err(Refusal::invalid(
                "updateMask",
                format_args!("must name the fields to change, from {}", choices()),
            ));
        }
        match paths.iter().find(|path| !mutable.iter().any(|field| is_same_name(path, field))) {
            Some(path) => Err(Refusal::invalid(
                "updateMask",
                format_args!("names {}, which is not one of {}", Refusal::quote(path), choices()),
            )),
            None => Ok(Self(Some(paths))),
        }
    }

    /// `value` is worked out only if one of `names` is in the mask: whatever is outside it is ignored.
    fn take<T>(
        &self,
        names: &[&str],
        value: impl FnOnce() -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        let is_named =
            |paths: &Vec<String>| paths.iter().any(|path| names.iter().any(|name| is_same_name(path, name)));
        self.0.as_ref().is_none_or(is_named).then(value).transpose()
    }
}

fn must_be_empty(field: &str, is_empty: bool, when: &str) -> Result<(), Refusal> {
    if is_empty { Ok(()) } else { Err(Refusal::invalid(field, format_args!("must be left out {when}"))) }
}
