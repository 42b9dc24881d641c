//! Who gets in, what they may do, and what other sites and other people's text cannot do.

use super::operator::{Operator, Reply, between};
use super::{FLEET, PROJECT, PUMP};
use crate::harness::*;

#[tokio::test]
async fn a_stranger_gets_only_the_sign_in_page_and_comes_back_to_what_was_asked_for() {
    let server = Server::start().await;
    let stranger = Operator::stranger(&server);
    for path in ["/", "/ca.pem", PROJECT, &format!("{PUMP}/telemetry"), "/no-such-page"] {
        let reply = stranger.get(path).await;
        assert!(reply.location().starts_with("/sign-in") && reply.text.is_empty(), "{reply:?}");
    }
    let asked = stranger.get(&format!("{FLEET}?search=pu")).await;
    stranger.get(asked.location()).await.assert(200, "Operator token");
    let wrong = stranger.post(asked.location(), &[("token", "wg_wrong")]).await;
    wrong.assert(403, "wrong, or has been revoked");
    assert!(!wrong.headers.contains_key("set-cookie"));

    let token = [("token", server.token.as_str())];
    assert_eq!(stranger.post(asked.location(), &token).await.location(), format!("{FLEET}?search=pu"));
    for next in ["//example.invalid", "https://example.invalid/", "/projects/%0D%0Ax:%20y"] {
        assert_eq!(stranger.post(&format!("/sign-in?next={next}"), &token).await.location(), "/");
    }
}

#[tokio::test]
async fn the_cookie_is_hidden_from_scripts_holds_no_token_and_opens_no_api() {
    let server = Server::start().await;
    let token = [("token", server.token.as_str())];
    let plain = Operator::stranger(&server).post("/sign-in", &token).await;
    assert!(plain.cookie().contains("; HttpOnly; SameSite=Lax"), "{plain:?}");
    assert!(!plain.cookie().contains(&server.token) && !plain.cookie().contains("Secure"), "{plain:?}");

    let ca = std::fs::read_to_string(server.path("data/certs/ca.pem")).unwrap();
    let over_tls = Operator::at(format!("https://127.0.0.1:{}", server.admin_port), &ca);
    assert!(over_tls.post("/sign-in", &token).await.cookie().contains("; Secure"));

    let owner = Operator::owner(&server).await;
    assert_eq!(owner.page("/ca.pem").await, ca);
    assert_eq!(owner.get("/v1/projects").await.status, 401);
    assert!(!server.log().contains(owner.cookie.split_once('=').unwrap().1));
}

#[tokio::test]
async fn every_reply_carries_a_policy_that_allows_nothing_inline_or_from_outside() {
    let server = Server::start().await;
    let owner = Operator::owner(&server).await;
    for reply in [
        owner.get(PROJECT).await,
        owner.get("/no-such-page").await,
        Operator::stranger(&server).get("/sign-in").await,
    ] {
        let policy = reply.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        assert!(!policy.contains("unsafe") && !policy.contains("http") && !policy.contains('*'));
        assert_eq!(reply.headers["cache-control"], "no-store");
        Operator::stranger(&server)
            .get(between(&reply.text, "<script src=\"", "\""))
            .await
            .assert(200, "use strict");
    }
}

#[tokio::test]
async fn a_form_from_another_origin_does_nothing() {
    let server = Server::start().await;
    let (pump, owner) = (server.device("pump").await, Operator::owner(&server).await);
    let other_port = format!("http://127.0.0.1:{}", server.mqtt.port);
    let sources: [&[(&str, &str)]; 6] = [
        &[],
        &[("origin", "https://example.invalid")],
        &[("origin", "null")],
        &[("origin", &other_port)],
        &[("sec-fetch-site", "cross-site"), ("origin", &owner.origin)],
        &[("sec-fetch-site", "same-site")],
    ];
    for headers in sources {
        for path in [PUMP, "/sign-in", "/sign-out"] {
            let form = owner.form(path, &[("operation", "delete-device"), ("token", &server.token)]);
            let form = headers.iter().fold(form, |form, (name, value)| form.header(*name, *value));
            Reply::to(form).await.assert(403, "not sent from the console");
        }
    }
    owner.page(&format!("{PUMP}?operation=delete-device")).await;
    assert_eq!(owner.get("/sign-out").await.status, 404);
    server.admin.get(&pump.name).await.unwrap();

    let ours = owner.form(PUMP, &[("operation", "delete-device")]).header("sec-fetch-site", "same-origin");
    assert_eq!(Reply::to(ours).await.location(), FLEET);
    assert_refused(server.admin.get(&pump.name).await, "NOT_FOUND", "pump");
}

