//! What an operator asks beyond Google's APIs: tokens, activity, usage, who is online, backlogs.

use serde_json::{Value, json};
use weirgate_gateway::quota::Dimension;
use weirgate_gateway::registry::{Detail, Ranking, Token};
use weirgate_gateway::{
    ActivityFilter, Refusal, RegistryPatch, RegistryView, Status, Usage, UsageSubject, parse_role, role_name,
};

use crate::Call;
use crate::json::{request, time_json};
use crate::limits::word;
use crate::paging::{bad_token, next_token, paging};

request!(Named { name: String });
request!(NewToken { parent: String, name: String, role: String });
request!(ActivityRequest { name: String, device: Option<String>, agent: Option<String>, status: Option<String>, page_size: i32, page_token: String });
request!(UsageRequest { name: String, agent: Option<String>, user: Option<String> });
request!(TopRequest { name: String, agent: Option<String>, by: Option<String>, count: Option<u64> });
request!(PresenceConfig { name: String, pubsub_topic_name: String });

/// The project and the last id in `projects/P` or `projects/P/things/ID`.
pub(crate) fn ids(name: &str) -> (&str, &str) {
    (name.split('/').nth(1).unwrap_or_default(), name.rsplit('/').next().unwrap_or_default())
}

pub(crate) async fn get_entrance(call: Call, _: Named) -> Result<Value, Refusal> {
    let entrance = call.gateway.entrance(&call.caller);
    Ok(json!({ "mqttPort": entrance.mqtt_port, "httpPort": entrance.http_port, "ca": entrance.ca }))
}

pub(crate) async fn list_projects(call: Call, _: Named) -> Result<Value, Refusal> {
    let write = |id| json!({ "name": format!("projects/{id}"), "id": id });
    Ok(json!({ "projects": call.gateway.projects(&call.caller).into_iter().map(write).collect::<Value>() }))
}

pub(crate) async fn list_tokens(call: Call, request: Named) -> Result<Value, Refusal> {
    Ok(
        json!({ "tokens": call.gateway.tokens(&call.caller, ids(&request.name).0)?.iter().map(write_token).collect::<Value>() }),
    )
}

pub(crate) async fn create_token(call: Call, request: NewToken) -> Result<Value, Refusal> {
    let role = parse_role("role", &request.role)?;
    let (token, secret) =
        call.gateway.create_token(&call.caller, ids(&request.parent).0, &request.name, role).await?;
    let mut reply = write_token(&token);
    reply["token"] = secret.into();
    Ok(reply)
}

pub(crate) async fn revoke_token(call: Call, request: Named) -> Result<(), Refusal> {
    let (project, name) = ids(&request.name);
    call.gateway.revoke_token(&call.caller, project, name).await
}

pub(crate) async fn list_activity(call: Call, request: ActivityRequest) -> Result<Value, Refusal> {
    let paging = paging(request.page_size, &request.page_token)?;
    let status = |name: String| {
        let found = Status::ALL.into_iter().find(|status| status.as_str().eq_ignore_ascii_case(&name));
        found.ok_or_else(|| {
            Refusal::invalid(
                "status",
                format_args!("must be one of {}", Status::ALL.map(Status::as_str).join(", ")),
            )
        })
    };
    let filter = ActivityFilter {
        device: request.device,
        agent: request.agent,
        status: request.status.map(status).transpose()?,
        before: (!paging.after.is_empty())
            .then(|| paging.after.parse().map_err(|_| bad_token()))
            .transpose()?,
        page_size: if paging.size == 0 { 100 } else { paging.size },
    };
    let page = call.gateway.activity(&call.caller, ids(&request.name).0, &filter).await?;
    let entries = page.items.iter().map(|entry| {
        let mut fields = json!(entry);
        fields.as_object_mut().map(|fields| fields.shift_insert(0, "time".into(), time_json(entry.time)));
        fields
    });
    let mut reply = json!({ "entries": entries.collect::<Value>() });
    if page.has_more {
        reply["nextPageToken"] = next_token(&page, |entry| entry.time.to_string()).into();
    }
    Ok(reply)
}

