//! A made-up day of usage, so that the charts have something to show from the first minute.

use anyhow::Result;
use weirgate_client::fleet::Pace;
use weirgate_gateway::{Period, UsageSubject};

use super::devices::{Group, NOISY, PUMP_STATIONS, PUMPS, pump_id};
use super::project::{NOISY_PER_MINUTE, USER_TOKENS_PER_MINUTE};
use super::{ASSISTANT, ASSISTANT_USERS, Demo, PROJECT};

const PERIODS: usize = 96;

/// One sender, or one of its users.
struct Source {
    agent: String,
    user: Option<String>,
    per_minute: f64,
    tokens_each: u64,
    /// The most requests a minute that its limit lets through.
    cap: u64,
}

impl Demo {
    pub(super) async fn make_up_history(&self) -> Result<()> {
        let now = self.gateway.clock.now().unix_seconds();
        let mut subjects: Vec<(UsageSubject, Vec<Period>)> = Vec::new();
        for source in self.sources() {
            let day = source.day(now);
            for subject in source.subjects() {
                match subjects.iter_mut().find(|(known, _)| *known == subject) {
                    Some((_, sum)) => sum.iter_mut().zip(&day).for_each(|(sum, period)| add(sum, period)),
                    None => subjects.push((subject, day.clone())),
                }
            }
        }
        for (subject, day) in subjects {
            self.gateway.add_usage(&self.owner, PROJECT, &subject, day).await?;
        }
        Ok(())
    }

    fn sources(&self) -> Vec<Source> {
        let device = |registry: &str, id: &str, per_minute| Source {
            agent: format!("{registry}/devices/{id}"),
            user: None,
            per_minute,
            tokens_each: 10,
            cap: u64::MAX,
        };
        let mut sources: Vec<_> =
            (0..PUMPS).map(|index| device(PUMP_STATIONS, &pump_id(index), 40.0)).collect();
        sources.push(Source { cap: NOISY_PER_MINUTE, ..device(PUMP_STATIONS, NOISY, 125.0) });
        // Those that misbehave are alone in their groups.
        for Group { plan, .. } in self.groups().into_iter().filter(|group| group.plan.ids.len() > 1) {
            let Pace::PerSecond(rate) = plan.pace else { continue };
            for (index, id) in plan.ids.iter().enumerate() {
                let user = plan.users.iter().cycle().nth(index).cloned();
                sources.push(Source { user, ..device(&plan.registry, id, rate * 60.0) });
            }
        }
        sources.extend(ASSISTANT_USERS.map(|(user, tokens_each)| Source {
            agent: ASSISTANT.into(),
            user: Some(user.into()),
            per_minute: if tokens_each > 1_000 { 9.0 } else { 26.0 },
            tokens_each,
            cap: USER_TOKENS_PER_MINUTE / tokens_each,
        }));
        sources
    }
}

impl Source {
    /// A swell that is highest at the present.
    fn day(&self, now: i64) -> Vec<Period> {
        let period = |ago: usize| {
            let start = (now / Period::SECONDS - ago as i64) * Period::SECONDS;
            let minutes = (now - start).min(Period::SECONDS) as u64 / 60;
            let swell =
                0.78 + 0.3 * (ago as f64 / 72.0 * std::f64::consts::TAU).cos() * (1.0 - ago as f64 / 200.0);
            let wanted = (self.per_minute * swell * (0.92 + 0.16 * fastrand::f64())).round() as u64;
            let admitted = wanted.min(self.cap);
            let amounts =
                |requests: u64| [requests, requests * self.tokens_each * 4, requests * self.tokens_each];
            let [requests, bytes, tokens] = amounts(admitted * minutes);
            Period {
                start,
                totals: [requests, bytes, tokens, (wanted - admitted) * minutes],
                peak_second: amounts(admitted.div_ceil(30)),
                peak_minute: amounts(admitted),
            }
        };
        (0..PERIODS).rev().map(period).collect()
    }

    fn subjects(&self) -> Vec<UsageSubject> {
        let mut subjects = vec![UsageSubject::Tenant, UsageSubject::Agent(self.agent.clone())];
        if let Some(user) = self.user.clone() {
            subjects.push(UsageSubject::User(user.clone()));
            subjects.push(UsageSubject::UserOfAgent { agent: self.agent.clone(), user });
        }
        subjects
    }
}

/// The senders send side by side, so their peaks add up too.
fn add(sum: &mut Period, period: &Period) {
    let sums = sum.totals.iter_mut().chain(&mut sum.peak_second).chain(&mut sum.peak_minute);
    let parts = period.totals.iter().chain(&period.peak_second).chain(&period.peak_minute);
    sums.zip(parts).for_each(|(sum, part)| *sum += part);
}
