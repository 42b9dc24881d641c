//! Group commit: a topic's open batch, and the receipts of those who wait for it to be stored.

use std::future::poll_fn;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::record::{self, Draft};
use crate::{Budget, UnixMicros};

pub(crate) const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// Times are kept rising across a smaller step back of the clock.
const CLOCK_WOBBLE: UnixMicros = 60_000_000;

/// Tells the back end that [`Batches::take`] has a batch for it. It is not called again until that is stored.
pub(crate) type Schedule = Box<dyn Fn(&Arc<Batches>) + Send + Sync>;

pub(crate) struct Batches {
    /// The topic's.
    pub(crate) id: u32,
    /// A new message's id is its number plus this.
    pub(crate) id_offset: u64,
    name: String,
    budget: Arc<Budget>,
    open: Mutex<OpenBatch>,
    schedule: Schedule,
    stored: AtomicU64,
    /// Notified when a batch has been stored, or has failed.
    pub(crate) grew: Notify,
    failing: AtomicBool,
}

#[derive(Default)]
struct OpenBatch {
    records: Vec<u8>,
    /// The length of the batch before, which the next is likely to have too.
    usual_bytes: usize,
    next_number: u64,
    last_time: UnixMicros,
    waiters: Vec<(u64, Waker)>,
    /// The back end has been told of a batch, and has not finished it.
    is_scheduled: bool,
    closed: bool,
}

/// Records on their way to the back end. Their checksums are not filled in yet.
pub(crate) struct Batch {
    pub(crate) records: Vec<u8>,
    pub(crate) numbers: Range<u64>,
}

/// Ready once its message is stored. While that fails, it is retried and this waits.
#[must_use = "nothing may be acknowledged before the receipt is ready"]
pub struct Receipt {
    batches: Arc<Batches>,
    number: u64,
    registered: Option<Waker>,
}

impl Future for Receipt {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.number < self.batches.stored() {
            return Poll::Ready(());
        }
        if self.registered.as_ref().is_none_or(|waker| !waker.will_wake(context.waker())) {
            self.registered = Some(context.waker().clone());
            let mut open = self.batches.open.lock();
            if self.number < self.batches.stored() {
                return Poll::Ready(());
            }
            open.waiters.push((self.number, context.waker().clone()));
        }
        Poll::Pending
    }
}

/// Whatever has come in may add to the batch, and so save a sync of its own, and the wait for it.
pub(crate) async fn let_others_add() {
    tokio::task::yield_now().await;
    // That polls the sockets, and then resumes ahead of the tasks that they woke. This goes behind them.
    let mut has_queued = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_queued, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Batches {
    pub(crate) fn new(
        id: u32,
        name: &str,
        budget: Arc<Budget>,
        next_number: u64,
        id_offset: u64,
        schedule: Schedule,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            id_offset,
            name: name.to_owned(),
            budget,
            open: Mutex::new(OpenBatch { next_number, ..OpenBatch::default() }),
            schedule,
            stored: next_number.into(),
            grew: Notify::new(),
            failing: false.into(),
        })
    }

    /// `None` once it is closed.
    pub(crate) fn append(self: &Arc<Self>, draft: &Draft<'_>, now: UnixMicros) -> Option<Receipt> {
        let mut open = self.open.lock();
        if open.closed {
            return None;
        }
        let (number, before) = (open.next_number, open.records.len());
        open.next_number += 1;
        if before == 0 {
            open.records = Vec::with_capacity(open.usual_bytes);
        }
        if !(now..now + CLOCK_WOBBLE).contains(&open.last_time) {
            open.last_time = now;
        }
        record::encode(self.id, number, open.last_time, draft, &mut open.records);
        self.budget.appended(open.records.len() - before);
        let was_scheduled = std::mem::replace(&mut open.is_scheduled, true);
        drop(open);
        if !was_scheduled {
            (self.schedule)(self);
        }
        Some(Receipt { batches: self.clone(), number, registered: None })
    }

    /// Every message with a lower number is stored.
    pub(crate) fn stored(&self) -> u64 {
        self.stored.load(Ordering::Acquire)
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    /// Refuses further appends. The receipt is that of the last message.
    pub(crate) fn close(self: &Arc<Self>) -> Receipt {
        let mut open = self.open.lock();
        open.closed = true;
        Receipt { batches: self.clone(), number: open.next_number - 1, registered: None }
    }

    /// Refuses further appends, and returns once all are stored or storing fails.
    pub(crate) async fn close_and_flush(self: &Arc<Self>) {
        let last = self.close().number;
        loop {
            let changed = pin!(self.grew.notified());
            if last < self.stored() || self.is_failing() {
                return;
            }
            changed.await;
        }
    }

    /// Hands over the open batch, once for each call of `schedule`. It must be tried until it is stored.
    pub(crate) fn take(&self) -> Option<Batch> {
        let mut open = self.open.lock();
        let records = std::mem::take(&mut open.records);
        open.usual_bytes = records.len().min(1 << 20);
        (!records.is_empty()).then(|| Batch { records, numbers: self.stored()..open.next_number })
    }

    /// The batch is stored. Messages that came meanwhile share the next.
    pub(crate) fn finish(self: &Arc<Self>, batch: &Batch) {
        self.budget.synced(batch.records.len());
        if self.failing.swap(false, Ordering::Relaxed) {
            tracing::info!(topic = self.name, "writes are taken again");
        }
        let mut open = self.open.lock();
        self.stored.store(batch.numbers.end, Ordering::Release);
        let done: Vec<_> = open.waiters.extract_if(.., |(number, _)| *number < batch.numbers.end).collect();
        let has_more = !open.records.is_empty();
        open.is_scheduled = has_more;
        drop(open);
        done.into_iter().for_each(|(_, waker)| waker.wake());
        self.grew.notify_waiters();
        if has_more {
            (self.schedule)(self);
        }
    }

    /// The batch could not be stored, and will be tried again.
    pub(crate) fn fail(&self, error: &dyn std::fmt::Display) {
        if !self.failing.swap(true, Ordering::Relaxed) {
            tracing::error!(topic = self.name, %error, "cannot write; nothing is acknowledged until this passes");
            self.grew.notify_waiters();
        }
    }
}
