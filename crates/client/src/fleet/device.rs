//! The life of one simulated device.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{Pace, Phase, Protocol, Shared};
use crate::mqtt::{self, Client, Login, Packet, Version};
use crate::{HttpDevice, unix_now};

const TOKEN_SECONDS: i64 = 3_600;
const PING_EVERY: Duration = Duration::from_secs(300);
/// A paced device stops sending when this many are unacknowledged.
const MAX_IN_FLIGHT: usize = 1_000;

struct Device {
    shared: Arc<Shared>,
    index: usize,
    phase: watch::Receiver<Phase>,
    next_number: u64,
}

pub(super) async fn live(shared: Arc<Shared>, index: usize, phase: watch::Receiver<Phase>) {
    let mut device = Device { shared: shared.clone(), index, phase, next_number: 0 };
    loop {
        let outcome = match shared.plan.protocol {
            Protocol::Mqtt(version) => device.over_mqtt(version).await,
            Protocol::Http => device.over_http().await,
        };
        let Err(error) = outcome else { return };
        shared.stats.failed(&error);
        if tokio::time::timeout(shared.plan.retry, device.phase.wait_for(|&phase| phase == Phase::Stopping))
            .await
            .is_ok()
        {
            return;
        }
    }
}

impl Device {
    fn credentials(&self) -> (String, String) {
        let plan = &self.shared.plan;
        let jwt = plan.key.jwt(plan.project(), unix_now() + plan.clock_error, TOKEN_SECONDS);
        let id = &plan.ids[self.index];
        (if plan.has_short_client_ids { id.clone() } else { format!("{}/devices/{id}", plan.registry) }, jwt)
    }

    /// The time between messages, and how many may be unacknowledged.
    fn pace(&self) -> (Duration, usize) {
        match self.shared.plan.pace {
            Pace::PerSecond(rate) => {
                Duration::try_from_secs_f64(1.0 / rate).map_or((PING_EVERY, 0), |gap| (gap, MAX_IN_FLIGHT))
            }
            Pace::FlatOut { in_flight } => (Duration::ZERO, in_flight.into()),
        }
    }

    /// The next message's number, payload and user.
    fn next_message<'a>(&mut self, shared: &'a Shared) -> (u64, Vec<u8>, Option<&'a str>) {
        let (number, users) = (self.next_number, &shared.plan.users);
        self.next_number += 1;
        shared.stats.sent();
        (
            number,
            (shared.plan.payloads)(self.index, number),
            users.get(number as usize % users.len().max(1)).map(String::as_str),
        )
    }

    async fn over_mqtt(&mut self, version: Version) -> io::Result<()> {
        let shared = self.shared.clone();
        let (plan, stats) = (&shared.plan, &shared.stats);
        let turn = shared.connecting.acquire().await;
        let (name, jwt) = self.credentials();
        let mut client =
            Client::sign_in(&shared.connector, &Login { version, ..Login::device(&name, &jwt) }).await?;
        drop(turn);
        let _connected = stats.connected();

        let (topic, (gap, most)) = (format!("/devices/{}/{}", plan.ids[self.index], plan.topic), self.pace());
        let (mut in_flight, mut out) = (VecDeque::new(), Vec::new());
        let (mut phase, mut due, mut last_sent) = (Phase::Connecting, Instant::now(), Instant::now());
        let mut watcher = self.phase.clone();
        watcher.mark_changed();
        let mut timer = pin!(sleep_until(due));
        while phase != Phase::Stopping || !in_flight.is_empty() {
            let now = Instant::now();
            let may_send = |in_flight: usize| phase == Phase::Publishing && in_flight < most;
            // A device that has fallen behind does not catch up in a burst, which its limits would forbid.
            due = due.max(now - gap.min(Duration::from_secs(1)).max(Duration::from_millis(20)));
            for _ in 0..most {
                if due > now || !may_send(in_flight.len()) {
                    break;
                }
                let (number, payload, user) = self.next_message(&shared);
                let id = plan.wants_acknowledgement.then_some((number % 65_000) as u16 + 1);
                out.extend(version.publish_as(user, &topic, id, &payload));
                in_flight.extend(id.map(|_| (number, now)));
                due += gap;
            }
            if out.is_empty() && now >= last_sent + PING_EVERY {
                out.extend(mqtt::PING);
            }
            if !out.is_empty() {
                client.send(&std::mem::take(&mut out)).await?;
                last_sent = now;
            }

            let wake = if may_send(in_flight.len()) {
                due.min(last_sent + PING_EVERY)
            } else {
                last_sent + PING_EVERY
            };
            if timer.is_elapsed() || wake < timer.deadline() {
                timer.as_mut().reset(wake);
            }
            let mut packet = tokio::select! {
                biased;
                packet = client.receive() => Some(packet?.ok_or_else(|| io::Error::other("closed by the gateway"))?),
                () = &mut timer => None,
                Ok(()) = watcher.changed() => {
                    phase = *watcher.borrow_and_update();
                    due = Instant::now() + gap.mul_f64(fastrand::f64());
                    None
                }
            };
            while let Some(received) = packet {
                match received {
                    Packet::PubAck { code, properties, .. } => match in_flight.pop_front() {
                        Some((number, sent)) if code < 0x80 => {
                            stats.acknowledged(self.index, number, sent.elapsed())
                        }
                        _ => stats.refused(&properties.reason),
                    },
                    Packet::Disconnect { properties, .. } => return Err(io::Error::other(properties.reason)),
                    _ => {}
                }
                packet = client.take_received()?;
            }
        }
        client.send(&mqtt::DISCONNECT).await
    }

    async fn over_http(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        let turn = shared.connecting.acquire().await;
        let (name, jwt) = self.credentials();
        let (mut client, mut signed) =
            (HttpDevice::connect(&shared.connector, &name, &jwt).await?, Instant::now());
        drop(turn);
        let (_connected, (gap, most)) = (shared.stats.connected(), self.pace());

        let _ = self
            .phase
            .wait_for(|&phase| phase == Phase::Stopping || (phase == Phase::Publishing && most > 0))
            .await;
        let mut due = Instant::now() + gap.mul_f64(fastrand::f64());
        loop {
            if due > Instant::now() {
                let _ = tokio::time::timeout_at(due, self.phase.changed()).await;
            }
            if *self.phase.borrow() == Phase::Stopping {
                return Ok(());
            }
            if signed.elapsed().as_secs() as i64 > TOKEN_SECONDS / 2 {
                (client.jwt, signed) = (self.credentials().1, Instant::now());
            }
            let (number, payload, user) = self.next_message(&shared);
            let (event, headers) = (
                HttpDevice::event_body(&payload),
                user.map_or(String::new(), |user| format!("x-renlayer-user: {user}\r\n")),
            );
            let (suffix, body) = match shared.plan.topic.split_once('/') {
                None if shared.plan.topic == "state" => (":setState", format!(r#"{{"state":{event}}}"#)),
                None => (":publishEvent", event),
                Some((_, subfolder)) => {
                    (":publishEvent", format!(r#"{{"subFolder":{},{}"#, json!(subfolder), &event[1..]))
                }
            };
            let sent = Instant::now();
            let reply = client.call("POST", suffix, &headers, body.as_bytes()).await?;
            match reply.status {
                200 => shared.stats.acknowledged(self.index, number, sent.elapsed()),
                status => shared
                    .stats
                    .refused(reply.json()["error"]["message"].as_str().unwrap_or(&format!("HTTP {status}"))),
            }
            due = (due + gap).max(sent + gap / 2);
        }
    }
}
