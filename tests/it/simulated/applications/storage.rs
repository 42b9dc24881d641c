//! What becomes of the messages that only MQTT sessions have consumed.

use weirgate_gateway::topics::Disk as _;

use super::*;

#[tokio::test]
async fn they_are_kept_for_the_first_pubsub_subscription_and_not_for_the_second() {
    let scene = Scene::start().await;
    scene.store("alarms", ["A", "B"]).await;
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    consume(&mut wire, ["A", "B"]).await;
    scene.rig.gateway.tidy_topics().await.unwrap();
    assert_eq!(payloads(&scene.rig.admin.drain("events").await), ["A", "B"]);

    let second = "projects/farm/subscriptions/second";
    scene.rig.admin.put(second, json!({ "topic": TOPIC })).await.unwrap();
    assert_eq!(scene.rig.admin.pull(second).await, Vec::<Value>::new());
}

#[tokio::test]
async fn they_count_as_read_so_a_topic_with_only_mqtt_sessions_never_fills_the_disk() {
    const ROOM: u64 = 4 << 20;
    let scene = Scene::start().await;
    // Beyond the reserve, which is a tenth of the disk.
    scene.rig.disk.leave_free(Some(scene.rig.disk.space().unwrap().total / 10 + ROOM));
    let mut wire = scene.connect().await;
    subscribe(&mut wire, ALARMS, 1).await;
    wire.pass(SECOND * 60);
    let payload = "x".repeat(100_000);
    for _ in 0..60 {
        scene.store("readings", [&payload]).await;
        scene.store("alarms", [&payload]).await;
        consume(&mut wire, [&payload]).await;
        scene.rig.gateway.tidy_topics().await.unwrap();
        assert!(!scene.rig.gateway.health().disk_is_full);
    }
    assert!(scene.topic.stored_bytes() < ROOM);
}
