//! How the rest of the gateway reaches a session.

use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use weirgate_quota::Instant;
use weirgate_registry::Version;
use weirgate_topics::Reservation;

use crate::Refusal;

/// One of a device's open sessions, as the device knows it.
pub(crate) struct Link {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) number: u64,
    /// False if a gateway carries it.
    pub(crate) is_direct: bool,
    pub(crate) takes_commands: bool,
}

/// A session empties this each time it runs, even while its peer does not read, so it stays short.
#[derive(Default)]
pub(crate) struct Mailbox(Mutex<(Vec<Mail>, Option<Waker>)>);

pub(crate) enum Mail {
    /// A block, a key, a binding or a setting has changed.
    Recheck,
    Replaced {
        device: u64,
        session: u64,
    },
    Config {
        device: u64,
        config: Version,
    },
    Command(Box<Command>),
    Close(Refusal),
}

pub(crate) struct Command {
    pub(crate) device: u64,
    pub(crate) subfolder: String,
    pub(crate) data: Bytes,
    pub(crate) retry_until: Instant,
    /// Dropped unanswered if the device leaves first.
    pub(crate) outcome: oneshot::Sender<Result<(), Refusal>>,
    pub(crate) _memory: Reservation,
}

impl Mailbox {
    pub(crate) fn post(&self, mail: Mail) {
        let (queue, waker) = &mut *self.0.lock();
        queue.push(mail);
        waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn collect(&self, waker: &Waker) -> Vec<Mail> {
        let (queue, registered) = &mut *self.0.lock();
        if registered.as_ref().is_none_or(|registered| !registered.will_wake(waker)) {
            *registered = Some(waker.clone());
        }
        std::mem::take(queue)
    }
}
