//! No id is given twice: not after a restore, a copy of the folder, or deleting and making again.

use std::collections::HashSet;

use rustix::process::Signal;

use super::*;

async fn restored(backup: &[u8]) -> Server {
    let folder = folder_with_config(RELAXED);
    feed(folder.path(), "restore -", backup).await.ok();
    Server::in_folder(folder).await
}

async fn publish(server: &Server, key: &DeviceKey, count: usize) {
    let mut client = server.known_device(&device_name("pump"), key).mqtt().await;
    for _ in 0..count {
        client.publish_acknowledged("/devices/pump/events", b"").await;
    }
}

async fn set_config(server: &Server, text: &str) -> u64 {
    let path = format!("{}:modifyCloudToDeviceConfig", device_name("pump"));
    let config = server.admin.post(&path, json!({ "binaryData": base64(text) })).await.unwrap();
    config["version"].as_str().unwrap().parse().unwrap()
}

/// The data that a device which holds `version` is given.
async fn config_after(server: &Server, key: &DeviceKey, version: u64) -> String {
    let device = server.known_device(&device_name("pump"), key);
    let bridge = weirgate_client::Admin::new(
        &format!("https://localhost:{}", server.http.port),
        &device.jwt(),
        Some(&std::fs::read_to_string(server.path("data/certs/ca.pem")).unwrap()),
    );
    let reply = bridge.unwrap().get(&format!("{}/config?localVersion={version}", device.name)).await;
    text_of(&reply.unwrap()["binaryData"])
}

#[tokio::test]
async fn one_backup_restored_twice_repeats_no_message_id_and_late_acks_delete_nothing() {
    let server = Server::relaxed().await;
    let key = server.device("pump").await.key;
    let subscription = server.subscription("events").await;
    let backup = server.run("backup -").await.bytes;
    publish(&server, &key, 50).await;
    let mut received = server.admin.pull(&subscription).await;

    for _ in 0..2 {
        let server = restored(&backup).await;
        publish(&server, &key, 40).await;
        let late: Vec<_> = received.iter().map(|it| &it["ackId"]).collect();
        server.admin.post(&format!("{subscription}:acknowledge"), json!({ "ackIds": late })).await.unwrap();
        received.extend(server.admin.pull(&subscription).await);
    }
    let distinct =
        |pointer| received.iter().map(|it| it.pointer(pointer).unwrap()).collect::<HashSet<_>>().len();
    assert_eq!([distinct("/message/messageId"), distinct("/ackId")], [130, 130]);
}

#[tokio::test]
async fn a_device_that_is_ahead_of_a_restored_or_copied_folder_gets_each_config() {
    let mut server = Server::relaxed().await;
    let key = server.device("pump").await.key;
    set_config(&server, "backed up").await;
    let backup = server.run("backup -").await.bytes;
    server.stop(Signal::TERM).await;
    let copy = folder_with_config(RELAXED);
    shell(server.folder.path(), &format!("cp -a data {}", copy.path().display())).await.ok();

    let server = server.start_again().await;
    let mut given = Vec::new();
    for _ in 0..4 {
        given.push(set_config(&server, "lost").await);
    }
    assert_eq!(given, [3, 4, 5, 6]);

    let mut others = vec![restored(&backup).await, restored(&backup).await];
    // Only a file system that knows when each file was made can tell a copy from its original.
    if server.path("data/registry.sqlite").metadata().unwrap().created().is_ok() {
        others.push(Server::in_folder(copy).await);
    }
    for (index, server) in others.iter().enumerate() {
        let held = given[given.len() - 1];
        assert_eq!(config_after(server, &key, held).await, "backed up");
        for update in 0..4 {
            let text = format!("{index}.{update}");
            let version = set_config(server, &text).await;
            assert!(!given.contains(&version) && version < 1 << 31, "{version}");
            assert_eq!(config_after(server, &key, held).await, text);
            given.push(version);
        }
    }
}

