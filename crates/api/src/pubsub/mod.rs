//! The part of `google.pubsub.v1` that consumers use, and push.

pub(crate) mod pull;
mod push;
pub(crate) mod resources;
mod streams;

use google_pubsub::google::pubsub::v1 as pubsub;
use weirgate_gateway::topics::{Delivery, Message};

pub use self::push::push_forever;
pub(crate) use self::streams::{streaming_pull, watch};
use crate::json::to_timestamp;

fn write_message(message: Message) -> pubsub::PubsubMessage {
    pubsub::PubsubMessage {
        attributes: message
            .attributes()
            .map(|(attribute, value)| (attribute.name().to_owned(), value.to_owned()))
            .collect(),
        message_id: message.id.to_string(),
        publish_time: Some(to_timestamp(message.time)),
        ordering_key: String::new(),
        data: message.payload,
    }
}

fn write_deliveries(deliveries: Vec<Delivery>) -> Vec<pubsub::ReceivedMessage> {
    let write = |Delivery { ack_id, message, .. }| pubsub::ReceivedMessage {
        ack_id: ack_id.to_string(),
        message: Some(write_message(message)),
        delivery_attempt: 0,
    };
    deliveries.into_iter().map(write).collect()
}
