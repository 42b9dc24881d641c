//! Copying a single node's topics into JetStream.

use bytes::BytesMut;

use super::cursor::{self, CursorDocument};
use super::document::{self, TopicDocument};
use super::stream::{Publisher, encode};
use super::{Engines, Stream, age};
use crate::embedded::cursor::Cursor;
use crate::embedded::retention::{Holding, holdings};
use crate::{Consumer, Error, Retention, Subscription, Terms, Topics, random_id, versioned};

impl Topics {
    /// Copies every kept message of the embedded log, in place of any earlier attempt. It gives the
    /// documents to store, which make the copy count. Each subscription goes on from its oldest
    /// unacknowledged message.
    pub async fn copy_to(
        &self,
        engines: &Engines,
        retention: Retention,
    ) -> Result<Vec<(String, String)>, Error> {
        let mut documents = Vec::new();
        for Holding { topic, log, subscriptions } in
            holdings(self).into_iter().filter(|it| !it.topic.settings.internal)
        {
            let stored =
                TopicDocument { settings: topic.settings.clone(), id: log.id, base: log.first() - 1 };
            let stream = Stream::new(engines, log.id, stored.base);
            stream.delete().await?;
            stream
                .create(age(
                    &topic.settings,
                    retention,
                    subscriptions.iter().map(|it| it.settings().retention),
                ))
                .await?;

            let everything = Subscription::on_log(topic.clone(), Cursor::watching(log.clone(), log.first()));
            let terms = Terms { max_messages: usize::MAX, max_bytes: usize::MAX, lease: None };
            let (consumer, mut publisher) =
                (Consumer::new(everything, terms), Publisher::new(stream.clone()));
            // A damaged stretch leaves a gap in the numbers, and none in the stream.
            let mut starts: Vec<_> = subscriptions.iter().map(|cursor| (cursor.oldest(), 1)).collect();
            loop {
                let (deliveries, mut buffer) = (consumer.take().await?, BytesMut::new());
                if deliveries.is_empty() {
                    break;
                }
                let messages = deliveries.iter().map(|delivery| &delivery.message);
                for (oldest, start) in &mut starts {
                    *start += messages.clone().filter(|message| message.number < *oldest).count() as u64;
                }
                publisher
                    .publish(
                        messages
                            .map(|it| encode(it.id, it.time, &it.attributes, &it.payload, &mut buffer))
                            .collect(),
                    )
                    .await?;
                consumer.subscription.acknowledge(&deliveries.iter().map(|it| it.ack_id).collect::<Vec<_>>());
            }

            for (subscription, (_, start)) in subscriptions.iter().zip(starts) {
                let (settings, epoch) = ((*subscription.settings()).clone(), random_id()?);
                stream.add_consumer(epoch, Some(start), true).await?;
                let name = cursor::document_name(&settings.name);
                documents.push((name, versioned::write(&CursorDocument { settings, topic: log.id, epoch })?));
            }
            let name = match self.is_deleted(&topic) {
                true => document::deleted_name(log.id),
                false => document::topic_name(&topic.settings.name),
            };
            documents.push((name, versioned::write(&stored)?));
        }
        Ok(documents)
    }
}
