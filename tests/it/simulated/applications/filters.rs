//! What a session's filters skip, and when.

use super::*;

/// How many messages a subscription can have leased.
const MAX_LEASES: u64 = 100_000;

#[tokio::test]
async fn a_second_subscribe_finds_its_messages_waiting_and_in_order() {
    for gap in [MILLISECOND * 20, SECOND * 60 - MILLISECOND] {
        let scene = Scene::start().await;
        for number in 0..20 {
            scene.store("readings", [number]).await;
            scene.store("alarms", [number]).await;
        }
        let mut wire = scene.connect().await;
        subscribe(&mut wire, ALARMS, 1).await;
        consume(&mut wire, 0..20).await;
        wire.pass(gap);
        assert_eq!(scene.backlog().await, 20);

        subscribe(&mut wire, READINGS, 1).await;
        scene.store("readings", [20]).await;
        consume(&mut wire, 0..21).await;
        assert_eq!(scene.backlog().await, 0);
    }
}

#[tokio::test]
async fn unmatched_messages_are_skipped_a_minute_after_the_last_subscribe_or_unsubscribe() {
    let scene = Scene::start().await;
    scene.store("readings", 0..20).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    scene.run_until(&mut wire, "leased", 20).await;
    wire.pass(SECOND * 50);
    subscribe(&mut wire, ALARMS, 1).await;
    wire.pass(SECOND * 50);
    unsubscribe(&mut wire, "/devices/+/state").await;
    wire.pass(SECOND * 60 - MILLISECOND);
    assert_eq!(scene.backlog().await, 20);
    wire.pass(MILLISECOND);
    assert_eq!(scene.backlog().await, 0);

    scene.store("readings", ["skipped at once"]).await;
    scene.store("alarms", ["fire"]).await;
    consume(&mut wire, ["fire"]).await;
    assert_eq!(scene.backlog().await, 0);
}

#[tokio::test]
async fn unsubscribing_at_shutdown_and_coming_back_loses_nothing() {
    let scene = Scene::start().await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    subscribe(&mut wire, READINGS, 1).await;
    wire.pass(SECOND * 3_600);
    unsubscribe(&mut wire, READINGS).await;
    scene.store("readings", 0..10).await;
    scene.run_until(&mut wire, "leased", 10).await;
    leave(wire);
    scene.store("readings", 10..20).await;
    scene.store("alarms", 0..20).await;
    scene.rig.clock.advance(SECOND * 3_600);

    let mut wire = scene.connect().await;
    consume(&mut wire, 0..20).await;
    wire.pass(SECOND * 59);
    subscribe(&mut wire, READINGS, 1).await;
    consume(&mut wire, 0..20).await;
}

#[tokio::test]
async fn a_session_that_has_given_up_every_filter_skips_nothing() {
    let scene = Scene::start().await;
    scene.store("readings", 0..20).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    scene.run_until(&mut wire, "leased", 20).await;
    unsubscribe(&mut wire, ALARMS).await;
    wire.pass(SECOND * 3_600);
    subscribe(&mut wire, READINGS, 1).await;
    consume(&mut wire, 0..20).await;
}

#[tokio::test]
async fn unmatched_messages_take_no_room_from_those_behind_them() {
    let scene = Scene::start().await;
    scene.store("readings", 0..9_000).await;
    scene.store("readings", vec!["x".repeat(250_000); 70]).await;
    scene.store("alarms", ["fire"]).await;
    let receive_maximum = [0x21, 0, 1];
    let mut wire = scene.connect_with(&receive_maximum).await;
    subscribe(&mut wire, ALARMS, 1).await;
    consume(&mut wire, ["fire"]).await;
    assert_eq!(scene.backlog().await, 9_070);
}

