//! Looking over the streams. JetStream deletes by age itself; this counts, and mends what is missing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::cursor::{self, CursorDocument};
use super::{Cursor, Store, document};
use crate::upkeep::report_expired;
use crate::{Error, Topic, Upkeep, versioned};

/// Each round asks JetStream about every topic and subscription.
const EVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Survey {
    next: Option<Instant>,
    /// By topic, as last seen.
    unread_bytes: Vec<(String, u64)>,
}

impl Store {
    /// Read messages cannot be deleted early, so only unread ones count against a cap.
    pub(crate) async fn tidy(&self, caps: Vec<(String, u64)>) -> Upkeep {
        let (survey, mut upkeep) = (&mut *self.survey.lock().await, Upkeep::default());
        if survey.next.is_none_or(|next| next <= Instant::now()) {
            let (is_first, mut unread_bytes) = (survey.next.is_none(), Vec::new());
            for topic in self.names.topics("") {
                // The configuration's retention may have changed since the last start.
                if is_first {
                    let _ = self.fit_retention(&topic, None).await;
                }
                // Trouble with JetStream is reported where it stops a message.
                let bytes = self.look_over(&topic, &mut upkeep.expired).await.ok();
                let last_seen = || survey.unread_bytes.iter().find(|(name, _)| *name == topic.settings.name);
                let bytes = bytes.or_else(|| last_seen().map(|(_, bytes)| *bytes));
                unread_bytes.push((topic.settings.name.clone(), bytes.unwrap_or(0)));
            }
            *survey = Survey { next: Some(Instant::now() + EVERY), unread_bytes };
        }
        for (prefix, cap) in caps {
            let capped = survey.unread_bytes.iter().filter(|(name, _)| name.starts_with(&prefix));
            upkeep.over_cap.extend((capped.map(|(_, bytes)| bytes).sum::<u64>() >= cap).then_some(prefix));
        }
        upkeep
    }

    /// Gives the bytes that are unread.
    async fn look_over(&self, topic: &Arc<Topic>, expired: &mut u64) -> Result<u64, Error> {
        let Some(stream) = topic.jetstream() else { return Ok(0) };
        let (before, name) = (stream.last_seen(), &topic.settings.name);
        let state = match stream.state().await {
            Err(Error::Gone) if self.is_stored(topic).await? => {
                tracing::error!(
                    topic = name,
                    "JetStream has lost this topic's stream, and its messages; it starts anew"
                );
                return stream.create(self.age_of(topic, None)).await.map(|()| 0);
            }
            state => state?,
        };
        let subscriptions = self.names.subscriptions_of(topic);
        if subscriptions.is_empty() && before.messages > 0 {
            *expired += report_expired(name, state.first_seq.saturating_sub(before.first_seq));
        }
        let mut most_unread = if subscriptions.is_empty() { state.messages } else { 0 };
        for cursor in subscriptions.iter().filter_map(|it| it.jetstream()) {
            match cursor.survey(state.first_seq).await {
                Ok(_) if topic.settings.internal => {}
                Ok((lost, unread)) => {
                    *expired += report_expired(&cursor.settings().name, lost);
                    most_unread = most_unread.max(unread);
                }
                Err(Error::Gone) => self.mend(cursor).await?,
                Err(error) => return Err(error),
            }
        }
        Ok(most_unread * (state.bytes / state.messages.max(1)))
    }

    /// Another node may have deleted it a moment ago.
    async fn is_stored(&self, topic: &Topic) -> Result<bool, Error> {
        let name = document::topic_name(&topic.settings.name);
        let Some(text) = self.engines.store.document(&name).await? else { return Ok(false) };
        Ok(versioned::read::<document::TopicDocument>(&name, text.as_bytes())?.id == topic.batches.id)
    }

    async fn mend(&self, cursor: &Cursor) -> Result<(), Error> {
        let (subscription, epoch) = (&cursor.settings().name, cursor.state.lock().epoch);
        let name = cursor::document_name(subscription);
        let Some(text) = self.engines.store.document(&name).await? else { return Ok(()) };
        if versioned::read::<CursorDocument>(&name, text.as_bytes())?.epoch != epoch {
            return Ok(());
        }
        tracing::error!(
            subscription,
            "JetStream has lost this subscription's place; it starts at the oldest message"
        );
        // Under a new epoch, so that no earlier ack id can name a message of a stream that was made anew.
        cursor.restart_at(None).await
    }
}
