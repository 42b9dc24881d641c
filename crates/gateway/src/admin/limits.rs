//! Custom limits, and checking a call that some other proxy carries against them.

use weirgate_quota::{Action, Charge, Dimension, Ledgers, Operation, Scope, Subject, Verdict, Window};
use weirgate_registry::{CustomLimit, ProjectSettings};

use crate::activity::{EventType, Note, Outcome};
use crate::cluster::Payer;
use crate::tally::Amounts;
use crate::{Caller, Gateway, Permission, Refusal, UsageSubject, names};

const MAX_LIMITS: usize = 2_000;
/// Each of these is checked for every message of the agent, or of the project.
const MAX_STACKED: usize = 32;

#[derive(Clone, Debug)]
pub struct NewLimit {
    pub scope: Scope,
    /// A device's name, or an agent of `:checkLimits`.
    pub agent: Option<String>,
    pub dimension: Dimension,
    pub window: Window,
    pub limit: u64,
    pub action: Action,
}

/// The scope, agent and dimension say what has been counted so far, so they cannot change.
#[derive(Clone, Copy, Debug, Default)]
pub struct LimitPatch {
    pub limit: Option<u64>,
    pub window: Option<Window>,
    pub action: Option<Action>,
}

#[derive(Clone, Copy, Debug)]
pub struct LimitCheck<'a> {
    pub agent: &'a str,
    pub user: Option<&'a str>,
    pub bytes: u64,
    pub tokens: u64,
}

impl Gateway {
    pub async fn create_limit(
        &self,
        caller: &Caller,
        project: &str,
        new: NewLimit,
    ) -> Result<CustomLimit, Refusal> {
        let NewLimit { scope, agent, dimension, window, limit, action } = new;
        self.allow(caller, Permission::ManageLimits, project, None)?;
        let agent = match agent {
            Some(agent) => Some(self.resolve_agent(project, &agent).await?),
            None => None,
        };
        let change = |settings: &mut ProjectSettings| {
            if !matches!(scope, Scope::Agent | Scope::User | Scope::Tenant) {
                return Err(Refusal::invalid("scope", "must be per_agent, per_user or per_tenant"));
            }
            if scope == Scope::Tenant && agent.is_some() {
                return Err(Refusal::invalid("agent", "must be left out of a per_tenant limit"));
            }
            // A limit on a mistyped device would never fire, and nobody would know.
            if let Some((name, None)) = agent.as_ref().filter(|(name, _)| name.starts_with("projects/")) {
                return Err(Refusal::NotFound(format!(
                    "The device {} of this project",
                    Refusal::quote(name)
                )));
            }
            let agent = agent.map(|(name, _)| name);
            if settings.limits.len() >= MAX_LIMITS
                || settings.limits.iter().filter(|it| it.agent == agent).count() >= MAX_STACKED
            {
                let rule = format!(
                    "A project can have {MAX_LIMITS} custom limits: {MAX_STACKED} for each agent, and {MAX_STACKED} for all."
                );
                return Err(Refusal::Exhausted(rule));
            }
            settings.last_number += 1;
            let (number, made_by_owner) = (settings.last_number, caller.is_owner());
            let created =
                CustomLimit { number, scope, agent, dimension, window, limit, action, made_by_owner };
            settings.limits.push(created.clone());
            Ok(created)
        };
        self.change_project(caller, "CreateLimit", project, "limits", change).await
    }

    /// Usage so far is kept.
    pub async fn update_limit(
        &self,
        caller: &Caller,
        project: &str,
        number: u32,
        patch: LimitPatch,
    ) -> Result<CustomLimit, Refusal> {
        let change = |settings: &mut ProjectSettings| {
            let index = find(settings, number)?;
            let old = &mut settings.limits[index];
            let (limit, window, action) = (
                patch.limit.unwrap_or(old.limit),
                patch.window.unwrap_or(old.window),
                patch.action.unwrap_or(old.action),
            );
            let is_looser = limit > old.limit
                || window.length() < old.window.length()
                || (action == Action::Observe && old.action != action);
            if old.made_by_owner && is_looser {
                caller.require_owner("loosen a limit that the owner made")?;
            }
            (old.limit, old.window, old.action) = (limit, window, action);
            Ok(old.clone())
        };
        self.change_project(caller, "UpdateLimit", project, &format!("limits/limit-{number}"), change).await
    }

