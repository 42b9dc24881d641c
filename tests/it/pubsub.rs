//! Topics and subscriptions over REST and gRPC.

use futures_util::stream;
use google_pubsub::google::pubsub::v1::subscriber_client::SubscriberClient;
use google_pubsub::google::pubsub::v1::{StreamingPullRequest, StreamingPullResponse};
use rustix::process::Signal;
use tokio::sync::mpsc;

use crate::harness::*;

async fn publish(server: &Server, texts: &[&str]) {
    let mut client = server.device(&format!("pump-{}", texts[0])).await.mqtt().await;
    for text in texts {
        client.publish_acknowledged(&format!("/devices/pump-{}/events", texts[0]), text.as_bytes()).await;
    }
}

fn texts(received: &[Value]) -> Vec<String> {
    received.iter().map(|it| text_of(&it["message"]["data"])).collect()
}

#[tokio::test]
async fn acknowledgements_survive_a_kill_and_the_rest_comes_again() {
    let mut server = Server::start().await;
    publish(&server, &["a", "b", "c"]).await;
    let subscription = server.subscription("events").await;
    let received = server.admin.pull(&subscription).await;
    assert!(server.admin.pull(&subscription).await.is_empty(), "they are leased");
    let one = |index: usize| json!({ "ackIds": [received[index]["ackId"]] });
    server.admin.post(&format!("{subscription}:acknowledge"), one(1)).await.unwrap();
    server.admin.post(&format!("{subscription}:modifyAckDeadline"), one(2)).await.unwrap();
    assert_eq!(texts(&server.admin.pull(&subscription).await), ["c"]);

    server.stop(Signal::KILL).await;
    let server = server.start_again().await;
    // On JetStream, a lease outlasts the node that gave it.
    let mut again = Vec::new();
    eventually(async || {
        again.extend(server.drain("events").await);
        (again.len() >= 2).then_some(())
    })
    .await;
    assert_eq!(again, [received[0]["message"].clone(), received[2]["message"].clone()]);
}

#[tokio::test]
async fn a_later_subscription_starts_now_and_can_seek_back() {
    let server = Server::start().await;
    publish(&server, &["a", "b"]).await;
    let read = server.drain("events").await;
    let later = "projects/farm/subscriptions/later";
    server.admin.put(later, json!({ "topic": "projects/farm/topics/events" })).await.unwrap();
    let (admin, path) = (server.admin.clone(), format!("{later}:pull"));
    let waiting = tokio::spawn(async move {
        loop {
            let received =
                list(&admin.post(&path, json!({ "maxMessages": 9 })).await.unwrap()["receivedMessages"]);
            if !received.is_empty() {
                return received;
            }
        }
    });
    publish(&server, &["c"]).await;
    assert_eq!(texts(&within(waiting).await.unwrap()), ["c"]);
    server.admin.post(&format!("{later}:seek"), json!({ "time": read[1]["publishTime"] })).await.unwrap();
    assert_eq!(texts(&server.admin.pull(later).await), ["b", "c"]);
}

