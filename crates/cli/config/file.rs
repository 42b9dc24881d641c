//! The TOML file. A key may be written in any letter case, with `-` or `_`.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use toml::{Table, Value};
use weirgate_gateway::Options;
use weirgate_gateway::quota::{Limits, Quota, Setting};

use super::parse_network;
use crate::args::ServeArgs;

/// A message is held in memory whole, so its size cannot be raised without end.
const MAX_PAYLOAD_BYTES: u64 = 16 << 20;

/// The keys that are also flags, and the rest.
pub(super) fn read(path: &Path) -> Result<(ServeArgs, Options)> {
    let bytes = std::fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let table = text.parse::<Table>().map_err(|error| {
        let line = error
            .span()
            .map_or(0, |span| text.as_bytes().iter().take(span.start).filter(|&&byte| byte == b'\n').count());
        anyhow!("line {}: {}", line + 1, error.message())
    })?;

    let (mut flags, mut options) = (ServeArgs::default(), Options::default());
    for_each_key(&table, |key, value| {
        match key {
            "data_dir" => flags.folder.data_dir = Some(text_of(value)?.into()),
            "demo" => flags.demo = Some(switch(value)?),
            "certs_dir" => flags.certs_dir = Some(text_of(value)?.into()),
            "hostname" => flags.hostname = list(value, |name| Ok(name.to_owned()))?,
            "mqtt_listen" => flags.mqtt_listen = Some(parsed(value, str::parse)?),
            "http_listen" => flags.http_listen = Some(parsed(value, str::parse)?),
            "admin_listen" => flags.admin_listen = Some(parsed(value, str::parse)?),
            "admin_cleartext" => flags.admin_cleartext = Some(switch(value)?),
            "device_cleartext" => flags.device_cleartext = Some(switch(value)?),
            "proxy_protocol_from" => flags.proxy_protocol_from = list(value, parse_network)?,
            "log_format" => flags.log_format = Some(choice(value)?),
            "log_level" => flags.log_level = Some(choice(value)?),
            "queue_bytes" => options.queue_bytes = at_least(4 << 20, value)? as usize,
            "applications_per_project" => options.applications_per_project = number(value)? as usize,
            "storage" => read_storage(section(value)?, &mut options)?,
            "quotas" => options.quotas = read_quotas(section(value)?)?,
            "cluster" => read_cluster(section(value)?, &mut flags)?,
            _ => bail!("unknown key"),
        }
        Ok(())
    })?;
    let largest = options.quotas.get(Quota::EventBytes).max(options.quotas.get(Quota::StateBytes));
    ensure!(
        largest <= MAX_PAYLOAD_BYTES,
        "quotas: event_bytes and state_bytes can be at most {MAX_PAYLOAD_BYTES}"
    );
    ensure!(
        largest * 8 <= options.queue_bytes as u64,
        "queue_bytes must be at least 8 times event_bytes and state_bytes"
    );
    Ok((flags, options))
}

fn read_storage(table: &Table, options: &mut Options) -> Result<()> {
    for_each_key(table, |key, value| {
        match key {
            "retention_seconds" => options.retention.unread = Duration::from_secs(at_least(1, value)?),
            "read_bytes" => options.retention.read_bytes = number(value)?,
            "reserve_bytes" => options.retention.reserve_bytes = number(value)?,
            _ => bail!("unknown key"),
        }
        Ok(())
    })
}

fn read_cluster(table: &Table, flags: &mut ServeArgs) -> Result<()> {
    for_each_key(table, |key, value| {
        match key {
            "postgres" => flags.cluster_postgres = Some(text_of(value)?),
            "nats" => flags.cluster_nats = Some(list(value, |url| Ok(url.to_owned()))?.join(",")),
            "nats_ca" => flags.cluster_nats_ca = Some(text_of(value)?.into()),
            _ => bail!("unknown key"),
        }
        Ok(())
    })
}

fn read_quotas(table: &Table) -> Result<Limits> {
    let (defaults, mut changed) = (Limits::default(), HashMap::<Quota, Setting>::new());
    for_each_key(table, |key, value| {
        let quota: Quota = key.parse().map_err(|_| anyhow!("unknown quota; docs/quotas.md lists them"))?;
        let setting = changed.entry(quota).or_insert(defaults.setting(quota));
        let Some(fields) = value.as_table() else { return number(value).map(|limit| setting.limit = limit) };
        for_each_key(fields, |key, value| {
            match key {
                "limit" => setting.limit = number(value)?,
                "action" if quota.row().is_rate() => setting.action = parsed(value, str::parse)?,
                "action" => bail!("only a rate has an action"),
                _ => bail!("unknown key"),
            }
            Ok(())
        })
    })?;
    Ok(Limits::new(|quota| changed.get(&quota).copied().unwrap_or(defaults.setting(quota))))
}

/// A fault is reported under the key as it was written.
fn for_each_key(table: &Table, mut visit: impl FnMut(&str, &Value) -> Result<()>) -> Result<()> {
    let mut seen = HashMap::new();
    for (written, value) in table {
        let key = written.to_ascii_lowercase().replace('-', "_");
        if let Some(other) = seen.insert(key.clone(), written) {
            bail!("{written}: is the same key as {other}");
        }
        visit(&key, value).with_context(|| written.escape_debug().to_string())?;
    }
    Ok(())
}

fn section(value: &Value) -> Result<&Table> {
    value.as_table().context("must be a [section]")
}

fn text_of(value: &Value) -> Result<String> {
    value
        .as_str()
        .map(str::to_owned)
        .or(value.as_integer().map(|number| number.to_string()))
        .context("must be text in quotes")
}

fn parsed<T>(value: &Value, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
    parse(&text_of(value)?).map_err(anyhow::Error::msg)
}

fn choice<T: clap::ValueEnum>(value: &Value) -> Result<T> {
    let names = || {
        T::value_variants()
            .iter()
            .filter_map(T::to_possible_value)
            .map(|it| it.get_name().to_owned())
            .collect::<Vec<_>>()
    };
    parsed(value, |text| {
        T::from_str(text, true).map_err(|_| format!("must be one of {}", names().join(", ")))
    })
}

/// A list, or one value in place of one.
fn list<T>(value: &Value, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .map(|item| parsed(item, &parse))
        .collect()
}

fn switch(value: &Value) -> Result<bool> {
    value
        .as_bool()
        .or_else(|| value.as_str()?.to_ascii_lowercase().parse().ok())
        .context("must be true or false")
}

fn number(value: &Value) -> Result<u64> {
    let number =
        text_of(value).ok().and_then(|text| text.trim().parse().ok()).filter(|&number| number <= 1 << 53);
    number.context("must be a whole number from 0 to 2^53, with no unit")
}

fn at_least(least: u64, value: &Value) -> Result<u64> {
    Some(number(value)?)
        .filter(|&number| number >= least)
        .with_context(|| format!("must be at least {least}"))
}
