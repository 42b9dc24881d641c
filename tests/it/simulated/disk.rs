//! A slow, failing or full disk, as devices and consumers see it.

use weirgate_gateway::Options;

use super::{Rig, SECOND, Wire};
use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_acknowledged_before_its_sync_has_returned() {
    let rig = Rig::start().await;
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.publish("/devices/pump/events", b"first").await.unwrap();
    rig.disk.stall_syncs(true);
    wire.send_events("pump", 0..5);
    wire.send(&wire.version.publish("/devices/pump/state", Some(6), b"state"));
    let (bridge, path) = (rig.bridge(), format!("{}:publishEvent", device_name("pump")));
    let post = tokio::spawn(async move { bridge.post(&path, json!({})).await });
    eventually(async || {
        (rig.counters().traffic[1].accepted == 1 && rig.disk.stalled_syncs() == 1).then_some(())
    })
    .await;
    wire.send(&mqtt::PING);
    let answers = (wire.ready(), wire.ready(), post.is_finished());
    rig.disk.stall_syncs(false);
    assert_eq!(answers, (Some(Packet::Pong), None, false));
    wire.expect_acknowledgements(0..6).await;
    post.await.unwrap().unwrap();

    drop(wire);
    let rig = rig.after_power_cut().await;
    assert_eq!(rig.admin.drain("events").await.len(), 7);
    assert_eq!(text_of(&rig.admin.get(&device_name("pump")).await.unwrap()["state"]["binaryData"]), "state");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_behind_a_slow_disk_is_paced_and_counts_against_no_keep_alive() {
    let rig = Rig::start().await;
    let login = Login { keep_alive: 10, ..rig.login("pump", Version::V311).await };
    let mut wire = Wire::sign_in(&rig, &login).await.unwrap();
    rig.disk.stall_syncs(true);
    for second in 0..40 {
        wire.send_events("pump", second * 100..second * 100 + 100);
        wire.pass(SECOND);
    }
    rig.disk.stall_syncs(false);
    let mut acknowledged = 0;
    while acknowledged < 4_000 {
        assert!(!wire.connection.is_closed(), "closed after {acknowledged}");
        let admitted = rig.admitted() as u16;
        wire.expect_acknowledgements(acknowledged..admitted).await;
        acknowledged = admitted;
        wire.send(&mqtt::PING);
        wire.pass(SECOND);
    }
}

#[tokio::test]
async fn a_failing_disk_acknowledges_nothing_says_so_and_recovers() {
    let rig = Rig::start().await;
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.publish("/devices/pump/events", b"before").await.unwrap();
    rig.disk.fail_after(Some(1));
    wire.send_events("pump", 0..1);
    eventually(async || rig.admin.metrics().await.contains("\nweirgate_disk_failing 1").then_some(())).await;
    assert_refused(rig.post_event("pump", b"").await, "UNAVAILABLE", "cannot write to its disk");
    wire.send_events("pump", 1..2);
    assert_eq!(wire.ready(), None);

    rig.disk.fail_after(None);
    wire.expect_acknowledgements(0..1).await;
    wire.pass(SECOND);
    wire.expect_acknowledgements(1..2).await;
    drop(wire);
    assert_eq!(payloads(&rig.after_power_cut().await.admin.drain("events").await), ["before", "0", "1"]);
}

#[tokio::test]
async fn a_full_disk_holds_devices_back_until_a_consumer_has_drained_it() {
    let rig = Rig::on_disk_of(4 << 20).await;
    let (mut wire, mut stored) = (rig.connect("pump", Version::V311).await, 0);
    while rig.post_event("pump", &[0; 100_000]).await.is_ok() {
        stored += 1;
        wire.pass(SECOND);
        rig.gateway.tidy_topics().await.unwrap();
    }
    assert_refused(rig.post_event("pump", b"").await, "UNAVAILABLE", "disk is full");
    assert!(rig.admin.metrics().await.contains("\nweirgate_disk_full 1"));
    wire.send_events("pump", 0..1);
    assert_eq!(rig.admitted(), 0);

    assert_eq!(rig.admin.drain("events").await.len(), stored);
    rig.gateway.tidy_topics().await.unwrap();
    wire.pass(SECOND);
    wire.expect_acknowledgements(0..1).await;
    assert!(rig.admin.metrics().await.contains("weirgate_disk_full 0"));
}

#[tokio::test]
async fn a_cap_on_stored_bytes_blocks_that_project_alone() {
    let rig = Rig::start().await;
    rig.device("pump").await;
    let other = "projects/other/locations/local/registries";
    rig.admin.post(other, json!({ "id": "fleet" })).await.unwrap();
    let device = json!({ "id": "pump", "credentials": [rig.key.credential()] });
    rig.admin.post(&format!("{other}/fleet/devices"), device).await.unwrap();
    rig.admin.patch("projects/farm/settings", json!({ "storedBytesLimit": 50_000 })).await.unwrap();
    rig.post_event("pump", &[0; 60_000]).await.unwrap();
    rig.gateway.tidy_topics().await.unwrap();

    assert_refused(rig.post_event("pump", b"").await, "RESOURCE_EXHAUSTED", "cap of 50000 bytes");
    let bridge = rig.bridge().with_token(&rig.key.jwt("other", rig.unix_now(), 60));
    bridge.post(&format!("{other}/fleet/devices/pump:publishEvent"), json!({})).await.unwrap();
    rig.admin.drain("events").await;
    rig.gateway.tidy_topics().await.unwrap();
    rig.post_event("pump", b"").await.unwrap();
}

#[tokio::test]
async fn what_expires_unread_is_counted_and_the_backlog_shows_its_age() {
    let rig = Rig::start().await;
    rig.device("pump").await;
    let backlog = format!("{}/backlog", rig.admin.subscription("events").await);
    rig.post_event("pump", b"old").await.unwrap();
    rig.clock.advance(SECOND * 7 * 86_400);
    rig.post_event("pump", b"new").await.unwrap();
    for (messages, age, expired) in [(2, 7 * 86_400, 0), (1, 1, 1)] {
        rig.gateway.tidy_topics().await.unwrap();
        let found = rig.admin.get(&backlog).await.unwrap();
        assert_eq!(
            [&found["messages"], &found["oldestAgeSeconds"], &found["expired"]],
            [messages, age, expired]
        );
        rig.clock.advance(SECOND);
    }
    assert_eq!(payloads(&rig.admin.drain("events").await), ["new"]);
}

#[tokio::test]
async fn senders_stalled_in_large_messages_hold_bounded_memory_and_block_no_small_one() {
    let rig = Rig::with_options(Options { queue_bytes: 4 << 20, ..Options::default() }).await;
    let mut stalled = Vec::new();
    for number in 0..20 {
        let mut wire = rig.connect(&format!("stalled-{number}"), Version::V5).await;
        let topic = format!("/devices/stalled-{number}/events");
        wire.send(&Version::V5.publish(&topic, Some(1), &[0; 256 * 1024])[..128 * 1024]);
        stalled.push(wire);
    }
    assert_eq!(stalled.iter().filter(|wire| wire.connection.wants_input()).count(), 7);
    rig.connect("pump", Version::V5).await.publish("/devices/pump/events", b"small").await.unwrap();
    stalled[0].pass(SECOND * 30);
    stalled[0].assert_closed("a large packet");
    stalled[19].send(
        &[0; 129 * 1024]
            [..Version::V5.publish("/devices/stalled-19/events", Some(1), &[0; 128 * 1024]).len() + 1],
    );
    assert!(matches!(stalled[19].next().await, Some(Packet::PubAck { code: 0, .. })));
}

#[tokio::test]
async fn neither_strangers_nor_bodies_of_unstated_length_use_up_the_memory_for_queues() {
    use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};

    let rig = Rig::with_options(Options { queue_bytes: 4 << 20, ..Options::default() }).await;
    let mut strangers: Vec<_> = (0..200).map(|_| Wire::open(&rig, Version::V311)).collect();
    strangers.iter_mut().for_each(|stranger| stranger.send(&[0x10, 0xfd, 0x7f]));
    let _all_but_a_little = rig.gateway.budget.try_reserve((2 << 20) - 100).unwrap();

    let request = rig.admin.request(Method::POST, "projects/farm:checkLimits").build().unwrap();
    let (url, token) = (request.url(), request.headers()["authorization"].to_str().unwrap());
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", url.port().unwrap())).await.unwrap();
    let head =
        format!("POST {} HTTP/1.1\r\nauthorization: {token}\r\ntransfer-encoding: chunked", url.path());
    socket
        .write_all(format!("{head}\r\n\r\nd\r\n{{\"agent\":\"a\"}}\r\n0\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut status = [0; 12];
    within(socket.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
}
