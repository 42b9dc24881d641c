//! Who is signed in. The cookie holds a random id, never the token, and sessions live in memory.

use std::sync::Arc;
use std::time::Duration;

use cookie::{Cookie, SameSite};
use hyper::HeaderMap;
use hyper::header::COOKIE;
use maud::Markup;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use weirgate_gateway::quota::Instant;
use weirgate_gateway::{Caller, Clock, Refusal, new_secret};

const LIFETIME: Duration = Duration::from_secs(12 * 3_600);
/// A token that signs in over and over pushes out only its own sessions.
const MAX_PER_TOKEN: usize = 32;
const MAX_SESSIONS: usize = 4_096;

pub(crate) struct Sessions {
    /// It holds the port, since browsers share a host's cookies among its ports.
    cookie_name: String,
    /// By id. The map's hash is keyed at random, so a guess learns nothing from timing.
    open: Mutex<std::collections::HashMap<String, Arc<Session>>>,
    stopping: CancellationToken,
}

pub(crate) struct Session {
    pub(crate) caller: Caller,
    expires: Instant,
    closed: CancellationToken,
    /// What the last form did, for the next page to say.
    notice: Mutex<Option<Markup>>,
}

impl Sessions {
    pub(crate) fn new(port: u16, stopping: CancellationToken) -> Self {
        Self { cookie_name: format!("weirgate_{port}"), open: Mutex::default(), stopping }
    }

    /// Gives the cookie of the new session.
    pub(crate) fn open(&self, caller: Caller, is_https: bool, now: Instant) -> Result<Cookie<'_>, Refusal> {
        let (id, mut open) = (new_secret()?, self.open.lock());
        open.retain(|_, session| session.is_open(now));
        let is_own = |session: &&Arc<Session>| session.caller.token() == caller.token();
        if open.values().filter(is_own).count() >= MAX_PER_TOKEN {
            open.values()
                .filter(is_own)
                .min_by_key(|session| session.expires)
                .inspect(|oldest| oldest.close());
        } else if open.len() >= MAX_SESSIONS && !caller.is_owner() {
            return Err(Refusal::Unavailable("too many people are signed in to the console"));
        }
        let closed = self.stopping.child_token();
        let session = Session { caller, expires: now + LIFETIME, closed, notice: Mutex::default() };
        open.insert(id.clone(), Arc::new(session));
        let mut cookie = self.cookie(id);
        cookie.set_secure(is_https);
        Ok(cookie)
    }

    pub(crate) fn find(&self, headers: &HeaderMap, now: Instant) -> Option<Arc<Session>> {
        let lines = headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let ours = lines.flat_map(Cookie::split_parse).flatten().filter(|it| it.name() == self.cookie_name);
        ours.filter_map(|cookie| self.open.lock().get(cookie.value()).cloned()).find(|it| it.is_open(now))
    }

    /// The cookie that makes a browser forget its session.
    pub(crate) fn removal(&self) -> Cookie<'_> {
        let mut cookie = self.cookie(String::new());
        cookie.make_removal();
        cookie
    }

    /// `Lax` lets a link from an alert open a page; no GET changes anything.
    fn cookie(&self, id: String) -> Cookie<'_> {
        Cookie::build((self.cookie_name.as_str(), id))
            .path("/")
            .http_only(true)
            .same_site(SameSite::Lax)
            .build()
    }
}

impl Session {
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    /// Ready on sign-out, expiry or shutdown, or when the token is revoked.
    pub(crate) async fn ended(self: Arc<Self>, clock: Clock) {
        tokio::select! {
            () = self.closed.cancelled() => {}
            _ = self.caller.revoked() => {}
            () = clock.sleep_until(self.expires) => {}
        }
    }

    pub(crate) fn leave_notice(&self, notice: Markup) {
        *self.notice.lock() = Some(notice);
    }

    pub(crate) fn take_notice(&self) -> Option<Markup> {
        self.notice.lock().take()
    }

    fn is_open(&self, now: Instant) -> bool {
        now < self.expires && !self.closed.is_cancelled() && !self.caller.is_revoked()
    }
}
