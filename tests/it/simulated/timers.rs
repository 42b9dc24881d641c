//! What the passing of time does to tokens, connections and deliveries.

use super::{MILLISECOND, Rig, SECOND, Wire};
use crate::harness::*;

pub(super) async fn skew_holds_on_both_times(rig: &Rig) {
    let name = rig.device("pump").await;
    for (issued, lifetime, is_good) in
        [(600, 60, true), (601, 60, false), (-660, 60, true), (-661, 60, false)]
    {
        rig.clock.advance(SECOND);
        let jwt = rig.key.jwt("farm", rig.unix_now() + issued, lifetime);
        let by_mqtt = Wire::sign_in(rig, &Login::device(&name, &jwt)).await.map(drop);
        let by_http = rig.bridge().with_token(&jwt).get(&format!("{name}/config")).await.map(drop);
        let expected = |refusal: &str| if is_good { Ok(()) } else { Err(refusal.to_owned()) };
        assert_eq!(by_mqtt, expected("0x04 "), "{issued}");
        assert_eq!(
            by_http.map_err(|error| error.status().to_owned()),
            expected("UNAUTHENTICATED"),
            "{issued}"
        );
    }
}

pub(super) async fn silence_closes_after(rig: &Rig, keep_alive: u16, seconds: u32, naming: &str) {
    let login = Login { keep_alive, ..rig.login("pump", Version::V5).await };
    let mut wire = Wire::sign_in(rig, &login).await.unwrap();
    wire.pass(SECOND * seconds);
    wire.ask(&mqtt::PING).await.unwrap();
    wire.pass(SECOND * seconds + MILLISECOND);
    wire.assert_closed(naming);
}

pub(super) async fn a_connection_lasts_a_day(rig: &Rig) {
    let mut wire = rig.connect("pump", Version::V5).await;
    for _ in 0..99 {
        wire.pass(SECOND * 864 - MILLISECOND);
        wire.ask(&mqtt::PING).await.unwrap();
    }
    wire.pass(SECOND * 864 + MILLISECOND * 99);
    wire.assert_closed("mqtt_connection_time");
}

pub(super) async fn a_command_is_resent_and_then_times_out(rig: &Rig) {
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.ask(&wire.version.subscribe("/devices/pump/commands/#", 1)).await.unwrap();
    let send = || {
        let (admin, path) = (rig.admin.clone(), format!("{}:sendCommandToDevice", device_name("pump")));
        tokio::spawn(async move { admin.post(&path, json!({ "binaryData": base64("open") })).await })
    };

    let (call, first) = (send(), wire.message().await);
    wire.pass(SECOND * 60 - MILLISECOND);
    let resent: Vec<_> = std::iter::from_fn(|| wire.ready()).collect();
    assert_eq!(resent, vec![Packet::Publish(mqtt::Message { is_duplicate: true, ..first.clone() }); 5]);
    wire.send(&mqtt::puback(first.id.unwrap()));
    call.await.unwrap().unwrap();

    let (call, _) = (send(), wire.message().await);
    wire.pass(SECOND * 60);
    assert_refused(call.await.unwrap(), "DEADLINE_EXCEEDED", "command_timeout");
    wire.pass(SECOND * 60);
    assert_eq!(std::iter::from_fn(|| wire.ready()).count(), 5);
}

#[tokio::test]
async fn a_keep_alive_allows_one_and_a_half_times_itself_and_no_more_than_the_idle_limit() {
    let rig = Rig::start().await;
    silence_closes_after(&rig, 60, 90, "keep-alive check failed").await;
    silence_closes_after(&rig, 3_600, 1_200, "mqtt_idle_time").await;
}

