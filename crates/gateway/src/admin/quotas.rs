//! A project's built-in quotas and settings, and requests for more.

use std::sync::Arc;

use weirgate_quota::{Action, Quota, Setting};
use weirgate_registry::{IncreaseRequest, ProjectSettings};

use crate::cluster::Gauges;
use crate::project::{Policy, Project};
use crate::{Caller, Gateway, Permission, Refusal, names};

const MAX_REQUESTS: usize = 100;

#[derive(Clone, Copy, Debug)]
pub struct QuotaView {
    pub quota: Quota,
    pub setting: Setting,
    /// What the configuration gives.
    pub default: u64,
    /// The project's, or that of its fullest location. `None` for a limit on one device or request.
    pub usage: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QuotaPatch {
    pub limit: Option<u64>,
    pub action: Option<Action>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ProjectPatch {
    pub bytes_per_token: Option<u64>,
    /// Zero lifts the cap.
    pub stored_bytes_limit: Option<u64>,
}

impl Gateway {
    pub fn quotas(&self, caller: &Caller, project: &str) -> Result<Vec<QuotaView>, Refusal> {
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let project = self.project_or_blank(project)?;
        let gauges = self.gauges(&project);
        Ok(Quota::ALL.map(|quota| self.view_quota(&project, &gauges, quota)).to_vec())
    }

    pub async fn update_quota(
        &self,
        caller: &Caller,
        project: &str,
        quota: Quota,
        patch: QuotaPatch,
    ) -> Result<QuotaView, Refusal> {
        let change = |settings: &mut ProjectSettings| self.patch_quota(caller, settings, quota, patch);
        self.change_project(caller, "UpdateQuota", project, &format!("quotas/{quota}"), change).await?;
        let project = self.project_or_blank(project)?;
        Ok(self.view_quota(&project, &self.gauges(&project), quota))
    }

    /// The project's settings, custom limits and requests, and its effective bytes per token.
    pub fn project_settings(&self, caller: &Caller, project: &str) -> Result<ProjectSettings, Refusal> {
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let policy = self.project_or_blank(project)?.policy.load_full();
        Ok(ProjectSettings { bytes_per_token: Some(policy.bytes_per_token()), ..policy.settings.clone() })
    }

    pub async fn update_project(
        &self,
        caller: &Caller,
        project: &str,
        patch: ProjectPatch,
    ) -> Result<ProjectSettings, Refusal> {
        let change =
            |settings: &mut ProjectSettings| {
                if let Some(bytes) = patch.bytes_per_token {
                    if bytes == 0 {
                        return Err(Refusal::invalid("bytesPerToken", "must be at least 1"));
                    }
                    // A cheaper token would loosen every limit on tokens.
                    if settings.limits.iter().any(|limit| {
                        limit.made_by_owner && limit.dimension == weirgate_quota::Dimension::Tokens
                    }) {
                        caller.require_owner(
                            "change bytesPerToken while a limit that the owner made counts tokens",
                        )?;
                    }
                    settings.bytes_per_token = Some(bytes);
                }
                if let Some(cap) = patch.stored_bytes_limit {
                    caller.require_owner("cap a project's stored bytes")?;
                    settings.stored_bytes_limit = Some(cap).filter(|&cap| cap > 0);
                }
                Ok(())
            };
        self.change_project(caller, "UpdateProject", project, "settings", change).await?;
        self.project_settings(caller, project)
    }

    pub async fn request_increase(
        &self,
        caller: &Caller,
        project: &str,
        quota: Quota,
        limit: u64,
        reason: &str,
    ) -> Result<IncreaseRequest, Refusal> {
        let change = |settings: &mut ProjectSettings| {
            check_adjustable(quota)?;
            names::check_label("reason", reason.trim())?;
            let ceiling = self.ceiling(settings, quota);
            if limit <= ceiling {
                return Err(Refusal::invalid(
                    "limit",
                    format_args!("must be above the {ceiling} that is allowed already"),
                ));
            }
            // Only decided requests make way for new ones.
            if settings.increase_requests.len() >= MAX_REQUESTS {
                let decided = settings.increase_requests.iter().position(|request| request.granted.is_some());
                let full =
                    || Refusal::Exhausted(format!("{MAX_REQUESTS} requests are waiting for the owner."));
                settings.increase_requests.remove(decided.ok_or_else(full)?);
            }
            settings.last_number += 1;
            let (reason, requested_by, time) =
                (reason.trim().to_owned(), caller.name().to_owned(), self.clock.now().unix);
            let request = IncreaseRequest {
                number: settings.last_number,
                quota,
                limit,
                reason,
                requested_by,
                time,
                granted: None,
            };
            settings.increase_requests.push(request.clone());
            Ok(request)
        };
        self.change_project(caller, "RequestQuotaIncrease", project, &format!("quotas/{quota}"), change).await
    }

    pub async fn decide_increase(
        &self,
        caller: &Caller,
        project: &str,
        number: u32,
        grant: bool,
    ) -> Result<IncreaseRequest, Refusal> {
        let change = |settings: &mut ProjectSettings| {
            caller.require_owner("grant or decline an increase")?;
            let request = settings.increase_requests.iter_mut().find(|request| request.number == number);
            let request = request.ok_or_else(|| Refusal::NotFound(format!("The request {number}")))?;
            if request.granted.replace(grant).is_some() {
                return Err(Refusal::Precondition("The request has been decided already.".into()));
            }
            let request = request.clone();
            if grant {
                let limit = request.limit.max(self.ceiling(settings, request.quota));
                self.patch_quota(
                    caller,
                    settings,
                    request.quota,
                    QuotaPatch { limit: Some(limit), action: None },
                )?;
            }
            Ok(request)
        };
        self.change_project(
            caller,
            "DecideQuotaIncrease",
            project,
            &format!("quotaRequests/{number}"),
            change,
        )
        .await
    }

    /// Stores the changed settings and swaps the project's limits. Usage so far is kept.
    pub(super) async fn change_project<T>(
        &self,
        caller: &Caller,
        method: &'static str,
        project: &str,
        resource: &str,
        change: impl FnOnce(&mut ProjectSettings) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let write = async {
            caller.require(Permission::ManageLimits, project, None)?;
            let project = self.project_or_blank(project)?;
            let mut settings = project.policy.load().settings.clone();
            let outcome = change(&mut settings)?;
            self.establish(&project).await?;
            self.store.put_project(&project.id, &settings).await?;
            project.policy.store(Arc::new(Policy::new(settings, &self.options.quotas)));
            Ok(outcome)
        };
        self.write(caller, method, &format!("projects/{project}/{resource}"), write).await
    }

    fn ceiling(&self, settings: &ProjectSettings, quota: Quota) -> u64 {
        settings
            .quotas
            .get(&quota)
            .and_then(|changed| changed.ceiling)
            .unwrap_or(self.options.quotas.get(quota))
    }

    fn patch_quota(
        &self,
        caller: &Caller,
        settings: &mut ProjectSettings,
        quota: Quota,
        patch: QuotaPatch,
    ) -> Result<(), Refusal> {
        let ceiling = self.ceiling(settings, quota);
        let changed = settings.quotas.entry(quota).or_default();
        if let Some(limit) = patch.limit {
            if limit > self.options.quotas.get(quota) && limit > ceiling {
                check_adjustable(quota)?;
            }
            if caller.is_owner() {
                (changed.ceiling, changed.lowered) = (Some(limit), None);
            } else if limit > ceiling {
                return Err(Refusal::Denied(format!(
                    "Only the owner may raise {quota} above {ceiling}. Ask for an increase."
                )));
            } else if !quota.row().is_rate() {
                caller.require_owner("change a limit that is not a rate")?;
            } else {
                changed.lowered = Some(limit).filter(|&limit| limit < ceiling);
            }
        }
        if let Some(action) = patch.action {
            if !quota.row().is_rate() {
                return Err(Refusal::invalid(
                    "action",
                    format_args!("applies only to a rate, and {quota} is none"),
                ));
            }
            if action == Action::Observe {
                caller.require_owner("set a quota to observe")?;
            }
            changed.action = Some(action);
        }
        Ok(())
    }

    fn view_quota(&self, project: &Project, gauges: &Gauges, quota: Quota) -> QuotaView {
        let state = project.state.lock();
        let (locations, open) = (state.locations.iter(), gauges.locations.iter().map(|(_, open)| open));
        let usage = match quota {
            Quota::DevicesPerProject => Some(locations.map(|location| location.devices).max()),
            Quota::RegistriesPerProject => Some(locations.map(|location| location.registries).max()),
            Quota::MqttConnectionsPerProject => Some(open.map(|[connections, _]| *connections).max()),
            Quota::HttpDevicesPerProject => Some(open.map(|[_, http_devices]| *http_devices).max()),
            _ => gauges.rates.iter().find(|(rate, _)| *rate == quota).map(|(_, used)| Some(*used)),
        };
        let (setting, default) =
            (project.policy.load().limits.setting(quota), self.options.quotas.get(quota));
        QuotaView { quota, setting, default, usage: usage.map(Option::unwrap_or_default) }
    }
}

fn check_adjustable(quota: Quota) -> Result<(), Refusal> {
    if quota.row().adjustable {
        return Ok(());
    }
    Err(Refusal::invalid(
        "limit",
        format_args!(
            "of {quota} cannot be raised through the API. Set it under [quotas] in the configuration"
        ),
    ))
}
