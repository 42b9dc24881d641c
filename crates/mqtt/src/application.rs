//! The packets of an application, which reads one topic under ordinary MQTT filters.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Context, Poll};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use weirgate_gateway::topics::{self, AckId, Attribute, Delivery, Message};
use weirgate_gateway::{Application, Qos, Refusal};

use crate::codec::{Output, Packet, decode, is_valid_filter};
use crate::connection::End;
use crate::input::Frame;
use crate::topic::matches;

const MAX_FILTERS: usize = 1_000;
const MAX_FILTER_BYTES: usize = 1024;

pub(crate) struct ApplicationLink {
    /// It shares the consumer, and is declared first so that the leases end before the seat is free.
    fetching: Option<BoxFuture<'static, Result<Vec<Delivery>, topics::Error>>>,
    application: Application,
    ended: BoxFuture<'static, Refusal>,
    filters: BTreeMap<String, u8>,
    /// A change of filters is answered only once it is on disk.
    saving: Option<(BoxFuture<'static, Result<(), topics::Error>>, Answer)>,
    fetched: VecDeque<Delivery>,
    in_flight: HashMap<u16, AckId>,
    last_id: u16,
    /// To be acknowledged together.
    finished: Vec<AckId>,
}

enum Answer {
    Subscribed(u16, Vec<Result<Qos, Refusal>>),
    Unsubscribed(u16, Vec<bool>),
}

impl ApplicationLink {
    pub(crate) fn new(application: Application) -> Self {
        Self {
            fetching: None,
            ended: Box::pin(application.ended()),
            filters: application.consumer.subscription.settings().mqtt_filters.clone().unwrap_or_default(),
            application,
            saving: None,
            fetched: VecDeque::new(),
            in_flight: HashMap::default(),
            last_id: 0,
            finished: Vec::new(),
        }
    }

    pub(crate) fn takes_packets(&self) -> bool {
        self.saving.is_none()
    }

    pub(crate) fn handle(&mut self, frame: Frame<'_>, output: &mut Output) -> Result<(), End> {
        match decode(frame.header, frame.bytes, output.version)? {
            Packet::PubAck { id } => self.finished.extend(self.in_flight.remove(&id)),
            Packet::Ping => output.pong(),
            Packet::Subscribe { id, filters } => {
                let results = filters.into_iter().map(|(filter, qos)| self.add_filter(filter, qos)).collect();
                self.save_then(Answer::Subscribed(id, results));
            }
            Packet::Unsubscribe { id, filters } => {
                let existed = filters.iter().map(|filter| self.filters.remove(filter).is_some()).collect();
                self.save_then(Answer::Unsubscribed(id, existed));
            }
            Packet::Disconnect => return Err(End::Goodbye),
            Packet::Qos2Step(_) => return Err(Refusal::UnsupportedQos.into()),
            Packet::Publish(_) => {
                return Err(Refusal::Denied(
                    "An application may only subscribe. Send configs and commands through the admin API."
                        .into(),
                )
                .into());
            }
        }
        Ok(())
    }

    pub(crate) fn poll(&mut self, output: &mut Output, context: &mut Context<'_>) -> Result<(), End> {
        if let Poll::Ready(refusal) = self.ended.as_mut().poll(context) {
            return Err(refusal.into());
        }
        if let Some((saving, answer)) = &mut self.saving {
            let Poll::Ready(saved) = saving.as_mut().poll(context) else { return Ok(()) };
            saved.map_err(Refusal::from)?;
            match answer {
                Answer::Subscribed(id, results) => output.suback(*id, results),
                Answer::Unsubscribed(id, existed) => output.unsuback(*id, existed.iter().copied()),
            }
            self.saving = None;
            // Further filters may be waiting right behind this one.
            context.waker().wake_by_ref();
            return Ok(());
        }
        // A kept session with no filter leaves its messages where they are.
        let wants_messages = !self.filters.is_empty() || !self.application.is_durable;
        loop {
            while let Some(delivery) =
                self.fetched.pop_front_if(|_| wants_messages && output.has_room(self.in_flight.len()))
            {
                self.send(delivery, output);
            }
            self.acknowledge_finished();
            if !self.fetched.is_empty() || (!wants_messages && self.fetching.is_none()) {
                return Ok(());
            }
            let fetching = self.fetching.get_or_insert_with(|| {
                let consumer = self.application.consumer.clone();
                Box::pin(async move { consumer.next().await })
            });
            let Poll::Ready(deliveries) = fetching.as_mut().poll(context) else { return Ok(()) };
            (self.fetching, self.fetched) = (None, deliveries.map_err(Refusal::from)?.into());
        }
    }