#[tokio::test]
async fn signing_out_and_revoking_each_end_the_session_and_its_stream() {
    let server = Server::start().await;
    server.device("pump").await;
    let (owner, editor) = (Operator::owner(&server).await, Operator::with_role(&server, "editor").await);
    let (mut owners, mut editors) = (owner.watch(PUMP).await, editor.watch(PUMP).await);

    owner.submit(&format!("{PROJECT}/tokens"), "revoke-token", &[("target", "editor")]).await;
    assert_eq!(within(editors.chunk()).await.unwrap(), None);
    assert!(editor.get(PUMP).await.location().starts_with("/sign-in"));

    assert!(owner.post("/sign-out", &[]).await.cookie().contains("Max-Age=0"));
    assert_eq!(within(owners.chunk()).await.unwrap(), None);
    assert!(owner.get(PUMP).await.location().starts_with("/sign-in"));
}

#[tokio::test]
async fn a_token_that_signs_in_over_and_over_pushes_out_only_its_own_sessions() {
    let server = Server::start().await;
    let (owner, token) = (Operator::owner(&server).await, server.token_for("busy", "viewer").await);
    let stranger = Operator::stranger(&server);
    let first = stranger.clone().signed_in(&token).await;
    for _ in 0..32 {
        assert_eq!(first.get(FLEET).await.status, 200);
        stranger.clone().signed_in(&token).await;
    }
    assert_eq!((first.get(FLEET).await.status, owner.get(FLEET).await.status), (303, 200));
}

#[tokio::test]
async fn each_role_is_offered_only_the_pages_and_forms_that_it_may_use() {
    let server = Server::start().await;
    server.device("pump").await.http().await.publish(b"1").await.unwrap();
    server.subscription("events").await;
    let forms =
        ["explain-jwt", "send-command", "block", "create-registry", "delete-subscription", "add-limit"];
    let roles: [(&str, &[usize]); 7] = [
        ("viewer", &[0]),
        ("deviceController", &[0, 1]),
        ("provisioner", &[0, 1, 2]),
        ("editor", &[0, 1, 2, 3, 4]),
        ("admin", &[0, 1, 2, 3, 4, 5]),
        ("subscriber", &[]),
        ("roles/monitoring.viewer", &[]),
    ];
    for (role, expected) in roles {
        let pages = Operator::with_role(&server, role).await.crawl().await;
        let is_offered =
            |form: &str| pages.values().any(|page| page.contains(&format!("data-operation=\"{form}\"")));
        assert_eq!(Vec::from_iter((0..forms.len()).filter(|&at| is_offered(forms[at]))), expected, "{role}");
    }
    let refused = server.admin.get("projects/farm/activity?status=DENIED").await.unwrap();
    assert_eq!(list(&refused["entries"]), Vec::<Value>::new());
    Operator::with_role(&server, "limitChecker").await.get("/").await.assert(403, "for the API alone");
}

#[tokio::test]
async fn a_subscriber_is_offered_the_deletion_of_its_own_subscriptions_alone() {
    let server = Server::start().await;
    let owners = server.subscription("events").await;
    let subscriber = Operator::with_role(&server, "subscriber").await;
    let path = format!("{PROJECT}/subscriptions");
    let fields = [("id", "mine"), ("topic", "projects/farm/topics/events")];
    let page = subscriber.submit(&path, "create-subscription", &fields).await;
    assert!(page.contains("Delete mine?") && !page.contains("Delete events-sub?"), "{page}");

    let form = [("operation", "delete-subscription"), ("target", "events-sub")];
    subscriber.post(&path, &form).await.assert(403, "did not make this subscription");
    server.admin.get(&owners).await.unwrap();
    subscriber.submit(&path, "delete-subscription", &[("target", "mine")]).await;
}

