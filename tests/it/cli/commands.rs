use std::os::unix::fs::PermissionsExt as _;

use tokio::io::{AsyncBufReadExt as _, AsyncReadExt as _, BufReader};

use super::*;

#[tokio::test]
#[ignore = "needs mosquitto_pub"]
async fn the_line_printed_for_a_new_device_publishes() {
    let server = empty_server("").await;
    server.run("registries create fleet").await.ok();
    for words in ["pump --generate-key", "a%20~b --generate-key=rs256 --key-file \"it's $(here).pem\""] {
        let printed = server.run(&format!("devices create {words}")).await.ok();
        shell(server.folder.path(), printed.lines().last().unwrap()).await.ok();
    }
    server.run("subscriptions create app").await.ok();
    let pulled = server.run("subscriptions pull app --auto-ack").await.gives(0, &["pump", "a%20~b"]);
    assert_eq!(pulled.out.matches("hello").count(), 2);
}

#[tokio::test]
async fn a_generated_key_is_private_signs_in_and_is_never_overwritten() {
    let server = Server::start().await;
    server.run("devices create pump --generate-key").await.gives(0, &["pump.private.pem"]);
    let path = server.path("pump.private.pem");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (pem, name) = (std::fs::read_to_string(&path).unwrap(), format!("{REGISTRY}/devices/pump"));

    server.run("credentials create pump --generate-key").await.gives(8, &["--key-file"]);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), pem);
    server.run("devices create pump --generate-key --key-file other.pem").await.gives(8, &["already exists"]);
    assert!(!server.path("other.pem").exists());

    let printed = server.run("credentials create pump --generate-key=rs256 --key-file -").await.ok();
    server.write("saved by PowerShell.pem", utf16(&printed));
    for words in ["jwt pump", "jwt --key 'saved by PowerShell.pem' --lifetime 10m"] {
        let jwt = server.run(words).await.ok();
        let mut device = HttpDevice::connect(&server.http, &name, jwt.trim()).await.unwrap();
        assert_eq!(device.publish(b"x").await.unwrap().status, 200);
    }
    let elsewhere = tempfile::tempdir().unwrap();
    let offline = feed(elsewhere.path(), &format!("jwt {name} --key -"), pem.as_bytes()).await.ok();
    assert_eq!(offline.split('.').count(), 3);
}

#[tokio::test]
async fn registries_and_devices_are_made_changed_listed_and_deleted_with_gclouds_flags() {
    let server = empty_server("").await;
    let routes = "--event-notification-config topic=alarms,subfolder=alarm --state-pubsub-topic states";
    server.run(&format!("registries create pumps --project farm --region north {routes}")).await.ok();
    server.run("registries update pumps --no-enable-http-config --presence-topic presence").await.ok();
    server.run("registries list").await.gives(0, &["pumps  farm     north   mqtt       alarms,events"]);
    server.run("topics list").await.gives(0, &["farm/topics/states", "farm/topics/presence"]);

    let key = DeviceKey::new_es256().unwrap();
    server.write("public.pem", utf16(&key.public_pem));
    server.write("private.pem", &key.private_pem);
    server.run("devices create pump --public-key private.pem").await.gives(2, &["is a private key"]);
    let flags = "--public-key path=public.pem,type=es256-pem,expiration-time=2099-01-01T00:00:00Z";
    server
        .run(&format!("devices create pump --registry pumps {flags} --metadata site=Lleida,row=7"))
        .await
        .ok();
    server.run("devices credentials list --device pump").await.gives(0, &["ES256_PEM  2099-01-01"]);
    server.run("devices update pump --blocked").await.ok();
    server.run("devices describe pump").await.gives(0, &["metadata.site", "Lleida"]);
    assert_eq!(server.run("devices list --json").await.json()[0]["blocked"], true);
    server.run("credentials delete pump --index 1").await.gives(4, &["credentials list"]);
    server.run("credentials delete pump --index 0").await.ok();
    assert_eq!(server.run("credentials list pump --json").await.json(), json!([]));

    server.run("devices create hub --device-type gateway").await.gives(2, &["--auth-method"]);
    server.run("devices create hub --device-type gateway --auth-method association-only").await.ok();
    server.run("gateways bind pump --gateway hub").await.ok();
    server.run("gateways list-bound-devices --gateway hub").await.gives(0, &["pump"]);
    assert!(!server.run("gateways list").await.gives(0, &["hub"]).out.contains("pump"));
    server.run("devices delete pump").await.gives(1, &["Unbind"]);
    for words in ["gateways unbind pump --gateway hub", "devices delete pump", "devices delete hub"] {
        server.run(words).await.ok();
    }
    server.run("registries delete pumps").await.ok();
    assert_eq!(server.run("registries list --json").await.json(), json!([]));
}

