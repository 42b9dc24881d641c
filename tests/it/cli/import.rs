use super::*;

const PUMPS: &str = "projects/orchard/locations/europe-west1/registries/pumps";

/// As `gcloud iot devices describe` prints it.
pub(super) fn described(id: &str, num_id: u64, pem: &str) -> Value {
    json!({
        "config": { "binaryData": "-_8=", "cloudUpdateTime": "2023-04-01T10:00:00.123456789Z", "version": "7" },
        "credentials": [{ "expirationTime": "1970-01-01T00:00:00Z", "publicKey": { "format": "ES256_PEM", "key": pem } }],
        "gatewayConfig": {},
        "id": id,
        "lastEventTime": "1970-01-01T00:00:00Z",
        "name": format!("{PUMPS}/devices/{num_id}"),
        "numId": num_id.to_string(),
    })
}

pub(super) fn described_registry() -> String {
    format!(
        "eventNotificationConfigs:\n- pubsubTopicName: projects/orchard/topics/telemetry\nhttpConfig:\n  \
         httpEnabledState: HTTP_ENABLED\nid: pumps\nmqttConfig:\n  mqttEnabledState: MQTT_ENABLED\nname: {PUMPS}\n\
         stateNotificationConfig: {{}}\n"
    )
}

pub(super) fn csv(count: usize, key: &DeviceKey) -> String {
    (0..count).fold("id,public_key\n".into(), |file, index| {
        format!("{file}tag-{index},\"{}\"\n", key.public_pem.trim())
    })
}

fn new_key() -> DeviceKey {
    DeviceKey::new_es256().unwrap()
}

async fn count_devices(server: &Server) -> usize {
    list(&server.run("devices list --json").await.json()).len()
}

#[tokio::test]
async fn a_described_device_keeps_its_numid_and_config_and_signs_in_by_an_expired_certificate() {
    let (server, key) = (empty_server("").await, new_key());
    let mut params = rcgen::CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2021, 3, 31);
    let certificate = params.self_signed(&rcgen::KeyPair::from_pem(&key.private_pem).unwrap()).unwrap().pem();
    let mut hub = described("barn-hub", 2_900_000_000_000_002, &key.public_pem);
    (hub["blocked"], hub["gatewayConfig"]) =
        (json!(true), gateway_fields("ASSOCIATION_ONLY")["gatewayConfig"].take());
    server.write(
        "devices.json",
        utf16(&format!("{:#}\n{hub:#}\n", described("pump-1", 2_900_000_000_000_001, &certificate))),
    );

    let report =
        ["2 devices and 1 registry", "barn-hub: cannot connect: it is blocked", "no routing", "no bindings"];
    server.run("import devices.json --dry-run").await.gives(0, &report);
    assert_eq!(server.admin.get("projects").await.unwrap()["projects"], json!([]));
    server.run("import devices.json").await.gives(0, &report);

    let device = server.known_device(&format!("{PUMPS}/devices/2900000000000001"), &key);
    let config = device.http().await.call("GET", "/config", "", b"").await.unwrap().json();
    assert_eq!((&config["version"], &config["binaryData"]), (&json!("7"), &json!("+/8=")));
    server.run("configs update pump-1 --data next").await.gives(0, &["version 8"]);

    // Routing may come later, and a second run undoes nothing.
    server.write("registry.yaml", described_registry());
    server.run("import devices.json registry.yaml").await.gives(0, &["0 devices", "2 there already"]);
    server.run("registries list").await.gives(0, &["telemetry"]);
    assert_eq!(server.run("configs get-value pump-1").await.ok(), "next");
    server.run("registries update --event-notification-config other").await.ok();
    server.run("import registry.yaml").await.gives(3, &["other settings"]);
}

#[tokio::test]
async fn a_list_without_keys_is_no_success_until_a_fuller_form_fills_it_in() {
    let (server, key) = (empty_server("").await, new_key());
    server.write(
        "list.json",
        json!([{ "id": "probe", "name": format!("{PUMPS}/devices/24"), "numId": "24" }]).to_string(),
    );
    server.write("full.json", described("probe", 24, &key.public_pem).to_string());
    server.run("import list.json full.json --dry-run").await.gives(0, &["1 device", "1 updated"]);
    for words in ["import list.json --dry-run", "import list.json", "import list.json"] {
        server
            .run(words)
            .await
            .gives(3, &["list.json:1: probe: cannot connect: it has no key", "holds no keys"]);
    }
    let device = server.known_device(&format!("{PUMPS}/devices/probe"), &key);
    assert!(Client::sign_in(&server.mqtt, &device.login(Version::V311)).await.is_err());
    server.run("import full.json list.json").await.gives(0, &["1 updated"]);
    device.mqtt().await;
    assert_eq!(server.run("configs list probe --json").await.json()[0]["version"], "7");
}

