//! The operator's own certificates.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SignatureAlgorithm,
};
use rcgen::{PKCS_ECDSA_P256_SHA256 as ECDSA, PKCS_RSA_SHA256 as RSA};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::{ClientConfig, RootCertStore, SupportedCipherSuite};
use weirgate_client::Connector;
use weirgate_client::fleet::{Fleet, Pace, Plan};

use super::*;

const NAME: &str = "iot.example";

struct Authority(CertifiedIssuer<'static, KeyPair>);

struct Pair {
    certificate: rcgen::Certificate,
    key: String,
    expiry: i64,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "A public CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, algorithm: &'static SignatureAlgorithm, last_year: i32) -> Pair {
        let mut params = CertificateParams::new([NAME.into(), "127.0.0.1".into()]).unwrap();
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate_for(algorithm).unwrap();
        Pair {
            certificate: params.signed_by(&key, &self.0).unwrap(),
            key: key.serialize_pem(),
            expiry: params.not_after.unix_timestamp(),
        }
    }

    /// The certificate that a client gets which asks for [`NAME`] and has only this suite.
    async fn served(&self, port: u16, suite: SupportedCipherSuite) -> Vec<u8> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let provider = CryptoProvider { cipher_suites: vec![suite], ..default_provider() };
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(&[suite.version()]);
        let config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
        let socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let stream =
            tokio_rustls::TlsConnector::from(Arc::new(config)).connect(NAME.try_into().unwrap(), socket);
        within(stream).await.unwrap().get_ref().1.peer_certificates().unwrap()[0].to_vec()
    }
}

impl Pair {
    fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        std::fs::write(folder.join("tls.crt"), self.certificate.pem()).unwrap();
        std::fs::write(folder.join("tls.key"), &self.key).unwrap();
    }

    fn metric(&self, kind: &str) -> String {
        format!("weirgate_certificate_expiry_timestamp_seconds{{certificate=\"{kind}\"}} {}\n", self.expiry)
    }
}

#[tokio::test]
async fn ecdsa_and_rsa_are_served_side_by_side_with_their_expiry_in_the_metrics() {
    let (authority, folder) = (Authority::new(), folder_with_config(""));
    let (ecdsa, rsa) = (authority.issue(&ECDSA, 2090), authority.issue(&RSA, 2091));
    ecdsa.write(&folder.path().join("certs/ecdsa"));
    std::fs::write(
        folder.path().join("certs/RSA.PEM"),
        utf16(&format!("{}{}", rsa.key, rsa.certificate.pem())),
    )
    .unwrap();
    run(folder.path(), "config check")
        .await
        .gives(0, &["ecdsa certificate that ends on 2090", "rsa certificate"]);
    let server = Server::in_folder(folder).await;

    for (suite, pair) in [
        (cipher_suite::TLS13_AES_128_GCM_SHA256, &ecdsa),
        (cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, &ecdsa),
        (cipher_suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, &rsa),
    ] {
        for port in [server.mqtt.port, server.http.port, server.admin_port] {
            assert_eq!(authority.served(port, suite).await, **pair.certificate.der());
        }
    }
    let metrics = server.admin.metrics().await;
    assert!(metrics.contains(&ecdsa.metric("ecdsa")) && metrics.contains(&rsa.metric("rsa")), "{metrics}");
    // Whoever asks for localhost still gets the gateway's own.
    server.run("simulate -n 1 --rate 0 --duration 0").await.ok();
}

#[tokio::test]
#[ignore = "needs mosquitto_pub"]
async fn the_line_printed_for_a_new_device_trusts_what_the_endpoint_was_trusted_by() {
    let (authority, folder) = (Authority::new(), folder_with_config(""));
    authority.issue(&ECDSA, 2090).write(&folder.path().join("certs"));
    let server = Server::in_folder(folder).await;
    server.write("roots.pem", authority.0.pem());
    server.run("registries create fleet").await.ok();
    let remote = format!("--endpoint https://127.0.0.1:{} --token {}", server.admin_port, server.token);
    let script = format!(
        "weirgate devices create local --generate-key | tail -n 1 | sh
         weirgate devices create pinned --generate-key {remote} --ca roots.pem | tail -n 1 | sh
         export SSL_CERT_FILE=roots.pem
         weirgate devices create public --generate-key {remote} | tail -n 1 | sh"
    );
    shell(server.folder.path(), &script).await.ok();
    server.run("subscriptions create app").await.ok();
    server.run("subscriptions pull app").await.gives(0, &["local", "pinned", "public"]);
}

#[tokio::test]
async fn a_renewal_is_loaded_under_load_and_a_mismatched_key_leaves_the_old_pair() {
    let (authority, folder) = (Authority::new(), folder_with_config(""));
    let (first, second, third) =
        (authority.issue(&ECDSA, 2090), authority.issue(&ECDSA, 2091), authority.issue(&ECDSA, 2092));
    // As Kubernetes mounts a secret: links through `..data`, which is swapped in one rename.
    let certs = folder.path().join("certs");
    let mount = |version: &str, pair: &Pair| {
        pair.write(&certs.join(version));
        std::os::unix::fs::symlink(version, certs.join("..data_tmp")).unwrap();
        std::fs::rename(certs.join("..data_tmp"), certs.join("..data")).unwrap();
    };
    mount("..1", &first);
    for name in ["tls.crt", "tls.key"] {
        std::os::unix::fs::symlink(format!("..data/{name}"), certs.join(name)).unwrap();
    }
    let server = Server::in_folder(folder).await;
    let plan = Plan {
        pace: Pace::PerSecond(20.0),
        ..Plan::new(REGISTRY, "pump", 5, DeviceKey::new_es256().unwrap())
    };
    plan.register(&server.admin).await.unwrap();
    let fleet =
        Fleet::connect(plan, Connector::new("127.0.0.1", server.mqtt.port, &authority.0.pem()).unwrap());
    assert!(fleet.all_connected(PATIENCE).await);
    fleet.publish();
    let serves = async |pair: &Pair| {
        authority.served(server.mqtt.port, cipher_suite::TLS13_AES_128_GCM_SHA256).await
            == **pair.certificate.der()
            && server.admin.metrics().await.contains(&pair.metric("ecdsa"))
    };

    mount("..2", &second);
    eventually(async || serves(&second).await.then_some(())).await;

    // As a renewal that copies one file and then the other.
    let mismatches = || server.log().matches("no X.509 v3 certificate matches").count();
    let before = mismatches();
    std::fs::write(certs.join("tls.key"), &third.key).unwrap();
    eventually(async || (mismatches() > before).then_some(())).await;
    assert!(serves(&second).await);
    server.run("config check").await.gives(1, &["tls.key"]);
    std::fs::write(certs.join("tls.crt"), third.certificate.pem()).unwrap();
    eventually(async || serves(&third).await.then_some(())).await;

    let totals = fleet.stop().await;
    assert_eq!((totals.failures, totals.acknowledged, totals.sent > 0), (0, totals.sent, true));
}
