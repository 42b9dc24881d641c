use super::import::{csv, described, described_registry};
use super::*;

const PAGE: &str = include_str!("../../../docs/migration.md");

#[tokio::test]
#[ignore = "needs mosquitto_pub and curl"]
async fn every_command_on_the_migration_page_works() {
    let mut blocks = PAGE.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (folder, key) = (tempfile::tempdir().unwrap(), DeviceKey::new_es256().unwrap());
    let mut hub = described("barn-hub", 22, &key.public_pem);
    hub["gatewayConfig"] = gateway_fields("ASSOCIATION_ONLY")["gatewayConfig"].take();
    for (name, contents) in [
        ("registries.yaml", described_registry()),
        ("devices.json", format!("{:#}\n{hub:#}\n", described("pump-1", 21, &key.public_pem))),
        ("factory.csv", csv(2, &key)),
        ("ec_private.pem", key.private_pem.clone()),
    ] {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }

    // Only the ports and the host differ from the page, as tests share this machine.
    let mut serve = weirgate(folder.path());
    serve.args(blocks.next().unwrap().strip_prefix("weirgate ").unwrap().split_whitespace());
    serve.args(["mqtt", "http", "admin"].map(|listener| format!("--{listener}-listen=127.0.0.1:0")));
    let _gateway = serve.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually(async || (run(folder.path(), "health").await.code == 0).then_some(())).await;
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap().trim().to_owned();
    let address = read("data/admin.address");
    let admin =
        weirgate_client::Admin::new(&format!("http://{address}"), &read("data/admin.token"), None).unwrap();
    let port = &admin.get("gateway").await.unwrap()["mqttPort"];
    let script: String = blocks.collect();
    let script = script
        .replace("-h iot.example -p 8883", &format!("-h localhost -p {port}"))
        .replace("127.0.0.1:8080", &address);

    shell(folder.path(), &script).await.gives(0, &["pump-1 is bound", "Last event", &base64("hello")]);
}
