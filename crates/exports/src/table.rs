//! CSV from a factory or a spreadsheet.

use std::collections::HashSet;
use std::io::Read;

use csv::{ByteRecord, Reader, ReaderBuilder};
use serde_json::json;

use crate::source::{NOT_UTF_8, Source, gave_up};
use crate::{Item, Sink, folded, is_spacing, quote, read_blocked};

#[derive(Clone, PartialEq, Eq, Hash)]
enum Column {
    Id,
    NumId,
    PublicKey,
    Blocked,
    Metadata(String),
    Unknown,
    Nameless,
}

/// The one with which some row near the top is a header.
pub(crate) fn delimiter(head: &str) -> Option<u8> {
    // Each line by itself, since a title may hold a stray quote.
    let has_header = |&delimiter: &u8| head.lines().any(|line| header(line.as_bytes(), delimiter).is_some());
    b",;\t|".iter().copied().find(has_header)
}

pub(crate) fn read(source: Source<'_>, delimiter: u8, sink: Sink<'_>) {
    let place = source.place.clone();
    let mut source = std::io::BufReader::new(source);
    let mut lines = std::io::BufRead::split(&mut source, b'\n').map_while(Result::ok).zip(1..);
    let Some((titles, top)) = lines.find_map(|(line, number)| Some((header(&line, delimiter)?, number)))
    else {
        return;
    };
    let columns: Vec<_> = titles.iter().map(|title| Column::of(title)).collect();
    for item in check_header(&titles, &columns) {
        let is_fault = matches!(item, Item::Fault(_));
        if !sink(top, item) || is_fault {
            return;
        }
    }

    let (mut rows, mut row) = (reader(source, delimiter), ByteRecord::new());
    loop {
        place.begin_record();
        let earliest = top + rows.position().line();
        match rows.read_byte_record(&mut row) {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => {
                sink(earliest, Item::Fault(gave_up(error)));
                return;
            }
        }
        // Counted back from its end, because empty lines before a row are skipped unseen.
        let height = 1 + row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line = earliest.max(top + rows.position().line() - height);
        if read_row(&columns, &row)
            .unwrap_or_else(|fault| Some(Item::Fault(fault)))
            .is_some_and(|item| !sink(line, item))
        {
            return;
        }
    }
}

fn reader<R: Read>(text: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// The titles of the columns, if this line has the two that are needed.
fn header(line: &[u8], delimiter: u8) -> Option<Vec<String>> {
    let titles = line.split(|&byte| byte == delimiter).map(String::from_utf8_lossy);
    let titles: Vec<_> = titles.map(|title| title.trim().trim_matches('"').trim().to_owned()).collect();
    let has = |wanted| titles.iter().any(|title| Column::of(title) == wanted);
    if titles.len() < 2 || !has(Column::Id) || !has(Column::PublicKey) {
        return None;
    }
    let quoted = reader(line, delimiter).into_byte_records().next()?.ok()?;
    Some(
        quoted
            .iter()
            .map(|title| String::from_utf8_lossy(title).trim().trim_matches('"').to_owned())
            .collect(),
    )
}

impl Column {
    fn of(title: &str) -> Self {
        match folded(title).as_str() {
            "id" | "deviceid" => Self::Id,
            "numid" => Self::NumId,
            "publickey" => Self::PublicKey,
            "blocked" => Self::Blocked,
            "" => Self::Nameless,
            _ => metadata_key(title).map_or(Self::Unknown, Self::Metadata),
        }
    }
}

/// Metadata keys are case-sensitive, so a key keeps its case unless the whole title was put in capitals
/// or title case.
fn metadata_key(title: &str) -> Option<String> {
    let (prefix, rest) = title.trim_matches(is_spacing).split_at_checked("metadata".len())?;
    let key = rest.trim_start_matches(|c| c == '.' || is_spacing(c));
    if !prefix.eq_ignore_ascii_case("metadata") || key.is_empty() || key == rest {
        return None;
    }
    let is_camel_case =
        key.as_bytes().windows(2).any(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let key = key.replace(' ', "_");
    Some(if prefix == "metadata" || is_camel_case { key } else { key.to_ascii_lowercase() })
}

fn check_header(titles: &[String], columns: &[Column]) -> Vec<Item> {
    let mut seen = HashSet::new();
    let check = |(title, column): (&String, _)| match column {
        &Column::Nameless => None,
        Column::Unknown => Some(Item::Remark(format!(
            "The column {} is left out. The known ones are id, public_key, blocked, num_id and metadata.KEY.",
            quote(title)
        ))),
        _ => (!seen.insert(column))
            .then(|| Item::Fault(gave_up(format!("The column {} stands twice.", quote(title))))),
    };
    titles.iter().zip(columns).filter_map(check).collect()
}

/// Nothing for an empty row, a comment, or the header of a file that was appended.
fn read_row(columns: &[Column], row: &ByteRecord) -> Result<Option<Item>, String> {
    let cells = row.iter().map(|cell| str::from_utf8(cell).map(str::trim).map_err(|_| NOT_UTF_8));
    let cells = cells.collect::<Result<Vec<_>, _>>()?;
    let is_comment = columns[0] == Column::Id && cells[0].starts_with('#');
    let is_header = cells.len() == columns.len()
        && cells.iter().zip(columns).all(|(cell, column)| Column::of(cell) == *column);
    if is_comment || is_header || cells.iter().all(|cell| cell.is_empty()) {
        return Ok(None);
    }
    if row.iter().any(|cell| cell.starts_with(b" ") && cell.trim_ascii_start().starts_with(b"\"")) {
        return Err("A space stands between a separator and an opening quote. Remove it.".into());
    }
    if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
        let cure = "Put a value that holds the separator in quotes.";
        return Err(format!("The row has {} cells, and the header {}. {cure}", cells.len(), columns.len()));
    }
    if !columns.iter().take(cells.len()).any(|column| *column == Column::PublicKey) {
        return Err(format!(
            "The row {} has no public_key cell. A key of several lines must be in quotes.",
            quote(cells[0])
        ));
    }
    let mut fields = json!({});
    for (column, cell) in columns.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()) {
        match column {
            Column::Id => fields["id"] = cell.into(),
            // A spreadsheet keeps 15 digits, and a numId has 16.
            Column::NumId if !cell.bytes().all(|byte| byte.is_ascii_digit()) => {
                return Err(format!(
                    "num_id must be only digits, not {}. Format that column as text.",
                    quote(cell)
                ));
            }
            Column::NumId => fields["numId"] = cell.into(),
            Column::PublicKey => {
                let pem = format!("{}\n", cell.replace("\\r", "").replace("\\n", "\n").trim_end());
                fields["credentials"] = json!([{ "publicKey": { "key": pem } }]);
            }
            Column::Blocked => fields["blocked"] = read_blocked(cell)?.into(),
            Column::Metadata(key) => fields["metadata"][key] = cell.into(),
            Column::Unknown | Column::Nameless => {}
        }
    }
    if fields["id"].is_null() {
        return Err("The row has no id.".into());
    }
    Ok(Some(Item::Device { registry: None, fields }))
}
