//! `weirgate simulate`: a fleet of made-up devices, to size a deployment by.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use weirgate_client::fleet::{Fleet, Pace, Plan, Protocol, Totals};
use weirgate_client::mqtt::Version;
use weirgate_client::{Connector, DeviceKey, Method};

use crate::exit::{Exit, status_of};
use crate::output::{counted, note, print_json, printable, progress, say};
use crate::remote::{Remote, SIMULATION_PROJECT, last_id};
use crate::serve::raise_file_limit;
use crate::text::{parse_duration, quoted};

/// Its devices' keys are replaced on each run, so it never uses a registry that was named to it.
const REGISTRY: &str = "locations/local/registries/weirgate-simulated";
/// Connecting is given up once no further device has got in for this long.
const STALLED: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(
    after_help = "It runs in the project `simulation`, apart from your fleet and its quotas, unless --project names another."
)]
pub(crate) struct Simulate {
    /// How many devices
    #[arg(long, short = 'n', value_name = "N", default_value = "100", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    devices: u32,
    /// Messages a second from each device. 0 only connects
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_rate)]
    rate: f64,
    /// Bytes in each message
    #[arg(long, value_name = "BYTES", default_value = "256", value_parser = clap::value_parser!(u32).range(..=16 << 20))]
    size: u32,
    /// How the devices connect
    #[arg(long, default_value = "mqtt", ignore_case = true)]
    protocol: Bridge,
    /// How long they publish. Ctrl-C ends it sooner
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    /// Where devices reach the gateway [default: the endpoint's host]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// [default: the one that the gateway listens on]
    #[arg(long)]
    port: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Bridge {
    Mqtt,
    Mqtt5,
    Http,
}

impl Simulate {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        if let Some(open_files) = raise_file_limit(self.devices.into()) {
            return Err(Exit::Usage.because(format!(
                "the open-file limit, {open_files}, is too low for that many devices; raise it with ulimit -n"
            )));
        }
        let project = remote.args.project.as_deref().map_or(SIMULATION_PROJECT, last_id);
        self.advise_on_quotas(remote, project).await?;
        let (plan, entrance) = (self.plan(project)?, remote.entrance().await?);
        if entrance.is_public {
            return Err(Exit::Usage.because(
                "a simulated device pins a CA, so give --ca with that of the endpoint's certificate",
            ));
        }
        let port = self.port.unwrap_or(if self.protocol == Bridge::Http {
            entrance.http_port
        } else {
            entrance.mqtt_port
        });
        let connector = Connector::new(self.host.as_ref().unwrap_or(&entrance.host), port, &entrance.ca)?;
        let line = progress().with_message(format!("Registering {}", counted(self.devices.into(), "device")));
        register(remote, &plan).await?;

        let (began, fleet) = (Instant::now(), Fleet::connect(plan, connector));
        let (stats, mut most, mut grew) = (fleet.stats.clone(), 0, Instant::now());
        while !fleet.all_connected(Duration::from_millis(200)).await && grew.elapsed() < STALLED {
            let connected = stats.totals().connected;
            (most, grew) = if connected > most { (connected, Instant::now()) } else { (most, grew) };
            line.set_message(format!("Connected {connected} of {}", self.devices));
        }
        let (Totals { connected, failures: retries, .. }, connecting) = (stats.totals(), began.elapsed());
        if connected == 0 {
            return Err(Exit::Unreachable
                .because(format!("no device got in on port {port}: {}", stats.totals().last_trouble)));
        }

        let began = Instant::now();
        fleet.publish();
        let show_progress = async {
            loop {
                let before = stats.totals().acknowledged;
                tokio::time::sleep(Duration::from_secs(1)).await;
                let Totals { connected, acknowledged, refused, failures, .. } = stats.totals();
                let (seconds, rate) = (began.elapsed().as_secs(), acknowledged - before);
                let status = format!(
                    "{seconds} s: {connected} connected, {rate} acknowledged a second, {refused} refused, {} dropped",
                    failures - retries
                );
                if line.is_hidden() { note(status) } else { line.set_message(status) }
            }
        };
        tokio::select! {
            () = tokio::time::sleep(self.duration) => {}
            _ = tokio::signal::ctrl_c() => {}
            () = show_progress => {}
        }
        let (totals, seconds, latencies) =
            (fleet.stop().await, began.elapsed().as_secs_f64(), stats.take_latencies());
        line.finish_and_clear();

