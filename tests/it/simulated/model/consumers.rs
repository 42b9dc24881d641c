//! Each kind of consumer. All of them acknowledge only some of what they get.

use google_pubsub::google::pubsub::v1::StreamingPullRequest;
use google_pubsub::google::pubsub::v1::subscriber_client::SubscriberClient;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Model;
use super::ledger::{READERS, number_of};
use crate::harness::*;
use crate::simulated::Wire;
use crate::simulated::rig::OWNER;

const EVENTS: &str = "projects/farm/topics/events";

fn name_of(subscription: &str) -> String {
    format!("projects/farm/subscriptions/{subscription}")
}

impl Model {
    pub(super) async fn set_up_consumers(&mut self) {
        drop(self.open_session().await);
        self.rig.admin.put("projects/farm/topics/refused", json!({})).await.unwrap();
        let topics = [
            ("pull", "events"),
            ("stream", "events"),
            ("push", "events"),
            ("refused", "refused"),
            ("presence", "presence"),
        ];
        for (subscription, topic) in topics {
            let fields = json!({ "topic": format!("projects/farm/topics/{topic}") });
            self.rig.admin.put(&name_of(subscription), fields).await.unwrap();
        }
    }

    pub(super) async fn consume(&mut self) {
        let subscription =
            self.random.choice(READERS.into_iter().chain(["refused", "presence"]).collect::<Vec<_>>());
        self.consume_from(subscription.unwrap(), 3).await;
    }

    pub(super) async fn drain_every_consumer(&mut self) {
        for subscription in READERS.into_iter().chain(["refused", "presence"]) {
            while self.backlog(subscription).await > 0 {
                self.consume_from(subscription, 4).await;
            }
        }
    }

    /// With ack ids from any time, before a restore too. Each may take away its own message and no other.
    pub(super) async fn acknowledge_late(&mut self) {
        for (subscription, ack_id, payload) in self.ids.unacknowledged.clone() {
            if self.random.bool() {
                self.answer(subscription, ":acknowledge", vec![ack_id]).await;
                self.timeline.release(subscription, payload);
            }
        }
    }

    /// Only once it has been drained, so that all which it was owed has been checked.
    pub(super) async fn recreate_a_topic(&mut self) {
        while self.backlog("refused").await > 0 {
            self.consume_from("refused", 4).await;
        }
        let admin = &self.rig.admin;
        admin.delete(&name_of("refused")).await.unwrap();
        admin.delete("projects/farm/topics/refused").await.unwrap();
        admin.put("projects/farm/topics/refused", json!({})).await.unwrap();
        admin.put(&name_of("refused"), json!({ "topic": "projects/farm/topics/refused" })).await.unwrap();
    }

    /// It acknowledges about `quarters` quarters of what it gets.
    async fn consume_from(&mut self, subscription: &'static str, quarters: u8) {
        match subscription {
            "stream" => self.consume_a_stream(quarters).await,
            "push" => self.take_pushes().await,
            "mqtt" => self.consume_over_mqtt(quarters).await,
            "presence" => self.read_presence().await,
            _ => self.pull(subscription, quarters).await,
        }
    }

    async fn backlog(&self, subscription: &str) -> u64 {
        let name = if subscription == "mqtt" {
            let all =
                list(&self.rig.admin.get("projects/farm/subscriptions").await.unwrap()["subscriptions"]);
            let session = all.iter().find(|it| it["labels"]["mqtt_client_id"] == "reader").unwrap();
            session["name"].as_str().unwrap().to_owned()
        } else {
            name_of(subscription)
        };
        self.rig.admin.get(&format!("{name}/backlog")).await.unwrap()["messages"].as_u64().unwrap()
    }

    /// Says whether the consumer acknowledges it.
    fn receive(
        &mut self,
        subscription: &'static str,
        [message_id, ack_id, payload]: [&str; 3],
        quarters: u8,
    ) -> bool {
        let payload = number_of(payload);
        self.ids.note(self.seed, "message id", message_id, payload);
        self.ids.note_ack_id(self.seed, ack_id);
        let acknowledges = self.random.u8(..4) < quarters;
        if acknowledges {
            self.timeline.release(subscription, payload);
        } else {
            self.ids.unacknowledged.push((subscription, ack_id.to_owned(), payload));
        }
        acknowledges
    }

    /// With no deadline, `:modifyAckDeadline` gives the messages back.
    async fn answer(&self, subscription: &str, method: &str, ack_ids: Vec<String>) {
        if !ack_ids.is_empty() {
            let path = format!("{}{method}", name_of(subscription));
            self.rig.admin.post(&path, json!({ "ackIds": ack_ids })).await.unwrap();
        }
    }

    async fn pull(&mut self, subscription: &'static str, quarters: u8) {
        let mut acknowledged = Vec::new();
        let mut given_back = Vec::new();
        for received in self.rig.admin.pull(&name_of(subscription)).await {
            let ack_id = received["ackId"].as_str().unwrap();
            let message = &received["message"];
            let fields = [message["messageId"].as_str().unwrap(), ack_id, &text_of(&message["data"])];
            let verdict = if self.receive(subscription, fields, quarters) {
                &mut acknowledged
            } else {
                &mut given_back
            };
            verdict.push(ack_id.to_owned());
        }
        self.answer(subscription, ":acknowledge", acknowledged).await;
        self.answer(subscription, ":modifyAckDeadline", given_back).await;
    }

