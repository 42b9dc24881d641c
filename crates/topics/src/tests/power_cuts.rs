//! Seeded schedules of appends, acknowledgements, deletions and retention on several topics. Each is cut
//! short by kills and power cuts at any step, recovery included. `POWER_CUT_SCHEDULES` sets how many are run.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::*;

/// Each has a subscription of the same name.
const TOPICS: [&str; 2] = ["t", "u"];

/// What the outside world was told of one topic.
#[derive(Default)]
struct Promises {
    next_value: u64,
    /// It was acknowledged to its sender, or shown to a consumer.
    stored: BTreeSet<u64>,
    /// A consumer sent the acknowledgement, so the message may be gone.
    released: BTreeSet<u64>,
    /// The acknowledgement was confirmed, so the message must not come again.
    settled: BTreeSet<u64>,
}

struct Schedule {
    seed: u64,
    random: fastrand::Rng,
    promises: [Promises; 2],
}

impl Schedule {
    /// Runs until the disk fails, or it has stopped cleanly.
    async fn run(&mut self, disk: SimulatedDisk) -> Option<()> {
        let store = match Fixture::open(disk).await {
            Err(Error::Loss(finding)) => panic!("seed {}: {finding}", self.seed),
            opened => opened.ok()?,
        };
        let mut subscriptions = Vec::new();
        for name in TOPICS {
            subscriptions.push(subscribe(&store, name).await.ok()?);
        }
        while !store.disk.has_failed() {
            match self.random.u8(..32) {
                0..16 => self.append(&subscriptions).await?,
                16..23 => {
                    let topic = self.random.usize(..TOPICS.len());
                    self.consume(topic, &subscriptions[topic]).await?;
                }
                23..26 => {
                    let caps = if self.random.bool() { vec![(String::new(), 0)] } else { vec![] };
                    store
                        .topics
                        .tidy(Retention { read_bytes: 0, ..Retention::default() }, caps)
                        .await
                        .ok()?;
                }
                26..29 => self.make_and_delete_a_topic(&store).await?,
                29..31 => self.append_through_a_failure(&store, &subscriptions).await?,
                _ => return store.topics.close_files().await.ok(),
            }
        }
        None
    }

    /// Batches of any size, to one topic or to both at once.
    fn start_appending(&mut self, subscriptions: &[Arc<Subscription>]) -> Vec<(usize, u64, Receipt)> {
        let mut receipts = Vec::new();
        for (topic, promises) in self.promises.iter_mut().enumerate() {
            let most = [0, 3, 12][self.random.usize(..3)];
            for _ in 0..self.random.u64(0..=most) {
                let value = promises.next_value;
                promises.next_value += 1;
                receipts.push((topic, value, append_to(&subscriptions[topic].topic, value, 0)));
            }
        }
        receipts
    }

    async fn finish_appending(
        &mut self,
        receipts: Vec<(usize, u64, Receipt)>,
        patience: Duration,
    ) -> Option<()> {
        let wait = |(topic, value, receipt)| async move {
            tokio::time::timeout(patience, receipt).await.map(|()| (topic, value))
        };
        let outcomes: Vec<Result<(usize, u64), _>> = join_all(receipts.into_iter().map(wait)).await;
        for &(topic, value) in outcomes.iter().flatten() {
            self.promises[topic].stored.insert(value);
        }
        outcomes.iter().all(Result::is_ok).then_some(())
    }

    async fn append(&mut self, subscriptions: &[Arc<Subscription>]) -> Option<()> {
        let receipts = self.start_appending(subscriptions);
        self.finish_appending(receipts, Duration::from_millis(100)).await
    }

    /// The disk fails for a moment, and the process goes on.
    async fn append_through_a_failure(
        &mut self,
        store: &Fixture,
        subscriptions: &[Arc<Subscription>],
    ) -> Option<()> {
        store.disk.drop_what_fails_to_sync(true);
        store.disk.fail_after(Some(self.random.u64(..8)));
        let receipts = self.start_appending(subscriptions);
        tokio::time::sleep(Duration::from_millis(100)).await;
        store.disk.fail_after(None);
        let appended = self.finish_appending(receipts, Duration::from_secs(2)).await;
        store.disk.drop_what_fails_to_sync(false);
        store.disk.fail_after(Some(self.random.u64(..60)));
        assert!(appended.is_some(), "seed {}: it did not go on", self.seed);
        appended
    }

    async fn consume(&mut self, topic: usize, subscription: &Arc<Subscription>) -> Option<()> {
        let terms =
            Terms { max_messages: self.random.usize(1..40), max_bytes: usize::MAX, lease: Some(LEASE) };
        let mut taken = Consumer::new(subscription.clone(), terms).take().await.ok()?;
        let promises = &mut self.promises[topic];
        assert!(values(&taken).iter().all(|value| !promises.settled.contains(value)), "seed {}", self.seed);
        promises.stored.extend(values(&taken));
        let refused: Vec<_> = taken.extract_if(.., |_| self.random.u8(..8) == 0).collect();
        subscription.extend(&ids(&refused), Duration::ZERO);
        subscription.acknowledge(&ids(&taken));
        promises.released.extend(values(&taken));
        if self.random.bool() {
            subscription.embedded()?.write().await.ok()?;
            promises.settled.extend(values(&taken));
        }
        Some(())
    }

