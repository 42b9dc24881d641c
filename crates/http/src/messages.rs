//! The bridge's JSON. Every field has two spellings, and `null` is the same as leaving it out.

use std::borrow::Cow;

use serde::Deserialize;
use weirgate_gateway::auth::decode_base64;
use weirgate_gateway::{Refusal, Relay};

/// Borrowed from the body, unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct PublishEvent<'a> {
    #[serde(borrow, alias = "binary_data")]
    binary_data: Option<Text<'a>>,
    #[serde(borrow, alias = "sub_folder")]
    sub_folder: Option<Text<'a>>,
    #[serde(alias = "gateway_info")]
    gateway_info: Option<GatewayInfo>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct SetState<'a> {
    #[serde(borrow)]
    state: State<'a>,
    #[serde(alias = "gateway_info")]
    gateway_info: Option<GatewayInfo>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct State<'a> {
    #[serde(borrow, alias = "binary_data")]
    binary_data: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct GatewayInfo {
    #[serde(alias = "delegated_device_id")]
    delegated_device_id: Option<String>,
    #[serde(alias = "gateway_id")]
    gateway_id: Option<String>,
}

#[derive(Default)]
pub(crate) struct ConfigQuery {
    pub(crate) local_version: u64,
    pub(crate) gateway_info: GatewayInfo,
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Refusal> {
    // C firmware often counts the string's terminator.
    let body = body.strip_suffix(b"\0").unwrap_or(body);
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Refusal::invalid("The body", r#"must be a JSON object such as {"binaryData":"BASE64"}"#));
    }
    serde_json::from_slice(body).map_err(|error| {
        // serde quotes a value of the wrong type, and that may be the payload.
        let text = error.to_string();
        let cause = match text.rsplit_once(", expected ") {
            Some((_, expected)) if text.starts_with("invalid type") => format!("expected {expected}"),
            _ => Refusal::quote(&text),
        };
        Refusal::invalid("The body", format_args!("is not this call's JSON: {cause}"))
    })
}

pub(crate) fn decode_payload(message: &PublishEvent<'_>, is_state: bool) -> Result<Vec<u8>, Refusal> {
    let text = message.binary_data.as_ref().map_or("", |text| &text.0);
    decode_base64(text.as_bytes()).map_err(|_| {
        Refusal::invalid(if is_state { "state.binaryData" } else { "binaryData" }, "is not base64")
    })
}

impl<'a> From<SetState<'a>> for PublishEvent<'a> {
    fn from(SetState { state, gateway_info }: SetState<'a>) -> Self {
        Self { binary_data: state.binary_data, sub_folder: None, gateway_info }
    }
}

impl PublishEvent<'_> {
    pub(crate) fn subfolder(&self) -> &str {
        self.sub_folder.as_ref().map_or("", |text| &text.0)
    }

    pub(crate) fn relay(&self) -> Result<Option<Relay<'_>>, Refusal> {
        self.gateway_info.as_ref().map_or(Ok(None), GatewayInfo::relay)
    }
}

impl GatewayInfo {
    pub(crate) fn relay(&self) -> Result<Option<Relay<'_>>, Refusal> {
        match [&self.delegated_device_id, &self.gateway_id]
            .map(|id| id.as_deref().filter(|id| !id.is_empty()))
        {
            [Some(_), Some(_)] => {
                Err(Refusal::invalid("gatewayInfo", "must hold delegatedDeviceId or gatewayId, not both"))
            }
            [device, gateway] => Ok(device.map(Relay::ForDevice).or(gateway.map(Relay::ThroughGateway))),
        }
    }
}

impl ConfigQuery {
    /// Parameters that it does not know are ignored, as clients add their own.
    pub(crate) fn parse(query: &str) -> Result<Self, Refusal> {
        let mut parsed = Self::default();
        // An id may hold a +, and none can hold a space.
        for (name, value) in form_urlencoded::parse(query.replace('+', "%2B").as_bytes()) {
            match name.replace('_', "").to_ascii_lowercase().as_str() {
                "localversion" if value.is_empty() => {}
                "localversion" => {
                    parsed.local_version = value
                        .parse()
                        .map_err(|_| Refusal::invalid("localVersion", "must be a whole number, 0 or more"))?
                }
                "gatewayinfo.delegateddeviceid" => {
                    parsed.gateway_info.delegated_device_id = Some(value.into())
                }
                "gatewayinfo.gatewayid" => parsed.gateway_info.gateway_id = Some(value.into()),
                _ => {}
            }
        }
        Ok(parsed)
    }
}
