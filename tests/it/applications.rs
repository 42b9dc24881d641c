//! Back ends that read over MQTT.

use crate::harness::*;

const TOPIC: &str = "projects/farm/topics/events";

#[tokio::test]
async fn a_clean_session_gets_what_matches_from_now_on_with_its_attributes() {
    let server = Server::start().await;
    let states = json!({ "stateNotificationConfig": { "pubsubTopicName": TOPIC } });
    server.admin.patch(&format!("{REGISTRY}?updateMask=stateNotificationConfig"), states).await.unwrap();
    let mut pump = server.device("pump").await.mqtt().await;
    pump.publish_acknowledged("/devices/pump/events/alarms", b"too early").await;

    let token = server.token_for("reader", "subscriber").await;
    let login = Login { version: Version::V5, ..Login::application(TOPIC, &token, "") };
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    assert_eq!(application.subscribe("/devices/+/events/alarms/#", 1).await, 1);
    assert_eq!(application.subscribe("/devices/pump/state", 0).await, 0);
    assert_eq!(application.subscribe("/devices/#/state", 0).await, 0x8f);
    for leaf in ["events/other", "events/alarms/fire", "state"] {
        pump.publish_acknowledged(&format!("/devices/pump/{leaf}"), leaf.as_bytes()).await;
    }
    let (alarm, state) = (application.message().await, application.message().await);
    assert_eq!((&*alarm.topic, alarm.id.is_some()), ("/devices/pump/events/alarms/fire", true));
    assert_eq!(
        [alarm.properties.user("subFolder"), alarm.properties.user("projectId")],
        [Some("alarms/fire"), Some("farm")]
    );
    assert_eq!((&*state.topic, state.id), ("/devices/pump/state", None));

    assert_eq!(server.admin.get("projects/farm/subscriptions").await.unwrap(), json!({}));
    application.send(&Version::V5.publish("/devices/pump/events", None, b"")).await.unwrap();
    assert!(application.disconnect().await.1.contains("may only subscribe"));
}

#[tokio::test]
async fn a_kept_session_loses_nothing_across_a_kill_and_a_clean_start_discards_it() {
    let mut server = Server::start().await;
    let login = Login { keeps_session: true, ..Login::application(TOPIC, &server.token, "node-red") };
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    application.subscribe("#", 1).await;
    let mut pump = server.device("pump").await.mqtt().await;
    pump.publish_acknowledged("/devices/pump/events", b"unacknowledged").await;
    application.message().await;
    drop(application);
    pump.publish_acknowledged("/devices/pump/events", b"while away").await;
    server.stop(rustix::process::Signal::KILL).await;

    let server = server.start_again().await;
    let mut application = Client::over(server.mqtt.connect().await.unwrap(), Version::V311);
    let welcome = application.exchange(&login.packet()).await;
    assert!(matches!(welcome, Some(Packet::ConnAck { session_present: true, code: 0, .. })));
    assert_eq!(
        [application.message().await.payload, application.message().await.payload],
        ["unacknowledged", "while away"]
    );
    let sessions =
        async || list(&server.admin.get("projects/farm/subscriptions").await.unwrap()["subscriptions"]);
    assert_eq!(sessions().await[0]["labels"], json!({ "mqtt_client_id": "node-red", "mqtt_token": "owner" }));

    let _clean = Client::sign_in(&server.mqtt, &Login { keeps_session: false, ..login }).await.unwrap();
    assert_eq!((application.next().await, sessions().await), (None, Vec::new()));
}

#[tokio::test]
async fn applications_need_the_right_to_consume_and_have_a_cap_of_their_own() {
    let server = Server::with_config("applications_per_project = 1").await;
    let connect = async |topic: &str, token: &str, id: &str| {
        Client::sign_in(&server.mqtt, &Login::application(topic, token, id))
            .await
            .map_err(|error| error.to_string())
    };
    let viewer = server.token_for("viewer", "viewer").await;
    assert_eq!(connect(TOPIC, &viewer, "one").await.err().unwrap(), "CONNACK 5");
    assert_eq!(
        connect("projects/farm/topics/nothing", &server.token, "one").await.err().unwrap(),
        "CONNACK 5"
    );
    let _first = connect(TOPIC, &server.token, "one").await.unwrap();
    assert_eq!(connect(TOPIC, &server.token, "two").await.err().unwrap(), "CONNACK 3");
    server.device("pump").await.mqtt().await;
}

#[tokio::test]
async fn a_device_whose_id_holds_a_wildcard_goes_by_its_number() {
    let server = Server::start().await;
    let device = server.device("pump+1").await;
    let login = Login::application("projects/farm/topics/events", &server.token, "app");
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    application.subscribe("/devices/+/events", 0).await;
    assert_eq!(device.http().await.publish(b"on").await.unwrap().status, 200);
    assert_eq!(application.message().await.topic, format!("/devices/{}/events", device.num_id));
}

/// A kept session with no filter, for which 20 messages wait on each of the subfolders `a` and `b`.
async fn with_two_backlogs(server: &Server) -> Login {
    let login = Login { keeps_session: true, ..Login::application(TOPIC, &server.token, "reader") };
    Client::sign_in(&server.mqtt, &login).await.unwrap();
    let mut pump = server.device("pump").await.mqtt().await;
    for number in 0..20 {
        for subfolder in ["b", "a"] {
            let topic = format!("/devices/pump/events/{subfolder}");
            pump.publish_acknowledged(&topic, format!("{subfolder}{number}").as_bytes()).await;
        }
    }
    login
}

