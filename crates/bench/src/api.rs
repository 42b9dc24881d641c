//! The device manager with 100,000 devices, over REST and gRPC.

use std::time::Instant;

use anyhow::Result;
use google_iot::google::cloud::iot::v1 as iot;
use google_iot::google::cloud::iot::v1::device_manager_client::DeviceManagerClient;
use serde_json::json;
use tonic::transport::Channel;
use weirgate_client::fleet::Latencies;
use weirgate_client::mqtt::{self, Client, Packet};
use weirgate_client::{Admin, DeviceKey};

use crate::server::{REGISTRY, TOKEN, Weirgate};
use crate::wide::login;
use crate::{Args, load, report};

const DEVICES: usize = 100_000;

pub(crate) async fn channel(gateway: &Weirgate) -> Result<Channel> {
    Ok(Channel::from_shared(gateway.endpoint.clone())?.connect().await?)
}

pub(crate) fn authorized<T>(message: T) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {TOKEN}").parse()?);
    Ok(request)
}

pub(crate) fn latency_text(latencies: &Latencies) -> String {
    let [median, p99] = load::millis(latencies).unwrap_or_default();
    format!("p50 {median:.2} ms  p99 {p99:.2} ms")
}

/// Each call is given another device's id.
async fn time<T>(row: &str, mut call: impl AsyncFnMut(String) -> Result<T>) -> Result<()> {
    let mut latencies = Latencies::default();
    for number in 0..200 {
        let start = Instant::now();
        call(format!("device-{}", number * 499 % DEVICES)).await?;
        latencies.add(start.elapsed());
    }
    report(&format!("api/{row}"), latency_text(&latencies));
    Ok(())
}

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (row, devices) in [("import/100000", DEVICES), ("import/million", 10 * DEVICES)] {
        if args.wants(row) {
            let start = Instant::now();
            let gateway = Weirgate::start_configured(devices, DeviceKey::new_es256()?, "0", "").await?;
            let (time, peak) = (start.elapsed(), gateway.server.kilobytes("VmHWM")? / 1024.0);
            report(row, format_args!("{time:.1?}, the gateway's peak {peak:.0} MB"));
        }
    }
    if !args.wants("api/") {
        return Ok(());
    }
    let mut gateway = Weirgate::start(DEVICES).await?;
    report("api/start-up", format_args!("{:.0?}", gateway.restart().await?));

    let (admin, mut grpc) = (&gateway.admin, DeviceManagerClient::new(channel(&gateway).await?));
    let get = async |path: String| {
        Ok(Admin::send(admin.request(weirgate_client::Method::GET, &path)).await?.bytes().await?)
    };
    let name = |id: &str| format!("{REGISTRY}/devices/{id}");
    time("get rest", async |id| get(name(&id)).await).await?;
    time("get grpc", async |id| {
        Ok(grpc.get_device(authorized(iot::GetDeviceRequest { name: name(&id), field_mask: None })?).await?)
    })
    .await?;

    let everything = iot::ListDevicesRequest { parent: REGISTRY.into(), ..Default::default() };
    let mut list = async |request| anyhow::Ok(grpc.list_devices(authorized(request)?).await?.into_inner());
    time("list by id rest", async |id| {
        get(format!("{REGISTRY}/devices?deviceIds={id}&deviceIds=device-7")).await
    })
    .await?;
    time("list by id grpc", async |id| {
        list(iot::ListDevicesRequest { device_ids: vec![id], ..everything.clone() }).await
    })
    .await?;
    time("list gateways rest", async |_| {
        get(format!("{REGISTRY}/devices?gatewayListOptions.gatewayType=1")).await
    })
    .await?;
    for (label, mask) in [("ids", ""), ("every field", "*")] {
        let field_mask =
            Some(prost_types::FieldMask { paths: mask.split_terminator(',').map(String::from).collect() });
        let mut tokens = vec![String::new()];
        time(&format!("page of 500, {label}, grpc"), async |_| {
            let page_token = tokens.last().cloned().unwrap_or_default();
            let page = list(iot::ListDevicesRequest {
                page_token,
                field_mask: field_mask.clone(),
                ..everything.clone()
            })
            .await?;
            tokens.push(page.next_page_token);
            Ok(())
        })
        .await?;
        time(&format!("page of 500, {label}, rest"), async |_| {
            get(format!("{REGISTRY}/devices?fieldMask={mask}&pageToken={}", tokens.pop().unwrap_or_default()))
                .await
        })
        .await?;
    }

    let mut device = Client::sign_in(&gateway.server.connector, &login(&gateway, "device-0")).await?;
    device.send(&device.version.subscribe("/devices/device-0/commands/#", 1)).await?;
    device.receive().await?;
    tokio::spawn(async move {
        while let Ok(Some(Packet::Publish(command))) = device.receive().await {
            let _ = device.send(&mqtt::puback(command.id.unwrap_or_default())).await;
        }
    });
    let (name, path) = (name("device-0"), name("device-0:sendCommandToDevice"));
    time("command, acknowledged, rest", async |_| {
        Ok(admin.post(&path, json!({ "binaryData": "b3Blbg==" })).await?)
    })
    .await?;
    let command =
        iot::SendCommandToDeviceRequest { name, binary_data: "open".into(), subfolder: String::new() };
    time("command, acknowledged, grpc", async |_| {
        Ok(grpc.send_command_to_device(authorized(command.clone())?).await?)
    })
    .await?;
    time("create rest", async |id| {
        let fields = json!({ "id": format!("new-{id}"), "credentials": [gateway.key.credential()] });
        Ok(admin.post(&format!("{REGISTRY}/devices"), fields).await?)
    })
    .await?;
    time("check limits rest", async |id| {
        Ok(admin.post("projects/bench:checkLimits", json!({ "agent": id })).await?)
    })
    .await
}
