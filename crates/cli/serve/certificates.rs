//! The certificates that are served: the operator's own if there are any, and the gateway's.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustls::SignatureAlgorithm;
use rustls::client::verify_server_name;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use time::OffsetDateTime;

use super::authority::Authority;
use super::deferred_writes::DeferredWrites;
use super::server_certificate;
use crate::config::Config;
use crate::data_folder::{DataFolder, read_if_present};

type Files = BTreeMap<PathBuf, String>;

pub(super) struct Certificates {
    operators_dir: PathBuf,
    own: Arc<CertifiedKey>,
    /// The end of the CA that signed `own`, in Unix seconds.
    authority_expiry: i64,
    /// ECDSA before RSA.
    operators: ArcSwap<Vec<Arc<CertifiedKey>>>,
    /// What the operator's folder held.
    seen: Mutex<Files>,
}

impl Certificates {
    pub(super) fn open(folder: &DataFolder, config: &Config, writes: &DeferredWrites) -> Result<Arc<Self>> {
        let operators_dir = operators_dir(folder, config);
        let files = read_files(&operators_dir)?;
        if is_closed(&operators_dir) {
            tracing::warn!(folder = %operators_dir.display(), "this user may not read the certificates' folder");
        }
        let authority = Authority::load_or_create(folder)?;
        let dates = &authority.certificate.details;
        warn_if_out_of_date(&folder.certificate("ca.pem"), dates.not_before..=dates.not_after);
        let own = server_certificate::load_or_issue(folder, &authority, &config.hostnames, writes)?;
        let operators = pair_up(&files)?;
        warn_of_dates(&operators_dir, &operators);
        Ok(Arc::new(Self {
            own,
            authority_expiry: dates.not_after,
            operators: ArcSwap::from_pointee(operators),
            seen: Mutex::new(files),
            operators_dir,
        }))
    }

    /// Loads what has changed, and says whether anything has. On an error the old pairs stay.
    pub(super) fn refresh(&self) -> bool {
        let seen = &mut *self.seen.lock();
        // A failed read counts as a state of its own, so that it is reported once.
        let (files, failure) = match read_files(&self.operators_dir) {
            Ok(files) => (files, None),
            Err(error) => (Files::from([(PathBuf::new(), error.to_string())]), Some(error)),
        };
        if files == *seen {
            return false;
        }
        *seen = files;
        match failure.map_or_else(|| pair_up(seen), Err) {
            Ok(pairs) if pairs.is_empty() => {
                tracing::warn!("the certificates are gone from their folder; the old ones stay in use")
            }
            Ok(pairs) => {
                tracing::info!(count = pairs.len(), "loaded new certificates");
                warn_of_dates(&self.operators_dir, &pairs);
                self.operators.store(Arc::new(pairs));
            }
            Err(error) => tracing::error!(
                error = format!("{error:#}"),
                "cannot load the new certificates; the old ones stay in use"
            ),
        }
        true
    }

    /// The soonest end of each kind, in Unix seconds.
    pub(super) fn expiries(&self) -> BTreeMap<&'static str, i64> {
        let generated = expiry(&self.own.cert[0]).min(self.authority_expiry);
        let mut expiries = BTreeMap::from([("generated", generated)]);
        for pair in self.operators.load().iter() {
            let end = expiry(&pair.cert[0]);
            let soonest = expiries.entry(kind(pair)).or_insert(end);
            *soonest = end.min(*soonest);
        }
        expiries
    }
}

impl ResolvesServerCert for Certificates {
    /// The operator's for the name that was asked for; else ours if it has that name; else, as for
    /// a client that asks for no name, the operator's first.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = self.own.clone();
        let operators = self.operators.load();
        if operators.is_empty() {
            return Some(own);
        }
        let is_usable = |pair: &&Arc<CertifiedKey>| can_use(&hello, pair);
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let has_name = |pair: &&Arc<CertifiedKey>| {
            let parsed = ParsedCertificate::try_from(&pair.cert[0]);
            name.as_ref()
                .zip(parsed.ok())
                .is_some_and(|(name, parsed)| verify_server_name(&parsed, name).is_ok())
        };
        let mut usable = operators.iter().chain([&own]).filter(is_usable);
        Some(usable.clone().find(has_name).or(usable.next()).unwrap_or(&own).clone())
    }
}

impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Certificates")
    }
}

/// The kind and the end, in Unix seconds, of each of the operator's pairs that `serve` would load.
pub(crate) fn check_operators_certificates(config: &Config) -> Result<Vec<(&'static str, i64)>> {
    let folder = operators_dir(&DataFolder(config.data_dir.clone()), config);
    if is_closed(&folder) {
        bail!("this user may not read the certificates' folder, {}", folder.display());
    }
    Ok(pair_up(&read_files(&folder)?)?.iter().map(|pair| (kind(pair), expiry(&pair.cert[0]))).collect())
}

