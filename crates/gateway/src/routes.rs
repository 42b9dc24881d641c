//! A registry in memory, and the topics that its messages go to.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use weirgate_quota::Ledger;
use weirgate_registry::{Registry, RegistrySettings};
use weirgate_topics::{Topic, TopicSettings};

use crate::project::Project;
use crate::{Gateway, Refusal};

pub(crate) struct LiveRegistry {
    pub(crate) number: u64,
    pub(crate) name: String,
    pub(crate) location: String,
    pub(crate) id: String,
    pub(crate) project: Arc<Project>,
    /// Its location's place in the project's list.
    pub(crate) place: usize,
    pub(crate) routes: ArcSwap<Routes>,
    pub(crate) devices: AtomicU64,
    pub(crate) ledger: Mutex<Ledger>,
}

/// A registry's settings, with each topic resolved.
pub(crate) struct Routes {
    pub(crate) settings: RegistrySettings,
    by_subfolder: Vec<(String, Arc<Topic>)>,
    other_events: Arc<Topic>,
    pub(crate) state: Option<Arc<Topic>>,
    pub(crate) presence: Option<Arc<Topic>>,
}

impl LiveRegistry {
    pub(crate) fn is(&self, stored: &Registry) -> bool {
        (self.number, &self.project.id, &self.location, &self.id)
            == (stored.number, &stored.project, &stored.location, &stored.id)
    }

    pub(crate) fn record(&self) -> Registry {
        let (project, settings) = (self.project.id.clone(), self.routes.load().settings.clone());
        Registry {
            number: self.number,
            project,
            location: self.location.clone(),
            id: self.id.clone(),
            settings,
        }
    }
}

impl Routes {
    pub(crate) fn event_topic(&self, subfolder: &str) -> &Topic {
        self.by_subfolder
            .iter()
            .find(|(matches, _)| matches == subfolder)
            .map_or(&self.other_events, |(_, topic)| topic)
    }

    /// Each topic that an event can go to, once.
    pub(crate) fn event_topics(&self) -> Vec<Arc<Topic>> {
        let mut topics: Vec<_> = self.by_subfolder.iter().map(|(_, topic)| topic.clone()).collect();
        topics.push(self.other_events.clone());
        topics.sort_unstable_by_key(Arc::as_ptr);
        topics.dedup_by(|a, b| Arc::ptr_eq(a, b));
        topics
    }

    pub(crate) fn uses(&self, name: &str) -> bool {
        let others = [Some(&self.other_events), self.state.as_ref(), self.presence.as_ref()];
        let mut topics = self.by_subfolder.iter().map(|(_, topic)| topic).chain(others.into_iter().flatten());
        topics.any(|topic| topic.settings.name == name)
    }
}

/// Every topic that `settings` names.
pub(crate) fn named_topics(settings: &RegistrySettings) -> impl Iterator<Item = &String> {
    settings
        .event_routes
        .iter()
        .map(|route| &route.topic)
        .chain(&settings.state_topic)
        .chain(&settings.presence_topic)
}

impl Gateway {
    /// Creates the topics that do not exist yet. A route that matches every event is the last.
    pub(crate) async fn resolve_routes(
        &self,
        project: &str,
        settings: RegistrySettings,
    ) -> Result<Routes, Refusal> {
        let (mut by_subfolder, mut other_events) = (Vec::new(), format!("projects/{project}/topics/events"));
        for route in &settings.event_routes {
            if route.subfolder.is_empty() {
                other_events.clone_from(&route.topic);
            } else {
                by_subfolder.push((route.subfolder.clone(), self.topic_or_new(&route.topic).await?));
            }
        }
        let optional = async |name: &Option<String>| match name {
            Some(name) => self.topic_or_new(name).await.map(Some),
            None => Ok(None),
        };
        let (state, presence) =
            (optional(&settings.state_topic).await?, optional(&settings.presence_topic).await?);
        Ok(Routes {
            other_events: self.topic_or_new(&other_events).await?,
            settings,
            by_subfolder,
            state,
            presence,
        })
    }

    /// The limit on a project's topics does not apply. The caller keeps other changes out.
    pub(crate) async fn topic_or_new(&self, name: &str) -> Result<Arc<Topic>, Refusal> {
        match self.topics.topic(name) {
            Some(topic) => Ok(topic),
            None => Ok(self
                .topics
                .create_topic(TopicSettings { name: name.to_owned(), ..Default::default() })
                .await?),
        }
    }
}