#[tokio::test]
async fn a_device_that_is_made_again_goes_on_from_its_last_config_version() {
    let server = Server::relaxed().await;
    let first_version =
        async || server.admin.get(&device_name("pump")).await.unwrap()["config"]["version"].take();
    server.device("pump").await;
    server.admin.delete(&device_name("pump")).await.unwrap();
    server.device("pump").await;
    assert_eq!(first_version().await, "1");

    assert_eq!(set_config(&server, "old").await, 2);
    server.admin.delete(&device_name("pump")).await.unwrap();
    server.device("pump").await;
    assert_eq!(first_version().await, "3");

    server.admin.delete(&device_name("pump")).await.unwrap();
    server.write(
        "fleet.json",
        json!([{ "name": device_name("pump"), "id": "pump", "numId": "77" }]).to_string(),
    );
    server.run("import fleet.json").await;
    assert_eq!(first_version().await, "4");
    assert_eq!(server.admin.get(&device_name("pump")).await.unwrap()["numId"], "77");

    server.run("export earlier.json").await.ok();
    assert_eq!(set_config(&server, "later").await, 5);
    server.admin.delete(&device_name("pump")).await.unwrap();
    server.run("import earlier.json").await;
    assert_eq!(first_version().await, "6");
}

#[tokio::test]
async fn a_version_that_was_imported_near_the_limit_does_not_come_back_after_a_restore() {
    let server = Server::relaxed().await;
    let device =
        json!({ "id": "pump", "config": { "version": "2140000000", "binaryData": base64("imported") } });
    server.admin.post(&format!("{REGISTRY}:import"), json!({ "devices": [device] })).await.unwrap();
    let backup = server.run("backup -").await.bytes;
    assert_eq!(set_config(&server, "lost").await, 2_140_000_001);
    assert!((2_140_005_000..1 << 31).contains(&set_config(&restored(&backup).await, "new").await));
}

#[tokio::test]
async fn restore_warns_of_what_works_again_and_lists_the_tokens() {
    let server = Server::start().await;
    let secret = server.token_for("former-colleague", "editor").await;
    let backup = server.run("backup -").await.bytes;
    let warning = feed(folder_with_config("").path(), "restore -", &backup).await.gives(
        0,
        &[
            "revoked",
            "blocked",
            "the owner's",
            "projects/farm/tokens/former-colleague (roles/cloudiot.editor)",
        ],
    );
    assert!(!warning.err.contains(&secret) && !warning.err.contains(&server.token));
}

#[tokio::test]
async fn a_backup_in_format_1_restores_whole_and_gives_none_of_its_ids_again() {
    let mut donor = Server::start().await;
    donor.stop(Signal::TERM).await;
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1");
    let mut archive = tar::Builder::new(Vec::new());
    archive.sparse(false);
    for name in ["certs/ca.pem", "certs/ca.key", "certs/server.pem", "admin.token"] {
        archive.append_path_with_name(donor.path("data").join(name), name).unwrap();
    }
    for entry in std::fs::read_dir(fixture.join("topics")).unwrap().map(Result::unwrap) {
        archive.append_path_with_name(entry.path(), Path::new("topics").join(entry.file_name())).unwrap();
    }
    archive.append_path_with_name(fixture.join("registry.sqlite"), "registry.sqlite").unwrap();
    donor.write("seal", "weirgate backup 1\n");
    archive.append_path_with_name(donor.path("seal"), "backup.complete").unwrap();
    let backup = gzip(&archive.into_inner().unwrap());
    feed(donor.folder.path(), "check -", &backup).await.gives(0, &["2 devices", "topics/events: 3 messages"]);

    let server = restored(&backup).await;
    let then: Value = std::fs::read_to_string(fixture.join("replies.json")).unwrap().parse().unwrap();
    assert_eq!(server.drain("events").await, list(&then["events"]));
    for read in
        ["REGISTRY/devices?fieldMask=*", "REGISTRY/devices/pump/states", "PROJECT/tokens", "PROJECT/limits"]
    {
        let path = read.replace("REGISTRY", REGISTRY).replace("PROJECT", "projects/farm");
        assert_eq!(server.admin.get(&path).await.unwrap(), then[read], "{read}");
    }
    assert!(set_config(&server, "new").await > 1_000);
    assert_eq!(server.device("new").await.http().await.publish(b"").await.unwrap().status, 200);
    assert_ne!(server.drain("events").await[0]["messageId"], "4");
}
