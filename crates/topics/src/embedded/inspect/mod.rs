//! Reading the folder without changing it: what it holds, what is wrong with it, and what can be saved.
//!
//! A start, a check, a repair and a backup all begin with an [`Inspection`].

mod finding;
mod format_1;
mod recover;
mod segments;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use self::finding::{Finding, Severity};
use self::segments::SegmentCheck;
use self::state::State;
use super::manifest::StoredTopic;
use super::{manifest_file, segment};
use crate::disk::open_if_present;
use crate::{Disk, Error, TopicSettings};

/// A folder with no more than this is read whole at every start.
const ALWAYS_READ_BYTES: u64 = if cfg!(test) { 0 } else { 256 << 20 };

/// How much of the segments is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// In a large folder, only the files that were written to since they were last known to be whole.
    Start,
    /// Every byte.
    Full,
    /// Every byte, while a gateway may be writing and deleting.
    Live,
}

/// The folder as it would be after recovery, and what stands in the way.
pub struct Inspection {
    disk: Arc<dyn Disk>,
    state: State,
    unsettled: Vec<Unsettled>,
    /// Files that nothing refers to any more.
    leftovers: Vec<String>,
}

/// A segment that was read, and may not be on disk as the manifest will say.
struct Unsettled {
    topic: u32,
    first: u64,
    /// The bytes at its end that neither the manifest nor the journal knew of.
    tail: Range<u64>,
}

/// What one topic holds that is intact.
#[derive(Clone, Debug)]
pub struct TopicSummary {
    pub name: String,
    pub messages: u64,
    pub subscriptions: usize,
}

/// Is given the name and the recovered contents of a file.
type Visit<'a> = dyn FnMut(&str, &[u8]) -> io::Result<()> + 'a;

impl Inspection {
    /// Blocks.
    pub fn of(disk: Arc<dyn Disk>, depth: Depth) -> Result<Self, Error> {
        Self::visiting(disk, depth, &mut |_, _| Ok(()))
    }

    pub fn findings(&self) -> &[Finding] {
        &self.state.findings
    }

    /// Whether it has neither a manifest nor a message, as before a first start.
    pub fn is_new(&self) -> bool {
        self.state.whole_copy.is_none() && self.state.manifest.topics.is_empty()
    }

    /// Whether it has any topic, be it only one of the gateway's own.
    pub fn has_topics(&self) -> bool {
        !self.state.manifest.topics.is_empty()
    }

    /// What [`Topics::set_note`](crate::Topics::set_note) has stored.
    pub fn note(&self, name: &str) -> Option<u64> {
        self.state.manifest.notes.get(name).copied()
    }

    /// Without the gateway's own.
    pub fn topics(&self) -> Vec<TopicSummary> {
        let summary = |topic: &StoredTopic| TopicSummary {
            name: topic.settings.name.clone(),
            messages: topic.segments.iter().map(|segment| segment.count()).sum(),
            subscriptions: topic.subscriptions.len(),
        };
        self.state.manifest.topics.values().filter(|topic| !topic.settings.internal).map(summary).collect()
    }

    pub(crate) fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    fn visiting(disk: Arc<dyn Disk>, depth: Depth, visit: &mut Visit<'_>) -> Result<Self, Error> {
        // Listed first, so that the state knows the topic of every segment here.
        let names = disk.list()?;
        let state = if depth == Depth::Live {
            State::read_live(&*disk, &names)?
        } else {
            State::read(&*disk, &names, depth)?
        };
        let leftovers = names.iter().filter(|name| format_1::is_document(name)).cloned().collect();
        let mut inspection = Self { disk, state, unsettled: Vec::new(), leftovers };

        let mut files = BTreeMap::<u32, BTreeSet<u64>>::new();
        for (topic, first) in names.iter().filter_map(|name| segment::parse_file_name(name)) {
            files.entry(topic).or_default().insert(first);
        }
        let mut topics = std::mem::take(&mut inspection.state.manifest.topics);
        for (&id, firsts) in &files {
            topics.entry(id).or_insert_with(|| inspection.adopt_topic(id, firsts));
        }
        let bytes: u64 = topics.values().flat_map(|topic| &topic.segments).map(|segment| segment.size).sum();
        let trusts_stamps = depth == Depth::Start && bytes > ALWAYS_READ_BYTES;

        for (id, mut topic) in topics {
            let files = files.remove(&id).unwrap_or_default();
            if topic.is_gone() {
                inspection.leftovers.extend(files.iter().map(|&first| segment::file_name(id, first)));
                continue;
            }
            SegmentCheck { inspection: &mut inspection, id, topic: &mut topic, trusts_stamps, visit }
                .run(&files)?;
            if !topic.settings.name.is_empty() {
                inspection.state.manifest.topics.insert(id, topic);
            }
        }
        if depth == Depth::Live {
            inspection.excuse_what_was_deleted()?;
        }
        Ok(inspection)
    }

    /// Stands in for a topic whose settings are lost. It gets its name from its first intact message.
    fn adopt_topic(&mut self, id: u32, firsts: &BTreeSet<u64>) -> StoredTopic {
        let first = firsts.first().copied().unwrap_or(1);
        let problem =
            format!("belongs to no known topic. A repair puts its messages in the topic recovered-{id:08x}");
        self.state.findings.push(Finding::in_topics(&segment::file_name(id, first), Severity::Loss, problem));
        StoredTopic { next: first, ..StoredTopic::new(TopicSettings::default()) }
    }

    /// A segment that a running gateway has deleted meanwhile is not missing.
    fn excuse_what_was_deleted(&mut self) -> Result<(), Error> {
        if self.state.findings.is_empty() {
            return Ok(());
        }
        let mut later = State::read_live(&*self.disk, &self.disk.list()?)?.manifest;
        let mut findings = Vec::new();
        for finding in std::mem::take(&mut self.state.findings) {
            let was_deleted = match finding.segment() {
                Some((topic, first)) if later.segment_mut(topic, first).is_none() => {
                    open_if_present(&*self.disk, &segment::file_name(topic, first))?.is_none()
                }
                _ => false,
            };
            if !was_deleted && finding.severity != Severity::Interrupted {
                findings.push(finding);
            }
        }
        self.state.findings = findings;
        Ok(())
    }

    fn refuse_a_loss(&self) -> Result<(), Error> {
        match self.findings().iter().find(|finding| finding.severity == Severity::Loss) {
            Some(loss) => Err(Error::Loss(loss.clone())),
            None => Ok(()),
        }
    }
}

/// Gives `add` the name and contents of each file of a folder that holds all that was acknowledged
/// before the call. A gateway may be running. Blocks.
pub fn back_up(disk: Arc<dyn Disk>, mut add: impl FnMut(&str, &[u8]) -> io::Result<()>) -> Result<(), Error> {
    let inspection = Inspection::visiting(disk, Depth::Live, &mut add)?;
    inspection.refuse_a_loss()?;
    let mut manifest = inspection.state.manifest;
    manifest.journal_bytes = 0;
    manifest.is_closed = false;
    manifest.notes.clear();
    manifest
        .topics
        .values_mut()
        .flat_map(|topic| &mut topic.segments)
        .for_each(|segment| segment.stamp = None);
    let contents = manifest_file::encode(&serde_json::to_vec(&manifest).map_err(io::Error::from)?, 0);
    for name in manifest_file::NAMES {
        add(name, &contents)?;
    }
    Ok(())
}
