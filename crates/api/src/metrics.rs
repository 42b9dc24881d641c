//! `/metrics`, in Prometheus's text format.
//!
//! Labels are project, subscription and quota ids, and fixed words. None comes from a device, and
//! the rules for ids leave nothing in them to escape.

use std::collections::BTreeMap;
use std::fmt::{Display, Write as _};

use hyper::header::{CONTENT_TYPE, HeaderValue};
use weirgate_gateway::{ProjectReport, Reason, Refusal};
use weirgate_rest::Reply;

use crate::Call;

/// Each family's help text and samples.
#[derive(Default)]
struct Families(BTreeMap<&'static str, (&'static str, String)>);

impl Families {
    fn add(&mut self, name: &'static str, help: &'static str, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let _ = writeln!(
            self.0.entry(name).or_insert((help, String::new())).1,
            "weirgate_{name}{labels} {value}"
        );
    }

    fn text(&self) -> String {
        let family = |(name, (help, samples)): (&&str, &(&str, String))| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            format!("# HELP weirgate_{name} {help}\n# TYPE weirgate_{name} {kind}\n{samples}")
        };
        self.0.iter().map(family).collect()
    }
}

/// A token sees its own project, and the state of the process.
pub(crate) async fn scrape(call: &Call) -> Result<Reply, Refusal> {
    let (gateway, mut families) = (&call.gateway, Families::default());
    for id in gateway.projects(&call.caller) {
        let project = format!("project=\"{id}\"");
        add_project(&mut families, &project, &gateway.node_report(&call.caller, &id)?);
        for view in gateway.quotas(&call.caller, &id)? {
            let Some(usage) = view.usage else { continue };
            let labels = format!("{project},quota=\"{}\"", view.quota);
            families.add("quota_usage", "Present usage of a project-wide quota.", &labels, usage);
            families.add("quota_limit", "Limit of a project-wide quota.", &labels, view.setting.limit);
        }
        for subscription in gateway.monitored_subscriptions(&call.caller, &id)? {
            // The rest matters most when this cannot be had.
            let found = tokio::join!(subscription.backlog(), gateway.backlog_age(&subscription));
            let (settings, (Ok(backlog), Ok(age))) = (subscription.settings(), found) else { break };
            let labels = format!(
                "{project},subscription=\"{}\"",
                settings.name.rsplit('/').next().unwrap_or_default()
            );
            let age = age.as_secs();
            families.add(
                "subscription_backlog_messages",
                "Unacknowledged messages.",
                &labels,
                backlog.messages,
            );
            families.add(
                "subscription_backlog_bytes",
                "Estimated size of the unacknowledged messages.",
                &labels,
                backlog.bytes,
            );
            families.add(
                "subscription_backlog_age_seconds",
                "Age of the oldest unacknowledged message.",
                &labels,
                age,
            );
            families.add(
                "subscription_expired_messages_total",
                "Messages that expired unread.",
                &labels,
                backlog.expired,
            );
        }
    }

    let health = gateway.health();
    for (bridge, count) in ["mqtt", "http"].into_iter().zip(health.failed_sign_ins) {
        families.add(
            "failed_sign_ins_total",
            "Handshakes and sign-ins that failed.",
            &format!("bridge=\"{bridge}\""),
            count,
        );
    }
    if let Some(cluster) = health.cluster {
        families.add(
            "cluster_nodes",
            "Nodes of the cluster that this one hears, itself included.",
            "",
            cluster.nodes,
        );
        families.add(
            "cluster_ready",
            "1 when this node takes devices and clients.",
            "",
            u8::from(cluster.trouble.is_none()),
        );
        families.add(
            "cluster_postgres_up",
            "1 when this node reaches PostgreSQL.",
            "",
            u8::from(cluster.has_postgres),
        );
    } else {
        families.add("disk_free_bytes", "Free space on the disk of the data folder.", "", health.space.free);
    }
    families.add("disk_low", "1 when the disk is running short.", "", u8::from(health.disk_is_low));
    families.add(
        "disk_full",
        "1 when devices are not acknowledged for lack of room.",
        "",
        u8::from(health.disk_is_full),
    );
    families.add(
        "disk_failing",
        "1 when devices are not acknowledged because writes fail.",
        "",
        u8::from(health.disk_is_failing),
    );
    families.add(
        "disk_damaged",
        "1 when a consumer has met messages that are damaged on disk.",
        "",
        u8::from(health.disk_is_damaged),
    );
    families.add(
        "expired_messages_total",
        "Messages that expired unread, over all topics.",
        "",
        health.expired_messages,
    );
    families.add(
        "activity_entries_dropped_total",
        "Activity entries that found no room in memory.",
        "",
        health.dropped_entries,
    );
    for (name, expiry) in health.certificates {
        families.add(
            "certificate_expiry_timestamp_seconds",
            "When a served certificate expires.",
            &format!("certificate=\"{name}\""),
            expiry,
        );
    }

    let mut reply = Reply::new(families.text().into());
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(reply)
}

fn add_project(families: &mut Families, project: &str, report: &ProjectReport) {
    let counters = &report.counters;
    for (bridge, traffic) in
        [("mqtt", &counters.traffic[0]), ("http", &counters.traffic[1]), ("check_limits", &counters.checks)]
    {
        let labels = format!("{project},bridge=\"{bridge}\"");
        families.add(
            "messages_received_total",
            "Messages from signed-in devices: accepted plus refused.",
            &labels,
            traffic.received(),
        );
        families.add("messages_accepted_total", "Messages that were admitted.", &labels, traffic.accepted);
        families.add(
            "accepted_bytes_total",
            "Payload bytes that were admitted.",
            &labels,
            traffic.accepted_bytes,
        );
        for (reason, count) in Reason::ALL.into_iter().zip(traffic.refused) {
            families.add(
                "messages_refused_total",
                "Messages that were refused.",
                &format!("{labels},reason=\"{}\"", reason.as_str()),
                count,
            );
        }
    }
    for (reason, count) in Reason::ALL.into_iter().zip(counters.connects_refused) {
        let labels = format!("{project},reason=\"{}\"", reason.as_str());
        families.add("mqtt_connects_refused_total", "Connects refused after a good sign-in.", &labels, count);
    }
    families.add("mqtt_connects_total", "Connects that were admitted.", project, counters.connects);
    families.add("mqtt_connections", "Devices connected over MQTT.", project, report.mqtt_connections);
    families.add("mqtt_applications", "Applications connected over MQTT.", project, report.applications);
    for (reason, count) in
        [("too_large", counters.skipped_too_large), ("rejected", counters.skipped_rejected)]
    {
        families.add(
            "mqtt_skipped_messages_total",
            "Messages that matched an MQTT application's filters, and that it could not take.",
            &format!("{project},reason=\"{reason}\""),
            count,
        );
    }
    families.add(
        "http_active_devices",
        "Devices that used HTTP in the last five minutes.",
        project,
        report.http_devices,
    );
    families.add("devices", "Registered devices.", project, report.devices);
    families.add("stored_bytes", "Size of the project's topics on disk.", project, report.stored_bytes);
    families.add(
        "activity_entries_over_quota_total",
        "Activity entries that the log quotas kept out.",
        project,
        counters.entries_over_quota,
    );
}
