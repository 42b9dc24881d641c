//! A device between Google's message and ours, under read and update masks.

use google_iot::google::cloud::iot::v1 as iot;
use iot::device_credential::Credential::PublicKey;
use prost_types::FieldMask;
use weirgate_gateway::auth::KeyFormat;
use weirgate_gateway::registry::{AuthMethod, Credential, Detail, UnixMicros, Version};
use weirgate_gateway::{DevicePatch, DeviceView, NewCredential, Refusal};

use super::{LOG_LEVELS, Mask, from_number, to_number};
use crate::json::{from_timestamp, is_same_name, to_timestamp};

const KEY_FORMATS: [(iot::PublicKeyFormat, KeyFormat); 4] = [
    (iot::PublicKeyFormat::RsaPem, KeyFormat::RsaPem),
    (iot::PublicKeyFormat::RsaX509Pem, KeyFormat::RsaX509Pem),
    (iot::PublicKeyFormat::Es256Pem, KeyFormat::Es256Pem),
    (iot::PublicKeyFormat::Es256X509Pem, KeyFormat::Es256X509Pem),
];
pub(super) const GATEWAY_TYPES: [(iot::GatewayType, bool); 2] =
    [(iot::GatewayType::Gateway, true), (iot::GatewayType::NonGateway, false)];
const AUTH_METHODS: [(iot::GatewayAuthMethod, AuthMethod); 3] = [
    (iot::GatewayAuthMethod::AssociationOnly, AuthMethod::Association),
    (iot::GatewayAuthMethod::DeviceAuthTokenOnly, AuthMethod::DeviceToken),
    (iot::GatewayAuthMethod::AssociationAndDeviceAuthToken, AuthMethod::AssociationAndDeviceToken),
];

pub(super) const MUTABLE: [&str; 6] =
    ["credentials", "blocked", "metadata", "logLevel", "gatewayConfig", "gatewayConfig.gatewayAuthMethod"];

pub(super) fn read(device: iot::Device, mask: &Mask) -> Result<DevicePatch, Refusal> {
    let gateway = device.gateway_config.unwrap_or_default();
    let is_gateway = || from_number("gatewayConfig.gatewayType", &GATEWAY_TYPES, gateway.gateway_type);
    Ok(DevicePatch {
        credentials: mask.take(&["credentials"], || {
            device.credentials.into_iter().enumerate().map(read_credential).collect()
        })?,
        blocked: mask.take(&["blocked"], || Ok(device.blocked))?,
        metadata: mask.take(&["metadata"], || Ok(device.metadata))?,
        log_level: mask.take(&["logLevel"], || from_number("logLevel", &LOG_LEVELS, device.log_level))?,
        is_gateway: mask.take(&["gatewayConfig"], is_gateway)?.flatten(),
        auth_method: mask
            .take(&MUTABLE[4..], || from_number(MUTABLE[5], &AUTH_METHODS, gateway.gateway_auth_method))?,
    })
}

fn read_credential((index, credential): (usize, iot::DeviceCredential)) -> Result<NewCredential, Refusal> {
    let field = format!("credentials[{index}].publicKey.format");
    let Some(PublicKey(key)) = credential.credential else {
        return Err(Refusal::invalid(format!("credentials[{index}].publicKey"), "is required"));
    };
    let format = from_number(&field, &KEY_FORMATS, key.format)?;
    let format = format.ok_or_else(|| {
        Refusal::invalid(field, "must be RSA_PEM, RSA_X509_PEM, ES256_PEM or ES256_X509_PEM")
    })?;
    Ok(NewCredential {
        format: Some(format),
        pem: key.key,
        expires: credential.expiration_time.map(from_timestamp),
    })
}

/// Which fields of a device a reply holds. `id` and `numId` are always there.
pub(super) struct ReadMask {
    /// Indexed as `FIELDS` is.
    wanted: [bool; FIELDS.len()],
}

const NOTHING: Detail =
    Detail { settings: false, metadata: false, status: false, config: false, state: false };
const SETTINGS: Detail = Detail { settings: true, ..NOTHING };
const STATUS: Detail = Detail { status: true, ..NOTHING };

