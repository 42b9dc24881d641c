//! One session for each device across all nodes, and its status where every node can read it.
//!
//! Each node announces the sessions that begin on it, and the one with the higher number stands.

use std::collections::HashSet;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use weirgate_quota::Quota;

use super::Cluster;
use crate::{Gateway, Refusal};

/// Keeps a beat far below NATS's largest message.
const NEWS_PER_BEAT: usize = 4_000;
const STATUSES_PER_WRITE: usize = 2_000;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum News {
    /// A device's `numId`, and the number of its session.
    Session(u64, u64),
    /// An application's project and session.
    Seat(String, String),
}

/// Both sets are bounded by the sessions that can begin between two beats, or by the loaded devices.
#[derive(Default)]
pub(super) struct Sessions {
    news: Mutex<HashSet<News>>,
    pub(super) has_news: Notify,
    /// The devices whose status other nodes should soon see.
    hurried: Mutex<HashSet<u64>>,
}

impl Sessions {
    pub(super) fn take_news(&self) -> Vec<News> {
        let waiting = &mut *self.news.lock();
        let news = waiting.extract_if(|_| true).take(NEWS_PER_BEAT).collect();
        if waiting.is_empty() {
            waiting.shrink_to(64);
        } else {
            self.has_news.notify_one();
        }
        news
    }

    fn announce(&self, news: News) {
        self.news.lock().insert(news);
        self.has_news.notify_one();
    }
}

impl Cluster {
    pub(crate) fn announce_session(&self, num_id: u64, number: u64) {
        self.sessions.announce(News::Session(num_id, number));
    }

    pub(crate) fn announce_seat(&self, project: &str, session: &str) {
        self.sessions.announce(News::Seat(project.to_owned(), session.to_owned()));
    }
}

impl Gateway {
    /// In a cluster, has the device's status written within a second.
    pub(crate) fn hurry_status(&self, num_id: u64) {
        self.cluster.as_ref().inspect(|cluster| _ = cluster.sessions.hurried.lock().insert(num_id));
    }

    pub(super) async fn write_hurried(&self, Cluster { sessions, .. }: &Cluster) -> Result<(), Refusal> {
        let num_ids: Vec<_> = sessions.hurried.lock().extract_if(|_| true).take(STATUSES_PER_WRITE).collect();
        let devices = num_ids.into_iter().filter_map(|num_id| self.directory.loaded_by_number(num_id));
        let statuses: Vec<_> =
            devices.map(|device| (device.num_id, device.state.lock().status.clone())).collect();
        // After a failure, the sweep writes them.
        if statuses.is_empty() { Ok(()) } else { Ok(self.store.put_statuses(&statuses).await?) }
    }

    pub(super) fn hear_news(&self, cluster: &Cluster, news: News) {
        let (num_id, number) = match news {
            News::Session(num_id, number) => (num_id, number),
            News::Seat(project, session) => return self.applications.unseat(&project, &session),
        };
        // The next session here is then the later one, whatever the nodes' clocks say.
        self.session_numbers.go_past(number);
        let is_single = |device: &std::sync::Arc<crate::device::LiveDevice>| {
            device.registry.project.limit(Quota::MqttConnectionsPerDevice) == 1
        };
        if let Some(device) = self.directory.loaded_by_number(num_id).filter(is_single) {
            self.end_sessions_before(&device, number);
            let state = device.state.lock();
            let later = state.links.iter().filter(|link| link.number > number);
            later.for_each(|link| cluster.announce_session(num_id, link.number));
        }
    }

    /// Announces every session again, after news may have been lost.
    pub(super) fn call_the_roll(&self, cluster: &Cluster) {
        for device in self.directory.loaded_devices() {
            device
                .state
                .lock()
                .links
                .iter()
                .for_each(|link| cluster.announce_session(device.num_id, link.number));
        }
    }
}