pub(crate) async fn get_usage(call: Call, request: UsageRequest) -> Result<Value, Refusal> {
    let subject = match (request.agent, request.user) {
        (None, None) => UsageSubject::Tenant,
        (Some(agent), None) => UsageSubject::Agent(agent),
        (None, Some(user)) => UsageSubject::User(user),
        (Some(agent), Some(user)) => UsageSubject::UserOfAgent { agent, user },
    };
    let usage = call.gateway.usage(&call.caller, ids(&request.name).0, subject).await?;
    let periods = usage.periods.iter().map(|period| {
        let mut fields = amounts(&period.totals);
        fields["startTime"] = time_json(period.start * 1_000_000);
        (fields["peakSecond"], fields["peakMinute"]) =
            (amounts(&period.peak_second), amounts(&period.peak_minute));
        fields
    });
    let mut reply = write_usage(&usage);
    reply["periods"] = periods.collect();
    Ok(reply)
}

pub(crate) async fn top_consumers(call: Call, request: TopRequest) -> Result<Value, Refusal> {
    let (project, count) = (ids(&request.name).0, request.count.unwrap_or(10));
    let by = match word("by", &request.by)? {
        Some(Dimension::Bytes) => Ranking::Bytes,
        Some(Dimension::Tokens) => Ranking::Tokens,
        Some(Dimension::Requests) | None => Ranking::Requests,
    };
    let users = call.gateway.top_users(&call.caller, project, request.agent.as_deref(), by, count).await?;
    let mut reply = json!({ "users": users.iter().map(write_usage).collect::<Value>() });
    if request.agent.is_none() {
        reply["agents"] = call
            .gateway
            .top_agents(&call.caller, project, by, count)
            .await?
            .iter()
            .map(write_usage)
            .collect();
    }
    Ok(reply)
}

pub(crate) async fn get_connection(call: Call, request: Named) -> Result<Value, Refusal> {
    let status = call
        .gateway
        .device(&call.caller, &request.name, Detail { status: true, ..Detail::default() })
        .await?
        .device
        .status;
    let mut reply = json!({ "online": status.is_online() });
    if let Some((number, began)) = status.session {
        (reply["session"], reply["connectTime"]) = (number.to_string().into(), time_json(began));
    }
    if let Some((time, reason)) = status.left.map(|left| *left) {
        (reply["disconnectTime"], reply["disconnectReason"]) = (time_json(time), reason.into());
    }
    Ok(reply)
}

pub(crate) async fn get_presence_config(call: Call, request: Named) -> Result<Value, Refusal> {
    call.gateway.registry(&call.caller, &request.name).await.map(write_presence_config)
}

pub(crate) async fn update_presence_config(call: Call, request: PresenceConfig) -> Result<Value, Refusal> {
    let topic = Some(request.pubsub_topic_name).filter(|topic| !topic.is_empty());
    let patch = RegistryPatch { presence_topic: Some(topic), ..RegistryPatch::default() };
    call.gateway.update_registry(&call.caller, &request.name, patch).await.map(write_presence_config)
}

pub(crate) async fn get_backlog(call: Call, request: Named) -> Result<Value, Refusal> {
    let subscription = call.gateway.subscription(&call.caller, &request.name)?;
    let (backlog, age) = (subscription.backlog().await?, call.gateway.backlog_age(&subscription).await?);
    let mut reply = json!({
        "messages": backlog.messages, "bytes": backlog.bytes, "leased": backlog.leased, "expired": backlog.expired,
        "oldestAgeSeconds": age.as_secs(),
    });
    if let Some(time) = subscription.oldest_time().await? {
        reply["oldestPublishTime"] = time_json(time);
    }
    Ok(reply)
}

pub(crate) async fn get_storage(call: Call, request: Named) -> Result<Value, Refusal> {
    Ok(json!({ "bytes": call.gateway.topic(&call.caller, &request.name)?.stored_bytes() }))
}

fn write_token(token: &Token) -> Value {
    json!({
        "name": token.name, "role": role_name(token.role), "member": format!("serviceAccount:{}", token.name),
        "createTime": time_json(token.created),
    })
}

fn write_presence_config(view: RegistryView) -> Value {
    view.registry.settings.presence_topic.map_or(json!({}), |topic| json!({ "pubsubTopicName": topic }))
}

fn amounts(values: &[u64]) -> Value {
    Value::Object(
        ["requests", "bytes", "tokens", "denied"]
            .into_iter()
            .zip(values)
            .map(|(name, &value)| (name.into(), value.into()))
            .collect(),
    )
}

fn write_usage(usage: &Usage) -> Value {
    let mut fields = amounts(&usage.totals);
    if let UsageSubject::Agent(agent) | UsageSubject::UserOfAgent { agent, .. } = &usage.subject {
        fields["agent"] = json!(agent);
    }
    if let UsageSubject::User(user) | UsageSubject::UserOfAgent { user, .. } = &usage.subject {
        fields["user"] = json!(user);
    }
    fields
}