    /// Its batch is large enough to be synced in its segment, which puts the file's name on disk.
    async fn make_and_delete_a_topic(&mut self, store: &Fixture) -> Option<()> {
        let topic = topic_or_new(&store.topics, "brief").await.ok()?;
        let last = Vec::from_iter((0..6).map(|value| append_to(&topic, value, 0))).pop()?;
        tokio::time::timeout(Duration::from_millis(100), last).await.ok()?;
        store.topics.delete_topic("brief").await.ok()
    }

    async fn check(&self, disk: SimulatedDisk) {
        let seed = self.seed;
        let store = Fixture::open(disk).await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        for (name, promises) in TOPICS.into_iter().zip(&self.promises) {
            subscribe(&store, name).await.unwrap();
            let found = store.drain(name).await;
            assert!(found.is_sorted_by(|a, b| a < b), "seed {seed}: out of order");
            let mut owed = promises.stored.difference(&promises.released);
            assert_eq!(owed.find(|value| !found.contains(value)), None, "seed {seed}: lost");
            assert_eq!(
                found.iter().find(|value| promises.settled.contains(value)),
                None,
                "seed {seed}: came again"
            );
        }
        let stopped = store.close().await.after_power_cut(seed);
        let findings = Inspection::of(Arc::new(stopped), Depth::Full).unwrap().findings().to_vec();
        assert_eq!(findings, [], "seed {seed}");
    }
}

async fn subscribe(store: &Fixture, name: &str) -> Result<Arc<Subscription>, Error> {
    let topic = topic_or_new(&store.topics, name).await?;
    match store.topics.subscription(name) {
        Some(subscription) => Ok(subscription),
        None => {
            store
                .topics
                .create_subscription(&topic, SubscriptionSettings { name: name.into(), ..Default::default() })
                .await
        }
    }
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn nothing_acknowledged_is_lost_in_a_power_cut() {
    let schedules = std::env::var("POWER_CUT_SCHEDULES").map_or(400, |count| count.parse().unwrap());
    for seed in 0..schedules {
        let mut schedule =
            Schedule { seed, random: fastrand::Rng::with_seed(seed), promises: Default::default() };
        let mut disk = SimulatedDisk::default();
        for _ in 0..8 {
            let most = [20, 20, 120][schedule.random.usize(..3)];
            disk.fail_after(Some(schedule.random.u64(..most)));
            runtime().block_on(schedule.run(disk.clone()));
            // A process can also die and leave the kernel's cache to a later power cut.
            disk = if schedule.random.bool() {
                disk.after_kill()
            } else {
                disk.after_power_cut(schedule.random.u64(..))
            };
        }
        runtime().block_on(schedule.check(disk.after_power_cut(seed)));
    }
}

#[test]
fn a_power_cut_at_any_step_of_the_migration_from_format_1_loses_nothing() {
    let released = SimulatedDisk::default();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/format-1/topics");
    for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let file = released.create(entry.file_name().to_str().unwrap()).unwrap();
        file.write_at(&std::fs::read(entry.path()).unwrap(), 0).unwrap();
        file.sync().unwrap();
    }
    released.sync_names().unwrap();
    let backlogs = async |disk| {
        let store = Fixture::open(disk).await.unwrap();
        let mut backlogs = Vec::new();
        for subscription in store.topics.subscriptions("projects/") {
            backlogs.push(subscription.backlog().await.unwrap().messages);
        }
        (store.topics.topics("projects/").len(), backlogs)
    };

    for changes in 0.. {
        let disk = released.after_kill();
        disk.fail_after(Some(changes));
        let has_finished = runtime().block_on(Fixture::open(disk.clone())).is_ok();
        for seed in 0..8 {
            let found = runtime().block_on(backlogs(disk.after_power_cut(seed)));
            assert_eq!(found, (2, vec![2]), "seed {seed}, after {changes} changes");
        }
        if has_finished {
            break;
        }
    }
}

#[test]
fn a_kill_at_any_step_of_recovery_and_a_power_cut_at_any_step_of_the_next_lose_nothing() {
    let crashed = runtime().block_on(async {
        let store = Fixture::new().await;
        store.subscription("s").await.unwrap();
        store.store(0..3).await;
        store.disk.after_power_cut(1)
    });
    // What each start that is cut short leaves of `disk`, up to the first that is not.
    let interruptions = |disk: &SimulatedDisk| {
        let interrupt = |changes| {
            let disk = disk.after_kill();
            disk.fail_after(Some(changes));
            runtime().block_on(Fixture::open(disk.clone())).is_err().then_some(disk)
        };
        Vec::from_iter((0..).map_while(interrupt))
    };
    for (seed, disk) in (0..).zip(interruptions(&crashed).iter().flat_map(interruptions)) {
        for seed in 3 * seed..3 * seed + 3 {
            let drain = async { Fixture::open(disk.after_power_cut(seed)).await.unwrap().drain("s").await };
            assert_eq!(runtime().block_on(drain), [0, 1, 2], "seed {seed}");
        }
    }
}

#[test]
fn a_power_cut_while_the_journal_grows_is_not_taken_for_damage() {
    for changes in 0.. {
        let (disk, has_finished) = runtime().block_on(async {
            let store = Fixture::new().await;
            store.disk.fail_after(Some(changes));
            let labels = [("large".to_owned(), "x".repeat(20_000))].into();
            let settings = TopicSettings { name: "u".into(), labels, ..Default::default() };
            let has_finished = store.topics.create_topic(settings).await.is_ok();
            (store.disk, has_finished)
        });
        for seed in 0..16 {
            runtime().block_on(Fixture::open(disk.after_power_cut(seed))).unwrap();
        }
        if has_finished {
            break;
        }
    }
}