#[tokio::test]
async fn with_every_lease_taken_delivery_waits_one_minute_and_says_why() {
    let scene = Scene::start().await;
    scene.store("readings", 0..MAX_LEASES + 500).await;
    scene.store("alarms", ["fire"]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    scene.run_until(&mut wire, "leased", MAX_LEASES).await;
    wire.pass(SECOND * 30);
    subscribe(&mut wire, ALARMS, 1).await;
    scene.rig.admin.entry("status=DELAYED", "\"reader\" holds 100000 messages").await;
    wire.pass(SECOND * 30);
    consume(&mut wire, ["fire"]).await;
    assert_eq!(scene.backlog().await, 0);
}

#[tokio::test]
async fn a_client_that_connects_only_briefly_gets_past_many_unmatched_messages() {
    let scene = Scene::start().await;
    scene.store("readings", 0..2 * MAX_LEASES + 500).await;
    scene.store("alarms", ["fire"]).await;
    // It comes again before the minute is over, and unsubscribes each time that it stops.
    for pause in [SECOND * 45, SECOND * 15] {
        let mut wire = scene.connect().await;
        subscribe(&mut wire, ALARMS, 1).await;
        scene.run_until(&mut wire, "leased", MAX_LEASES).await;
        unsubscribe(&mut wire, ALARMS).await;
        leave(wire);
        assert_eq!(scene.backlog().await, 2 * MAX_LEASES + 501);
        scene.rig.clock.advance(pause);
    }
    scene.await_backlog("messages", 1).await;

    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    consume(&mut wire, ["fire"]).await;
}

#[tokio::test]
async fn a_new_filter_saves_many_unmatched_messages_from_being_skipped_in_the_clients_absence() {
    let scene = Scene::start().await;
    scene.store("readings", 0..10_000).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    scene.run_until(&mut wire, "leased", 10_000).await;
    leave(wire);
    scene.rig.clock.advance(SECOND * 59);

    let mut wire = scene.connect().await;
    scene.run_until(&mut wire, "leased", 10_000).await;
    wire.pass(SECOND * 30);
    subscribe(&mut wire, READINGS, 1).await;
    leave(wire);
    scene.rig.clock.advance(SECOND * 3_600);
    assert_eq!(scene.backlog().await, 10_000);
    assert_eq!(scene.connect().await.message().await.payload, "0");
}

#[tokio::test]
async fn a_filter_that_can_match_nothing_is_refused_and_recorded_and_consumes_nothing() {
    let scene = Scene::start().await;
    scene.store("readings", 0..20).await;
    let mut wire = scene.connect().await;
    for (filter, advice) in [
        ("devices/+/events/#", "Subscribe to \"/devices/+/events/#\" instead"),
        ("/devices/+/Events/#", "in lower case"),
        ("/devices/+/events/", "no slash at its end"),
        ("/devices/+/config", "events, state or presence"),
        ("/devices/+/state/x", "Nothing follows state"),
        ("/devices/$id/events", "a device's id"),
    ] {
        assert_eq!(wire.ask(&Version::V5.subscribe(filter, 1)).await, Err("0x8f".into()));
        let entry = scene.rig.admin.entry("status=DENIED", &format!("The topic \"{filter}\"")).await;
        assert!(entry["message"].as_str().unwrap().contains(advice), "{entry}");
        assert_eq!(entry["resource"], format!("{TOPIC}/clients/reader/filters/{filter}"));
    }
    wire.pass(SECOND * 3_600);
    subscribe(&mut wire, "/devices/+/events/#", 1).await;
    consume(&mut wire, 0..20).await;
}

#[tokio::test]
async fn such_a_filter_in_an_old_session_consumes_nothing_either() {
    let scene = Scene::start().await;
    let caller = scene.rig.gateway.operator(&scene.login.password).unwrap();
    let subscription = scene.rig.gateway.subscription_to_read(&caller, &scene.session).unwrap();
    subscription.change_settings(|settings| settings.mqtt_filters = Some([("devices/#".into(), 1)].into()));
    scene.store("readings", 0..20).await;
    let mut wire = scene.connect().await;
    scene.rig.admin.entry("status=DENIED", "Subscribe to \"/devices/#\" instead").await;
    wire.pass(SECOND * 3_600);
    subscribe(&mut wire, "/devices/#", 1).await;
    consume(&mut wire, 0..20).await;
}

#[tokio::test]
async fn a_filter_may_name_a_device_by_its_number() {
    let scene = Scene::start().await;
    scene.store("alarms", ["fire"]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, "/devices/42/events/#", 1).await;
    assert_eq!(wire.message().await.topic, "/devices/42/events/alarms");
}

#[tokio::test]
async fn a_clean_start_that_discards_a_backlog_is_recorded() {
    let scene = Scene::start().await;
    scene.store("alarms", 0..20).await;
    Wire::sign_in(&scene.rig, &Login { keeps_session: false, ..scene.login }).await.unwrap();
    scene.rig.admin.entry("", "\"reader\" was discarded with a backlog of 20").await;
}
