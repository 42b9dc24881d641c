use super::*;

const WEEK: UnixMicros = 7 * 86_400 * SECOND;

impl Fixture {
    async fn tidy(&self, uptime: UnixMicros) -> Upkeep {
        self.tidy_at(uptime, Retention::default()).await
    }
}

#[tokio::test]
async fn unread_messages_stay_a_week_and_are_counted_when_they_expire() {
    let store = Fixture::new().await;
    let subscription = store.subscription("s").await.unwrap();
    store.store(0..100).await;
    assert_eq!(store.tidy(WEEK).await.expired, 0);
    assert_eq!(store.tidy(WEEK + 60 * SECOND).await.expired, 60);
    assert_eq!(
        (subscription.backlog().await.unwrap().messages, subscription.backlog().await.unwrap().expired),
        (40, 60)
    );
    assert_eq!(store.drain("s").await, list(60..100));
}

#[tokio::test]
async fn a_topic_without_a_subscription_keeps_its_messages_until_they_expire() {
    let store = Fixture::new().await;
    store.store(0..100).await;
    let none_read = Retention { read_bytes: 0, ..Retention::default() };
    assert_eq!(store.tidy_at(7_200 * SECOND, none_read).await.expired, 0);
    assert_eq!(store.after_power_cut().await.drain("s").await, list(0..100));

    assert_eq!(store.tidy(WEEK + 7_201 * SECOND).await.expired, 100);
    let store = store.after_power_cut().await;
    store.store(100..101).await;
    assert_eq!(store.consumer("s", 9).await.take().await.unwrap()[0].message.number, 101);
}

#[tokio::test]
async fn read_messages_stay_within_their_budget_and_a_watcher_holds_none_back() {
    let store = Fixture::new().await;
    let terms = Terms { max_messages: 999, max_bytes: usize::MAX, lease: None };
    let watcher = Consumer::new(Subscription::watching(store.topic.clone()).await.unwrap(), terms);
    store.store(0..100).await;
    store.drain("s").await;
    let retention = Retention { read_bytes: 9_000, ..Retention::default() };
    store.tidy_at(100 * SECOND, retention).await;

    store.subscription("s").await.unwrap().seek(0).await.unwrap();
    assert_eq!(store.drain("s").await, list(51..100));
    assert_eq!(values(&watcher.take().await.unwrap()), list(51..100));
}

#[tokio::test]
async fn a_short_disk_names_the_largest_backlog_and_loses_only_what_was_read() {
    let store = Fixture::open(SimulatedDisk::with_capacity(200_000)).await.unwrap();
    for name in ["fast", "slow"] {
        store.subscription(name).await.unwrap();
    }
    store.store(0..500).await;
    store.drain("fast").await;
    store.disk.leave_free(Some(1_000));
    let upkeep = store.tidy(0).await;
    assert!(upkeep.disk_is_low && upkeep.disk_is_full);
    assert_eq!(upkeep.largest_backlog.unwrap().0, "slow");

    assert_eq!(store.drain("slow").await, list(0..500));
    assert!(!store.tidy(0).await.disk_is_full);
}

#[tokio::test]
async fn a_cap_holds_until_its_messages_are_read() {
    let store = Fixture::new().await;
    store.store(0..10).await;
    let tidy = || store.topics.tidy(Retention::default(), vec![("t".into(), 1_000), ("other".into(), 1_000)]);
    assert_eq!(tidy().await.unwrap().over_cap, ["t"]);
    store.drain("s").await;
    assert!(tidy().await.unwrap().over_cap.is_empty());
}

#[tokio::test]
async fn only_running_time_ages_a_message_and_it_is_stored() {
    let store = Fixture::new().await;
    store.subscription("s").await.unwrap();
    store.append(0, -50 * 52 * WEEK).await;
    store.append(1, 52 * WEEK).await;
    assert_eq!(store.tidy(WEEK - 20 * SECOND).await.expired, 0);

    let store = store.after_power_cut().await;
    assert_eq!(store.tidy(20 * SECOND).await.expired, 0);
    assert_eq!(store.tidy(21 * SECOND).await.expired, 2);
}

#[tokio::test]
async fn the_longer_of_a_topics_and_a_subscriptions_retention_applies() {
    for (of_topic, of_subscription, expected) in
        [(Some(86_400), Some(600), 86_400), (Some(600), Some(86_400), 86_400), (None, Some(600), 600)]
    {
        let store = Fixture::new().await;
        let retention = of_topic.map(Duration::from_secs);
        let topic = TopicSettings { name: "kept".into(), retention, ..Default::default() };
        let topic = store.topics.create_topic(topic).await.unwrap();
        let retention = of_subscription.map(Duration::from_secs);
        let settings = SubscriptionSettings { name: "s".into(), retention, ..Default::default() };
        store.topics.create_subscription(&topic, settings).await.unwrap();
        append_to(&topic, 0, 0).await;
        assert_eq!(store.tidy(expected * SECOND).await.expired, 0);
        assert_eq!(store.tidy((expected + 1) * SECOND).await.expired, 1);
    }
}
