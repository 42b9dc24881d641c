//! JSON: one object, an array, objects one after another, or a list in a wrapper.

use std::fmt;
use std::io::Read;

use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::Map;

use crate::resources::{Resources, is_wrapped_list};
use crate::source::{NOT_UTF_8, Place, Source, gave_up};

pub(crate) fn is_start(head: &str) -> bool {
    head.trim_start().starts_with(['{', '[']) || head.contains("\n{") || head.contains("\n[")
}

pub(crate) fn read(mut source: Source<'_>, mut resources: Resources<'_>) {
    let (place, mut unread) = (source.place.clone(), &b""[..]);
    while !resources.is_stopped {
        let mut parser =
            serde_json::Deserializer::from_reader(std::mem::take(&mut unread).chain(&mut source));
        let error = loop {
            match parser.end() {
                Ok(()) => return resources.finish(),
                Err(error) if error.is_io() => break error,
                Err(_) => {}
            }
            if let Err(error) =
                (Objects { place: &place, resources: &mut resources }).deserialize(&mut parser)
            {
                break error;
            }
        };
        if resources.is_stopped {
            return;
        }
        // Values one after another do not depend on each other, so reading goes on at the next.
        // One that was cut short is noticed only there, and is named by its own line.
        let line = if opening(&place).is_empty() { place.line() } else { place.record_line.get().max(1) };
        let cause = explain(&error);
        while opening(&place).is_empty() && source.read(&mut [0]).is_ok_and(|size| size == 1) {}
        if error.is_io() || opening(&place).is_empty() {
            return resources.fault(line, if error.is_eof() { cause } else { gave_up(cause) });
        }
        resources.fault(line, format!("{cause} Reading goes on at line {}.", place.line()));
        unread = opening(&place);
    }
}

/// The bracket that was read last, if it starts a line.
fn opening(place: &Place) -> &'static [u8] {
    match &place.last.get() {
        b"\n{" => b"{",
        b"\n[" => b"[",
        _ => b"",
    }
}

fn explain(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    match cause {
        _ if error.is_io() => cause.to_owned(),
        _ if error.is_eof() => "The file ends in the middle of its JSON, so it was cut short.".into(),
        "invalid unicode code point" => NOT_UTF_8.into(),
        _ => format!("This is not valid JSON: {}.", &cause[..cause.floor_char_boundary(200)]),
    }
}

/// Hands on each object as soon as it has been read, however it is wrapped.
struct Objects<'a, 'sink> {
    place: &'a Place,
    resources: &'a mut Resources<'sink>,
}

impl<'sink> Objects<'_, 'sink> {
    fn inner(&mut self) -> Objects<'_, 'sink> {
        Objects { place: self.place, resources: self.resources }
    }
}

impl<'de> DeserializeSeed<'de> for Objects<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Objects<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a device or a registry")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        self.place.begin_record();
        let (line, mut fields, mut is_wrapper) = (self.place.line(), Map::new(), false);
        while let Some(name) = entries.next_key::<String>()? {
            if is_wrapped_list(&name) {
                is_wrapper = true;
                entries.next_value_seed(self.inner())?;
            } else {
                fields.insert(name, entries.next_value()?);
            }
        }
        if is_wrapper {
            self.resources.end_wrapper(line, &fields)
        } else {
            self.resources.add(line, fields)
        }
        if self.resources.is_stopped { Err(A::Error::custom("stopped")) } else { Ok(()) }
    }
}