#[tokio::test]
async fn emqx_rows_become_one_device_each_and_expired_keys_are_reported() {
    let (server, key) = (empty_server("").await, new_key());
    let row = |id: &str, expiry: u64| {
        let keys = json!([{ "key_type": "ES256_PEM", "key": key.public_pem, "expires_at": expiry }]);
        json!({ "deviceid": id, "project": "orchard", "location": "europe-west1", "registry": "pumps", "config": "+/8=", "keys": keys })
    };
    let rows = json!([row("meter-1", 0), row("25", 0), row("meter-2", 1_000), row("26", 1_000)]).to_string();
    feed(server.folder.path(), "import -", rows.as_bytes())
        .await
        .gives(3, &["2 devices", "meter-2: cannot connect: all of its keys"]);
    server.known_device(&format!("{PUMPS}/devices/25"), &key).mqtt().await;
    assert_eq!(server.run("configs get-value meter-1").await.bytes, b"\xfb\xff");
}

#[tokio::test]
async fn bad_rows_are_named_by_file_and_line_and_the_good_ones_go_in() {
    let (server, key, other) = (Server::relaxed().await, new_key(), new_key());
    let [pem, other_pem, private] =
        [&key.public_pem, &other.public_pem, &key.private_pem].map(|it| it.replace('\n', " "));
    let rows = format!(
        "ID;Public Key;num_id\ngood;{pem};7\n9\u{1b}[2J;{pem};\nleak;{private};\ngood;{other_pem};\ntwin;{pem};7\nlast;{pem};\n"
    );
    server.write("factory.csv", rows);
    server.run("import factory.csv").await.gives(2, &["--registry"]);
    server.run("import factory.csv missing.csv --registry fleet").await.gives(2, &["missing.csv"]);
    let faults = [
        "factory.csv:3: 9\\u{1b}",
        ":4: leak: not imported",
        "private key",
        ":5: good",
        ":6: twin",
        "2 devices",
        "4 not imported",
    ];
    for flags in ["--dry-run", ""] {
        let ran = server.run(&format!("import factory.csv --registry fleet {flags}")).await.gives(3, &faults);
        assert!(!ran.out.contains(['\u{1b}']) && !ran.out.contains("BEGIN"));
    }
    assert_eq!(count_devices(&server).await, 2);

    let mut connection = server.known_device(&device_name("good"), &key).mqtt().await;
    server.write("new.csv", format!("id,public_key\ngood,{other_pem}"));
    let lines = server.run("import new.csv --registry fleet --json").await.gives(3, &["other keys"]).out;
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&lines[0]["line"], &lines[1]["refused"]), (&json!(2), &json!(1)));
    server.run("import new.csv --registry fleet --replace-keys").await.gives(0, &["1 updated"]);
    assert!(!matches!(within(connection.receive()).await, Ok(Some(_))));
    server.known_device(&device_name("good"), &other).mqtt().await;
}

#[tokio::test]
async fn the_printed_commands_make_room_for_a_fleet_that_is_over_its_quotas() {
    let quotas = "[quotas]\ndevices_per_project = 1200\nmqtt_connections_per_project = 5\napi_creates_deletes_per_project = 1";
    let server = Server::with_config(quotas).await;
    let again = format!("tag-0,\"{}\"\n", new_key().public_pem);
    server.write("tags.csv", csv(1_300, &new_key()));
    server.write("twice.csv", format!("id,public_key\n{again}"));
    let report = [
        "1200 devices",
        "100 not imported",
        "devices_per_project 1300 --project farm",
        "mqtt_connections_per_project 1300",
    ];
    server
        .run("import tags.csv twice.csv --registry fleet --dry-run")
        .await
        .gives(3, &["twice.csv:2: tag-0", "101 not imported"]);
    server.run("import tags.csv --registry fleet --dry-run").await.gives(3, &report);
    let printed = server.run("import tags.csv --registry fleet").await.gives(3, &report).out;
    shell(server.folder.path(), &printed[printed.find("  weirgate").unwrap()..]).await.ok();
    let second =
        server.run("import tags.csv --registry fleet").await.gives(0, &["100 devices", "1200 there already"]);
    assert!(!second.out.contains("quotas"));
}