    pub(crate) fn close(mut self) {
        self.acknowledge_finished();
    }

    fn acknowledge_finished(&mut self) {
        if !self.finished.is_empty() {
            self.application.consumer.subscription.acknowledge(&std::mem::take(&mut self.finished));
        }
    }

    fn add_filter(&mut self, filter: String, qos: Qos) -> Result<Qos, Refusal> {
        if filter.len() > MAX_FILTER_BYTES || !is_valid_filter(&filter) || filter.starts_with("$share/") {
            let allowed =
                "Use a filter such as /devices/+/events/#, of at most 1024 bytes and not shared.".into();
            return Err(Refusal::ForbiddenTopic { topic: Refusal::quote(&filter), allowed });
        }
        if self.filters.len() >= MAX_FILTERS && !self.filters.contains_key(&filter) {
            return Err(Refusal::Exhausted(format!("A session can have {MAX_FILTERS} filters.")));
        }
        self.filters.insert(filter, qos as u8);
        Ok(qos)
    }

    fn save_then(&mut self, answer: Answer) {
        let subscription = self.application.consumer.subscription.clone();
        if subscription.settings().mqtt_filters.as_ref() != Some(&self.filters) {
            subscription.change_settings(|settings| settings.mqtt_filters = Some(self.filters.clone()));
        }
        self.saving = Some((Box::pin(async move { subscription.save().await }), answer));
    }

    /// A message that matches no filter, or goes at QoS 0, is finished at once.
    fn send(&mut self, Delivery { ack_id, message, .. }: Delivery, output: &mut Output) {
        let (device, kind, subfolder) = describe(&message);
        let levels = ["", "devices", device, kind]
            .into_iter()
            .chain(subfolder.split('/').filter(|_| !subfolder.is_empty()));
        let matching = self.filters.iter().filter(|(filter, _)| matches(filter, levels.clone()));
        let Some(qos) = matching.map(|(_, &qos)| qos).max() else { return self.finished.push(ack_id) };

        let mut ids = (self.last_id..=u16::MAX).skip(1).chain(1..=u16::MAX);
        let id = if qos > 0 { ids.find(|id| !self.in_flight.contains_key(id)) } else { None };
        let topic = ["/devices/", device, "/", kind, if subfolder.is_empty() { "" } else { "/" }, subfolder];
        let attributes = message.attributes().map(|(attribute, value)| (attribute.name(), value));
        match (output.publish(&topic, id, false, attributes, &message.payload), id) {
            (Ok(()), Some(id)) => {
                self.in_flight.insert(id, ack_id);
                self.last_id = id;
            }
            (Ok(()), None) => self.finished.push(ack_id),
            // [MQTT-3.1.2-25]
            (Err(refusal), _) => {
                tracing::warn!(device, %refusal, "skipped a message for an MQTT application");
                self.finished.push(ack_id);
            }
        }
    }
}

/// The device, the kind of message and the subfolder that make up its MQTT topic.
fn describe(message: &Message) -> (&str, &'static str, &str) {
    let (mut device, mut kind, mut subfolder) = ("", "state", "");
    for (attribute, value) in message.attributes() {
        match attribute {
            // An id may hold a +, which no topic may [MQTT-3.3.2-2]. The `numId` comes after it.
            Attribute::DeviceId if !value.contains('+') => device = value,
            Attribute::DeviceNumId if device.is_empty() => device = value,
            Attribute::SubFolder => (kind, subfolder) = ("events", value),
            Attribute::Presence => kind = "presence",
            _ => {}
        }
    }
    (device, kind, subfolder)
}
