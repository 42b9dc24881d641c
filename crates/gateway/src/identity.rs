//! Who signed in, and for which device they may act.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use weirgate_auth::{PublicKey, Rules, Token, Validity};
use weirgate_registry::{AuthMethod, UnixMicros};

use crate::activity::EventType;
use crate::device::{DeviceState, LiveDevice};
use crate::project::token_rules;
use crate::{DeviceName, Gateway, Now, Refusal, RelayFault};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Bridge {
    Mqtt,
    Http,
}

impl fmt::Display for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Mqtt { "MQTT" } else { "HTTP" })
    }
}

/// Where a device came in.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub bridge: Bridge,
    pub address: IpAddr,
}

/// A device that has proved who it is. Only [`Gateway::sign_in`] makes one.
#[derive(Clone)]
pub struct Agent {
    pub(crate) device: Arc<LiveDevice>,
    pub(crate) proof: Proof,
    pub(crate) origin: Origin,
}

/// Which key signed a token, and for how long that token holds.
#[derive(Clone)]
pub(crate) struct Proof {
    key: Arc<PublicKey>,
    pub(crate) validity: Validity,
}

/// A device that something is done for: the agent itself, or one behind a gateway.
#[derive(Clone)]
pub(crate) struct Actor {
    pub(crate) device: Arc<LiveDevice>,
    /// From the device's own token, if it showed one.
    pub(crate) proof: Option<Proof>,
    pub(crate) gateway: Option<Arc<LiveDevice>>,
    pub(crate) origin: Origin,
}

impl Agent {
    pub(crate) fn for_itself(self) -> Actor {
        Actor { device: self.device, proof: Some(self.proof), gateway: None, origin: self.origin }
    }
}

impl Gateway {
    /// Checks a device's JWT. A failure charges no quota and disturbs no session; its true cause
    /// goes to the activity history, and the caller learns less.
    pub async fn sign_in(
        &self,
        name: &str,
        token: &[u8],
        origin: Origin,
        now: Now,
    ) -> Result<Agent, Refusal> {
        let Some(parsed) = DeviceName::parse(name) else {
            let refusal = Refusal::NotADeviceName(Refusal::quote(name));
            self.turn_away(origin, &refusal, now);
            return Err(refusal);
        };
        let device = self.find_device(parsed).await?;
        let verified = self.verify(parsed, device.as_ref(), token, origin, now);
        let agent = verified.map_err(|refusal| {
            let event = if origin.bridge == Bridge::Mqtt { EventType::Connect } else { EventType::Request };
            self.record_failed_sign_in(Some(parsed), device.as_deref(), event, origin, &refusal, now);
            conceal(refusal)
        })?;
        if origin.bridge == Bridge::Mqtt && self.cluster.is_some() {
            Box::pin(self.lease_for_session(&agent.device, true)).await?;
        }
        Ok(agent)
    }

    /// Records why a connection ended before it named a device.
    pub fn turn_away(&self, origin: Origin, refusal: &Refusal, now: Now) {
        self.record_failed_sign_in(None, None, EventType::Connect, origin, refusal, now);
    }

    pub(crate) fn verify(
        &self,
        name: DeviceName<'_>,
        device: Option<&Arc<LiveDevice>>,
        token: &[u8],
        origin: Origin,
        now: Now,
    ) -> Result<Agent, Refusal> {
        let Some(device) = device else {
            // Faults of form come first, as they do for a device that exists.
            let project = self.directory.project(name.project);
            let rules = project.map_or_else(
                || token_rules(&self.options.quotas),
                |it| token_rules(&it.policy.load().limits),
            );
            Token::parse(token)?.check_claims(name.project, rules, now.unix_seconds())?;
            let has_registry = self.directory.registry(name.registry).is_some();
            return Err(Refusal::Unknown(if has_registry { "device" } else { "registry" }));
        };
        let agent = |proof| Agent { device: device.clone(), proof, origin };

        if origin.bridge == Bridge::Http {
            let state = device.state.lock();
            if let Some((remembered, proof)) = state.http.as_ref().and_then(|http| http.token.as_ref())
                && verify_slices_are_equal(remembered, token).is_ok()
                && device.check_standing(&state, Some(proof), origin.bridge, now).is_ok()
            {
                return Ok(agent(proof.clone()));
            }
        }
        let proof = device.prove(token, now)?;
        let mut state = device.state.lock();
        device.check_standing(&state, Some(&proof), origin.bridge, now)?;
        if origin.bridge == Bridge::Http {
            state.http.get_or_insert_default().token = Some((token.into(), proof.clone()));
        }
        Ok(agent(proof))
    }
}

/// What someone who has not signed in may know of why.
pub(crate) fn conceal(refusal: Refusal) -> Refusal {
    use Refusal::*;
    match refusal {
        Unknown(_) | NoUsableKey(_) | WrongKey | DerSignature | Blocked | Deleted | KeyRevoked => NotAccepted,
        other => other,
    }
}

