//! Entries on their way to the registry: folding, bounds, and the log.

use std::hash::BuildHasher as _;
use std::mem::discriminant;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_quota::Instant;
use weirgate_registry::{ActivityRow, Store, UnixMicros};

use super::{Entry, EventType, Note, Outcome, Status};
use crate::{Now, Refusal, sha256};

/// Repeats are folded into an entry for this long after it began.
const FOLD_FOR: Duration = Duration::from_secs(60);
/// How many entries may be in memory: of those who signed in, of failed sign-ins to real devices,
/// and of strangers. Each has its own bound, so that a flood of one kind drops none of another.
const MAX_OPEN: [usize; 3] = [50_000, 10_000, 500];
/// Times are kept rising across a smaller step back of the clock. After a larger one, they follow it.
const CLOCK_WOBBLE: UnixMicros = 60_000_000;
/// Made-up agents share this many histories in each project.
const AGENT_HISTORIES: u8 = u8::MAX;

#[derive(Clone, Copy)]
pub(super) struct History {
    pub(super) number: i64,
    keep: u64,
    /// Its place in `MAX_OPEN`.
    bound: usize,
}

/// The four histories of one device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lane {
    Routine,
    Refusals,
    SignIns,
    Admin,
}

impl History {
    pub(super) fn of_device(num_id: u64, lane: Lane) -> Self {
        let keep = if matches!(lane, Lane::Routine | Lane::Refusals) { 50 } else { 20 };
        Self {
            number: ((num_id << 2) & i64::MAX as u64) as i64 + lane as i64,
            keep,
            bound: usize::from(lane == Lane::SignIns),
        }
    }

    pub(super) fn of_agent(project: &str, agent: &str) -> Self {
        Self::named(&format!("agents {project} {}", sha256(agent.as_bytes())[0] % AGENT_HISTORIES), 200, 0)
    }

    pub(super) fn of_token(project: &str, token: &str) -> Self {
        Self::named(&format!("token {project} {token}"), 1_000, 0)
    }

    pub(super) fn of_strangers(project: &str) -> Self {
        Self::named(&format!("strangers {project}"), 1_000, 2)
    }

    /// Negative, so that it is no device's.
    fn named(name: &str, keep: u64, bound: usize) -> Self {
        let hash = sha256(name.as_bytes())
            .into_iter()
            .take(8)
            .fold(0, |hash: i64, byte| hash << 8 | i64::from(byte));
        Self { number: hash | i64::MIN, keep, bound }
    }
}

#[derive(Default)]
pub(crate) struct Outlet {
    open: Mutex<Open>,
    /// Held while writing, so that a reader who gets it next finds everything before.
    writing: tokio::sync::Mutex<()>,
    pub(crate) dropped: AtomicU64,
    /// Whether the last write failed. Its entries are still in memory, and are tried again.
    is_failing: AtomicBool,
}

#[derive(Default)]
struct Open {
    /// By a hash of what makes two entries repeats of one another.
    entries: HashMap<u64, Pending>,
    counts: [usize; 3],
    last_time: UnixMicros,
}

#[derive(Clone)]
struct Pending {
    entry: Entry,
    project: String,
    subject: String,
    history: History,
    folds_until: Instant,
    /// The time under which it was last written.
    written: Option<UnixMicros>,
    is_logged: bool,
}

