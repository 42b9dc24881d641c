//! A data folder with a file that is missing, short or altered, at start and under `weirgate check`.

use std::path::PathBuf;

use rustix::process::Signal;

use super::serving::{Serving, read, refused_start};
use super::*;

const TEXTS: [&str; 4] = ["first", "second", "third", "fourth"];

/// A gateway that holds four unread events and a state, and has been stopped with `signal`.
async fn stopped(signal: Signal) -> Server {
    let mut server = Server::start().await;
    server.subscription("events").await;
    let mut client = server.device("pump").await.mqtt().await;
    for text in TEXTS {
        client.publish_acknowledged("/devices/pump/events", text.as_bytes()).await;
    }
    client.publish_acknowledged("/devices/pump/state", b"on").await;
    server.stop(signal).await;
    server
}

/// Relative to the data folder.
fn files_of(data: &Path) -> Vec<PathBuf> {
    let entries =
        ["", "certs", "topics"].into_iter().flat_map(|it| std::fs::read_dir(data.join(it)).unwrap());
    let files = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    files.map(|path| path.strip_prefix(data).unwrap().to_owned()).collect()
}

fn segment_holding(server: &Server, text: &str) -> PathBuf {
    let holds =
        |path: &PathBuf| std::fs::read(path).unwrap().windows(text.len()).any(|it| it == text.as_bytes());
    let files = files_of(&server.path("data")).into_iter().map(|file| server.path("data").join(file));
    files.filter(|path| path.extension().is_some_and(|it| it == "log")).find(holds).unwrap()
}

fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Missing,
    Short,
    Altered,
}

impl Damage {
    fn apply(self, path: &Path) {
        let mut bytes = std::fs::read(path).unwrap();
        let middle = bytes.len() / 2;
        match self {
            Self::Missing => return std::fs::remove_file(path).unwrap(),
            Self::Short => bytes.truncate(middle),
            Self::Altered => bytes[middle] = if bytes[middle] == b'a' { b'b' } else { b'a' },
        }
        std::fs::write(path, bytes).unwrap();
    }
}

#[tokio::test]
async fn every_file_that_is_damaged_is_named_at_start_and_no_message_is_skipped() {
    let whole = stopped(Signal::TERM).await;
    let holds_nothing = |file: &PathBuf| ["lock", "admin.address", "spare"].contains(&name_of(file));
    for file in files_of(&whole.path("data")).into_iter().filter(|file| !holds_nothing(file)) {
        for damage in [Damage::Missing, Damage::Short, Damage::Altered] {
            let folder = folder_with_config("");
            shell(folder.path(), &format!("cp -a {} .", whole.path("data").display())).await.ok();
            damage.apply(&folder.path().join("data").join(&file));

            let checked = run(folder.path(), "check").await;
            // A token has no checksum. Only the gateway remembers the one before.
            if !(name_of(&file) == "admin.token" && damage == Damage::Altered) {
                assert_eq!(
                    (checked.code, checked.out.contains(name_of(&file))),
                    (1, true),
                    "{damage:?} {checked:?}"
                );
            }
            if checked.out.contains("LOST") {
                refused_start(&mut weirgate(folder.path())).await.gives(1, &[name_of(&file)]);
                continue;
            }
            let serving = Serving::start(folder.path(), &mut weirgate(folder.path())).await;
            assert!(serving.log().contains(name_of(&file)), "{damage:?} {file:?}: {}", serving.log());
            let admin = serving.admin(&read(folder.path(), "data/admin.token"));
            assert_eq!(payloads(&admin.drain("events").await), TEXTS, "{damage:?} {file:?}");
        }
    }
}

