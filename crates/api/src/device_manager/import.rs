//! `:import`, which takes devices as Google's API gave them, with the fields that a create refuses.

use google_iot::google::cloud::iot::v1 as iot;
use iot::device_credential::Credential::PublicKey;
use serde_json::{Value, json};
use weirgate_gateway::registry::{DeviceStatus, LastError, Version};
use weirgate_gateway::{
    DeviceOutcome, DevicePatch, Import, Imported, ImportedDevice, NewCredential, Obstacle, Refusal,
};

use super::{Mask, device_messages, registries};
use crate::Call;
use crate::json::{Json as _, from_timestamp, request, within};
use crate::paging::not_negative;

/// Of the message of a device's last error.
const MAX_ERROR_BYTES: usize = 1_024;

request!(ImportRequest {
    name: String,
    registry: Option<iot::DeviceRegistry>,
    devices: Vec<Value>,
    replace_keys: bool,
    validate_only: bool,
});

pub(crate) async fn import(call: Call, request: ImportRequest) -> Result<Value, Refusal> {
    let import = Import {
        registry: request.registry.map(|registry| registries::read(&registry, &Mask::ALL)).transpose()?,
        devices: request.devices.into_iter().map(read).collect(),
        replace_keys: request.replace_keys,
        validate_only: request.validate_only,
    };
    let report = call.gateway.import(&call.caller, &request.name, import).await?;
    let devices: Value = report.devices.into_iter().map(write).collect();
    Ok(
        json!({ "registry": word(report.registry), "devicesInLocation": report.neighbours, "devices": devices }),
    )
}

fn read(mut fields: Value) -> Result<ImportedDevice, Refusal> {
    let gateways = fields.as_object_mut().and_then(|fields| fields.shift_remove("gateways"));
    let gateways =
        Vec::<String>::from_json(gateways.unwrap_or(json!([]))).map_err(|fault| within("gateways", fault))?;
    let mut device = iot::Device::from_json(fields)?;
    let (config, status) = (device.config.clone().unwrap_or_default(), read_status(&device));
    let credentials =
        Some(std::mem::take(&mut device.credentials).into_iter().map(read_credential).collect());
    let state = device.state.take().and_then(|state| {
        // Numbered below every state that is yet to come.
        Some(Version { number: 0, time: time(state.update_time)?, data: state.binary_data })
    });
    Ok(ImportedDevice {
        id: std::mem::take(&mut device.id),
        num_id: device.num_id,
        patch: DevicePatch { credentials, ..device_messages::read(device, &Mask::ALL)? },
        config: Version {
            number: not_negative("config.version", config.version)?,
            time: time(config.cloud_update_time).unwrap_or_default(),
            data: config.binary_data,
        },
        state,
        status,
        gateways: gateways.into_iter().collect(),
    })
}

/// The PEM says which format it is in.
fn read_credential(credential: iot::DeviceCredential) -> NewCredential {
    let pem = credential.credential.map(|PublicKey(key)| key.key).unwrap_or_default();
    NewCredential { format: None, pem, expires: time(credential.expiration_time) }
}

fn read_status(device: &iot::Device) -> DeviceStatus {
    let acknowledged =
        device.config.as_ref().and_then(|it| Some((it.version as u64, time(it.device_ack_time)?)));
    let error = time(device.last_error_time).zip(device.last_error_status.as_ref()).map(|(time, status)| {
        let message = status.message[..status.message.floor_char_boundary(MAX_ERROR_BYTES)].to_owned();
        Box::new(LastError { time, code: status.code, message })
    });
    let gateway =
        device.gateway_config.as_ref().filter(|it| it.last_accessed_gateway_id.len() <= MAX_ERROR_BYTES);
    DeviceStatus {
        last_heartbeat: time(device.last_heartbeat_time),
        last_event: time(device.last_event_time),
        last_state: time(device.last_state_time),
        last_config_send: time(device.last_config_send_time),
        // Which version an older acknowledgement was for is not on record.
        config_acks: acknowledged
            .or(time(device.last_config_ack_time).map(|time| (0, time)))
            .into_iter()
            .collect(),
        last_error: error,
        last_gateway: gateway.and_then(|it| {
            Some(Box::new((it.last_accessed_gateway_id.clone(), time(it.last_accessed_gateway_time)?)))
        }),
        ..DeviceStatus::default()
    }
}

/// Google's API shows "never" as the start of 1970.
fn time(time: Option<prost_types::Timestamp>) -> Option<i64> {
    time.map(from_timestamp).filter(|&time| time != 0)
}

fn write(outcome: DeviceOutcome) -> Value {
    match outcome {
        Ok((imported, None)) => json!({ "outcome": word(imported) }),
        Ok((imported, Some(obstacle))) => {
            let obstacle = match obstacle {
                Obstacle::Blocked => "BLOCKED",
                Obstacle::NoKey => "NO_KEY",
                Obstacle::KeysExpired => "KEYS_EXPIRED",
            };
            json!({ "outcome": word(imported), "obstacle": obstacle })
        }
        Err(refusal) => {
            let mut fields = json!({ "outcome": "REFUSED", "message": refusal.to_string() });
            if let Refusal::Quota(exceeded) = refusal {
                fields["quota"] = exceeded.id.to_string().into();
            }
            fields
        }
    }
}

fn word(imported: Imported) -> &'static str {
    match imported {
        Imported::Created => "CREATED",
        Imported::Updated => "UPDATED",
        Imported::Unchanged => "UNCHANGED",
    }
}
