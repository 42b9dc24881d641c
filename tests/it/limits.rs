//! Who may change which limit, and what the API shows of usage.

use crate::harness::*;

#[tokio::test]
async fn a_projects_admin_may_lower_and_ask_and_only_the_owner_may_raise() {
    let server = Server::start().await;
    let boss = server.admin.with_token(&server.token_for("boss", "admin").await);
    let quota = "projects/farm/quotas/events_per_project";
    assert_eq!(boss.patch(quota, json!({ "limit": 10, "action": "throttle" })).await.unwrap()["limit"], 10);
    boss.patch(quota, json!({ "limit": 60_000 })).await.unwrap();
    assert_refused(
        boss.patch(quota, json!({ "limit": 60_001 })).await,
        "PERMISSION_DENIED",
        "Ask for an increase",
    );
    assert_refused(boss.patch(quota, json!({ "action": "observe" })).await, "PERMISSION_DENIED", "owner");
    let fixed = server.admin.patch("projects/farm/quotas/event_bytes", json!({ "limit": 262_145 })).await;
    assert_refused(fixed, "INVALID_ARGUMENT", "cannot be raised through the API");

    for (decision, state, limit) in [("decline", "DECLINED", 60_000), ("grant", "GRANTED", 90_000)] {
        let request = json!({ "quota": "events_per_project", "limit": 90_000, "reason": "harvest" });
        let name = boss.post("projects/farm/quotaRequests", request).await.unwrap()["name"].take();
        let path = format!("{}:{decision}", name.as_str().unwrap());
        assert_eq!(server.admin.post(&path, json!({})).await.unwrap()["state"], state);
        assert_eq!(boss.get(quota).await.unwrap()["limit"], limit);
    }
    assert_eq!(server.admin.get("projects/other/quotas/events_per_project").await.unwrap()["limit"], 60_000);

    let owners =
        format!("projects/farm/limits/{}", server.admin.limit("per_agent", "bytes", "hour", 100).await);
    for looser in [json!({ "limit": 101 }), json!({ "window": "minute" }), json!({ "action": "observe" })] {
        assert_refused(boss.patch(&owners, looser).await, "PERMISSION_DENIED", "loosen");
    }
    assert_refused(boss.delete(&owners).await, "PERMISSION_DENIED", "owner");
    boss.patch(&owners, json!({ "limit": 50 })).await.unwrap();
}

#[tokio::test]
async fn users_and_agents_are_limited_and_ranked_on_the_bridge_and_through_check_limits() {
    let mut server = Server::start().await;
    let device = server.device("kiosk").await;
    server.admin.limit("per_user", "tokens", "day", 10).await;
    let only_chat = json!({ "scope": "per_agent", "agent": "chat", "dimension": "requests", "window": "hour", "limit": 2 });
    server.admin.post("projects/farm/limits", only_chat).await.unwrap();
    let (mut http, eight_tokens) = (device.http().await, HttpDevice::event_body(&[0; 29]));
    for (user, status) in [("u1", 200), ("u1", 429), ("u2", 200), ("", 200), ("", 429)] {
        let header = format!("X-RenLayer-User: {user}\r\n");
        assert_eq!(
            http.call("POST", ":publishEvent", &header, eight_tokens.as_bytes()).await.unwrap().status,
            status
        );
    }
    let check = async |server: &Server, agent: &str, user: &str, tokens: u64| {
        server
            .admin
            .post("projects/farm:checkLimits", json!({ "agent": agent, "user": user, "tokens": tokens }))
            .await
    };
    assert_eq!(check(&server, "chat", "u1", 2).await.unwrap(), json!({}));
    check(&server, "chat", "u3", 1).await.unwrap();
    assert_refused(
        check(&server, "chat", "u3", 1).await,
        "RESOURCE_EXHAUSTED",
        "2 requests per hour per agent",
    );
    assert_eq!(server.entry("agent=chat", "per hour").await["user"], "u3");

    server.stop(rustix::process::Signal::TERM).await;
    let server = server.start_again().await;
    assert_refused(
        check(&server, "search", "u1", 1).await,
        "RESOURCE_EXHAUSTED",
        "10 tokens per day per user",
    );
    let top = server.admin.get("projects/farm/topConsumers?by=tokens&count=2").await.unwrap();
    let ranked = |kind: &str| {
        Value::from_iter(list(&top[format!("{kind}s")]).iter().map(|it| json!([it[kind], it["tokens"]])))
    };
    assert_eq!(ranked("agent"), json!([[device.name, 24], ["chat", 3]]));
    assert_eq!(ranked("user"), json!([["u1", 10], ["u2", 8]]));
    let tenant = server.admin.get("projects/farm/usage").await.unwrap();
    assert_eq!([&tenant["requests"], &tenant["tokens"], &tenant["denied"]], [5, 27, 4]);
}

#[tokio::test]
async fn refusals_are_recorded_at_every_log_level_and_the_history_is_paged() {
    let server = Server::start().await;
    for (level, expected) in [
        ("NONE", "DISCONNECT ADMIN"),
        ("INFO", "DISCONNECT CONNECT ADMIN"),
        ("DEBUG", "DISCONNECT PUBLISH CONNECT ADMIN"),
    ] {
        let device =
            server.device_with(level, DeviceKey::new_es256().unwrap(), json!({ "logLevel": level })).await;
        let mut client = device.mqtt().await;
        client.publish_acknowledged(&format!("/devices/{level}/events"), b"").await;
        assert_eq!(client.exchange(&client.version.publish("/wrong", None, b"")).await, None);
        let (mut events, mut token) = (Vec::new(), Some(String::new()));
        while let Some(page_token) = token {
            let path =
                format!("projects/farm/activity?device={}&pageSize=1&pageToken={page_token}", device.name);
            let page = server.admin.get(&path).await.unwrap();
            events.push(page["entries"][0]["eventType"].as_str().unwrap().to_owned());
            token = page["nextPageToken"].as_str().map(str::to_owned);
        }
        assert_eq!(events.join(" "), expected);
    }
}
