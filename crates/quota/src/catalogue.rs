//! Cloud IoT Core's 48 limits. Enforcement, the API and the table in the docs all come from here.

use std::fmt;
use std::str::FromStr;

use crate::Dimension::{Bytes, Requests};
use crate::Operation::*;
use crate::Scope::{Connection, Device, Registry, Tenant};
use crate::Window::{Minute, Second};
use crate::{Dimension, Operation, Scope, Window};

/// One line of the catalogue.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub id: &'static str,
    pub default: u64,
    pub kind: Kind,
    /// Whether the owner may raise it for one project through the API.
    pub adjustable: bool,
    /// What is counted, as it reads after a number: "events a minute from one device".
    pub counts: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A size or a count.
    Size {
        unit: Unit,
        scope: Scope,
    },
    Rate {
        scope: Scope,
        dimension: Dimension,
        window: Window,
        operations: &'static [Operation],
    },
    /// A number of seconds.
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Count,
    Bytes,
    Seconds,
}

impl Row {
    pub fn unit(&self) -> Unit {
        match self.kind {
            Kind::Size { unit, .. } => unit,
            Kind::Rate { dimension: Bytes, .. } => Unit::Bytes,
            Kind::Rate { .. } => Unit::Count,
            Kind::Time => Unit::Seconds,
        }
    }

    pub fn scope(&self) -> Scope {
        match self.kind {
            Kind::Size { scope, .. } | Kind::Rate { scope, .. } => scope,
            Kind::Time => Connection,
        }
    }

    pub fn is_rate(&self) -> bool {
        matches!(self.kind, Kind::Rate { .. })
    }
}

const KB: u64 = 1024;
const RAISE: bool = true;
const FIXED: bool = false;

const fn count(scope: Scope) -> Kind {
    Kind::Size { unit: Unit::Count, scope }
}

const fn size(scope: Scope) -> Kind {
    Kind::Size { unit: Unit::Bytes, scope }
}

const fn rate(scope: Scope, dimension: Dimension, window: Window, operations: &'static [Operation]) -> Kind {
    Kind::Rate { scope, dimension, window, operations }
}

macro_rules! catalogue {
    ($($variant:ident $id:literal $default:expr, $adjustable:ident, $kind:expr, $counts:literal;)+) => {
        /// Names a row of the catalogue.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub enum Quota { $(#[doc = $counts] #[serde(rename = $id)] $variant,)+ }

        impl Quota {
            pub const ALL: [Self; 48] = [$(Self::$variant,)+];
        }

        static ROWS: [Row; 48] =
            [$(Row { id: $id, default: $default, kind: $kind, adjustable: $adjustable, counts: $counts },)+];
    };
}

