//! What nodes say to one another over NATS: a steady beat, and questions.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_nats::{Client, Message};
use bytes::Bytes;
use futures_util::StreamExt as _;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;
use weirgate_quota::{Instant, LimitId, Subject, Urgency};
use weirgate_registry::NodeId;
use weirgate_topics::Engines;

use super::Cluster;
use super::gauges::Gauges;
use super::sessions::News;
use super::subjects::Key;
use crate::Gateway;

const BEAT: Duration = Duration::from_millis(250);
/// News waits this long for more, so that a storm of connects makes few messages.
const GATHER: Duration = Duration::from_millis(20);
/// A node that has been silent for longer is not waited for.
const SILENCE: Duration = Duration::from_millis(1_500);
const FORGET_AFTER: Duration = Duration::from_secs(60);
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// Questions being answered at once. Most are commands that wait for their device.
const MAX_ANSWERING: usize = 16_384;

pub(super) struct Bus {
    nats: Client,
    prefix: String,
    /// This process's, for as long as it runs.
    name: u64,
    peers: Mutex<HashMap<u64, Peer>>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) heard: Instant,
    pub(super) member: Option<NodeId>,
    pub(super) has_postgres: bool,
    count: u64,
    pub(super) gauges: HashMap<String, Gauges>,
}

#[derive(Serialize, Deserialize)]
struct Beat {
    member: Option<NodeId>,
    has_postgres: bool,
    /// Rises by one, so that a lost beat is noticed.
    count: u64,
    news: Vec<News>,
    /// Of some projects; each has its turn.
    gauges: Vec<(String, Gauges)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    CatchUp,
    GiveWay(Vec<(Key, Vec<(LimitId, Urgency)>)>),
    Listening {
        device: u64,
    },
    /// Its data follows the JSON.
    Command {
        device: u64,
        subfolder: String,
        retry_for: Duration,
    },
    Used {
        project: String,
        subject: Subject<'static>,
        limit: u32,
    },
}

/// A line of JSON that names the sender, and then any bytes.
fn frame(from: u64, contents: &impl Serialize, data: &[u8]) -> Bytes {
    [&serde_json::to_vec(&(from, contents)).unwrap_or_default(), &b"\n"[..], data].concat().into()
}

fn unframe<T: DeserializeOwned>(message: &Message) -> Option<(u64, T, Bytes)> {
    let end = message.payload.iter().position(|&byte| byte == b'\n')?;
    let (from, contents) = serde_json::from_slice(&message.payload[..end]).ok()?;
    Some((from, contents, message.payload.slice(end + 1..)))
}

impl Bus {
    pub(super) fn new(engines: &Engines) -> Self {
        let (nats, prefix) = (engines.nats.clone(), format!("{}.nodes", engines.name));
        Self { nats, prefix, name: fastrand::u64(..), peers: Mutex::default() }
    }

    /// Goes through the other nodes that are heard now.
    pub(super) fn for_peers(&self, now: Instant, mut visit: impl FnMut(u64, &Peer)) {
        let peers = self.peers.lock();
        peers
            .iter()
            .filter(|(_, peer)| now < peer.heard + SILENCE)
            .for_each(|(&name, peer)| visit(name, peer));
    }

    /// The answers of the other nodes, by name. One that does not answer in time is left out.
    pub(super) async fn ask_all<T: DeserializeOwned>(
        &self,
        question: &Question,
        now: Instant,
    ) -> Vec<(u64, T)> {
        let (mut awaited, mut answers) = (HashSet::new(), Vec::new());
        self.for_peers(now, |name, _| _ = awaited.insert(name));
        if awaited.is_empty() {
            return answers;
        }
        let gather = async {
            let mut inbox = self.send("all", question, &[]).await?;
            while !awaited.is_empty() {
                if let Some((from, answer, _)) = unframe(&inbox.next().await?) {
                    awaited.remove(&from);
                    answers.push((from, answer));
                }
            }
            Some(())
        };
        let _ = tokio::time::timeout(ANSWER_TIME, gather).await;
        answers
    }

    async fn send(&self, to: &str, question: &Question, data: &[u8]) -> Option<async_nats::Subscriber> {
        let inbox = self.nats.new_inbox();
        let answers = self.nats.subscribe(inbox.clone()).await.ok()?;
        let subject = format!("{}.{to}", self.prefix);
        self.nats.publish_with_reply(subject, inbox, frame(self.name, question, data)).await.ok()?;
        Some(answers)
    }
}