#[tokio::test]
async fn an_import_that_was_cut_off_by_a_crash_is_finished_by_the_next() {
    let (mut server, file) = (Server::start().await, csv(1_600, &new_key()));
    let mut command = weirgate(server.folder.path());
    command.args(["import", "-", "--registry", "fleet"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut import = command.spawn().unwrap();
    import.stdin.as_mut().unwrap().write_all(file.as_bytes()).await.unwrap();
    eventually(async || server.admin.get(&device_name("tag-0")).await.ok()).await;
    server.stop(rustix::process::Signal::KILL).await;
    assert_eq!(within(import.wait_with_output()).await.unwrap().status.code(), Some(6));

    let server = server.start_again().await;
    let report = ["600 devices", "1000 there already"];
    feed(server.folder.path(), "import - --registry fleet", file.as_bytes()).await.gives(0, &report);
    assert_eq!(server.run("quotas describe devices_per_project --json").await.json()["usage"], 1_600);
}

#[tokio::test]
async fn anyone_but_the_owner_is_held_to_rights_rates_and_the_registrys_cas() {
    let (server, key) =
        (Server::with_config("[quotas]\napi_creates_deletes_per_project = 3").await, new_key());
    let (viewer, provisioner) =
        (server.token_for("eve", "viewer").await, server.token_for("pat", "provisioner").await);
    server.write("tags.csv", csv(5, &key));
    server
        .run(&format!("import tags.csv --registry fleet --token {viewer}"))
        .await
        .gives(3, &["lacks the permission", "5 not imported"]);
    server
        .run(&format!("import tags.csv --registry new --token {provisioner}"))
        .await
        .gives(3, &["registries.create"]);

    let device = |id| json!({ "id": id, "numId": 7, "credentials": [key.credential()] });
    let (pat, path) = (server.admin.with_token(&provisioner), format!("{REGISTRY}:import"));
    let reply = pat
        .post(&path, json!({ "devices": [{ "id": "one" }, { "id": "two" }, { "id": "three" }] }))
        .await
        .unwrap();
    assert_eq!((list(&reply["devices"]).len(), count_devices(&server).await), (2, 2));
    assert_refused(
        pat.post(&path, json!({ "devices": vec![json!({}); 1_001] })).await,
        "INVALID_ARGUMENT",
        "1000",
    );

    server.run("registries update fleet --public-key-path data/certs/ca.pem").await.ok();
    server.run("import tags.csv --registry fleet").await.gives(3, &["only certificates signed"]);
    let request = json!({ "devices": [device("old")] });
    assert_eq!(pat.post(&path, request.clone()).await.unwrap()["devices"][0]["outcome"], "REFUSED");
    assert_eq!(server.admin.post(&path, request).await.unwrap()["devices"][0]["outcome"], "CREATED");
}

#[tokio::test]
async fn export_then_import_gives_an_equal_fleet() {
    let (old, new) = (
        Server::relaxed().await,
        empty_server("[quotas]\ndevices_per_project = 2\nlist_page_size = 2").await,
    );
    let pump = old.device("pump").await;
    old.device_with("hub", new_key(), gateway_fields("ASSOCIATION_ONLY")).await;
    for words in [
        "registries update fleet --event-notification-config topic=alarms,subfolder=a --presence-topic seen --log-level debug",
        "devices create a-keyless --metadata 'site=São Brás\n\u{9b}'",
        "devices create barred --blocked --generate-key=rs256",
        "gateways bind a-keyless --gateway hub",
        "gateways bind pump --gateway hub",
        "configs update pump --data fast",
        "quotas set devices_per_project 50",
        "quotas set events_per_project --action throttle",
        "quotas settings --bytes-per-token 8",
        "limits create --scope per_agent --window day --limit 50 --device pump",
        "limits create --scope per_agent --window day --limit 40 --device pump --action observe",
        "registries create empty --project other",
    ] {
        old.run(words).await.ok();
    }
    let policy = json!({ "policy": { "bindings": [{ "role": "roles/cloudiot.viewer", "members": ["serviceAccount:app"] }] } });
    old.admin.post(&format!("{REGISTRY}:setIamPolicy"), policy).await.unwrap();
    let mut connection = pump.mqtt().await;
    connection.publish_acknowledged("/devices/pump/state", b"warm").await;

    let exported = old
        .run("export -")
        .await
        .gives(0, &["4 devices and 2 registries", "iamPolicy", "presenceConfig"])
        .out;
    assert_eq!(list(&serde_json::from_str(&exported).unwrap()).len(), 13);
    for (flags, report) in
        [("--dry-run", "4 devices"), ("", "7 settings"), ("", "0 registries; 4 there already")]
    {
        feed(new.folder.path(), &format!("import - {flags}"), exported.as_bytes()).await.gives(0, &[report]);
    }
    new.run("export fleet.json").await.ok();
    assert_eq!(std::fs::read_to_string(new.path("fleet.json")).unwrap(), exported);
    new.run("gateways list-bound-devices --gateway hub --registry fleet")
        .await
        .gives(0, &["a-keyless", "pump"]);
    new.known_device(&pump.name, &pump.key)
        .mqtt()
        .await
        .publish_acknowledged("/devices/pump/state", b"cold")
        .await;
    assert_eq!(text_of(&new.admin.get(&pump.name).await.unwrap()["state"]["binaryData"]), "cold");
}
