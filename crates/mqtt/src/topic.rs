//! Topic names and filters.

use weirgate_gateway::{Channel, MessageKind, Refusal};

/// What a device's PUBLISH asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Target<'a> {
    Message(MessageKind<'a>),
    Attach,
    Detach,
}

/// What a device's filter asks for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Channel(Channel),
    Errors,
}

/// The device's id or `numId`, and what follows it.
fn split(topic: &str) -> Option<(&str, &str)> {
    topic.strip_prefix("/devices/")?.split_once('/').filter(|(key, _)| !key.is_empty())
}

pub(crate) fn parse_topic(topic: &str) -> Option<(&str, Target<'_>)> {
    let (key, rest) = split(topic)?;
    let target = match rest {
        "events" => Target::Message(MessageKind::Event { subfolder: "" }),
        "state" => Target::Message(MessageKind::State),
        "attach" => Target::Attach,
        "detach" => Target::Detach,
        _ => Target::Message(MessageKind::Event { subfolder: rest.strip_prefix("events/")? }),
    };
    Some((key, target))
}

pub(crate) fn parse_filter(filter: &str) -> Option<(&str, Source)> {
    let (key, rest) = split(filter)?;
    match rest {
        "config" => Some((key, Source::Channel(Channel::Config))),
        "commands/#" => Some((key, Source::Channel(Channel::Commands))),
        "errors" => Some((key, Source::Errors)),
        _ => None,
    }
}

pub(crate) fn forbidden_topic(topic: &str, id: &str) -> Refusal {
    let allowed = format!(
        "This device may publish to /devices/{id}/events, /devices/{id}/events/SUBFOLDER and /devices/{id}/state."
    );
    Refusal::ForbiddenTopic { topic: Refusal::quote(topic), allowed }
}

pub(crate) fn forbidden_filter(filter: &str, id: &str) -> Refusal {
    let allowed = format!(
        "This device may subscribe to /devices/{id}/config and /devices/{id}/commands/#, and a gateway to /devices/{id}/errors."
    );
    Refusal::ForbiddenTopic { topic: Refusal::quote(filter), allowed }
}