#[tokio::test]
async fn an_idle_connection_is_closed_when_its_token_and_the_skew_have_run_out() {
    let rig = Rig::start().await;
    let login =
        Login { password: rig.key.jwt("farm", rig.unix_now(), 60), ..rig.login("pump", Version::V5).await };
    let mut wire = Wire::sign_in(&rig, &login).await.unwrap();
    let http = rig.bridge().with_token(&login.password);
    let read_config = async || http.get(&format!("{}/config", login.client_id)).await;
    wire.pass(SECOND * 661 - MILLISECOND);
    assert!(!wire.connection.is_closed());
    read_config().await.unwrap();
    wire.pass(MILLISECOND);
    wire.assert_closed("The authorization token expired");
    assert_refused(read_config().await, "UNAUTHENTICATED", "expired");
}

#[tokio::test]
async fn a_key_stops_working_at_its_expiration_time_even_on_a_live_connection() {
    let rig = Rig::start().await;
    let mut credential = rig.key.credential();
    credential["expirationTime"] = json!("2027-01-15T08:01:40Z");
    rig.create("pump", json!({ "credentials": [credential] })).await.unwrap();
    let mut wire = rig.connect("pump", Version::V5).await;
    wire.pass(SECOND * 100 - MILLISECOND);
    rig.post_event("pump", b"").await.unwrap();
    assert!(!wire.connection.is_closed());
    wire.pass(MILLISECOND);
    assert_refused(rig.post_event("pump", b"").await, "PERMISSION_DENIED", "not accepted");
    wire.assert_closed("expired");
}

#[tokio::test]
async fn a_connect_may_come_in_pieces_but_not_without_end() {
    let rig = Rig::start().await;
    let connect = rig.login("pump", Version::V311).await.packet();
    let mut wire = Wire::open(&rig, Version::V311);
    for piece in connect.chunks(connect.len().div_ceil(8)) {
        wire.pass(SECOND * 2);
        wire.send(piece);
    }
    assert!(matches!(wire.next().await, Some(Packet::ConnAck { code: 0, .. })));

    let mut dripping = Wire::open(&rig, Version::V311);
    for byte in connect.chunks(1).take(20) {
        assert!(!dripping.connection.is_closed());
        dripping.send(byte);
        dripping.pass(SECOND);
    }
    assert!(dripping.connection.is_closed());
}

#[tokio::test]
async fn a_config_is_resent_until_acknowledged_and_a_newer_one_takes_its_place() {
    let rig = Rig::start().await;
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.ask(&wire.version.subscribe("/devices/pump/config", 1)).await.unwrap();
    assert_eq!(wire.message().await.payload, "");
    wire.pass(SECOND * 10);
    assert!(expect_message(wire.ready()).is_duplicate);

    let modify = format!("{}:modifyCloudToDeviceConfig", device_name("pump"));
    rig.admin.post(&modify, json!({ "binaryData": base64("second") })).await.unwrap();
    let second = wire.message().await;
    wire.pass(SECOND * 10);
    assert_eq!((expect_message(wire.ready()).payload, wire.ready()), ("second".into(), None));
    wire.send(&mqtt::puback(second.id.unwrap()));
    wire.pass(SECOND * 100);
    assert_eq!(wire.ready(), None);
}

#[tokio::test]
async fn deliveries_past_the_devices_byte_rate_are_paced() {
    let rig = Rig::start().await;
    let mut wire = rig.connect("pump", Version::V311).await;
    wire.ask(&wire.version.subscribe("/devices/pump/commands/#", 0)).await.unwrap();
    let (admin, path) = (rig.admin.clone(), format!("{}:sendCommandToDevice", device_name("pump")));
    let calls = tokio::spawn(async move {
        for _ in 0..3 {
            admin.post(&path, json!({ "binaryData": base64(vec![7; 256 * 1024]) })).await.unwrap();
        }
    });
    for _ in 0..2 {
        wire.message().await;
    }
    let in_a_second = rig.clock.now().instant + SECOND;
    eventually(async || {
        wire.send(&[]);
        (wire.connection.deadline() <= in_a_second).then_some(())
    })
    .await;
    assert_eq!(wire.ready(), None);
    wire.pass(SECOND);
    assert_eq!(expect_message(wire.ready()).payload.len(), 256 * 1024);
    calls.await.unwrap();
}
