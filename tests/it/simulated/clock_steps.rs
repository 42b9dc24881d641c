//! A wall clock that is wrong deletes nothing, and what the registry fails to take is written later.

use sqlx::{AnyConnection, Connection as _, Executor as _};

use super::rig::START;
use super::{Rig, SECOND};
use crate::harness::*;

const DAY: i64 = 86_400;

async fn keep_up(rig: &Rig) {
    rig.gateway.tidy_topics().await.unwrap();
    rig.gateway.write_long_usage().await.unwrap();
    rig.gateway.sweep().await.unwrap();
    rig.gateway.prune().await.unwrap();
}

async fn requests_today(rig: &Rig) -> Value {
    rig.admin.get("projects/farm/usage").await.unwrap()["requests"].take()
}

async fn has_activity(rig: &Rig) -> bool {
    let entries = list(&rig.admin.get("projects/farm/activity").await.unwrap()["entries"]);
    entries.iter().any(|entry| entry["method"] == "CreateDevice")
}

#[tokio::test]
async fn a_jump_of_a_year_deletes_no_message_activity_or_usage() {
    let rig = Rig::start().await;
    // Long enough that every kind of pruning is at work.
    for _ in 0..32 {
        rig.clock.advance(SECOND * 86_400);
        keep_up(&rig).await;
    }
    rig.device("pump").await;
    rig.admin.subscription("events").await;
    rig.admin.limit("per_agent", "requests", "day", 1).await;
    rig.post_event("pump", b"unread").await.unwrap();
    assert!(has_activity(&rig).await);
    keep_up(&rig).await;

    let right = rig.unix_now();
    rig.clock.set_wall_clock(right + 365 * DAY);
    for _ in 0..3 {
        rig.clock.advance(SECOND);
        keep_up(&rig).await;
    }
    rig.clock.set_wall_clock(right + 3);

    let rig = rig.after_power_cut().await;
    assert_eq!(payloads(&rig.admin.drain("events").await), ["unread"]);
    assert!(has_activity(&rig).await);
    assert_eq!(requests_today(&rig).await, 1);
    assert_refused(rig.post_event("pump", b"").await, "RESOURCE_EXHAUSTED", "per day");
}

#[tokio::test]
async fn an_outage_ages_nothing_and_running_time_adds_up_across_starts() {
    let mut rig = Rig::start().await;
    rig.device("pump").await;
    let backlog = format!("{}/backlog", rig.admin.subscription("events").await);
    rig.post_event("pump", b"unread").await.unwrap();
    assert!(has_activity(&rig).await);
    for (days, messages, has_history) in
        [(4, 1, true), (2, 1, true), (2, 0, true), (21, 0, true), (2, 0, false)]
    {
        rig.clock.set_wall_clock(rig.unix_now() + 100 * DAY);
        rig = rig.after_power_cut().await;
        for _ in 0..days * 4 {
            keep_up(&rig).await;
            rig.clock.advance(SECOND * 21_600);
        }
        keep_up(&rig).await;
        assert_eq!(rig.admin.get(&backlog).await.unwrap()["messages"], messages);
        assert_eq!(has_activity(&rig).await, has_history);
    }
}

#[tokio::test]
async fn activity_goes_by_the_right_time_again_after_a_jump() {
    let rig = Rig::start().await;
    rig.clock.set_wall_clock(START + 365 * DAY);
    rig.device("early").await;
    rig.clock.set_wall_clock(START + 10);
    rig.device("late").await;
    let entry = rig.admin.entry(&format!("device={}", device_name("late")), "CreateDevice").await;
    assert_eq!(entry["time"], "2027-01-15T08:00:10Z");
}

#[tokio::test]
async fn a_subscription_keeps_messages_for_its_topics_longer_retention() {
    let rig = Rig::start().await;
    let topic = "projects/farm/topics/kept";
    rig.admin.put(topic, json!({ "messageRetentionDuration": "86400s" })).await.unwrap();
    let routes = json!({ "eventNotificationConfigs": [{ "pubsubTopicName": topic }] });
    rig.admin.patch(&format!("{REGISTRY}?updateMask=eventNotificationConfigs"), routes).await.unwrap();
    let subscription = "projects/farm/subscriptions/brief";
    rig.admin.put(subscription, json!({ "topic": topic, "messageRetentionDuration": "600s" })).await.unwrap();
    rig.device("pump").await;
    rig.post_event("pump", b"").await.unwrap();
    for (seconds, messages) in [(86_400, 1), (1, 0)] {
        rig.clock.advance(SECOND * seconds);
        keep_up(&rig).await;
        assert_eq!(rig.admin.get(&format!("{subscription}/backlog")).await.unwrap()["messages"], messages);
    }
}

#[tokio::test]
async fn usage_and_activity_that_the_registry_refuses_are_written_once_it_takes_them() {
    let rig = Rig::start().await;
    rig.device("pump").await;
    rig.post_event("pump", b"counted").await.unwrap();
    rig.clock.advance(SECOND * 61);

    let mut sqlite = AnyConnection::connect(&format!("sqlite:{}", rig.registry().display())).await.unwrap();
    let refuse = "CREATE TRIGGER no_usage BEFORE INSERT ON usage BEGIN SELECT RAISE(FAIL, 'no'); END;
        CREATE TRIGGER no_activity BEFORE INSERT ON activity BEGIN SELECT RAISE(FAIL, 'no'); END";
    sqlite.execute(refuse).await.unwrap();
    for _ in 0..2 {
        rig.gateway.sweep().await.unwrap_err();
        assert!(!has_activity(&rig).await);
        assert_eq!(requests_today(&rig).await, 1);
    }
    sqlite.execute("DROP TRIGGER no_usage; DROP TRIGGER no_activity").await.unwrap();
    rig.gateway.sweep().await.unwrap();
    assert!(has_activity(&rig).await);

    let rig = rig.after_power_cut().await;
    assert_eq!(requests_today(&rig).await, 1);
    let of_device = rig.admin.get(&format!("projects/farm/usage?agent={}", device_name("pump"))).await;
    assert_eq!(of_device.unwrap()["requests"], 1);
}
