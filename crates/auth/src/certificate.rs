use serde::{Deserialize, Serialize};
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::parse_x509_certificate;
use x509_parser::pem::Pem;

use crate::key::read_pem;
use crate::{Algorithm, KeyError, PublicKey};

/// An X.509 certificate of any version that holds an RSA or P-256 key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: Vec<u8>,
    key: PublicKey,
    pub details: CertificateDetails,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CertificateDetails {
    pub issuer: String,
    pub subject: String,
    /// Unix seconds.
    pub not_before: i64,
    pub not_after: i64,
    pub signature_algorithm: String,
    pub public_key_type: String,
}

impl Certificate {
    pub fn from_pem(text: &str) -> Result<Self, KeyError> {
        Self::from_block(read_pem(text)?)
    }

    pub(crate) fn from_block(pem: Pem) -> Result<Self, KeyError> {
        if pem.label != "CERTIFICATE" {
            return Err(KeyError::WrongBlock);
        }
        let (_, parsed) = parse_x509_certificate(&pem.contents).map_err(|_| KeyError::Damaged)?;
        let key = PublicKey::from_info(parsed.public_key())?;
        let signature = &parsed.signature_algorithm.algorithm;
        let details = CertificateDetails {
            issuer: parsed.issuer().to_string(),
            subject: parsed.subject().to_string(),
            not_before: parsed.validity().not_before.timestamp(),
            not_after: parsed.validity().not_after.timestamp(),
            signature_algorithm: oid2sn(signature, oid_registry())
                .map_or_else(|_| signature.to_string(), str::to_owned),
            public_key_type: if key.algorithm == Algorithm::Rs256 { "PK_RSA" } else { "PK_ECDSA" }.to_owned(),
        };
        Ok(Self { der: pem.contents, key, details })
    }

    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    /// Whether `issuer` signed this certificate directly. Chains are not followed.
    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        match (parse_x509_certificate(&self.der), parse_x509_certificate(&issuer.der)) {
            (Ok((_, own)), Ok((_, issuer))) => own.verify_signature(Some(issuer.public_key())).is_ok(),
            _ => false,
        }
    }
}
