//! A file as UTF-8 with `\n` line ends, and how far it has been read.

use std::cell::Cell;
use std::io::{self, BufRead as _, BufReader, Cursor, Read};
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// The form is told from this much.
const HEAD_BYTES: u64 = 64 * 1024;
/// Several times the largest device. It bounds the memory that an unclosed quote can take.
const MAX_RECORD_BYTES: usize = 2 << 20;

pub(crate) const NOT_UTF_8: &str =
    "The text is not UTF-8. Save the file as UTF-8 (in Excel, as \"CSV UTF-8\").";

pub(crate) struct Source<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    is_after_return: bool,
    pub(crate) place: Rc<Place>,
}

/// Shared, since a parser holds the source while its visitor asks where it is.
#[derive(Default)]
pub(crate) struct Place {
    line_ends: Cell<u64>,
    record_bytes: Cell<usize>,
    /// Where the latest record began.
    pub(crate) record_line: Cell<u64>,
    /// The last two bytes that were read.
    pub(crate) last: Cell<[u8; 2]>,
}

impl Place {
    /// Of the last byte that was read.
    pub(crate) fn line(&self) -> u64 {
        self.line_ends.get() + u64::from(self.last.get()[1] != b'\n')
    }

    pub(crate) fn begin_record(&self) {
        self.record_bytes.set(0);
        self.record_line.set(self.line());
    }
}

impl<'a> Source<'a> {
    /// Also gives the start of the text.
    pub(crate) fn open(file: impl Read + 'a) -> io::Result<(String, Self)> {
        let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let mut head = Vec::new();
        (&mut text).take(HEAD_BYTES).read_to_end(&mut head)?;
        if head.contains(&0) {
            return Err(io::Error::other(
                "The file holds NUL bytes, as a workbook, an archive or UTF-16 with no byte-order mark does. \
                 Save it as UTF-8 text (in Excel, as \"CSV UTF-8\").",
            ));
        }
        let start = String::from_utf8_lossy(&head).replace('\r', "\n");
        // The last line ends as the others do.
        let whole = Box::new(Cursor::new(head).chain(text).chain(&b"\n"[..]));
        Ok((start, Self { text: BufReader::new(whole), is_after_return: false, place: Rc::default() }))
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (place, mut filled) = (&*self.place, 0);
        if place.record_bytes.get() > MAX_RECORD_BYTES {
            return Err(io::Error::other(
                "A record has more than 2 MB; look for a quote that is never closed.",
            ));
        }
        while filled < buffer.len() {
            let Some(&byte) = self.text.fill_buf()?.first() else { break };
            self.text.consume(1);
            if std::mem::replace(&mut self.is_after_return, byte == b'\r') && byte == b'\n' {
                continue;
            }
            let byte = if byte == b'\r' { b'\n' } else { byte };
            buffer[filled] = byte;
            filled += 1;
            place.line_ends.set(place.line_ends.get() + u64::from(byte == b'\n'));
            place.last.set([place.last.get()[1], byte]);
        }
        place.record_bytes.set(place.record_bytes.get() + filled);
        Ok(filled)
    }
}

/// The fault for something that ends the reading of a file.
pub(crate) fn gave_up(cause: impl std::fmt::Display) -> String {
    format!("{cause} The rest of the file was not read.")
}
