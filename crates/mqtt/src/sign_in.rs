//! From CONNECT to CONNACK.

use std::sync::Arc;
use std::time::Duration;

use weirgate_gateway::quota::Quota;
use weirgate_gateway::{Agent, Application, ApplicationRequest, Gateway, Now, Origin, Refusal, Session};

use crate::codec::{Connect, Version, Welcome};

/// What an MQTT 5 device is told of its limits, as user properties of CONNACK.
const ANNOUNCED: [Quota; 10] = [
    Quota::MqttMessagesPerConnection,
    Quota::UpstreamBytesPerDevice,
    Quota::DownstreamBytesPerDevice,
    Quota::EventBytes,
    Quota::StateBytes,
    Quota::StateUpdatesPerDevice,
    Quota::MqttConnectsPerDevice,
    Quota::CommandSubscribesPerConnection,
    Quota::MqttIdleTime,
    Quota::MqttConnectionTime,
];

pub(crate) enum Identity {
    Device(Agent),
    /// With the client id that it was given, if it brought none.
    Application(Box<Application>, Option<String>),
}

/// How long a client may say nothing.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    KeepAlive(u16),
    Idle(u64),
    Endless,
}

impl Patience {
    pub(crate) fn of_application(keep_alive: u16) -> Self {
        if keep_alive == 0 { Self::Endless } else { Self::KeepAlive(keep_alive) }
    }

    /// The time, and what to say when it has passed.
    pub(crate) fn limit(self) -> (Duration, Refusal) {
        match self {
            Self::KeepAlive(seconds) => {
                (Duration::from_millis(u64::from(seconds) * 1_500), Refusal::KeepAliveMissed(seconds))
            }
            Self::Idle(seconds) => (Duration::from_secs(seconds), Refusal::Idle(seconds)),
            Self::Endless => (Duration::MAX, Refusal::ConnectionLost),
        }
    }
}

pub(crate) async fn identify(
    gateway: Arc<Gateway>,
    connect: Connect,
    origin: Origin,
    now: Now,
) -> Result<Identity, Refusal> {
    let Connect { client_id, user_name, password, starts_clean, wants_session_kept, .. } = connect;
    let topic = String::from_utf8(user_name).unwrap_or_default();
    if !ApplicationRequest::is_meant(&client_id, &topic) {
        return gateway.sign_in(&client_id, &password, origin, now).await.map(Identity::Device);
    }
    // [MQTT-3.1.3-8]
    if client_id.is_empty() && wants_session_kept && connect.version == Version::V311 {
        return Err(Refusal::invalid("The client id", "must not be empty if the session is to be kept"));
    }
    let assigned = if client_id.is_empty() {
        Some(weirgate_gateway::new_secret()?.replace("wg_", "auto-"))
    } else {
        None
    };
    let client_id = assigned.clone().unwrap_or(client_id);
    let secret = String::from_utf8(password).unwrap_or_default();
    let request = ApplicationRequest { topic, secret, client_id, starts_clean, persists: wants_session_kept };
    let application = gateway.open_application(request, origin, now).await?;
    Ok(Identity::Application(Box::new(application), assigned))
}

/// Completes a device's CONNACK, and works out how long it may be silent.
pub(crate) fn welcome_device(
    session: &Session,
    version: Version,
    keep_alive: u16,
    welcome: &mut Welcome,
) -> Patience {
    session.with_limits(|limits| {
        if version == Version::V5 {
            welcome.limits = ANNOUNCED.map(|quota| (quota.to_string(), limits.get(quota).to_string())).into();
        }
        let idle = limits.get(Quota::MqttIdleTime);
        if keep_alive != 0 && u64::from(keep_alive) * 3 / 2 <= idle {
            return Patience::KeepAlive(keep_alive);
        }
        // An MQTT 5 client then pings often enough by itself.
        welcome.keep_alive = Some((idle / 3 * 2).clamp(1, u16::MAX.into()) as u16);
        Patience::Idle(idle)
    })
}
