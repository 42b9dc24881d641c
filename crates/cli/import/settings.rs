//! The quotas, limits and other settings in Weirgate's own export.

use anyhow::Result;
use serde_json::{Value, json};

use crate::exit::status_of;
use crate::remote::{Remote, last_id};

pub(crate) const DEFAULT_SETTINGS: [(&str, u64); 2] = [("bytesPerToken", 4), ("storedBytesLimit", 0)];
/// Two limits that agree in these are the same one, perhaps changed since.
pub(crate) const LIMIT_IDENTITY: [&str; 4] = ["scope", "agent", "dimension", "window"];

/// Applies a setting where the gateway has none of its own, and says whether that was so.
pub(super) async fn apply(remote: &Remote, name: &str, fields: &Value, dry_run: bool) -> Result<bool> {
    let (parent, kind) = name.rsplit_once('/').unwrap_or_default();
    let (is_unset, request) = match (last_id(parent), kind) {
        _ if name.split('/').count() == 7 => {
            return apply_to_registry(remote, parent, kind, fields, dry_run).await;
        }
        (_, "settings") => {
            let held = remote.get(name, "").await?;
            (DEFAULT_SETTINGS.iter().all(|(field, default)| held[field] == *default), fields.clone())
        }
        ("quotas", _) => {
            let (held, mut request) = (remote.get(name, "").await?, json!({}));
            for (field, default) in [("limit", &held["default"]), ("action", &json!("deny"))] {
                if held[field] == *default && !fields[field].is_null() && fields[field] != *default {
                    request[field] = fields[field].clone();
                }
            }
            (request != json!({}), request)
        }
        _ => {
            let held = remote.all(parent, "", "limits").await?;
            let is_same = |limit: &Value| LIMIT_IDENTITY.iter().all(|field| limit[field] == fields[field]);
            // The export may itself hold several such, as one that observes below one that denies.
            let earlier = fields["alike"].as_u64().unwrap_or_default() as usize;
            let is_unset = held.iter().filter(|limit| is_same(limit)).count() <= earlier;
            if is_unset && !dry_run {
                let request = LIMIT_IDENTITY
                    .iter()
                    .chain(&["limit", "action"])
                    .map(|&field| (field, fields[field].clone()));
                remote.post(parent, "", request.collect()).await?;
            }
            return Ok(is_unset);
        }
    };
    if is_unset && !dry_run {
        remote.patch(name, "", request).await?;
    }
    Ok(is_unset)
}

async fn apply_to_registry(
    remote: &Remote,
    registry: &str,
    kind: &str,
    fields: &Value,
    dry_run: bool,
) -> Result<bool> {
    let is_policy = kind == "iamPolicy";
    let held = match is_policy {
        true => remote.post(registry, ":getIamPolicy", json!({})).await,
        false => remote.get(registry, "/presenceConfig").await,
    };
    let is_unset = match held {
        // The registry would have been created.
        Err(error) if dry_run && status_of(&error) == "NOT_FOUND" => true,
        held => held?[if is_policy { "bindings" } else { "pubsubTopicName" }].is_null(),
    };
    match (is_unset && !dry_run, is_policy) {
        (true, true) => drop(remote.post(registry, ":setIamPolicy", json!({ "policy": fields })).await?),
        (true, false) => drop(remote.patch(registry, "/presenceConfig", fields.clone()).await?),
        (false, _) => {}
    }
    Ok(is_unset)
}