#[tokio::test]
async fn a_list_goes_on_past_its_first_page() {
    let server = Server::with_config("[quotas]\nlist_page_size = 2").await;
    for index in 0..5 {
        server.device(&format!("pump-{index}")).await;
    }
    assert_eq!(list(&server.run("devices list --json").await.json()).len(), 5);
    assert_eq!(server.run("devices list --limit 3").await.ok().lines().count(), 4);
}

#[tokio::test]
async fn configs_and_commands_reach_a_device_and_its_states_come_back() {
    let server = Server::start().await;
    let mut mqtt = server.device("pump").await.mqtt().await;
    server.run("commands send pump --data open").await.gives(1, &["subscribed"]);
    mqtt.subscribe("/devices/pump/commands/#", 0).await;
    server.run("devices commands send --device pump --command-data open --subfolder valve").await.ok();
    let command = mqtt.message().await;
    assert_eq!((&*command.topic, &command.payload[..]), ("/devices/pump/commands/valve", &b"open"[..]));

    feed(server.folder.path(), "configs update pump --file -", b"\xff\x00").await.gives(0, &["version 2"]);
    assert_eq!(server.run("configs get-value pump").await.bytes, b"\xff\x00");
    server
        .run("configs update pump --data fast --version-to-update 1")
        .await
        .gives(1, &["current version is 2"]);
    server.run("configs update pump --data fast").await.ok();
    server.run("configs list pump").await.gives(0, &["fast", "base64:/wA="]);
    server.run("configs describe pump").await.gives(0, &["fast"]);

    mqtt.publish_acknowledged("/devices/pump/state", b"warm").await;
    server.run("states list pump").await.gives(0, &["warm"]);
}

#[tokio::test]
async fn tail_consumes_nothing_and_lets_no_device_steer_the_terminal() {
    let server = Server::start().await;
    let (mut pump, mut other) =
        (server.device("pump").await.mqtt().await, server.device("fan").await.mqtt().await);
    server.run("subscriptions create app").await.ok();
    let mut tails = Vec::new();
    for flags in [&[][..], &["--json"]] {
        let mut command = weirgate(server.folder.path());
        command.args(["tail", "--device", "pump", "-n", "1"]).args(flags);
        let mut tail = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let watching = within(BufReader::new(tail.stderr.take().unwrap()).lines().next_line()).await;
        assert_eq!(watching.unwrap().unwrap(), "Watching projects/farm/topics/events.");
        tails.push(tail);
    }
    other.publish_acknowledged("/devices/fan/events", b"unwanted").await;
    pump.publish_acknowledged("/devices/pump/events/a", "é\u{1b}[2J\n\u{9b}\u{202e}".as_bytes()).await;

    let mut printed = [String::new(), String::new()];
    for (tail, printed) in tails.iter_mut().zip(&mut printed) {
        within(tail.stdout.take().unwrap().read_to_string(printed)).await.unwrap();
        assert!(tail.wait().await.unwrap().success());
    }
    assert!(printed[0].ends_with("  pump  a  é\\u{1b}[2J\\n\\u{9b}\\u{202e}\n"), "{}", printed[0]);
    assert_eq!(serde_json::from_str::<Value>(&printed[1]).unwrap()["attributes"]["subFolder"], "a");
    assert_eq!(server.run("subscriptions describe app --json").await.json()["backlog"]["messages"], 2);
}

