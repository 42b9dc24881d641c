//! Holding one topic's segment files against what the manifest says of them.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use rangemap::RangeSet;

use super::{Finding, Inspection, Severity, Unsettled, Visit};
use crate::disk::{is_zero, open_if_present, read_if_present};
use crate::embedded::manifest::{StoredTopic, count_within};
use crate::embedded::segment::{self, Scanner, Segment};
use crate::{Attribute, Error, random_id_offset};

/// No disk leaves less than this unwritten.
const SECTOR: usize = 64;

pub(super) struct SegmentCheck<'a, 'b> {
    pub(super) inspection: &'a mut Inspection,
    pub(super) id: u32,
    pub(super) topic: &'a mut StoredTopic,
    pub(super) trusts_stamps: bool,
    pub(super) visit: &'a mut Visit<'b>,
}

/// A segment's file, with what the journal holds of it filled in.
struct Contents {
    bytes: Bytes,
    /// `None` if the file is missing.
    size_on_disk: Option<u64>,
    was_filled_in: bool,
}

/// What a scan of a file has found.
#[derive(Default)]
struct Scan {
    /// Messages that were stored, and are not there.
    damaged: RangeSet<u64>,
    /// Messages that a crash tore before they were acknowledged, with later ones intact behind them.
    torn: RangeSet<u64>,
    has_stray_bytes: bool,
}

impl SegmentCheck<'_, '_> {
    /// Leaves the topic with what is intact. `files` are the first numbers of those in the folder.
    pub(super) fn run(mut self, files: &BTreeSet<u64>) -> Result<(), Error> {
        let deleted =
            files.range(..self.topic.removed_below).map(|&first| segment::file_name(self.id, first));
        self.inspection.leftovers.extend(deleted);

        // The manifest may not know a file yet: its batch was synced in it, and is in no frame. Or its
        // frame is damaged.
        let mut segments = Vec::from(std::mem::take(&mut self.topic.segments));
        let listed: BTreeSet<u64> = segments.iter().map(|segment| segment.numbers.start).collect();
        for &first in files.range(self.topic.removed_below..).filter(|first| !listed.contains(first)) {
            segments.push(Segment::new(first, random_id_offset()?, self.inspection.state.manifest.running));
        }
        segments.sort_by_key(|segment| segment.numbers.start);

        for (index, segment) in segments.iter().enumerate() {
            let is_listed = listed.contains(&segment.numbers.start);
            if !is_listed && segment.numbers.start > self.topic.next {
                let problem =
                    format!("follows {} messages that are missing", segment.numbers.start - self.topic.next);
                self.note(segment, Severity::Loss, problem);
            }
            let limit = segments.get(index + 1).map_or(u64::MAX, |next| next.numbers.start);
            let checked = if self.is_known_whole(segment)? {
                segment.clone()
            } else {
                self.check(segment, is_listed, limit)?
            };
            self.topic.next = self.topic.next.max(checked.numbers.end);
            if checked.count() > 0 {
                self.topic.segments.push_back(checked);
            } else {
                self.inspection.leftovers.push(self.name(segment));
            }
        }
        // In a backup, a subscription can be newer than the segments. It must not skip what comes next.
        let read = self.topic.subscriptions.values().map(|subscription| subscription.progress.next);
        self.topic.next = read.fold(self.topic.next, u64::max);
        Ok(())
    }

    fn is_known_whole(&self, segment: &Segment) -> Result<bool, Error> {
        if !self.trusts_stamps || segment.stamp.is_none() {
            return Ok(false);
        }
        let Some(file) = open_if_present(&*self.inspection.disk, &self.name(segment))? else {
            return Ok(false);
        };
        Ok(file.size()? == segment.size && Some(file.stamp()?) == segment.stamp)
    }

    /// Reads the file, and gives the segment that it really is. No message of it is numbered `limit` or more.
    fn check(&mut self, recorded: &Segment, is_listed: bool, limit: u64) -> Result<Segment, Error> {
        let name = self.name(recorded);
        let contents = self.load(recorded)?;
        let mut segment = recorded.clone();
        let id_offset = segment::read_header(&contents.bytes, &name)?;
        if !is_listed {
            segment.id_offset = id_offset.unwrap_or(segment.id_offset);
        }
        let scan = self.scan(&contents.bytes, &mut segment, limit)?;
        let has_header = id_offset == Some(segment.id_offset);

        if !scan.damaged.is_empty() {
            self.note_damage(recorded, &contents, &scan.damaged);
        } else if contents.was_filled_in {
            let problem = format!(
                "{}. The journal holds what it lacks, so nothing is lost",
                fault(recorded, &contents)
            );
            self.note(recorded, Severity::Recoverable, problem);
        } else if !has_header && is_listed && segment.count() > 0 {
            self.note(
                recorded,
                Severity::Recoverable,
                "has an altered header. Its messages are intact".into(),
            );
        } else if scan.has_stray_bytes {
            self.note(
                recorded,
                Severity::Interrupted,
                "ends in a write that was cut short, or in other stray bytes".into(),
            );
        }
        let lost = recorded.lost.iter().chain(scan.damaged.iter()).chain(scan.torn.iter());
        segment.lost = lost.cloned().collect::<RangeSet<u64>>().into_iter().collect();

        if segment.count() > 0 {
            let has_grown = segment.numbers.end > recorded.numbers.end;
            let tail = if has_grown { recorded.size..segment.size } else { 0..0 };
            self.inspection.unsettled.push(Unsettled { topic: self.id, first: segment.numbers.start, tail });
            let mut bytes = Vec::from(contents.bytes);
            bytes.truncate(segment.size as usize);
            bytes[..segment::HEADER as usize].copy_from_slice(&segment::header(segment.id_offset));
            (self.visit)(&name, &bytes)?;
        }
        Ok(segment)
    }

