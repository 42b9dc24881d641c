//! What going over a rate does, and to whom.

use weirgate_gateway::Reason;
use weirgate_gateway::quota::Quota;

use super::{MILLISECOND, Rig, SECOND, Wire};
use crate::harness::*;

fn numbers(range: std::ops::Range<u16>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

#[tokio::test]
async fn the_101st_message_in_a_second_closes_the_connection_after_the_100_acknowledgements() {
    let rig = Rig::start().await;
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.send_events("pump", 0..101);
    wire.expect_acknowledgements(0..100).await;
    assert_eq!(wire.next().await, None);
    assert_eq!(payloads(&rig.admin.drain("events").await), numbers(0..100));
    let entry = rig.admin.entry(&format!("device={}&status=DENIED", device_name("pump")), "Slow down").await;
    assert_eq!(
        (&entry["quota"], &entry["reason"]),
        (&json!("mqtt_messages_per_connection"), &json!("rate_limit_exceeded"))
    );
}

#[tokio::test]
async fn devices_at_exactly_their_limits_stay_up_through_jitter() {
    let (rig, mut random) = (Rig::start().await, fastrand::Rng::with_seed(1));
    for (id, leaf, gap, count) in [("pump", "events", 10, 1_000), ("tank", "state", 1_000, 300)] {
        let (mut wire, start) = (rig.connect(id, Version::V5).await, rig.clock.now().instant);
        for number in 0..count {
            let arrival = start + MILLISECOND * (number * gap + random.u32(..=50));
            wire.pass(arrival.since(rig.clock.now().instant));
            wire.publish(&format!("/devices/{id}/{leaf}"), b"").await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_devices_limit_follows_it_across_bridges_connections_and_names() {
    let rig = Rig::start().await;
    let num_id = rig.create("pump", json!({})).await.unwrap()["numId"].as_str().unwrap().to_owned();
    rig.post_state("pump", b"").await.unwrap();
    assert_refused(rig.post_state(&num_id, b"").await, "RESOURCE_EXHAUSTED", "only once every 1s");
    let login = Login { version: Version::V5, ..Login::device(&device_name(&num_id), &rig.jwt()) };
    let refused = Wire::sign_in(&rig, &login).await.unwrap().publish("/devices/pump/state", b"").await;
    assert!(refused.unwrap_err().contains("state_updates_per_device"));
    assert_eq!(Wire::sign_in(&rig, &rig.login("pump", Version::V311).await).await.err().unwrap(), "0x03 ");
}

#[tokio::test]
async fn the_one_of_three_stacked_limits_that_fired_is_named_with_an_honest_retry_time() {
    let rig = Rig::start().await;
    rig.device("pump").await;
    rig.admin.limit("per_tenant", "requests", "second", 50).await;
    let id = rig.admin.limit("per_agent", "tokens", "minute", 5).await;
    rig.admin.limit("per_user", "bytes", "day", 1_000).await;
    rig.post_event("pump", &[0; 17]).await.unwrap();
    rig.clock.advance(SECOND * 48);
    let Err(AdminError::Refused { http_status: 429, error, .. }) = rig.post_event("pump", b"x").await else {
        panic!("it was not refused with 429")
    };
    let metadata = json!({
        "quota": id, "scope": "per_agent", "dimension": "tokens", "window": "minute", "limit": "5", "retry_after": "12",
    });
    let details = json!([
        { "@type": "type.googleapis.com/google.rpc.ErrorInfo", "domain": "weirgate", "reason": "RATE_LIMIT_EXCEEDED", "metadata": metadata },
        { "@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12s" },
    ]);
    assert_eq!(error["details"], details);
    rig.clock.advance(SECOND * 12);
    rig.post_event("pump", b"x").await.unwrap();
}

#[tokio::test]
async fn a_noisy_device_spends_nothing_of_the_project_and_every_message_is_counted() {
    let rig = Rig::start().await;
    rig.admin.limit("per_tenant", "requests", "second", 100).await;
    rig.admin.limit("per_agent", "requests", "second", 10).await;
    rig.device("noisy").await;
    let (mut quiet, mut accepted) = (rig.connect("quiet", Version::V5).await, 0);
    for number in 0..1_000 {
        accepted += u64::from(rig.post_event("noisy", b"").await.is_ok());
        if number % 500 == 499 {
            quiet.publish("/devices/quiet/events", b"").await.unwrap();
        }
        quiet.pass(MILLISECOND * 2);
    }
    assert!((20..=30).contains(&accepted), "{accepted}");
    let metrics = rig.admin.metrics().await;
    let labels = r#"project="farm",bridge="http""#;
    for line in [
        format!("weirgate_messages_received_total{{{labels}}} 1000\n"),
        format!("weirgate_messages_accepted_total{{{labels}}} {accepted}\n"),
        format!(
            "weirgate_messages_refused_total{{{labels},reason=\"rate_limit_exceeded\"}} {}\n",
            1_000 - accepted
        ),
    ] {
        assert!(metrics.contains(&line), "{line}");
    }
}

#[tokio::test]
async fn a_throttled_backlog_is_stored_whole_in_order_at_the_limits_pace() {
    let rig = Rig::start().await;
    let quota = "projects/farm/quotas/mqtt_messages_per_connection";
    rig.admin.patch(quota, json!({ "action": "throttle" })).await.unwrap();
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.send_events("pump", 0..1_000);
    for second in 1..=10 {
        assert_eq!(rig.admitted(), second * 100);
        wire.pass(SECOND);
    }
    wire.expect_acknowledgements(0..1_000).await;
    assert_eq!(payloads(&rig.admin.drain("events").await), numbers(0..1_000));
}

#[tokio::test]
async fn an_observing_limit_lets_through_and_records() {
    let rig = Rig::start().await;
    rig.admin
        .patch("projects/farm/quotas/state_updates_per_device", json!({ "action": "observe" }))
        .await
        .unwrap();
    rig.device("pump").await;
    for _ in 0..3 {
        rig.post_state("pump", b"").await.unwrap();
    }
    assert_eq!(rig.admin.entry("status=OBSERVED", "state_updates_per_device").await["count"], 2);
}

#[tokio::test]
async fn a_project_over_its_limit_makes_devices_wait_and_take_turns_while_pings_are_answered() {
    let rig = Rig::with_quotas(&[(Quota::EventsPerProject, 4)]).await;
    let login = Login { keep_alive: 10, ..rig.login("pump", Version::V311).await };
    let (mut pump, mut tank) =
        (Wire::sign_in(&rig, &login).await.unwrap(), rig.connect("tank", Version::V311).await);
    pump.send_events("pump", 0..10);
    pump.expect_acknowledgements(0..4).await;
    tank.send_events("tank", 0..10);
    assert_refused(rig.post_event("tank", b"").await, "RESOURCE_EXHAUSTED", "events_per_project");
    rig.post_state("tank", b"another quota").await.unwrap();
    for _ in 0..11 {
        pump.pass(SECOND * 5);
        pump.send(&mqtt::PING);
        assert_eq!(pump.ready(), Some(Packet::Pong));
    }
    pump.pass(SECOND * 5);
    for _ in 0..4 {
        tank.send(&[]);
        pump.send(&[]);
    }
    assert_eq!(rig.admitted(), 8);
    pump.expect_acknowledgements(4..6).await;
    tank.expect_acknowledgements(0..2).await;
}

#[tokio::test]
async fn a_user_over_a_limit_fails_alone_and_the_agent_stays() {
    let rig = Rig::start().await;
    let id = rig.admin.limit("per_user", "requests", "minute", 1).await;
    let mut wire = rig.connect("kiosk", Version::V5).await;
    let mut publish = async |user| {
        wire.ask(&Version::V5.publish_as(Some(user), "/devices/kiosk/events", Some(1), b"")).await
    };
    publish("first").await.unwrap();
    assert!(publish("first").await.unwrap_err().starts_with(&format!("0x97 Limit {id}")));
    publish("second").await.unwrap();
    assert_eq!(rig.counters().traffic[0].refused[Reason::RateLimitExceeded as usize], 1);
}

#[tokio::test]
async fn a_changed_limit_reaches_a_live_connection_and_keeps_its_usage() {
    let rig = Rig::start().await;
    let id = rig.admin.limit("per_agent", "requests", "hour", 100).await;
    let mut wire = rig.connect("pump", Version::V5).await;
    wire.send_events("pump", 0..3);
    wire.expect_acknowledgements(0..3).await;
    rig.admin.patch(&format!("projects/farm/limits/{id}"), json!({ "limit": 4 })).await.unwrap();
    wire.publish("/devices/pump/events", b"").await.unwrap();
    assert!(wire.publish("/devices/pump/events", b"").await.unwrap_err().contains(&id));
}

#[tokio::test]
async fn hour_and_day_usage_outlasts_a_crash_and_still_slides() {
    let rig = Rig::start().await;
    let id = rig.admin.limit("per_user", "tokens", "day", 1_000).await;
    let check = async |rig: &Rig, tokens: u64| {
        rig.admin
            .post("projects/farm:checkLimits", json!({ "agent": "chat", "user": "u1", "tokens": tokens }))
            .await
    };
    check(&rig, 900).await.unwrap();
    rig.gateway.write_long_usage().await.unwrap();
    rig.clock.advance(SECOND * 3_600);
    let rig = rig.after_power_cut().await;
    assert_refused(check(&rig, 101).await, "RESOURCE_EXHAUSTED", &id);
    check(&rig, 100).await.unwrap();
    rig.clock.advance(SECOND * 23 * 3_600);
    check(&rig, 900).await.unwrap();
    assert_refused(check(&rig, 1_001).await, "RESOURCE_EXHAUSTED", "waiting will not help");
}

#[tokio::test]
async fn usage_covers_the_last_24_hours() {
    let rig = Rig::start().await;
    rig.device("pump").await;
    let path = format!("projects/farm/usage?agent={}", device_name("pump"));
    for (hours, bytes, total) in [(0, 10, 10), (12, 20, 30), (13, 40, 60)] {
        rig.clock.advance(SECOND * 3_600 * hours);
        rig.post_event("pump", &vec![0; bytes]).await.unwrap();
        assert_eq!(rig.admin.get(&path).await.unwrap()["bytes"], total);
    }
}

#[tokio::test]
async fn reading_usage_cuts_no_peak_and_is_exact_among_many_agents() {
    let rig = Rig::start().await;
    let check = async |agent: &str| {
        rig.admin.post("projects/farm:checkLimits", json!({ "agent": agent })).await.unwrap()
    };
    for _ in 0..3 {
        check("polled").await;
        for _ in 0..2 {
            rig.admin.get("projects/farm/topConsumers").await.unwrap();
        }
    }
    for number in 0..150 {
        check(&format!("other-{number}")).await;
    }
    check("polled").await;
    let usage = rig.admin.get("projects/farm/usage?agent=polled").await.unwrap();
    assert_eq!(json!([usage["requests"], usage["periods"][0]["peakMinute"]["requests"]]), json!([4, 4]));
}

#[tokio::test]
async fn no_flood_pushes_out_another_history() {
    let rig = Rig::start().await;
    let mut victim = rig.connect("victim", Version::V5).await;
    victim.publish("/devices/victim/wrong", b"").await.unwrap_err();
    let forged = DeviceKey::new_es256().unwrap().jwt("farm", rig.unix_now(), 86_400);
    for number in 0..120 {
        rig.connect("noisy", Version::V5).await.publish("/devices/noisy/wrong", b"").await.unwrap_err();
        for id in ["victim", &format!("made-up-{number}")] {
            assert!(Wire::sign_in(&rig, &Login::device(&device_name(id), &forged)).await.is_err());
        }
        rig.clock.advance(SECOND * 61);
        rig.admin.get("projects/farm/activity?pageSize=1").await.unwrap();
    }
    rig.admin.entry(&format!("device={}", device_name("victim")), "/devices/victim/wrong").await;
    let noisy = format!("projects/farm/activity?pageSize=500&device={}", device_name("noisy"));
    assert!((50..200).contains(&list(&rig.admin.get(&noisy).await.unwrap()["entries"]).len()));
}
