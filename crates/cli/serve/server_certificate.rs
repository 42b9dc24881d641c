//! The server certificate that the gateway issues itself, in `certs/server.pem`.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use weirgate_gateway::auth::Certificate;

use super::authority::{Authority, is_always_valid, parse_certificate, set_subject_and_dates};
use super::deferred_writes::DeferredWrites;
use crate::data_folder::{DataFolder, read_if_present};

const FILE: &str = "server.pem";

/// The file's contents, once they are known to be whole.
struct Stored {
    heading: String,
    certificate: Certificate,
    pair: Arc<CertifiedKey>,
}

/// The names in the server certificate. The first is its common name, which old TLS stacks go by.
pub(super) fn names(hostnames: &[String]) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for name in hostnames.iter().map(String::as_str).chain(["localhost", "127.0.0.1", "::1"]) {
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    names
}

/// What is wrong with the file, if anything. It writes nothing. The next start cures any such fault.
pub(crate) fn server_certificate_fault(folder: &DataFolder) -> Option<String> {
    // A damaged CA is reported by itself, and says nothing about this file.
    let authority = Authority::load(folder).ok();
    read(folder, authority.as_ref()).err().map(|fault| format!("{fault:#}"))
}

/// The stored pair, or a new one if that is damaged, is for other names, or has dates that can lapse.
pub(super) fn load_or_issue(
    folder: &DataFolder,
    authority: &Authority,
    hostnames: &[String],
    writes: &DeferredWrites,
) -> Result<Arc<CertifiedKey>> {
    let names = names(hostnames);
    let heading = format!("Names: {}", names.join(" "));
    match read(folder, Some(authority)) {
        Ok(stored) if stored.heading == heading && is_always_valid(&stored.certificate) => {
            return Ok(stored.pair);
        }
        Ok(_) => tracing::info!(file = FILE, names = names.join(" "), "issuing a new server certificate"),
        Err(fault) if folder.has_data() => {
            tracing::warn!(fault = format!("{fault:#}"), "issuing the server certificate again");
        }
        Err(_) => {}
    }
    // One file, so that the certificate and its key can never be from different rounds.
    let pem = format!("{heading}\n{}", issue(authority, &names)?);
    let issued = parse(&pem).context("the new server certificate cannot be read")?;
    writes.write(folder.certificate(FILE), pem, 0o600);
    Ok(issued.pair)
}

fn read(folder: &DataFolder, authority: Option<&Authority>) -> Result<Stored> {
    let path = folder.certificate(FILE);
    let pem = read_if_present(&path)?.with_context(|| format!("{} is missing", path.display()))?;
    let stored = parse(&pem).with_context(|| format!("{} is damaged", path.display()))?;
    if let Some(authority) = authority {
        ensure!(
            stored.certificate.is_signed_by(&authority.certificate),
            "{} is damaged, or is from another CA",
            path.display()
        );
    }
    Ok(stored)
}

fn parse(pem: &str) -> Option<Stored> {
    let (heading, blocks) = pem.split_once('\n')?;
    let (public, _) = blocks.split_once("-----BEGIN PRIVATE")?;
    let certificate = parse_certificate(public)?;
    let chain = vec![CertificateDer::from_pem_slice(public.as_bytes()).ok()?];
    let key = PrivateKeyDer::from_pem_slice(blocks.as_bytes()).ok()?;
    // This also checks that the key is the certificate's.
    let pair = CertifiedKey::from_der(chain, key, &default_provider()).ok()?;
    Some(Stored { heading: heading.to_owned(), certificate, pair: Arc::new(pair) })
}

/// The certificate and its key, as PEM.
fn issue(authority: &Authority, names: &[String]) -> Result<String> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::new(names)?;
    set_subject_and_dates(&mut params, &names[0]);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    Ok(format!("{}{}", authority.sign(&params, &key)?, key.serialize_pem()))
}

#[cfg(test)]
mod tests {
    use super::super::authority::tests::{new_folder, with_each_bit_flipped};
    use super::*;

    fn start(folder: &DataFolder, hostnames: &[String]) -> String {
        let authority = Authority::load(folder).unwrap();
        load_or_issue(folder, &authority, hostnames, &DeferredWrites::default()).unwrap();
        std::fs::read_to_string(folder.certificate(FILE)).unwrap()
    }

    #[test]
    fn it_is_kept_until_the_names_change() {
        let (_temporary, folder) = new_folder();
        let first = start(&folder, &[]);
        assert_eq!(start(&folder, &[]), first);
        assert_ne!(start(&folder, &["iot.example".into()]), first);
    }

    #[test]
    fn any_flipped_bit_or_missing_end_is_a_fault_that_names_the_file() {
        let (_temporary, folder) = new_folder();
        let whole = start(&folder, &[]);
        assert_eq!(server_certificate_fault(&folder), None);

        let (heading, _) = whole.split_once('\n').unwrap();
        let (public, private) = whole.split_at(whole.find("-----BEGIN PRIVATE").unwrap());
        let mut cases = Vec::new();
        let certificate = CertificateDer::from_pem_slice(public.as_bytes()).unwrap();
        for altered in with_each_bit_flipped("CERTIFICATE", &certificate) {
            cases.push(format!("{heading}\n{altered}{private}"));
        }
        let key = PrivateKeyDer::from_pem_slice(private.as_bytes()).unwrap();
        for altered in with_each_bit_flipped("PRIVATE KEY", key.secret_der()) {
            cases.push(format!("{public}{altered}"));
        }
        for length in 0..whole.trim_end().len() {
            cases.push(whole[..length].to_owned());
        }
        let authority = Authority::load(&folder).unwrap();
        for (index, case) in cases.iter().enumerate() {
            std::fs::write(folder.certificate(FILE), case).unwrap();
            assert!(read(&folder, Some(&authority)).is_err(), "case {index} passed:\n{case}");
        }
        assert!(server_certificate_fault(&folder).unwrap().contains("server.pem is damaged"));
    }
}
