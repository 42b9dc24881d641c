//! Starting, stopping and being killed.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use weirgate_client::fleet::{Fleet, Pace, Plan, Protocol};

use crate::harness::*;

const UNLIMITED: &str = "[quotas]
mqtt_messages_per_connection = 1000000
upstream_bytes_per_device = 1000000000
events_per_project = 1000000000
http_events_per_device = 1000000000
connects_and_requests_per_project = 1000000000
state_updates_per_device = 1000000
state_updates_per_project = 1000000000
config_updates_per_device = 1000000
api_config_updates_per_project = 1000000000
api_creates_deletes_per_project = 1000000000
";

/// The one line that a start with these arguments fails with.
async fn failure(folder: &std::path::Path, arguments: &str) -> String {
    let output = within(weirgate(folder).args(arguments.split(' ')).output()).await.unwrap();
    let line = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && line.lines().count() == 1, "{arguments}: {line}");
    line
}

#[tokio::test]
async fn a_bad_flag_key_port_or_folder_gets_one_line_that_names_it() {
    let mut server = Server::start().await;
    let (folder, anywhere) = (server.path(""), "--mqtt-listen 127.0.0.1:0 --http-listen 127.0.0.1:0");
    std::fs::write(server.path("typo.toml"), "[quotas]\nevents_per_projekt = 5").unwrap();
    for (arguments, naming) in [
        ("serve --colour", "--colour"),
        ("serve --mqtt-listen 99999", "--mqtt-listen"),
        ("serve --hostname https://iot.example", "https://iot.example"),
        ("serve --config typo.toml", "events_per_projekt"),
        ("serve --config missing.toml", "missing.toml"),
        ("serve", "in use by another weirgate"),
        (
            &format!("serve --data-dir second {anywhere} --admin-listen {}", server.admin_port),
            "--admin-listen",
        ),
    ] {
        assert!(failure(&folder, arguments).await.contains(naming), "{arguments}");
    }
    for secret in ["admin.token", "certs/ca.key", "certs/server.pem", "registry.sqlite"] {
        assert_eq!(folder.join("data").join(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    server.stop(Signal::TERM).await;
    let serve = format!("serve {anywhere} --admin-listen 0");
    let newer = [&b"WEIRMAN\n"[..], &99_u32.to_le_bytes()].concat();
    let newer = [&crc32fast::hash(&newer).to_le_bytes()[..], &newer].concat();
    std::fs::write(server.path("data/topics/manifest.0"), newer).unwrap();
    assert!(failure(&folder, &serve).await.contains("manifest.0 has format version 99"));
    std::fs::remove_file(server.path("data/certs/ca.key")).unwrap();
    assert!(failure(&folder, &serve).await.contains("never made anew"));
}

/// Fleets on both bridges, flat out. Each payload is `ROUND:FLEET:DEVICE:NUMBER`.
async fn load(server: &Server, key: &DeviceKey, round: u64) -> Vec<Fleet> {
    let mut fleets = Vec::new();
    for (fleet, (protocol, connector)) in
        [(Protocol::Mqtt(Version::V311), &server.mqtt), (Protocol::Http, &server.http)]
            .into_iter()
            .enumerate()
    {
        let payloads =
            Arc::new(move |device, number| format!("{round}:{fleet}:{device}:{number}").into_bytes());
        let plan = Plan::new(REGISTRY, &format!("fleet{fleet}"), 4, key.clone());
        let plan = Plan { protocol, payloads, pace: Pace::FlatOut { in_flight: 8 }, retry: PATIENCE, ..plan };
        if round == 0 {
            plan.register(&server.admin).await.unwrap();
        }
        let fleet = Fleet::connect(plan, connector.clone());
        fleet.stats.take_acknowledged();
        fleet.publish();
        fleets.push(fleet);
    }
    fleets
}

async fn acknowledged(fleets: Vec<Fleet>, round: u64) -> HashSet<String> {
    let mut all = HashSet::new();
    for (index, fleet) in fleets.into_iter().enumerate() {
        let stats = fleet.stats.clone();
        fleet.stop().await;
        all.extend(
            stats
                .take_acknowledged()
                .iter()
                .map(|(device, number)| format!("{round}:{index}:{device}:{number}")),
        );
    }
    all
}

/// Creates a device, and gives it a config and a state, again and again. `done` counts the steps.
async fn write_registry(
    admin: weirgate_client::Admin,
    device: Device,
    round: u64,
    done: Arc<AtomicU64>,
) -> Option<()> {
    for number in 0.. {
        let id = format!("written-{round}-{number}");
        admin
            .post(
                &format!("{REGISTRY}/devices"),
                json!({ "id": id, "credentials": [device.key.credential()] }),
            )
            .await
            .ok()?;
        done.fetch_add(1, SeqCst);
        admin
            .post(
                &format!("{}:modifyCloudToDeviceConfig", device_name(&id)),
                json!({ "binaryData": base64(&id) }),
            )
            .await
            .ok()?;
        done.fetch_add(1, SeqCst);
        let mut http = HttpDevice::connect(&device.http_port, &device_name(&id), &device.jwt()).await.ok()?;
        assert_eq!(http.set_state(id.as_bytes()).await.ok()?.status, 200);
        done.fetch_add(1, SeqCst);
    }
    None
}

/// `KILLS` sets how many.
#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_to_a_kill_under_mixed_load() {
    let (mut server, key) = (Server::with_config(UNLIMITED).await, DeviceKey::new_es256().unwrap());
    for round in 0..std::env::var("KILLS").map_or(5, |count| count.parse().unwrap()) {
        let (fleets, done) = (load(&server, &key, round).await, Arc::new(AtomicU64::new(0)));
        let template = server.device(&format!("template-{round}")).await;
        let writer = tokio::spawn(write_registry(server.admin.clone(), template, round, done.clone()));
        let enough = fastrand::Rng::with_seed(round).u64(20..400);
        let is_busy =
            || done.load(SeqCst) >= 3 && fleets.iter().all(|it| it.stats.totals().acknowledged >= enough / 4);
        eventually(async || is_busy().then_some(())).await;
        server.stop(Signal::KILL).await;
        writer.await.unwrap();
        let owed = acknowledged(fleets, round).await;

        server = server.start_again().await;
        let delivered: HashSet<_> = payloads(&server.drain("events").await).into_iter().collect();
        assert_eq!(owed.difference(&delivered).next(), None, "lost in round {round}");
        assert!(delivered.iter().all(|payload| payload.starts_with(&format!("{round}:"))), "came again");
        for step in 0..done.load(SeqCst) {
            let id = format!("written-{round}-{}", step / 3);
            let device = server.admin.get(&device_name(&id)).await.unwrap();
            if let Some(field) = [None, Some("config"), Some("state")][step as usize % 3] {
                assert_eq!(text_of(&device[field]["binaryData"]), id, "{field}");
            }
        }
        assert_eq!(server.admin.get(&device_name("fleet0-0/connection")).await.unwrap()["online"], false);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_stores_and_acknowledges_everything_in_flight() {
    let mut server = Server::with_config(UNLIMITED).await;
    let fleets = load(&server, &DeviceKey::new_es256().unwrap(), 0).await;
    let mut told = server.device("pump").await.mqtt5().await;
    eventually(async || fleets.iter().all(|fleet| fleet.stats.totals().acknowledged > 100).then_some(()))
        .await;
    server.signal(Signal::TERM);
    assert_eq!(told.disconnect().await.0, 0x8b);
    drop(told);
    assert!(server.stop(Signal::TERM).await.success());
    let acknowledged = acknowledged(fleets, 0).await;
    let stored = payloads(&server.start_again().await.drain("events").await);
    assert_eq!(HashSet::from_iter(stored), acknowledged);
}

#[tokio::test]
async fn out_of_file_descriptors_it_keeps_serving_and_lets_devices_in_past_silent_strangers() {
    let server = Server::start().await;
    let (early, late) = (server.device("early").await, server.device("late").await);
    let mut connected = early.mqtt().await;
    connected.publish_acknowledged("/devices/early/events", b"").await;
    let limit = Some(std::fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count() as u64 + 30);
    prlimit(Pid::from_raw(server.pid() as i32), Resource::Nofile, Rlimit { current: limit, maximum: limit })
        .unwrap();
    let mut strangers = Vec::new();
    for _ in 0..50 {
        strangers.push(tokio::net::TcpStream::connect(("127.0.0.1", server.mqtt.port)).await.unwrap());
    }
    eventually(async || server.log().contains("cannot accept connections").then_some(())).await;
    connected.publish_acknowledged("/devices/early/events", b"").await;
    within(late.mqtt()).await.publish_acknowledged("/devices/late/events", b"").await;
    assert_eq!(server.log().matches("cannot accept connections").count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fleet_that_comes_back_all_at_once_gets_in_beside_a_live_session() {
    let mut server = Server::start().await;
    let (bystander, key) = (server.device("bystander").await, DeviceKey::new_es256().unwrap());
    let plan = Plan { handshakes_at_once: 400, ..Plan::new(REGISTRY, "pump", 400, key) };
    plan.register(&server.admin).await.unwrap();
    let fleet = Fleet::connect(plan, server.mqtt.clone());
    assert!(fleet.all_connected(PATIENCE).await);

    server.stop(Signal::KILL).await;
    eventually(async || (fleet.stats.totals().connected == 0).then_some(())).await;
    let _server = server.start_again_in_place().await;
    let mut client = bystander.mqtt().await;
    eventually(async || {
        client.publish_acknowledged("/devices/bystander/events", b"still here").await;
        (fleet.stats.totals().connected == 400).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn small_messages_that_wait_in_memory_pin_no_read_buffer() {
    let quotas = "[quotas]\nmqtt_messages_per_connection = 1000000\nevents_per_project = 1";
    let server = Server::with_config(quotas).await;
    let kilobytes = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse::<i64>().unwrap()
    };
    let mut client = server.device("pump").await.mqtt().await;
    client.publish_acknowledged("/devices/pump/events", b"the only one within the quota").await;
    let before = kilobytes();
    // Each waits for the project's quota. The answer to the ping shows that it came in a read of its own.
    for _ in 0..5_000 {
        let waiting = Version::V311.publish("/devices/pump/events", None, b"21.5");
        assert_eq!(client.exchange(&[&waiting[..], &mqtt::PING].concat()).await, Some(Packet::Pong));
    }
    assert!(kilobytes() - before < 5_000 * 4, "{} KB", kilobytes() - before);
}
