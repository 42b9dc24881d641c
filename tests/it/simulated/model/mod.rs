//! Seeded walks through everything that touches a message: both bridges, gateways, every kind of consumer,
//! kills, power cuts, restores, steps of the clock and a full disk. `MODEL_SEEDS` sets how many are run.
//!
//! What is acknowledged must be stored, what is stored must be delivered, and no id may come twice.

mod consumers;
mod devices;
mod ledger;

use weirgate_gateway::Options;
use weirgate_gateway::topics::{Retention, SimulatedDisk};

use self::ledger::{Ids, Timeline};
use super::rig::{Backup, START};
use super::{Rig, SECOND};
use crate::harness::*;

const STEPS: usize = 90;
const YEAR: i64 = 365 * 86_400;

struct Model {
    seed: u64,
    random: fastrand::Rng,
    rig: Rig,
    timeline: Timeline,
    ids: Ids,
    /// The last backup, and what had been promised when it was taken.
    backup: Option<(Backup, Timeline)>,
    disk_is_full: bool,
    last_payload: u64,
}

impl Model {
    async fn start(seed: u64) -> Self {
        let retention = Retention { read_bytes: 0, ..Retention::default() };
        let options = Options { retention, ..Options::default() };
        let rig = Rig::on_new(SimulatedDisk::with_capacity(64 << 20), options).await;
        let mut model = Self {
            seed,
            random: fastrand::Rng::with_seed(seed),
            rig,
            timeline: Timeline::default(),
            ids: Ids::default(),
            backup: None,
            disk_is_full: false,
            last_payload: 0,
        };
        model.set_up_devices().await;
        model.set_up_consumers().await;
        model
    }

    async fn step(mut self) -> Self {
        // Long enough for every quota of a device.
        self.rig.clock.advance(SECOND * 2);
        match self.random.u8(..40) {
            0..5 => self.publish_over_mqtt().await,
            5..9 => self.publish_over_http().await,
            9..13 => self.publish_through_a_gateway().await,
            13..15 => self.report_state().await,
            15..17 => self.update_config().await,
            17 => self.recreate_a_device().await,
            18..26 => self.consume().await,
            26..28 => self.acknowledge_late().await,
            28 => self.recreate_a_topic().await,
            29..31 => self.step_the_clock().await,
            31..33 => self.keep_up().await,
            33 => self.fill_or_free_the_disk().await,
            34..36 => self.backup = Some((self.rig.back_up().await, self.timeline.clone())),
            36 => return self.restore().await,
            _ => return self.crash().await,
        }
        self
    }

    fn next_payload(&mut self) -> String {
        self.last_payload += 1;
        // Some are large enough to be synced in their segment.
        let padding = if self.random.u8(..16) == 0 { 70_000 } else { self.random.usize(..300) };
        format!("{}{}", self.last_payload, " ".repeat(padding))
    }

    /// Read messages are deleted as soon as the rules allow, so that any mistake about what is read shows.
    async fn keep_up(&mut self) {
        self.rig.gateway.tidy_topics().await.unwrap();
        self.rig.gateway.sweep().await.unwrap();
        self.rig.gateway.prune().await.unwrap();
    }

    async fn step_the_clock(&mut self) {
        let years = self.random.choice([-55, -1, 0, 0, 1, 9]).unwrap();
        self.rig.clock.set_wall_clock(START + years * YEAR);
        self.keep_up().await;
    }

    async fn fill_or_free_the_disk(&mut self) {
        self.disk_is_full = !self.disk_is_full;
        if self.disk_is_full {
            self.rig.disk.leave_free(Some(0));
            // The gateway has not noticed yet, so this one meets the full disk itself.
            self.publish_without_waiting().await;
        } else {
            self.rig.disk.leave_free(None);
            eventually(async || (!self.rig.gateway.health().disk_is_failing).then_some(())).await;
        }
        self.keep_up().await;
    }

    async fn crash(mut self) -> Self {
        if self.random.bool() {
            self.publish_without_waiting().await;
        }
        let disk = if self.random.bool() {
            self.rig.disk.after_kill()
        } else {
            self.rig.disk.after_power_cut(self.random.u64(..))
        };
        if self.disk_is_full {
            // A power cut can shorten files, and the journal must then have room to write them again.
            disk.leave_free(Some(1 << 20));
        }
        self.rig = self.rig.restart_on(disk).await;
        self.after_a_start().await
    }

    async fn restore(mut self) -> Self {
        let Some((backup, timeline)) = &self.backup else { return self };
        self.timeline = timeline.clone();
        self.disk_is_full = false;
        self.rig = self.rig.restore(backup).await;
        self.after_a_start().await
    }

    async fn after_a_start(mut self) -> Self {
        self.keep_up().await;
        self.check_state().await;
        self.poll_config().await;
        self
    }

    async fn finish(mut self) -> Timeline {
        if self.disk_is_full {
            self.fill_or_free_the_disk().await;
        }
        self = self.crash().await;
        self.drain_every_consumer().await;
        self.timeline.assert_all_delivered(self.seed);
        self.timeline
    }
}

/// Says how many messages were acknowledged.
async fn walk(seed: u64) -> usize {
    let mut model = Model::start(seed).await;
    for _ in 0..STEPS {
        model = model.step().await;
    }
    model.finish().await.acknowledged()
}

#[test]
fn nothing_acknowledged_is_lost_and_no_id_is_given_twice() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(6, |count| count.parse().unwrap());
    // Each has a runtime of its own, whose end frees the gateways that it has killed.
    let acknowledged: usize =
        (0..seeds).map(|seed| tokio::runtime::Runtime::new().unwrap().block_on(walk(seed))).sum();
    assert!(acknowledged as u64 > 10 * seeds, "only {acknowledged} messages were checked");
}
