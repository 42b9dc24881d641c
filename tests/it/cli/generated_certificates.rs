//! The gateway's own CA and server certificate, under wrong clocks and damage.

use std::sync::Arc;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier as _;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, UnixTime};
use weirgate_client::Connector;

use super::serving::{Serving, read, refused_start, start_in_year};
use super::*;

const CA: &str = "data/certs/ca.pem";
const SERVER: &str = "data/certs/server.pem";

async fn start(folder: &Path) -> Serving {
    Serving::start(folder, &mut weirgate(folder)).await
}

/// Shakes hands as a device with the right time, and checks that one with any other would agree.
async fn assert_trusted(folder: &Path, gateway: &Serving) -> CertificateDer<'static> {
    let connector = Connector::new("localhost", gateway.mqtt_port, &read(folder, CA)).unwrap();
    let stream = within(connector.connect()).await.unwrap();
    let served = stream.get_ref().1.peer_certificates().unwrap()[0].clone().into_owned();

    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(folder.join(CA)).unwrap()).unwrap();
    let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::new(default_provider()));
    let verifier = builder.build().unwrap();
    for seconds in [0, i32::MAX as u64, u32::MAX.into()] {
        let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
        verifier.verify_server_cert(&served, &[], &"localhost".try_into().unwrap(), &[], time).unwrap();
    }
    served
}

fn warns_of(gateway: &Serving, name: &str) -> bool {
    gateway.log().lines().any(|line| line.contains("WARN") && line.contains(name))
}

