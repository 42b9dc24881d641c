//! The packets of an application, which reads one topic under ordinary MQTT filters.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use weirgate_gateway::quota::Instant;
use weirgate_gateway::{Application, Now, Publication, Qos, Recipient, Refusal};

use crate::codec::{Output, Packet, decode};
use crate::connection::End;
use crate::input::Frame;

pub(crate) struct ApplicationLink {
    application: Application,
    /// A change of filters is answered only once it is on disk.
    answer: Option<Answer>,
}

enum Answer {
    Subscribed(u16, Vec<Result<Qos, Refusal>>),
    Unsubscribed(u16, Vec<bool>),
}

impl ApplicationLink {
    pub(crate) fn new(application: Application) -> Self {
        Self { application, answer: None }
    }

    pub(crate) fn takes_packets(&self) -> bool {
        self.answer.is_none()
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.application.deadline()
    }

    /// The future is ready once its messages have been given back.
    pub(crate) fn close(self) -> BoxFuture<'static, ()> {
        Box::pin(self.application.close())
    }

    pub(crate) fn handle(&mut self, frame: Frame<'_>, output: &mut Output, now: Now) -> Result<(), End> {
        let application = &mut self.application;
        match decode(frame.header, frame.bytes, output.version)? {
            Packet::PubAck { id, failure } => application.acknowledge(id, failure),
            Packet::Ping => output.pong(),
            Packet::Subscribe { id, filters } => {
                let results = filters.iter().map(|(filter, qos)| application.subscribe(filter, *qos));
                self.answer = Some(Answer::Subscribed(id, results.collect()));
                application.save_filters(now);
            }
            Packet::Unsubscribe { id, filters } => {
                let existed = filters.iter().map(|filter| application.unsubscribe(filter));
                self.answer = Some(Answer::Unsubscribed(id, existed.collect()));
                application.save_filters(now);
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

    pub(crate) fn poll(
        &mut self,
        output: &mut Output,
        context: &mut Context<'_>,
        now: Now,
    ) -> Result<(), End> {
        let Some(answer) = &self.answer else { return Ok(self.application.deliver(output, context, now)?) };
        let Poll::Ready(()) = self.application.poll_saved(context, now)? else { return Ok(()) };
        match answer {
            Answer::Subscribed(id, results) => output.suback(*id, results),
            Answer::Unsubscribed(id, existed) => output.unsuback(*id, existed.iter().copied()),
        }
        self.answer = None;
        // Further filters may be waiting right behind this one, so delivery waits for the next turn.
        context.waker().wake_by_ref();
        Ok(())
    }
}

impl Recipient for Output {
    fn has_room(&self, unacknowledged: usize) -> bool {
        Self::has_room(self, unacknowledged)
    }

    fn send(&mut self, publication: Publication<'_>) -> Result<(), Refusal> {
        let Publication { topic, packet_id, is_duplicate, message } = publication;
        let attributes = message.attributes().map(|(attribute, value)| (attribute.name(), value));
        self.publish(&topic, packet_id, is_duplicate, attributes, &message.payload)
    }
}
