//! Storing a refused message of a gateway whose protocol has no failing acknowledgement.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use weirgate_quota::Instant;
use weirgate_topics::Topic;

use super::pacer::{Admission, Front};
use super::{Fault, Session, Step};
use crate::{Now, Refusal, RefusedMessage, Stored, refused_topic};

impl Session {
    /// Stores a message that this session has just refused, so that it can be acknowledged. It is
    /// charged as the gateway's own event. Every fault here closes the connection.
    pub fn store_refused(
        &mut self,
        message: &RefusedMessage<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Step<Stored> {
        let step = match self.admit_refused(message, arrived, context, now) {
            Admission::Hold(until) => return Step::Hold(until),
            Admission::Admitted(stored) => Step::Done(stored),
            Admission::Refused(refusal) => Step::Fault(Fault::close(refusal)),
        };
        self.pacer.leave_line();
        step
    }

    fn admit_refused(
        &mut self,
        message: &RefusedMessage<'_>,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Admission {
        let upload = &message.as_event();
        if let Err(refusal) = self.gateway.check_upload(&self.own.actor, upload) {
            return Admission::Refused(refusal);
        }
        if let Err(until) = self.look_up(message.key, upload, arrived, context, now) {
            return Admission::Hold(until);
        }
        let topic = match self.poll_refused_topic(arrived, context, now) {
            Poll::Ready(Ok(topic)) => topic,
            Poll::Ready(Err(refusal)) => return Admission::Refused(refusal),
            Poll::Pending => return Admission::Hold(Instant::NEVER),
        };
        let named = self.lookups.as_ref().and_then(|lookups| lookups.get(message.key));
        let bound = named.filter(|actor| actor.is_bound());
        let gateway = &*self.gateway;
        let front = Front { actor: &self.own.actor, upload, arrived };
        self.pacer.admit(gateway, front, context, now, |connection, excuse| {
            gateway.charge_refused(front.actor, message, &topic, connection, excuse, now)?;
            Ok(gateway.append_refused(front.actor, bound, message, &topic, now)?)
        })
    }

    /// Creates the topic if it is missing.
    fn poll_refused_topic(
        &mut self,
        arrived: Instant,
        context: &mut Context<'_>,
        now: Now,
    ) -> Poll<Result<Arc<Topic>, Refusal>> {
        let name = refused_topic(&self.own.actor.device.registry.project.id);
        if self.creating_topic.is_none()
            && let Some(topic) = self.gateway.topics.topic(&name)
        {
            return Poll::Ready(Ok(topic));
        }
        // A task of its own, because a creation must run to its end even if the connection closes.
        let task = self.creating_topic.get_or_insert_with(|| {
            let gateway = self.gateway.clone();
            tokio::spawn(async move { gateway.exclusively(gateway.topic_or_new(&name)).await })
        });
        let created = ready!(Pin::new(task).poll(context));
        self.creating_topic = None;
        self.pacer.excuse_wait(arrived, now);
        Poll::Ready(created.unwrap_or(Err(Refusal::ShuttingDown)))
    }
}
