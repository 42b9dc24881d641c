//! One connection at a time for each session, and a cap on each project's.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

use crate::{Gateway, Refusal};

/// Who is connected, by project and then by session.
#[derive(Default)]
pub(super) struct Seats(Mutex<HashMap<String, HashMap<String, Occupant>>>);

#[derive(Clone, Default)]
struct Occupant {
    replaced: Arc<CancellationToken>,
    /// Held by the connection that has the session.
    lock: Arc<tokio::sync::Mutex<()>>,
}

/// The right to use one session. Dropping it lets a successor in.
pub(super) struct Seat {
    pub(super) gateway: Arc<Gateway>,
    pub(super) project: String,
    pub(super) session: String,
    occupant: Occupant,
    _guard: Option<OwnedMutexGuard<()>>,
    /// Cancelled as the seat is dropped.
    pub(super) freed: CancellationToken,
}

impl Seats {
    /// Tells whoever has the session to go.
    pub(super) fn replace(&self, project: &str, session: &str) {
        if let Some(occupant) = self.0.lock().get(project).and_then(|seats| seats.get(session)) {
            occupant.replaced.cancel();
        }
    }

    pub(super) fn count(&self, project: &str) -> usize {
        self.0.lock().get(project).map_or(0, HashMap::len)
    }
}

impl Seat {
    /// Cancelled once another connection wants the session.
    pub(super) fn replaced(&self) -> &CancellationToken {
        &self.occupant.replaced
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some(seats) = self.gateway.applications.seats.0.lock().get_mut(&self.project)
            && seats
                .get(&self.session)
                .is_some_and(|other| Arc::ptr_eq(&other.replaced, &self.occupant.replaced))
        {
            seats.remove(&self.session);
        }
        self.freed.cancel();
    }
}

impl Gateway {
    /// Tells whoever has the session to go, and waits until they have.
    pub(super) async fn take_seat(self: &Arc<Self>, project: &str, session: &str) -> Result<Seat, Refusal> {
        let occupant = {
            let mut all = self.applications.seats.0.lock();
            let seats = all.entry(project.to_owned()).or_default();
            let most = self.options.applications_per_project;
            if !seats.contains_key(session) && seats.len() >= most {
                return Err(Refusal::Exhausted(format!(
                    "The project has {most} MQTT applications connected (applications_per_project)."
                )));
            }
            let occupant = seats.entry(session.to_owned()).or_default();
            std::mem::take(&mut occupant.replaced).cancel();
            occupant.clone()
        };
        let mut seat = Seat {
            gateway: self.clone(),
            project: project.to_owned(),
            session: session.to_owned(),
            occupant,
            _guard: None,
            freed: CancellationToken::new(),
        };
        seat._guard = Some(seat.occupant.lock.clone().lock_owned().await);
        Ok(seat)
    }
}
