use std::fmt;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ParsedPublicKey};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::DecodingKey;
use serde::{Deserialize, Serialize};
use x509_parser::oid_registry::{OID_EC_P256, OID_KEY_TYPE_EC_PUBLIC_KEY, OID_PKCS1_RSAENCRYPTION};
use x509_parser::pem::Pem;
use x509_parser::prelude::FromDer as _;
use x509_parser::public_key::PublicKey as ParsedKey;
use x509_parser::x509::SubjectPublicKeyInfo;

use crate::Certificate;

const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Rs256,
    Es256,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rs256 => "RS256",
            Self::Es256 => "ES256",
        })
    }
}

/// The four ways to register a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyFormat {
    RsaPem,
    RsaX509Pem,
    Es256Pem,
    Es256X509Pem,
}

impl fmt::Display for KeyFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RsaPem => "RSA_PEM",
            Self::RsaX509Pem => "RSA_X509_PEM",
            Self::Es256Pem => "ES256_PEM",
            Self::Es256X509Pem => "ES256_X509_PEM",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("is not PEM: it needs a -----BEGIN PUBLIC KEY----- or -----BEGIN CERTIFICATE----- block")]
    NotPem,
    #[error(
        "is a private key, which must stay on the device: get its public half with `openssl pkey -pubout`"
    )]
    Private,
    #[error("is a PEM block of the wrong kind: convert it with `openssl pkey -pubin -pubout`")]
    WrongBlock,
    #[error("is damaged: the PEM block does not hold a valid key or certificate")]
    Damaged,
    #[error("is neither an RSA key nor an uncompressed P-256 key")]
    UnsupportedType,
    #[error("is an RSA key of {0} bits, and must have 2048 to 8192")]
    RsaSize(usize),
}

/// A key in the form that verifies signatures. It is parsed from PEM once, when it is registered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey {
    pub algorithm: Algorithm,
    /// A PKCS #1 `RSAPublicKey`, or an uncompressed point.
    #[serde(with = "as_base64")]
    bytes: Box<[u8]>,
}

impl PublicKey {
    /// Reads a bare key or a certificate, and says which format it was in.
    pub fn from_pem(text: &str) -> Result<(Self, KeyFormat), KeyError> {
        let pem = read_pem(text)?;
        let (key, formats) = match pem.label.as_str() {
            "PUBLIC KEY" => {
                let (_, info) =
                    SubjectPublicKeyInfo::from_der(&pem.contents).map_err(|_| KeyError::Damaged)?;
                (Self::from_info(&info)?, (KeyFormat::RsaPem, KeyFormat::Es256Pem))
            }
            _ => (
                Certificate::from_block(pem)?.key().clone(),
                (KeyFormat::RsaX509Pem, KeyFormat::Es256X509Pem),
            ),
        };
        let format = if key.algorithm == Algorithm::Rs256 { formats.0 } else { formats.1 };
        Ok((key, format))
    }

    pub(crate) fn from_info(info: &SubjectPublicKeyInfo<'_>) -> Result<Self, KeyError> {
        let bytes: Box<[u8]> = info.subject_public_key.data.as_ref().into();
        let curve = info.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
        let algorithm = if info.algorithm.algorithm == OID_PKCS1_RSAENCRYPTION {
            let Ok(ParsedKey::RSA(rsa)) = info.parsed() else { return Err(KeyError::Damaged) };
            let leading_zeros: usize = match rsa.modulus.iter().position(|&byte| byte != 0) {
                Some(index) => index * 8 + rsa.modulus[index].leading_zeros() as usize,
                None => return Err(KeyError::Damaged),
            };
            let bits = rsa.modulus.len() * 8 - leading_zeros;
            if !RSA_BITS.contains(&bits) {
                return Err(KeyError::RsaSize(bits));
            }
            Algorithm::Rs256
        } else if info.algorithm.algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY
            && curve == Some(OID_EC_P256)
            && bytes.len() == 65
        {
            ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, &bytes).map_err(|_| KeyError::Damaged)?;
            Algorithm::Es256
        } else {
            return Err(KeyError::UnsupportedType);
        };
        Ok(Self { algorithm, bytes })
    }

    pub(crate) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        let (key, algorithm) = match self.algorithm {
            Algorithm::Rs256 => (DecodingKey::from_rsa_der(&self.bytes), jsonwebtoken::Algorithm::RS256),
            Algorithm::Es256 => (DecodingKey::from_ec_der(&self.bytes), jsonwebtoken::Algorithm::ES256),
        };
        jsonwebtoken::crypto::verify(&URL_SAFE_NO_PAD.encode(signature), message, &key, algorithm)
            .unwrap_or(false)
    }
}

/// The first block of `text`. Indentation, CRLF and a byte-order mark are how keys get pasted.
pub(crate) fn read_pem(text: &str) -> Result<Pem, KeyError> {
    if text.contains("PRIVATE KEY-----") {
        return Err(KeyError::Private);
    }
    let (_, block) = text.split_once("-----BEGIN ").ok_or(KeyError::NotPem)?;
    let (label, rest) = block.split_once("-----").ok_or(KeyError::NotPem)?;
    let (body, _) = rest.split_once("-----END ").ok_or(KeyError::NotPem)?;
    let body: String = body.split_whitespace().collect();
    let contents = crate::decode_base64(body.as_bytes()).map_err(|_| KeyError::Damaged)?;
    Ok(Pem { label: label.to_owned(), contents })
}

mod as_base64 {
    use base64::Engine as _;
    use serde::{Deserialize as _, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&super::URL_SAFE_NO_PAD.encode(bytes))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Box<[u8]>, D::Error> {
        let text = String::deserialize(deserializer)?;
        super::URL_SAFE_NO_PAD.decode(text).map(Vec::into_boxed_slice).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_reads_the_same_however_it_was_pasted() {
        let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().public_key_pem();
        let clean = PublicKey::from_pem(&pem).unwrap();
        assert_eq!(clean.1, KeyFormat::Es256Pem);
        for pasted in [
            pem.replace('\n', "\r\n"),
            pem.replace('\n', "\n    "),
            pem.replace('\n', " "),
            pem.replace('\n', ""),
            format!("\u{feff}Key of pump 7\n\n{pem}\n"),
        ] {
            assert_eq!(PublicKey::from_pem(&pasted).as_ref(), Ok(&clean), "{pasted}");
        }
    }

    #[test]
    fn what_is_not_a_usable_key_is_named() {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let p384 = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
        for (text, error) in [
            ("hello".to_owned(), KeyError::NotPem),
            (pair.serialize_pem(), KeyError::Private),
            (p384.public_key_pem(), KeyError::UnsupportedType),
            (pair.public_key_pem().replace("MFkw", "AAAA"), KeyError::Damaged),
            (pair.public_key_pem().replace("PUBLIC KEY", "RSA PUBLIC KEY"), KeyError::WrongBlock),
        ] {
            assert_eq!(PublicKey::from_pem(&text), Err(error));
        }
    }
}