    async fn consume_a_stream(&mut self, quarters: u8) {
        let mut waiting = self.backlog("stream").await;
        let (sender, mut requests) = mpsc::unbounded_channel();
        sender.send(StreamingPullRequest { subscription: name_of("stream"), ..Default::default() }).unwrap();
        let mut request =
            tonic::Request::new(futures_util::stream::poll_fn(move |context| requests.poll_recv(context)));
        request.metadata_mut().insert("authorization", format!("Bearer {OWNER}").parse().unwrap());
        let channel =
            tonic::transport::Endpoint::from_shared(self.rig.endpoint()).unwrap().connect().await.unwrap();
        let mut replies = SubscriberClient::new(channel).streaming_pull(request).await.unwrap().into_inner();

        let mut ack_ids = Vec::new();
        let mut given_back = Vec::new();
        while waiting > 0 {
            for received in within(replies.message()).await.unwrap().unwrap().received_messages {
                let message = received.message.unwrap();
                let fields = [&message.message_id, &received.ack_id, str::from_utf8(&message.data).unwrap()];
                let verdict =
                    if self.receive("stream", fields, quarters) { &mut ack_ids } else { &mut given_back };
                verdict.push(received.ack_id);
                waiting = waiting.saturating_sub(1);
            }
        }
        sender.send(StreamingPullRequest { ack_ids, ..Default::default() }).unwrap();
        drop(sender);
        // A message that was not waited for can still be stored meanwhile.
        while let Some(reply) = within(replies.message()).await.unwrap() {
            given_back.extend(reply.received_messages.into_iter().map(|received| received.ack_id));
        }
        self.answer("stream", ":modifyAckDeadline", given_back).await;
    }

    async fn take_pushes(&mut self) {
        let (url, mut calls) = crate::push::endpoint().await;
        let path = format!("{}:modifyPushConfig", name_of("push"));
        self.rig.admin.post(&path, json!({ "pushConfig": { "pushEndpoint": url } })).await.unwrap();
        let _pushing =
            AbortOnDropHandle::new(tokio::spawn(weirgate_api::push_forever(self.rig.gateway.clone())));
        eventually(async || {
            while let Ok((_, envelope, answer)) = calls.try_recv() {
                let payload = number_of(&text_of(&envelope["message"]["data"]));
                self.ids.note(
                    self.seed,
                    "message id",
                    envelope["message"]["messageId"].as_str().unwrap(),
                    payload,
                );
                self.timeline.release("push", payload);
                answer.send(204).unwrap();
                tokio::task::yield_now().await;
            }
            (self.backlog("push").await == 0).then_some(())
        })
        .await;
    }

    /// It subscribes to one subfolder first, and then to everything.
    async fn open_session(&self) -> Wire {
        let login =
            Login { keeps_session: true, keep_alive: 0, ..Login::application(EVENTS, OWNER, "reader") };
        let mut wire = Wire::sign_in(&self.rig, &login).await.unwrap();
        wire.send(&wire.version.subscribe("/devices/+/events/a", 1));
        wire.send(&wire.version.subscribe("/devices/+/events/#", 1));
        wire
    }

    async fn consume_over_mqtt(&mut self, quarters: u8) {
        let mut waiting = self.backlog("mqtt").await;
        let mut wire = self.open_session().await;
        let mut subacks = 0;
        while waiting > 0 || subacks < 2 {
            let message = match wire.next().await.unwrap() {
                Packet::SubAck { .. } => {
                    subacks += 1;
                    continue;
                }
                packet => expect_message(Some(packet)),
            };
            let payload = number_of(str::from_utf8(&message.payload).unwrap());
            let packet_id = message.id.unwrap();
            self.ids.note(self.seed, "packet id of payload", payload, packet_id);
            if self.random.u8(..4) < quarters {
                wire.send(&mqtt::puback(packet_id));
                self.timeline.release("mqtt", payload);
            }
            waiting = waiting.saturating_sub(1);
        }
        // Half of the time it unsubscribes as it shuts down.
        if self.random.bool() {
            wire.send(&wire.version.unsubscribe("/devices/+/events/#"));
            while wire.next().await.unwrap() != Packet::UnsubAck {}
        }
    }

    async fn read_presence(&mut self) {
        let received = self.rig.admin.pull(&name_of("presence")).await;
        for message in received.iter().map(|it| &it["message"]) {
            let event: Value = serde_json::from_str(&text_of(&message["data"])).unwrap();
            self.ids.note(self.seed, "message id", message["messageId"].as_str().unwrap(), &event);
            if event["presence"] == "ONLINE" {
                self.ids.note(self.seed, "session number", &event["session"], &message["messageId"]);
            }
        }
        let ack_ids = received.iter().map(|it| it["ackId"].as_str().unwrap().to_owned()).collect();
        self.answer("presence", ":acknowledge", ack_ids).await;
    }
}
