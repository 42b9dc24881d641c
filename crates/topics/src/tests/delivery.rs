use super::*;

#[tokio::test]
async fn the_first_subscription_starts_at_the_oldest_message_and_later_ones_now() {
    let store = Fixture::new().await;
    store.store(0..50).await;
    let first = store.consumer("first", 1).await.take().await.unwrap();
    let attributes: Vec<_> = first[0].message.attributes().collect();
    assert_eq!(attributes, [(Attribute::DeviceId, "pump"), (Attribute::SubFolder, "a/b")]);

    store.subscription("later").await.unwrap();
    store.store(50..52).await;
    assert_eq!(store.drain("first").await, list(1..52));
    assert_eq!(store.drain("later").await, [50, 51]);
}

#[tokio::test(start_paused = true)]
async fn a_message_comes_again_after_a_nack_or_its_lease_but_not_while_extended() {
    let store = Fixture::new().await;
    store.store(0..4).await;
    let consumer = store.consumer("s", 10).await;
    let (subscription, start) = (&consumer.subscription, tokio::time::Instant::now());
    let leased = ids(&consumer.next().await.unwrap());
    subscription.acknowledge(&leased[..1]);
    subscription.extend(&leased[1..2], Duration::ZERO);
    subscription.extend(&leased[2..3], LEASE * 6);

    for (value, after) in [(1, Duration::ZERO), (3, LEASE), (2, LEASE * 6)] {
        let again = consumer.next().await.unwrap();
        assert_eq!((values(&again), start.elapsed().as_secs()), (vec![value], after.as_secs()));
        subscription.acknowledge(&ids(&again));
    }
    assert_eq!(subscription.backlog().await.unwrap(), Backlog::default());
}

#[tokio::test]
async fn consumers_share_a_subscription_within_their_terms() {
    let store = Fixture::new().await;
    store.store(0..10).await;
    let by_count = store.consumer("s", 3).await;
    let by_size =
        Consumer::new(by_count.subscription.clone(), Terms { max_messages: 99, max_bytes: 300, lease: None });
    let held = by_count.take().await.unwrap();
    assert_eq!(values(&held), [0, 1, 2]);
    assert_eq!(values(&by_size.take().await.unwrap()), [3, 4]);
    assert!(by_count.take().await.unwrap().is_empty() && by_size.take().await.unwrap().is_empty());

    drop(by_size);
    by_count.subscription.acknowledge(&ids(&held));
    assert_eq!(values(&by_count.take().await.unwrap()), [3, 4, 5]);
}

#[tokio::test]
async fn seek_goes_both_ways_and_voids_earlier_ack_ids() {
    let store = Fixture::new().await;
    store.store(0..100).await;
    let consumer = store.consumer("s", 100).await;
    let stale = ids(&consumer.take().await.unwrap());
    for target in [37, 0, 99, 15, 100] {
        consumer.subscription.seek(target as i64 * SECOND).await.unwrap();
        consumer.subscription.acknowledge(&stale);
        assert_eq!(
            consumer.subscription.oldest_time().await.unwrap(),
            (target < 100).then_some(target as i64 * SECOND)
        );
        assert_eq!(store.after_power_cut().await.drain("s").await, list(target..100));
        assert_eq!(store.drain("s").await, list(target..100));
    }
}

#[tokio::test]
async fn a_deleted_topic_is_kept_until_its_last_subscription_goes() {
    let store = Fixture::new().await;
    store.store(0..3).await;
    let waiting = store.consumer("s", 9).await;
    store.topics.delete_topic("t").await.unwrap();
    assert!(store.topic.append(&Attributes::default(), &[], b"", 0).is_none());
    assert_eq!(store.after_power_cut().await.drain("s").await, [0, 1, 2]);

    store.topics.delete_subscription("s").await.unwrap();
    assert!(matches!(waiting.next().await, Err(Error::Gone)));
    assert_eq!(segment_files(&store.disk), [""; 0]);

    let payload = format!("{:0200}", 2);
    let holds_it =
        |name: &String| contents(&store.disk, name).windows(200).any(|it| it == payload.as_bytes());
    assert!(store.disk.list().unwrap().iter().any(holds_it));
    store.tidy_at(63 * SECOND, Retention::default()).await;
    assert!(!store.disk.list().unwrap().iter().any(holds_it));
}

#[tokio::test]
async fn an_attribute_can_have_any_name() {
    let store = Fixture::new().await;
    let own = [(Attribute::Named("größe"), "7"), (Attribute::GatewayId, "hub"), (Attribute::Named(""), "")];
    store.topic.append(&Attributes::default(), &own, b"", 0).unwrap().await;
    let deliveries = store.after_power_cut().await.consumer("s", 1).await.take().await.unwrap();
    assert_eq!(deliveries[0].message.attributes().collect::<Vec<_>>(), own);
}

#[tokio::test]
async fn seek_goes_by_each_message_when_the_clock_has_jumped() {
    let store = Fixture::new().await;
    let year = 365 * 86_400 * SECOND;
    for value in 0..60 {
        let jump = if (20..23).contains(&value) {
            year
        } else if value == 50 {
            -year
        } else {
            0
        };
        store.append(value, value as i64 * SECOND + jump).await;
    }
    store.subscription("s").await.unwrap().seek(40 * SECOND).await.unwrap();
    assert_eq!(store.drain("s").await, [list(20..23), list(40..50), list(51..60)].concat());
}

#[tokio::test]
async fn a_delivery_says_that_it_may_be_a_repeat_after_a_restart_too() {
    let repeats = async |store: &Fixture| {
        let deliveries = store.consumer("s", 9).await.take().await.unwrap();
        deliveries.iter().map(|delivery| delivery.is_redelivery).collect::<Vec<_>>()
    };
    let store = Fixture::new().await;
    store.store(0..2).await;
    assert_eq!(repeats(&store).await, [false, false]);
    assert_eq!(repeats(&store.after_power_cut().await).await, [true, true]);
    store.store(2..3).await;
    assert_eq!(repeats(&Fixture::open(store.close().await).await.unwrap()).await, [true, true, false]);
}
