//! What the pages say, and what their forms do.

use super::operator::{Operator, between};
use super::{FLEET, PROJECT, PUMP};
use crate::harness::*;

#[tokio::test]
async fn an_empty_install_leads_to_a_first_device_that_can_connect() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), "").unwrap();
    let server = Server::in_folder(folder).await;
    let (owner, key) = (Operator::owner(&server).await, DeviceKey::new_es256().unwrap());
    assert_eq!(owner.get("/").await.location(), "/welcome");
    owner.sees("/welcome", &["Connect your first device", "openssl ecparam"]).await;

    let fields = |pem| {
        [("project", "farm"), ("location", "local"), ("registry", "fleet"), ("id", "pump"), ("key", pem)]
    };
    owner.post("/welcome", &fields(&key.private_pem)).await.assert(400, "is a private key");
    let page = owner.submit("/welcome", "first-device", &fields(&key.public_pem)).await;
    assert!(
        page.contains("Never connected") && page.contains(&format!("-p {} ", server.mqtt.port)),
        "{page}"
    );

    let login = Login::device(between(&page, "DEVICE=", "\n"), &key.jwt("farm", unix_now(), 60));
    let mut mqtt = Client::sign_in(&server.mqtt, &login).await.unwrap();
    owner.sees(PUMP, &["Online."]).await;
    mqtt.send(&mqtt::DISCONNECT).await.unwrap();
    owner.sees(PUMP, &["Offline", "The client disconnected."]).await;
}

#[tokio::test]
async fn devices_are_paged_and_found_by_the_start_of_an_id_or_by_number() {
    let server = Server::start().await;
    let (pump, owner) = (server.device("pump").await, Operator::owner(&server).await);
    owner
        .submit(
            &format!("{PROJECT}/registries"),
            "create-registry",
            &[("id", "spares"), ("location", "shed")],
        )
        .await;
    let spares = format!("{PROJECT}/locations/shed/registries/spares");
    for number in 0..51 {
        owner.submit(&spares, "create-device", &[("id", &format!("spare-{number:02}"))]).await;
    }
    let first = owner.page(&spares).await;
    assert!(
        first.contains(">spare-49<") && !first.contains(">spare-50<") && first.contains("?after=spare-49")
    );
    owner.sees(&format!("{spares}?after=spare-49"), &[">spare-50<", "First page"]).await;

    for wanted in ["pu", &pump.num_id, &pump.name] {
        let found = owner.page(&format!("{PROJECT}/registries?search={wanted}")).await;
        assert!(found.contains(">pump<") && !found.contains(">spare-00<"), "{found}");
    }
    owner.sees(&format!("{FLEET}?search=spare"), &["No device matches"]).await;
    owner.post(&spares, &[("operation", "delete-registry")]).await.assert(400, "still has 51 devices");
    owner.get(&format!("{FLEET}/devices/absent")).await.assert(404, "does not exist");
}

#[tokio::test]
async fn blocking_a_device_drops_it_and_the_overview_shows_policy_apart_from_quota() {
    let server = Server::start().await;
    let (pump, meter) = (server.device("pump").await, server.device("meter").await);
    let (owner, mut mqtt) = (Operator::owner(&server).await, pump.mqtt().await);
    owner.submit(PUMP, "block", &[]).await;
    assert_eq!(mqtt.next().await, None);
    owner.sees(PUMP, &["Disconnected", "The device is blocked."]).await;
    assert_eq!(meter.http().await.publish(&[0; 300_000]).await.unwrap().status, 429);

    let overview = owner.page(PROJECT).await;
    let [quota, policy] =
        ["Over a quota", "Against policy"].map(|title| between(&overview, title, "</section>"));
    assert!(
        quota.contains(">meter<") && quota.contains("event_bytes") && !quota.contains(">pump<"),
        "{quota}"
    );
    assert!(policy.contains(">pump<") && !policy.contains(">meter<"), "{policy}");
}

