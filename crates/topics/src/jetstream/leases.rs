//! What this node's consumers hold, and telling JetStream what became of it.
//!
//! JetStream leases every message for the same short time. A longer lease is renewed from here just
//! before that ends, so the messages of a node that dies come back soon.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::Request;
use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Cursor;
use super::engines::{PATIENCE, unreachable};
use crate::consumer::Flow;
use crate::subscription::MAX_LEASES;
use crate::{AckId, Error};

pub(super) const ENGINE_LEASE: Duration = Duration::from_secs(10);
const RENEW_BEFORE: Duration = Duration::from_secs(4);
const TICK: Duration = Duration::from_secs(1);
/// Keeps a notice to other nodes far below NATS's largest message.
const VERDICTS_PER_NOTICE: usize = 2_000;

/// A message, and when it is to come again. `None` acknowledges it.
pub(super) type Verdict = (AckId, Option<Duration>);

#[derive(Default)]
pub(super) struct Leases {
    /// By place in the stream.
    held: BTreeMap<u64, Lease>,
    /// Each says whether another node may hold the message. Past a bound, they are dropped, and the
    /// messages come again.
    untold: Vec<(Verdict, bool)>,
}

struct Lease {
    id: AckId,
    size: usize,
    holder: Arc<Flow>,
    deadline: Option<Instant>,
    /// When JetStream will deliver it again.
    engine_deadline: Instant,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.holder.release(self.size);
    }
}

impl Leases {
    pub(super) fn add(
        &mut self,
        id: AckId,
        size: usize,
        holder: &Arc<Flow>,
        lease: Option<Duration>,
        came: Instant,
    ) {
        holder.hold(size);
        let (deadline, engine_deadline) = (lease.map(|lease| Instant::now() + lease), came + ENGINE_LEASE);
        self.held.insert(id.number, Lease { id, size, holder: holder.clone(), deadline, engine_deadline });
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    /// The messages that `holder` may keep for as long as it lives.
    pub(super) fn open_ended(&self, holder: &Arc<Flow>) -> impl Iterator<Item = AckId> {
        let is_ours = |lease: &&Lease| lease.deadline.is_none() && Arc::ptr_eq(&lease.holder, holder);
        self.held.values().filter(is_ours).map(|lease| lease.id)
    }

    /// Says whether JetStream must hear of it now, or `None` if the message is not held here.
    fn apply(&mut self, (id, again): Verdict, is_told: bool, now: Instant) -> Option<bool> {
        let Some(delay) = again.filter(|delay| !delay.is_zero()) else {
            return self.held.remove(&id.number).map(|_| true);
        };
        let lease = self.held.get_mut(&id.number)?;
        let is_sooner = now + delay < lease.engine_deadline;
        lease.deadline = Some(now + delay);
        if is_sooner || is_told {
            lease.engine_deadline = now + delay;
        }
        Some(is_sooner)
    }

    fn note(&mut self, verdict: Verdict, is_foreign: bool) {
        if self.untold.len() < 2 * MAX_LEASES {
            self.untold.push((verdict, is_foreign));
        }
    }

    /// Forgets the leases that have ended, and renews those that JetStream is about to end.
    fn renew(&mut self, now: Instant) {
        let mut renewed = Vec::new();
        self.held.retain(|_, lease| {
            let end = lease.deadline.unwrap_or(now + ENGINE_LEASE);
            if lease.engine_deadline < end.min(now + RENEW_BEFORE) && now < end {
                lease.engine_deadline = end;
                renewed.push((lease.id, Some(end - now)));
            }
            now < end
        });
        renewed.into_iter().for_each(|verdict| self.note(verdict, false));
    }
}

impl Cursor {
    pub(crate) fn acknowledge(&self, ids: &[AckId]) {
        self.judge(ids.iter().map(|&id| (id, None)), false);
    }

    pub(crate) fn extend(&self, ids: &[AckId], lease: Duration) {
        self.judge(ids.iter().map(|&id| (id, Some(lease))), false);
    }

    /// With `is_told`, the verdicts reached another node, which has told JetStream.
    pub(super) fn judge(&self, verdicts: impl Iterator<Item = Verdict>, is_told: bool) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let epoch = state.epoch;
        for verdict in verdicts.filter(|(id, _)| id.epoch == epoch || !self.is_durable) {
            let is_urgent = state.leases.apply(verdict, is_told, now);
            if self.is_durable && !is_told && is_urgent != Some(false) {
                state.leases.note(verdict, is_urgent.is_none());
            }
        }
        drop(state);
        self.has_verdicts.notify_one();
        self.changed.notify_waiters();
    }

    pub(super) async fn keep_telling(cursor: Weak<Self>, has_verdicts: Arc<Notify>) {
        let mut next_tick = Instant::now();
        loop {
            let _ = tokio::time::timeout_at(next_tick, has_verdicts.notified()).await;
            let Some(cursor) = cursor.upgrade() else { return };
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                cursor.state.lock().leases.renew(Instant::now());
                cursor.changed.notify_waiters();
            }
            if cursor.tell().await.is_err() {
                tokio::time::sleep_until(next_tick).await;
            }
        }
    }

    /// Returns once JetStream has every verdict given before the call.
    pub(super) async fn tell(&self) -> Result<(), Error> {
        let _telling = self.telling.lock().await;
        let mut untold =
            Untold { cursor: self, verdicts: std::mem::take(&mut self.state.lock().leases.untold) };
        tokio::time::timeout(PATIENCE * 2, self.send(&untold.verdicts)).await.map_err(unreachable)??;
        untold.verdicts.clear();
        Ok(())
    }

    async fn send(&self, verdicts: &[(Verdict, bool)]) -> Result<(), Error> {
        let (engines, Some(((last, _), earlier))) = (&self.stream.engines, verdicts.split_last()) else {
            return Ok(());
        };
        let as_message = |&(AckId { epoch, number, delivery }, again): &Verdict| {
            let subject = format!("$JS.ACK.{}.{epoch:08x}.1.{number}.{delivery}.0.0", self.stream.name);
            let body = match again {
                None => Bytes::new(),
                Some(Duration::ZERO) => Bytes::from_static(b"-NAK"),
                Some(delay) => format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into(),
            };
            (subject, body)
        };
        let foreign: Vec<_> =
            verdicts.iter().filter(|(_, is_foreign)| *is_foreign).map(|(it, _)| it).collect();
        for notice in foreign.chunks(VERDICTS_PER_NOTICE) {
            let body = serde_json::to_vec(notice).map_err(unreachable)?;
            engines
                .nats
                .publish(format!("{}.verdicts", engines.name), body.into())
                .await
                .map_err(unreachable)?;
        }
        for (subject, body) in earlier.iter().map(|(verdict, _)| as_message(verdict)) {
            engines.nats.publish(subject, body).await.map_err(unreachable)?;
        }
        // JetStream takes them in order, so its answer to the last covers all.
        let (subject, body) = as_message(last);
        let request = Request::new().payload(body).timeout(Some(PATIENCE));
        engines.nats.send_request(subject, request).await.map(drop).map_err(unreachable)
    }
}

/// Verdicts on their way. They go back if sending fails or is given up.
struct Untold<'a> {
    cursor: &'a Cursor,
    verdicts: Vec<(Verdict, bool)>,
}

impl Drop for Untold<'_> {
    fn drop(&mut self) {
        let state = &mut *self.cursor.state.lock();
        self.verdicts.retain(|((id, _), _)| id.epoch == state.epoch && !state.deleted);
        state.leases.untold.splice(..0, self.verdicts.drain(..));
        state.leases.untold.truncate(2 * MAX_LEASES);
    }
}
