//! What real firmware sends. The forms of its JWTs are tested one by one in the `auth` crate.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::mqtt::{field, packet};
use crate::harness::*;

const WELCOME: Option<Packet> = Some(Packet::ConnAck {
    session_present: false,
    code: 0,
    properties: mqtt::Properties { reason: String::new(), user: Vec::new(), numbers: Vec::new() },
});

async fn open(server: &Server) -> Client {
    Client::over(server.mqtt.connect().await.unwrap(), Version::V311)
}

#[tokio::test]
async fn a_padded_token_in_the_wrong_alphabet_with_old_times_as_strings_works_on_both_bridges() {
    let server = Server::start().await;
    for (id, key) in [("pump", DeviceKey::new_es256().unwrap()), ("tank", DeviceKey::new_rs256().unwrap())] {
        let device = server.device_with(id, key, json!({})).await;
        let (issued, expires) = (unix_now() - 5 * 3_600, unix_now() + 60);
        let header = format!(r#"{{ "kid": "?>", "alg": "{}" }}"#, device.key.algorithm());
        let claims = format!(r#"{{"iat":"{issued}","exp":"{expires}","nbf":4000000000,"aud":"farm"}}"#);
        let signed = [header, claims].map(base64).join(".");
        let jwt = format!("{signed}.{}", STANDARD.encode(device.key.sign(signed.as_bytes())));
        Client::sign_in(&server.mqtt, &Login::device(&device.name, &jwt)).await.unwrap();
        let mut http = HttpDevice::connect(&server.http, &device.name, &jwt).await.unwrap();
        assert_eq!(http.publish(b"").await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn connects_that_bend_the_standard_are_let_in_and_retain_is_ignored() {
    let server = Server::relaxed().await;
    let device = server.device("pump").await;
    let (jwt, will) = (field(device.jwt()), [field("/last/words"), field("bye")].concat());
    for (flags, keep_alive, rest) in [
        (0x42, 60, vec![&jwt]),
        (0xc2, 60, vec![&jwt, &jwt]),
        (0xc2, 60, vec![&field(b"\xff\0"), &jwt]),
        (0xec, 60, vec![&will, &field("unused"), &jwt]),
        (0xc0, 0, vec![&field(""), &jwt]),
    ] {
        let rest: Vec<u8> = rest.into_iter().flatten().copied().collect();
        let mut client = open(&server).await;
        let connect =
            packet(0x10, &[&field("MQTT"), &[4, flags, 0, keep_alive], &field(&device.name), &rest]);
        assert_eq!(client.exchange(&connect).await, WELCOME, "{flags:#x}");
        let retained = packet(0x3b, &[&field("/devices/pump/events"), &[0, 9], b"kept?"]);
        assert!(matches!(client.exchange(&retained).await, Some(Packet::PubAck { id: 9, .. })));
    }
    assert_eq!(payloads(&server.drain("events").await), ["kept?"; 5]);
}

#[tokio::test]
async fn packets_sent_with_the_connect_are_handled_in_order_or_not_at_all() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let rest = [
        Version::V311.subscribe("/devices/pump/config", 2),
        Version::V311.publish("/devices/pump/events", Some(1), b"eager"),
    ];
    let forged = DeviceKey::new_es256().unwrap().jwt("farm", unix_now(), 60);
    let mut stranger = open(&server).await;
    let refusal =
        stranger.exchange(&[Login::device(&device.name, &forged).packet(), rest.concat()].concat()).await;
    assert!(matches!(refusal, Some(Packet::ConnAck { code: 5, .. })));
    assert_eq!(stranger.next().await, None);

    let mut client = open(&server).await;
    assert_eq!(
        client.exchange(&[device.login(Version::V311).packet(), rest.concat()].concat()).await,
        WELCOME
    );
    assert_eq!(client.next().await, Some(Packet::SubAck { codes: vec![1] }));
    let answers = [client.next().await, client.next().await];
    assert!(answers.iter().any(|it| matches!(it, Some(Packet::PubAck { id: 1, .. }))));
    assert!(
        answers.iter().any(|it| matches!(it, Some(Packet::Publish(config)) if config.payload.is_empty()))
    );
    assert_eq!(payloads(&server.drain("events").await), ["eager"]);
}

#[tokio::test]
async fn subfolders_are_whatever_follows_events() {
    let server = Server::start().await;
    let mut client = server.device("pump").await.mqtt().await;
    for leaf in ["events/events", "events/a/b", "events/"] {
        client.publish_acknowledged(&format!("/devices/pump/{leaf}"), b"").await;
    }
    let messages = server.drain("events").await;
    assert_eq!(
        Vec::from_iter(messages.iter().map(|it| &it["attributes"]["subFolder"])),
        ["events", "a/b", ""]
    );
}

#[tokio::test]
async fn mqtt_3_1_and_qos_2_are_turned_down_with_the_reason_recorded() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let old = packet(0x10, &[&field("MQIsdp"), &[3, 2, 0, 60], &field(&device.name)]);
    assert!(matches!(open(&server).await.exchange(&old).await, Some(Packet::ConnAck { code: 1, .. })));
    server.entry("-", "Only MQTT 3.1.1 and 5").await;
    let exactly_once = packet(0x34, &[&field("/devices/pump/events"), &[0, 1]]);
    assert_eq!(device.mqtt().await.exchange(&exactly_once).await, None);
    server.entry(&format!("device={}", device.name), "QoS 2 is not supported").await;
}

#[tokio::test]
async fn sloppy_http_gets_200_ok_and_a_config_that_can_be_read_line_by_line() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let (mut http, name, jwt) = (device.http().await, &device.name, device.jwt());
    let body = r#"{"binary_data": "Pz8_Pj4-", "sub_folder": "old"}"#;
    let request = format!(
        "POST  /v1beta1/{name}:publishEvent HTTP/1.1\nhost: x\nmethod: post\r\nauthorization: Bearer {jwt}\n\
         content-length: {}\n\n{body}\r\n\r\n",
        body.len()
    );
    for _ in 0..2 {
        let reply = http.exchange(request.as_bytes()).await.unwrap();
        assert_eq!((reply.head.lines().next(), &reply.body[..]), (Some("HTTP/1.1 200 OK"), &b"{}"[..]));
    }
    assert_eq!(payloads(&server.drain("events").await), ["???>>>"; 2]);

    server
        .admin
        .post(&format!("{name}:modifyCloudToDeviceConfig"), json!({ "binaryData": "b24=" }))
        .await
        .unwrap();
    let reply = http.call("GET", "/config?local_version=0", "", b"").await.unwrap();
    assert_eq!(
        String::from_utf8(reply.body).unwrap(),
        "{\n  \"binaryData\": \"b24=\",\n  \"version\": \"2\"\n}\n"
    );
}

/// Passes one connection on, and gives the type and the size of each record that the gateway sent.
async fn record_sizes(listener: TcpListener, port: u16) -> Vec<(u8, usize)> {
    let (mut from_device, mut to_device) = listener.accept().await.unwrap().0.into_split();
    let (mut from_gateway, mut to_gateway) =
        TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_device, &mut to_gateway).await });
    let (mut records, mut header) = (Vec::new(), [0; 5]);
    while from_gateway.read_exact(&mut header).await.is_ok() {
        let mut body = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        from_gateway.read_exact(&mut body).await.unwrap();
        records.push((header[0], header.len() + body.len()));
        let _ = to_device.write_all(&[&header[..], &body].concat()).await;
    }
    records
}

