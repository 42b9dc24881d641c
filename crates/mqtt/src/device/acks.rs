//! The PUBACKs that a device is owed. They leave in the order of their PUBLISH packets [MQTT-4.6.0-2].

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::Context;

use weirgate_gateway::{Refusal, Stored};

use crate::codec::Output;

/// Reading goes on while up to this many messages wait for the disk.
pub(crate) const MAX_UNACKNOWLEDGED: u16 = 1024;

#[derive(Default)]
pub(crate) struct Acks(VecDeque<(u16, Outcome)>);

pub(super) enum Outcome {
    Stored(Stored),
    /// An attach or a detach, which carries no message.
    Done,
    /// Only for MQTT 5, whose PUBACK can say so.
    Failed(Box<Refusal>),
}

impl Acks {
    pub(super) fn push(&mut self, id: u16, outcome: Outcome) {
        self.0.push_back((id, outcome));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Writes each PUBACK whose message, and every one before it, is on disk.
    pub(crate) fn poll(&mut self, output: &mut Output, context: &mut Context<'_>) {
        while let Some((id, outcome)) = self.0.front_mut() {
            match outcome {
                Outcome::Stored(stored) => {
                    if Pin::new(stored).poll(context).is_pending() {
                        return;
                    }
                    output.puback(*id, None);
                }
                Outcome::Done => output.puback(*id, None),
                Outcome::Failed(refusal) => output.puback(*id, Some(refusal)),
            }
            self.0.pop_front();
        }
        // An idle connection holds no buffer.
        self.0 = VecDeque::new();
    }
}
