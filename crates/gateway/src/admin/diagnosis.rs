//! Looking into one device: what it sends, and why its JWT fails.

use std::sync::Arc;

use weirgate_auth::{Algorithm, Token, TokenError, Validity};
use weirgate_topics::Subscription;

use super::no_such_device;
use crate::device::LiveDevice;
use crate::{Bridge, Caller, DeviceName, Gateway, Permission, Refusal};

/// The steps of a sign-in, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenCheck {
    Form,
    Audience,
    Times,
    Signature,
    /// The device is not blocked, and its registry takes this bridge.
    Standing(Bridge),
}

/// Unlike a sign-in, this goes on past the first fault.
#[derive(Clone, Debug)]
pub struct TokenReport {
    /// The algorithm, audience and times. `None` if the token cannot be read.
    pub claims: Option<(Algorithm, String, Validity)>,
    pub checks: Vec<(TokenCheck, Result<(), Refusal>)>,
}

impl Gateway {
    /// What a sign-in with `token` would find. The device and its history are left as they are.
    pub async fn explain_token(
        &self,
        caller: &Caller,
        name: &str,
        token: &[u8],
    ) -> Result<TokenReport, Refusal> {
        let (device, now) = (self.device_to_read(caller, name).await?, self.clock.now());
        let token = match Token::parse(token) {
            Ok(token) => token,
            Err(fault) => {
                return Ok(TokenReport { claims: None, checks: vec![(TokenCheck::Form, Err(fault.into()))] });
            }
        };
        let (rules, seconds) = (device.token_rules(), now.unix_seconds());
        let audience = match token.check_claims(&device.registry.project.id, rules, seconds) {
            Err(fault @ TokenError::Audience) => Err(fault.into()),
            _ => Ok(()),
        };
        let mut checks = vec![
            (TokenCheck::Form, Ok(())),
            (TokenCheck::Audience, audience),
            (TokenCheck::Times, token.validity.check(rules, seconds).map_err(Refusal::from)),
            (TokenCheck::Signature, device.signer_of(&token, now).map(drop)),
        ];
        let standing = |bridge| device.check_standing(&device.state.lock(), None, bridge, now);
        checks.extend(
            [Bridge::Mqtt, Bridge::Http].map(|bridge| (TokenCheck::Standing(bridge), standing(bridge))),
        );
        Ok(TokenReport { claims: Some((token.algorithm, token.audience, token.validity)), checks })
    }

    /// The device's `numId`, and a [`watch`](Self::watch) on each topic that its events can go to.
    /// The watches hold other devices' messages too.
    pub async fn watch_device(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<(u64, Vec<Arc<Subscription>>), Refusal> {
        let device = self.device_to_read(caller, name).await?;
        let topics = device.registry.routes.load().event_topics();
        let watches = topics.iter().map(|topic| self.watch(caller, &topic.settings.name));
        Ok((device.num_id, futures_util::future::try_join_all(watches).await?))
    }

    async fn device_to_read(&self, caller: &Caller, name: &str) -> Result<Arc<LiveDevice>, Refusal> {
        let name = DeviceName::of_field("name", name)?;
        let registry = self.registry_to_read(caller, Permission::GetDevice, "name", name.registry).await?;
        self.find_device(name).await?.ok_or_else(|| no_such_device(&registry, name.device))
    }
}
