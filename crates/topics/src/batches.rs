//! Group commit: a topic's open batch, and the receipts of those who wait for it to be stored.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::record::{self, Draft};
use crate::{Budget, Error, UnixMicros};

const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// Times are kept rising across a smaller step back of the clock, so that they can be searched.
pub(crate) const CLOCK_WOBBLE: UnixMicros = 60_000_000;

/// Where batches go.
pub(crate) trait Sink: Send {
    /// Stores the records in `batch`, whose numbers are below `end`. After an error it is called
    /// again, with what it left in `batch`.
    fn store(&mut self, batch: &mut Vec<u8>, end: u64) -> impl Future<Output = Result<(), Error>> + Send;
}

pub(crate) struct Batches {
    /// The topic's.
    pub(crate) id: u32,
    name: String,
    budget: Arc<Budget>,
    open: Mutex<OpenBatch>,
    has_work: Notify,
    stored: AtomicU64,
    pub(crate) grew: Notify,
    failing: AtomicBool,
}

#[derive(Default)]
struct OpenBatch {
    records: Vec<u8>,
    next_number: u64,
    last_time: UnixMicros,
    waiters: Vec<(u64, Waker)>,
    closed: bool,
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
async fn let_others_add() {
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
        last_time: UnixMicros,
    ) -> Arc<Self> {
        let (has_work, grew, failing) = Default::default();
        let open = OpenBatch { next_number, last_time, ..OpenBatch::default() }.into();
        Arc::new(Self {
            id,
            name: name.to_owned(),
            budget,
            open,
            has_work,
            stored: next_number.into(),
            grew,
            failing,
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
        if !(now..now + CLOCK_WOBBLE).contains(&open.last_time) {
            open.last_time = now;
        }
        record::encode(self.id, number, open.last_time, draft, &mut open.records);
        self.budget.appended(open.records.len() - before);
        drop(open);
        if before == 0 {
            self.has_work.notify_one();
        }
        Some(Receipt { batches: self.clone(), number, registered: None })
    }

    /// Every message with a lower number is stored.
    pub(crate) fn stored(&self) -> u64 {
        self.stored.load(Ordering::Acquire)
    }

    pub(crate) fn last_time(&self) -> UnixMicros {
        self.open.lock().last_time
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    /// Refuses further appends. The receipt is that of the last message.
    pub(crate) fn close(self: &Arc<Self>) -> Receipt {
        let mut open = self.open.lock();
        open.closed = true;
        self.has_work.notify_one();
        Receipt { batches: self.clone(), number: open.next_number - 1, registered: None }
    }

    /// Stores one batch after another until it is closed. Messages that come meanwhile share the next.
    pub(crate) async fn commit_to(self: Arc<Self>, mut sink: impl Sink) {
        let mut batch = Vec::new();
        loop {
            let_others_add().await;
            let (end, closed) = {
                let mut open = self.open.lock();
                std::mem::swap(&mut batch, &mut open.records);
                (open.next_number, open.closed)
            };
            if batch.is_empty() {
                if closed {
                    return;
                }
                batch = Vec::new();
                self.has_work.notified().await;
                continue;
            }
            let bytes = batch.len();
            self.insist(&mut sink, &mut batch, end).await;
            self.budget.synced(bytes);
            batch.clear();
            batch.shrink_to(1 << 20);

            let done: Vec<_> = {
                let mut open = self.open.lock();
                self.stored.store(end, Ordering::Release);
                open.waiters.extract_if(.., |(number, _)| *number < end).collect()
            };
            done.into_iter().for_each(|(_, waker)| waker.wake());
            self.grew.notify_waiters();
        }
    }

    async fn insist(&self, sink: &mut impl Sink, batch: &mut Vec<u8>, end: u64) {
        while let Err(error) = sink.store(batch, end).await {
            if !self.failing.swap(true, Ordering::Relaxed) {
                tracing::error!(topic = self.name, %error, "cannot write; nothing is acknowledged until this passes");
            }
            tokio::time::sleep(RETRY_AFTER_FAILURE).await;
        }
        if self.failing.swap(false, Ordering::Relaxed) {
            tracing::info!(topic = self.name, "writes are taken again");
        }
    }
}
