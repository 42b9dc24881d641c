//! Group commit for all topics: whatever comes in during one sync shares the next.

mod checkpoint;
mod writer;

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

pub(crate) use self::writer::Writer;
use super::log::Log;
use super::manifest::Change;
use crate::batches::{Batch, RETRY_AFTER_FAILURE, let_others_add};
use crate::{Error, blocking};

/// Takes batches and changes, and hands them to the [`Writer`] a round at a time.
pub(crate) struct Committer {
    queue: Mutex<Queue>,
    has_work: Notify,
    writer: Mutex<Writer>,
    /// A round takes no further batch once it holds this much, so that it fits in the journal.
    round_bytes: usize,
}

/// Each log is here at most once, and each subscription waits for one change before it makes the next.
#[derive(Default)]
struct Queue {
    logs: VecDeque<Weak<Log>>,
    changes: Vec<Change>,
    waiters: Vec<oneshot::Sender<Result<(), Error>>>,
}

/// What shares one sync.
#[derive(Default)]
struct Round {
    batches: Vec<(Arc<Log>, Batch)>,
    changes: Vec<Change>,
    waiters: Vec<oneshot::Sender<Result<(), Error>>>,
}

/// The batches that could not be written. Their logs take no other until they have been.
#[derive(Default)]
struct Retries {
    batches: Vec<(Arc<Log>, Batch)>,
    due: Option<Instant>,
}

impl Committer {
    pub(crate) fn start(writer: Writer) -> Arc<Self> {
        let committer = Arc::new(Self {
            queue: Mutex::default(),
            has_work: Notify::new(),
            round_bytes: writer.journal_bytes() / 2,
            writer: Mutex::new(writer),
        });
        tokio::spawn(committer.clone().run());
        committer
    }

    /// The log's open batch has got its first message.
    pub(crate) fn schedule(&self, log: Weak<Log>) {
        self.queue.lock().logs.push_back(log);
        self.has_work.notify_one();
    }

    /// Queues the changes at once, all or none. The future is ready when they are on disk.
    pub(crate) fn commit(&self, changes: Vec<Change>) -> impl Future<Output = Result<(), Error>> + use<> {
        let (sender, outcome) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.changes.extend(changes);
        queue.waiters.push(sender);
        drop(queue);
        self.has_work.notify_one();
        async { outcome.await.map_err(io::Error::other)? }
    }

    /// Queues a note that nobody waits for, in place of any earlier one of that name.
    pub(crate) fn set_note(&self, name: &str, value: u64) {
        let mut queue = self.queue.lock();
        queue
            .changes
            .retain(|change| !matches!(change, Change::SetNote { name: other, .. } if other == name));
        queue.changes.push(Change::SetNote { name: name.to_owned(), value });
        drop(queue);
        self.has_work.notify_one();
    }

    /// Runs `work` between two rounds.
    pub(crate) async fn with_writer(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Writer) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let committer = self.clone();
        blocking(move || work(&mut committer.writer.lock()).map_err(|error| Error::unwritable(&error))).await
    }

    async fn run(self: Arc<Self>) {
        let mut retries = Retries::default();
        loop {
            let_others_add().await;
            let round = self.gather(&mut retries);
            if round.batches.is_empty() && round.changes.is_empty() && round.waiters.is_empty() {
                match retries.due {
                    Some(due) => drop(tokio::time::timeout_at(due, self.has_work.notified()).await),
                    None => self.has_work.notified().await,
                }
            } else if self.write(round, &mut retries).await.is_err() {
                // The runtime is stopping.
                return;
            }
        }
    }

    fn gather(&self, retries: &mut Retries) -> Round {
        let mut round = Round::default();
        if retries.due.take_if(|due| *due <= Instant::now()).is_some() {
            round.batches = std::mem::take(&mut retries.batches);
        }
        let mut bytes: usize = round.batches.iter().map(|(_, batch)| batch.records.len()).sum();
        let mut queue = self.queue.lock();
        round.changes = std::mem::take(&mut queue.changes);
        round.waiters = std::mem::take(&mut queue.waiters);
        while let Some(log) = queue.logs.pop_front_if(|_| bytes < self.round_bytes) {
            if let Some(log) = log.upgrade()
                && let Some(batch) = log.batches.take()
            {
                bytes += batch.records.len();
                round.batches.push((log, batch));
            }
        }
        round
    }

    async fn write(self: &Arc<Self>, round: Round, retries: &mut Retries) -> Result<(), Error> {
        let Round { mut batches, changes, waiters } = round;
        let committer = self.clone();
        let (written, batches) = blocking(move || {
            let written = committer.writer.lock().write(&mut batches, changes);
            Ok((written, batches))
        })
        .await?;

        for ((log, batch), outcome) in batches.into_iter().zip(written.batches) {
            match outcome {
                Ok(extension) => log.finish(batch, extension),
                Err(error) => {
                    log.batches.fail(&error);
                    retries.batches.push((log, batch));
                    retries.due.get_or_insert(Instant::now() + RETRY_AFTER_FAILURE);
                }
            }
        }
        for waiter in waiters {
            // One that has stopped waiting needs no answer.
            let _ = waiter.send(written.changes.as_ref().copied().map_err(Error::unwritable));
        }
        Ok(())
    }
}
