//! The one outlet for what happened and why: the activity history and the log are both fed here.
//!
//! Entries go to separate histories, each of which keeps only its own newest, so that a flood in one
//! pushes nothing out of another. Repeats of a refusal are folded into one entry with a count.

mod entry;
mod outlet;

use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

use weirgate_quota::{Charge, Exceeded, Ledgers, Operation, Verdict};
use weirgate_registry::{ActivityQuery, LogLevel, Page, UnixMicros};

pub use self::entry::{Entry, EventType, LimitDetails, Status};
pub(crate) use self::outlet::Outlet;
use self::outlet::{History, Lane};
use crate::device::LiveDevice;
use crate::identity::Actor;
use crate::project::Project;
use crate::{Caller, Channel, DeviceName, Gateway, Now, Origin, Permission, Reason, Refusal};

/// Something that happened to a device or an agent.
pub(crate) struct Note<'a> {
    pub(crate) event: EventType,
    pub(crate) outcome: Outcome,
    pub(crate) user: Option<&'a str>,
}

pub(crate) enum Outcome {
    Done(Cow<'static, str>),
    Refused(Refusal),
    /// A session ended for this reason.
    Ended(Refusal),
    /// Held back, and taken later.
    Delayed(Refusal),
    /// Let through by a limit that only observes.
    Observed(Exceeded),
}

/// Which entries to list. With neither `device` nor `agent`, all of the project's.
#[derive(Clone, Debug, Default)]
pub struct ActivityFilter {
    /// A device's name.
    pub device: Option<String>,
    pub agent: Option<String>,
    pub status: Option<Status>,
    /// Only entries older than this time, which pages through them.
    pub before: Option<UnixMicros>,
    pub page_size: usize,
}

impl Note<'_> {
    pub(crate) fn new(event: EventType, outcome: Outcome) -> Self {
        Self { event, outcome, user: None }
    }
}

impl Outcome {
    fn status(&self) -> Status {
        match self {
            Self::Done(_) => Status::Ok,
            Self::Ended(refusal) if refusal.reason() == Reason::Connection => Status::Closed,
            Self::Refused(_) | Self::Ended(_) => Status::Denied,
            Self::Delayed(_) => Status::Delayed,
            Self::Observed(_) => Status::Observed,
        }
    }
}

impl Gateway {
    /// Newest first. The project `-` holds what named no known project, and is the owner's alone.
    pub async fn activity(
        &self,
        caller: &Caller,
        project: &str,
        filter: &ActivityFilter,
    ) -> Result<Page<Entry>, Refusal> {
        self.allow(caller, Permission::ViewActivity, project, None)?;
        let mut query = ActivityQuery {
            project,
            status: filter.status.map(Status::as_str),
            before: filter.before,
            ..Default::default()
        };
        if let Some(name) = filter.device.as_ref().or(filter.agent.as_ref()) {
            let parsed = DeviceName::parse(name).filter(|parsed| parsed.project == project);
            if filter.device.is_some() && parsed.is_none() {
                let rule =
                    format!("must have the form projects/{project}/locations/*/registries/*/devices/*");
                return Err(Refusal::invalid("device", rule));
            }
            let device = match parsed {
                Some(parsed) => self.find_device(parsed).await?,
                None => None,
            };
            match device {
                Some(device) => query.histories = device_histories(device.num_id).to_vec(),
                None => {
                    query.histories =
                        vec![History::of_agent(project, name).number, History::of_strangers(project).number];
                    query.agent = Some(name);
                }
            }
        }
        let size = self.page_size(project, filter.page_size);
        query.limit = size as u64 + 1;
        // While the registry takes no writes, the history still shows what it holds.
        let _ = self.write_activity().await;
        let rows = self.store.activity(&query).await?;
        let read = |(time, text): &(UnixMicros, String)| {
            Some(Entry { time: *time, ..serde_json::from_str(text).ok()? })
        };
        Ok(Page { has_more: rows.len() > size, items: rows.iter().take(size).filter_map(read).collect() })
    }

    /// Records something about a device that has signed in. The caller holds no lock.
    pub(crate) fn record(&self, actor: &Actor, note: Note<'_>, now: Now) {
        let (device, status) = (&*actor.device, note.outcome.status());
        let is_routine = matches!(status, Status::Ok | Status::Closed);
        let least = if status == Status::Ok { LogLevel::Info } else { LogLevel::Error };
        if is_routine && device.log_level(&device.state.lock()) < least {
            return;
        }
        let history =
            History::of_device(device.num_id, if is_routine { Lane::Routine } else { Lane::Refusals });
        let describe = |entry: &mut Entry| {
            entry.device = Some(device.name.to_string());
            entry.gateway = actor.gateway.as_ref().map(|gateway| gateway.id().to_owned());
            entry.set_origin(actor.origin);
        };
        self.record_in_project(&device.registry.project, history, "", note, describe, now);
    }

