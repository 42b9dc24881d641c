use std::pin::pin;
use std::task::{Context, Waker};

use super::*;

fn is_ready(receipt: &mut Receipt) -> bool {
    pin!(receipt).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[tokio::test]
async fn neither_a_receipt_nor_a_consumer_sees_a_message_before_its_sync() {
    let store = Fixture::new().await;
    store.store(0..1).await;
    store.drain("s").await;
    store.disk.stall_syncs(true);
    let mut receipt = store.append(1, 0);
    for _ in 0..100 {
        tokio::task::yield_now().await;
        assert!(!is_ready(&mut receipt));
    }
    assert_eq!(store.drain("s").await, [0; 0]);
    store.disk.stall_syncs(false);
    receipt.await;
    assert_eq!(store.drain("s").await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_is_never_acknowledged_and_is_retried_until_the_disk_mends() {
    for changes in 0..3 {
        let store = Fixture::new().await;
        store.store(0..2).await;
        store.disk.drop_what_fails_to_sync(true);
        store.disk.fail_after(Some(changes));
        let mut receipt = store.append(2, 2 * SECOND);
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert!(!is_ready(&mut receipt) && store.topic.is_failing());

        store.disk.fail_after(None);
        receipt.await;
        store.store(3..4).await;
        assert!(!store.topic.is_failing());
        assert_eq!(store.after_power_cut().await.drain("s").await, list(0..4));
    }
}

#[tokio::test]
async fn sparse_acknowledgements_survive_a_restart() {
    let store = Fixture::new().await;
    store.store(0..60).await;
    let consumer = store.consumer("s", 50).await;
    let mut leased = ids(&consumer.take().await.unwrap());
    let (kept_back, _) = (leased.remove(31), leased.remove(2));
    consumer.subscription.acknowledge(&leased);
    consumer.subscription.save().await.unwrap();

    let store = store.after_power_cut().await;
    store.subscription("s").await.unwrap().acknowledge(&[kept_back]);
    assert_eq!(store.drain("s").await, [vec![2], list(50..60)].concat());
}

#[tokio::test]
async fn topics_and_subscriptions_share_one_sync() {
    let store = Fixture::new().await;
    store.store(0..1).await;
    let consumer = store.consumer("s", 1).await;
    consumer.subscription.acknowledge(&ids(&consumer.take().await.unwrap()));
    let mut topics = Vec::new();
    for name in ["a", "b", "c"] {
        topics.push(topic_or_new(&store.topics, name).await.unwrap());
    }
    let store_in_all = || futures_util::future::join_all(topics.iter().map(|topic| append_to(topic, 1, 0)));

    let before = store.disk.syncs();
    let (_, saved) = tokio::join!(store_in_all(), consumer.subscription.save());
    saved.unwrap();
    assert_eq!(store.disk.syncs() - before, 1);
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_takes_no_writes_can_still_be_drained() {
    let store = Fixture::new().await;
    store.subscription("s").await.unwrap();
    store.store(0..30).await;
    let store = store.after_power_cut().await;
    let subscription = store.subscription("s").await.unwrap();
    store.disk.fail_after(Some(0));
    assert_eq!(store.drain("s").await, list(0..30));
    subscription.save().await.unwrap();
    assert!(matches!(subscription.seek(i64::MAX).await, Err(Error::Unwritable(_))));

    store.disk.fail_after(None);
    store.topics.save_subscriptions().await.unwrap();
    assert_eq!(store.after_power_cut().await.drain("s").await, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn with_no_byte_free_it_starts_is_drained_and_goes_on() {
    for is_clean in [true, false] {
        let store = Fixture::new().await;
        store.subscription("s").await.unwrap();
        store.store(0..10).await;
        reserve_spare(&store.disk);
        store.disk.leave_free(Some(0));
        let disk = if is_clean { store.close().await } else { store.disk.after_kill() };
        disk.leave_free(Some(0));

        release_spare(&disk);
        let store = Fixture::open(disk).await.unwrap();
        store.disk.leave_free(Some(0));
        let mut receipt = store.append(10, 0);
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert!(!is_ready(&mut receipt));
        assert_eq!(store.drain("s").await, list(0..10));
        store.subscription("s").await.unwrap().embedded().unwrap().write().await.unwrap();
        store.tidy_at(0, Retention::default()).await;
        receipt.await;
        assert_eq!(store.after_power_cut().await.drain("s").await, [10]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_waits_for_room_can_be_deleted_to_make_it() {
    let store = Fixture::new().await;
    store.store(0..10).await;
    store.disk.leave_free(Some(0));
    let receipt = store.append(10, 0);
    store.topics.delete_topic("t").await.unwrap();
    receipt.await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(segment_files(&store.disk), [""; 0]);
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name() {
    let disk = Fixture::new().await.close().await;
    let mut bytes = contents(&disk, "manifest.0");
    bytes[12] = 3;
    let checksum = crc32fast::hash(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    disk.create("manifest.0").unwrap().write_at(&bytes, 0).unwrap();
    let error = Fixture::open(disk).await.err().unwrap();
    assert_eq!(error.to_string(), "manifest.0 has format version 3, which needs a newer Weirgate");
}

#[tokio::test]
async fn an_acknowledgement_costs_the_journal_the_same_however_many_gaps_there_are() {
    let store = Fixture::new().await;
    let consumer = store.consumer("s", usize::MAX).await;
    (0..2_000).map(|value| store.append(value, 0)).collect::<Vec<_>>().pop().unwrap().await;
    let mut deliveries = Vec::new();
    while deliveries.len() < 2_000 {
        deliveries.extend(consumer.take().await.unwrap());
    }
    let ids = ids(&deliveries);
    consumer.subscription.acknowledge(&ids.iter().copied().step_by(2).collect::<Vec<_>>());
    consumer.subscription.save().await.unwrap();

    // A frame with all the gaps would fill the journal, and each such one brings a checkpoint's syncs.
    let before = store.disk.syncs();
    for id in ids.iter().skip(1).step_by(2).take(50) {
        consumer.subscription.acknowledge(&[*id]);
        consumer.subscription.save().await.unwrap();
    }
    assert!(store.disk.syncs() - before < 100);
    let store = store.after_power_cut().await;
    assert_eq!(store.subscription("s").await.unwrap().backlog().await.unwrap().messages, 950);
    assert_eq!(store.drain("s").await[..3], [101, 103, 105]);
}

#[tokio::test]
async fn a_start_after_a_crash_leaves_nothing_of_a_deleted_topic() {
    let store = Fixture::new().await;
    store.store(7..8).await;
    store.topics.delete_topic("t").await.unwrap();
    let store = Fixture::open(store.disk.after_kill()).await.unwrap();
    for name in store.disk.list().unwrap() {
        assert!(!contents(&store.disk, &name).windows(20).any(|it| it == b"00000000000000000007"), "{name}");
    }
}