impl Outlet {
    /// `describe` completes a new entry, and may turn it down. A repeat costs no text and no quota.
    pub(super) fn add(
        &self,
        project: &str,
        history: History,
        subject: &str,
        note: Note<'_>,
        describe: impl FnOnce(&mut Entry) -> bool,
        now: Now,
    ) {
        let open = &mut *self.open.lock();
        let is_just_ahead = (now.unix..now.unix + CLOCK_WOBBLE).contains(&open.last_time);
        let time = if is_just_ahead { open.last_time + 1 } else { now.unix };
        open.last_time = time;
        let cause = match &note.outcome {
            Outcome::Refused(Refusal::Quota(it))
            | Outcome::Delayed(Refusal::Quota(it))
            | Outcome::Observed(it) => Some((None, None, Some(it.id))),
            Outcome::Refused(Refusal::Token(error)) => Some((None, Some(discriminant(error)), None)),
            Outcome::Refused(refusal) | Outcome::Delayed(refusal) => {
                Some((Some(discriminant(refusal)), None, None))
            }
            Outcome::Done(_) if note.event == EventType::Admin => Some((None, None, None)),
            Outcome::Done(_) | Outcome::Ended(_) => None,
        };
        let key = match cause {
            Some(cause) => open.entries.hasher().hash_one((
                history.number,
                subject,
                note.event,
                note.outcome.status(),
                cause,
            )),
            None => time as u64,
        };
        if let Some(pending) = open.entries.get_mut(&key) {
            (pending.entry.time, pending.entry.count) = (time, pending.entry.count + 1);
            return;
        }
        if open.counts[history.bound] >= MAX_OPEN[history.bound] {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        let mut entry = Entry { time, ..Entry::new(&note) };
        if describe(&mut entry) {
            let folds_until = if cause.is_some() { now.instant + FOLD_FOR } else { now.instant };
            let (project, subject) = (project.to_owned(), subject.to_owned());
            open.entries.insert(
                key,
                Pending { entry, project, subject, history, folds_until, written: None, is_logged: false },
            );
            open.counts[history.bound] += 1;
        }
    }

    /// An entry leaves memory only once it is stored, so one that fails is tried again by the next call.
    pub(super) async fn write(&self, store: &Store, now: Now) -> Result<(), Refusal> {
        let _writing = self.writing.lock().await;
        let changed = self.changed();
        if !changed.is_empty() {
            for (_, pending) in changed.iter().filter(|(_, pending)| !pending.is_logged) {
                log(&pending.entry);
            }
            let rows: Vec<_> = changed.iter().map(|(_, pending)| pending.row()).collect();
            let written = store.add_activity(&rows).await;
            let was_failing = self.is_failing.swap(written.is_err(), Relaxed);
            if let Err(error) = &written
                && !was_failing
            {
                tracing::error!(%error, "cannot write to the registry; activity and usage wait in memory");
            }
            written?;
        }

        let Open { entries, counts, .. } = &mut *self.open.lock();
        for (key, written) in changed {
            if let Some(pending) = entries.get_mut(&key) {
                pending.written = Some(written.entry.time);
            }
        }
        entries.retain(|_, pending| {
            let stays = now.instant < pending.folds_until || pending.is_changed();
            counts[pending.history.bound] -= usize::from(!stays);
            stays
        });
        entries.shrink_to(entries.len() * 2);
        Ok(())
    }

    /// Copies of the entries that differ from what is stored, oldest first. The caller logs the new ones.
    fn changed(&self) -> Vec<(u64, Pending)> {
        let mut changed = Vec::new();
        for (&key, pending) in self.open.lock().entries.iter_mut().filter(|(_, pending)| pending.is_changed())
        {
            changed.push((key, pending.clone()));
            pending.is_logged = true;
        }
        changed.sort_unstable_by_key(|(_, pending)| pending.entry.time);
        changed
    }
}

impl Pending {
    fn is_changed(&self) -> bool {
        self.written != Some(self.entry.time)
    }

    fn row(&self) -> ActivityRow {
        ActivityRow {
            number: self.entry.time,
            replaces: self.written,
            history: self.history.number,
            keep: self.history.keep,
            project: self.project.clone(),
            agent: self.subject.clone(),
            status: self.entry.status.as_str(),
            entry: serde_json::to_string(&self.entry).unwrap_or_default(),
        }
    }
}

/// Text from outside goes only into fields, which the log escapes.
fn log(entry: &Entry) {
    macro_rules! at {
        ($level:ident) => {
            tracing::$level!(
                event = ?entry.event_type,
                reason = entry.reason.map(|reason| reason.as_str()),
                device = entry.device,
                agent = entry.agent,
                token = entry.token,
                resource = entry.resource,
                address = entry.address.map(tracing::field::display),
                detail = entry.message,
                "{}",
                entry.status.as_str()
            )
        };
    }
    match entry.status {
        Status::Ok | Status::Closed => at!(debug),
        Status::Denied | Status::Delayed | Status::Observed => at!(info),
    }
}
