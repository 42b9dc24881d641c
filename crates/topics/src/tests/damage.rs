//! Files that are missing, short or altered.

use super::*;

fn inspect(disk: &SimulatedDisk, depth: Depth) -> Inspection {
    Inspection::of(Arc::new(disk.clone()), depth).unwrap()
}

fn replace(disk: &SimulatedDisk, name: &str, bytes: &[u8]) {
    disk.create(name).unwrap().write_at(bytes, 0).unwrap();
}

/// Forty messages in three segments, of which the subscription has read none.
async fn filled() -> Fixture {
    let store = Fixture::new().await;
    store.subscription("s").await.unwrap();
    store.store(0..40).await;
    store
}

/// Opens a damaged disk, with a repair if it is refused, and gives what it delivers and whether it was.
async fn open_or_repair(disk: SimulatedDisk) -> (Vec<u64>, bool) {
    let was_refused = matches!(Fixture::open(disk.after_kill()).await, Err(Error::Loss(_)));
    if was_refused {
        inspect(&disk, Depth::Full).repair().unwrap();
        assert_eq!(inspect(&disk, Depth::Full).findings(), []);
    }
    let store = Fixture::open(disk).await.unwrap();
    store.store(40..41).await;
    let delivered = store.drain("s").await;
    assert_eq!(store.subscription("s").await.unwrap().backlog().await.unwrap().messages, 0);
    assert_eq!(inspect(&store.close().await, Depth::Full).findings(), []);
    (delivered, was_refused)
}