impl LiveDevice {
    pub(crate) fn token_rules(&self) -> Rules {
        token_rules(&self.registry.project.policy.load().limits)
    }

    pub(crate) fn prove(&self, token: &[u8], now: Now) -> Result<Proof, Refusal> {
        let token = Token::parse(token)?;
        token.check_claims(&self.registry.project.id, self.token_rules(), now.unix_seconds())?;
        Ok(Proof { key: self.signer_of(&token, now)?, validity: token.validity })
    }

    /// The one of its keys that signed `token`.
    pub(crate) fn signer_of(&self, token: &Token<'_>, now: Now) -> Result<Arc<PublicKey>, Refusal> {
        let fits = |key: &&Arc<PublicKey>| key.algorithm == token.algorithm;
        // Copied, so that the lock is not held while signatures are checked.
        let keys: Vec<_> = self.state.lock().profile.unexpired_keys(now).filter(fits).cloned().collect();
        if keys.is_empty() {
            return Err(Refusal::NoUsableKey(token.algorithm));
        }
        match keys.into_iter().find(|key| token.is_signed_by(key)) {
            Some(key) => Ok(key),
            None if token.has_der_signature() => Err(Refusal::DerSignature),
            None => Err(Refusal::WrongKey),
        }
    }

    /// When the token runs out, or the key that signed it.
    pub(crate) fn expiry_of(&self, proof: &Proof) -> UnixMicros {
        let of_token =
            proof.validity.last_second(self.token_rules()).saturating_add(1).saturating_mul(1_000_000);
        let state = self.state.lock();
        let copies = state.profile.keys.iter().filter(|(key, _)| *key == proof.key);
        copies.map(|(_, expires)| expires.unwrap_or(of_token)).max().unwrap_or(of_token).min(of_token)
    }

    /// Whether the device may use `bridge` now, on the strength of an earlier proof.
    pub(crate) fn check_standing(
        &self,
        state: &DeviceState,
        proof: Option<&Proof>,
        bridge: Bridge,
        now: Now,
    ) -> Result<(), Refusal> {
        if state.deleted {
            return Err(Refusal::Deleted);
        }
        if state.profile.blocked {
            return Err(Refusal::Blocked);
        }
        if let Some(proof) = proof {
            proof.validity.check(self.token_rules(), now.unix_seconds())?;
            if !state.profile.unexpired_keys(now).any(|key| *key == proof.key) {
                return Err(Refusal::KeyRevoked);
            }
        }
        let routes = self.registry.routes.load();
        let is_disabled = if bridge == Bridge::Mqtt {
            routes.settings.mqtt_disabled
        } else {
            routes.settings.http_disabled
        };
        if is_disabled { Err(Refusal::BridgeDisabled(bridge)) } else { Ok(()) }
    }

    /// How devices behind this one prove themselves.
    pub(crate) fn auth_method(&self) -> Result<AuthMethod, RelayFault> {
        if !self.is_gateway {
            return Err(RelayFault::NotAGateway);
        }
        self.state.lock().profile.auth_method.ok_or(RelayFault::NoAuthMethod)
    }
}

impl Actor {
    /// `device`, as this gateway acts for it without the device's token.
    pub(crate) fn relaying(&self, device: Arc<LiveDevice>) -> Self {
        Self { device, proof: None, gateway: Some(self.device.clone()), origin: self.origin }
    }

    /// Whether the device is bound to the gateway that acts for it.
    pub(crate) fn is_bound(&self) -> bool {
        let Some(gateway) = &self.gateway else { return false };
        self.device.state.lock().gateways.contains(&gateway.num_id)
    }

    /// Whose credential the request came in on.
    pub(crate) fn agent(&self) -> &Arc<LiveDevice> {
        match &self.gateway {
            Some(gateway) if self.origin.bridge == Bridge::Mqtt || self.proof.is_none() => gateway,
            _ => &self.device,
        }
    }

    /// Whether it may go on, as things stand now.
    pub(crate) fn check(&self, now: Now) -> Result<(), Refusal> {
        let method = self.gateway.as_ref().map(|gateway| gateway.auth_method()).transpose()?;
        let state = self.device.state.lock();
        if let Some((gateway, method)) = self.gateway.as_ref().zip(method) {
            // HTTP has no attach, so there a binding always stands in for it.
            let needs_binding = method != AuthMethod::DeviceToken || self.origin.bridge == Bridge::Http;
            if needs_binding && !state.gateways.contains(&gateway.num_id) {
                return Err(RelayFault::NotBound.into());
            }
            if self.device.is_gateway {
                return Err(RelayFault::Nested.into());
            }
            if method != AuthMethod::Association && self.proof.is_none() {
                return Err(RelayFault::DeviceTokenNeeded.into());
            }
        }
        self.device.check_standing(&state, self.proof.as_ref(), self.origin.bridge, now)
    }
}
