//! The last manifest, with all that the journal holds beyond it.

use std::collections::HashMap;
use std::io;

use bytes::Bytes;

use super::{Depth, Finding, Severity, format_1};
use crate::disk::{is_zero, read_if_present};
use crate::embedded::journal::{self, End, Generation};
use crate::embedded::manifest::Manifest;
use crate::embedded::manifest_file::{self, Contents};
use crate::embedded::segment;
use crate::{Disk, Error};

/// A running gateway can overwrite a file while it is read. Damage is what is found this often.
const READINGS_OF_DAMAGE: usize = 4;
const MOST_READINGS: usize = 100;
const WITHOUT_JOURNAL: &str = "A repair keeps the messages that reached their segments; what else changed \
    since the last checkpoint, such as a new subscription, is lost";

#[derive(Default)]
pub(super) struct State {
    pub(super) manifest: Manifest,
    /// Which of the manifest's two files it was read from.
    pub(super) whole_copy: Option<usize>,
    /// Offsets and bytes, by topic and first number.
    pub(super) appends: HashMap<(u32, u64), Vec<(u64, Bytes)>>,
    pub(super) findings: Vec<Finding>,
}

impl State {
    /// `names` are those of the folder's files.
    pub(super) fn read(disk: &dyn Disk, names: &[String], depth: Depth) -> Result<Self, Error> {
        let mut state = Self::read_manifest(disk)?;
        if state.whole_copy.is_some() {
            let generation = state.manifest.generation;
            state.read_journal(disk, generation, depth)?;
            state.read_journal(disk, generation + 1, depth)?;
        } else if names.iter().any(|name| format_1::is_document(name)) {
            state.findings.clear();
            state.manifest = format_1::read(disk, names, &mut state.findings)?;
        } else if !names.iter().any(|name| segment::parse_file_name(name).is_some()) {
            state.findings.clear();
        }
        Ok(state)
    }

    /// Reads until no checkpoint has come in between.
    pub(super) fn read_live(disk: &dyn Disk, names: &[String]) -> Result<Self, Error> {
        for reading in 1..=MOST_READINGS {
            let is_final = reading >= READINGS_OF_DAMAGE;
            let state = match Self::read(disk, names, Depth::Live) {
                Err(Error::Io(_)) if !is_final => continue,
                state => state?,
            };
            let is_sound = state.findings.iter().all(|finding| finding.severity == Severity::Interrupted);
            if (is_sound || is_final)
                && Self::read_manifest(disk)?.manifest.generation == state.manifest.generation
            {
                return Ok(state);
            }
        }
        Err(io::Error::other("the gateway writes checkpoints faster than they can be read; try again").into())
    }

    fn read_manifest(disk: &dyn Disk) -> Result<Self, Error> {
        let mut state = Self::default();
        let mut faults = Vec::new();
        for (copy, name) in manifest_file::NAMES.into_iter().enumerate() {
            match manifest_file::read(disk, name)? {
                Contents::Missing => faults.push((name, "is missing")),
                Contents::Damaged => faults.push((name, "is short or altered")),
                Contents::Whole(manifest) => {
                    if state.whole_copy.is_none() || manifest.generation > state.manifest.generation {
                        state.manifest = manifest;
                        state.whole_copy = Some(copy);
                    }
                }
            }
        }
        let (severity, outlook) = match state.whole_copy {
            Some(_) => (Severity::Recoverable, "Its other copy is whole, so nothing is lost"),
            None => {
                (Severity::Loss, "With both copies gone, a repair saves the messages but no subscription")
            }
        };
        for (name, fault) in faults {
            state.findings.push(Finding::in_topics(name, severity, format!("{fault}. {outlook}")));
        }
        Ok(state)
    }

    fn read_journal(&mut self, disk: &dyn Disk, generation: u64, depth: Depth) -> Result<(), Error> {
        if self.manifest.journal_bytes == 0 {
            return Ok(());
        }
        let name = journal::file_name(generation);
        let file = read_if_present(disk, name)?;
        let is_missing = file.is_none();
        let file = Bytes::from(file.unwrap_or_default());
        let read = Generation::read(&file, journal::tag(&self.manifest, generation));

        // A running gateway can make the file longer while it is read.
        let is_cut_short = read.is_cut_short && depth != Depth::Live;
        let fault = if is_missing {
            Some("is missing")
        } else if is_cut_short || (file.len() as u64) < self.manifest.journal_bytes {
            Some("is short")
        } else if read.end == End::Damaged || (self.manifest.is_closed && !is_zero(&file)) {
            Some("is altered")
        } else {
            None
        };
        let mut note =
            |severity, problem: String| self.findings.push(Finding::in_topics(name, severity, problem));
        match fault {
            Some(fault) if self.manifest.is_closed => {
                note(
                    Severity::Recoverable,
                    format!("{fault}. The gateway had stopped cleanly, so it held nothing"),
                );
            }
            Some(fault) => note(Severity::Loss, format!("{fault}. {WITHOUT_JOURNAL}")),
            None if read.end == End::Torn => {
                note(Severity::Interrupted, "ends in a write that was cut short".into())
            }
            None => {}
        }

        self.manifest.running = self.manifest.running.max(read.running);
        read.changes.into_iter().for_each(|change| self.manifest.apply(change));
        for (append, data) in read.appends {
            self.appends.entry((append.topic, append.first)).or_default().push((append.offset, data));
        }
        Ok(())
    }
}
