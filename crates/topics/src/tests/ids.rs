//! No message id and no ack id is given twice.

use std::collections::HashSet;

use super::*;

#[derive(Default)]
struct Given {
    message_ids: HashSet<u64>,
    ack_ids: HashSet<AckId>,
}

impl Given {
    /// Stores `values`, and leases them and whatever else waits. Each new one must have an id of its own.
    async fn store_and_lease(&mut self, store: &Fixture, new: std::ops::Range<u64>) {
        store.store(new.clone()).await;
        let deliveries = store.consumer("s", 99).await.take().await.unwrap();
        for (delivery, value) in deliveries.iter().zip(values(&deliveries)) {
            assert_eq!(self.message_ids.insert(delivery.message.id), new.contains(&value), "{value}");
            assert!(self.ack_ids.insert(delivery.ack_id));
            assert!(i64::try_from(delivery.message.id).is_ok());
        }
    }
}

#[tokio::test]
async fn a_backup_that_is_restored_twice_repeats_no_id_and_old_acks_delete_nothing_new() {
    let store = Fixture::new().await;
    let mut given = Given::default();
    given.store_and_lease(&store, 0..5).await;
    let backup = store.backup();
    given.store_and_lease(&store, 5..20).await;

    for new in [20..30, 30..40] {
        let restored = Fixture::open(backup.after_kill()).await.unwrap();
        let late: Vec<_> = given.ack_ids.iter().copied().collect();
        given.store_and_lease(&restored, new.clone()).await;
        let subscription = restored.subscription("s").await.unwrap();
        subscription.acknowledge(&late);
        subscription.save().await.unwrap();
        assert_eq!(restored.after_power_cut().await.drain("s").await, list(new));
    }
}

#[tokio::test]
async fn a_topic_that_is_made_again_repeats_no_id() {
    let mut store = Fixture::new().await;
    let mut given = Given::default();
    for new in [0..5, 5..10] {
        given.store_and_lease(&store, new).await;
        store.topics.delete_subscription("s").await.unwrap();
        store.topics.delete_topic("t").await.unwrap();
        store.topic = topic_or_new(&store.topics, "t").await.unwrap();
    }
}

#[tokio::test]
async fn a_message_keeps_its_id_and_gets_a_new_ack_id_each_time() {
    let store = Fixture::new().await;
    let mut given = Given::default();
    given.store_and_lease(&store, 0..3).await;
    let leased: Vec<_> = given.ack_ids.iter().copied().collect();
    store.subscription("s").await.unwrap().extend(&leased, Duration::ZERO);
    given.store_and_lease(&store, 3..4).await;
    given.store_and_lease(&store.after_power_cut().await, 4..5).await;
    assert_eq!((given.message_ids.len(), given.ack_ids.len()), (5, 3 + 4 + 5));
}