/// As certbot's folder is to all but root. It would otherwise pass for an empty one.
fn is_closed(folder: &Path) -> bool {
    std::fs::read_dir(folder).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}

/// The gateway's own files are no operator's, should the two folders be one.
fn operators_dir(folder: &DataFolder, config: &Config) -> PathBuf {
    let is_ours = config
        .certs_dir
        .canonicalize()
        .is_ok_and(|it| folder.certificate("").canonicalize().ok() == Some(it));
    if is_ours { PathBuf::new() } else { config.certs_dir.clone() }
}

/// In TLS 1.2 the suite, too, names the kind of key.
fn can_use(hello: &ClientHello<'_>, pair: &CertifiedKey) -> bool {
    let suites = rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES.iter();
    let mut offered = suites.filter(|suite| hello.cipher_suites().contains(&suite.suite()));
    pair.key.choose_scheme(hello.signature_schemes()).is_some()
        && offered.any(|suite| suite.usable_for_signature_algorithm(pair.key.algorithm()))
}

fn is_rsa(pair: &CertifiedKey) -> bool {
    pair.key.algorithm() == SignatureAlgorithm::RSA
}

fn kind(pair: &CertifiedKey) -> &'static str {
    if is_rsa(pair) { "rsa" } else { "ecdsa" }
}

/// In Unix seconds.
fn validity(certificate: &CertificateDer<'_>) -> RangeInclusive<i64> {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else { return 0..=0 };
    parsed.validity().not_before.timestamp()..=parsed.validity().not_after.timestamp()
}

fn expiry(certificate: &CertificateDer<'_>) -> i64 {
    *validity(certificate).end()
}

fn warn_of_dates(folder: &Path, pairs: &[Arc<CertifiedKey>]) {
    for pair in pairs {
        warn_if_out_of_date(folder, validity(&pair.cert[0]));
    }
}

/// Only a warning, because it may be the clock that is wrong.
fn warn_if_out_of_date(path: &Path, validity: RangeInclusive<i64>) {
    let now = weirgate_client::unix_now();
    if validity.contains(&now) {
        return;
    }
    let date = |seconds| OffsetDateTime::from_unix_timestamp(seconds).ok().map(|it| it.date().to_string());
    tracing::warn!(
        path = %path.display(),
        from = date(*validity.start()),
        until = date(*validity.end()),
        clock = date(now),
        "a certificate is not valid by this machine's clock, and stays in use; set the clock, or if it is right, see Certificates in docs/operating.md"
    );
}

/// The PEM files in a folder and in the folders directly in it, as certbot and Kubernetes lay them out.
fn read_files(folder: &Path) -> Result<Files> {
    let visible = |folder: &Path| -> Vec<PathBuf> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .map(|entry| entry.path())
            .take(256)
            .collect()
    };
    let mut files = Files::new();
    for path in
        visible(folder).into_iter().flat_map(|path| if path.is_dir() { visible(&path) } else { vec![path] })
    {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if ["pem", "crt", "cer", "key"].iter().any(|known| extension == *known) {
            files.extend(read_if_present(&path)?.map(|text| (path, text)));
        }
    }
    Ok(files)
}

/// Pairs each private key with the newest, fullest chain that is for it, whatever the files are called.
fn pair_up(files: &Files) -> Result<Vec<Arc<CertifiedKey>>> {
    let mut chains = Vec::new();
    for (path, text) in files {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
        chains.extend(
            Some(chain.with_context(|| format!("{} is damaged", path.display()))?)
                .filter(|chain| !chain.is_empty()),
        );
    }
    let mut pairs = Vec::new();
    for (path, text) in files.iter().filter(|(_, text)| text.contains("PRIVATE KEY-----")) {
        let unusable = || format!("{} is not an unencrypted ECDSA or RSA key", path.display());
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).with_context(unusable)?;
        let key = default_provider().key_provider.load_private_key(key).with_context(unusable)?;
        let matching = chains
            .iter()
            .map(|chain| CertifiedKey::new(chain.clone(), key.clone()))
            .filter(|pair| pair.keys_match().is_ok());
        let best = matching.max_by_key(|pair| (expiry(&pair.cert[0]), pair.cert.len()));
        pairs.push(Arc::new(
            best.with_context(|| format!("no X.509 v3 certificate matches the key in {}", path.display()))?,
        ));
    }
    if let Some(path) = files.keys().next().filter(|_| pairs.is_empty()) {
        bail!("{} has no private key beside it", path.display());
    }
    pairs.sort_by_key(|pair| is_rsa(pair));
    Ok(pairs)
}
