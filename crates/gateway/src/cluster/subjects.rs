//! Whose limits are shared out, and where this node keeps its part of them.

use serde::{Deserialize, Serialize};
use weirgate_quota::{Instant, Ledger, LimitId, Quota, Stake, Subject, Want};

use crate::{Gateway, sha256};

/// Part of the stored format of a lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Key {
    Device(u64),
    Registry(String),
    /// A project, and a location in it.
    Location(String, String),
    Project(String, Subject<'static>),
}

impl Key {
    /// Of one length, whatever a user is called.
    pub(super) fn digest(&self) -> String {
        let hash = sha256(&serde_json::to_vec(self).unwrap_or_default());
        hash[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Gateway {
    /// Shows `visit` this node's stakes, among them any for `wants`. They are none once the subject
    /// has been forgotten, which it is only with nothing left in any window.
    pub(super) fn with_stakes<T>(
        &self,
        key: &Key,
        wants: &[Want],
        now: Instant,
        visit: impl FnOnce(Vec<(LimitId, Stake<'_>)>) -> T,
    ) -> T {
        fn of<'a>(ledger: Option<&'a mut Ledger>, wants: &[Want], now: Instant) -> Vec<(LimitId, Stake<'a>)> {
            let Some(ledger) = ledger else { return Vec::new() };
            wants.iter().for_each(|want| ledger.open_share(want.id, want.allowance));
            ledger.stakes(now).collect()
        }
        match key {
            Key::Device(num_id) => {
                let device = self.directory.loaded_by_number(*num_id);
                let mut state = device.as_ref().map(|device| device.state.lock());
                visit(of(state.as_mut().map(|state| &mut state.ledger), wants, now))
            }
            Key::Registry(name) => {
                let registry = self.directory.registry(name);
                visit(of(registry.as_ref().map(|registry| registry.ledger.lock()).as_deref_mut(), wants, now))
            }
            Key::Project(project, subject) => {
                let project = self.directory.project(project);
                let mut state = project.as_ref().map(|project| project.state.lock());
                visit(of(state.as_mut().and_then(|state| state.ledger.find(subject)), wants, now))
            }
            Key::Location(project, id) => {
                let project = self.directory.project(project);
                let mut state = project.as_ref().map(|project| project.state.lock());
                let location =
                    state.as_mut().and_then(|state| state.locations.iter_mut().find(|it| it.id == *id));
                visit(location.map_or(Vec::new(), |it| {
                    vec![
                        (
                            LimitId::Builtin(Quota::MqttConnectionsPerProject),
                            it.connection_share.stake(it.connections),
                        ),
                        (LimitId::Builtin(Quota::HttpDevicesPerProject), it.http_devices.stake(now)),
                    ]
                }))
            }
        }
    }
}