    fn load(&self, segment: &Segment) -> Result<Contents, Error> {
        let file = read_if_present(&*self.inspection.disk, &self.name(segment))?;
        let size_on_disk = file.as_ref().map(|bytes| bytes.len() as u64);
        let mut bytes = file.unwrap_or_default();
        let mut was_filled_in = false;
        for (offset, data) in
            self.inspection.state.appends.get(&(self.id, segment.numbers.start)).into_iter().flatten()
        {
            let span = *offset as usize..*offset as usize + data.len();
            if bytes.get(span.clone()) != Some(data) {
                was_filled_in = true;
                bytes.resize(bytes.len().max(span.end), 0);
                bytes[span].copy_from_slice(data);
            }
        }
        Ok(Contents { bytes: bytes.into(), size_on_disk, was_filled_in })
    }

    /// Sets the segment's size and times from its intact records, and extends it over any beyond its end.
    fn scan(&mut self, bytes: &Bytes, segment: &mut Segment, limit: u64) -> Result<Scan, Error> {
        let mut scan = Scan::default();
        let mut scanner = Scanner::in_memory(bytes, self.id, segment.id_offset);
        let stored_end = segment.numbers.end;
        let mut expected = segment.numbers.start;
        segment.size = segment::HEADER;
        while let Some((span, message)) = scanner.next()? {
            if !(expected..limit).contains(&message.number) {
                continue;
            }
            if message.number > expected {
                let hole = &bytes[segment.size as usize..span.start as usize];
                let torn_from = if is_unwritten(hole, segment.size) { stored_end } else { u64::MAX };
                let torn_from = torn_from.clamp(expected, message.number);
                insert(&mut scan.damaged, expected..torn_from);
                insert(&mut scan.torn, torn_from..message.number);
            }
            if self.topic.settings.name.is_empty() {
                let project = message.attribute(Attribute::ProjectId).unwrap_or("default");
                self.topic.settings.name = format!("projects/{project}/topics/recovered-{:08x}", self.id);
            }
            expected = message.number + 1;
            segment.size = span.end;
            segment.note_time(message.time);
        }
        insert(&mut scan.damaged, expected..stored_end);
        segment.lost.iter().for_each(|given_up| scan.damaged.remove(given_up.clone()));
        scan.has_stray_bytes =
            !scan.torn.is_empty() || !is_zero(bytes.get(segment.size as usize..).unwrap_or_default());
        if expected > stored_end {
            segment.numbers.end = expected;
            segment.written = self.inspection.state.manifest.running;
        }
        Ok(scan)
    }

    fn note_damage(&mut self, recorded: &Segment, contents: &Contents, damaged: &RangeSet<u64>) {
        let waited_for = self.topic.unread();
        let count: u64 = damaged.iter().map(|range| range.end - range.start).sum();
        let unread: u64 = damaged.iter().map(|range| count_within(&waited_for, range)).sum();
        // Format 1 kept no sizes. Where even acknowledged messages are gone from the end, later ones may be too.
        let has_lost_its_end = recorded.size == segment::HEADER && damaged.contains(&(self.topic.next - 1));
        let (severity, outlook) = match unread {
            0 if has_lost_its_end => {
                (Severity::Loss, "Neither can any that came after them. A repair keeps the others".into())
            }
            0 => (Severity::Recoverable, "Every subscription had acknowledged them".into()),
            _ => {
                (Severity::Loss, format!("{unread} of them had not been read. A repair keeps all the others"))
            }
        };
        let topic =
            if self.topic.settings.internal { "the log of device states" } else { &self.topic.settings.name };
        let noun = if count == 1 { "message" } else { "messages" };
        let problem =
            format!("{}: {count} {noun} of {topic} cannot be read. {outlook}", fault(recorded, contents));
        self.note(recorded, severity, problem);
    }

    fn note(&mut self, segment: &Segment, severity: Severity, problem: String) {
        let finding = Finding::in_topics(&self.name(segment), severity, problem);
        self.inspection.state.findings.push(finding);
    }

    fn name(&self, segment: &Segment) -> String {
        segment::file_name(self.id, segment.numbers.start)
    }
}

fn fault(recorded: &Segment, contents: &Contents) -> &'static str {
    match contents.size_on_disk {
        None => "is missing",
        Some(size) if size < recorded.size => "is short",
        Some(_) if recorded.size == segment::HEADER => "is short or altered",
        Some(_) => "is altered",
    }
}

/// Whether some sector of `hole`, which starts at `offset`, never reached the disk. No record starts with a zero.
fn is_unwritten(hole: &[u8], offset: u64) -> bool {
    let to_next_sector = (offset.next_multiple_of(SECTOR as u64) - offset) as usize;
    hole.first() == Some(&0) || hole.get(to_next_sector..).unwrap_or_default().chunks(SECTOR).any(is_zero)
}

fn insert(set: &mut RangeSet<u64>, range: Range<u64>) {
    if !range.is_empty() {
        set.insert(range);
    }
}
