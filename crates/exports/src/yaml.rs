//! YAML as gcloud writes it. Every scalar stays text, which the API takes for any field, so that an
//! id such as `no` or a serial number such as `007` keeps its spelling.

use std::cell::Cell;
use std::io::{BufRead as _, BufReader, ErrorKind};

use saphyr_parser::{Event, Input, Parser, ScalarStyle};
use serde_json::{Map, Value};

use crate::quote;
use crate::resources::{Resources, is_wrapped_list};
use crate::source::{NOT_UTF_8, Place, Source, gave_up};

const MAX_DEPTH: usize = 16;

type Step<T> = Result<T, (u64, String)>;
/// A line, a name and a value.
type Entry = (u64, String, Value);

pub(crate) fn is_start(head: &str) -> bool {
    let names = ["id:", "name:", "deviceid:", "config:", "credentials:", "devices:"];
    head.lines()
        .any(|line| names.iter().any(|name| line.trim_start_matches(['-', ' ', '\t']).starts_with(name)))
}

pub(crate) fn read(source: Source<'_>, resources: Resources<'_>) {
    let (place, failure) = (source.place.clone(), Cell::new(None));
    let lines = BufReader::new(source).lines().zip(1..).map_while(|(line, number)| {
        let cause = |error: std::io::Error| match error.kind() {
            ErrorKind::InvalidData => NOT_UTF_8.to_owned(),
            _ => error.to_string(),
        };
        line.map_err(|error| failure.set(Some((number, cause(error))))).ok()
    });
    let parser =
        Parser::new_from_iter(lines.flat_map(|line| line.chars().chain(['\n']).collect::<Vec<_>>()).fuse());
    let mut reader = Reader { parser, place: &place, failure: &failure, resources };
    match reader.documents() {
        Ok(()) => reader.resources.finish(),
        Err((line, cause)) => reader.resources.fault(line, gave_up(cause)),
    }
}

struct Reader<'a, 'sink, T: Input> {
    parser: Parser<'a, T>,
    place: &'a Place,
    /// To the parser, a read that fails looks like the end of the file.
    failure: &'a Cell<Option<(u64, String)>>,
    resources: Resources<'sink>,
}

impl<'a, T: Input> Reader<'a, '_, T> {
    fn next(&mut self) -> Step<(u64, Event<'a>)> {
        match (self.parser.next_event(), self.failure.take()) {
            (_, Some(failure)) => Err(failure),
            (None, _) => Err((self.place.line(), "The YAML ends too soon.".into())),
            (Some(Ok((event, span))), _) => Ok((span.start.line() as u64, event)),
            (Some(Err(error)), _) => {
                Err((error.marker().line() as u64, format!("This is not valid YAML: {}.", error.info())))
            }
        }
    }

    fn documents(&mut self) -> Step<()> {
        while !self.resources.is_stopped {
            match self.next()? {
                (_, Event::StreamEnd) => break,
                (_, Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd) => {}
                start => self.objects(start, 0)?,
            }
        }
        Ok(())
    }

    /// Hands on each mapping, however it is wrapped.
    fn objects(&mut self, (line, event): (u64, Event<'a>), depth: usize) -> Step<()> {
        match event {
            Event::SequenceStart(..) if depth < MAX_DEPTH => {
                self.items(|reader, item| reader.objects(item, depth + 1))
            }
            Event::MappingStart(..) if depth < MAX_DEPTH => self.mapping(line, depth),
            other => {
                if !self.value((line, other), depth)?.is_null() {
                    self.resources.fault(line, "This is neither a device nor a registry.".into());
                }
                Ok(())
            }
        }
    }

    fn mapping(&mut self, start: u64, depth: usize) -> Step<()> {
        self.place.begin_record();
        let (mut entries, mut is_wrapper) = (Vec::<Entry>::new(), false);
        while let Some((line, name)) = self.key()? {
            let value = self.next()?;
            if is_wrapped_list(&name) {
                is_wrapper = true;
                self.objects(value, depth + 1)?;
                continue;
            }
            // No resource has this many fields.
            if entries.len() > 256 || entries.iter().any(|(_, known, _)| *known == name) {
                let next = start_of_next(&entries).ok_or_else(|| {
                    (
                        line,
                        format!(
                            "{} cannot be told from the device before it. Put a line of --- between them.",
                            quote(&name)
                        ),
                    )
                })?;
                let rest = entries.split_off(next);
                self.resources.add(entries[0].0, fields(entries));
                self.place.begin_record();
                entries = rest;
            }
            entries.push((line, name, self.value(value, depth + 1)?));
        }
        let line = entries.first().map_or(start, |(line, ..)| *line);
        if is_wrapper {
            self.resources.end_wrapper(line, &fields(entries))
        } else {
            self.resources.add(line, fields(entries))
        }
        Ok(())
    }

    fn value(&mut self, (line, event): (u64, Event<'a>), depth: usize) -> Step<Value> {
        match event {
            _ if depth >= MAX_DEPTH => Err((line, "The YAML is nested too deeply.".into())),
            Event::Scalar(text, ScalarStyle::Plain, ..) if matches!(&*text, "" | "~" | "null") => {
                Ok(Value::Null)
            }
            Event::Scalar(text, ..) => Ok(text.into()),
            Event::SequenceStart(..) => {
                let mut items = Vec::new();
                self.items(|reader, item| reader.value(item, depth + 1).map(|value| items.push(value)))?;
                Ok(items.into())
            }
            Event::MappingStart(..) => {
                let mut fields = Map::new();
                while let Some((_, name)) = self.key()? {
                    let value = self.next()?;
                    fields.insert(name, self.value(value, depth + 1)?);
                }
                Ok(fields.into())
            }
            _ => Err((line, "A YAML alias is not read. Write its value out.".into())),
        }
    }

    fn items(&mut self, mut visit: impl FnMut(&mut Self, (u64, Event<'a>)) -> Step<()>) -> Step<()> {
        loop {
            match self.next()? {
                (_, Event::SequenceEnd) => return Ok(()),
                item => visit(self, item)?,
            }
        }
    }

    /// `None` at the end of the mapping.
    fn key(&mut self) -> Step<Option<(u64, String)>> {
        match self.next()? {
            (line, _) if self.resources.is_stopped => Err((line, String::new())),
            (_, Event::MappingEnd) => Ok(None),
            (line, Event::Scalar(name, ..)) => Ok(Some((line, name.into_owned()))),
            (line, _) => Err((line, "The name of a field must be text.".into())),
        }
    }
}

fn fields(entries: Vec<Entry>) -> Map<String, Value> {
    entries.into_iter().map(|(_, name, value)| (name, value)).collect()
}

/// `describe >> file` leaves nothing between two resources. gcloud sorts each one's fields, so the next
/// begins where the alphabet starts over, which may be before the first field that repeats: `blocked`
/// is there only for a blocked device. `None` if gcloud did not write these.
fn start_of_next(entries: &[Entry]) -> Option<usize> {
    let next =
        entries.windows(2).position(|pair| pair[0].1 > pair[1].1).map_or(entries.len(), |last| last + 1);
    let has = |name: &str| entries[..next].iter().any(|(_, known, _)| known == name);
    let is_whole = has("id") && has("name") && ((has("config") && has("numId")) || has("mqttConfig"));
    is_whole.then_some(next)
}