#[tokio::test]
#[ignore = "needs faketime and openssl"]
async fn no_clock_spoils_the_certificates_at_the_first_start_or_a_later_one() {
    let years = [1970, 1972, 2036, 2100];
    for first_year in years {
        let temporary = tempfile::tempdir().unwrap();
        let folder = temporary.path();
        let gateway = start_in_year(folder, first_year).await;
        let first = assert_trusted(folder, &gateway).await;
        gateway.stop().await;
        // Unlike webpki, OpenSSL goes by the CA's dates too.
        for time in [1, unix_now(), u32::MAX.into()] {
            shell(folder, &format!("openssl verify -x509_strict -attime {time} -CAfile {CA} {SERVER}"))
                .await
                .ok();
        }
        for year in years {
            let gateway = start_in_year(folder, year).await;
            assert_eq!(assert_trusted(folder, &gateway).await, first, "{first_year}, then {year}");
            gateway.stop().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs faketime and curl"]
async fn a_device_whose_clock_is_unset_gets_through_tls_and_is_told_of_its_clock() {
    let server = Server::start().await;
    let pump = server.device("pump").await;
    let script = format!(
        "TZ=UTC faketime '1970-01-01 00:00:05' curl -sS --noproxy '*' --cacert {CA} -d '{{}}' \
         -H 'authorization: Bearer {}' https://127.0.0.1:{}/v1/{}:publishEvent",
        pump.key.jwt("farm", 5, 3_600),
        server.http.port,
        pump.name
    );
    shell(server.folder.path(), &script).await.gives(0, &["the device's clock is", "years behind"]);
}

#[tokio::test]
#[ignore = "needs faketime"]
async fn an_operators_certificate_is_served_whatever_the_clock_says() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.not_before = date_time_ymd(2020, 1, 1);
    params.not_after = date_time_ymd(2090, 1, 1);
    let pem = params.self_signed(&key).unwrap().pem();
    std::fs::create_dir(folder.join("certs")).unwrap();
    std::fs::write(folder.join("certs/own.pem"), format!("{pem}{}", key.serialize_pem())).unwrap();
    for year in [1972, 2100] {
        let script = format!("faketime {year}-01-01 weirgate config check");
        shell(folder, &script).await.gives(0, &["ends on 2090-01-01"]);
        let gateway = start_in_year(folder, year).await;
        within(Connector::new("127.0.0.1", gateway.mqtt_port, &pem).unwrap().connect()).await.unwrap();
        assert!(warns_of(&gateway, "this machine's clock"), "{}", gateway.log());
        gateway.stop().await;
    }
}

#[tokio::test]
async fn a_ca_with_an_end_is_kept_and_shown_in_the_metrics_and_its_server_certificate_loses_its_end() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Weirgate CA 0000abcd");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.not_after = date_time_ymd(2046, 1, 1);
    let end = params.not_after.unix_timestamp();
    let ca =
        CertifiedIssuer::self_signed(params, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
            .unwrap();
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let dated = CertificateParams::new(["localhost".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
    std::fs::create_dir_all(folder.join("data/certs")).unwrap();
    std::fs::write(folder.join(CA), ca.pem()).unwrap();
    std::fs::write(folder.join("data/certs/ca.key"), ca.key().serialize_pem()).unwrap();
    let server_pem = format!("Names: localhost 127.0.0.1 ::1\n{}{}", dated.pem(), key.serialize_pem());
    std::fs::write(folder.join(SERVER), server_pem).unwrap();

    let gateway = start(folder).await;
    assert_trusted(folder, &gateway).await;
    assert_eq!(read(folder, CA), ca.pem());
    let metrics = gateway.admin(&read(folder, "data/admin.token")).metrics().await;
    assert!(metrics.contains(&format!("{{certificate=\"generated\"}} {end}\n")), "{metrics}");
}

/// Changes one character near the end of the file's last block.
fn altered(pem: &str) -> String {
    let at = pem.rfind("\n-----END").unwrap();
    let at = pem[..at].rfind('\n').unwrap() - 8;
    let other = if &pem[at..=at] == "A" { "B" } else { "A" };
    format!("{}{other}{}", &pem[..at], &pem[at + 1..])
}

#[tokio::test]
async fn a_damaged_ca_stops_the_start_by_name_and_stays_as_it_is() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    start(folder).await.stop().await;
    for name in [CA, "data/certs/ca.key"] {
        let whole = read(folder, name);
        for damaged in [&altered(&whole), &whole[..whole.len() / 2], ""] {
            std::fs::write(folder.join(name), damaged).unwrap();
            refused_start(&mut weirgate(folder)).await.gives(1, &[name, "from a backup"]);
            assert_eq!(read(folder, name), damaged);
        }
        std::fs::write(folder.join(name), whole).unwrap();
    }
}

#[tokio::test]
async fn a_damaged_server_certificate_is_named_and_issued_again() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    start(folder).await.stop().await;
    let whole = read(folder, SERVER);
    for damaged in [Some(&*altered(&whole)), Some(&whole[..whole.len() - 60]), Some(""), None] {
        match damaged {
            Some(text) => std::fs::write(folder.join(SERVER), text).unwrap(),
            None => std::fs::remove_file(folder.join(SERVER)).unwrap(),
        }
        let gateway = start(folder).await;
        let served = assert_trusted(folder, &gateway).await;
        assert_eq!(CertificateDer::from_pem_file(folder.join(SERVER)).unwrap(), served);
        assert!(warns_of(&gateway, SERVER), "{}", gateway.log());
        gateway.stop().await;
    }
}

#[tokio::test]
async fn what_a_start_cannot_write_is_served_from_memory_and_written_later() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    start(folder).await.stop().await;
    let names = [SERVER, "data/admin.token", "data/admin.address"];
    // A folder in the place of its temporary file makes each write fail, even for root.
    let obstacle = |name: &str| folder.join(format!("{name}.tmp"));
    for name in names {
        std::fs::remove_file(folder.join(name)).unwrap();
        std::fs::create_dir(obstacle(name)).unwrap();
    }
    let gateway = start(folder).await;
    let served = assert_trusted(folder, &gateway).await;
    for name in names {
        assert!(warns_of(&gateway, &format!("cannot write {name}")), "{}", gateway.log());
        std::fs::remove_dir(obstacle(name)).unwrap();
        eventually(async || folder.join(name).exists().then_some(())).await;
    }
    assert_eq!(CertificateDer::from_pem_file(folder.join(SERVER)).unwrap(), served);
    run(folder, "registries list").await.ok();
}
