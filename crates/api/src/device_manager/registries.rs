use google_iot::google::cloud::iot::v1 as iot;
use iot::registry_credential::Credential;
use weirgate_gateway::registry::{Authority, EventRoute};
use weirgate_gateway::{Refusal, RegistryPatch, RegistryView};

use super::{LOG_LEVELS, Mask, from_number, must_be_empty, to_number};
use crate::Call;
use crate::paging::{next_token, paging};

const MQTT_STATES: [(iot::MqttState, bool); 2] =
    [(iot::MqttState::MqttEnabled, false), (iot::MqttState::MqttDisabled, true)];
const HTTP_STATES: [(iot::HttpState, bool); 2] =
    [(iot::HttpState::HttpEnabled, false), (iot::HttpState::HttpDisabled, true)];

// The singular is the API definition's name; the dotted ones are what Terraform sends.
const EVENTS: [&str; 2] = ["eventNotificationConfigs", "eventNotificationConfig"];
const STATE: [&str; 2] = ["stateNotificationConfig", "stateNotificationConfig.pubsubTopicName"];
const MQTT: [&str; 2] = ["mqttConfig", "mqttConfig.mqttEnabledState"];
const HTTP: [&str; 2] = ["httpConfig", "httpConfig.httpEnabledState"];

pub(crate) async fn create(
    call: Call,
    request: iot::CreateDeviceRegistryRequest,
) -> Result<iot::DeviceRegistry, Refusal> {
    let registry = request.device_registry.unwrap_or_default();
    must_be_empty("deviceRegistry.name", registry.name.is_empty(), "of a create, which goes by id")?;
    let patch = read(&registry, &Mask::ALL)?;
    call.gateway.create_registry(&call.caller, &request.parent, &registry.id, patch).await.map(write)
}

pub(crate) async fn get(
    call: Call,
    request: iot::GetDeviceRegistryRequest,
) -> Result<iot::DeviceRegistry, Refusal> {
    call.gateway.registry(&call.caller, &request.name).await.map(write)
}

pub(crate) async fn update(
    call: Call,
    request: iot::UpdateDeviceRegistryRequest,
) -> Result<iot::DeviceRegistry, Refusal> {
    let registry = request.device_registry.unwrap_or_default();
    let is_unchanged = registry.id.is_empty() || registry.name.rsplit('/').next() == Some(&registry.id);
    must_be_empty("deviceRegistry.id", is_unchanged, "of an update, since it cannot change")?;
    let mask = Mask::of_update(
        request.update_mask,
        &[EVENTS, STATE, MQTT, HTTP, ["logLevel", "credentials"]].concat(),
    )?;
    call.gateway.update_registry(&call.caller, &registry.name, read(&registry, &mask)?).await.map(write)
}

pub(crate) async fn delete(call: Call, request: iot::DeleteDeviceRegistryRequest) -> Result<(), Refusal> {
    call.gateway.delete_registry(&call.caller, &request.name).await
}

pub(crate) async fn list(
    call: Call,
    request: iot::ListDeviceRegistriesRequest,
) -> Result<iot::ListDeviceRegistriesResponse, Refusal> {
    let page = call
        .gateway
        .registries(&call.caller, &request.parent, &paging(request.page_size, &request.page_token)?)
        .await?;
    let next_page_token = next_token(&page, |view| view.name.clone());
    Ok(iot::ListDeviceRegistriesResponse {
        device_registries: page.items.into_iter().map(write).collect(),
        next_page_token,
    })
}

pub(super) fn read(registry: &iot::DeviceRegistry, mask: &Mask) -> Result<RegistryPatch, Refusal> {
    let route = |config: &iot::EventNotificationConfig| EventRoute {
        subfolder: config.subfolder_matches.clone(),
        topic: config.pubsub_topic_name.clone(),
    };
    let state_topic =
        registry.state_notification_config.as_ref().map(|config| config.pubsub_topic_name.clone());
    let mqtt_state = registry.mqtt_config.unwrap_or_default().mqtt_enabled_state;
    let http_state = registry.http_config.unwrap_or_default().http_enabled_state;
    Ok(RegistryPatch {
        event_routes: mask
            .take(&EVENTS, || Ok(registry.event_notification_configs.iter().map(route).collect()))?,
        state_topic: mask.take(&STATE, || Ok(state_topic.filter(|topic| !topic.is_empty())))?,
        presence_topic: None,
        mqtt_disabled: mask
            .take(&MQTT, || Ok(from_number(MQTT[1], &MQTT_STATES, mqtt_state)? == Some(true)))?,
        http_disabled: mask
            .take(&HTTP, || Ok(from_number(HTTP[1], &HTTP_STATES, http_state)? == Some(true)))?,
        log_level: mask.take(&["logLevel"], || from_number("logLevel", &LOG_LEVELS, registry.log_level))?,
        authorities: mask.take(&["credentials"], || {
            registry.credentials.iter().enumerate().map(read_authority).collect()
        })?,
    })
}

fn read_authority((index, credential): (usize, &iot::RegistryCredential)) -> Result<String, Refusal> {
    match &credential.credential {
        Some(Credential::PublicKeyCertificate(given))
            if given.format() == iot::PublicKeyCertificateFormat::X509CertificatePem =>
        {
            Ok(given.certificate.clone())
        }
        _ => Err(Refusal::invalid(
            format!("credentials[{index}].publicKeyCertificate.format"),
            "must be X509_CERTIFICATE_PEM",
        )),
    }
}

fn write(RegistryView { name, registry, .. }: RegistryView) -> iot::DeviceRegistry {
    let settings = registry.settings;
    let config = |route: EventRoute| iot::EventNotificationConfig {
        subfolder_matches: route.subfolder,
        pubsub_topic_name: route.topic,
    };
    iot::DeviceRegistry {
        id: registry.id,
        name,
        event_notification_configs: settings.event_routes.into_iter().map(config).collect(),
        state_notification_config: Some(iot::StateNotificationConfig {
            pubsub_topic_name: settings.state_topic.unwrap_or_default(),
        }),
        mqtt_config: Some(iot::MqttConfig {
            mqtt_enabled_state: to_number(&MQTT_STATES, Some(settings.mqtt_disabled)),
        }),
        http_config: Some(iot::HttpConfig {
            http_enabled_state: to_number(&HTTP_STATES, Some(settings.http_disabled)),
        }),
        log_level: to_number(&LOG_LEVELS, settings.log_level),
        credentials: settings.authorities.into_iter().map(write_authority).collect(),
    }
}

fn write_authority(Authority { pem, details }: Authority) -> iot::RegistryCredential {
    let time = |seconds| Some(prost_types::Timestamp { seconds, nanos: 0 });
    let x509_details = Some(iot::X509CertificateDetails {
        issuer: details.issuer,
        subject: details.subject,
        start_time: time(details.not_before),
        expiry_time: time(details.not_after),
        signature_algorithm: details.signature_algorithm,
        public_key_type: details.public_key_type,
    });
    let format = iot::PublicKeyCertificateFormat::X509CertificatePem.into();
    iot::RegistryCredential {
        credential: Some(Credential::PublicKeyCertificate(iot::PublicKeyCertificate {
            format,
            certificate: pem,
            x509_details,
        })),
    }
}
