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
