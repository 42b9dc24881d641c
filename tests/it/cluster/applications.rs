//! A kept MQTT session that moves between nodes.

use super::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and nats-server"]
async fn a_session_takes_its_filters_its_packet_ids_and_its_unmatched_messages_to_another_node() {
    let cluster = Cluster::start(1, RELAXED).await;
    let [here, there, _] = &cluster.nodes[..] else { unreachable!() };
    let login = Login::application("projects/farm/topics/events", &here.token, "reader");
    let login = Login { keeps_session: true, ..login };
    let mut first = Client::sign_in(&here.mqtt, &login).await.unwrap();
    let mut pump = here.device("pump").await.mqtt().await;
    pump.publish_acknowledged("/devices/pump/events/readings", b"21.5").await;
    pump.publish_acknowledged("/devices/pump/events/alarms", b"fire").await;
    first.subscribe("/devices/+/events/alarms", 1).await;
    let alarm = first.message().await;

    let mut second = Client::sign_in(&there.mqtt, &login).await.unwrap();
    assert_eq!(second.message().await, mqtt::Message { is_duplicate: true, ..alarm });
    second.subscribe("/devices/+/events/readings", 1).await;
    assert_eq!(second.message().await.payload, "21.5");
}
