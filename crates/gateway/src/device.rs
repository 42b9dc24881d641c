//! A device in memory. Both bridges, and both of its names, lead to the same one.

use std::sync::Arc;

use parking_lot::Mutex;
use weirgate_auth::PublicKey;
use weirgate_quota::{Backlog, Instant, LastCounted, Ledger};
use weirgate_registry::{AuthMethod, Device, DeviceSettings, DeviceStatus, LastError, LogLevel, UnixMicros};
use weirgate_topics::{Attribute, Attributes};

use crate::identity::Proof;
use crate::routes::LiveRegistry;
use crate::session::{Link, Mail};
use crate::tally::{Amounts, Tally};
use crate::{Now, Refusal};

pub(crate) struct LiveDevice {
    pub(crate) num_id: u64,
    /// Ends in the id, not the `numId`.
    pub(crate) name: Arc<str>,
    pub(crate) registry: Arc<LiveRegistry>,
    pub(crate) is_gateway: bool,
    /// What all of its messages carry.
    pub(crate) attributes: Attributes,
    pub(crate) state: Mutex<DeviceState>,
}

#[derive(Default)]
pub(crate) struct DeviceState {
    pub(crate) profile: Profile,
    /// The gateways that it is bound to.
    pub(crate) gateways: Vec<u64>,
    pub(crate) deleted: bool,
    pub(crate) ledger: Ledger,
    pub(crate) last_counted: LastCounted,
    pub(crate) http: Option<Box<HttpMemory>>,
    /// Its open sessions, oldest first. This is the seam through which a device's session is found.
    pub(crate) links: Vec<Link>,
    pub(crate) status: DeviceStatus,
    pub(crate) tally: Tally,
    /// When the status and the tally should be written. `None` if they have been.
    pub(crate) write_at: Option<Instant>,
}

/// The settings that signing in and logging go by.
#[derive(Default)]
pub(crate) struct Profile {
    /// Each with its expiry.
    pub(crate) keys: Vec<(Arc<PublicKey>, Option<UnixMicros>)>,
    pub(crate) blocked: bool,
    pub(crate) log_level: Option<LogLevel>,
    pub(crate) auth_method: Option<AuthMethod>,
}

/// What the HTTP bridge remembers between one device's requests.
#[derive(Default)]
pub(crate) struct HttpMemory {
    /// The last token that verified.
    pub(crate) token: Option<(Box<[u8]>, Proof)>,
    pub(crate) backlog: Backlog,
    pub(crate) last_stall: Instant,
}

impl From<&DeviceSettings> for Profile {
    fn from(settings: &DeviceSettings) -> Self {
        let keys = settings
            .credentials
            .iter()
            .map(|credential| (Arc::new(credential.key.clone()), credential.expires));
        Self {
            keys: keys.collect(),
            blocked: settings.blocked,
            log_level: settings.log_level,
            auth_method: settings.auth_method,
        }
    }
}

impl Profile {
    pub(crate) fn unexpired_keys(&self, now: Now) -> impl Iterator<Item = &Arc<PublicKey>> {
        self.keys
            .iter()
            .filter(move |(_, expires)| expires.is_none_or(|expires| now.unix < expires))
            .map(|(key, _)| key)
    }
}

impl LiveDevice {
    pub(crate) fn new(registry: Arc<LiveRegistry>, stored: Device, gateways: Vec<u64>) -> Self {
        let attributes = Attributes::new(&[
            (Attribute::DeviceId, &stored.id),
            (Attribute::DeviceNumId, &stored.num_id.to_string()),
            (Attribute::DeviceRegistryId, &registry.id),
            (Attribute::DeviceRegistryLocation, &registry.location),
            (Attribute::ProjectId, &registry.project.id),
        ]);
        let state = DeviceState {
            profile: (&stored.settings).into(),
            gateways,
            status: stored.status,
            ..Default::default()
        };
        Self {
            num_id: stored.num_id,
            name: format!("{}/devices/{}", registry.name, stored.id).into(),
            is_gateway: stored.settings.is_gateway == Some(true),
            registry,
            attributes,
            state: Mutex::new(state),
        }
    }

    pub(crate) fn id(&self) -> &str {
        &self.name[self.registry.name.len() + "/devices/".len()..]
    }

    /// Whether `key` is its id or its `numId`.
    pub(crate) fn is_called(&self, key: &str) -> bool {
        key == self.id() || crate::names::as_num_id(key) == Some(self.num_id)
    }

    /// Applies `change`, and has its sessions check that they may go on.
    pub(crate) fn change(&self, change: impl FnOnce(&mut DeviceState)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.links.iter().for_each(|link| link.mailbox.post(Mail::Recheck));
    }

    pub(crate) fn close_sessions(&self, why: &'static str) {
        self.state
            .lock()
            .links
            .iter()
            .for_each(|link| link.mailbox.post(Mail::Close(Refusal::Unavailable(why))));
    }

    /// The device's level overrides its registry's. Connects and disconnects are kept by default.
    pub(crate) fn log_level(&self, state: &DeviceState) -> LogLevel {
        state
            .profile
            .log_level
            .or_else(|| self.registry.routes.load().settings.log_level)
            .unwrap_or(LogLevel::Info)
    }
}

impl DeviceState {
    /// The status, to be changed and written within about a minute.
    pub(crate) fn touch(&mut self, now: Now) -> &mut DeviceStatus {
        self.write_at.get_or_insert(now.instant + crate::upkeep::WRITE_BEHIND);
        &mut self.status
    }

    /// The status, to be changed and written at the next opportunity.
    pub(crate) fn touch_urgently(&mut self, now: Now) -> &mut DeviceStatus {
        self.write_at = Some(now.instant);
        &mut self.status
    }

    pub(crate) fn count(&mut self, amounts: Amounts, now: Now) {
        self.tally.add(amounts, now);
        self.touch(now);
    }

    pub(crate) fn note_error(&mut self, prefix: &str, refusal: &Refusal, now: Now) {
        let error =
            LastError { time: now.unix, code: refusal.code() as i32, message: format!("{prefix}{refusal}") };
        self.touch(now).last_error = Some(Box::new(error));
    }
}
