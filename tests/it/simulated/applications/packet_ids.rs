//! Messages in flight, across connections.

use super::*;

/// A session that has been sent A, B and C, and has acknowledged none.
async fn holding_three() -> (Scene, Wire, [Message; 3]) {
    let scene = Scene::start().await;
    scene.store("alarms", ["A", "B", "C"]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    let messages = [wire.message().await, wire.message().await, wire.message().await];
    assert!(messages.iter().all(|message| !message.is_duplicate));
    (scene, wire, messages)
}

async fn expect_again(wire: &mut Wire, message: &Message) {
    assert_eq!(wire.message().await, Message { is_duplicate: true, ..message.clone() });
}

#[tokio::test]
async fn a_resumed_session_gets_the_same_packet_ids_as_duplicates() {
    let (scene, mut wire, [a, b, c]) = holding_three().await;
    acknowledge(&mut wire, &a);
    drop(wire);
    let mut wire = scene.connect().await;
    expect_again(&mut wire, &b).await;
    expect_again(&mut wire, &c).await;
    acknowledge(&mut wire, &b);
    drop(wire);
    expect_again(&mut scene.connect().await, &c).await;
    assert_eq!(scene.backlog().await, 1);
}

#[tokio::test]
async fn what_was_in_flight_at_a_restart_is_marked_as_a_duplicate() {
    let (scene, wire, [a, ..]) = holding_three().await;
    drop(wire);
    expect_again(&mut scene.after_restart().await.connect().await, &a).await;
}

#[tokio::test]
async fn a_puback_that_comes_before_its_message_is_sent_again_counts_for_that_message_alone() {
    let (scene, mut wire, [a, b, c]) = holding_three().await;
    acknowledge(&mut wire, &a);
    drop(wire);
    let mut wire = Wire::open(&scene.rig, Version::V5);
    let [repeated, late] = [&a, &b].map(|message| mqtt::puback(message.id.unwrap()));
    wire.ask(&[&scene.login.packet()[..], &repeated, &late].concat()).await.unwrap();
    expect_again(&mut wire, &c).await;
    assert_eq!(scene.backlog().await, 1);
}

#[tokio::test]
async fn after_a_restart_packet_ids_are_the_same_and_such_a_puback_deletes_nothing() {
    let (scene, mut wire, [a, b, c]) = holding_three().await;
    acknowledge(&mut wire, &a);
    drop(wire);
    let scene = scene.after_restart().await;
    let mut wire = Wire::open(&scene.rig, Version::V5);
    wire.ask(&[&scene.login.packet()[..], &mqtt::puback(b.id.unwrap())].concat()).await.unwrap();
    assert_eq!([wire.message().await.id, wire.message().await.id], [b.id, c.id]);
    assert_eq!(scene.backlog().await, 2);
}

#[tokio::test]
async fn a_second_connection_takes_over_what_is_in_flight_and_what_is_set_aside() {
    let (scene, mut first, [a, b, c]) = holding_three().await;
    scene.store("readings", 0..5).await;
    scene.run_until(&mut first, "leased", 8).await;
    acknowledge(&mut first, &a);
    let (mut second, farewell) = tokio::join!(scene.connect(), first.next());
    assert!(matches!(farewell, Some(Packet::Disconnect { code: 0x8e, .. })), "{farewell:?}");
    expect_again(&mut second, &b).await;
    expect_again(&mut second, &c).await;
    subscribe(&mut second, READINGS, 1).await;
    consume(&mut second, 0..5).await;
}

#[tokio::test]
async fn what_is_in_flight_is_completed_though_its_filter_is_removed_or_lowered_to_qos_0() {
    for change in [Version::V5.unsubscribe(ALARMS), Version::V5.subscribe(ALARMS, 0)] {
        let (scene, mut wire, [a, b, c]) = holding_three().await;
        wire.ask(&change).await.unwrap();
        acknowledge(&mut wire, &a);
        wire.pass(SECOND * 120);
        drop(wire);
        let mut wire = scene.connect().await;
        expect_again(&mut wire, &b).await;
        expect_again(&mut wire, &c).await;
        assert_eq!(scene.backlog().await, 2);
    }
}

#[tokio::test]
async fn a_message_that_was_never_sent_is_no_duplicate_and_neither_is_one_at_qos_0() {
    let scene = Scene::start().await;
    scene.store("alarms", ["A", "B"]).await;
    let receive_maximum = [0x21, 0, 1];
    let mut wire = scene.connect_with(&receive_maximum).await;
    subscribe(&mut wire, ALARMS, 1).await;
    let a = wire.message().await;
    drop(wire);
    let mut wire = scene.connect().await;
    expect_again(&mut wire, &a).await;
    assert!(!wire.message().await.is_duplicate);
    subscribe(&mut wire, ALARMS, 0).await;
    drop(wire);

    let scene = scene.after_restart().await;
    let message = scene.connect().await.message().await;
    assert_eq!(message, Message { id: None, ..a });
}

#[tokio::test]
async fn a_message_waits_for_its_packet_id_and_the_history_says_why() {
    let scene = Scene::start().await;
    scene.store("alarms", ["first"]).await;
    scene.store("readings", 1..65_535).await;
    scene.store("alarms", ["second", "third"]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    let first = wire.message().await;
    scene.run_until(&mut wire, "leased", 65_537).await;
    wire.send(&[]);
    wire.pass(SECOND * 60);
    assert_eq!(wire.ready(), None);
    scene.rig.admin.entry("status=DELAYED", &format!("needs its packet id, {}", first.id.unwrap())).await;

    acknowledge(&mut wire, &first);
    assert_eq!(wire.message().await, Message { payload: "second".into(), ..first });
    consume(&mut wire, ["third"]).await;
}

#[tokio::test]
async fn a_seek_does_not_leave_a_message_waiting_for_its_own_packet_id() {
    let (scene, mut wire, messages) = holding_three().await;
    let start = json!({ "time": "2000-01-01T00:00:00Z" });
    scene.rig.admin.post(&format!("{}:seek", scene.session), start).await.unwrap();
    scene.store("alarms", ["D"]).await;
    consume(&mut wire, ["D"]).await;
    for message in &messages {
        acknowledge(&mut wire, message);
    }
    assert_eq!(scene.backlog().await, 0);
}

#[tokio::test]
async fn a_failing_puback_acknowledges_and_is_counted_and_recorded() {
    let (scene, mut wire, [a, b, _]) = holding_three().await;
    for (message, reason_code) in [(a, 0x99), (b, 0x10)] {
        wire.send(&mqtt::packet(0x40, &[&message.id.unwrap().to_be_bytes(), &[reason_code]]));
    }
    assert_eq!(scene.backlog().await, 1);
    let id = &scene.rig.admin.drain("events").await[0]["messageId"];
    let text = format!("\"reader\" answered message {} with the reason code 0x99", id.as_str().unwrap());
    scene.rig.admin.entry("status=DENIED", &text).await;
    let sample = "weirgate_mqtt_skipped_messages_total{project=\"farm\",reason=\"rejected\"} 1\n";
    assert!(scene.rig.admin.metrics().await.contains(sample));
}

#[tokio::test]
async fn what_is_too_large_for_the_client_is_counted_and_recorded_and_a_seek_brings_it_back() {
    let scene = Scene::start().await;
    let large = "x".repeat(1_000);
    scene.store("alarms", [&large]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    wire.message().await;
    drop(wire);
    scene.store("alarms", [&large, "small"]).await;
    let maximum_packet_size = [0x27, 0, 0, 2, 0];
    consume(&mut scene.connect_with(&maximum_packet_size).await, ["small"]).await;
    assert_eq!(scene.backlog().await, 0);

    let id = &scene.rig.admin.drain("events").await[0]["messageId"];
    let text = format!("Message {} was skipped for the MQTT client \"reader\"", id.as_str().unwrap());
    let entry = scene.rig.admin.entry("status=DENIED", &text).await;
    assert_eq!(entry["count"], 2);
    assert!(
        entry["message"].as_str().unwrap().contains("at most 512. Raise the client's Maximum Packet Size")
    );
    let sample = "weirgate_mqtt_skipped_messages_total{project=\"farm\",reason=\"too_large\"} 2\n";
    assert!(scene.rig.admin.metrics().await.contains(sample));

    let start = json!({ "time": "2000-01-01T00:00:00Z" });
    scene.rig.admin.post(&format!("{}:seek", scene.session), start).await.unwrap();
    assert_eq!(scene.connect().await.message().await.payload, large);
}
