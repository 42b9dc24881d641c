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
    for changes in 0..2 {
        let store = Fixture::new().await;
        store.store(0..2).await;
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
async fn a_flipped_bit_anywhere_costs_at_most_its_own_message_and_is_kept_aside() {
    let store = Fixture::new().await;
    store.store(0..40).await;
    let name = store.disk.list().unwrap().into_iter().find(|name| name.ends_with("01.log")).unwrap();
    for offset in (0..store.disk.open(&name).unwrap().size().unwrap()).step_by(13) {
        let disk = store.disk.after_power_cut(0);
        let (file, mut byte) = (disk.open(&name).unwrap(), [0]);
        file.read_at(&mut byte, offset).unwrap();
        file.write_at(&[byte[0] ^ 0x10], offset).unwrap();

        let damaged = Fixture::open(disk).await.unwrap();
        let record = offset.checked_sub(embedded::segment::HEADER).map(|offset| offset / (32 + 13 + 200));
        let expected: Vec<u64> =
            (0..40).filter(|&value| Some(value) != record.filter(|&record| record < 17)).collect();
        assert_eq!(damaged.drain("s").await, expected, "offset {offset}");
        let kept = damaged.disk.list().unwrap().iter().any(|name| name.ends_with(".damaged"));
        assert_eq!(kept, expected.len() < 40);
    }
}

#[tokio::test]
async fn a_damaged_segment_delivers_only_what_was_stored_in_order_and_takes_more() {
    let store = Fixture::new().await;
    store.store(0..40).await;
    let segments: Vec<_> =
        store.disk.list().unwrap().into_iter().filter(|name| name.ends_with(".log")).collect();
    for seed in weirgate_testbed::seeds() {
        let (disk, mut random) = (store.disk.after_power_cut(0), fastrand::Rng::with_seed(seed));
        let name = random.choice(&segments).unwrap();
        let file = disk.open(name).unwrap();
        // The zeros that were written ahead are left out, so that the damage hits records.
        let mut bytes = vec![0; file.size().unwrap().min(4_200) as usize];
        file.read_at(&mut bytes, 0).unwrap();
        disk.create(name).unwrap().write_at(&weirgate_testbed::mutate(bytes, &mut random), 0).unwrap();

        let damaged = Fixture::open(disk).await.unwrap();
        damaged.store(40..41).await;
        let found = damaged.drain("s").await;
        assert!(
            found.is_sorted_by(|a, b| a < b) && found.len() >= 35 && found.last() == Some(&40),
            "seed {seed}: {found:?}"
        );
        damaged.topics.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name() {
    let store = Fixture::new().await;
    let name = embedded::topic_file_name(store.topic.batches.id);
    store.disk.create(&name).unwrap().write_at(br#"{"version":2}"#, 0).unwrap();
    let error = Fixture::open(store.disk.clone()).await.err().unwrap();
    assert_eq!(error.to_string(), format!("{name} has format version 2, which needs a newer Weirgate"));
}