#[tokio::test]
async fn topics_and_subscriptions_come_and_go_and_what_is_lacking_is_named() {
    let server = Server::start().await;
    let (topic, admin) = ("projects/farm/topics/spare", &server.admin);
    assert_eq!(
        admin.put(topic, json!({ "labels": { "a": "b" } })).await.unwrap(),
        admin.get(topic).await.unwrap()
    );
    assert_refused(admin.put(topic, json!({})).await, "ALREADY_EXISTS", "spare");
    let subscription = server.subscription("spare").await;
    assert_eq!(
        admin.get(&format!("{topic}/subscriptions")).await.unwrap()["subscriptions"],
        json!([subscription])
    );
    assert_eq!(list(&admin.get("projects/farm/topics").await.unwrap()["topics"]).len(), 2);
    for (field, value) in [
        ("filter", json!("attributes.a")),
        ("deadLetterPolicy", json!({ "maxDeliveryAttempts": 5 })),
        ("enableMessageOrdering", json!(true)),
    ] {
        let created =
            admin.put("projects/farm/subscriptions/fancy", json!({ "topic": topic, field: value })).await;
        assert_refused(created, "UNIMPLEMENTED", field);
    }
    assert_refused(admin.post(&format!("{topic}:publish"), json!({})).await, "UNIMPLEMENTED", "Publish");
    assert_refused(
        admin.delete("projects/farm/topics/events").await,
        "FAILED_PRECONDITION",
        "sends to this topic",
    );
    admin.delete(topic).await.unwrap();
    assert_eq!(admin.get(&subscription).await.unwrap()["topic"], "_deleted-topic_");
    admin.delete(&subscription).await.unwrap();
    assert_refused(
        admin.post(&format!("{subscription}:pull"), json!({ "maxMessages": 1 })).await,
        "NOT_FOUND",
        "spare-sub",
    );
}

struct Stream {
    requests: mpsc::UnboundedSender<StreamingPullRequest>,
    replies: tonic::Streaming<StreamingPullResponse>,
}

impl Stream {
    async fn open(server: &Server, token: &str, max_outstanding_messages: i64) -> Self {
        let endpoint =
            tonic::transport::Channel::from_shared(format!("http://127.0.0.1:{}", server.admin_port));
        let mut client = SubscriberClient::new(endpoint.unwrap().connect().await.unwrap());
        let (requests, mut outgoing) = mpsc::unbounded_channel();
        let subscription = server.subscription("events").await;
        let first = StreamingPullRequest {
            subscription,
            max_outstanding_messages,
            stream_ack_deadline_seconds: 600,
            ..Default::default()
        };
        requests.send(first).unwrap();
        let mut request = tonic::Request::new(stream::poll_fn(move |context| outgoing.poll_recv(context)));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        Self { requests, replies: client.streaming_pull(request).await.unwrap().into_inner() }
    }

    /// The payloads of the next reply, and their ack ids.
    async fn next(&mut self) -> (String, Vec<String>) {
        let received = within(self.replies.message()).await.unwrap().unwrap().received_messages.into_iter();
        received.map(|it| (String::from_utf8(it.message.unwrap().data.into()).unwrap(), it.ack_id)).unzip()
    }
}

#[tokio::test]
async fn streams_share_a_subscription_under_flow_control_until_their_token_is_revoked() {
    let server = Server::start().await;
    publish(&server, &["a", "b", "c", "d", "e"]).await;
    let mut first = Stream::open(&server, &server.token_for("reader", "subscriber").await, 2).await;
    let (texts, ack_ids) = first.next().await;
    assert_eq!(texts, "ab");
    let mut second = Stream::open(&server, &server.token, 2).await;
    assert_eq!(second.next().await.0, "cd");
    first.requests.send(StreamingPullRequest::default()).unwrap();
    assert_eq!(first.next().await.0, "", "a ping is answered, and nothing more fits");

    let (modify_deadline_ack_ids, ack_ids) = (ack_ids[1..].to_vec(), ack_ids[..1].to_vec());
    let answer = StreamingPullRequest {
        ack_ids,
        modify_deadline_ack_ids,
        modify_deadline_seconds: vec![0],
        ..Default::default()
    };
    first.requests.send(answer).unwrap();
    let mut again = Vec::new();
    while again.len() < 2 {
        again.extend(first.next().await.0.chars());
    }
    again.sort_unstable();
    assert_eq!(again, ['b', 'e']);

    server.admin.delete("projects/farm/tokens/reader").await.unwrap();
    assert_eq!(within(first.replies.message()).await.unwrap_err().code(), tonic::Code::Unauthenticated);
    server.signal(Signal::TERM);
    assert_eq!(within(second.replies.message()).await.unwrap_err().code(), tonic::Code::Unavailable);
}
