//! StreamingPull, and watching a topic.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::stream::{poll_fn, unfold};
use google_pubsub::google::pubsub::v1::{StreamingPullRequest, StreamingPullResponse};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::Response;
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};
use weirgate_gateway::topics::{Consumer, Subscription, Terms};
use weirgate_gateway::{Refusal, lease_time};

use super::pull::{ack_ids, pullable};
use super::{write_deliveries, write_message};
use crate::grpc::status;
use crate::json::Json as _;
use crate::{Body, Call};

/// A watcher gets an empty line this often, so that one who has left is noticed.
const HEARTBEAT: Duration = Duration::from_secs(15);

type Sender = mpsc::Sender<Result<StreamingPullResponse, Status>>;

/// Leases outlast the stream, because clients reopen it and go on acknowledging.
pub(crate) fn streaming_pull(
    call: Call,
    requests: Streaming<StreamingPullRequest>,
) -> impl Stream<Item = Result<StreamingPullResponse, Status>> {
    // Nothing is leased until the reply before it has been taken, so a consumer that does not read
    // holds one batch.
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = converse(&call, requests, &sender) => outcome,
            refusal = call.interrupted() => Err(refusal),
            () = sender.closed() => Ok(()),
        };
        if let Err(refusal) = outcome {
            let _ = sender.send(Err(status(&refusal))).await;
        }
    });
    poll_fn(move |context| receiver.poll_recv(context))
}

async fn converse(
    call: &Call,
    mut requests: Streaming<StreamingPullRequest>,
    sender: &Sender,
) -> Result<(), Refusal> {
    let Ok(Some(first)) = requests.message().await else { return Ok(()) };
    let subscription = pullable(call, &first.subscription)?;
    let lease_seconds = AtomicU64::new(subscription.settings().ack_deadline.as_secs());
    hear(&subscription, &first, &lease_seconds)?;
    let limit = |given: i64| usize::try_from(given).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
    let lease = || Some(Duration::from_secs(lease_seconds.load(Relaxed)));
    let terms = Terms {
        max_messages: limit(first.max_outstanding_messages),
        max_bytes: limit(first.max_outstanding_bytes),
        lease: lease(),
    };
    let mut consumer = Consumer::new(subscription.clone(), terms);

    let listen = async {
        while let Ok(Some(request)) = requests.message().await {
            hear(&subscription, &request, &lease_seconds)?;
            // An empty request is a ping. Go's client reopens a stream that does not answer it.
            if request.ack_ids.is_empty() && request.modify_deadline_ack_ids.is_empty() {
                let _ = sender.try_send(Ok(StreamingPullResponse::default()));
            }
        }
        Ok(())
    };
    let send = async {
        while sender.reserve().await.is_ok() {
            consumer.terms.lease = lease();
            let received_messages = write_deliveries(consumer.next().await?);
            let _ = sender.send(Ok(StreamingPullResponse { received_messages, ..Default::default() })).await;
        }
        Ok(())
    };
    tokio::select! {
        outcome = listen => outcome,
        outcome = send => outcome,
    }
}

/// Applies the acknowledgements and deadlines in one request.
fn hear(
    subscription: &Subscription,
    request: &StreamingPullRequest,
    lease_seconds: &AtomicU64,
) -> Result<(), Refusal> {
    if request.stream_ack_deadline_seconds != 0 {
        lease_seconds.store(
            lease_time("streamAckDeadlineSeconds", request.stream_ack_deadline_seconds, 10)?.as_secs(),
            Relaxed,
        );
    }
    if request.modify_deadline_seconds.len() != request.modify_deadline_ack_ids.len() {
        return Err(Refusal::invalid("modifyDeadlineSeconds", "must be as long as modifyDeadlineAckIds"));
    }
    if !request.ack_ids.is_empty() {
        subscription.acknowledge(&ack_ids(&request.ack_ids)?);
    }
    for (id, &seconds) in
        ack_ids(&request.modify_deadline_ack_ids)?.into_iter().zip(&request.modify_deadline_seconds)
    {
        subscription.extend(&[id], lease_time("modifyDeadlineSeconds", seconds, 0)?);
    }
    Ok(())
}

/// A topic's messages from now on, one JSON object a line.
pub(crate) async fn watch(call: Call, topic: &str) -> Result<Response<Body>, Refusal> {
    let consumer = Consumer::new(
        call.gateway.watch(&call.caller, topic).await?,
        Terms { max_messages: 256, max_bytes: usize::MAX, lease: None },
    );
    let lines = unfold((call, consumer), async |(call, consumer)| {
        let deliveries = tokio::select! {
            deliveries = consumer.next() => deliveries.ok()?,
            () = tokio::time::sleep(HEARTBEAT) => Vec::new(),
            _ = call.interrupted() => return None,
        };
        consumer
            .subscription
            .acknowledge(&deliveries.iter().map(|delivery| delivery.ack_id).collect::<Vec<_>>());
        let lines: Vec<_> = deliveries
            .into_iter()
            .map(|delivery| write_message(delivery.message).to_json().to_string())
            .collect();
        Some((Ok(Frame::data(Bytes::from(lines.join("\n") + "\n"))), (call, consumer)))
    });
    let mut response = Response::new(StreamBody::new(lines).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-ndjson"));
    Ok(response)
}