#[tokio::test]
async fn a_flipped_bit_stops_the_start_until_a_repair_gives_up_that_message_alone() {
    let server = stopped(Signal::TERM).await;
    server
        .run("check")
        .await
        .gives(0, &["Everything is intact", "1 device", "events: 4 messages, 1 subscription"]);
    let segment = segment_holding(&server, "second");
    let mut bytes = std::fs::read(&segment).unwrap();
    let offset = bytes.windows(6).position(|window| window == b"second").unwrap();
    bytes[offset] ^= 1;
    std::fs::write(&segment, bytes).unwrap();

    refused_start(&mut weirgate(server.folder.path())).await.gives(1, &[name_of(&segment), "check --repair"]);
    server.run("backup copy.tar.gz").await.gives(1, &[name_of(&segment)]);
    server.run("check").await.gives(1, &["LOST", name_of(&segment), "events: 3 messages"]);
    assert!(server.run("check --json").await.out.contains(r#""severity": "LOST""#));
    server.run("check --repair").await.gives(0, &["Repaired"]);

    let server = server.start_again().await;
    assert_eq!(payloads(&server.drain("events").await), ["first", "third", "fourth"]);
    server.run("check").await.gives(0, &["Everything is intact"]);
    server.run("check --repair").await.gives(1, &["stop the gateway"]);
}

#[tokio::test]
async fn after_a_kill_the_journal_makes_good_a_segment_that_was_cut_in_half() {
    let server = stopped(Signal::KILL).await;
    let segment = segment_holding(&server, "second");
    Damage::Short.apply(&segment);
    let server = server.start_again().await;
    assert!(server.log().contains(name_of(&segment)));
    assert_eq!(payloads(&server.drain("events").await), TEXTS);
}

#[tokio::test]
async fn after_a_kill_a_lost_write_ahead_log_or_journal_is_refused_and_a_repair_keeps_the_messages() {
    for name in ["registry.sqlite-wal", "topics/journal.0", "topics/journal.1"] {
        let mut server = stopped(Signal::TERM).await.start_again().await;
        assert_eq!(server.device("late").await.http().await.publish(b"fifth").await.unwrap().status, 200);
        server.stop(Signal::KILL).await;
        Damage::Missing.apply(&server.path("data").join(name));

        refused_start(&mut weirgate(server.folder.path())).await.gives(1, &[name]);
        server.run("check --repair").await.gives(0, &[name]);
        let server = server.start_again().await;
        assert_eq!(payloads(&server.drain("events").await), [&TEXTS[..], &["fifth"]].concat(), "{name}");
    }
}

#[tokio::test]
async fn a_registry_that_is_cut_short_is_named_and_the_one_from_a_backup_takes_its_place() {
    let server = stopped(Signal::TERM).await;
    server.run("backup copy.tar.gz").await.ok();
    Damage::Short.apply(&server.path("data/registry.sqlite"));
    server.run("check --repair").await.gives(1, &["registry.sqlite cannot be repaired", "from a backup"]);

    shell(server.folder.path(), "tar xzf copy.tar.gz -C data registry.sqlite").await.ok();
    server.run("check --repair").await.gives(0, &["1 device"]);
    let server = server.start_again().await;
    server.admin.get(&device_name("pump")).await.unwrap();
    assert_eq!(payloads(&server.drain("events").await), TEXTS);
}

async fn stopped_in_format_1() -> Server {
    let server = stopped(Signal::TERM).await;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1");
    let replace =
        format!("rm -r data/topics data/registry*; cp -r {fixture}/topics {fixture}/registry.sqlite data");
    shell(server.folder.path(), &replace).await.ok();
    server
}

#[tokio::test]
async fn a_folder_in_format_1_whose_only_segment_is_missing_or_empty_is_refused() {
    for command in ["rm", "truncate -s 0"] {
        let server = stopped_in_format_1().await;
        shell(server.folder.path(), &format!("{command} data/topics/cd7a90e5-*.log")).await.ok();
        refused_start(&mut weirgate(server.folder.path())).await.gives(1, &["topics/cd7a90e5-"]);
        server.run("check --repair").await.gives(0, &["Repaired"]);
        assert_eq!(server.start_again().await.drain("events").await.len(), 0);
    }
}

#[tokio::test]
async fn a_folder_in_format_1_that_has_lost_a_topics_file_is_refused_and_its_messages_can_be_saved() {
    let server = stopped_in_format_1().await;
    std::fs::remove_file(server.path("data/topics/cd7a90e5.topic")).unwrap();

    refused_start(&mut weirgate(server.folder.path())).await.gives(1, &["cd7a90e5.topic is missing"]);
    server.run("check --repair").await.gives(0, &["recovered-cd7a90e5: 3 messages"]);
    let server = server.start_again().await;
    assert_eq!(payloads(&server.drain("recovered-cd7a90e5").await), ["events", "events/a/b", "events"]);
}

#[tokio::test]
async fn check_verifies_a_backup_and_says_what_can_be_saved_of_one_that_is_cut_short() {
    let server = stopped(Signal::KILL).await;
    server.run("backup copy.tar.gz").await.ok();
    server.run("check copy.tar.gz").await.gives(0, &["Everything is intact", "events: 4 messages"]);

    let whole = std::fs::read(server.path("copy.tar.gz")).unwrap();
    server.write("short.tar.gz", &whole[..whole.len() - 300]);
    server
        .run("check short.tar.gz")
        .await
        .gives(1, &["is not a whole backup", "events: 4 messages", "tar xzf"]);
    server.run("check weirgate.toml").await.gives(1, &["is not a backup"]);
    assert!(files_of(&server.path("data")).iter().all(|file| !file.starts_with("check-")));
}

#[tokio::test]
async fn a_new_state_is_the_latest_after_a_repair_that_lost_the_state_log() {
    let mut server = Server::relaxed().await;
    let device = server.device("pump").await;
    let mut client = device.mqtt().await;
    for _ in 0..12 {
        client.publish_acknowledged("/devices/pump/state", b"before").await;
    }
    let key = device.key;
    server.stop(Signal::TERM).await;
    std::fs::remove_dir_all(server.path("data/topics")).unwrap();
    server.run("check --repair").await.gives(0, &["Repaired"]);

    for state in ["after", "after another start"] {
        server = server.start_again().await;
        let mut client = server.known_device(&device_name("pump"), &key).mqtt().await;
        client.publish_acknowledged("/devices/pump/state", state.as_bytes()).await;
        let shown = server.admin.get(&device_name("pump")).await.unwrap();
        assert_eq!(text_of(&shown["state"]["binaryData"]), state);
        server.stop(Signal::KILL).await;
    }
}
