//! What each object of a JSON or YAML file is.

use serde_json::{Map, Value};

use crate::emqx::{self, Pairs};
use crate::{Item, Sink, folded, quote, read_blocked, text_of};

const DEVICE_FIELDS: [&str; 17] = [
    "id",
    "numId",
    "credentials",
    "blocked",
    "config",
    "state",
    "logLevel",
    "metadata",
    "gatewayConfig",
    "gateways",
    "lastHeartbeatTime",
    "lastEventTime",
    "lastStateTime",
    "lastConfigAckTime",
    "lastConfigSendTime",
    "lastErrorTime",
    "lastErrorStatus",
];
/// Only a registry has the first four.
const REGISTRY_FIELDS: [&str; 7] = [
    "eventNotificationConfigs",
    "stateNotificationConfig",
    "mqttConfig",
    "httpConfig",
    "id",
    "logLevel",
    "credentials",
];

pub(crate) struct Resources<'a> {
    sink: Sink<'a>,
    emqx: Pairs,
    /// The line of the latest page of a list, if it says that another follows.
    unfinished_list: Option<u64>,
    pub(crate) is_stopped: bool,
}

/// Whether a field of this name holds a list of resources, as in a reply of Google's or EMQX's API.
pub(crate) fn is_wrapped_list(name: &str) -> bool {
    matches!(name, "devices" | "deviceRegistries" | "device_registries" | "data")
}

impl<'a> Resources<'a> {
    pub(crate) fn new(sink: Sink<'a>) -> Self {
        Self { sink, emqx: Pairs::default(), unfinished_list: None, is_stopped: false }
    }

    pub(crate) fn add(&mut self, line: u64, mut fields: Map<String, Value>) {
        if emqx::is_row(&fields) {
            return self.emqx.add(line, &fields).for_each(|(line, item)| self.emit(line, item));
        }
        self.release_emqx();
        fields.retain(|_, value| !value.is_null());
        if !fields.is_empty() {
            let item = self.classify(line, fields).unwrap_or_else(Item::Fault);
            self.emit(line, item);
        }
    }

    pub(crate) fn end_wrapper(&mut self, line: u64, fields: &Map<String, Value>) {
        let promises_more =
            |(name, value): (&String, &Value)| folded(name) == "nextpagetoken" && !text_of(value).is_empty();
        self.unfinished_list = fields.iter().any(promises_more).then_some(line);
    }

    pub(crate) fn fault(&mut self, line: u64, cause: String) {
        self.release_emqx();
        self.emit(line, Item::Fault(cause));
    }

    pub(crate) fn finish(mut self) {
        self.release_emqx();
        if let Some(line) = self.unfinished_list {
            let remark = "This is one page of a longer list (it has a nextPageToken). Import the others too.";
            self.emit(line, Item::Remark(remark.into()));
        }
    }

    fn release_emqx(&mut self) {
        if let Some((line, item)) = self.emqx.release() {
            self.emit(line, item);
        }
    }

    fn emit(&mut self, line: u64, item: Item) {
        self.is_stopped = self.is_stopped || !(self.sink)(line, item);
    }

    fn classify(&mut self, line: u64, mut fields: Map<String, Value>) -> Result<Item, String> {
        let spelling = fields.keys().find(|name| folded(name) == "name").cloned();
        let name = spelling
            .and_then(|name| fields.shift_remove(&name))
            .map(|name| text_of(&name))
            .unwrap_or_default();
        match name.split('/').collect::<Vec<_>>()[..] {
            ["projects", _, "locations", _, "registries", _, "devices", key] => {
                let mut device = self.device(line, fields)?;
                let field =
                    if key.starts_with(|first: char| first.is_ascii_digit()) { "numId" } else { "id" };
                // A tool that holds numbers as floats may have rounded the field, and never the name.
                device.insert(field.into(), key.into());
                let registry = name[..name.len() - "/devices/".len() - key.len()].to_owned();
                Ok(Item::Device { registry: Some(registry), fields: device.into() })
            }
            ["projects", _, "locations", _, "registries", _] => {
                Ok(Item::Registry { fields: self.known(line, fields, &REGISTRY_FIELDS).into(), name })
            }
            ["projects", _, "quotas" | "limits", _]
            | ["projects", _, "settings"]
            | ["projects", _, "locations", _, "registries", _, "presenceConfig" | "iamPolicy"] => {
                Ok(Item::Setting { name, fields: fields.into() })
            }
            [""] if REGISTRY_FIELDS[..4].iter().any(|field| fields.contains_key(*field)) => {
                Err("A registry needs its name, projects/P/locations/L/registries/R.".into())
            }
            [""] if fields.keys().any(|name| folded(name) == "id") => {
                Ok(Item::Device { registry: None, fields: self.device(line, fields)?.into() })
            }
            [""] => Err("This has no id and no name, so it is neither a device nor a registry.".into()),
            _ => Err(format!(
                "The name {} must have the form projects/P/locations/L/registries/R/devices/D.",
                quote(&name)
            )),
        }
    }

    fn device(&mut self, line: u64, fields: Map<String, Value>) -> Result<Map<String, Value>, String> {
        let mut device = self.known(line, fields, &DEVICE_FIELDS);
        if let Some(blocked) = device.get_mut("blocked") {
            *blocked = read_blocked(&text_of(blocked))?.into();
        }
        let metadata = device.get_mut("metadata").and_then(Value::as_object_mut);
        for value in
            metadata.into_iter().flat_map(Map::values_mut).filter(|it| it.is_number() || it.is_boolean())
        {
            *value = value.to_string().into();
        }
        if let Some(Value::Object(status)) = device.get_mut("lastErrorStatus") {
            status.shift_remove("details");
        }
        Ok(device)
    }

    /// The fields that are among `names`, spelled as there.
    fn known(&mut self, line: u64, fields: Map<String, Value>, names: &[&str]) -> Map<String, Value> {
        let mut known = Map::new();
        for (given, value) in fields {
            let folded = folded(&given);
            match names.iter().find(|name| name.eq_ignore_ascii_case(&folded)) {
                Some(&name) => drop(known.insert(name.into(), value)),
                None => self.emit(
                    line,
                    Item::Remark(format!("The field {} is not known, and is left out.", quote(&given))),
                ),
            }
        }
        known
    }
}
