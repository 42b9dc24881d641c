//! Who must not get in, and what must not get out.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;

use crate::harness::*;

/// The CONNACK, and the HTTP status with its message.
async fn try_token(server: &Server, name: &str, jwt: &str) -> (String, u16, Value) {
    let refusal = Client::sign_in(&server.mqtt, &Login::device(name, jwt)).await.err().unwrap().to_string();
    let reply = HttpDevice::connect(&server.http, name, jwt).await.unwrap().publish(b"").await.unwrap();
    (refusal, reply.status, reply.json()["error"]["message"].take())
}

#[tokio::test]
async fn no_forged_or_borrowed_token_gets_in_or_disturbs_the_real_device() {
    let server = Server::start().await;
    let (device, neighbour) = (server.device("pump").await, server.device("tank").await);
    let mut real = device.mqtt().await;
    let claims = URL_SAFE_NO_PAD
        .encode(json!({ "aud": "farm", "iat": unix_now(), "exp": unix_now() + 60 }).to_string());
    let with_algorithm = |name: &str, sign: &dyn Fn(&[u8]) -> Vec<u8>| {
        let signed = format!("{}.{claims}", URL_SAFE_NO_PAD.encode(json!({ "alg": name }).to_string()));
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(sign(signed.as_bytes())))
    };
    let public_key_as_secret =
        aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, device.key.public_pem.as_bytes());
    let hmac = |signed: &[u8]| aws_lc_rs::hmac::sign(&public_key_as_secret, signed).as_ref().to_vec();
    for (jwt, connack, status) in [
        (String::new(), 4, 401),
        (with_algorithm("none", &|_| Vec::new()), 4, 401),
        (with_algorithm("HS256", &hmac), 4, 401),
        (with_algorithm("ES256", &|_| vec![0; 64]), 5, 403),
        (with_algorithm("RS256", &|signed| device.key.sign(signed)), 5, 403),
        (DeviceKey::new_rs256().unwrap().jwt("farm", unix_now(), 60), 5, 403),
        (neighbour.jwt(), 5, 403),
        (device.key.jwt("other", unix_now(), 60), 4, 401),
        (server.token.clone(), 4, 401),
    ] {
        let known = try_token(&server, &device.name, &jwt).await;
        assert_eq!((&known.0, known.1), (&format!("CONNACK {connack}"), status), "{jwt}");
        assert_eq!(
            try_token(&server, &device_name("nobody"), &jwt).await,
            known,
            "an unknown device looks the same"
        );
    }
    real.publish_acknowledged("/devices/pump/events", b"real").await;
    assert_eq!(payloads(&server.drain("events").await), ["real"]);
    server.entry(&format!("device={}", device.name), "None of the device's keys signed").await;
    server.entry(&format!("device={}", device_name("nobody")), "There is no such device").await;
    assert_refused(
        server.admin.with_token(&device.jwt()).get(&device.name).await,
        "UNAUTHENTICATED",
        "token",
    );
}

#[tokio::test]
async fn a_device_can_touch_no_other_devices_topics() {
    let server = Server::relaxed().await;
    let (device, other) = (server.device("pump").await, server.device("tank").await);
    let _online = other.mqtt().await;
    for topic in [
        "/devices/tank/events",
        &format!("/devices/{}/state", other.num_id),
        "/devices/tank/attach",
        "/devices/pump/config",
    ] {
        assert_eq!(
            device.mqtt().await.exchange(&Version::V311.publish(topic, Some(1), b"")).await,
            None,
            "{topic}"
        );
    }
    let mut client = device.mqtt().await;
    for filter in
        ["/devices/tank/config", "/devices/+/config", "#", "/devices/pump/events", "/devices/pump/errors"]
    {
        assert_eq!(client.subscribe(filter, 1).await, 0x80, "{filter}");
    }
    let as_application = Login::application("projects/farm/topics/events", &device.jwt(), "app");
    assert_eq!(Client::sign_in(&server.mqtt, &as_application).await.err().unwrap().to_string(), "CONNACK 4");
    assert!(server.drain("events").await.is_empty());
}

#[tokio::test]
async fn a_block_a_delete_a_removed_key_and_a_disabled_bridge_reach_live_connections_and_cached_tokens() {
    let server = Server::relaxed().await;
    let disabled = json!({ "mqttConfig": { "mqttEnabledState": "MQTT_DISABLED" }, "httpConfig": { "httpEnabledState": 2 } });
    let replaced = json!({ "credentials": [DeviceKey::new_es256().unwrap().credential()] });
    for (id, method, path, body, naming, status) in [
        (
            "blocked",
            Method::PATCH,
            device_name("blocked?updateMask=blocked"),
            json!({ "blocked": true }),
            "blocked",
            403,
        ),
        ("deleted", Method::DELETE, device_name("deleted"), Value::Null, "deleted", 403),
        (
            "rekeyed",
            Method::PATCH,
            device_name("rekeyed?updateMask=credentials"),
            replaced,
            "was removed",
            403,
        ),
        (
            "disabled",
            Method::PATCH,
            format!("{REGISTRY}?updateMask=mqttConfig,httpConfig"),
            disabled,
            "switched off",
            400,
        ),
    ] {
        let device = server.device(id).await;
        let (mut mqtt, mut http) = (device.mqtt5().await, device.http().await);
        assert_eq!(http.publish(b"").await.unwrap().status, 200);
        server.admin.call(method, &path, body).await.unwrap();
        assert_eq!(http.publish(b"").await.unwrap().status, status, "{id}");
        assert!(mqtt.disconnect().await.1.contains(naming), "{id}");
        assert_eq!(try_token(&server, &device.name, &device.jwt()).await.0, "CONNACK 5");
    }
}