catalogue! {
    DevicesPerProject "devices_per_project" 100_000, RAISE, count(Tenant),
        "devices in one project and location";
    RegistriesPerProject "registries_per_project" 100, RAISE, count(Tenant),
        "registries in one project and location";
    BoundDevicesPerGateway "bound_devices_per_gateway" 10_000, FIXED, count(Device),
        "devices bound to one gateway";
    AttachedDevicesPerGateway "attached_devices_per_gateway" 1_000, FIXED, count(Connection),
        "devices attached to one gateway";
    GatewaysPerDevice "gateways_per_device" 10, FIXED, count(Device),
        "gateways that one device is bound to";
    DeviceIdBytes "device_id_bytes" 256, FIXED, size(Device),
        "bytes in a device id";
    RegistryIdBytes "registry_id_bytes" 256, FIXED, size(Registry),
        "bytes in a registry id";
    MetadataPairs "metadata_pairs" 500, FIXED, count(Device),
        "metadata pairs on one device";
    MetadataKeyChars "metadata_key_chars" 128, FIXED, count(Device),
        "characters in a metadata key";
    MetadataValueBytes "metadata_value_bytes" 32 * KB, FIXED, size(Device),
        "bytes in a metadata value";
    MetadataTotalBytes "metadata_total_bytes" 256 * KB, FIXED, size(Device),
        "bytes of metadata keys and values on one device";
    CredentialsPerDevice "credentials_per_device" 3, FIXED, count(Device),
        "credentials on one device";
    ConfigVersionsPerDevice "config_versions_per_device" 10, FIXED, count(Device),
        "config versions kept for one device";
    ConfigBytes "config_bytes" 64 * KB, FIXED, size(Device),
        "bytes in a config";
    ListPageSize "list_page_size" 500, FIXED, count(Tenant),
        "entries on one page of a list";
    StateBytes "state_bytes" 64 * KB, FIXED, size(Device),
        "bytes in a state";
    NotificationConfigsPerRegistry "notification_configs_per_registry" 10, FIXED, count(Registry),
        "event notification configs on one registry";
    EventBytes "event_bytes" 256 * KB, FIXED, size(Device),
        "bytes in an event";
    MqttConnectionsPerDevice "mqtt_connections_per_device" 1, FIXED, count(Device),
        "open MQTT connection for one device";
    MqttConnectionsPerProject "mqtt_connections_per_project" 10_000, RAISE, count(Tenant),
        "open MQTT connections in one project and location";
    HttpDevicesPerProject "http_devices_per_project" 10_000, RAISE, count(Tenant),
        "devices that used HTTP in the last 5 minutes in one project and location";

    HttpEventsPerDevice "http_events_per_device" 6_000, FIXED, rate(Device, Requests, Minute, &[HttpEvent]),
        "HTTP events a minute from one device";
    EventsPerProject "events_per_project" 60_000, RAISE, rate(Tenant, Requests, Minute, &[MqttEvent, HttpEvent]),
        "events a minute in one project";
    UpstreamBytesPerDevice "upstream_bytes_per_device" 512 * KB, FIXED,
        rate(Device, Bytes, Second, &[MqttEvent, MqttState, HttpEvent, HttpState]),
        "payload bytes a second from one device";
    DownstreamBytesPerDevice "downstream_bytes_per_device" 512 * KB, FIXED,
        rate(Device, Bytes, Second, &[MqttDelivery, HttpConfigRead]),
        "payload bytes a second to one device";
    ConfigUpdatesPerDevice "config_updates_per_device" 1, FIXED, rate(Device, Requests, Second, &[UpdateConfig]),
        "config update a second for one device";
    UpdatesPerDevice "updates_per_device" 1, FIXED, rate(Device, Requests, Second, &[UpdateDevice]),
        "UpdateDevice call a second for one device";
    UpdatesPerRegistry "updates_per_registry" 1, FIXED, rate(Registry, Requests, Second, &[UpdateRegistry]),
        "UpdateDeviceRegistry call a second for one registry";
    ApiReadsPerProject "api_reads_per_project" 30_000, RAISE, rate(Tenant, Requests, Minute, &[ApiRead]),
        "device manager reads a minute in one project";
    ApiCreatesDeletesPerProject "api_creates_deletes_per_project" 3_000, FIXED,
        rate(Tenant, Requests, Minute, &[ApiCreateOrDelete]),
        "device manager creates and deletes a minute in one project";
    ApiUpdatesPerProject "api_updates_per_project" 3_000, RAISE,
        rate(Tenant, Requests, Minute, &[ApiUpdate, UpdateDevice, UpdateRegistry]),
        "device manager updates a minute in one project, config updates aside";
    ApiConfigUpdatesPerProject "api_config_updates_per_project" 6_000, RAISE,
        rate(Tenant, Requests, Minute, &[UpdateConfig]),
        "config updates a minute in one project";
    MqttMessagesPerConnection "mqtt_messages_per_connection" 100, FIXED,
        rate(Connection, Requests, Second, &[MqttEvent, MqttState]),
        "messages a second on one MQTT connection";
    MqttConnectsPerDevice "mqtt_connects_per_device" 1, FIXED, rate(Device, Requests, Second, &[MqttConnect]),
        "MQTT connect a second by one device";
    ConnectsAndRequestsPerProject "connects_and_requests_per_project" 60_000, RAISE,
        rate(Tenant, Requests, Minute, &[MqttConnect, HttpEvent, HttpState, HttpConfigRead]),
        "MQTT connects and HTTP bridge requests a minute in one project";
    StateUpdatesPerDevice "state_updates_per_device" 1, FIXED, rate(Device, Requests, Second, &[MqttState, HttpState]),
        "state update a second from one device";
    StateUpdatesPerProject "state_updates_per_project" 6_000, RAISE,
        rate(Tenant, Requests, Minute, &[MqttState, HttpState]),
        "state updates a minute in one project";
    LogEntriesPerProject "log_entries_per_project" 1_000, RAISE, rate(Tenant, Requests, Second, &[LogEntry]),
        "activity entries a second in one project";
    LogBytesPerProject "log_bytes_per_project" 1024 * KB, RAISE, rate(Tenant, Bytes, Second, &[LogEntry]),
        "bytes of activity entries a second in one project";
    CommandsPerRegistry "commands_per_registry" 1_000, RAISE, rate(Registry, Requests, Second, &[SendCommand]),
        "commands a second in one registry";
    CommandsPerProject "commands_per_project" 1_000, RAISE, rate(Tenant, Requests, Second, &[SendCommand]),
        "commands a second in one project";
    CommandSubscribesPerConnection "command_subscribes_per_connection" 1, FIXED,
        rate(Connection, Requests, Second, &[MqttCommandSubscribe]),
        "subscription to commands a second on one connection, for each device that it carries";

    JwtClockSkew "jwt_clock_skew" 600, FIXED, Kind::Time,
        "seconds that a device's clock may be off, on `iat` and on `exp`";
    JwtLifetime "jwt_lifetime" 86_400, FIXED, Kind::Time,
        "seconds from a token's `iat` to its `exp`";
    MqttIdleTime "mqtt_idle_time" 1_200, FIXED, Kind::Time,
        "seconds without a packet on an MQTT connection";
    MqttConnectionTime "mqtt_connection_time" 86_400, FIXED, Kind::Time,
        "seconds that one MQTT connection lasts";
    CommandTimeout "command_timeout" 60, FIXED, Kind::Time,
        "seconds that a command waits for its acknowledgement";
    CommandRetryTime "command_retry_time" 60, FIXED, Kind::Time,
        "seconds during which an unacknowledged command is sent again";
}

impl Quota {
    pub fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row().id)
    }
}

impl FromStr for Quota {
    type Err = String;

    fn from_str(id: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|quota| quota.row().id.eq_ignore_ascii_case(id));
        found.ok_or_else(|| format!("there is no quota `{}`; docs/quotas.md lists them", id.escape_debug()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "<!-- catalogue -->\n";
    const END: &str = "<!-- /catalogue -->";

    #[test]
    fn the_table_in_the_docs_is_the_catalogue() {
        let mut table = String::from("| Id | Default | Counts | Scope | Raise |\n|---|--:|---|---|---|\n");
        for Row { id, default, counts, adjustable, .. } in &ROWS {
            let scope = id.parse::<Quota>().unwrap().row().scope().as_str().trim_start_matches("per_");
            let raise = if *adjustable { "yes" } else { "no" };
            table += &format!("| `{id}` | {default} | {counts} | {scope} | {raise} |\n");
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/quotas.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (before, rest) = page.split_once(START).unwrap();
        let (mut written, after) = rest.split_once(END).unwrap();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, format!("{before}{START}{table}{END}{after}")).unwrap();
            written = &table;
        }
        assert_eq!(written, table, "run `UPDATE_DOCS=1 cargo test -p weirgate-quota`");
    }
}
