//! The MQTT topic on which a stored message reaches an application.

use weirgate_topics::{Attribute, Message};

/// `/devices/DEVICE/KIND`, and `/SUBFOLDER` if that is not empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct TopicName<'a> {
    device: &'a str,
    kind: &'static str,
    subfolder: &'a str,
}

impl<'a> TopicName<'a> {
    /// The name with the device's id, and then the one with its `numId`.
    pub(super) fn both_of(message: &'a Message) -> [Self; 2] {
        let mut name = Self { device: "", kind: "state", subfolder: "" };
        let mut num_id = "";
        for (attribute, value) in message.attributes() {
            match attribute {
                Attribute::DeviceId => name.device = value,
                Attribute::DeviceNumId => num_id = value,
                Attribute::SubFolder => {
                    name.kind = "events";
                    name.subfolder = value;
                }
                Attribute::Presence => name.kind = "presence",
                _ => {}
            }
        }
        // An id may hold a +, which no topic may [MQTT-3.3.2-2].
        if name.device.contains('+') {
            name.device = num_id;
        }
        [name, Self { device: num_id, ..name }]
    }

    /// Joined, they are the name.
    pub(super) fn pieces(self) -> [&'a str; 6] {
        let separator = if self.subfolder.is_empty() { "" } else { "/" };
        ["/devices/", self.device, "/", self.kind, separator, self.subfolder]
    }

    /// `filter` must be well formed.
    pub(super) fn matches(self, filter: &str) -> bool {
        let subfolder_levels = if self.subfolder.is_empty() { 0 } else { usize::MAX };
        let subfolder = self.subfolder.split('/').take(subfolder_levels);
        let mut levels = ["", "devices", self.device, self.kind].into_iter().chain(subfolder);
        for wanted in filter.split('/') {
            if wanted == "#" {
                return true;
            }
            // Not `==`: that calls memcmp, which is slow on an empty string, as the first level always is.
            if levels.next().is_none_or(|level| wanted != "+" && !wanted.bytes().eq(level.bytes())) {
                return false;
            }
        }
        levels.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_match_as_mqtt_says() {
        for (filter, kind, subfolder, expected) in [
            ("#", "state", "", true),
            ("/devices/+/events/#", "events", "", true),
            ("/devices/+/events/#", "events", "x/é", true),
            ("/devices/+/events/+", "events", "", false),
            ("/devices/+/events", "events", "x", false),
            ("/devices/+/events/x/", "events", "x/", true),
            ("+/devices/a/+", "state", "", true),
            ("devices/#", "state", "", false),
        ] {
            let name = TopicName { device: "a", kind, subfolder };
            assert_eq!(name.matches(filter), expected, "{filter} {name:?}");
        }
    }
}
