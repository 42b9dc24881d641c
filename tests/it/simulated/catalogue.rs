//! Every row of the catalogue, at its limit and one past it. The match is exhaustive, so a row
//! without a case does not compile.

use std::fmt::Display;

use weirgate_gateway::quota::Quota::{self, *};

use super::{Rig, Wire, timers};
use crate::harness::*;

/// Rows whose defaults would take too long to reach are configured down to this.
const FEW: u64 = 4;

#[tokio::test(flavor = "multi_thread")]
async fn every_quota_holds_at_its_limit_and_one_past_it() {
    for quota in Quota::ALL {
        let is_many =
            quota.row().default >= 1_000 && quota.row().unit() == weirgate_gateway::quota::Unit::Count;
        let limit = if is_many || quota == ListPageSize { FEW } else { quota.row().default };
        let rig = Rig::with_quotas(&[(quota, limit)]).await;
        println!("{quota}");
        Box::pin(check(Case { quota, limit: limit as usize }, &rig)).await;
    }
}

#[tokio::test]
async fn the_api_lists_every_quota() {
    let quotas = list(&Rig::start().await.admin.get("projects/farm/quotas").await.unwrap()["quotas"]);
    let listed: Vec<_> = quotas.iter().map(|it| json!([it["id"], it["limit"], it["adjustable"]])).collect();
    let rows = Quota::ALL.map(|quota| json!([quota.row().id, quota.row().default, quota.row().adjustable]));
    assert_eq!((listed.len(), &listed[..]), (48, &rows[..]));
}

#[derive(Clone, Copy)]
struct Case {
    quota: Quota,
    limit: usize,
}

impl Case {
    /// `attempt` is given a size.
    async fn size<T, E: Display>(self, mut attempt: impl AsyncFnMut(usize) -> Result<T, E>) {
        self.expect_refusal(attempt(self.limit + 1).await);
        attempt(self.limit).await.unwrap_or_else(|error| panic!("{}: {error}", self.quota));
    }

    /// `attempt` adds one more each time, to the `used` that the set-up took.
    async fn count<T, E: Display>(self, used: usize, mut attempt: impl AsyncFnMut(usize) -> Result<T, E>) {
        for number in used..self.limit {
            attempt(number).await.unwrap_or_else(|error| panic!("{} at {number}: {error}", self.quota));
        }
        self.expect_refusal(attempt(self.limit).await);
    }

    fn expect_refusal<T, E: Display>(self, outcome: Result<T, E>) {
        let message = outcome.err().unwrap_or_else(|| panic!("{} did not refuse", self.quota)).to_string();
        assert!(message.contains(self.quota.row().id), "{}: {message}", self.quota);
    }
}