/// Each field, what must be fetched for it, and how to leave it out.
type Field = (&'static str, Detail, fn(&mut iot::Device));
const FIELDS: [Field; 17] = [
    ("id", NOTHING, |_| ()),
    ("numId", NOTHING, |_| ()),
    ("name", NOTHING, |device| device.name.clear()),
    ("credentials", SETTINGS, |device| device.credentials.clear()),
    ("blocked", SETTINGS, |device| device.blocked = false),
    ("logLevel", SETTINGS, |device| device.log_level = 0),
    ("gatewayConfig", Detail { status: true, ..SETTINGS }, |device| device.gateway_config = None),
    ("metadata", Detail { metadata: true, ..NOTHING }, |device| device.metadata.clear()),
    ("config", Detail { config: true, ..STATUS }, |device| device.config = None),
    ("state", Detail { state: true, ..NOTHING }, |device| device.state = None),
    ("lastHeartbeatTime", STATUS, |device| device.last_heartbeat_time = None),
    ("lastEventTime", STATUS, |device| device.last_event_time = None),
    ("lastStateTime", STATUS, |device| device.last_state_time = None),
    ("lastConfigAckTime", STATUS, |device| device.last_config_ack_time = None),
    ("lastConfigSendTime", STATUS, |device| device.last_config_send_time = None),
    ("lastErrorTime", STATUS, |device| device.last_error_time = None),
    ("lastErrorStatus", STATUS, |device| device.last_error_status = None),
];

impl ReadMask {
    pub(super) const ALL: Self = Self { wanted: [true; FIELDS.len()] };
    pub(super) const IDS: Self = Self { wanted: [false; FIELDS.len()] };

    /// A path into a field asks for the whole of that field.
    pub(super) fn parse(mask: Option<FieldMask>, default: Self) -> Result<Self, Refusal> {
        let paths = mask.unwrap_or_default().paths;
        let mut mask = if paths.is_empty() { default } else { Self::IDS };
        for path in paths {
            let name = path.split('.').next().unwrap_or_default();
            match FIELDS.iter().position(|(field, ..)| is_same_name(name, field)) {
                Some(index) => mask.wanted[index] = true,
                None if path == "*" => mask = Self::ALL,
                None => {
                    return Err(Refusal::invalid(
                        "fieldMask",
                        format_args!("names {}, which is not a field of a device", Refusal::quote(&path)),
                    ));
                }
            }
        }
        Ok(mask)
    }

    pub(super) fn detail(&self) -> Detail {
        let needs = |part: fn(&Detail) -> bool| {
            FIELDS.iter().zip(self.wanted).any(|((_, detail, _), wanted)| wanted && part(detail))
        };
        Detail {
            settings: needs(|detail| detail.settings),
            metadata: needs(|detail| detail.metadata),
            status: needs(|detail| detail.status),
            config: needs(|detail| detail.config),
            state: needs(|detail| detail.state),
        }
    }

    pub(super) fn write(&self, view: DeviceView) -> iot::Device {
        let mut device = write(view);
        FIELDS
            .iter()
            .zip(self.wanted)
            .filter(|(_, wanted)| !wanted)
            .for_each(|((.., leave_out), _)| leave_out(&mut device));
        device
    }
}

fn write(DeviceView { registry, device }: DeviceView) -> iot::Device {
    let (settings, status) = (device.settings, device.status);
    let config = device.config.map(|config| (status.config_ack_time(config.number), config));
    let (gateway_id, gateway_time) = status.last_gateway.map(|last| *last).unzip();
    iot::Device {
        name: format!("{registry}/devices/{}", device.num_id),
        id: device.id,
        num_id: device.num_id,
        credentials: settings.credentials.into_iter().map(write_credential).collect(),
        last_heartbeat_time: status.last_heartbeat.map(to_timestamp),
        last_event_time: status.last_event.map(to_timestamp),
        last_state_time: status.last_state.map(to_timestamp),
        last_config_ack_time: status.config_acks.last().map(|(_, time)| to_timestamp(*time)),
        last_config_send_time: status.last_config_send.map(to_timestamp),
        blocked: settings.blocked,
        last_error_time: status.last_error.as_ref().map(|error| to_timestamp(error.time)),
        last_error_status: status.last_error.map(|error| google_rpc::google::rpc::Status {
            code: error.code,
            message: error.message,
            details: Vec::new(),
        }),
        config: config.map(|(acknowledged, config)| write_config((config, acknowledged))),
        state: device.state.map(write_state),
        log_level: to_number(&LOG_LEVELS, settings.log_level),
        metadata: device.metadata,
        gateway_config: Some(iot::GatewayConfig {
            gateway_type: to_number(&GATEWAY_TYPES, settings.is_gateway),
            gateway_auth_method: to_number(&AUTH_METHODS, settings.auth_method),
            last_accessed_gateway_id: gateway_id.unwrap_or_default(),
            last_accessed_gateway_time: gateway_time.map(to_timestamp),
        }),
    }
}

fn write_credential(credential: Credential) -> iot::DeviceCredential {
    let key = iot::PublicKeyCredential {
        format: to_number(&KEY_FORMATS, Some(credential.format)),
        key: credential.pem,
    };
    // Google's API shows "never" as the start of 1970.
    iot::DeviceCredential {
        expiration_time: Some(to_timestamp(credential.expires.unwrap_or(0))),
        credential: Some(PublicKey(key)),
    }
}

pub(super) fn write_config((config, acknowledged): (Version, Option<UnixMicros>)) -> iot::DeviceConfig {
    iot::DeviceConfig {
        version: config.number as i64,
        cloud_update_time: Some(to_timestamp(config.time)),
        device_ack_time: acknowledged.map(to_timestamp),
        binary_data: config.data,
    }
}

pub(super) fn write_state(state: Version) -> iot::DeviceState {
    iot::DeviceState { update_time: Some(to_timestamp(state.time)), binary_data: state.data }
}