#[tokio::test]
async fn keys_are_added_and_removed_and_a_pasted_jwt_is_explained() {
    let server = Server::with_config("[quotas]\nupdates_per_device = 100").await;
    let (pump, owner) = (server.device("pump").await, Operator::owner(&server).await);
    let (keys, second) = (format!("{PUMP}/keys"), DeviceKey::new_es256().unwrap());
    let explain = async |jwt: &str| owner.submit(&keys, "explain-jwt", &[("jwt", jwt)]).await;
    assert!(explain(&pump.jwt()).await.contains("would be accepted."));
    assert!(explain("not a token").await.contains("three parts"));
    let all_wrong = explain(&second.jwt("other", 0, 3_600)).await;
    for fault in
        ["would be refused", "`aud` claim", "years behind", "keys signed this JWT", "1970-01-01 01:00:00"]
    {
        assert!(all_wrong.contains(fault), "no {fault} in {all_wrong}");
    }

    let page =
        owner.submit(&keys, "add-key", &[("key", &second.public_pem), ("expires", "2999-01-31")]).await;
    owner.submit(&keys, "remove-key", &[("target", between(&page, "name=\"target\" value=\"", "\""))]).await;
    assert!(explain(&pump.jwt()).await.contains("would be refused"));
    assert!(explain(&second.jwt("farm", unix_now(), 60)).await.contains("would be accepted."));
    let stored = server.admin.get(&pump.name).await.unwrap();
    assert_eq!(stored["credentials"][0]["expirationTime"], "2999-01-31T00:00:00Z");
    let refused = server.admin.get("projects/farm/activity?status=DENIED").await.unwrap();
    assert_eq!(list(&refused["entries"]), Vec::<Value>::new());

    owner.submit(FLEET, "save-registry", &[("mqtt", "on")]).await;
    assert!(explain(&second.jwt("farm", unix_now(), 60)).await.contains("but not over HTTP"));
}

#[tokio::test]
async fn a_config_and_a_command_reach_the_device() {
    let server = Server::start().await;
    let (pump, owner) = (server.device("pump").await, Operator::owner(&server).await);
    let command =
        [("operation", "send-command"), ("data", "AP8="), ("encoding", "base64"), ("subfolder", "valve")];
    owner.post(PUMP, &command).await.assert(400, "is not connected");

    let mut mqtt = pump.mqtt().await;
    mqtt.subscribe("/devices/pump/commands/#", 0).await;
    owner.post(PUMP, &command).await.assert(200, "was delivered");
    let received = mqtt.message().await;
    assert_eq!((&*received.topic, &*received.payload), ("/devices/pump/commands/valve", &b"\x00\xff"[..]));

    let (tab, config) =
        (format!("{PUMP}/config"), [("operation", "send-config"), ("target", "1"), ("data", " a\r\nb")]);
    assert_eq!(owner.post(&tab, &config).await.location(), tab);
    owner.post(&tab, &config).await.assert(400, "the current version is 2");
    mqtt.subscribe("/devices/pump/config", 1).await;
    let received = mqtt.message().await;
    assert_eq!(received.payload, " a\nb");
    mqtt.send(&mqtt::puback(received.id.unwrap())).await.unwrap();
    mqtt.publish_acknowledged("/devices/pump/state", b"\x00\xff").await;
    owner.sees(&tab, &["Version 2", "Acknowledged", ">AP8=<"]).await;
}

#[tokio::test]
async fn live_telemetry_holds_one_devices_events_from_every_topic_and_consumes_none() {
    let server = Server::start().await;
    let routes = json!({ "eventNotificationConfigs": [{ "subfolderMatches": "alarm", "pubsubTopicName": "projects/farm/topics/alarms" }] });
    server.admin.patch(&format!("{REGISTRY}?updateMask=eventNotificationConfigs"), routes).await.unwrap();
    let (mut pump, mut other) =
        (server.device("pump").await.mqtt().await, server.device("other").await.mqtt().await);
    let mut stream = Operator::owner(&server).await.watch(PUMP).await;
    other.publish_acknowledged("/devices/other/events", b"not ours").await;
    for (topic, payload, about) in
        [("events", "a\n\ndata: b", "10 B"), ("events/alarm", "hot", "alarm · 3 B")]
    {
        pump.publish_acknowledged(&format!("/devices/pump/{topic}"), payload.as_bytes()).await;
        let chunk = within(stream.chunk()).await.unwrap().unwrap();
        let event: Value = serde_json::from_slice(chunk.strip_prefix(b"data: ").unwrap()).unwrap();
        assert_eq!((&event["payload"], &event["about"]), (&json!(payload), &json!(about)));
    }
    assert_eq!(server.drain("events").await.len(), 2);
}

