//! Seeded schedules of appends, acknowledgements and retention, each cut short by power cuts at any
//! step, recovery included. `POWER_CUT_SCHEDULES` sets how many are run.

use std::collections::BTreeSet;

use super::*;

/// What the outside world was told.
#[derive(Default)]
struct Promises {
    next_value: u64,
    stored: BTreeSet<u64>,
    /// A consumer sent the acknowledgement, so the message may be gone.
    released: BTreeSet<u64>,
    /// The acknowledgement was confirmed, so the message must not come again.
    settled: BTreeSet<u64>,
}

/// Runs until the disk fails.
async fn work(disk: SimulatedDisk, random: &mut fastrand::Rng, promises: &mut Promises) -> Option<()> {
    let store = Fixture::open(disk).await.ok()?;
    let subscription = store.subscription("s").await.ok()?;
    while !store.disk.has_failed() {
        match random.u8(..8) {
            0..5 => {
                let batch = promises.next_value..promises.next_value + random.u64(1..12);
                promises.next_value = batch.end;
                for (value, receipt) in batch.map(|value| (value, store.append(value, 0))).collect::<Vec<_>>()
                {
                    tokio::time::timeout(Duration::from_millis(100), receipt).await.ok()?;
                    promises.stored.insert(value);
                }
            }
            5..7 => {
                let mut taken = store.consumer("s", random.usize(1..40)).await.take().await.ok()?;
                assert!(values(&taken).iter().all(|value| !promises.settled.contains(value)));
                let refused: Vec<_> = taken.extract_if(.., |_| random.u8(..8) == 0).collect();
                subscription.extend(&ids(&refused), Duration::ZERO);
                subscription.acknowledge(&ids(&taken));
                promises.released.extend(values(&taken));
                if random.bool() {
                    subscription.save().await.ok()?;
                    promises.settled.extend(values(&taken));
                }
            }
            _ => {
                let caps = if random.bool() { vec![("t".to_owned(), 0)] } else { vec![] };
                store.topics.tidy(Retention { read_bytes: 0, ..Retention::default() }, caps, 0).await.ok()?;
            }
        }
    }
    None
}

#[test]
fn nothing_acknowledged_is_lost_in_a_power_cut() {
    let schedules = std::env::var("POWER_CUT_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    for seed in 0..schedules {
        let (mut random, mut promises) = (fastrand::Rng::with_seed(seed), Promises::default());
        let runtime = || {
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
        };
        let mut disk = SimulatedDisk::default();
        for _ in 0..4 {
            let changes = if random.u8(..4) == 0 { random.u64(..8) } else { random.u64(..70) };
            disk.fail_after(Some(changes));
            runtime().block_on(work(disk.clone(), &mut random, &mut promises));
            // A process can also die and leave the kernel's cache to a later power cut.
            if random.u8(..3) > 0 {
                disk = disk.after_power_cut(random.u64(..));
            }
        }

        let disk = disk.after_power_cut(seed);
        let found = runtime().block_on(async { Fixture::open(disk).await.unwrap().drain("s").await });
        assert!(found.is_sorted_by(|a, b| a < b), "seed {seed}: out of order");
        let mut owed = promises.stored.difference(&promises.released);
        assert_eq!(owed.find(|value| !found.contains(value)), None, "seed {seed}: lost");
        assert_eq!(
            found.iter().find(|value| promises.settled.contains(value)),
            None,
            "seed {seed}: came again"
        );
    }
}
