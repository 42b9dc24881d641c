//! The gateway's own CA. Nothing here reads the clock, so a wrong one cannot spoil a certificate.

use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use rustls::server::ParsedCertificate;
use time::OffsetDateTime;
use time::macros::datetime;
use weirgate_gateway::auth::Certificate;

use crate::data_folder::{DataFolder, read_if_present, replace_file};

/// Where an unset clock starts. webpki cannot read an earlier date. Apple's limit of 825 days holds
/// only for certificates that start after July 2019.
const NOT_BEFORE: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;
/// RFC 5280's date for a certificate with no end.
const NOT_AFTER: OffsetDateTime = datetime!(9999-12-31 23:59:59 UTC);
const CURE: &str = "Devices pin that CA, so it is never made anew: restore the file from a backup";

pub(super) struct Authority {
    pub(super) certificate: Certificate,
    issuer: Issuer<'static, KeyPair>,
}

/// Fails, with the file and the cure, if the CA's certificate or key is missing or damaged. It writes nothing.
pub(crate) fn check_authority(folder: &DataFolder) -> Result<()> {
    Authority::load(folder).map(drop)
}

impl Authority {
    pub(super) fn load(folder: &DataFolder) -> Result<Self> {
        let certificate_path = folder.certificate("ca.pem");
        let pem = read_required(&certificate_path)?;
        let damaged = || format!("{} is damaged. {CURE}", certificate_path.display());
        let certificate = parse_certificate(&pem).with_context(damaged)?;
        ensure!(certificate.is_signed_by(&certificate), damaged());

        let key_path = folder.certificate("ca.key");
        let key = KeyPair::from_pem(&read_required(&key_path)?)
            .map_err(|_| anyhow!("{} is damaged. {CURE}", key_path.display()))?;
        let issuer = Issuer::from_ca_cert_pem(&pem, key).ok().with_context(damaged)?;
        let authority = Self { certificate, issuer };
        ensure!(
            authority.has_its_own_key(),
            "{} is not the key of {}. {CURE}",
            key_path.display(),
            certificate_path.display()
        );
        Ok(authority)
    }

    /// Makes the CA if no gateway has used the folder yet.
    pub(super) fn load_or_create(folder: &DataFolder) -> Result<Self> {
        if !folder.has_been_used() {
            create(folder)?;
        }
        Self::load(folder)
    }

    /// The certificate as PEM.
    pub(super) fn sign(&self, params: &CertificateParams, key: &KeyPair) -> Result<String> {
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }

    /// A key file also holds its public half, so only a signature proves the private one.
    fn has_its_own_key(&self) -> bool {
        let Ok(pem) = self.sign(&CertificateParams::default(), self.issuer.key()) else { return false };
        parse_certificate(&pem).is_some_and(|signed| signed.is_signed_by(&self.certificate))
    }
}

/// The first certificate in `pem`, if a strict TLS client can read it too.
pub(super) fn parse_certificate(pem: &str) -> Option<Certificate> {
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
    ParsedCertificate::try_from(&der).ok()?;
    Certificate::from_pem(pem).ok()
}

/// Gives a certificate its subject, and dates that hold at any time.
pub(super) fn set_subject_and_dates(params: &mut CertificateParams, common_name: &str) {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, &common_name[..common_name.floor_char_boundary(64)]);
    params.not_before = NOT_BEFORE;
    params.not_after = NOT_AFTER;
}

/// Whether it has the dates that a certificate is given here.
pub(super) fn is_always_valid(certificate: &Certificate) -> bool {
    certificate.details.not_before == NOT_BEFORE.unix_timestamp()
        && certificate.details.not_after == NOT_AFTER.unix_timestamp()
}

fn read_required(path: &Path) -> Result<String> {
    match read_if_present(path)? {
        Some(text) => Ok(text),
        None => bail!("{} is missing. {CURE}", path.display()),
    }
}