#[tokio::test]
async fn a_request_whose_body_is_still_coming_does_not_outlive_a_block() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let mut http = device.http().await;
    let request = http.request("POST", ":publishEvent", "expect: 100-continue\r\n", b"{}");
    let (head, body) = request.split_at(request.len() - 2);
    assert_eq!(http.exchange(head).await.unwrap().status, 100);
    server
        .admin
        .patch(&format!("{}?updateMask=blocked", device.name), json!({ "blocked": true }))
        .await
        .unwrap();
    assert_eq!(http.exchange(body).await.unwrap().status, 403);
}

#[tokio::test]
async fn an_encoded_separator_is_never_a_separator() {
    let server = Server::start().await;
    let (device, _) = (server.device("pump").await, server.device("tank").await);
    let mut http = device.http().await;
    for name in [
        format!("{REGISTRY}%2Fdevices%2fpump"),
        device_name("pump%2F..%2Ftank"),
        device_name("pump/../tank"),
        device_name("pump%252F"),
    ] {
        let request = format!(
            "GET /v1/{name}/config HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\n\r\n",
            device.jwt()
        );
        assert!([400, 403].contains(&http.exchange(request.as_bytes()).await.unwrap().status), "{name}");
    }
    let smuggled = server.admin.get("projects/farm/locations/local/registries/fleet%2Fdevices%2Fpump").await;
    assert_refused(smuggled, "INVALID_ARGUMENT", "encoded slash");
}

#[tokio::test]
async fn clear_text_and_oversized_openings_are_dropped_at_once() {
    let server = Server::start().await;
    let device = server.device("pump").await;
    let mut socket = TcpStream::connect(("127.0.0.1", server.mqtt.port)).await.unwrap();
    socket.write_all(&device.login(Version::V311).packet()).await.unwrap();
    assert!(matches!(within(socket.read(&mut [0; 4])).await, Ok(0) | Err(_)));
    server.entry("-", "sent clear text").await;

    let mut client = Client::over(server.mqtt.connect().await.unwrap(), Version::V311);
    assert_eq!(client.exchange(&[0x10, 0xff, 0xff, 0x7f]).await, None);
    let mut websocket = server.http.connect().await.unwrap();
    let upgrade =
        b"GET /mqtt HTTP/1.1\r\nupgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-key: a\r\n\r\n";
    let half_of_a_frame = [&b"\x82\xff\0\0\0\0\0\x04\0\0mask"[..], &[0; 40_000]].concat();
    websocket.write_all(&[&upgrade[..], &half_of_a_frame].concat()).await.unwrap();
    let mut said = Vec::new();
    // Sooner than the deadline for a CONNECT.
    let _ = tokio::time::timeout(PATIENCE / 2, websocket.read_to_end(&mut said)).await.unwrap();
    assert!(said.starts_with(b"HTTP/1.1 101"));
    let endless = format!("GET / HTTP/1.1\r\nx: {}", "x".repeat(16 * 1024 - 19));
    assert_eq!(device.http().await.exchange(endless.as_bytes()).await.unwrap().status, 431);
    let nested =
        server.admin.request(Method::POST, &format!("{REGISTRY}/devices")).body(r#"{"a":"#.repeat(100_000));
    assert_eq!(nested.send().await.unwrap().status(), 400);
}

#[tokio::test]
async fn no_token_key_or_payload_reaches_the_log_or_the_history() {
    let mut server = Server::relaxed().await;
    let device =
        server.device_with("pump", DeviceKey::new_es256().unwrap(), json!({ "logLevel": "DEBUG" })).await;
    let (jwt, operator, payload) =
        (device.jwt(), server.token_for("bot", "viewer").await, "top-secret-payload!!!");
    let login = Login { user_name: jwt.clone(), ..Login::device(&device.name, &jwt) };
    Client::sign_in(&server.mqtt, &login)
        .await
        .unwrap()
        .publish_acknowledged("/devices/pump/state", payload.as_bytes())
        .await;
    let mut http = HttpDevice::connect(&server.http, &device.name, &jwt).await.unwrap();
    for body in ["binaryData", "state", "gatewayInfo"].map(|field| json!({ field: payload }).to_string()) {
        for call in [":publishEvent", ":setState"] {
            http.call("POST", call, "x-renlayer-user: a\tb\r\n", body.as_bytes()).await.unwrap();
        }
    }
    // Firmware that has its fields mixed up.
    for client_id in [&jwt, &operator, &device_name(&jwt), &format!("{REGISTRY}/devices/line\nbreak")] {
        assert!(Client::sign_in(&server.mqtt, &Login::device(client_id, &jwt)).await.is_err());
    }
    let private = json!({ "id": "tank", "credentials": [{ "publicKey": { "format": 2, "key": device.key.private_pem } }] });
    assert!(server.admin.post(&format!("{REGISTRY}/devices"), private.clone()).await.is_err());
    assert!(server.admin.with_token(&operator).post(&format!("{REGISTRY}/devices"), private).await.is_err());

    let mut written = String::new();
    for project in ["farm", "-"] {
        written += &server.admin.get(&format!("projects/{project}/activity")).await.unwrap().to_string();
    }
    server.stop(rustix::process::Signal::TERM).await;
    assert!(
        server.log().lines().all(|line| line.parse::<Value>().is_ok()) && server.log().contains("Accepted")
    );
    written += &server.log();
    let signature = &jwt.rsplit('.').next().unwrap()[..20];
    for secret in [
        signature,
        &operator,
        &server.token,
        payload,
        &base64(payload),
        device.key.private_pem.lines().nth(2).unwrap(),
    ] {
        assert!(!written.contains(secret), "{secret} is in {written}");
    }
}
