//! Data that an earlier version stored opens whole.
//!
//! Each folder in `tests/data` was written by `fill`, and `replies.json` holds what the API said of it
//! then. After a change of format, add one with `WRITE_DATA_FOLDER=tests/data/format-N`.

use std::path::Path;

use super::{Rig, SECOND};
use crate::harness::*;

const READS: &str = "REGISTRY REGISTRY/presenceConfig REGISTRY/devices?fieldMask=* REGISTRY/devices/pump/configVersions
    REGISTRY/devices/pump/states REGISTRY/devices?gatewayListOptions.associationsGatewayId=hub PROJECT/topics
    PROJECT/subscriptions PROJECT/limits PROJECT/quotas/events_per_project PROJECT/quotaRequests PROJECT/settings
    PROJECT/tokens PROJECT/activity PROJECT/usage PROJECT/topConsumers";

async fn fill(rig: &Rig) {
    let (admin, pump) = (&rig.admin, device_name("pump"));
    let fields = json!({ "metadata": { "site": "north" }, "logLevel": "DEBUG", "config": { "binaryData": base64("one") } });
    rig.create("pump", fields).await.unwrap();
    rig.create("hub", gateway_fields("ASSOCIATION_ONLY")).await.unwrap();
    bind(admin, "hub", "pump").await.unwrap();
    let policy =
        json!({ "bindings": [{ "role": "roles/cloudiot.editor", "members": ["serviceAccount:bot"] }] });
    for (path, body) in [
        (format!("{pump}:modifyCloudToDeviceConfig"), json!({ "binaryData": base64("two") })),
        (format!("{REGISTRY}:setIamPolicy"), json!({ "policy": policy })),
        ("projects/farm/tokens".into(), json!({ "name": "bot", "role": "viewer" })),
        (
            "projects/farm/quotaRequests".into(),
            json!({ "quota": "events_per_project", "limit": 70_000, "reason": "growth" }),
        ),
        ("projects/farm/quotaRequests/1:grant".into(), json!({})),
    ] {
        admin.post(&path, body).await.unwrap();
    }
    let presence = json!({ "pubsubTopicName": "projects/farm/topics/presence" });
    admin.patch(&format!("{REGISTRY}/presenceConfig"), presence).await.unwrap();
    admin.limit("per_user", "tokens", "day", 100).await;
    admin
        .post("projects/farm:checkLimits", json!({ "agent": "chat", "user": "u1", "tokens": 100 }))
        .await
        .unwrap();

    let mut wire = rig.connect("pump", Version::V311).await;
    for leaf in ["events", "events/a/b", "events", "state"] {
        wire.pass(SECOND);
        wire.publish(&format!("/devices/pump/{leaf}"), leaf.as_bytes()).await.unwrap();
    }
    wire.publish("/wrong", b"").await.unwrap_err();
    let subscription = admin.subscription("events").await;
    let middle = json!({ "ackIds": [admin.pull(&subscription).await[1]["ackId"]] });
    admin.post(&format!("{subscription}:acknowledge"), middle).await.unwrap();
}

async fn replies(folder: &Path) -> Value {
    let (rig, mut replies) = (Rig::on_copy_of(folder).await, json!({}));
    for read in READS.split_whitespace() {
        replies[read] = rig
            .admin
            .get(&read.replace("REGISTRY", REGISTRY).replace("PROJECT", "projects/farm"))
            .await
            .unwrap();
    }
    replies["policy"] = rig.admin.post(&format!("{REGISTRY}:getIamPolicy"), json!({})).await.unwrap();
    for topic in ["events", "presence"] {
        replies[topic] = rig.admin.drain(topic).await.into();
    }
    let one_more =
        rig.admin.post("projects/farm:checkLimits", json!({ "agent": "chat", "user": "u1", "tokens": 1 }));
    assert_refused(one_more.await, "RESOURCE_EXHAUSTED", "100 tokens per day");
    replies
}

/// A later version may add fields.
fn assert_holds(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, then)| assert_holds(&now[name], then, &format!("{path}.{name}")))
        }
        Value::Array(items) if list(now).len() == items.len() => {
            list(now).iter().zip(items).for_each(|(now, then)| assert_holds(now, then, path))
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[tokio::test]
async fn every_stored_format_opens_whole() {
    if let Some(folder) = std::env::var_os("WRITE_DATA_FOLDER") {
        let (rig, folder) = (Rig::on_disk_of(4 << 20).await, Path::new(&folder));
        fill(&rig).await;
        rig.close_into(folder).await;
        std::fs::write(folder.join("replies.json"), format!("{:#}\n", replies(folder).await)).unwrap();
    }
    let folders =
        Vec::from_iter(std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data")).unwrap());
    assert!(!folders.is_empty());
    for folder in folders.into_iter().map(|entry| entry.unwrap().path()) {
        let then: Value = std::fs::read_to_string(folder.join("replies.json")).unwrap().parse().unwrap();
        assert_eq!([list(&then["events"]).len(), list(&then["presence"]).len()], [2, 2]);
        assert_holds(&replies(&folder).await, &then, &folder.to_string_lossy());
    }
}