#[tokio::test]
async fn any_file_that_is_missing_short_or_altered_is_named_and_costs_no_message_unasked() {
    let running = filled().await;
    let killed = running.disk.after_kill();
    let stopped = running.close().await;
    for (whole, was_killed) in [(stopped, false), (killed, true)] {
        for name in whole.list().unwrap() {
            let bytes = contents(&whole, &name);
            let mut altered = bytes.clone();
            altered[bytes.len() / 2] ^= 0x10;
            for damaged in [None, Some(&bytes[..bytes.len() / 2]), Some(&altered)] {
                let disk = whole.after_kill();
                match damaged {
                    Some(bytes) => replace(&disk, &name, bytes),
                    None => disk.remove(&name).unwrap(),
                }
                let findings = inspect(&disk, Depth::Start).findings().to_vec();
                // Much of a journal in use holds nothing.
                let may_be_harmless = was_killed
                    && name.starts_with("journal")
                    && damaged.is_some_and(|it| it.len() >= 8 * 1024);
                assert!(
                    may_be_harmless || findings.iter().any(|it| it.file.ends_with(&name)),
                    "{name}: {findings:?}"
                );

                let (delivered, was_refused) = open_or_repair(disk).await;
                assert!(was_refused || delivered == list(0..41), "{name}: {delivered:?}");
                assert!(name.ends_with(".log") || delivered == list(0..41), "{name}: {delivered:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_flipped_bit_anywhere_in_a_segment_costs_at_most_its_own_message() {
    let whole = filled().await.close().await;
    let name = segment_files(&whole).remove(0);
    for offset in (0..contents(&whole, &name).len()).step_by(13) {
        let disk = whole.after_kill();
        let mut bytes = contents(&disk, &name);
        bytes[offset] ^= 0x10;
        replace(&disk, &name, &bytes);

        let record =
            (offset as u64).checked_sub(embedded::segment::HEADER).map(|offset| offset / (32 + 13 + 200));
        let expected: Vec<u64> = (0..41).filter(|&value| Some(value) != record).collect();
        assert_eq!(open_or_repair(disk).await, (expected, record.is_some()), "offset {offset}");
    }
}

#[tokio::test]
async fn damage_to_a_synced_frame_is_told_from_a_torn_one() {
    let store = Fixture::new().await;
    store.subscription("s").await.unwrap();
    let name = embedded::journal::NAMES
        .into_iter()
        .find(|name| contents(&store.disk, name)[0..8] != [0; 8])
        .unwrap();
    for frame in [0, 512] {
        let disk = store.disk.after_kill();
        let mut bytes = contents(&disk, name);
        bytes[frame + 30] ^= 1;
        replace(&disk, name, &bytes);
        let error = Fixture::open(disk).await.err().unwrap().to_string();
        assert!(error.starts_with(&format!("topics/{name} is altered")), "{error}");
    }
}

#[tokio::test]
async fn damage_to_what_was_read_is_named_and_stops_no_start() {
    let store = filled().await;
    store.drain("s").await;
    let disk = store.close().await;
    disk.remove(&segment_files(&disk)[1]).unwrap();
    assert_eq!(inspect(&disk, Depth::Start).findings()[0].severity, Severity::Recoverable);

    let store = Fixture::open(disk).await.unwrap();
    store.subscription("s").await.unwrap().seek(0).await.unwrap();
    assert_eq!(store.drain("s").await, [list(0..17), list(34..40)].concat());
    assert!(!store.topic.is_damaged());
}

#[tokio::test]
async fn damage_that_a_reader_meets_stays_in_the_backlog_until_the_file_is_back() {
    let store = Fixture::open(filled().await.close().await).await.unwrap();
    let names = segment_files(&store.disk);
    let originals: Vec<_> = names.iter().map(|name| contents(&store.disk, name)).collect();
    store.disk.remove(&names[0]).unwrap();
    replace(&store.disk, &names[1], &originals[1][..24 + 245 * 10 + 7]);

    assert_eq!(store.drain("s").await, [list(17..27), list(34..40)].concat());
    assert_eq!(store.subscription("s").await.unwrap().backlog().await.unwrap().messages, 17 + 7);
    assert!(store.topic.is_damaged());
    store.tidy_at(0, Retention { read_bytes: 0, ..Retention::default() }).await;

    let disk = store.close().await;
    names.iter().zip(&originals).for_each(|(name, bytes)| replace(&disk, name, bytes));
    assert_eq!(Fixture::open(disk).await.unwrap().drain("s").await, [list(0..17), list(27..34)].concat());
}

#[tokio::test]
async fn with_both_manifests_gone_a_repair_saves_every_message() {
    let disk = filled().await.close().await;
    embedded::manifest_file::NAMES.iter().for_each(|name| disk.remove(name).unwrap());
    assert!(matches!(Fixture::open(disk.after_kill()).await, Err(Error::Loss(_))));
    let inspection = inspect(&disk, Depth::Full);
    let name = inspection.topics().remove(0).name;
    inspection.repair().unwrap();

    let mut store = Fixture::open(disk).await.unwrap();
    store.topic = store.topics.topic(&name).unwrap();
    assert_eq!(store.drain("s").await, list(0..40));
}

#[tokio::test]
async fn no_backup_is_made_of_a_folder_with_a_loss() {
    let disk = filled().await.close().await;
    let name = segment_files(&disk).remove(1);
    disk.remove(&name).unwrap();
    let error = back_up(Arc::new(disk), |_, _| Ok(())).unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("topics/{name} is missing: 17 messages of t cannot be read")),
        "{error}"
    );
}

#[tokio::test]
async fn a_damaged_folder_delivers_only_what_was_stored_in_order_and_takes_more() {
    let running = filled().await;
    let whole = [running.disk.after_kill(), running.close().await];
    for seed in weirgate_testbed::seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        let disk = whole[random.usize(..2)].after_kill();
        let name = random.choice(disk.list().unwrap()).unwrap();
        replace(&disk, &name, &weirgate_testbed::mutate(contents(&disk, &name), &mut random));

        let (found, was_refused) = open_or_repair(disk).await;
        assert!(found.is_sorted_by(|a, b| a < b) && found.last() == Some(&40), "seed {seed}: {found:?}");
        assert!(found.len() == 41 || (was_refused && found.len() >= 41 - 17), "seed {seed}: {found:?}");
    }
}

#[tokio::test]
async fn a_repair_keeps_the_segments_that_only_a_damaged_frame_knew_of() {
    let store = Fixture::new().await;
    store.subscription("s").await.unwrap();
    for (value, day) in [(0, 0), (1, 2), (2, 4)] {
        store.uptime.store(day * 86_400 * SECOND, Relaxed);
        store.append(value, 0).await;
    }
    assert_eq!(segment_files(&store.disk).len(), 3);
    for value in 0..2 {
        let disk = store.disk.after_kill();
        let mut journal = contents(&disk, "journal.0");
        let payload = format!("{value:0200}");
        let offset = journal.windows(200).position(|window| window == payload.as_bytes()).unwrap();
        journal[offset] ^= 0x10;
        replace(&disk, "journal.0", &journal);
        assert_eq!(open_or_repair(disk).await, (vec![0, 1, 2, 40], true));
    }
}

#[tokio::test]
async fn a_journal_that_has_grown_is_named_if_it_is_cut_among_its_frames() {
    let store = Fixture::new().await;
    let labels = [("large".to_owned(), "x".repeat(40_000))].into();
    let settings = TopicSettings { name: "u".into(), labels, ..Default::default() };
    store.topics.create_topic(settings).await.unwrap();
    let whole = store.disk.after_kill();
    assert_eq!(inspect(&whole, Depth::Start).findings(), []);
    let name =
        ["journal.0", "journal.1"].into_iter().max_by_key(|name| contents(&whole, name).len()).unwrap();
    let disk = whole.after_kill();
    disk.open(name).unwrap().truncate(20_000).unwrap();
    assert!(matches!(Fixture::open(disk).await, Err(Error::Loss(loss)) if loss.file.ends_with(name)));
}

#[tokio::test]
async fn a_segment_that_is_removed_or_cut_while_it_is_written_is_noticed_and_mended() {
    for is_removed in [true, false] {
        let store = Fixture::new().await;
        store.subscription("s").await.unwrap();
        store.store(0..3).await;
        let name = segment_files(&store.disk).remove(0);
        match is_removed {
            true => store.disk.remove(&name).unwrap(),
            false => store.disk.open(&name).unwrap().truncate(100).unwrap(),
        }
        store.store(3..5).await;
        assert!(store.topic.is_damaged());
        let stopped = store.close().await.after_power_cut(1);
        assert_eq!(Fixture::open(stopped).await.unwrap().drain("s").await, list(0..5));
    }
}
