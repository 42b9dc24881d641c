//! Registries and devices over REST. `clients` runs Google's own library over REST and gRPC.

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

use crate::harness::*;

fn credential(format: &str, pem: &str) -> Value {
    json!({ "publicKey": { "format": format, "key": pem } })
}

fn key_pair(key: &DeviceKey) -> KeyPair {
    KeyPair::from_pem(&key.private_pem).unwrap()
}

async fn ids(server: &Server, query: &str) -> String {
    let page = server.admin.get(&format!("{REGISTRY}/devices?{query}")).await.unwrap();
    list(&page["devices"]).iter().map(|device| device["id"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn a_refused_call_names_the_field_and_changes_nothing() {
    let server = Server::relaxed().await;
    let (device, devices) = (server.device("pump").await, format!("{REGISTRY}/devices"));
    let before = server.admin.get(&device.name).await.unwrap();
    let mislabelled = credential("RSA_PEM", &device.key.public_pem);
    for (fields, status, naming) in [
        (json!({ "id": "pump" }), "ALREADY_EXISTS", "pump"),
        (json!({ "id": "ab" }), "INVALID_ARGUMENT", "device.id must have 3"),
        (json!({ "id": "7up" }), "INVALID_ARGUMENT", "must start with a letter"),
        (json!({ "id": "google" }), "INVALID_ARGUMENT", "goog"),
        (json!({ "id": "tank", "name": "x" }), "INVALID_ARGUMENT", "device.name"),
        (json!({ "id": "tank", "colour": 1 }), "INVALID_ARGUMENT", "colour"),
        (json!({ "id": "tank", "logLevel": "LOUD" }), "INVALID_ARGUMENT", "logLevel"),
        (json!({ "id": "tank", "config": { "version": 3 } }), "INVALID_ARGUMENT", "config.version"),
        (json!({ "id": "tank", "metadata": { "a b": "" } }), "INVALID_ARGUMENT", "metadata key"),
        (json!({ "id": "tank", "credentials": [mislabelled] }), "INVALID_ARGUMENT", "ES256_PEM, not RSA_PEM"),
        (
            json!({ "id": "tank", "credentials": [credential("ES256_PEM", &device.key.private_pem)] }),
            "INVALID_ARGUMENT",
            "private",
        ),
    ] {
        assert_refused(server.admin.post(&devices, fields).await, status, naming);
    }
    for (mask, fields, naming) in [
        ("", json!({ "blocked": true }), "updateMask must name"),
        ("blocked,config", json!({ "blocked": true }), "\"config\""),
        ("blocked,credentials", json!({ "blocked": true, "credentials": [mislabelled] }), "credentials[0]"),
        ("gatewayConfig", gateway_fields("ASSOCIATION_ONLY"), "cannot be changed"),
    ] {
        let path = format!("{}?updateMask={mask}", device.name);
        assert_refused(server.admin.patch(&path, fields).await, "INVALID_ARGUMENT", naming);
    }
    assert_refused(server.admin.delete(REGISTRY).await, "FAILED_PRECONDITION", "still has 1 devices");
    assert_refused(bind(&server.admin, "pump", "pump").await, "FAILED_PRECONDITION", "not a gateway");
    assert_refused(server.admin.get(&device_name("tank")).await, "NOT_FOUND", "tank");
    assert_refused(
        server.admin.get(&format!("{devices}?pageToken=x")).await,
        "INVALID_ARGUMENT",
        "pageToken",
    );
    assert_eq!(
        (server.admin.get(&device.name).await.unwrap(), ids(&server, "").await),
        (before, "pump".into())
    );
}

#[tokio::test]
async fn lists_are_filtered_masked_and_paged() {
    let server = Server::start().await;
    server.device_with("hub", DeviceKey::new_es256().unwrap(), gateway_fields("ASSOCIATION_ONLY")).await;
    let (odd, pump) = (server.device("a+b%c").await, server.device("pump").await);
    bind(&server.admin, "hub", &pump.num_id).await.unwrap();
    for (query, expected) in [
        ("deviceIds=pump&deviceIds=nobody&deviceIds=hub", "hub pump"),
        (&format!("deviceIds=hub&deviceNumIds={}", odd.num_id), "a+b%c hub"),
        ("gatewayListOptions.gatewayType=1", "hub"),
        ("gateway_list_options.gateway_type=NON_GATEWAY", "a+b%c pump"),
        ("gatewayListOptions.associationsGatewayId=hub", "pump"),
        ("gatewayListOptions.associationsDeviceId=pump", "hub"),
    ] {
        assert_eq!(ids(&server, query).await, expected, "{query}");
    }
    let first = server.admin.get(&format!("{REGISTRY}/devices?pageSize=1")).await.unwrap();
    assert_eq!(first["devices"], json!([{ "id": "a+b%c", "numId": odd.num_id }]));
    assert_eq!(
        ids(&server, &format!("pageToken={}", first["nextPageToken"].as_str().unwrap())).await,
        "hub pump"
    );

    let masked = server.admin.get(&format!("{}?fieldMask=name,gateway_config", device_name("a+b%25c"))).await;
    let expected =
        json!({ "id": "a+b%c", "name": device_name(&odd.num_id), "numId": odd.num_id, "gatewayConfig": {} });
    assert_eq!(masked.unwrap(), expected);
    assert_eq!(odd.http().await.publish(b"").await.unwrap().status, 200);
    assert_refused(server.admin.delete(&pump.name).await, "FAILED_PRECONDITION", "Unbind");
}

#[tokio::test]
async fn each_of_the_four_key_formats_signs_a_device_in() {
    let server = Server::start().await;
    for (key, prefix) in
        [(DeviceKey::new_es256().unwrap(), "ES256"), (DeviceKey::new_rs256().unwrap(), "RSA")]
    {
        let certificate = CertificateParams::default().self_signed(&key_pair(&key)).unwrap().pem();
        for (format, pem) in
            [(format!("{prefix}_PEM"), &key.public_pem), (format!("{prefix}_X509_PEM"), &certificate)]
        {
            let unrelated = DeviceKey::new_es256().unwrap().credential();
            let fields = json!({ "id": format, "credentials": [unrelated, credential(&format, pem)] });
            let created = server.admin.post(&format!("{REGISTRY}/devices"), fields).await.unwrap();
            assert_eq!(created["credentials"][1]["expirationTime"], "1970-01-01T00:00:00Z");

            // As Google's sample does: the fetched device goes back whole, and 1970 still means never.
            let mut whole = created.clone();
            (whole["id"], whole["numId"]) = (Value::Null, Value::Null);
            let path = format!("{}?updateMask=credentials", created["name"].as_str().unwrap());
            assert_eq!(server.admin.patch(&path, whole).await.unwrap(), created);
            let login = Login::device(&device_name(&format), &key.jwt("farm", unix_now(), 60));
            Client::sign_in(&server.mqtt, &login).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_registry_with_a_ca_takes_only_certificates_that_it_signed() {
    let server = Server::relaxed().await;
    let earlier = server.device("earlier").await;
    let (ca_key, key) = (key_pair(&DeviceKey::new_es256().unwrap()), DeviceKey::new_es256().unwrap());
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca_pem = ca.self_signed(&ca_key).unwrap().pem();
    let authority =
        json!({ "publicKeyCertificate": { "format": "X509_CERTIFICATE_PEM", "certificate": ca_pem } });
    let path = format!("{REGISTRY}?updateMask=credentials");
    let registry = server.admin.patch(&path, json!({ "credentials": [authority] })).await.unwrap();
    assert!(registry["credentials"][0]["publicKeyCertificate"]["x509Details"]["expiryTime"].is_string());

    let (issuer, mut expired) = (Issuer::new(ca, ca_key), CertificateParams::default());
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let signed = |params: CertificateParams| params.signed_by(&key_pair(&key), &issuer).unwrap().pem();
    let good = credential("ES256_X509_PEM", &signed(CertificateParams::default()));
    let create = async |second: Value| {
        server
            .admin
            .post(&format!("{REGISTRY}/devices"), json!({ "id": "pump", "credentials": [good, second] }))
            .await
    };
    let self_signed = CertificateParams::default().self_signed(&key_pair(&key)).unwrap().pem();
    assert_refused(create(key.credential()).await, "PERMISSION_DENIED", "position 1 is a bare key");
    assert_refused(
        create(credential("ES256_X509_PEM", &self_signed)).await,
        "PERMISSION_DENIED",
        "not signed",
    );
    assert_refused(create(credential("ES256_X509_PEM", &ca_pem)).await, "PERMISSION_DENIED", "own CA");
    assert_refused(
        create(credential("ES256_X509_PEM", &signed(expired))).await,
        "INVALID_ARGUMENT",
        "expired",
    );
    create(good.clone()).await.unwrap();
    earlier.mqtt().await;
}

#[tokio::test]
async fn a_device_shows_when_it_was_last_seen_and_its_last_error_across_a_restart() {
    let mut server = Server::start().await;
    let device = server.device("pump").await;
    let mut client = device.mqtt().await;
    client.publish_acknowledged("/devices/pump/events", b"").await;
    client.publish_acknowledged("/devices/pump/state", b"").await;
    drop(client);
    let query = format!("device={}", device.name);
    server.entry(&query, "connection broke").await;
    let before = server.admin.get(&device.name).await.unwrap();
    let status = json!({ "code": 9, "message": "mqtt: The connection broke or was closed by the client." });
    assert_eq!(before["lastErrorStatus"], status);
    assert!(
        ["lastEventTime", "lastStateTime", "lastErrorTime"].iter().all(|field| before[field].is_string())
    );

    server.stop(rustix::process::Signal::TERM).await;
    let server = server.start_again().await;
    assert_eq!(server.admin.get(&device.name).await.unwrap(), before);
    server.entry(&query, "connection broke").await;
}