/// Subscribes to one of those subfolders, and acknowledges its 20 messages, which must come in order.
async fn consume_backlog(application: &mut Client, subfolder: &str) {
    assert_eq!(application.subscribe(&format!("/devices/+/events/{subfolder}"), 1).await, 1);
    for number in 0..20 {
        let message = application.message().await;
        assert_eq!(message.payload, format!("{subfolder}{number}"));
        application.send(&mqtt::puback(message.id.unwrap())).await.unwrap();
    }
}

async fn await_backlog(server: &Server, messages: u64) {
    let listed = server.admin.get("projects/farm/subscriptions").await.unwrap();
    let path = format!("{}/backlog", listed["subscriptions"][0]["name"].as_str().unwrap());
    eventually(async || (server.admin.get(&path).await.unwrap()["messages"] == messages).then_some(())).await;
}

#[tokio::test]
async fn each_of_two_subscribes_gets_its_backlog() {
    let server = Server::start().await;
    let login = with_two_backlogs(&server).await;
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    consume_backlog(&mut application, "a").await;
    await_backlog(&server, 20).await;
    consume_backlog(&mut application, "b").await;
    await_backlog(&server, 0).await;
}

#[tokio::test]
async fn a_subscribe_in_the_middle_of_a_long_backlog_gets_all_of_its_messages_in_order() {
    const COUNT: u16 = 4_000;
    let server = Server::with_config("[quotas]\nmqtt_messages_per_connection = 100000").await;
    let login = Login { keeps_session: true, ..Login::application(TOPIC, &server.token, "reader") };
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    let mut pump = server.device("pump").await.mqtt().await;
    pump.publish_acknowledged("/devices/pump/events/a", b"first").await;
    for number in 1..=COUNT {
        let event = Version::V311.publish("/devices/pump/events/b", Some(number), &number.to_be_bytes());
        pump.send(&event).await.unwrap();
    }
    for _ in 0..COUNT {
        assert!(matches!(pump.next().await, Some(Packet::PubAck { .. })));
    }

    application.subscribe("/devices/+/events/a", 1).await;
    assert_eq!(application.message().await.payload, "first");
    application.subscribe("/devices/+/events/b", 1).await;
    for number in 1..=COUNT {
        let message = application.message().await;
        assert_eq!((&message.payload[..], message.is_duplicate), (&number.to_be_bytes()[..], false));
    }
}

#[tokio::test]
async fn a_subscribe_is_answered_whatever_delivery_is_doing() {
    let server = Server::start().await;
    let login = with_two_backlogs(&server).await;
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    consume_backlog(&mut application, "a").await;
    // Each new filter has the other 20 messages given back and fetched again.
    for number in 0..200 {
        assert_eq!(application.subscribe(&format!("/devices/+/events/{number}"), 1).await, 1);
    }
    consume_backlog(&mut application, "b").await;
}

#[tokio::test]
async fn what_no_filter_has_matched_yet_outlasts_an_unsubscribe_and_a_restart() {
    let mut server = Server::start().await;
    let login = with_two_backlogs(&server).await;
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    consume_backlog(&mut application, "a").await;
    let answer = application.exchange(&Version::V311.unsubscribe("/devices/+/events/a")).await;
    assert_eq!(answer, Some(Packet::UnsubAck));
    assert_eq!(application.exchange(&mqtt::DISCONNECT).await, None);
    drop(application);
    server.stop(rustix::process::Signal::TERM).await;

    let server = server.start_again().await;
    consume_backlog(&mut Client::sign_in(&server.mqtt, &login).await.unwrap(), "b").await;
}

#[tokio::test]
async fn a_filter_without_its_first_slash_is_refused_and_the_history_has_the_cure() {
    let server = Server::start().await;
    let login = with_two_backlogs(&server).await;
    let mut application = Client::sign_in(&server.mqtt, &login).await.unwrap();
    assert_eq!(application.subscribe("devices/+/events/a", 1).await, 0x80);
    server.entry("status=DENIED", "Subscribe to \"/devices/+/events/a\" instead").await;
    consume_backlog(&mut application, "a").await;
}

#[tokio::test]
async fn the_first_pubsub_subscription_starts_at_the_oldest_message_though_a_session_came_first() {
    let server = Server::start().await;
    let login = with_two_backlogs(&server).await;
    consume_backlog(&mut Client::sign_in(&server.mqtt, &login).await.unwrap(), "a").await;
    assert_eq!(server.drain("events").await.len(), 40);
}

#[tokio::test]
async fn a_late_puback_means_the_same_message_after_a_takeover_and_after_a_restart() {
    let mut server = Server::start().await;
    let login = Login { keeps_session: true, ..Login::application(TOPIC, &server.token, "reader") };
    let mut first = Client::sign_in(&server.mqtt, &login).await.unwrap();
    first.subscribe("#", 1).await;
    let mut pump = server.device("pump").await.mqtt().await;
    for payload in [b"A", b"B", b"C"] {
        pump.publish_acknowledged("/devices/pump/events", payload).await;
    }
    let [a, b, c] = [first.message().await, first.message().await, first.message().await];
    let again = |message: &mqtt::Message| mqtt::Message { is_duplicate: true, ..message.clone() };
    first.send(&mqtt::puback(a.id.unwrap())).await.unwrap();
    await_backlog(&server, 2).await;

    let mut second = Client::sign_in(&server.mqtt, &login).await.unwrap();
    assert_eq!([second.message().await, second.message().await], [again(&b), again(&c)]);
    second.send(&mqtt::puback(b.id.unwrap())).await.unwrap();
    await_backlog(&server, 1).await;
    drop((first, second, pump));
    server.stop(rustix::process::Signal::TERM).await;

    let server = server.start_again().await;
    let left = Client::sign_in(&server.mqtt, &login).await.unwrap().message().await;
    assert_eq!((left.id, left.payload), (c.id, c.payload));
}
