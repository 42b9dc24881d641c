//! What one connection of a kept session leaves in memory for the next. No message depends on it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use weirgate_topics::{Error, Subscription};

use super::cleanup::Cleanup;
use super::in_flight::InFlight;
use super::seats::Seat;

pub(super) struct Resumption {
    subscription: Weak<Subscription>,
    pub(super) in_flight: InFlight,
    /// `None` if none is needed, or it has been done.
    pub(super) cleanup: Option<Cleanup>,
    task: Option<JoinHandle<Result<(), Error>>>,
}

/// By project and then by session. The bound on a project's subscriptions bounds it.
#[derive(Default)]
pub(super) struct Resumptions(Mutex<HashMap<String, HashMap<String, Resumption>>>);

impl Resumption {
    pub(super) fn is_of(&self, subscription: &Arc<Subscription>) -> bool {
        self.subscription.as_ptr() == Arc::as_ptr(subscription)
    }
}

impl Resumptions {
    /// Also starts the cleanup, unless the session already has another connection.
    pub(super) fn keep(
        &self,
        seat: &Seat,
        subscription: &Arc<Subscription>,
        in_flight: InFlight,
        cleanup: Option<Cleanup>,
    ) {
        // Under the lock, so that a takeover at another node either is seen here or finds the task.
        let mut all = self.0.lock();
        let mut task = None;
        if let Some(cleanup) = &cleanup
            && !seat.replaced().is_cancelled()
            && let Ok(runtime) = Handle::try_current()
        {
            task = Some(runtime.spawn(cleanup.clone().run(subscription.clone(), seat.gateway.clock.clone())));
        }
        let sessions = all.entry(seat.project.clone()).or_default();
        sessions.retain(|_, other| other.subscription.strong_count() > 0);
        let resumption = Resumption { subscription: Arc::downgrade(subscription), in_flight, cleanup, task };
        sessions.insert(seat.session.clone(), resumption);
    }

    /// Returns once any cleanup has stopped and given back its leases.
    pub(super) async fn take(&self, project: &str, session: &str) -> Option<Resumption> {
        let mut resumption = self.0.lock().get_mut(project)?.remove(session)?;
        if let Some(task) = resumption.task.take() {
            task.abort();
            if matches!(task.await, Ok(Ok(()))) {
                resumption.cleanup = None;
            }
        }
        Some(resumption)
    }

    pub(super) fn cancel_cleanup(&self, project: &str, session: &str) {
        let all = self.0.lock();
        if let Some(resumption) = all.get(project).and_then(|sessions| sessions.get(session))
            && let Some(task) = &resumption.task
        {
            task.abort();
        }
    }
}
