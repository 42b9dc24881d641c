//! Finding the devices that a gateway's messages name without having attached them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use weirgate_quota::{Instant, Quota};

use super::Session;
use super::pacer::{Front, LONGEST_HOLD};
use crate::identity::Actor;
use crate::names::{as_num_id, check_alphabet};
use crate::{Gateway, Now, Refusal, Upload};

const MAX_UNKNOWN: usize = 1_000;
const UNKNOWN_FOR: Duration = Duration::from_secs(1);

/// What a session has looked up, by the id or `numId` in the topic. A device is changed in place, so
/// one that is kept here shows a block or an unbind at once.
#[derive(Default)]
pub(super) struct Lookups {
    found: HashMap<Box<str>, Actor>,
    unknown: HashMap<Box<str>, Unknown>,
    /// For the message at the front.
    running: Option<Lookup>,
}

struct Lookup {
    device: BoxFuture<'static, Result<Option<Actor>, Refusal>>,
    devices_in_registry: u64,
}

/// Holds for a moment, and only while no device is added to the registry.
struct Unknown {
    until: Instant,
    devices_in_registry: u64,
}

impl Lookups {
    pub(super) fn get(&self, key: &str) -> Option<&Actor> {
        self.found.get(key)
    }

    fn has_answer(&self, key: &str, devices_in_registry: u64, now: Now) -> bool {
        if let Some(actor) = self.found.get(key) {
            // A deleted device's id may have passed to a new one.
            return !actor.device.state.lock().deleted;
        }
        self.unknown
            .get(key)
            .is_some_and(|it| now.instant < it.until && it.devices_in_registry == devices_in_registry)
    }
}

impl Session {
    /// Makes [`Lookups::get`] right for `key`. `Err` holds the time until which the message must be held.
    pub(super) fn look_up(
        &mut self,
        key: &str,
        upload: &Upload<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Result<(), Instant> {
        let devices_in_registry = self.own.actor.device.registry.devices.load(Relaxed);
        let lookups = self.lookups.get_or_insert_default();
        let mut lookup = match lookups.running.take() {
            Some(running) => running,
            None => {
                if lookups.has_answer(key, devices_in_registry, now) || !self.could_name_a_device(key) {
                    return Ok(());
                }
                // It may cost a query, as an attach does, and so is paced like one.
                self.pace(arrived, now)?;
                let device = self.gateway.clone().find_relayed(self.own.actor.clone(), key.to_owned());
                Lookup { device: Box::pin(device), devices_in_registry }
            }
        };
        let lookups = self.lookups.get_or_insert_default();
        let Poll::Ready(found) = lookup.device.as_mut().poll(context) else {
            lookups.running = Some(lookup);
            return Err(Instant::NEVER);
        };
        self.pacer.excuse_wait(arrived, now);
        lookups.found.remove(key);
        match found {
            Ok(Some(actor)) => {
                let most = actor.device.registry.project.limit(Quota::BoundDevicesPerGateway);
                insert_bounded(&mut lookups.found, most as usize, key, actor);
            }
            Ok(None) => {
                let Lookup { devices_in_registry, .. } = lookup;
                let unknown = Unknown { until: now.instant + UNKNOWN_FOR, devices_in_registry };
                insert_bounded(&mut lookups.unknown, MAX_UNKNOWN, key, unknown);
            }
            // The registry's failure says nothing about the message, so it waits.
            Err(cause) => {
                self.pacer.leave_line();
                let front = Front { actor: &self.own.actor, upload, arrived };
                return Err(self.pacer.hold(&self.gateway, front, cause, LONGEST_HOLD, now));
            }
        }
        Ok(())
    }

    /// Other text is neither sent to the registry nor remembered.
    fn could_name_a_device(&self, key: &str) -> bool {
        let limit = self.own.actor.device.registry.project.limit(Quota::DeviceIdBytes);
        // A device may be older than a lowered limit.
        let longest = limit.max(Quota::DeviceIdBytes.row().default);
        key.len() as u64 <= longest && (as_num_id(key).is_some() || check_alphabet("", key).is_ok())
    }
}

/// A full map starts again. What is still in use comes back with its next message.
fn insert_bounded<T>(map: &mut HashMap<Box<str>, T>, most: usize, key: &str, value: T) {
    if map.len() >= most {
        map.clear();
    }
    map.insert(key.into(), value);
}

impl Gateway {
    /// The device that `key` names, as `gateway` would act for it. Whether it may is not checked here.
    async fn find_relayed(self: Arc<Self>, gateway: Actor, key: String) -> Result<Option<Actor>, Refusal> {
        let Some(device) = self.find_neighbour(&gateway.device, &key).await? else { return Ok(None) };
        let actor = gateway.relaying(device);
        if actor.is_bound() {
            self.lease_for_session(&actor.device, false).await?;
        }
        Ok(Some(actor))
    }
}
