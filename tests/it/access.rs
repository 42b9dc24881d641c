//! Operator tokens and their roles.

use crate::harness::*;

/// Google's five, each of which includes those before it, and then the narrow ones.
const ROLES: [&str; 8] = [
    "roles/cloudiot.viewer",
    "roles/cloudiot.deviceController",
    "roles/cloudiot.provisioner",
    "roles/cloudiot.editor",
    "roles/cloudiot.admin",
    "roles/pubsub.subscriber",
    "roles/monitoring.viewer",
    "roles/weirgate.limitChecker",
];

/// Each method, and an `x` for each of `ROLES` that may call it. No call here changes what another needs.
const METHODS: &str = r#"
    ...xx... POST   PROJECT/locations/local/registries {"id":"fleet"}
    xxxxx... GET    PROJECT/locations/local/registries
    xxxxx... GET    REGISTRY
    ...xx... PATCH  REGISTRY?updateMask=logLevel
    ...xx... DELETE REGISTRY
    ..xxx... POST   REGISTRY/devices {"id":"pump"}
    xxxxx... GET    REGISTRY/devices
    xxxxx... GET    REGISTRY/devices/pump
    ..xxx... PATCH  REGISTRY/devices/pump?updateMask=blocked
    ..xxx... DELETE REGISTRY/devices/nobody
    .xxxx... POST   REGISTRY/devices/pump:modifyCloudToDeviceConfig
    xxxxx... GET    REGISTRY/devices/pump/configVersions
    xxxxx... GET    REGISTRY/devices/pump/states
    .xxxx... POST   REGISTRY/devices/pump:sendCommandToDevice
    ..xxx... POST   REGISTRY:bindDeviceToGateway
    ..xxx... POST   REGISTRY:unbindDeviceFromGateway
    ....x... POST   REGISTRY:getIamPolicy
    ....x... POST   REGISTRY:setIamPolicy {"policy":{}}
    xxxxx... GET    REGISTRY/devices/pump/connection
    xxxxx... GET    REGISTRY/presenceConfig
    ...xx... PATCH  REGISTRY/presenceConfig
    ...xx... PUT    PROJECT/topics/events
    xxxxxx.. GET    PROJECT/topics
    xxxxxx.. GET    PROJECT/topics/events
    xxxxxx.. GET    PROJECT/topics/events/subscriptions
    xxxxxx.. GET    PROJECT/topics/events/storage
    ...xxx.. GET    PROJECT/topics/events:watch
    ...xx... DELETE PROJECT/topics/events
    ...xxx.. PUT    SUBSCRIPTION {"topic":"PROJECT/topics/events"}
    xxxxxx.. GET    PROJECT/subscriptions
    xxxxxx.. GET    SUBSCRIPTION
    xxxxxx.. GET    SUBSCRIPTION/backlog
    ...xxx.. DELETE PROJECT/subscriptions/nothing
    ...xx... POST   SUBSCRIPTION:modifyPushConfig
    ...xxx.. POST   SUBSCRIPTION:pull {"maxMessages":1,"returnImmediately":true}
    ...xxx.. POST   SUBSCRIPTION:acknowledge
    ...xxx.. POST   SUBSCRIPTION:modifyAckDeadline
    ...xxx.. POST   SUBSCRIPTION:seek {"time":"2020-01-01T00:00:00Z"}
    xxxxx.x. GET    PROJECT/quotas
    xxxxx.x. GET    PROJECT/quotas/event_bytes
    ....x... PATCH  PROJECT/quotas/events_per_project {"limit":5}
    xxxxx.x. GET    PROJECT/quotaRequests
    ....x... POST   PROJECT/quotaRequests {"quota":"events_per_project","limit":99999,"reason":"growth"}
    ........ POST   PROJECT/quotaRequests/1:grant
    ........ POST   PROJECT/quotaRequests/1:decline
    xxxxx.x. GET    PROJECT/limits
    ....x... POST   PROJECT/limits {"scope":"per_user","dimension":"bytes","window":"day","limit":5}
    xxxxx.x. GET    PROJECT/limits/limit-1
    ....x... PATCH  PROJECT/limits/limit-1
    ....x... DELETE PROJECT/limits/limit-99
    ...xx..x POST   PROJECT:checkLimits {"agent":"chat"}
    xxxxx.x. GET    PROJECT/settings
    ....x... PATCH  PROJECT/settings
    ....x... GET    PROJECT/tokens
    ....x... POST   PROJECT/tokens {"name":"another","role":"viewer"}
    ....x... DELETE PROJECT/tokens/nobody
    xxxxx... GET    PROJECT/activity
    xxxxx.x. GET    PROJECT/usage
    xxxxx.x. GET    PROJECT/topConsumers
"#;