#[tokio::test]
async fn a_limit_on_an_agents_users_is_added_charted_changed_and_deleted() {
    let server = Server::start().await;
    let (owner, tab) = (Operator::owner(&server).await, format!("{PROJECT}/agents?agent=chat"));
    let check = async |user: &str, tokens: u64| {
        server
            .admin
            .post("projects/farm:checkLimits", json!({ "agent": "chat", "user": user, "tokens": tokens }))
            .await
    };
    let limit = |amount| {
        [
            ("target", "1"),
            ("scope", "per_user"),
            ("dimension", "tokens"),
            ("window", "day"),
            ("action", "deny"),
            ("limit", amount),
        ]
    };
    owner.submit(&tab, "add-limit", &limit("1000")).await;
    owner.sees(&format!("{PROJECT}/agents"), &[">chat<"]).await;
    for (user, tokens) in [("light", 5), ("light", 5), ("heavy", 900)] {
        check(user, tokens).await.unwrap();
    }
    assert_refused(check("heavy", 200).await, "RESOURCE_EXHAUSTED", "limit-1");
    owner.sees(&tab, &["900 / 1,000", ": 900 tokens</title>", ": 1 refusal</title>"]).await;
    owner.sees(&format!("{tab}&user=light"), &["10 / 1,000"]).await;
    owner.sees(&format!("{tab}&tab=history"), &["limit-1 exceeded"]).await;

    let admin = Operator::with_role(&server, "admin").await;
    admin
        .post(&tab, &[&limit("2000")[..], &[("operation", "edit-limit")]].concat())
        .await
        .assert(403, "Only the owner");
    assert!(owner.submit(&tab, "edit-limit", &limit("2000")).await.contains("900 / 2,000"));
    owner
        .post(&tab, &[&limit("-1")[..], &[("operation", "edit-limit")]].concat())
        .await
        .assert(400, "whole number");
    assert!(owner.submit(&tab, "delete-limit", &[("target", "1")]).await.contains("No custom limits"));
}

#[tokio::test]
async fn an_admin_lowers_a_quota_or_asks_for_more_and_the_owner_decides() {
    let server = Server::start().await;
    let (owner, admin) = (Operator::owner(&server).await, Operator::with_role(&server, "admin").await);
    let (quotas, requests) = (format!("{PROJECT}/tenant/quotas"), format!("{PROJECT}/tenant/requests"));
    let in_force = async || {
        let quota = server.admin.get("projects/farm/quotas/events_per_project").await.unwrap();
        json!([quota["limit"], quota["action"]])
    };
    let edit = |quota, limit| {
        [("operation", "edit-quota"), ("target", quota), ("limit", limit), ("action", "throttle")]
    };
    assert_eq!(admin.post(&quotas, &edit("events_per_project", "100")).await.status, 303);
    assert_eq!(in_force().await, json!([100, "throttle"]));
    admin.post(&quotas, &edit("events_per_project", "70000")).await.assert(403, "Ask for an increase");
    owner.post(&quotas, &edit("http_events_per_device", "7000")).await.assert(400, "cannot be raised");

    for limit in ["90000", "70000"] {
        let fields = [("quota", "events_per_project"), ("limit", limit), ("reason", "A second site")];
        assert!(admin.submit(&requests, "request-increase", &fields).await.contains("Waiting"));
    }
    admin.post(&requests, &[("operation", "grant"), ("target", "1")]).await.assert(403, "Only the owner");
    assert!(owner.submit(&requests, "decline", &[("target", "1")]).await.contains("Declined"));
    assert!(owner.submit(&requests, "grant", &[("target", "2")]).await.contains("Granted"));
    assert_eq!(in_force().await, json!([70_000, "throttle"]));
}

#[tokio::test]
async fn a_backlog_is_shown_and_every_page_warns_while_it_fills_the_storage_cap() {
    let server = Server::start().await;
    let (pump, owner) = (server.device("pump").await, Operator::owner(&server).await);
    let (list, general) = (format!("{PROJECT}/subscriptions"), format!("{PROJECT}/tenant/general"));
    owner
        .submit(&list, "create-subscription", &[("id", "slow"), ("topic", "projects/farm/topics/events")])
        .await;
    let mut http = pump.http().await;
    for _ in 0..3 {
        http.publish(&[0; 1_000]).await.unwrap();
    }
    owner.sees(&list, &[">slow<", "<td class=\"number\">3</td>"]).await;

    owner.submit(&general, "set-storage-cap", &[("cap", "1000")]).await;
    for path in [PROJECT, PUMP, &list] {
        owner.sees(path, &["reached its cap on stored bytes"]).await;
    }
    owner.submit(&general, "set-storage-cap", &[("cap", "0")]).await;
    eventually(async || (!owner.page(PUMP).await.contains("reached its cap")).then_some(())).await;
    assert!(
        owner.submit(&list, "delete-subscription", &[("target", "slow")]).await.contains("No subscriptions")
    );
}

#[tokio::test]
async fn a_new_tokens_secret_is_shown_once() {
    let server = Server::start().await;
    let (owner, tokens) = (Operator::owner(&server).await, format!("{PROJECT}/tokens"));
    let page =
        owner.submit(&tokens, "create-token", &[("name", "reader"), ("role", "roles/cloudiot.viewer")]).await;
    let secret = between(&page, "<pre>", "</pre>");
    server.admin.with_token(secret).get(REGISTRY).await.unwrap();
    let again = owner.page(&tokens).await;
    assert!(again.contains(">reader<") && !again.contains(secret));
}
