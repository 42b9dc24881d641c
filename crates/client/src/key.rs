//! A device's private key, and the JWTs that it signs.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject as _;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct DeviceKey {
    signer: Arc<Signer>,
    pub private_pem: String,
    pub public_pem: String,
}

enum Signer {
    Ec(EcdsaKeyPair),
    Rsa(RsaKeyPair),
}

pub fn unix_now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64)
}

impl DeviceKey {
    pub fn new_es256() -> io::Result<Self> {
        Self::from_pem(
            &KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(io::Error::other)?.serialize_pem(),
        )
    }

    pub fn new_rs256() -> io::Result<Self> {
        Self::from_pem(&KeyPair::generate_for(&PKCS_RSA_SHA256).map_err(io::Error::other)?.serialize_pem())
    }

    /// Takes PKCS #8, and the EC and RSA forms that openssl also writes.
    pub fn from_pem(pem: &str) -> io::Result<Self> {
        let unusable = || io::Error::other("not an unencrypted P-256 or RSA private key in PEM");
        let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| unusable())?;
        let ec = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, der.secret_der())
            .map(Signer::Ec);
        let rsa = |_| {
            RsaKeyPair::from_pkcs8(der.secret_der())
                .or_else(|_| RsaKeyPair::from_der(der.secret_der()))
                .map(Signer::Rsa)
        };
        let signer = ec.or_else(rsa).map_err(|_| unusable())?;
        let public_pem = KeyPair::try_from(&der).map_err(|_| unusable())?.public_key_pem();
        Ok(Self { signer: Arc::new(signer), private_pem: pem.to_owned(), public_pem })
    }

    /// `ES256` or `RS256`.
    pub fn algorithm(&self) -> &'static str {
        if matches!(*self.signer, Signer::Ec(_)) { "ES256" } else { "RS256" }
    }

    /// An entry for a device's `credentials`.
    pub fn credential(&self) -> Value {
        let format = if self.algorithm() == "ES256" { "ES256_PEM" } else { "RSA_PEM" };
        json!({ "publicKey": { "format": format, "key": self.public_pem } })
    }

    /// Times are in Unix seconds.
    pub fn jwt(&self, project: &str, issued_at: i64, lifetime: i64) -> String {
        let header = json!({ "alg": self.algorithm(), "typ": "JWT" });
        let claims = json!({ "aud": project, "iat": issued_at, "exp": issued_at.saturating_add(lifetime) });
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.sign(signed.as_bytes())))
    }

    /// The raw signature. Empty only if the system has no random numbers.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        let random = SystemRandom::new();
        let signature = match &*self.signer {
            Signer::Ec(key) => key.sign(&random, message).map(|signature| signature.as_ref().to_vec()),
            Signer::Rsa(key) => {
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&RSA_PKCS1_SHA256, &random, message, &mut signature).map(|()| signature)
            }
        };
        signature.unwrap_or_default()
    }
}
