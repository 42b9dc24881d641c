//! Serving many messages for each wake-up.
//!
//! Waking for one message costs more in the kernel than handling it does, and so does a sync. So
//! under load a worker that has run out of work waits a moment before it asks for more.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use weirgate_gateway::Gateway;

/// A busy gateway looks at its sockets this often. An acknowledgement mostly waits for two looks.
const POLL_EVERY: Duration = Duration::from_millis(2);

thread_local! {
    static WOKE: Cell<Instant> = Cell::new(Instant::now());
}

/// The gateway is filled in once it is open.
pub(super) fn install(runtime: &mut tokio::runtime::Builder, gateway: Arc<OnceLock<Arc<Gateway>>>) {
    runtime.on_thread_park(move || {
        if gateway.get().is_some_and(|gateway| gateway.is_busy()) {
            std::thread::sleep(POLL_EVERY.saturating_sub(WOKE.get().elapsed()));
            WOKE.set(Instant::now());
        }
    });
}
