//! What the activity history and the metrics are told of one application. MQTT 3.1.1 can tell it nothing.

use std::sync::Arc;

use weirgate_topics::{Consumer, Message};

use super::ApplicationRequest;
use crate::activity::Outcome;
use crate::{Caller, Gateway, ProjectCounters, Refusal, names};

/// Each has an entry of its own, and one packet can hold thousands.
const MAX_REFUSED_FILTERS: usize = 20;
const MAX_SHOWN_BYTES: usize = 256;

pub(super) struct Reports {
    gateway: Arc<Gateway>,
    pub(super) caller: Caller,
    project: String,
    /// In quotes.
    client_id: String,
    /// Repeats are folded by resource, so it names the client too.
    resource: String,
    refused_filters: usize,
}

impl Reports {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        caller: Caller,
        project: &str,
        request: &ApplicationRequest,
    ) -> Self {
        let shown = names::excerpt(&request.client_id, MAX_SHOWN_BYTES).escape_debug();
        Self {
            gateway,
            caller,
            project: project.to_owned(),
            client_id: Refusal::quote(&request.client_id),
            resource: format!("{}/clients/{shown}", request.topic),
            refused_filters: 0,
        }
    }

    pub(super) fn refused_filter(&mut self, filter: &str, refusal: &Refusal) {
        if self.refused_filters < MAX_REFUSED_FILTERS {
            self.refused_filters += 1;
            let shown = names::excerpt(filter, MAX_SHOWN_BYTES).escape_debug();
            let resource = format!("{}/filters/{shown}", self.resource);
            self.gateway.record_refused_call(&self.caller, "MqttSubscribe", &resource, refusal);
        }
    }

    /// `cause` gives the packet's size, and the client's limit.
    pub(super) fn too_large(&self, message: &Message, cause: &Refusal) {
        self.count(|counters| counters.skipped_too_large += 1);
        // The history folds repeats, so only the log has every id.
        tracing::info!(resource = self.resource, id = message.id, "skipped a message that is too large");
        let text = format!(
            "Message {} was skipped for the MQTT client {}. {cause} Raise the client's Maximum Packet Size, or set none. A kept session gets the message again after a seek.",
            message.id, self.client_id,
        );
        self.record("MqttDeliver", Outcome::Refused(Refusal::Exhausted(text)));
    }

    pub(super) fn rejected(&self, message_id: u64, reason_code: u8) {
        self.count(|counters| counters.skipped_rejected += 1);
        tracing::info!(resource = self.resource, id = message_id, "an MQTT client rejected a message");
        let text = format!(
            "The MQTT client {} answered message {message_id} with the reason code {reason_code:#04x}, which MQTT counts as an acknowledgement. To get a message again, reconnect without answering it, or seek.",
            self.client_id,
        );
        self.record("MqttAcknowledge", Outcome::Refused(Refusal::Precondition(text)));
    }

    pub(super) fn out_of_leases(&self) {
        let text = format!(
            "The MQTT client {} holds {} messages, most of which match none of its filters. Those are skipped a minute after its filters last changed, and delivery then goes on.",
            self.client_id,
            Consumer::MAX_LEASES,
        );
        self.record("MqttDeliver", Outcome::Delayed(Refusal::Exhausted(text)));
    }

    pub(super) fn packet_id_in_use(&self, packet_id: u16, holder: u64) {
        let text = format!(
            "The MQTT client {} has not acknowledged message {holder}, and the next message needs its packet id, {packet_id}. Have the client acknowledge every message.",
            self.client_id,
        );
        self.record("MqttDeliver", Outcome::Delayed(Refusal::Precondition(text)));
    }

    pub(super) fn discarded_session(&self, unread: u64, starts_clean: bool) {
        let cause = if starts_clean {
            "It asked for a clean start. To resume a session, connect without one."
        } else {
            "Its topic was deleted and made again."
        };
        let text = format!(
            "The kept session of the MQTT client {} was discarded with a backlog of {unread}. {cause}",
            self.client_id,
        );
        self.record("MqttConnect", Outcome::Done(text.into()));
    }

    fn count(&self, add: impl FnOnce(&mut ProjectCounters)) {
        if let Some(project) = self.gateway.directory.project(&self.project) {
            add(&mut project.state.lock().counters);
        }
    }

    fn record(&self, method: &'static str, outcome: Outcome) {
        self.gateway.record_call(&self.caller, method, &self.resource, outcome);
    }
}
