use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt as _;

use weirgate_client::fleet::{Fleet, Pace, Plan};

use super::*;

#[tokio::test]
async fn a_backup_taken_under_load_restores_with_everything_acknowledged_before_it() {
    let lifted =
        "state_updates_per_device = 1000\nstate_updates_per_project = 1000000\nevents_per_project = 1000000";
    let server = Server::with_config(&format!("[quotas]\n{lifted}")).await;
    let (pump, key) = (server.device("pump").await, DeviceKey::new_es256().unwrap());
    server.subscription("events").await;
    pump.mqtt().await.publish_acknowledged("/devices/pump/events", b"consumed").await;
    assert_eq!(payloads(&server.drain("events").await), ["consumed"]);

    let mut fleets = Vec::new();
    for (topic, devices) in [("events", 10), ("state", 3)] {
        let plan = Plan {
            pace: Pace::PerSecond(50.0),
            topic: topic.into(),
            ..Plan::new(REGISTRY, topic, devices, key.clone())
        };
        plan.register(&server.admin).await.unwrap();
        let fleet = Fleet::connect(plan, server.mqtt.clone());
        fleet.stats.take_acknowledged();
        fleet.publish();
        eventually(async || (fleet.stats.totals().acknowledged > 100).then_some(())).await;
        fleets.push(fleet);
    }
    let [events, states] = [0, 1].map(|index| fleets[index].stats.take_acknowledged());
    let backup = server.run("backup -").await.gives(0, &["CA's key"]).bytes;
    drop(fleets);

    let elsewhere = folder_with_config("");
    feed(elsewhere.path(), "restore -", &backup).await.ok();
    let restored = Server::in_folder(elsewhere).await;
    assert_eq!(restored.token, server.token);
    let held: HashSet<_> = payloads(&restored.drain("events").await).into_iter().collect();
    assert!(!held.contains("consumed"));
    for (index, number) in events {
        assert!(
            held.contains(&format!("{:.<256}", format!("{index}:{number}:"))),
            "{index}:{number} is lost"
        );
    }
    let state_of = async |index| {
        text_of(
            &restored.admin.get(&device_name(&format!("state-{index}"))).await.unwrap()["state"]["binaryData"],
        )
    };
    for (index, number) in states {
        assert!(state_of(index).await.split(':').nth(1).unwrap().parse::<u64>().unwrap() >= number);
    }

    // It still trusts only the CA that it was flashed with.
    let mut unchanged = server.known_device(&device_name("state-0"), &key);
    unchanged.mqtt_port.port = restored.mqtt.port;
    unchanged.mqtt().await.publish_acknowledged("/devices/state-0/state", b"moved").await;
    assert_eq!(state_of(0).await, "moved");
    assert!(!restored.log().contains("damaged"));
}

#[tokio::test]
async fn a_damaged_backup_restores_nothing_and_existing_data_is_never_overwritten() {
    let mut server = Server::start().await;
    server.stop(rustix::process::Signal::TERM).await;
    server.run("backup copy.tar.gz --endpoint https://iot.example").await.gives(2, &["--data-dir"]);
    server.run("backup copy.tar.gz --data-dir nowhere").await.gives(1, &["no gateway has started"]);
    server.run("backup copy.tar.gz").await.ok();
    assert_eq!(server.path("copy.tar.gz").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    server.run("restore copy.tar.gz").await.gives(8, &["never overwrites"]);

    let whole = std::fs::read(server.path("copy.tar.gz")).unwrap();
    let mut flipped = whole.clone();
    // One flipped bit in a compressed run of zeros can leave the contents as they were.
    flipped[whole.len() / 2..][..64].iter_mut().for_each(|byte| *byte ^= 1);
    let unsealed = gzip(&[0; 1_024]);
    for damaged in
        [&whole[..whole.len() - 4], &whole[..whole.len() / 2], &flipped, &unsealed, b"", b"id,public_key"]
    {
        feed(server.folder.path(), "restore - --data-dir new", damaged)
            .await
            .gives(1, &["not a whole backup"]);
        assert!(!server.path("new/registry.sqlite").exists() && !server.path("new/certs/ca.pem").exists());
    }
    server.run("restore copy.tar.gz --data-dir new").await.ok();
    assert_eq!(server.run("ca --data-dir new").await.ok(), server.run("ca").await.ok());
    assert_eq!(server.path("new/certs/ca.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