    pub async fn delete_limit(&self, caller: &Caller, project: &str, number: u32) -> Result<(), Refusal> {
        let change = |settings: &mut ProjectSettings| {
            let removed = settings.limits.remove(find(settings, number)?);
            if removed.made_by_owner {
                caller.require_owner("delete a limit that the owner made")
            } else {
                Ok(())
            }
        };
        self.change_project(caller, "DeleteLimit", project, &format!("limits/limit-{number}"), change).await
    }

    /// What `subject` has used of a custom limit in the window that ends now. A device is named by its id.
    pub async fn used_of_limit(
        &self,
        caller: &Caller,
        project: &str,
        number: u32,
        subject: &UsageSubject,
    ) -> Result<u64, Refusal> {
        self.allow(caller, Permission::ViewQuotas, project, None)?;
        let subject = match subject {
            UsageSubject::Tenant => Subject::Tenant,
            UsageSubject::Agent(agent) => Subject::Agent(agent.into()),
            UsageSubject::User(user) => Subject::User(user.into()),
            UsageSubject::UserOfAgent { agent, user } => {
                Subject::UserOfAgent(format!("{agent}\n{user}").into())
            }
        };
        Ok(self.used_everywhere(project, subject.into_owned(), number).await)
    }

    /// Charges one call to the project's custom limits, all or none.
    pub async fn check_limits(
        &self,
        caller: &Caller,
        project: &str,
        check: LimitCheck<'_>,
    ) -> Result<(), Refusal> {
        let LimitCheck { agent, user, bytes, tokens } = check;
        self.allow(caller, Permission::CheckLimits, project, None)?;
        user.map_or(Ok(()), |user| names::check_user("user", user))?;
        let (agent, device) = self.resolve_agent(project, agent).await?;
        let project = self
            .directory
            .project(project)
            .ok_or_else(|| Refusal::NotFound(format!("The project {}", Refusal::quote(project))))?;
        let (payer, agent_is_registered) =
            (Payer { project: &project, registry: None, device: None }, device.is_some());
        let charge = Charge {
            operation: Operation::Check,
            bytes,
            tokens,
            agent: &agent,
            agent_is_registered,
            user,
            excuse: None,
        };

        let attempt = || {
            let (state, now) = (&mut *project.state.lock(), self.clock.now());
            let ledgers = Ledgers { tenant: Some(&mut state.ledger), ..Ledgers::default() };
            let outcome =
                match self.admit(payer, &project.policy.load().limits, &charge, ledgers, now.instant)? {
                    Verdict::Admit(observed) => Ok(observed),
                    Verdict::Wait(exceeded) | Verdict::Refuse(exceeded) => Err(Refusal::Quota(exceeded)),
                };
            let amounts = if outcome.is_ok() { Amounts::admitted(bytes, tokens) } else { Amounts::DENIED };
            match &outcome {
                Ok(_) => state.counters.checks.accepted += 1,
                Err(refusal) => state.counters.checks.refused[refusal.reason() as usize] += 1,
            }
            state.tallies.add(&agent, user, amounts, now);
            if device.is_none() {
                state.tallies.add_agent(&agent, amounts, now);
            }
            Some((outcome, amounts, now))
        };
        let (outcome, amounts, now) = self.when_leased(attempt).await?;
        if let Some(device) = device {
            device.state.lock().count(amounts, now);
        }
        let noted = match &outcome {
            Ok(observed) => observed.map(Outcome::Observed),
            Err(refusal) => Some(Outcome::Refused(refusal.clone())),
        };
        if let Some(outcome) = noted {
            self.record_for_agent(
                caller,
                &project,
                &agent,
                Note { event: EventType::CheckLimits, outcome, user },
                now,
            );
        }
        outcome.map(drop)
    }
}

fn find(settings: &ProjectSettings, number: u32) -> Result<usize, Refusal> {
    settings
        .limits
        .iter()
        .position(|limit| limit.number == number)
        .ok_or_else(|| Refusal::NotFound(format!("The limit limit-{number}")))
}