#[allow(clippy::too_many_lines, reason = "one arm for each row")]
async fn check(case: Case, rig: &Rig) {
    let (admin, limit) = (&rig.admin, case.limit);
    let id = |number: usize| format!("device-{number}");
    let registry = async |fields| admin.post("projects/farm/locations/local/registries", fields).await;
    let with_metadata = async |pairs: Vec<(String, String)>| {
        rig.create("pump", json!({ "metadata": Value::from_iter(pairs) })).await
    };
    let configure = async |id: &str, bytes: usize| {
        let path = format!("{}:modifyCloudToDeviceConfig", rig.device(id).await);
        admin.post(&path, json!({ "binaryData": base64(vec![0; bytes]) })).await
    };
    let update = async |id: &str| {
        admin.patch(&format!("{}?updateMask=blocked", rig.device(id).await), json!({})).await
    };
    let event = async |id: &str, bytes: usize| {
        rig.device(id).await;
        rig.post_event(id, &vec![0; bytes]).await
    };
    let state = async |id: &str, bytes: usize| {
        rig.device(id).await;
        rig.post_state(id, &vec![0; bytes]).await
    };
    let connect = async |id: &str| Wire::sign_in(rig, &rig.login(id, Version::V5).await).await;
    let bound = async |gateway: &str, device: &str| {
        let _ = rig.create(gateway, gateway_fields("ASSOCIATION_ONLY")).await;
        rig.device(device).await;
        bind(admin, gateway, device).await
    };

    match case.quota {
        DevicesPerProject => case.count(0, async |number| rig.create(&id(number), json!({})).await).await,
        ApiCreatesDeletesPerProject => {
            case.count(1, async |number| rig.create(&id(number), json!({})).await).await
        }
        RegistriesPerProject => {
            case.count(1, async |number| registry(json!({ "id": id(number) })).await).await
        }
        BoundDevicesPerGateway => case.count(0, async |number| bound("hub", &id(number)).await).await,
        GatewaysPerDevice => case.count(0, async |number| bound(&id(number), "pump").await).await,
        AttachedDevicesPerGateway => {
            bound("hub", "pump").await.unwrap();
            let mut hub = connect("hub").await.unwrap();
            case.count(0, async |number| {
                bound("hub", &id(number)).await.unwrap();
                hub.publish(&format!("/devices/{}/attach", id(number)), b"").await
            })
            .await;
        }
        DeviceIdBytes => case.size(async |size| rig.create(&"d".repeat(size), json!({})).await).await,
        RegistryIdBytes => case.size(async |size| registry(json!({ "id": "r".repeat(size) })).await).await,
        MetadataPairs => {
            case.size(async |size| with_metadata((0..size).map(|n| (id(n), String::new())).collect()).await)
                .await
        }
        MetadataKeyChars => {
            case.size(async |size| with_metadata(vec![("k".repeat(size), "v".into())]).await).await
        }
        MetadataValueBytes => {
            case.size(async |size| with_metadata(vec![("k".into(), "v".repeat(size))]).await).await
        }
        MetadataTotalBytes => {
            let pair = |(key, chunk): (char, &[u8])| (key.to_string(), "v".repeat(chunk.len() - 1));
            let pairs = |size| ('a'..).zip(vec![0; size].chunks(30_000)).map(pair).collect();
            case.size(async |size| with_metadata(pairs(size)).await).await;
        }
        CredentialsPerDevice => {
            let credentials = |size| json!({ "credentials": vec![rig.key.credential(); size] });
            case.size(async |size| rig.create("pump", credentials(size)).await).await;
        }
        NotificationConfigsPerRegistry => {
            let route =
                |n| json!({ "subfolderMatches": id(n), "pubsubTopicName": "projects/farm/topics/routed" });
            let fields = |size| json!({ "id": "other", "eventNotificationConfigs": Value::from_iter((0..size).map(route)) });
            case.size(async |size| registry(fields(size)).await).await;
        }
        ConfigVersionsPerDevice => {
            for newest in 2..=limit + 1 {
                configure("pump", 1).await.unwrap();
                let kept = admin.get(&format!("{}/configVersions", device_name("pump"))).await.unwrap();
                let versions: Vec<_> =
                    list(&kept["deviceConfigs"]).iter().map(|it| it["version"].clone()).collect();
                assert_eq!(versions, Vec::from_iter((1..=newest).rev().take(limit).map(|it| it.to_string())));
                rig.clock.advance(super::SECOND);
            }
        }
        ListPageSize => {
            for number in 0..=limit {
                rig.device(&id(number)).await;
            }
            for asked in [limit, limit + 1] {
                let page = admin.get(&format!("{REGISTRY}/devices?pageSize={asked}")).await.unwrap();
                assert_eq!((list(&page["devices"]).len(), page["nextPageToken"].is_string()), (limit, true));
            }
        }
        ConfigBytes => case.size(async |size| configure("pump", size).await).await,
        StateBytes => case.size(async |size| state("pump", size).await).await,
        EventBytes => case.size(async |size| event("pump", size).await).await,
        MqttConnectionsPerDevice => {
            let mut first = connect("pump").await.unwrap();
            first.pass(super::SECOND);
            first.ask(&mqtt::PING).await.unwrap();
            connect("pump").await.unwrap().ask(&mqtt::PING).await.unwrap();
            first.send(&[]);
            first.assert_closed("another active connection with the same device ID");
        }
        MqttConnectionsPerProject => {
            let mut open = Vec::new();
            case.count(0, async |number| connect(&id(number)).await.map(|wire| open.push(wire))).await;
            rig.clock.advance(super::SECOND);
            assert!(connect(&id(0)).await.is_ok(), "a takeover keeps its place in the count");
        }
        HttpDevicesPerProject | EventsPerProject | ConnectsAndRequestsPerProject => {
            case.count(0, async |number| event(&id(number), 1).await).await
        }
        HttpEventsPerDevice => case.count(0, async |_| event("pump", 1).await).await,
        UpstreamBytesPerDevice => {
            for _ in 0..2 {
                event("pump", limit / 2).await.unwrap();
            }
            case.expect_refusal(event("pump", 1).await);
        }
        DownstreamBytesPerDevice => {
            let read = async || rig.bridge().get(&format!("{}/config", device_name("pump"))).await;
            configure("pump", limit / 8).await.unwrap();
            Case { limit: 8, ..case }.count(0, async |_| read().await).await;
        }
        ConfigUpdatesPerDevice => case.count(0, async |_| configure("pump", 1).await).await,
        ApiConfigUpdatesPerProject => case.count(0, async |number| configure(&id(number), 1).await).await,
        UpdatesPerDevice => case.count(0, async |_| update("pump").await).await,
        ApiUpdatesPerProject => case.count(0, async |number| update(&id(number)).await).await,
        UpdatesPerRegistry => {
            case.count(0, async |_| admin.patch(&format!("{REGISTRY}?updateMask=logLevel"), json!({})).await)
                .await
        }
        ApiReadsPerProject => case.count(0, async |_| admin.get(REGISTRY).await).await,
        MqttMessagesPerConnection => {
            let mut wire = connect("pump").await.unwrap();
            case.count(0, async |_| wire.publish("/devices/pump/events", b"").await).await;
        }
        MqttConnectsPerDevice => case.count(0, async |_| connect("pump").await).await,
        StateUpdatesPerDevice => case.count(0, async |_| state("pump", 1).await).await,
        StateUpdatesPerProject => case.count(0, async |number| state(&id(number), 1).await).await,
        LogEntriesPerProject => {
            for number in 0..=limit {
                assert_eq!(rig.counters().entries_over_quota, 0);
                let wire = connect(&id(number)).await;
                // Its end would be an entry too.
                std::mem::forget(wire);
            }
            assert_eq!(rig.counters().entries_over_quota, 1);
        }
        LogBytesPerProject => {
            let entry = 150 + "Connected.".len() + device_name("pump").len();
            for (bytes, kept_out) in [(entry, 0), (entry - 1, 1)] {
                let rig = Rig::with_quotas(&[(case.quota, bytes as u64)]).await;
                let _wire = rig.connect("pump", Version::V5).await;
                assert_eq!(rig.counters().entries_over_quota, kept_out);
            }
        }
        CommandsPerRegistry | CommandsPerProject => {
            let mut wire = connect("pump").await.unwrap();
            wire.ask(&Version::V5.subscribe("/devices/pump/commands/#", 0)).await.unwrap();
            tokio::spawn(async move { while wire.next().await.is_some() {} });
            let path = format!("{}:sendCommandToDevice", device_name("pump"));
            case.count(0, async |_| admin.post(&path, json!({})).await).await;
        }
        CommandSubscribesPerConnection => {
            let mut wire = connect("pump").await.unwrap();
            case.count(0, async |_| wire.ask(&Version::V5.subscribe("/devices/pump/commands/#", 1)).await)
                .await;
        }
        JwtClockSkew => timers::skew_holds_on_both_times(rig).await,
        JwtLifetime => {
            let name = rig.device("pump").await;
            let login = |seconds| Login::device(&name, &rig.key.jwt("farm", rig.unix_now(), seconds as i64));
            case.size(async |seconds| {
                Wire::sign_in(rig, &Login { version: Version::V5, ..login(seconds) }).await
            })
            .await;
        }
        MqttIdleTime => timers::silence_closes_after(rig, 0, 1_200, "mqtt_idle_time").await,
        MqttConnectionTime => timers::a_connection_lasts_a_day(rig).await,
        CommandTimeout | CommandRetryTime => timers::a_command_is_resent_and_then_times_out(rig).await,
    }
}