fn create(folder: &DataFolder) -> Result<()> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::default();
    // Unique, so that a client can trust the CAs of two gateways at once.
    set_subject_and_dates(&mut params, &format!("Weirgate CA {:08x}", fastrand::u32(..)));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let certificate = params.self_signed(&key)?.pem();
    // The key goes first. Until the certificate is there, nobody can have pinned it.
    replace_file(&folder.certificate("ca.key"), key.serialize_pem().as_bytes(), 0o600)?;
    replace_file(&folder.certificate("ca.pem"), certificate.as_bytes(), 0o644)
}

#[cfg(test)]
pub(super) mod tests {
    use aws_lc_rs::encoding::AsBigEndian as _;
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
    use base64::Engine as _;
    use base64::engine::general_purpose::STANDARD;
    use rustls::pki_types::PrivateKeyDer;
    use tempfile::TempDir;

    use super::*;

    pub(in crate::serve) fn new_folder() -> (TempDir, DataFolder) {
        let temporary = tempfile::tempdir().unwrap();
        let folder = DataFolder(temporary.path().into());
        folder.lock().unwrap();
        Authority::load_or_create(&folder).unwrap();
        (temporary, folder)
    }

    /// PKCS #8 has two versions, and a point has several forms.
    fn is_another_encoding_of_key(altered: &[u8], original: &[u8]) -> bool {
        let scalar = |der| {
            let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, der).ok()?;
            Some(key.private_key().as_be_bytes().unwrap().as_ref().to_vec())
        };
        scalar(original).is_some() && scalar(altered) == scalar(original)
    }

    /// One PEM block for each bit of `der` that matters, with that bit flipped.
    pub(in crate::serve) fn with_each_bit_flipped(label: &str, der: &[u8]) -> Vec<String> {
        let mut blocks = Vec::new();
        for bit in 0..der.len() * 8 {
            let mut altered = der.to_vec();
            altered[bit / 8] ^= 1 << (bit % 8);
            if is_another_encoding_of_key(&altered, der) {
                continue;
            }
            let text = STANDARD.encode(altered);
            blocks.push(format!("-----BEGIN {label}-----\n{text}\n-----END {label}-----\n"));
        }
        blocks
    }

    #[track_caller]
    fn assert_named(folder: &DataFolder, name: &str, case: usize) {
        let Err(error) = Authority::load_or_create(folder) else { panic!("{name} passed in case {case}") };
        let message = error.to_string();
        assert!(message.starts_with(&folder.certificate(name).display().to_string()), "{message}");
        assert!(message.contains("from a backup"), "{message}");
    }

    #[test]
    fn any_flipped_bit_of_the_certificate_or_the_key_is_named() {
        let (_temporary, folder) = new_folder();
        let certificate = CertificateDer::from_pem_file(folder.certificate("ca.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(folder.certificate("ca.key")).unwrap();
        for (name, label, der) in
            [("ca.pem", "CERTIFICATE", &*certificate), ("ca.key", "PRIVATE KEY", key.secret_der())]
        {
            let whole = std::fs::read(folder.certificate(name)).unwrap();
            for (bit, altered) in with_each_bit_flipped(label, der).iter().enumerate() {
                std::fs::write(folder.certificate(name), altered).unwrap();
                assert_named(&folder, name, bit);
            }
            std::fs::write(folder.certificate(name), whole).unwrap();
        }
        check_authority(&folder).unwrap();
    }

    #[test]
    fn a_short_missing_or_foreign_file_is_named_and_never_replaced() {
        let (_temporary, folder) = new_folder();
        std::fs::write(folder.registry(), "").unwrap();
        for name in ["ca.pem", "ca.key"] {
            let whole = std::fs::read(folder.certificate(name)).unwrap();
            for length in 0..whole.trim_ascii_end().len() {
                std::fs::write(folder.certificate(name), &whole[..length]).unwrap();
                assert_named(&folder, name, length);
            }
            std::fs::remove_file(folder.certificate(name)).unwrap();
            assert_named(&folder, name, 0);
            std::fs::write(folder.certificate(name), whole).unwrap();
        }
        let foreign = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap();
        std::fs::write(folder.certificate("ca.key"), foreign.serialize_pem()).unwrap();
        assert_named(&folder, "ca.key", 0);
    }
}