        let millis =
            |fraction| latencies.percentile(fraction).map(|time| (time.as_secs_f64() * 1e5).round() / 100.0);
        let summary = json!({
            "devices": self.devices, "connected": connected, "connectSeconds": connecting.as_secs_f64(), "connectRetries": retries,
            "seconds": seconds,
            "sent": totals.sent, "acknowledged": totals.acknowledged, "refused": totals.refused, "dropped": totals.failures - retries,
            "perSecond": (totals.acknowledged as f64 / seconds).round(),
            "latencyMs": { "p50": millis(0.5), "p90": millis(0.9), "p99": millis(0.99), "max": millis(1.0) },
        });
        if remote.out.json {
            print_json(&summary)?
        } else {
            say(describe(&summary))?
        }
        if totals.acknowledged < totals.sent || totals.failures > retries || connected < self.devices.into() {
            let cause = format!(
                "{} `weirgate why --project {}` has the refusals",
                printable(&totals.last_trouble),
                quoted(project)
            );
            return Err(Exit::Partial.because(format!("not all was acknowledged. {}", cause.trim_start())));
        }
        Ok(())
    }

    fn plan(&self, project: &str) -> Result<Plan> {
        let registry = format!("projects/{project}/{REGISTRY}");
        Ok(Plan {
            protocol: match self.protocol {
                Bridge::Mqtt => Protocol::Mqtt(Version::V311),
                Bridge::Mqtt5 => Protocol::Mqtt(Version::V5),
                Bridge::Http => Protocol::Http,
            },
            pace: Pace::PerSecond(self.rate),
            payloads: Plan::payloads_of(self.size as usize),
            ..Plan::new(&registry, "sim", self.devices as usize, DeviceKey::new_es256()?)
        })
    }

    /// A run that meets a quota measures the quota, which may or may not be what was wanted.
    async fn advise_on_quotas(&self, remote: &Remote, project: &str) -> Result<()> {
        let (devices, is_http) = (u64::from(self.devices), self.protocol == Bridge::Http);
        // A tenth is added, since messages do not fall evenly into a window.
        let events = (f64::from(self.devices) * self.rate * 66.0).ceil() as u64;
        let needs = [
            ("devices_per_project", devices),
            (if is_http { "http_devices_per_project" } else { "mqtt_connections_per_project" }, devices),
            ("events_per_project", events),
            ("connects_and_requests_per_project", if is_http { events } else { devices }),
        ];
        for quota in remote.all(&format!("projects/{project}"), "/quotas", "quotas").await? {
            let is_short =
                |(id, needed): &&(&str, u64)| quota["id"] == *id && quota["limit"].as_u64() < Some(*needed);
            if let Some((id, needed)) = needs.iter().find(is_short) {
                let command = format!(
                    "weirgate quotas set {id} {needed} --project {}{}",
                    quoted(project),
                    remote.flags
                );
                note(format_args!(
                    "This load may meet {id}. To measure the machine and not the quota:\n  {command}"
                ));
            }
        }
        Ok(())
    }
}

/// Routes the fleet to a topic that keeps its messages for as short a time as is allowed.
async fn register(remote: &Remote, plan: &Plan) -> Result<()> {
    let topic = format!("projects/{}/topics/{}", plan.project(), last_id(REGISTRY));
    match remote.call(Method::PUT, &topic, "", json!({ "messageRetentionDuration": "600s" })).await {
        Err(error) if status_of(&error) != "ALREADY_EXISTS" => return Err(error),
        _ => {}
    }
    let registry = json!({ "eventNotificationConfigs": [{ "pubsubTopicName": topic }] });
    remote.post(&plan.registry, ":import", json!({ "registry": registry })).await?;
    plan.register(&remote.admin).await.map_err(|error| remote.explain(error))
}

fn describe(summary: &Value) -> String {
    let number = |name: &str| summary[name].as_f64().unwrap_or_default();
    let latencies =
        summary["latencyMs"].as_object().into_iter().flatten().filter(|(_, time)| time.is_number());
    let latencies: Vec<_> = latencies.map(|(name, time)| format!("{name} {time} ms")).collect();
    format!(
        "Connected     {} of {} in {:.1} s, after {} retries\n\
         Acknowledged  {} of {} in {:.1} s, {} a second\n\
         Trouble       {} messages refused, {} connections dropped\n\
         Latency       {}",
        number("connected"),
        number("devices"),
        number("connectSeconds"),
        number("connectRetries"),
        number("acknowledged"),
        number("sent"),
        number("seconds"),
        number("perSecond"),
        number("refused"),
        number("dropped"),
        if latencies.is_empty() { "-".into() } else { latencies.join(", ") },
    )
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let is_usable = |rate: &f64| *rate == 0.0 || (0.000_1..=1e6).contains(rate);
    text.parse().ok().filter(is_usable).ok_or("must be 0, or a number from 0.0001 to 1000000")
}