#[tokio::test]
async fn every_method_with_every_role_in_its_own_project_and_in_another() {
    let server = Server::relaxed().await;
    server.device("pump").await;
    server.admin.limit("per_tenant", "requests", "day", 1_000).await;
    let methods = METHODS
        .replace("SUBSCRIPTION", &server.subscription("events").await)
        .replace("REGISTRY", REGISTRY)
        .replace("PROJECT", "projects/farm");
    let mut callers = Vec::new();
    for (index, role) in ROLES.into_iter().enumerate() {
        callers.push((Some(index), server.token_for(&format!("role-{index}"), role).await));
    }
    let outsider =
        server.admin.post("projects/other/tokens", json!({ "name": "role-4", "role": ROLES[4] })).await;
    callers.push((None, outsider.unwrap()["token"].as_str().unwrap().to_owned()));

    for line in methods.trim().lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let status = async |token: &str| {
            let request = server.admin.with_token(token).request(words[1].parse().unwrap(), words[2]);
            request.body(words[3..].concat()).send().await.unwrap().status().as_u16()
        };
        assert_eq!(status("wrong").await, 401, "{line}");
        for (role, token) in &callers {
            let is_allowed = role.is_some_and(|index| words[0].as_bytes()[index] == b'x');
            let status = status(token).await;
            assert!(
                if is_allowed { [200, 400, 404, 409].contains(&status) } else { status == 403 },
                "{line} {role:?}: {status}"
            );
        }
    }

    for (role, token) in &callers {
        let scrape = server.admin.with_token(token).request(Method::GET, "/metrics").send().await.unwrap();
        assert_eq!(
            scrape.text().await.unwrap().contains("project=\"farm\""),
            matches!(role, Some(0..=4 | 6))
        );
        let projects = server.admin.with_token(token).get("projects").await.unwrap();
        assert_eq!(list(&projects["projects"]).len(), 1);
    }
}

#[tokio::test]
async fn a_registrys_policy_grants_more_on_that_registry_alone() {
    let server = Server::start().await;
    let bot = server.admin.with_token(&server.token_for("bot", "roles/monitoring.viewer").await);
    let namesake =
        server.admin.post("projects/other/tokens", json!({ "name": "bot", "role": "admin" })).await;
    let namesake = server.admin.with_token(namesake.unwrap()["token"].as_str().unwrap());
    server.admin.post("projects/farm/locations/local/registries", json!({ "id": "fleet-2" })).await.unwrap();
    let bindings = json!([{ "role": "roles/cloudiot.provisioner", "members": ["serviceAccount:bot"] }]);
    let etag =
        server.admin.post(&format!("{REGISTRY}:getIamPolicy"), json!({})).await.unwrap()["etag"].take();
    let set = async || {
        let request = json!({ "policy": { "bindings": bindings, "etag": etag } });
        server.admin.post(&format!("{REGISTRY}:setIamPolicy"), request).await
    };
    assert_eq!(set().await.unwrap()["bindings"], bindings);
    assert_refused(set().await, "ABORTED", "etag");

    let device = json!({ "id": "pump" });
    assert_refused(
        namesake.post(&format!("{REGISTRY}/devices"), device.clone()).await,
        "PERMISSION_DENIED",
        "bot",
    );
    assert_refused(
        bot.post(&format!("{REGISTRY}-2/devices"), device.clone()).await,
        "PERMISSION_DENIED",
        "devices.create",
    );
    bot.post(&format!("{REGISTRY}/devices"), device).await.unwrap();
    let asked = json!({ "permissions": ["cloudiot.devices.create", "cloudiot.registries.delete"] });
    for (caller, held) in
        [(&bot, json!({ "permissions": ["cloudiot.devices.create"] })), (&namesake, json!({}))]
    {
        assert_eq!(
            caller.post(&format!("{REGISTRY}:testIamPermissions"), asked.clone()).await.unwrap(),
            held
        );
    }
    assert_eq!(server.entry("", "CreateDevice by bot").await["token"], "bot");
    assert_eq!(server.entry("status=DENIED", "lacks the permission").await["token"], "bot");
}

#[tokio::test]
async fn no_route_or_subscription_reaches_into_another_project() {
    let server = Server::start().await;
    let created =
        server.admin.post("projects/other/tokens", json!({ "name": "boss", "role": "admin" })).await;
    let outsider = server.admin.with_token(created.unwrap()["token"].as_str().unwrap());
    let topic = "projects/farm/topics/events";
    let registry = json!({ "id": "spy", "eventNotificationConfigs": [{ "pubsubTopicName": topic }] });
    assert_refused(
        outsider.post("projects/other/locations/x/registries", registry).await,
        "PERMISSION_DENIED",
        "farm",
    );
    let subscribed = outsider.put("projects/other/subscriptions/spy", json!({ "topic": topic })).await;
    assert_refused(subscribed, "PERMISSION_DENIED", "farm");
    assert_refused(outsider.get("projects/-/activity").await, "PERMISSION_DENIED", "boss");
    let device = server.device("pump").await;
    let history = outsider.get(&format!("projects/other/activity?agent={}", device.name)).await.unwrap();
    assert_eq!(history["entries"], json!([]));
}

const EVENTS: &str = "projects/farm/topics/events";