    /// Records what only the `DEBUG` level keeps.
    pub(crate) fn record_detail(
        &self,
        actor: &Actor,
        event: EventType,
        message: impl FnOnce() -> String,
        now: Now,
    ) {
        if actor.device.log_level(&actor.device.state.lock()) == LogLevel::Debug {
            self.record(actor, Note::new(event, Outcome::Done(message().into())), now);
        }
    }

    pub(crate) fn record_delivery(
        &self,
        actor: &Actor,
        channel: Channel,
        bytes: usize,
        sent: &Result<(), Refusal>,
        now: Now,
    ) {
        let event = if channel == Channel::Config { EventType::Config } else { EventType::Command };
        match sent {
            Ok(()) => self.record_detail(actor, event, || format!("Sent {bytes} bytes."), now),
            Err(refusal) => self.record(actor, Note::new(event, Outcome::Refused(refusal.clone())), now),
        }
    }

    /// Records something about an agent of `:checkLimits`.
    pub(crate) fn record_for_agent(
        &self,
        caller: &Caller,
        project: &Project,
        agent: &str,
        note: Note<'_>,
        now: Now,
    ) {
        let describe = |entry: &mut Entry| {
            (entry.agent, entry.token) = (Some(agent.to_owned()), Some(caller.name().to_owned()))
        };
        self.record_in_project(project, History::of_agent(&project.id, agent), agent, note, describe, now);
    }

    /// Anyone can cause these, so they charge no quota and share no history with other entries.
    pub(crate) fn record_failed_sign_in(
        &self,
        name: Option<DeviceName<'_>>,
        device: Option<&LiveDevice>,
        event: EventType,
        origin: Origin,
        refusal: &Refusal,
        now: Now,
    ) {
        self.counters.failed_sign_ins[origin.bridge as usize].fetch_add(1, Relaxed);
        let project =
            name.map(|name| name.project).filter(|id| self.directory.project(id).is_some()).unwrap_or("-");
        let claimed = name.map(|name| crate::names::excerpt(name.whole, 1024));
        let (history, subject) = match (device, claimed) {
            (Some(device), _) => {
                (History::of_device(device.num_id, Lane::SignIns), Cow::Borrowed(&*device.name))
            }
            (None, Some(claimed)) => (History::of_strangers(project), claimed.into()),
            (None, None) => (History::of_strangers(project), origin.address.to_string().into()),
        };
        let describe = |entry: &mut Entry| {
            entry.device = claimed.map(|_| subject.to_string());
            entry.set_origin(origin);
            true
        };
        self.activity.add(
            project,
            history,
            &subject,
            Note::new(event, Outcome::Refused(refusal.clone())),
            describe,
            now,
        );
    }

    /// Records an admin write, or a refused call. No quota applies, or an admin could hide these.
    pub(crate) fn record_call(
        &self,
        caller: &Caller,
        method: &'static str,
        resource: &str,
        outcome: Outcome,
    ) {
        let resource = crate::names::excerpt(resource, 1024);
        let named = resource.split('/').nth(1).filter(|id| self.directory.project(id).is_some());
        let project = caller.token().map(|token| token.project.as_str()).or(named).unwrap_or("-");
        let device = DeviceName::parse(resource).filter(|name| name.project == project);
        let device = device.and_then(|name| self.directory.loaded_device(name));
        let history = match &device {
            Some(device) => History::of_device(device.num_id, Lane::Admin),
            None => History::of_token(project, caller.name()),
        };
        let describe = |entry: &mut Entry| {
            entry.device = device.as_ref().map(|device| device.name.to_string());
            (entry.token, entry.method, entry.resource) =
                (Some(caller.name().into()), Some(method.into()), Some(resource.into()));
            true
        };
        let subject = format!("{} {method} {resource}", caller.name());
        self.activity.add(
            project,
            history,
            &subject,
            Note::new(EventType::Admin, outcome),
            describe,
            self.clock.now(),
        );
    }

    fn record_in_project(
        &self,
        project: &Project,
        history: History,
        subject: &str,
        note: Note<'_>,
        describe: impl FnOnce(&mut Entry),
        now: Now,
    ) {
        let describe_and_charge = |entry: &mut Entry| {
            describe(entry);
            let state = &mut *project.state.lock();
            let ledgers = Ledgers { tenant: Some(&mut state.ledger), ..Ledgers::default() };
            let verdict = project.policy.load().limits.admit(
                &Charge::new(Operation::LogEntry, entry.size()),
                ledgers,
                now.instant,
            );
            let is_admitted = matches!(verdict, Verdict::Admit(_));
            state.counters.entries_over_quota += u64::from(!is_admitted);
            is_admitted
        };
        self.activity.add(&project.id, history, subject, note, describe_and_charge, now);
    }

    pub(crate) async fn write_activity(&self) -> Result<(), Refusal> {
        self.activity.write(&self.store, self.clock.now()).await
    }
}

pub(crate) fn device_histories(num_id: u64) -> [i64; 4] {
    [Lane::Routine, Lane::Refusals, Lane::SignIns, Lane::Admin]
        .map(|lane| History::of_device(num_id, lane).number)
}