#[tokio::test]
async fn a_subscription_is_pulled_acknowledged_and_wound_back() {
    let server = Server::start().await;
    server.device("pump").await.mqtt().await.publish_acknowledged("/devices/pump/events", b"one").await;
    server.run("subscriptions create app --ack-deadline 1m --message-retention-duration 2d").await.ok();
    let pulled = server.run("subscriptions pull app --json").await.json();
    server.run(&format!("subscriptions ack app --ack-ids {}", pulled[0]["ackId"])).await.ok();
    assert_eq!(server.run("subscriptions list --json").await.json()[0]["backlog"]["messages"], 0);
    server.run("subscriptions seek app --time 2001-01-01T00:00:00Z").await.ok();
    server.run("subscriptions pull app --auto-ack").await.gives(0, &["pump", "one"]);
    server.run("subscriptions modify-push-config app").await.ok();
    server.run("subscriptions delete app").await.ok();
    server.run("subscriptions pull app").await.gives(4, &["weirgate subscriptions list"]);

    server.run("topics create spare --message-retention-duration 1h").await.ok();
    server.run("topics list").await.gives(0, &["3600s"]);
    server.run("topics delete spare").await.ok();
}

#[tokio::test]
async fn why_names_the_cause_of_a_refusal_even_for_an_unregistered_id() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    for id in ["pump", "pupm"] {
        let stranger =
            server.known_device(&format!("{REGISTRY}/devices/{id}"), &DeviceKey::new_es256().unwrap());
        assert!(Client::sign_in(&server.mqtt, &stranger.login(Version::V311)).await.is_err());
    }
    server.run("why pump").await.gives(0, &["has not connected", "None of the device's keys signed"]);
    server.run("why pupm").await.gives(4, &["is not registered", "no such device"]);
    server.run("why").await.gives(0, &["devices/pump", "devices/pupm"]);
    let _connection = device.mqtt().await;
    assert_eq!(server.run("why pump --json").await.json()["connection"]["online"], true);
}

#[tokio::test]
async fn quotas_limits_and_tokens_are_managed_within_each_ones_rights() {
    let server = Server::start().await;
    server.device("pump").await;
    let admin = format!("--token {}", server.run("tokens create ada --role admin").await.ok().trim());
    server.run("quotas set devices_per_project 1").await.ok();
    server.run("devices create fan").await.gives(7, &["devices_per_project"]);
    server.run(&format!("{admin} quotas set devices_per_project 2")).await.gives(5, &["Ask for an increase"]);
    server.run(&format!("{admin} quotas request devices_per_project 2 --reason growth")).await.ok();
    server.run("quotas requests").await.gives(0, &["PENDING", "growth"]);
    server.run("quotas grant 1").await.gives(0, &["is granted"]);
    server.run("quotas decline 1").await.gives(1, &["decided already"]);
    assert_eq!(server.run("quotas describe devices_per_project --json").await.json()["limit"], 2);
    server.run("quotas set events_per_project --action throttle").await.ok();
    server.run("quotas list").await.gives(0, &["throttle"]);
    assert_eq!(server.run("quotas settings --bytes-per-token 8 --json").await.json()["bytesPerToken"], 8);

    let limit = server
        .run("limits create --scope per_agent --window day --limit 5 --device pump --json")
        .await
        .json();
    server.run(&format!("limits update {} --limit 7", limit["id"])).await.ok();
    server.run("limits list").await.gives(0, &["per_agent  7", "devices/pump"]);
    server.run(&format!("limits delete {}", limit["name"])).await.ok();
    server.run(&format!("limits describe {}", limit["id"])).await.gives(4, &[]);

    server.run("tokens list").await.gives(0, &["ada", "roles/cloudiot.admin"]);
    server.run("tokens revoke ada").await.ok();
    server.run(&format!("{admin} devices list")).await.gives(5, &["WEIRGATE_TOKEN"]);
}
