//! EMQX's `gcp_devices`, where each device stands twice in adjacent rows: by id, then by number.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};

use crate::{Item, quote, read_blocked, text_of};

/// The end of the year 9999. A later time is in milliseconds.
const LAST_SECOND: u64 = 253_402_300_799;

/// Holds a row with an id until the next row shows whether it has a number.
#[derive(Default)]
pub(crate) struct Pairs(Option<(u64, String, Row)>);

/// All that the two rows of one device have in common.
#[derive(PartialEq)]
struct Row {
    registry: Option<String>,
    fields: Value,
}

pub(crate) fn is_row(fields: &Map<String, Value>) -> bool {
    fields.contains_key("deviceid")
}

impl Pairs {
    /// Gives the items that this row completes.
    pub(crate) fn add(
        &mut self,
        line: u64,
        fields: &Map<String, Value>,
    ) -> impl Iterator<Item = (u64, Item)> + use<> {
        let id = text_of(&fields["deviceid"]);
        let is_number = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit());
        let (held, fault) = match (read(fields), &mut self.0) {
            (Err(fault), _) => (None, Some(fault)),
            (Ok(row), _) if !is_number => (Some((line, id, row)), None),
            // Devices may share a key, so only the row just before can be the same device.
            (Ok(row), Some((.., before))) if *before == row => {
                before.fields["numId"] = id.into();
                (None, None)
            }
            (Ok(_), _) => (
                None,
                Some(format!(
                    "{} is a number, and the row before it is not the same device by its id.",
                    quote(&id)
                )),
            ),
        };
        let before = self.release();
        self.0 = held;
        before.into_iter().chain(fault.map(|fault| (line, Item::Fault(fault))))
    }

    pub(crate) fn release(&mut self) -> Option<(u64, Item)> {
        let (line, id, Row { registry, mut fields }) = self.0.take()?;
        fields["id"] = id.into();
        Some((line, Item::Device { registry, fields }))
    }
}

fn read(row: &Map<String, Value>) -> Result<Row, String> {
    let text = |name: &str| row.get(name).map(text_of).unwrap_or_default();
    let registry = match ["project", "location", "registry"].map(text) {
        place if place.iter().all(String::is_empty) => None,
        place if place.iter().any(String::is_empty) => {
            return Err("project, location and registry must all be given, or none.".into());
        }
        [project, location, registry] => {
            Some(format!("projects/{project}/locations/{location}/registries/{registry}"))
        }
    };
    let keys = row.get("keys").and_then(Value::as_array).into_iter().flatten();
    let fields = json!({
        "credentials": keys.map(read_key).collect::<Result<Value, _>>()?,
        "blocked": read_blocked(&text("blocked"))?,
        "config": { "binaryData": text("config") },
    });
    Ok(Row { registry, fields })
}

/// An `expires_at` of 0 means never, as the start of 1970 does in Google's API.
fn read_key(key: &Value) -> Result<Value, String> {
    let given = text_of(&key["expires_at"]);
    let seconds = if given.is_empty() { Some(0) } else { given.parse().ok().filter(|&it| it <= LAST_SECOND) };
    let seconds =
        seconds.ok_or_else(|| format!("expires_at must be in seconds since 1970, not {}.", quote(&given)))?;
    let expiry = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    Ok(json!({ "publicKey": { "key": key["key"] }, "expirationTime": expiry.to_string() }))
}
