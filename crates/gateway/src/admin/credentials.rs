//! The rules for a device's keys.

use weirgate_auth::{Certificate, KeyFormat, PublicKey};
use weirgate_quota::Quota;
use weirgate_registry::{Authority, Credential, UnixMicros};

use super::check_field;
use crate::project::Project;
use crate::routes::LiveRegistry;
use crate::{Now, Refusal};

const MAX_PEM_BYTES: usize = 32 * 1024;

#[derive(Clone, Debug)]
pub struct NewCredential {
    /// `None` takes whichever format the PEM is in.
    pub format: Option<KeyFormat>,
    pub pem: String,
    pub expires: Option<UnixMicros>,
}

pub(super) fn check_pem_size(field: &str, pem: &str) -> Result<(), Refusal> {
    if pem.len() > MAX_PEM_BYTES { Err(Refusal::invalid(field, "must have at most 32 KB")) } else { Ok(()) }
}

impl NewCredential {
    fn read(self, index: usize) -> Result<Credential, Refusal> {
        let Self { format: stated, pem, expires } = self;
        let field = format!("credentials[{index}].publicKey.key");
        check_pem_size(&field, &pem)?;
        let (key, format) = PublicKey::from_pem(&pem).map_err(|error| Refusal::invalid(&field, error))?;
        if let Some(stated) = stated.filter(|&stated| stated != format) {
            return Err(Refusal::invalid(field, format_args!("is in the format {format}, not {stated}")));
        }
        // Google's API shows "never" as the start of 1970, and clients send that back.
        Ok(Credential { format, pem, key, expires: expires.filter(|&time| time != 0) })
    }
}

/// Parses a device's credentials.
pub(super) fn read(project: &Project, given: Vec<NewCredential>) -> Result<Vec<Credential>, Refusal> {
    check_field(project, Quota::CredentialsPerDevice, "credentials", given.len())?;
    given.into_iter().enumerate().map(|(index, credential)| credential.read(index)).collect()
}

/// Holds the credentials that are not among `old` to their dates and to the registry's CAs.
pub(super) fn check_added(
    registry: &LiveRegistry,
    credentials: &[Credential],
    old: &[Credential],
    now: Now,
) -> Result<(), Refusal> {
    let routes = registry.routes.load();
    let is_added = |(_, new): &(usize, &Credential)| {
        !old.iter().any(|old| old.key == new.key && old.format == new.format)
    };
    for (index, credential) in credentials.iter().enumerate().filter(is_added) {
        let certificate = Certificate::from_pem(&credential.pem).ok();
        if certificate.as_ref().is_some_and(|certificate| certificate.details.not_after < now.unix_seconds())
        {
            let rule = "is a certificate that has expired. Make a new one, or register its bare public key";
            return Err(Refusal::invalid(format!("credentials[{index}].publicKey.key"), rule));
        }
        if !routes.settings.authorities.is_empty() {
            check_signed(certificate, &routes.settings.authorities, now)
                .map_err(|fault| Refusal::Denied(format!("The credential at position {index} {fault}.")))?;
        }
    }
    Ok(())
}

fn check_signed(
    certificate: Option<Certificate>,
    authorities: &[Authority],
    now: Now,
) -> Result<(), &'static str> {
    let certificate = certificate
        .ok_or("is a bare key, and this registry takes only certificates signed by one of its CAs")?;
    let authorities: Vec<_> =
        authorities.iter().filter_map(|authority| Certificate::from_pem(&authority.pem).ok()).collect();
    if authorities.iter().any(|authority| authority.key() == certificate.key()) {
        return Err("is one of the registry's own CA certificates");
    }
    let signers = authorities.iter().filter(|authority| certificate.is_signed_by(authority));
    match signers.map(|signer| signer.details.not_after).max() {
        None => Err("is not signed directly by one of the registry's CA certificates"),
        Some(not_after) if not_after < now.unix_seconds() => {
            Err("is signed by a CA certificate that has expired")
        }
        Some(_) => Ok(()),
    }
}
