//! Reads the files in which people hold their fleets: gcloud's JSON and YAML, EMQX's JSON, CSV, and
//! Weirgate's own export.
//!
//! The form is told from the contents, and a file of any size is read in constant memory. Each device
//! comes out in Google's JSON; whether it is valid is for the gateway to say.

mod emqx;
mod json;
mod resources;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod yaml;

use std::io::Read;

use serde_json::Value;

use crate::resources::Resources;
use crate::source::Source;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// `registry` is the whole name of its registry, if the file gives one. Beside Google's fields,
    /// `gateways` lists the gateways that it is bound to.
    Device {
        registry: Option<String>,
        fields: Value,
    },
    Registry {
        name: String,
        fields: Value,
    },
    /// A quota, limit or other setting from Weirgate's own export.
    Setting {
        name: String,
        fields: Value,
    },
    /// Something in the file that could not be read, and why.
    Fault(String),
    /// Something in the file that was left out or read in a way that the reader should know of.
    Remark(String),
}

/// Takes each item and the line on which it starts. False stops the reading.
pub type Sink<'a> = &'a mut dyn FnMut(u64, Item) -> bool;

pub fn read(file: impl Read, sink: Sink<'_>) {
    let (head, source) = match Source::open(file) {
        Ok(opened) => opened,
        Err(error) => {
            sink(1, Item::Fault(error.to_string()));
            return;
        }
    };
    let mut is_empty = true;
    let noting = &mut |line, item| {
        is_empty &= matches!(item, Item::Remark(_));
        sink(line, item)
    };
    if let Some(delimiter) = table::delimiter(&head) {
        table::read(source, delimiter, noting);
    } else if json::is_start(&head) {
        json::read(source, Resources::new(noting));
    } else if yaml::is_start(&head) {
        yaml::read(source, Resources::new(noting));
    } else if !head.trim().is_empty() {
        let fault = "The file is not JSON or YAML, and has no CSV header with both id and public_key. \
                     The table that `gcloud iot devices list` prints holds no keys.";
        noting(1, Item::Fault(fault.into()));
    }
    if is_empty {
        sink(1, Item::Fault("The file holds no device and no registry.".into()));
    }
}

/// A field's or column's name without its letter case and its spacing.
fn folded(name: &str) -> String {
    name.chars().filter(|&c| !is_spacing(c)).map(|c| c.to_ascii_lowercase()).collect()
}

fn is_spacing(c: char) -> bool {
    c.is_whitespace() || matches!(c, '_' | '-' | '\u{feff}' | '\u{200b}')
}

/// A value from the file, short enough for a message.
fn quote(text: &str) -> String {
    let end = text.floor_char_boundary(60);
    format!("\"{}{}\"", &text[..end], if end < text.len() { "…" } else { "" })
}

/// The text of a string, a number or a boolean.
fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        // A tool that holds all numbers as floats writes 0 as 0.0.
        Value::Number(number) => number.to_string().trim_end_matches(".0").to_owned(),
        other => other.to_string(),
    }
}

/// A word that is not known never lets a device in.
fn read_blocked(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "0" | "" => Ok(false),
        _ => Err(format!("blocked must be true or false, not {}.", quote(text))),
    }
}
