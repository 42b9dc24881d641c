//! The gateway's own CA, and the server certificate that it issues.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use time::OffsetDateTime;
use weirgate_gateway::auth::{Certificate, PublicKey};

use crate::data_folder::{DataFolder, read_if_present, replace_file};

const DAY: Duration = Duration::from_secs(86_400);
/// Twenty years: devices pin the CA, so a new one means reflashing a fleet.
const CA_DAYS: u32 = 7_305;
/// The most that Apple's systems take.
const SERVER_DAYS: u32 = 820;
const RENEW_DAYS_BEFORE: u32 = 90;
/// For a device whose clock is behind.
const BACKDATED_DAYS: u32 = 2;
/// Says for which names the certificate below it was issued.
const NAMES_LINE: &str = "Names: ";

/// The names in the server certificate. The first is its common name, which old TLS stacks go by.
pub(super) fn names(hostnames: &[String]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for name in hostnames.iter().map(String::as_str).chain(["localhost", "127.0.0.1", "::1"]) {
        names.extend((!names.iter().any(|known| known == name)).then(|| name.to_owned()));
    }
    names
}

/// The server's certificate and key as PEM. It is issued anew if the names have changed or it is
/// near its end, and the CA is made if the folder is new.
pub(super) fn server_certificate(
    folder: &DataFolder,
    hostnames: &[String],
    now: OffsetDateTime,
) -> Result<String> {
    let (ca_pem, ca_key) = load_or_create_ca(folder, now)?;
    let ca = Certificate::from_pem(&ca_pem)
        .ok()
        .context("certs/ca.pem in the data folder is damaged; restore it from a backup")?;
    if PublicKey::from_pem(&ca_key.public_key_pem()).ok().is_none_or(|(key, _)| key != *ca.key()) {
        bail!("certs/ca.key in the data folder is not the key of certs/ca.pem; restore both from a backup");
    }
    let (path, names) = (folder.certificate("server.pem"), names(hostnames));
    let heading = format!("{NAMES_LINE}{}\n", names.join(" "));
    let is_good = |pem: &String| {
        let certificate =
            pem.split("-----BEGIN PRIVATE").next().and_then(|public| Certificate::from_pem(public).ok());
        let good_until = |it: &Certificate| it.details.not_after - (DAY * RENEW_DAYS_BEFORE).as_secs() as i64;
        let is_current =
            |it: &Certificate| (it.details.not_before..good_until(it)).contains(&now.unix_timestamp());
        pem.starts_with(&heading) && certificate.is_some_and(|it| is_current(&it) && it.is_signed_by(&ca))
    };
    if let Some(pem) = read_if_present(&path)?.filter(is_good) {
        return Ok(pem);
    }

    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = dated(CertificateParams::new(names.clone())?, &names[0], now, SERVER_DAYS);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let certificate = params.signed_by(&key, &Issuer::from_ca_cert_pem(&ca_pem, ca_key)?)?;
    // One file, so that the certificate and its key can never be from different rounds.
    let pem = format!("{heading}{}{}", certificate.pem(), key.serialize_pem());
    replace_file(&path, pem.as_bytes(), 0o600)?;
    Ok(pem)
}

fn load_or_create_ca(folder: &DataFolder, now: OffsetDateTime) -> Result<(String, KeyPair)> {
    let (certificate_path, key_path) = (folder.certificate("ca.pem"), folder.certificate("ca.key"));
    if let (Some(certificate), Some(key)) = (read_if_present(&certificate_path)?, read_if_present(&key_path)?)
    {
        return Ok((
            certificate,
            KeyPair::from_pem(&key).with_context(|| format!("{} is damaged", key_path.display()))?,
        ));
    }
    if folder.registry().exists() || folder.topics().exists() || certificate_path.exists() {
        let missing = if certificate_path.exists() { key_path } else { certificate_path };
        bail!(
            "{} is missing beside existing data. Devices pin that CA, so it is never made anew: restore it from a backup",
            missing.display()
        );
    }
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    // Unique, so that a client can trust the CAs of two gateways at once.
    let mut params =
        dated(CertificateParams::default(), &format!("Weirgate CA {:08x}", fastrand::u32(..)), now, CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let certificate = params.self_signed(&key)?.pem();
    replace_file(&key_path, key.serialize_pem().as_bytes(), 0o600)?;
    replace_file(&certificate_path, certificate.as_bytes(), 0o644)?;
    Ok((certificate, key))
}

fn dated(
    mut params: CertificateParams,
    common_name: &str,
    now: OffsetDateTime,
    days: u32,
) -> CertificateParams {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, &common_name[..common_name.len().min(64)]);
    (params.not_before, params.not_after) = (now - DAY * BACKDATED_DAYS, now + DAY * days);
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_certificate_is_reissued_under_the_same_ca_near_its_end_and_for_new_names() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = DataFolder(temporary.path().into());
        let (_lock, start) =
            (folder.lock().unwrap(), OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap());
        let on_day = |day, names: &[String]| server_certificate(&folder, names, start + DAY * day).unwrap();
        let first = on_day(0, &[]);
        let ca = std::fs::read(folder.certificate("ca.pem")).unwrap();

        assert_eq!(on_day(729, &[]), first);
        let renewed = on_day(730, &[]);
        assert_ne!(renewed, first);
        assert_ne!(on_day(730, &["iot.example".into()]), renewed);
        assert_eq!(std::fs::read(folder.certificate("ca.pem")).unwrap(), ca);
    }
}