#[tokio::test]
async fn a_subscriber_deletes_only_the_subscriptions_that_it_made() {
    let mut server = Server::start().await;
    let owners = server.subscription("events").await;
    let secret = server.token_for("reader", "subscriber").await;
    let [first, second] = ["projects/farm/subscriptions/first", "projects/farm/subscriptions/second"];
    // A label is anyone's to set, and gives no right.
    let fields = json!({ "topic": EVENTS, "labels": { "mqtt_token": "other" } });
    for name in [first, second] {
        server.admin.with_token(&secret).put(name, fields.clone()).await.unwrap();
    }
    server.stop(rustix::process::Signal::TERM).await;

    let server = server.start_again().await;
    let reader = server.admin.with_token(&secret);
    let other = server.admin.with_token(&server.token_for("other", "subscriber").await);
    assert_refused(reader.delete(&owners).await, "PERMISSION_DENIED", "roles/cloudiot.editor");
    assert_refused(other.delete(first).await, "PERMISSION_DENIED", "did not make");
    reader.delete(first).await.unwrap();

    server.admin.delete("projects/farm/tokens/reader").await.unwrap();
    let namesake = server.admin.with_token(&server.token_for("reader", "subscriber").await);
    assert_refused(namesake.delete(second).await, "PERMISSION_DENIED", "did not make");
    let editor = server.admin.with_token(&server.token_for("editor", "editor").await);
    editor.delete(second).await.unwrap();
    editor.delete(&owners).await.unwrap();
}

#[tokio::test]
async fn an_mqtt_session_is_its_tokens_to_delete_and_its_id_cannot_be_taken() {
    let server = Server::start().await;
    let secret = server.token_for("reader", "subscriber").await;
    let other = server.admin.with_token(&server.token_for("other", "subscriber").await);
    let login = Login { keeps_session: true, ..Login::application(EVENTS, &secret, "app") };
    let _application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    let listed = server.admin.get("projects/farm/subscriptions").await.unwrap();
    let session = listed["subscriptions"][0]["name"].as_str().unwrap();

    assert_refused(other.delete(session).await, "PERMISSION_DENIED", "did not make");
    server.admin.with_token(&secret).delete(session).await.unwrap();
    assert_refused(other.put(session, json!({ "topic": EVENTS })).await, "INVALID_ARGUMENT", "MQTT session");
}

#[tokio::test]
async fn a_subscriber_seeks_back_anywhere_but_skips_only_its_own_backlog() {
    let server = Server::start().await;
    let owners = server.subscription("events").await;
    let reader = server.admin.with_token(&server.token_for("reader", "subscriber").await);
    let own = "projects/farm/subscriptions/own";
    reader.put(own, json!({ "topic": EVENTS })).await.unwrap();
    server.device("pump").await.http().await.publish(b"1").await.unwrap();
    let seek = async |name: &str, year: u32| {
        reader.post(&format!("{name}:seek"), json!({ "time": format!("{year}-01-01T00:00:00Z") })).await
    };

    assert_refused(seek(&owners, 2999).await, "PERMISSION_DENIED", "seek past");
    seek(own, 2999).await.unwrap();
    assert_eq!(reader.get(&format!("{own}/backlog")).await.unwrap()["messages"], 0);

    assert_eq!(payloads(&reader.drain("events").await), ["1"]);
    seek(&owners, 2999).await.unwrap();
    seek(&owners, 2020).await.unwrap();
    assert_eq!(payloads(&reader.drain("events").await), ["1"]);
}

#[tokio::test]
async fn sqlite_holds_no_tokens_secret() {
    let mut server = Server::start().await;
    let secret = server.token_for("reader", "roles/pubsub.subscriber").await;
    server.stop(rustix::process::Signal::TERM).await;
    let stored = std::fs::read(server.path("data/registry.sqlite")).unwrap();
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("reader") && !stored.contains(&secret[3..]));
}

#[tokio::test]
async fn a_token_outlasts_a_restart_and_its_revocation_ends_what_it_has_open() {
    let mut server = Server::start().await;
    let secret = server.token_for("reader", "roles/pubsub.subscriber").await;
    server.stop(rustix::process::Signal::TERM).await;

    let server = server.start_again().await;
    let (reader, topic) = (server.admin.with_token(&secret), "projects/farm/topics/events");
    let watch = reader.request(Method::GET, &format!("{topic}:watch")).send().await.unwrap();
    let login = Login { version: Version::V5, ..Login::application(topic, &secret, "app") };
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    server.admin.delete("projects/farm/tokens/reader").await.unwrap();
    assert_eq!(application.disconnect().await.0, 0x87);
    assert_eq!(within(watch.text()).await.unwrap().trim(), "");
    assert_refused(reader.get(topic).await, "UNAUTHENTICATED", "revoked");
}

#[tokio::test]
async fn resetting_the_owners_token_drops_the_old_one() {
    let server = Server::start().await;
    let printed = weirgate(server.folder.path()).args(["token", "--reset"]).output().await.unwrap().stdout;
    let new = server.admin.with_token(String::from_utf8(printed).unwrap().trim());
    eventually(async || new.get(REGISTRY).await.ok()).await;
    assert_refused(server.admin.get(REGISTRY).await, "UNAUTHENTICATED", "token");
}
