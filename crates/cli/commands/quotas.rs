use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use super::given;
use super::limits::ACTIONS;
use crate::output::{cell, cells};
use crate::remote::Remote;

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List every quota, with the project's usage
    List,
    /// Show one quota, and what it counts
    Describe { quota: String },
    /// Change a quota for this project, at once
    #[command(visible_alias = "update")]
    Set {
        quota: String,
        /// In the quota's unit
        #[arg(required_unless_present = "action")]
        limit: Option<u64>,
        /// What going over a rate does
        #[arg(long, value_parser = ACTIONS)]
        action: Option<String>,
    },
    /// Ask the owner for more
    Request {
        quota: String,
        limit: u64,
        /// For the owner to read
        #[arg(long)]
        reason: String,
    },
    /// List the requests for more
    Requests,
    /// Grant a request, as the owner
    Grant { request: String },
    /// Decline a request, as the owner
    Decline { request: String },
    /// Show the project's settings, or change those that you give
    Settings {
        /// How many payload bytes cost one token
        #[arg(long, value_name = "N")]
        bytes_per_token: Option<u64>,
        /// The most that its topics may hold. 0 lifts the cap
        #[arg(long, value_name = "BYTES")]
        stored_bytes_limit: Option<u64>,
    },
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let decide = async |request: &str, method: &str| {
            let name = remote.in_project("quotaRequests", request).await?;
            show_request(remote, &remote.post(&name, method, json!({})).await?)
        };
        match self {
            Self::List => {
                let columns =
                    ["/id", "/limit", "/usage", "/unit", "/window", "/scope", "/action", "/adjustable"];
                let row = |quota: &Value| cells(quota, &columns);
                let table =
                    remote.out.table("ID\tLIMIT\tUSAGE\tUNIT\tWINDOW\tSCOPE\tACTION\tADJUSTABLE", &row);
                remote.list((&remote.project().await?, "/quotas"), "quotas", None, table).await
            }
            Self::Describe { quota } => remote.describe(&remote.in_project("quotas", &quota).await?).await,
            Self::Set { quota, limit, action } => {
                let name = remote.in_project("quotas", &quota).await?;
                let quota = remote.patch(&name, "", json!({ "limit": limit, "action": action })).await?;
                remote.note_if_unused(&name).await?;
                let action =
                    quota["action"].as_str().map(|action| format!(" ({action})")).unwrap_or_default();
                Ok(remote.out.done(&quota, format_args!("{name} is {}{action}.", quota["limit"]))?)
            }
            Self::Request { quota, limit, reason } => {
                let request = json!({ "quota": quota, "limit": limit, "reason": reason });
                show_request(remote, &remote.post(&remote.project().await?, "/quotaRequests", request).await?)
            }
            Self::Requests => {
                let row =
                    |it: &Value| cells(it, &["/id", "/quota", "/limit", "/state", "/requestedBy", "/reason"]);
                let table = remote.out.table("ID\tQUOTA\tLIMIT\tSTATE\tBY\tREASON", &row);
                remote.list((&remote.project().await?, "/quotaRequests"), "quotaRequests", None, table).await
            }
            Self::Grant { request } => decide(&request, ":grant").await,
            Self::Decline { request } => decide(&request, ":decline").await,
            Self::Settings { bytes_per_token, stored_bytes_limit } => {
                let name = format!("{}/settings", remote.project().await?);
                let fields = given(
                    json!({ "bytesPerToken": bytes_per_token, "storedBytesLimit": stored_bytes_limit }),
                );
                if fields != json!({}) {
                    remote.update(&name, fields).await?;
                }
                remote.describe(&name).await
            }
        }
    }
}

fn show_request(remote: &Remote, request: &Value) -> Result<()> {
    let [id, quota, limit, state] = ["id", "quota", "limit", "state"].map(|field| cell(&request[field]));
    let state = state.to_ascii_lowercase();
    Ok(remote.out.done(request, format_args!("Request {id}, for {quota} of {limit}, is {state}."))?)
}
