//! Quotas, custom limits, requests for more, and `:checkLimits`.

use std::str::FromStr;

use serde_json::{Value, json};
use weirgate_gateway::quota::{Action, Kind, LimitId, Quota, Unit};
use weirgate_gateway::registry::{CustomLimit, IncreaseRequest, ProjectSettings};
use weirgate_gateway::{LimitCheck, LimitPatch, NewLimit, ProjectPatch, QuotaPatch, QuotaView, Refusal};

use crate::Call;
use crate::json::{request, time_json};
use crate::operations::{Named, ids};

/// Replies give amounts as numbers, which are exact up to here.
const MAX_AMOUNT: u64 = 1 << 53;

request!(QuotaChange { name: String, limit: Option<u64>, action: Option<String>, update_mask: String });
request!(Increase { name: String, quota: String, limit: Option<u64>, reason: String });
request!(LimitFields {
    name: String,
    id: String,
    scope: Option<String>,
    agent: Option<String>,
    dimension: Option<String>,
    window: Option<String>,
    limit: Option<u64>,
    action: Option<String>,
    made_by_owner: bool,
    update_mask: String,
});
request!(Check { name: String, agent: String, user: String, tokens: u64, bytes: u64 });
request!(SettingsChange { name: String, bytes_per_token: Option<u64>, stored_bytes_limit: Option<u64>, update_mask: String });

pub(crate) async fn list_quotas(call: Call, request: Named) -> Result<Value, Refusal> {
    let (project, _) = ids(&request.name);
    Ok(
        json!({ "quotas": call.gateway.quotas(&call.caller, project)?.into_iter().map(write_quota).collect::<Value>() }),
    )
}

pub(crate) async fn get_quota(call: Call, request: Named) -> Result<Value, Refusal> {
    let (project, id) = ids(&request.name);
    Ok(write_quota(call.gateway.quotas(&call.caller, project)?[quota(id)? as usize]))
}

pub(crate) async fn update_quota(call: Call, request: QuotaChange) -> Result<Value, Refusal> {
    let (project, id) = ids(&request.name);
    let patch =
        QuotaPatch { limit: amount("limit", request.limit)?, action: word("action", &request.action)? };
    if patch.limit.is_none() && patch.action.is_none() {
        return Err(Refusal::invalid("The body", "must hold limit or action"));
    }
    call.gateway.update_quota(&call.caller, project, quota(id)?, patch).await.map(write_quota)
}

pub(crate) async fn list_requests(call: Call, request: Named) -> Result<Value, Refusal> {
    let (project, _) = ids(&request.name);
    let requests = call.gateway.project_settings(&call.caller, project)?.increase_requests;
    Ok(
        json!({ "quotaRequests": requests.iter().rev().map(|request| write_request(project, request)).collect::<Value>() }),
    )
}

pub(crate) async fn request_increase(call: Call, request: Increase) -> Result<Value, Refusal> {
    let (project, _) = ids(&request.name);
    let (quota, limit) = (quota(&request.quota)?, required("limit", amount("limit", request.limit)?)?);
    Ok(write_request(
        project,
        &call.gateway.request_increase(&call.caller, project, quota, limit, &request.reason).await?,
    ))
}

pub(crate) async fn decide(call: Call, request: Named, grant: bool) -> Result<Value, Refusal> {
    let (project, id) = ids(&request.name);
    Ok(write_request(
        project,
        &call.gateway.decide_increase(&call.caller, project, number(id)?, grant).await?,
    ))
}

pub(crate) async fn list_limits(call: Call, request: Named) -> Result<Value, Refusal> {
    let (project, _) = ids(&request.name);
    let limits = call.gateway.project_settings(&call.caller, project)?.limits;
    Ok(json!({ "limits": limits.iter().map(|limit| write_limit(project, limit)).collect::<Value>() }))
}

pub(crate) async fn create_limit(call: Call, request: LimitFields) -> Result<Value, Refusal> {
    let (project, _) = ids(&request.name);
    let new = NewLimit {
        scope: required("scope", word("scope", &request.scope)?)?,
        agent: request.agent.filter(|agent| !agent.is_empty()),
        dimension: required("dimension", word("dimension", &request.dimension)?)?,
        window: required("window", word("window", &request.window)?)?,
        limit: required("limit", amount("limit", request.limit)?)?,
        action: word("action", &request.action)?.unwrap_or(Action::Deny),
    };
    Ok(write_limit(project, &call.gateway.create_limit(&call.caller, project, new).await?))
}

pub(crate) async fn get_limit(call: Call, request: Named) -> Result<Value, Refusal> {
    let (project, id) = ids(&request.name);
    Ok(write_limit(project, &find_limit(&call, project, id)?))
}

