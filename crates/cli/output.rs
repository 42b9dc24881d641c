//! Tables and sentences for people, JSON for scripts. Results go to standard output, and remarks to
//! standard error.

use std::fmt::Display;
use std::io::{self, Write as _};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::Value;
use tabwriter::TabWriter;
use weirgate_gateway::auth::decode_base64;

use crate::text::is_dash;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

/// A list that is printed a page at a time, so that its length costs no memory.
pub(crate) struct Table<'a> {
    json: bool,
    /// Names, with a tab between each two.
    header: &'a str,
    row: &'a dyn Fn(&Value) -> Vec<String>,
    rows: usize,
}

impl Output {
    /// The outcome of a change.
    pub(crate) fn done(self, reply: &Value, sentence: impl Display) -> io::Result<()> {
        if self.json { print_json(reply) } else { say(printable(&sentence.to_string())) }
    }

    pub(crate) fn describe(self, resource: &Value) -> io::Result<()> {
        if self.json {
            return print_json(resource);
        }
        let mut table = TabWriter::new(io::stdout().lock());
        write_fields(&mut table, "", resource)?;
        table.flush()
    }

    pub(crate) fn table<'a>(self, header: &'a str, row: &'a dyn Fn(&Value) -> Vec<String>) -> Table<'a> {
        Table { json: self.json, header, row, rows: 0 }
    }
}

impl Table<'_> {
    pub(crate) fn add(&mut self, page: &[Value]) -> io::Result<()> {
        let mut lines = TabWriter::new(io::stdout().lock());
        for item in page {
            let is_first = self.rows == 0;
            self.rows += 1;
            if self.json {
                write!(lines, "{}\n{}", if is_first { '[' } else { ',' }, json_line(item))?;
                continue;
            }
            if is_first {
                writeln!(lines, "{}", self.header)?;
            }
            writeln!(lines, "{}", (self.row)(item).join("\t"))?;
        }
        lines.flush()
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        match (self.json, self.rows) {
            (true, 0) => say("[]")?,
            (true, _) => say("\n]")?,
            (false, 0) => note("There are none."),
            (false, _) => {}
        }
        Ok(())
    }

    pub(crate) fn print(mut self, all: &[Value]) -> io::Result<()> {
        self.add(all)?;
        self.finish()
    }
}

fn write_fields(table: &mut impl io::Write, path: &str, value: &Value) -> io::Result<()> {
    match value {
        Value::Object(fields) => fields.iter().try_for_each(|(name, value)| {
            let dot = if path.is_empty() { "" } else { "." };
            write_fields(table, &format!("{path}{dot}{}", printable(name)), value)
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .try_for_each(|(index, item)| write_fields(table, &format!("{path}[{index}]"), item)),
        _ if matches!(path, "config.binaryData" | "state.binaryData") => {
            writeln!(table, "{path}\t{}", payload(value))
        }
        Value::String(pem) if path.starts_with("credentials") => {
            writeln!(table, "{path}\t{}", pem.lines().map(printable).collect::<Vec<_>>().join("\n\t"))
        }
        _ => writeln!(table, "{path}\t{}", cell(value)),
    }
}

/// A line on standard error that keeps being redrawn. Only a terminal gets it.
pub(crate) fn progress() -> ProgressBar {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    line.enable_steady_tick(Duration::from_millis(200));
    line
}

/// Has `write` fill a file that only its owner can read, or standard output for `-`. The file appears
/// only once it is whole, so a failure leaves an older one of that name as it was.
pub(crate) async fn write_whole<T>(
    path: &Path,
    write: impl AsyncFnOnce(&mut dyn io::Write) -> Result<T>,
) -> Result<T> {
    let fill = async |target: &mut dyn io::Write| {
        let mut buffered = io::BufWriter::with_capacity(1 << 16, target);
        let outcome =
            write(&mut buffered).await.and_then(|outcome| Ok(buffered.flush().map(|()| outcome)?));
        // As a message, so that a closed pipe does not pass for a reader who has had enough.
        outcome.map_err(|error| if error.is::<io::Error>() { anyhow!("{error:#}") } else { error })
    };
    if is_dash(path) {
        return fill(&mut io::stdout()).await;
    }
    let describe = || format!("cannot write {}", path.display());
    ensure!(
        path.metadata().map_or(true, |it| it.is_file()),
        "{} is not a plain file; - is standard output",
        path.display()
    );
    let folder = std::path::absolute(path)?.parent().map(Path::to_owned).with_context(describe)?;
    let mut file = tempfile::NamedTempFile::new_in(&folder).with_context(describe)?;
    let outcome = fill(&mut file).await?;
    file.as_file().sync_all().with_context(describe)?;
    file.persist(path).with_context(describe)?;
    std::fs::File::open(folder)?.sync_all()?;
    Ok(outcome)
}

pub(crate) fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

pub(crate) fn note(line: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "{line}");
}

pub(crate) fn print_json(value: &Value) -> io::Result<()> {
    say(escape_json(&format!("{value:#}")))
}

pub(crate) fn json_line(value: &Value) -> String {
    escape_json(&value.to_string())
}

/// JSON escapes only ASCII's control characters, and a terminal obeys more.
fn escape_json(json: &str) -> String {
    escape(json, |c| c > '~' && steers_a_terminal(c), |c| format!("\\u{:04x}", u32::from(c)))
}

/// Text from a device or a file, which must neither steer the terminal nor pass for another line.
pub(crate) fn printable(text: &str) -> String {
    escape(text, steers_a_terminal, |c| c.escape_default().to_string())
}

fn escape(text: &str, is_unsafe: fn(char) -> bool, spell: fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if is_unsafe(c) {
            safe.push_str(&spell(c))
        } else {
            safe.push(c)
        }
        safe
    })
}

/// Control characters, line separators, and the marks that reorder what follows.
fn steers_a_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(crate) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text),
        other => printable(&other.to_string()),
    }
}

/// The cells at these JSON pointers.
pub(crate) fn cells(item: &Value, pointers: &[&str]) -> Vec<String> {
    pointers.iter().map(|pointer| cell(item.pointer(pointer).unwrap_or(&Value::Null))).collect()
}

/// A base64 field as the text that it holds, or else marked as base64.
pub(crate) fn payload(field: &Value) -> String {
    let bytes = decode_base64(str_of(field).as_bytes()).ok();
    match bytes.and_then(|bytes| String::from_utf8(bytes).ok()) {
        Some(text) => printable(&text),
        None => format!("base64:{}", cell(field)),
    }
}

/// A field's text. The API leaves out one that is empty.
pub(crate) fn str_of(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}

/// A field's items. The API leaves out a list that is empty.
pub(crate) fn items(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}

/// `1 device`, `2 devices`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix("ry")) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ries"),
        _ => format!("{count} {noun}s"),
    }
}