impl Gateway {
    /// Waits for as long as that node is heard.
    pub(super) async fn ask_node<T: DeserializeOwned>(
        &self,
        bus: &Bus,
        node: u64,
        question: &Question,
        data: &[u8],
    ) -> Option<T> {
        let mut inbox = bus.send(&node.to_string(), question, data).await?;
        loop {
            if let Ok(answer) = tokio::time::timeout(BEAT, inbox.next()).await {
                return unframe(&answer?).map(|(_, answer, _)| answer);
            }
            bus.peers.lock().get(&node).filter(|peer| self.clock.now().instant < peer.heard + SILENCE)?;
        }
    }

    pub(super) async fn keep_beating(&self, Cluster { bus, standing, sessions, .. }: &Cluster) {
        let (mut projects, mut next_gauges) = (Vec::new(), Instant::default());
        for count in 1.. {
            let now = self.clock.now().instant;
            if projects.is_empty() && now >= next_gauges {
                (projects, next_gauges) = (self.directory.projects(), now + BEAT * 2);
            }
            let gauges = projects.split_off(projects.len().saturating_sub(200));
            let gauges =
                gauges.iter().map(|project| (project.id.clone(), Gauges::of(project, now))).collect();
            let (member, has_postgres) = (standing.member(), standing.has_postgres(now));
            let beat = Beat { member, has_postgres, count, news: sessions.take_news(), gauges };
            let _ = bus.nats.publish(format!("{}.beat", bus.prefix), frame(bus.name, &beat, &[])).await;
            tokio::time::sleep(GATHER).await;
            let _ = tokio::time::timeout(BEAT - GATHER, sessions.has_news.notified()).await;
        }
    }

    pub(super) async fn listen(self: &Arc<Self>, cluster: &Cluster) {
        let (bus, answering) = (&cluster.bus, Arc::new(Semaphore::new(MAX_ANSWERING)));
        let subscribe = |to: &str| bus.nats.subscribe(format!("{}.{to}", bus.prefix));
        let subscribed =
            tokio::try_join!(subscribe("beat"), subscribe("all"), subscribe(&bus.name.to_string()));
        // It fails only once the client has closed. The node then never hears itself, and says so.
        let Ok((beats, to_all, to_us)) = subscribed else { return };
        let mut messages = futures_util::stream::select_all([beats, to_all, to_us]);
        while let Some(message) = messages.next().await {
            let Some(inbox) = message.reply.clone() else {
                unframe(&message).into_iter().for_each(|(from, beat, _)| self.hear(cluster, from, beat));
                continue;
            };
            let question = unframe(&message).filter(|(from, ..)| *from != bus.name);
            let Some(((_, question, data), turn)) = question.zip(answering.clone().try_acquire_owned().ok())
            else {
                continue;
            };
            let gateway = self.clone();
            tokio::spawn(async move {
                let Some(cluster @ Cluster { bus, .. }) = &gateway.cluster else { return };
                let answer = gateway.answer(cluster, question, data).await;
                let _ = bus.nats.publish(inbox, frame(bus.name, &answer, &[])).await;
                drop(turn);
            });
        }
    }

    fn hear(&self, cluster: &Cluster, from: u64, Beat { member, has_postgres, count, news, gauges }: Beat) {
        let now = self.clock.now();
        if from == cluster.bus.name {
            return cluster.standing.note_echo(now.instant);
        }
        let has_missed_some = {
            let peers = &mut *cluster.bus.peers.lock();
            peers.retain(|_, peer| now.instant < peer.heard + FORGET_AFTER);
            let peer = peers.entry(from).or_default();
            (peer.heard, peer.member, peer.has_postgres) = (now.instant, member, has_postgres);
            peer.gauges.extend(gauges);
            std::mem::replace(&mut peer.count, count) + 1 != count
        };
        news.into_iter().for_each(|news| self.hear_news(cluster, news));
        if has_missed_some {
            self.call_the_roll(cluster);
        }
    }

    async fn answer(&self, cluster: &Cluster, question: Question, data: Bytes) -> Value {
        let answer = match question {
            Question::CatchUp => serde_json::to_value(self.catch_up(cluster).await.is_ok()),
            Question::GiveWay(asked) => serde_json::to_value(self.give_way(cluster, asked).await.is_ok()),
            Question::Listening { device } => serde_json::to_value(self.listening_here(device)),
            Question::Command { device, subfolder, retry_for } => {
                serde_json::to_value(self.take_relayed_command(device, &subfolder, data, retry_for).await)
            }
            Question::Used { project, subject, limit } => {
                serde_json::to_value(self.used_here(&project, &subject, limit))
            }
        };
        answer.unwrap_or_default()
    }
}
