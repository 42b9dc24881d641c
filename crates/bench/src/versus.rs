//! Weirgate and its peers, in turns, under the same load.

use std::time::Duration;

use anyhow::Result;
use weirgate_client::fleet::{Pace, Plan, Protocol};

use crate::load::{self, Figures};
use crate::peers::Peer::{self, Mosquitto, Nats, Nginx, Rumqttd};
use crate::server::{Server, Weirgate};
use crate::{Args, report};

#[derive(Clone, Copy)]
enum Work {
    /// The ratio is of CPU per message.
    Paced,
    /// The ratio is of messages a second.
    FlatOut(u16),
    Http,
    Idle,
    Connect,
}

const BROKERS: &[Peer] = &[Mosquitto, Rumqttd, Nats];
const ROWS: [(&str, usize, Work, &[Peer]); 6] = [
    ("versus/paced", 2_000, Work::Paced, BROKERS),
    ("versus/flat-out", 2_000, Work::FlatOut(1), BROKERS),
    ("versus/pipelined", 50, Work::FlatOut(32), BROKERS),
    ("versus/idle-memory", 10_000, Work::Idle, BROKERS),
    ("versus/connect", 10_000, Work::Connect, BROKERS),
    ("versus/http", 2_000, Work::Http, &[Nginx]),
];

pub(crate) async fn run(args: &Args) -> Result<()> {
    for (row, devices, work, peers) in ROWS.into_iter().filter(|(row, ..)| args.wants(row)) {
        let is_wanted = |peer: &&Peer| {
            args.peers
                .as_ref()
                .is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(&format!("{peer:?}"))))
        };
        let (mut ours, mut theirs) =
            (Vec::new(), Vec::from_iter(peers.iter().filter(is_wanted).map(|peer| (peer, Vec::new()))));
        for _ in 0..args.rounds {
            let mut gateway = Weirgate::start(devices).await?;
            ours.push(measure(&gateway.server, gateway.plan(devices), work, args.span()).await?);
            gateway.restart().await?;
            for (peer, outcomes) in &mut theirs {
                let plan = Plan { has_short_client_ids: **peer == Rumqttd, ..gateway.plan(devices) };
                match measure(&peer.start(&gateway).await?, plan, work, args.span()).await {
                    Ok(outcome) => outcomes.push(outcome),
                    Err(error) => report(&format!("{row} {peer:?}"), format_args!("failed a round: {error}")),
                }
            }
        }
        let Some((our_score, text)) = median(ours) else { continue };
        report(&format!("{row} Weirgate"), text);
        for (peer, (score, text)) in
            theirs.into_iter().filter_map(|(peer, outcomes)| Some((peer, median(outcomes)?)))
        {
            report(
                &format!("{row} {peer:?}"),
                format_args!("{text}  Weirgate is at {:.2}x", our_score / score),
            );
        }
    }
    Ok(())
}

fn median(mut outcomes: Vec<(f64, String)>) -> Option<(f64, String)> {
    outcomes.sort_by(|a, b| a.0.total_cmp(&b.0));
    outcomes.get(outcomes.len() / 2).cloned()
}

/// The figure that is compared, and all of them as text.
async fn measure(server: &Server, plan: Plan, work: Work, span: Duration) -> Result<(f64, String)> {
    let (devices, paced) = (plan.ids.len(), Plan { pace: Pace::PerSecond(10.0), ..plan.clone() });
    let by_cpu = |figures: Figures| (figures.cpu_micros, figures.to_string());
    Ok(match work {
        Work::Paced => by_cpu(load::publish(server, paced, true, span).await?),
        Work::Http => {
            by_cpu(load::publish(server, Plan { protocol: Protocol::Http, ..paced }, false, span).await?)
        }
        Work::FlatOut(in_flight) => {
            let figures =
                load::publish(server, Plan { pace: Pace::FlatOut { in_flight }, ..plan }, true, span).await?;
            (figures.per_second, figures.to_string())
        }
        Work::Idle | Work::Connect => {
            let (memory, cpu) = (server.kilobytes("VmRSS")?, server.cpu()?);
            let _fleet = load::connect(server, plan).await?;
            // What a connect leaves to be written later is counted too.
            tokio::time::sleep(Duration::from_secs(12)).await;
            let (gained, unit) = match work {
                Work::Idle => (server.kilobytes("VmRSS")? - memory, "KB"),
                _ => ((server.cpu()? - cpu).as_secs_f64() * 1e6, "µs CPU"),
            };
            (gained / devices as f64, format!("{:>8.1} {unit} each", gained / devices as f64))
        }
    })
}
