//! Pull, and what a consumer says back.

use std::sync::Arc;
use std::time::Duration;

use google_pubsub::google::pubsub::v1 as pubsub;
use weirgate_gateway::topics::{AckId, Consumer, Subscription, Terms};
use weirgate_gateway::{Refusal, lease_time};

use super::write_deliveries;
use crate::Call;
use crate::json::from_timestamp;

/// How long a pull waits for a first message.
const LONG_POLL: Duration = Duration::from_secs(3);
/// With one more message of the largest size, a reply stays under gRPC's usual 4 MB.
const REPLY_BYTES: usize = 2 << 20;
const REPLY_MESSAGES: usize = 5_000;

#[expect(deprecated, reason = "clients still send returnImmediately")]
pub(crate) async fn pull(call: Call, request: pubsub::PullRequest) -> Result<pubsub::PullResponse, Refusal> {
    let subscription = pullable(&call, &request.subscription)?;
    let wanted = usize::try_from(request.max_messages).ok().filter(|&count| count > 0);
    let wanted = wanted.ok_or_else(|| Refusal::invalid("maxMessages", "must be 1 or more"))?;
    let terms = Terms {
        max_messages: wanted.min(REPLY_MESSAGES),
        max_bytes: REPLY_BYTES,
        lease: Some(subscription.settings().ack_deadline),
    };
    let consumer = Consumer::new(subscription, terms);

    let mut deliveries = Vec::new();
    if !request.return_immediately {
        tokio::select! {
            biased;
            refusal = call.interrupted() => return Err(refusal),
            first = consumer.next() => deliveries = first?,
            () = tokio::time::sleep(LONG_POLL) => {}
        }
    }
    while deliveries.len() < terms.max_messages {
        let more = consumer.take().await?;
        if more.is_empty() {
            break;
        }
        deliveries.extend(more);
    }
    Ok(pubsub::PullResponse { received_messages: write_deliveries(deliveries) })
}

/// Returns once the acknowledgements are on disk.
pub(crate) async fn acknowledge(call: Call, request: pubsub::AcknowledgeRequest) -> Result<(), Refusal> {
    let subscription = call.gateway.subscription_to_read(&call.caller, &request.subscription)?;
    subscription.acknowledge(&ack_ids(required(&request.ack_ids)?)?);
    Ok(subscription.save().await?)
}

pub(crate) async fn modify_ack_deadline(
    call: Call,
    request: pubsub::ModifyAckDeadlineRequest,
) -> Result<(), Refusal> {
    let subscription = call.gateway.subscription_to_read(&call.caller, &request.subscription)?;
    subscription.extend(
        &ack_ids(required(&request.ack_ids)?)?,
        lease_time("ackDeadlineSeconds", request.ack_deadline_seconds, 0)?,
    );
    Ok(())
}

pub(crate) async fn seek(call: Call, request: pubsub::SeekRequest) -> Result<(), Refusal> {
    match request.target {
        Some(pubsub::seek_request::Target::Time(time)) => {
            call.gateway.seek(&call.caller, &request.subscription, from_timestamp(time)).await
        }
        Some(pubsub::seek_request::Target::Snapshot(_)) => {
            Err(Refusal::Unimplemented("Seek to a snapshot".into()))
        }
        None => Err(Refusal::invalid("time", "is required")),
    }
}

pub(super) fn pullable(call: &Call, name: &str) -> Result<Arc<Subscription>, Refusal> {
    let subscription = call.gateway.subscription_to_read(&call.caller, name)?;
    if subscription.settings().push.is_some() {
        return Err(Refusal::Precondition(
            "This is a push subscription. Clear its pushConfig to pull from it.".into(),
        ));
    }
    Ok(subscription)
}

pub(super) fn ack_ids(given: &[String]) -> Result<Vec<AckId>, Refusal> {
    let parse = |id: &String| {
        id.parse().map_err(|_| {
            Refusal::invalid("ackIds", format_args!("holds {}, which is not an ack id", Refusal::quote(id)))
        })
    };
    given.iter().map(parse).collect()
}

fn required(ids: &[String]) -> Result<&[String], Refusal> {
    Some(ids).filter(|ids| !ids.is_empty()).ok_or_else(|| Refusal::invalid("ackIds", "must not be empty"))
}
