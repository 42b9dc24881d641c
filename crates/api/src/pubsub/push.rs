//! Push subscriptions: each message is POSTed in Google's envelope until it is accepted.

use std::collections::HashMap;
use std::hash::{BuildHasher as _, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use hyper::header::CONTENT_TYPE;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use serde_json::json;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use weirgate_gateway::topics::{self, Attribute, Consumer, Delivery, Message, Push, Subscription, Terms};
use weirgate_gateway::{Gateway, is_public_address};

use super::write_message;
use crate::json::Json as _;

/// Requests under way at once for one subscription. A device's messages all take the same lane.
const LANES: usize = 16;
const TERMS: Terms = Terms { max_messages: 1_000, max_bytes: 16 << 20, lease: None };
const SHORTEST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// Keeps one task running for each push subscription. It never returns; drop it to stop them.
pub async fn push_forever(gateway: Arc<Gateway>) {
    let mut running = HashMap::<String, (Arc<Subscription>, Push, AbortOnDropHandle<()>)>::new();
    loop {
        let mut before = std::mem::take(&mut running);
        for subscription in gateway.push_subscriptions() {
            let settings = subscription.settings();
            let Some(push) = settings.push.clone() else { continue };
            let unchanged = before
                .remove(&settings.name)
                .filter(|(old, old_push, _)| Arc::ptr_eq(old, &subscription) && *old_push == push);
            let entry = unchanged.unwrap_or_else(|| {
                let task = tokio::spawn(keep_pushing(gateway.clone(), subscription.clone(), push.clone()));
                (subscription, push, AbortOnDropHandle::new(task))
            });
            running.insert(settings.name.clone(), entry);
        }
        drop(before);
        gateway.push_subscriptions_changed().await;
    }
}

async fn keep_pushing(gateway: Arc<Gateway>, subscription: Arc<Subscription>, push: Push) {
    let name = subscription.settings().name.clone();
    while !subscription.is_deleted() {
        let error = match Pusher::new(&gateway, &subscription, &push) {
            Ok(pusher) => pusher.run().await.to_string(),
            Err(error) => cause(&error),
        };
        if !subscription.is_deleted() {
            tracing::error!(subscription = name, error, "cannot push");
            tokio::time::sleep(LONGEST_BACKOFF).await;
        }
    }
}

struct Pusher<'a> {
    gateway: &'a Gateway,
    consumer: Consumer,
    push: &'a Push,
    client: reqwest::Client,
    is_failing: AtomicBool,
}

impl<'a> Pusher<'a> {
    fn new(gateway: &'a Gateway, subscription: &Arc<Subscription>, push: &'a Push) -> reqwest::Result<Self> {
        // A redirect or a proxy would lead past the check on addresses.
        let mut builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).no_proxy();
        builder = builder.timeout(subscription.settings().ack_deadline).user_agent("weirgate");
        if !push.may_be_private {
            builder = builder.dns_resolver(PublicOnly);
        }
        if push.endpoint.starts_with("http:") {
            // The system's roots are not needed, and may not be there.
            builder = builder.tls_certs_only([]);
        }
        Ok(Self {
            gateway,
            consumer: Consumer::new(subscription.clone(), TERMS),
            push,
            client: builder.build()?,
            is_failing: false.into(),
        })
    }

    async fn run(&self) -> topics::Error {
        let hasher = RandomState::new();
        loop {
            let mut lanes: [Vec<Delivery>; LANES] = Default::default();
            match self.consumer.next().await {
                Err(error) => return error,
                Ok(deliveries) => deliveries.into_iter().for_each(|delivery| {
                    lanes[hasher.hash_one(delivery.message.attribute(Attribute::DeviceNumId)) as usize
                        % LANES]
                        .push(delivery);
                }),
            }
            join_all(lanes.map(|lane| self.push_in_order(lane))).await;
        }
    }

    /// A message that fails is put off and the others go on, so one that always fails stops nothing.
    async fn push_in_order(&self, lane: Vec<Delivery>) {
        let (subscription, mut failing_since) = (&self.consumer.subscription, None::<Instant>);
        for Delivery { ack_id, message, .. } in lane {
            if let Some(since) = failing_since {
                tokio::time::sleep(backoff(since.elapsed())).await;
            }
            let age = Duration::from_micros(
                self.gateway.clock.now().unix.saturating_sub(message.time).max(0) as u64,
            );
            let sent = self.send(message).await;
            let (name, was_failing) =
                (&subscription.settings().name, self.is_failing.swap(sent.is_err(), Relaxed));
            match sent {
                Ok(()) => {
                    failing_since = None;
                    subscription.acknowledge(&[ack_id]);
                }
                Err(error) => {
                    if !was_failing {
                        tracing::warn!(subscription = name, error, "a push failed, and will be retried");
                    }
                    failing_since.get_or_insert_with(Instant::now);
                    subscription.extend(&[ack_id], backoff(age));
                }
            }
        }
    }

    async fn send(&self, message: Message) -> Result<(), String> {
        let mut message = write_message(message).to_json();
        (message["message_id"], message["publish_time"]) =
            (message["messageId"].clone(), message["publishTime"].clone());
        let envelope =
            json!({ "message": message, "subscription": self.consumer.subscription.settings().name });
        let mut request = self
            .client
            .post(&self.push.endpoint)
            .header(CONTENT_TYPE, "application/json")
            .body(envelope.to_string());
        if let Some(secret) = &self.push.bearer_secret {
            request = request.bearer_auth(secret);
        }
        // The URL may hold a secret of its own.
        let mut response = request.send().await.map_err(|error| cause(&error.without_url()))?;
        // Reading a short body to its end lets the connection be used again.
        if response.content_length().is_some_and(|length| length <= 64 * 1024) {
            while let Ok(Some(_)) = response.chunk().await {}
        }
        match response.status().as_u16() {
            102 | 200 | 201 | 202 | 204 => Ok(()),
            status => Err(format!("the endpoint answered {status}")),
        }
    }
}

/// Grows with how long the trouble has lasted, so each wait is about a quarter longer than the last.
fn backoff(trouble: Duration) -> Duration {
    (trouble / 3).clamp(SHORTEST_BACKOFF, LONGEST_BACKOFF).mul_f64(0.5 + fastrand::f64() / 2.0)
}

fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Checks the very addresses that are then connected to, so a name cannot change in between.
struct PublicOnly;

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if !addresses.iter().all(|address| is_public_address(address.ip())) {
                return Err("the host has a private address, which only the owner may push to".into());
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_grows_with_the_trouble_has_jitter_and_is_capped() {
        for (trouble, longest) in [(0, 0.2), (30, 10.0), (86_400, 60.0)] {
            let waits: Vec<_> =
                (0..50).map(|_| backoff(Duration::from_secs(trouble)).as_secs_f64()).collect();
            assert!(waits.iter().all(|wait| (longest / 2.0..=longest).contains(wait)), "{waits:?}");
            assert!(waits.iter().any(|wait| *wait != waits[0]));
        }
    }
}
