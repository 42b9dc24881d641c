//! Leasing messages from the log.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use std::time::Duration;

use tokio::time::Instant;

use super::cursor::{Cursor, Lease, State};
use super::log::{Position, ack_epoch};
use crate::consumer::{BATCH_BYTES, Flow};
use crate::subscription::MAX_LEASES;
use crate::{AckId, Delivery, Error, Message, Terms, blocking};

/// Looking for ended leases walks all of them, so it is done no more often than this.
const LEASE_PRECISION: Duration = Duration::from_millis(50);

pub(crate) struct Reader {
    pub(crate) cursor: Arc<Cursor>,
    pub(crate) flow: Arc<Flow>,
}

impl Reader {
    pub(crate) async fn next(&self, terms: Terms) -> Result<Vec<Delivery>, Error> {
        let cursor = &*self.cursor;
        loop {
            let (changed, grew) = (pin!(cursor.changed.notified()), pin!(cursor.log.batches.grew.notified()));
            let deliveries = self.take(terms).await?;
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            let deadline = cursor.state.lock().earliest_deadline;
            tokio::select! {
                () = changed => {}
                () = grew, if self.flow.room(terms).0 > 0 => {}
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now) + LEASE_PRECISION), if deadline.is_some() => {}
            }
        }
    }

    pub(crate) async fn take(&self, terms: Terms) -> Result<Vec<Delivery>, Error> {
        let cursor = &*self.cursor;
        let mut position = cursor.position.lock().await;
        loop {
            let (wanted, epoch, count, bytes) = {
                let mut state = cursor.state.lock();
                if state.deleted {
                    return Err(Error::Gone);
                }
                let now = Instant::now();
                if state.earliest_deadline.is_some_and(|deadline| deadline + LEASE_PRECISION <= now) {
                    state.end_leases(|lease| lease.deadline.is_some_and(|deadline| deadline <= now));
                    cursor.changed.notify_waiters();
                }
                let (count, bytes) = self.flow.room(terms);
                let count = count.min(MAX_LEASES - state.leases.len());
                let synced = cursor.log.synced();
                let wanted: Vec<_> = (state.ready.iter().map(|range| range.start..range.end.min(synced)))
                    .take_while(|range| !range.is_empty())
                    .take(count.min(256))
                    .collect();
                (wanted, state.epoch, count, bytes.min(BATCH_BYTES))
            };
            if wanted.is_empty() {
                return Ok(Vec::new());
            }

            let stretches = self.read(wanted, &mut position, count, bytes).await?;

            let mut state = cursor.state.lock();
            if state.epoch != epoch {
                continue;
            }
            let deadline = terms.lease.map(|lease| Instant::now() + lease);
            let mut deliveries = Vec::new();
            state.delivery += 1;
            for (numbers, messages) in stretches {
                let mut expected = numbers.start;
                for message in messages {
                    self.pass_over(&mut state, expected..message.number);
                    expected = message.number + 1;
                    if state.unacknowledged.contains(&message.number) {
                        deliveries.push(self.lease(&mut state, message, deadline));
                    }
                }
                self.pass_over(&mut state, expected..numbers.end);
                state.ready.remove(numbers);
            }
            if !deliveries.is_empty() {
                if state.earliest_deadline.is_none() && deadline.is_some() {
                    // Other consumers are waiting with no timer for this lease's end.
                    cursor.changed.notify_waiters();
                }
                state.note_deadline(deadline);
                return Ok(deliveries);
            }
        }
    }

    fn lease(&self, state: &mut State, message: Message, deadline: Option<Instant>) -> Delivery {
        let number = message.number;
        self.flow.hold(message.size());
        state.leases.insert(number, Lease { deadline, size: message.size(), holder: self.flow.clone() });
        let epoch = ack_epoch(state.epoch, message.id.wrapping_sub(number));
        let ack_id = AckId { epoch, number, delivery: state.delivery };
        Delivery { ack_id, message, is_redelivery: state.note_delivery(number) }
    }

    /// These were not found. Those that should be on disk stay unacknowledged, so that none is skipped.
    fn pass_over(&self, state: &mut State, numbers: Range<u64>) {
        if numbers.is_empty() {
            return;
        }
        let held = self.cursor.log.held();
        held.gaps(&numbers).for_each(|deleted| state.forget(deleted));
        for range in held.overlapping(&numbers) {
            self.cursor.log.report_damage(&(range.start.max(numbers.start)..range.end.min(numbers.end)));
        }
    }

    /// Some of `wanted`, which is not empty: ranges, each with the messages of it that still exist.
    async fn read(
        &self,
        wanted: Vec<Range<u64>>,
        position: &mut Position,
        mut count: usize,
        mut bytes: usize,
    ) -> Result<Vec<(Range<u64>, Vec<Message>)>, Error> {
        let log = self.cursor.log.clone();
        let recent = log.read_recent(wanted[0].clone(), count, bytes);
        if let Some(last) = recent.last() {
            return Ok(vec![(wanted[0].start..last.number + 1, recent)]);
        }
        let (mut stretches, mut hint) = (Vec::new(), *position);
        (stretches, *position) = blocking(move || {
            for mut range in wanted {
                while !range.is_empty() && count > 0 && bytes > 0 {
                    let stretch = log.read(range.clone(), hint, count, bytes)?;
                    count -= stretch.messages.len();
                    bytes = bytes.saturating_sub(stretch.messages.iter().map(Message::size).sum());
                    hint = stretch.position;
                    stretches.push((range.start..stretch.end, stretch.messages));
                    range.start = stretch.end;
                }
            }
            Ok((stretches, hint))
        })
        .await?;
        Ok(stretches)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if !self.flow.is_empty() {
            let is_ours = |lease: &Lease| lease.deadline.is_none() && Arc::ptr_eq(&lease.holder, &self.flow);
            self.cursor.state.lock().end_leases(is_ours);
            self.cursor.changed.notify_waiters();
        }
    }
}
