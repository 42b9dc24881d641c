//! `weirgate config check`.

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use weirgate_gateway::quota::{Limits, Quota};

use super::Config;
use crate::args::ServeArgs;
use crate::output::{note, print_json, say};
use crate::serve::{check_operators_certificates, raise_file_limit};

/// Prints the settings that `serve` would run with, as a file that gives the same. It touches no
/// data and opens no port, so it is safe beside a running gateway.
pub(crate) fn check(args: ServeArgs, as_json: bool) -> Result<()> {
    let config = Config::load(args)?;
    let certificates = check_operators_certificates(&config)?;
    let settings = settings(&config);
    if as_json {
        print_json(&settings)?
    } else {
        say(toml::to_string(&settings)?)?
    }
    for (kind, expiry) in certificates {
        let date = time::OffsetDateTime::from_unix_timestamp(expiry)?.date();
        note(format_args!("{}: an {kind} certificate that ends on {date}", config.certs_dir.display()));
    }
    if let Some(open_files) = raise_file_limit(config.gateway.quotas.get(Quota::MqttConnectionsPerProject)) {
        note(format_args!(
            "The open-file limit of this shell, {open_files}, is below mqtt_connections_per_project."
        ));
    }
    note("The configuration is good.");
    Ok(())
}

fn settings(config: &Config) -> Value {
    let (options, defaults) = (&config.gateway, Limits::default());
    let changed = |quota: Quota| {
        let (setting, default) = (options.quotas.setting(quota), defaults.setting(quota));
        let value = match (setting.action == default.action, setting.limit == default.limit) {
            (true, true) => return None,
            (true, false) => json!(setting.limit),
            (false, _) => json!({ "limit": setting.limit, "action": setting.action }),
        };
        Some((quota.to_string(), value))
    };
    let mut settings = json!({
    "data_dir": config.data_dir.to_string_lossy(),
        "demo": config.demo,
        "hostname": config.hostnames,
        "certs_dir": config.certs_dir.to_string_lossy(),
        "mqtt_listen": config.mqtt_listen,
        "http_listen": config.http_listen,
        "admin_listen": config.admin_listen,
        "admin_cleartext": config.admin_cleartext,
        "device_cleartext": config.device_cleartext,
        "proxy_protocol_from": config.proxy_protocol_from.iter().map(ToString::to_string).collect::<Value>(),
        "log_format": word(&config.log_format),
        "log_level": word(&config.log_level),
        "queue_bytes": options.queue_bytes,
        "applications_per_project": options.applications_per_project,
        "storage": {
            "retention_seconds": options.retention.unread.as_secs(),
            "read_bytes": options.retention.read_bytes,
            "reserve_bytes": options.retention.reserve_bytes,
        },
        "quotas": Quota::ALL.into_iter().filter_map(changed).collect::<Map<_, _>>(),
    });
    if let Some(cluster) = &config.cluster {
        settings["cluster"] = cluster.shown();
    }
    settings
}

fn word(choice: &impl ValueEnum) -> Option<String> {
    choice.to_possible_value().map(|value| value.get_name().to_owned())
}