#[tokio::test]
async fn what_a_role_is_not_offered_is_refused_too_and_recorded() {
    let server = Server::start().await;
    let (pump, viewer) = (server.device("pump").await, Operator::with_role(&server, "viewer").await);
    viewer.post(PUMP, &[("operation", "block")]).await.assert(403, "cloudiot.devices.update");
    viewer.get(&format!("{PUMP}/telemetry")).await.assert(403, "pubsub.subscriptions.consume");
    viewer.get(&format!("{PROJECT}/tokens")).await.assert(403, "weirgate.tokens.update");
    viewer.get(&format!("{PROJECT}/activity?strangers=1")).await.assert(403, "weirgate.activity.list");
    viewer.get("/projects/other").await.assert(403, "lacks the permission");
    assert_ne!(server.admin.get(&pump.name).await.unwrap()["blocked"], true);
    assert_eq!(server.entry("status=DENIED", "cloudiot.devices.update").await["token"], "viewer");

    let policy = json!({ "bindings": [{ "role": "roles/cloudiot.provisioner", "members": ["serviceAccount:viewer"] }] });
    server.admin.post(&format!("{REGISTRY}:setIamPolicy"), json!({ "policy": policy })).await.unwrap();
    assert!(viewer.submit(PUMP, "block", &[]).await.contains("Unblock"));
}

#[tokio::test]
async fn ids_metadata_payloads_and_names_stay_text_on_every_page() {
    const MARKUP: &str = "\"'></textarea></title><img src=x>";
    let server = Server::start().await;
    let fields = json!({ "metadata": { "note": MARKUP }, "config": { "binaryData": base64(MARKUP) } });
    let pump = server.device_with("pump", DeviceKey::new_es256().unwrap(), fields).await;
    server.device("a%2Fb+c~").await;
    let mut mqtt = pump.mqtt5().await;
    mqtt.publish_acknowledged("/devices/pump/state", MARKUP.as_bytes()).await;
    mqtt.exchange(&mqtt.version.publish_as(Some(MARKUP), "/devices/pump/events", Some(1), b"1")).await;
    mqtt.exchange(&mqtt.version.publish(MARKUP, Some(2), b"1")).await;
    assert!(Client::sign_in(&server.mqtt, &Login::device(MARKUP, "x")).await.is_err());
    let limit =
        json!({ "scope": "per_user", "agent": MARKUP, "dimension": "tokens", "window": "day", "limit": 5 });
    server.admin.post("projects/farm/limits", limit).await.unwrap();
    for tokens in [5, 1] {
        let check = json!({ "agent": MARKUP, "user": MARKUP, "tokens": tokens });
        assert_eq!(server.admin.post("projects/farm:checkLimits", check).await.is_ok(), tokens == 5);
    }
    let owner = Operator::owner(&server).await;
    let increase = [("quota", "events_per_project"), ("limit", "70000"), ("reason", MARKUP)];
    owner.submit(&format!("{PROJECT}/tenant/requests"), "request-increase", &increase).await;

    let mut pages = owner.crawl().await;
    let jwt = pump.key.jwt(MARKUP, unix_now(), 60);
    pages.insert("jwt".into(), owner.submit(PUMP, "explain-jwt", &[("jwt", &jwt)]).await);
    pages.insert(
        "refusal".into(),
        owner.post(FLEET, &[("operation", "create-device"), ("id", MARKUP)]).await.text,
    );
    pages.insert("search".into(), owner.page(&format!("{FLEET}?search={MARKUP}")).await);
    pages.insert("project".into(), owner.get("/projects/%3Cimg%20src=x%3E").await.text);
    assert_eq!(pages.iter().find(|(_, page)| page.contains("<img src=x")), None);
    let in_project = ["", "/agents", "/activity", "/activity?strangers=1", "/tenant", "/tenant/requests"];
    let others =
        [PUMP, &format!("{PUMP}/config"), &format!("{PUMP}/limits"), "jwt", "refusal", "search", "project"];
    for path in in_project.map(|path| format!("{PROJECT}{path}")).into_iter().chain(others.map(String::from))
    {
        assert!(pages[&path].contains("&lt;img src=x&gt;"), "{path}");
    }
    assert!(pages[&format!("{FLEET}/devices/a%252Fb%2Bc%7E")].contains("<h1>a%2Fb+c~</h1>"));
}
