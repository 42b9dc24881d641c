//! What the demo's project holds at the start.

use anyhow::Result;
use bytes::Bytes;
use weirgate_gateway::quota::{Action, Dimension, Quota, Scope, Window};
use weirgate_gateway::registry::Role;
use weirgate_gateway::{DevicePatch, NewCredential, NewLimit, NewSubscription, QuotaPatch, RegistryPatch};

use super::devices::{BLOCKED, Group, NOISY, PUMP_STATIONS, PUMPS, RIVER_GAUGES, pump_id};
use super::{ASSISTANT, Demo, PROJECT};

pub(super) const LIVE_SUBSCRIPTION: &str = "projects/demo/subscriptions/dashboard";
pub(super) const NOISY_PER_MINUTE: u64 = 120;
pub(super) const USER_TOKENS_PER_MINUTE: u64 = 15_000;

impl Demo {
    pub(super) async fn create_project(&self) -> Result<()> {
        let Self { gateway, owner, .. } = self;
        for (parent, id) in
            [PUMP_STATIONS, RIVER_GAUGES].iter().filter_map(|name| name.split_once("/registries/"))
        {
            gateway.create_registry(owner, parent, id, RegistryPatch::default()).await?;
        }
        for id in (0..PUMPS).map(pump_id) {
            self.create_device(PUMP_STATIONS, &id, "Takes configs and commands, and reports its state.")
                .await?;
            let config = Bytes::from(r#"{"target_rpm":1450}"#);
            gateway.modify_config(owner, &format!("{PUMP_STATIONS}/devices/{id}"), 0, config).await?;
        }
        for Group { plan, behaviour } in self.groups() {
            for id in &plan.ids {
                self.create_device(&plan.registry, id, behaviour).await?;
            }
        }
        for name in [LIVE_SUBSCRIPTION, "projects/demo/subscriptions/archive"] {
            let topic = "projects/demo/topics/events".into();
            gateway
                .create_subscription(
                    owner,
                    NewSubscription { name: name.into(), topic, ..Default::default() },
                )
                .await?;
        }
        self.set_limits().await?;

        gateway.create_token(owner, PROJECT, "dashboard", Role::Subscriber).await?;
        gateway.create_token(owner, PROJECT, "model-proxy", Role::LimitChecker).await?;
        let admin =
            gateway.operator(&gateway.create_token(owner, PROJECT, "operations", Role::Admin).await?.1)?;
        let reason = "The south basin adds 60 gauges next month.";
        gateway.request_increase(&admin, PROJECT, Quota::MqttConnectionsPerProject, 100, reason).await?;
        Ok(())
    }

    async fn create_device(&self, registry: &str, id: &str, behaviour: &str) -> Result<()> {
        let patch = DevicePatch {
            credentials: Some(vec![NewCredential {
                format: None,
                pem: self.key.public_pem.clone(),
                expires: None,
            }]),
            blocked: Some(id == BLOCKED),
            metadata: Some([("demo".into(), behaviour.into())].into()),
            ..DevicePatch::default()
        };
        self.gateway.create_device(&self.owner, registry, id, patch, Bytes::new()).await?;
        Ok(())
    }

    async fn set_limits(&self) -> Result<()> {
        let noisy = format!("{PUMP_STATIONS}/devices/{NOISY}");
        let limits = [
            (Scope::Agent, Some(noisy.as_str()), NOISY_PER_MINUTE, Dimension::Requests, Window::Minute),
            (Scope::User, Some(ASSISTANT), USER_TOKENS_PER_MINUTE, Dimension::Tokens, Window::Minute),
            (Scope::Agent, Some(ASSISTANT), 120, Dimension::Requests, Window::Minute),
            (Scope::Tenant, None, 60_000, Dimension::Tokens, Window::Minute),
        ];
        for (scope, agent, limit, dimension, window) in limits {
            let new = NewLimit {
                scope,
                agent: agent.map(String::from),
                dimension,
                window,
                limit,
                action: Action::Deny,
            };
            self.gateway.create_limit(&self.owner, PROJECT, new).await?;
        }
        // Lowered, so that this small fleet comes near them.
        let lowered = [
            (Quota::MqttConnectionsPerProject, 40),
            (Quota::DevicesPerProject, 100),
            (Quota::EventsPerProject, 2_500),
        ];
        for (quota, limit) in lowered {
            self.gateway
                .update_quota(&self.owner, PROJECT, quota, QuotaPatch { limit: Some(limit), action: None })
                .await?;
        }
        Ok(())
    }
}