/// A limit that was fetched can be sent back whole.
pub(crate) async fn update_limit(call: Call, request: LimitFields) -> Result<Value, Refusal> {
    let (project, id) = ids(&request.name);
    let old = find_limit(&call, project, id)?;
    let fixed = [
        ("scope", word("scope", &request.scope)?.is_none_or(|scope| old.scope == scope)),
        (
            "dimension",
            word("dimension", &request.dimension)?.is_none_or(|dimension| old.dimension == dimension),
        ),
        ("agent", request.agent.is_none() || request.agent == old.agent),
    ];
    if let Some((field, _)) = fixed.iter().find(|(_, is_unchanged)| !is_unchanged) {
        return Err(Refusal::invalid(*field, "cannot be changed. Create another limit and delete this one"));
    }
    let patch = LimitPatch {
        limit: amount("limit", request.limit)?,
        window: word("window", &request.window)?,
        action: word("action", &request.action)?,
    };
    Ok(write_limit(project, &call.gateway.update_limit(&call.caller, project, old.number, patch).await?))
}

pub(crate) async fn delete_limit(call: Call, request: Named) -> Result<(), Refusal> {
    let (project, id) = ids(&request.name);
    call.gateway.delete_limit(&call.caller, project, number(id)?).await
}

pub(crate) async fn check_limits(call: Call, request: Check) -> Result<(), Refusal> {
    let Check { name, agent, user, tokens, bytes } = request;
    amount("tokens", Some(tokens)).and(amount("bytes", Some(bytes)))?;
    let check = LimitCheck {
        agent: &agent,
        user: Some(user.as_str()).filter(|user| !user.is_empty()),
        bytes,
        tokens,
    };
    call.gateway.check_limits(&call.caller, ids(&name).0, check).await
}

pub(crate) async fn get_settings(call: Call, request: Named) -> Result<Value, Refusal> {
    call.gateway.project_settings(&call.caller, ids(&request.name).0).map(write_settings)
}

pub(crate) async fn update_settings(call: Call, request: SettingsChange) -> Result<Value, Refusal> {
    let patch = ProjectPatch {
        bytes_per_token: amount("bytesPerToken", request.bytes_per_token)?,
        stored_bytes_limit: amount("storedBytesLimit", request.stored_bytes_limit)?,
    };
    call.gateway.update_project(&call.caller, ids(&request.name).0, patch).await.map(write_settings)
}

fn find_limit(call: &Call, project: &str, id: &str) -> Result<CustomLimit, Refusal> {
    let (limits, number) = (call.gateway.project_settings(&call.caller, project)?.limits, number(id)?);
    limits
        .into_iter()
        .find(|limit| limit.number == number)
        .ok_or_else(|| Refusal::NotFound(format!("The limit {id}")))
}

fn quota(id: &str) -> Result<Quota, Refusal> {
    id.parse().map_err(|_| Refusal::NotFound(format!("The quota {}", Refusal::quote(id))))
}

fn number(id: &str) -> Result<u32, Refusal> {
    id.trim_start_matches("limit-").parse().map_err(|_| Refusal::NotFound(Refusal::quote(id)))
}

pub(crate) fn word<T: FromStr<Err = String>>(
    field: &str,
    given: &Option<String>,
) -> Result<Option<T>, Refusal> {
    given.as_deref().map(|text| text.parse().map_err(|rule| Refusal::invalid(field, rule))).transpose()
}

fn amount(field: &str, given: Option<u64>) -> Result<Option<u64>, Refusal> {
    if given > Some(MAX_AMOUNT) { Err(Refusal::invalid(field, "must be at most 2^53")) } else { Ok(given) }
}

fn required<T>(field: &str, given: Option<T>) -> Result<T, Refusal> {
    given.ok_or_else(|| Refusal::invalid(field, "is required"))
}

fn write_quota(QuotaView { quota, setting, default, usage }: QuotaView) -> Value {
    let row = quota.row();
    let unit = match row.unit() {
        Unit::Count => "count",
        Unit::Bytes => "bytes",
        Unit::Seconds => "seconds",
    };
    let mut entry = json!({
        "id": row.id, "limit": setting.limit, "usage": usage.unwrap_or_default(), "adjustable": row.adjustable,
        "default": default, "unit": unit, "scope": row.scope(), "counts": row.counts,
    });
    if let Kind::Rate { dimension, window, .. } = row.kind {
        (entry["dimension"], entry["window"], entry["action"]) =
            (json!(dimension), json!(window), json!(setting.action));
    }
    entry
}

fn write_limit(project: &str, limit: &CustomLimit) -> Value {
    let id = LimitId::Custom(limit.number).to_string();
    let mut entry = json!({
        "name": format!("projects/{project}/limits/{id}"), "id": id, "scope": limit.scope, "dimension": limit.dimension,
        "window": limit.window, "limit": limit.limit, "action": limit.action, "madeByOwner": limit.made_by_owner,
    });
    limit.agent.iter().for_each(|agent| entry["agent"] = json!(agent));
    entry
}

fn write_request(project: &str, request: &IncreaseRequest) -> Value {
    let state = request.granted.map_or("PENDING", |granted| if granted { "GRANTED" } else { "DECLINED" });
    json!({
        "name": format!("projects/{project}/quotaRequests/{}", request.number), "id": request.number.to_string(),
        "quota": request.quota, "limit": request.limit, "reason": request.reason, "requestedBy": request.requested_by,
        "createTime": time_json(request.time), "state": state,
    })
}

fn write_settings(settings: ProjectSettings) -> Value {
    json!({ "bytesPerToken": settings.bytes_per_token, "storedBytesLimit": settings.stored_bytes_limit.unwrap_or_default() })
}
