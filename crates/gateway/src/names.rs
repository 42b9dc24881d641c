//! Resource names, and the rules for the ids in them.

use crate::Refusal;

const MAX_PLACE_BYTES: usize = 128;
pub(crate) const MAX_NAME_BYTES: usize = 255;
const MAX_SUBFOLDER_CHARS: usize = 256;

/// `projects/P/locations/L/registries/R/devices/D`, where `D` is an id or a `numId`.
#[derive(Clone, Copy, Debug)]
pub struct DeviceName<'a> {
    pub whole: &'a str,
    pub project: &'a str,
    /// The registry's whole name.
    pub registry: &'a str,
    pub device: &'a str,
}

impl<'a> DeviceName<'a> {
    pub fn parse(whole: &'a str) -> Option<Self> {
        let [project, _, _, device] = ids(whole, ["projects", "locations", "registries", "devices"])?;
        Some(Self {
            whole,
            project,
            registry: &whole[..whole.len() - "/devices/".len() - device.len()],
            device,
        })
    }

    pub(crate) fn of_field(field: &str, whole: &'a str) -> Result<Self, Refusal> {
        Self::parse(whole)
            .ok_or_else(|| misshapen(field, whole, &["projects", "locations", "registries", "devices"]))
    }
}

fn ids<'a, const N: usize>(name: &'a str, collections: [&str; N]) -> Option<[&'a str; N]> {
    let (mut parts, mut ids) = (name.split('/'), [""; N]);
    for (collection, id) in collections.into_iter().zip(&mut ids) {
        *id =
            parts.next().filter(|part| *part == collection).and(parts.next()).filter(|id| !id.is_empty())?;
    }
    parts.next().is_none().then_some(ids)
}

/// The ids in `name`, which must consist of exactly these collections.
pub(crate) fn parse<'a, const N: usize>(
    field: &str,
    name: &'a str,
    collections: [&str; N],
) -> Result<[&'a str; N], Refusal> {
    ids(name, collections).ok_or_else(|| misshapen(field, name, &collections))
}

fn misshapen(field: &str, name: &str, collections: &[&str]) -> Refusal {
    let form: Vec<_> = collections.iter().map(|collection| format!("{collection}/*")).collect();
    Refusal::invalid(
        field,
        format_args!("must have the form {}, not {}", form.join("/"), Refusal::quote(name)),
    )
}

/// The start of some text from outside, as far as it is safe to keep: it ends where what looks
/// like a JWT or an operator token has shown its first few characters.
pub(crate) fn excerpt(text: &str, most: usize) -> &str {
    const SECRET_BYTES: usize = 48;
    let kept = &text[..text.floor_char_boundary(most)];
    let is_long_word = |&at: &usize| {
        let word = text.as_bytes()[at..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"-_.=".contains(byte));
        word.take(SECRET_BYTES).count() == SECRET_BYTES
    };
    let starts = ["eyJ", "wg_"].into_iter().flat_map(|prefix| kept.match_indices(prefix));
    starts.map(|(at, _)| at).filter(is_long_word).min().map_or(kept, |at| &kept[..at + 3])
}

/// The `numId` that `key` spells, if it is one. Ids start with a letter.
pub(crate) fn as_num_id(key: &str) -> Option<u64> {
    key.starts_with(|first: char| first.is_ascii_digit()).then(|| key.parse().ok())?
}

pub(crate) fn check_alphabet(field: &str, text: &str) -> Result<(), Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._+~%".contains(&byte);
    if text.starts_with(|first: char| first.is_ascii_alphabetic()) && text.bytes().all(is_allowed) {
        return Ok(());
    }
    let rule = "must start with a letter and hold only letters, digits and - . _ + ~ %";
    Err(Refusal::invalid(field, format_args!("{} {rule}", Refusal::quote(text))))
}

/// Google's rule for the id of a registry, device, topic or subscription.
pub(crate) fn check_id(field: &str, id: &str, longest: usize) -> Result<(), Refusal> {
    if !(3..=longest).contains(&id.len()) {
        return Err(Refusal::invalid(
            field,
            format_args!("must have 3 to {longest} characters, not {}", id.len()),
        ));
    }
    if id.starts_with("goog") {
        return Err(Refusal::invalid(field, "must not start with \"goog\""));
    }
    check_alphabet(field, id)
}

/// The rule for a project or a location.
pub(crate) fn check_place(field: &str, id: &str) -> Result<(), Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte);
    if id.len() <= MAX_PLACE_BYTES
        && id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id.bytes().all(is_allowed)
    {
        return Ok(());
    }
    let rule = "must start with a letter or digit and hold up to 128 letters, digits and - . _ :";
    Err(Refusal::invalid(field, format_args!("{} {rule}", Refusal::quote(id))))
}

/// A subfolder becomes part of an MQTT topic, so it can hold no wildcard, and none of the
/// characters for which a subscriber may drop its connection [MQTT-1.5.3].
pub(crate) fn check_subfolder(field: &str, subfolder: &str) -> Result<(), Refusal> {
    let is_barred = |c: char| matches!(c, '+' | '#') || is_barred_in_mqtt(c);
    if subfolder.chars().nth(MAX_SUBFOLDER_CHARS).is_some() || subfolder.contains(is_barred) {
        return Err(Refusal::invalid(
            field,
            "must have at most 256 characters, and no +, # or control character",
        ));
    }
    Ok(())
}

/// Whether a client may drop its connection when it is sent this character in a string [MQTT-1.5.3].
pub(crate) fn is_barred_in_mqtt(c: char) -> bool {
    c.is_control() || ('\u{fdd0}'..='\u{fdef}').contains(&c) || u32::from(c) & 0xfffe == 0xfffe
}

/// The rule for a name that a caller makes up: a user, or an agent that is not a device.
pub(crate) fn check_label(field: &str, label: &str) -> Result<(), Refusal> {
    if label.is_empty() || label.len() > 1024 || label.contains(char::is_control) {
        return Err(Refusal::invalid(field, "must have 1 to 1024 bytes and no control character"));
    }
    Ok(())
}

/// A user's name is kept in memory for each of many users, so it is held shorter.
pub(crate) fn check_user(field: &str, user: &str) -> Result<(), Refusal> {
    if user.len() > MAX_NAME_BYTES {
        return Err(Refusal::invalid(field, "must have at most 255 bytes"));
    }
    check_label(field, user)
}
