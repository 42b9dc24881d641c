use weirgate_client::Admin;

use super::*;

pub(crate) fn device_name(id: &str) -> String {
    format!("{REGISTRY}/devices/{id}")
}

pub(crate) fn gateway_fields(auth_method: &str) -> Value {
    json!({ "gatewayConfig": { "gatewayType": "GATEWAY", "gatewayAuthMethod": auth_method } })
}

pub(crate) async fn bind(admin: &Admin, gateway: &str, device: &str) -> Result<Value, AdminError> {
    admin
        .post(&format!("{REGISTRY}:bindDeviceToGateway"), json!({ "gatewayId": gateway, "deviceId": device }))
        .await
}

/// Calls on the project `farm` that a test expects to work.
pub(crate) trait AdminExt {
    /// Makes sure of the subscription `TOPIC-sub`, and gives its name.
    async fn subscription(&self, topic: &str) -> String;
    /// Leases what a subscription has ready.
    async fn pull(&self, subscription: &str) -> Vec<Value>;
    /// Pulls and acknowledges all that a topic holds now.
    async fn drain(&self, topic: &str) -> Vec<Value>;
    /// The newest activity entry that fits `query` and whose message holds `naming`. The query `-`
    /// looks among the entries that belong to no project.
    async fn entry(&self, query: &str, naming: &str) -> Value;
    /// Adds a custom limit, and gives its id.
    async fn limit(&self, scope: &str, dimension: &str, window: &str, limit: u64) -> String;
    async fn metrics(&self) -> String;
}

impl AdminExt for Admin {
    async fn subscription(&self, topic: &str) -> String {
        let name = format!("projects/farm/subscriptions/{topic}-sub");
        if let Err(error) = self.put(&name, json!({ "topic": format!("projects/farm/topics/{topic}") })).await
        {
            assert_eq!(error.status(), "ALREADY_EXISTS", "{error}");
        }
        name
    }

    async fn pull(&self, subscription: &str) -> Vec<Value> {
        let request = json!({ "maxMessages": 5000, "returnImmediately": true });
        list(&self.post(&format!("{subscription}:pull"), request).await.unwrap()["receivedMessages"])
    }

    async fn drain(&self, topic: &str) -> Vec<Value> {
        let (subscription, mut messages) = (self.subscription(topic).await, Vec::new());
        loop {
            let received = self.pull(&subscription).await;
            if received.is_empty() {
                return messages;
            }
            let ids: Vec<_> = received.iter().map(|it| &it["ackId"]).collect();
            self.post(&format!("{subscription}:acknowledge"), json!({ "ackIds": ids })).await.unwrap();
            messages.extend(received.into_iter().map(|mut it| it["message"].take()));
        }
    }

    async fn entry(&self, query: &str, naming: &str) -> Value {
        let path = match query {
            "-" => "projects/-/activity".to_owned(),
            _ => format!("projects/farm/activity?{query}"),
        };
        let is_it = |entry: &Value| entry["message"].as_str().unwrap().contains(naming);
        eventually(async || list(&self.get(&path).await.unwrap()["entries"]).into_iter().find(is_it)).await
    }

    async fn limit(&self, scope: &str, dimension: &str, window: &str, limit: u64) -> String {
        let fields = json!({ "scope": scope, "dimension": dimension, "window": window, "limit": limit });
        self.post("projects/farm/limits", fields).await.unwrap()["id"].as_str().unwrap().to_owned()
    }

    async fn metrics(&self) -> String {
        Self::send(self.request(Method::GET, "/metrics")).await.unwrap().text().await.unwrap()
    }
}
