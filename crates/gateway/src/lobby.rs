//! Every open connection, and the cap on those that have not signed in yet.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// A newcomer displaces one of its own network only if that one has had this long. Otherwise a
/// fleet behind one address would push out its own handshakes just before they finish.
const FAIR_CHANCE: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(10);

pub struct Lobby {
    capacity: usize,
    state: Mutex<State>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    last_number: u64,
    all: HashMap<u64, CancellationToken>,
    /// Those that have not signed in, and when each came.
    waiting: HashMap<IpAddr, BTreeMap<u64, Instant>>,
    waiting_count: usize,
}

/// One connection.
pub struct Visitor {
    pub address: IpAddr,
    lobby: Arc<Lobby>,
    number: u64,
    dismissed: CancellationToken,
    has_signed_in: AtomicBool,
}

/// One IPv6 customer has a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
    }
}

impl Lobby {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.max(1), state: Mutex::default(), is_closed: false.into() })
    }

    /// When the lobby is full, the oldest from the heaviest network is dismissed.
    pub async fn enter(self: &Arc<Self>, address: IpAddr) -> Visitor {
        let address = address.to_canonical();
        loop {
            {
                let mut state = self.state.lock();
                if state.waiting_count < self.capacity || state.dismiss_one(Some(network(address))) {
                    state.last_number += 1;
                    let (number, dismissed) = (state.last_number, CancellationToken::new());
                    state.all.insert(number, dismissed.clone());
                    state.waiting.entry(network(address)).or_default().insert(number, Instant::now());
                    state.waiting_count += 1;
                    if self.is_closed.load(SeqCst) {
                        dismissed.cancel();
                    }
                    return Visitor {
                        address,
                        lobby: self.clone(),
                        number,
                        dismissed,
                        has_signed_in: false.into(),
                    };
                }
            }
            tokio::time::sleep(STEP).await;
        }
    }

    /// Frees a file descriptor, if a connection that has had its chance to sign in holds one.
    pub fn make_room(&self) -> bool {
        self.state.lock().dismiss_one(None)
    }

    pub fn connections(&self) -> usize {
        self.state.lock().all.len()
    }

    /// Dismisses everyone, evenly over `spread`, and waits until they have left.
    pub async fn close(&self, spread: Duration) {
        let all: Vec<_> = {
            let state = self.state.lock();
            self.is_closed.store(true, SeqCst);
            state.all.values().cloned().collect()
        };
        let steps = (spread.as_millis() / STEP.as_millis()).max(1) as usize;
        // A few connections are no storm when they come back.
        for group in all.chunks(all.len().div_ceil(steps).max(20)) {
            group.iter().for_each(CancellationToken::cancel);
            tokio::time::sleep(STEP).await;
        }
        while self.connections() > 0 {
            tokio::time::sleep(STEP).await;
        }
    }
}

impl State {
    fn dismiss_one(&mut self, newcomer: Option<IpAddr>) -> bool {
        let Some((&heaviest, visitors)) = self.waiting.iter().max_by_key(|(_, visitors)| visitors.len())
        else {
            return false;
        };
        let Some((&oldest, came)) = visitors.first_key_value() else { return false };
        let is_lighter =
            |newcomer| self.waiting.get(&newcomer).map_or(0, BTreeMap::len) + 1 < visitors.len() / 2;
        if came.elapsed() < FAIR_CHANCE && !newcomer.is_some_and(is_lighter) {
            return false;
        }
        self.all.get(&oldest).inspect(|dismissed| dismissed.cancel());
        self.stop_waiting(heaviest, oldest);
        true
    }

    fn stop_waiting(&mut self, network: IpAddr, number: u64) {
        let Some(visitors) = self.waiting.get_mut(&network) else { return };
        self.waiting_count -= usize::from(visitors.remove(&number).is_some());
        if visitors.is_empty() {
            self.waiting.remove(&network);
        }
    }
}

impl Visitor {
    /// From now on only a shutdown dismisses it.
    pub fn signed_in(&self) {
        if !self.has_signed_in() {
            self.has_signed_in.store(true, SeqCst);
            self.lobby.state.lock().stop_waiting(network(self.address), self.number);
        }
    }

    pub fn has_signed_in(&self) -> bool {
        self.has_signed_in.load(SeqCst)
    }

    /// Until it is, no connection that has signed in is dismissed. This is the cheaper to ask.
    pub fn is_closing_time(&self) -> bool {
        self.lobby.is_closed.load(SeqCst)
    }

    /// Ready when the connection should finish what it has in flight and close.
    pub fn dismissed(&self) -> WaitForCancellationFutureOwned {
        self.dismissed.clone().cancelled_owned()
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        let mut state = self.lobby.state.lock();
        state.stop_waiting(network(self.address), self.number);
        state.all.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_oldest_of_the_heaviest_network_goes_and_only_after_its_chance() {
        let (lobby, start) = (Lobby::new(10), Instant::now());
        let enter = |address: &str| lobby.enter(address.parse().unwrap());
        let mut visitors = vec![enter("192.0.2.1").await];
        for host in 0..10 {
            visitors.push(enter(&format!("2001:db8::{host}")).await);
            visitors[1].signed_in();
        }
        let dismissed = |visitors: &[Visitor]| {
            Vec::from_iter((0..visitors.len()).filter(|&at| visitors[at].dismissed.is_cancelled()))
        };

        visitors.push(enter("192.0.2.2").await);
        assert_eq!((dismissed(&visitors), start.elapsed()), (vec![2], Duration::ZERO));
        visitors.push(enter("2001:db8::ff").await);
        assert_eq!((dismissed(&visitors), start.elapsed()), (vec![2, 3], FAIR_CHANCE));
    }
}
