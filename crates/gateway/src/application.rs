//! Back ends that read a topic over MQTT.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use weirgate_topics::{Consumer, Subscription, SubscriptionSettings, Terms, Topic};

use crate::{Caller, DeviceName, Gateway, Now, Origin, Permission, Refusal, names, sha256};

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

/// A connected application. Dropping it gives back what it has not acknowledged.
pub struct Application {
    /// Declared before the seat, so that a successor finds the messages free.
    pub consumer: Arc<Consumer>,
    /// Whether it found the session that it had before.
    pub is_resumed: bool,
    pub is_durable: bool,
    caller: Caller,
    seat: Seat,
}

/// Who is connected, by project and then by session.
#[derive(Default)]
pub(crate) struct Applications(Mutex<HashMap<String, HashMap<String, Occupant>>>);

#[derive(Clone, Default)]
struct Occupant {
    replaced: Arc<CancellationToken>,
    chair: Arc<tokio::sync::Mutex<()>>,
}

struct Seat {
    gateway: Arc<Gateway>,
    project: String,
    session: String,
    occupant: Occupant,
    _chair: Option<OwnedMutexGuard<()>>,
}

impl ApplicationRequest {
    /// An application is told from a device by its user name, and a client id that is no device's.
    pub fn is_meant(client_id: &str, user_name: &str) -> bool {
        DeviceName::parse(client_id).is_none() && names::parse("", user_name, ["projects", "topics"]).is_ok()
    }
}

impl Application {
    /// Ready, with the reason, once the connection must end.
    pub fn ended(&self) -> impl Future<Output = Refusal> + use<> {
        let (revoked, replaced) =
            (self.caller.revoked(), (*self.seat.occupant.replaced).clone().cancelled_owned());
        async {
            tokio::select! {
                refusal = revoked => refusal,
                () = replaced => Refusal::Replaced,
            }
        }
    }
}

impl Applications {
    /// The session has been taken over at another node.
    pub(crate) fn unseat(&self, project: &str, session: &str) {
        self.0.lock().get(project).and_then(|seats| seats.get(session)).inspect(|it| it.replaced.cancel());
    }

    pub(crate) fn count(&self, project: &str) -> usize {
        self.0.lock().get(project).map_or(0, HashMap::len)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some(seats) = self.gateway.applications.0.lock().get_mut(&self.project)
            && seats
                .get(&self.session)
                .is_some_and(|other| Arc::ptr_eq(&other.replaced, &self.occupant.replaced))
        {
            seats.remove(&self.session);
        }
    }
}

impl Gateway {
    /// It may hold `terms` of unacknowledged messages.
    pub async fn open_application(
        self: Arc<Self>,
        request: ApplicationRequest,
        terms: Terms,
        origin: Origin,
        now: Now,
    ) -> Result<Application, Refusal> {
        let caller =
            self.operator(&request.secret).inspect_err(|refusal| self.turn_away(origin, refusal, now))?;
        let gateway = self.clone();
        // Its own task, so that a client who leaves cannot stop a subscription's creation halfway.
        let opening = tokio::spawn(async move {
            let opened = gateway.seat_application(&caller, &request, terms).await;
            opened.inspect_err(|refusal| {
                gateway.record_refused_call(&caller, "MqttConnect", &request.topic, refusal)
            })
        });
        opening.await.map_err(|_| Refusal::ShuttingDown)?
    }

    async fn seat_application(
        self: &Arc<Self>,
        caller: &Caller,
        request: &ApplicationRequest,
        terms: Terms,
    ) -> Result<Application, Refusal> {
        let [project, _] = names::parse("The user name", &request.topic, ["projects", "topics"])?;
        caller.require(Permission::Consume, project, None)?;
        let topic = self.existing_topic(&request.topic)?;
        let key = format!("{}\n{}\n{}", request.topic, caller.name(), request.client_id);
        let name = sha256(key.as_bytes())[..12]
            .iter()
            .fold(format!("projects/{project}/subscriptions/mqtt-"), |name, byte| {
                format!("{name}{byte:02x}")
            });
        let seat = self.take_seat(project, &name).await?;

        self.cluster.as_ref().inspect(|cluster| cluster.announce_seat(project, &name));
        let resumable = || {
            self.topics
                .subscription(&name)
                .filter(|old| !request.starts_clean && Arc::ptr_eq(&old.topic, &topic))
        };
        let (mut stored, mut is_resumed) = (resumable(), true);
        if stored.is_none() && (request.persists || self.topics.subscription(&name).is_some()) {
            let renew = async {
                if self.topics.subscription(&name).is_some() {
                    self.topics.delete_subscription(&name).await?;
                }
                match request.persists {
                    true => {
                        self.create_session(caller, &topic, name.clone(), &request.client_id).await.map(Some)
                    }
                    false => Ok(None),
                }
            };
            (stored, is_resumed) = (self.exclusively(renew).await?, false);
        }
        let (is_resumed, is_durable) = (is_resumed && stored.is_some(), stored.is_some());
        let subscription = match stored {
            Some(subscription) => subscription,
            None => Subscription::watching(topic).await?,
        };
        let consumer = Arc::new(Consumer::new(subscription, terms));
        Ok(Application { consumer, is_resumed, is_durable, caller: caller.clone(), seat })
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

    /// Tells whoever has the session to go, and waits until they have.
    async fn take_seat(self: &Arc<Self>, project: &str, session: &str) -> Result<Seat, Refusal> {
        let occupant = {
            let mut all = self.applications.0.lock();
            let (seats, most) =
                (all.entry(project.to_owned()).or_default(), self.options.applications_per_project);
            if !seats.contains_key(session) && seats.len() >= most {
                return Err(Refusal::Exhausted(format!(
                    "The project has {most} MQTT applications connected (applications_per_project)."
                )));
            }
            let occupant = seats.entry(session.to_owned()).or_default();
            std::mem::take(&mut occupant.replaced).cancel();
            occupant.clone()
        };
        let mut seat = Seat {
            gateway: self.clone(),
            project: project.to_owned(),
            session: session.to_owned(),
            occupant,
            _chair: None,
        };
        seat._chair = Some(seat.occupant.chair.clone().lock_owned().await);
        Ok(seat)
    }
}