#[tokio::test]
async fn a_64_kb_config_comes_in_small_records_on_the_https_port_with_no_sni_or_alpn() {
    let server = Server::relaxed().await;
    let config = json!({ "config": { "binaryData": base64([b'c'; 64 * 1024]) } });
    let device = server.device_with("pump", DeviceKey::new_es256().unwrap(), config).await;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(server.path("data/certs/ca.pem")).unwrap()).unwrap();
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let records = tokio::spawn(record_sizes(listener, server.http.port));
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            rustls::ClientConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
        let tls = Arc::new(builder.with_root_certificates(roots.clone()).with_no_client_auth());
        // A client sends no SNI for an address.
        let stream = tokio_rustls::TlsConnector::from(tls).connect("127.0.0.1".try_into().unwrap(), socket);
        let mut client = Client::over(stream.await.unwrap(), Version::V311);
        assert_eq!(client.exchange(&device.login(Version::V311).packet()).await, WELCOME);
        client.subscribe("/devices/pump/config", 0).await;
        assert_eq!(client.message().await.payload, vec![b'c'; 64 * 1024]);
        drop(client);

        let records = within(records).await.unwrap();
        assert!(records.len() > 47 && records.iter().all(|&(_, size)| size <= 1_400), "{records:?}");
    }
}

#[tokio::test]
async fn a_wrong_clock_and_a_failed_handshake_are_explained_to_the_operator() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let login = Login::device(&device.name, &device.key.jwt("farm", 20, 3_600));
    assert_eq!(Client::sign_in(&server.mqtt, &login).await.err().unwrap().to_string(), "CONNACK 4");
    server.entry(&format!("device={}", device.name), "years behind").await;

    let other_ca = std::fs::read_to_string(Server::start().await.path("data/certs/ca.pem")).unwrap();
    let wary = weirgate_client::Connector::new("127.0.0.1", server.mqtt.port, &other_ca).unwrap();
    assert!(wary.connect().await.is_err());
    server.entry("-", "does not trust our certificate").await;
}
