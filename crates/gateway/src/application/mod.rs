//! Back ends that read a topic over MQTT. This file signs them in and finds their session.

mod cleanup;
mod filter_rules;
mod filters;
mod in_flight;
mod leases;
mod reader;
mod reports;
mod resumption;
mod seats;
mod topic_name;
mod unmatched;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use weirgate_topics::{Subscription, SubscriptionSettings, Topic};

pub use self::reader::{Application, Publication, Recipient};
use self::reports::Reports;
use self::resumption::Resumptions;
use self::seats::Seats;
use crate::{Caller, DeviceName, Gateway, Now, Origin, Permission, Refusal, names, sha256};

/// A cluster goes on serving kept sessions while PostgreSQL does not answer.
const RELOAD_PATIENCE: Duration = Duration::from_secs(2);

/// What an application gives when it connects.
#[derive(Clone, Debug)]
pub struct ApplicationRequest {
    /// `projects/P/topics/T`.
    pub topic: String,
    pub secret: String,
    pub client_id: String,
    /// Discard any session that it had.
    pub starts_clean: bool,
    /// Keep the session, as a durable subscription, when it leaves.
    pub persists: bool,
}

/// What this node knows of applications, connected or not.
#[derive(Default)]
pub(crate) struct Applications {
    seats: Seats,
    resumptions: Resumptions,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionKind {
    /// It ends with the connection.
    Clean,
    /// Kept, and made by this connection.
    New,
    /// Kept, and made by an earlier connection.
    Resumed,
}

impl ApplicationRequest {
    /// An application is told from a device by its user name, and a client id that is no device's.
    pub fn is_meant(client_id: &str, user_name: &str) -> bool {
        DeviceName::parse(client_id).is_none() && names::parse("", user_name, ["projects", "topics"]).is_ok()
    }

    /// The name of the subscription that holds its session, if that is kept.
    fn session_name(&self, project: &str, caller: &Caller) -> String {
        let key = format!("{}\n{}\n{}", self.topic, caller.name(), self.client_id);
        let hash: String = sha256(key.as_bytes())[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("projects/{project}/subscriptions/mqtt-{hash}")
    }
}

impl Applications {
    /// The session has been taken over at another node.
    pub(crate) fn unseat(&self, project: &str, session: &str) {
        self.seats.replace(project, session);
        self.resumptions.cancel_cleanup(project, session);
    }

    pub(crate) fn count(&self, project: &str) -> usize {
        self.seats.count(project)
    }
}

impl Gateway {
    pub async fn open_application(
        self: Arc<Self>,
        request: ApplicationRequest,
        origin: Origin,
        now: Now,
    ) -> Result<Application, Refusal> {
        let caller =
            self.operator(&request.secret).inspect_err(|refusal| self.turn_away(origin, refusal, now))?;
        // Its own task, so that a client who leaves cannot stop a subscription's creation halfway.
        let opening = tokio::spawn(async move {
            let opened = self.seat_application(&caller, &request).await;
            opened.inspect_err(|refusal| {
                self.record_refused_call(&caller, "MqttConnect", &request.topic, refusal)
            })
        });
        opening.await.map_err(|_| Refusal::ShuttingDown)?
    }

    async fn seat_application(
        self: &Arc<Self>,
        caller: &Caller,
        request: &ApplicationRequest,
    ) -> Result<Application, Refusal> {
        let [project, _] = names::parse("The user name", &request.topic, ["projects", "topics"])?;
        caller.require(Permission::Consume, project, None)?;
        let topic = self.existing_topic(&request.topic)?;
        let name = request.session_name(project, caller);
        let seat = self.take_seat(project, &name).await?;
        if let Some(cluster) = &self.cluster {
            cluster.announce_seat(project, &name);
            if !request.starts_clean {
                // Another node may have saved a filter a moment ago. Without it, its messages would be skipped.
                let _ = tokio::time::timeout(RELOAD_PATIENCE, self.topics.reload()).await;
            }
        }

        let resumption = self.applications.resumptions.take(project, &name).await;
        let reports = Reports::new(self.clone(), caller.clone(), project, request);
        let resumable = self.topics.subscription(&name).filter(|old| Arc::ptr_eq(&old.topic, &topic));
        if let Some(subscription) = resumable.filter(|_| !request.starts_clean) {
            let resumption = resumption.filter(|resumption| resumption.is_of(&subscription));
            return Ok(Application::new(subscription, SessionKind::Resumed, resumption, reports, seat));
        }
        if self.topics.subscription(&name).is_some() {
            self.exclusively(self.discard_session(&name, request, &reports)).await?;
        }
        if request.persists {
            let created = self.create_session(caller, &topic, name, &request.client_id);
            let subscription = self.exclusively(created).await?;
            return Ok(Application::new(subscription, SessionKind::New, None, reports, seat));
        }
        let subscription = Subscription::watching(topic).await?;
        Ok(Application::new(subscription, SessionKind::Clean, None, reports, seat))
    }

    async fn discard_session(
        &self,
        name: &str,
        request: &ApplicationRequest,
        reports: &Reports,
    ) -> Result<(), Refusal> {
        let Some(old) = self.topics.subscription(name) else { return Ok(()) };
        let unread = old.backlog().await.map_or(0, |backlog| backlog.messages);
        self.topics.delete_subscription(name).await?;
        if unread > 0 {
            reports.discarded_session(unread, request.starts_clean);
        }
        Ok(())
    }

    async fn create_session(
        &self,
        caller: &Caller,
        topic: &Arc<Topic>,
        name: String,
        client_id: &str,
    ) -> Result<Arc<Subscription>, Refusal> {
        names::check_label("The client id", client_id)?;
        let labels = [("mqtt_token", caller.name()), ("mqtt_client_id", client_id)]
            .map(|(key, value)| (key.into(), value.into()));
        let settings = SubscriptionSettings {
            name,
            labels: labels.into(),
            mqtt_filters: Some(BTreeMap::new()),
            ..Default::default()
        };
        self.add_subscription(topic, settings).await
    }
}
