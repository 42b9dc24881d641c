use std::time::Duration;

use parking_lot::Mutex;

/// Each bucket is 2% wider than the last, from a microsecond to over ten minutes.
const BUCKETS: usize = 1024;
const GROWTH: f64 = 1.02;

#[derive(Default)]
pub struct Stats(Mutex<State>);

#[derive(Default)]
struct State {
    totals: Totals,
    latencies: Latencies,
    acknowledged: Option<Vec<(usize, u64)>>,
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// Now.
    pub connected: u64,
    pub sent: u64,
    pub acknowledged: u64,
    pub refused: u64,
    /// Connections that were refused or lost.
    pub failures: u64,
    /// What the gateway said of the latest refusal or failure.
    pub last_trouble: String,
}

/// Times from sending to acknowledgement, to within 2%.
#[derive(Clone, Debug, Default)]
pub struct Latencies(Vec<u64>);

/// Counts one device as connected for as long as it lives.
pub(super) struct Connected<'a>(&'a Stats);

impl Stats {
    pub fn totals(&self) -> Totals {
        self.0.lock().totals.clone()
    }

    /// Those since the last call.
    pub fn take_latencies(&self) -> Latencies {
        std::mem::take(&mut self.0.lock().latencies)
    }

    /// The device and number of each message acknowledged since the last call. None are listed
    /// until it has been called once.
    pub fn take_acknowledged(&self) -> Vec<(usize, u64)> {
        self.0.lock().acknowledged.replace(Vec::new()).unwrap_or_default()
    }

    pub(super) fn connected(&self) -> Connected<'_> {
        self.0.lock().totals.connected += 1;
        Connected(self)
    }

    pub(super) fn sent(&self) {
        self.0.lock().totals.sent += 1;
    }

    pub(super) fn acknowledged(&self, device: usize, number: u64, latency: Duration) {
        let state = &mut *self.0.lock();
        state.totals.acknowledged += 1;
        state.latencies.add(latency);
        state.acknowledged.iter_mut().for_each(|list| list.push((device, number)));
    }

    pub(super) fn refused(&self, reason: &str) {
        let totals = &mut self.0.lock().totals;
        (totals.refused, totals.last_trouble) = (totals.refused + 1, reason.to_owned());
    }

    pub(super) fn failed(&self, error: &std::io::Error) {
        let totals = &mut self.0.lock().totals;
        (totals.failures, totals.last_trouble) = (totals.failures + 1, error.to_string());
    }
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.0.lock().totals.connected -= 1;
    }
}

impl Latencies {
    pub fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(count, more)| *count += more);
    }

    pub fn add(&mut self, latency: Duration) {
        self.0.resize(BUCKETS, 0);
        self.0[((latency.as_secs_f64() * 1e6).log(GROWTH).ceil() as usize).min(BUCKETS - 1)] += 1;
    }

    /// `fraction` is 0.5 for the median. `None` if there are none.
    pub fn percentile(&self, fraction: f64) -> Option<Duration> {
        let mut left = (self.0.iter().sum::<u64>() as f64 * fraction).ceil().max(1.0) as i64;
        let bucket = self.0.iter().position(|&count| {
            left -= count as i64;
            left <= 0
        })?;
        Some(Duration::from_secs_f64(GROWTH.powi(bucket as i32) / 1e6))
    }
}
