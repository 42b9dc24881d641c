use serde::Deserialize;
use serde_json::Value;

use crate::{Algorithm, PublicKey, decode_base64};

const MAX_TOKEN_BYTES: usize = 8 * 1024;

/// A device's JWT, parsed but not yet checked.
///
/// Real firmware pads the segments, uses the `+/` alphabet, sends times as strings and leaves out
/// `typ`. All of that is accepted, and the signature is verified over the bytes as they came.
pub struct Token<'a> {
    signed: &'a [u8],
    signature: Vec<u8>,
    pub algorithm: Algorithm,
    pub audience: String,
    pub validity: Validity,
}

/// A token's `iat` and `exp`, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub issued_at: i64,
    pub expires_at: i64,
}

/// The project's limits on token times, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub clock_skew: i64,
    pub lifetime: i64,
}

/// A fault of form, times or audience. None of them depends on which device was named.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("No JWT was sent. Send it as the MQTT password, or in an `authorization: Bearer` header.")]
    Missing,
    #[error("The JWT is malformed: {0}.")]
    Malformed(&'static str),
    #[error("The JWT's `alg` must be RS256 or ES256.")]
    Algorithm,
    #[error("The JWT's `{0}` claim is missing, or is not a number of seconds since 1970.")]
    Time(&'static str),
    #[error("The JWT's `aud` claim must be one string, the project id in the device's name.")]
    Audience,
    #[error("The JWT's `iat` is {} in the future, and at most {skew} s is allowed. Set the device's clock.", span(*.ahead))]
    FromTheFuture { ahead: i64, skew: i64 },
    #[error(
        "The authorization token expired {} ago. Sign a new one; if it is new, the device's clock is {} behind.",
        span(*.ago), span(*.age)
    )]
    Expired { ago: i64, age: i64 },
    #[error(
        "The JWT's `exp` is {lifetime} s after its `iat`, and must be 0 to {limit} s after it (jwt_lifetime)."
    )]
    Lifetime { lifetime: i64, limit: i64 },
}

fn span(seconds: i64) -> String {
    match seconds {
        ..7_200 => format!("{seconds} s"),
        7_200..172_800 => format!("{} hours", seconds / 3_600),
        172_800..63_115_200 => format!("{} days", seconds / 86_400),
        _ => format!("{} years", seconds / 31_557_600),
    }
}

#[derive(Deserialize)]
struct Header {
    alg: Option<Value>,
}

#[derive(Deserialize)]
struct Claims {
    aud: Option<Value>,
    iat: Option<Value>,
    exp: Option<Value>,
}

impl<'a> Token<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self, TokenError> {
        // C firmware often counts the string's terminator, and shell scripts keep a line end.
        let text = text.strip_suffix(b"\0").unwrap_or(text).trim_ascii();
        if text.is_empty() {
            return Err(TokenError::Missing);
        }
        if text.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Malformed("it is longer than 8 KB"));
        }
        let mut segments = text.split(|&byte| byte == b'.');
        let (Some(header), Some(claims), Some(signature), None) =
            (segments.next(), segments.next(), segments.next(), segments.next())
        else {
            return Err(TokenError::Malformed("it must be three parts joined by dots"));
        };
        let signed = &text[..header.len() + 1 + claims.len()];
        let header: Header =
            decode_json(header).ok_or(TokenError::Malformed("its header is not JSON in base64"))?;
        let claims: Claims =
            decode_json(claims).ok_or(TokenError::Malformed("its claims are not JSON in base64"))?;
        let algorithm = match header.alg.as_ref().and_then(Value::as_str) {
            Some("RS256") => Algorithm::Rs256,
            Some("ES256") => Algorithm::Es256,
            _ => return Err(TokenError::Algorithm),
        };
        let signature =
            decode_base64(signature).map_err(|_| TokenError::Malformed("its signature is not base64"))?;
        let Some(Value::String(audience)) = claims.aud else { return Err(TokenError::Audience) };
        let validity = Validity {
            issued_at: seconds(claims.iat).ok_or(TokenError::Time("iat"))?,
            expires_at: seconds(claims.exp).ok_or(TokenError::Time("exp"))?,
        };
        Ok(Self { signed, signature, algorithm, audience, validity })
    }

    /// Checks everything but the signature.
    pub fn check_claims(&self, project: &str, rules: Rules, now: i64) -> Result<(), TokenError> {
        if self.audience != project {
            return Err(TokenError::Audience);
        }
        self.validity.check(rules, now)
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        key.algorithm == self.algorithm && key.verifies(self.signed, &self.signature)
    }

    /// An ES256 signature is the raw 64 bytes; many crypto libraries give DER instead.
    pub fn has_der_signature(&self) -> bool {
        self.algorithm == Algorithm::Es256
            && self.signature.len() != 64
            && self.signature.first() == Some(&0x30)
    }
}

impl Validity {
    pub fn check(self, rules: Rules, now: i64) -> Result<(), TokenError> {
        let ahead = self.issued_at.saturating_sub(now);
        if ahead > rules.clock_skew {
            return Err(TokenError::FromTheFuture { ahead, skew: rules.clock_skew });
        }
        let lifetime = self.expires_at.saturating_sub(self.issued_at);
        if !(0..=rules.lifetime).contains(&lifetime) {
            return Err(TokenError::Lifetime { lifetime, limit: rules.lifetime });
        }
        if now > self.last_second(rules) {
            return Err(self.expired(now));
        }
        Ok(())
    }

    /// The last second in which the token is good.
    pub fn last_second(self, rules: Rules) -> i64 {
        self.expires_at.saturating_add(rules.clock_skew)
    }

    pub fn expired(self, now: i64) -> TokenError {
        TokenError::Expired {
            ago: now.saturating_sub(self.expires_at),
            age: now.saturating_sub(self.issued_at),
        }
    }
}

fn decode_json<T: for<'de> Deserialize<'de>>(segment: &[u8]) -> Option<T> {
    let json = decode_base64(segment).ok()?;
    // serde would also read a struct from an array.
    json.trim_ascii_start().starts_with(b"{").then(|| serde_json::from_slice(&json).ok())?
}

fn seconds(claim: Option<Value>) -> Option<i64> {
    let seconds = match claim? {
        Value::Number(number) => number.as_f64()?,
        Value::String(text) => text.trim().parse().ok()?,
        _ => return None,
    };
    seconds.is_finite().then_some(seconds as i64)
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::rand::SystemRandom;
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
    use base64::Engine;
    use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NOW: i64 = 1_700_000_000;
    const RULES: Rules = Rules { clock_skew: 600, lifetime: 86_400 };
    const HEADER: &str = r#"{"alg":"ES256","typ":"JWT"}"#;
    const CLAIMS: &str = r#"{"aud":"farm","iat":1700000000,"exp":1700003600,"x":"???>>>"}"#;

    struct Signer(EcdsaKeyPair, PublicKey);

    impl Signer {
        fn new() -> Self {
            let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
            let private = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, pair.serialized_der());
            Self(private.unwrap(), PublicKey::from_pem(&pair.public_key_pem()).unwrap().0)
        }

        fn sign(&self, engine: &impl Engine, header: &str, claims: &str) -> String {
            let signed = format!("{}.{}", engine.encode(header), engine.encode(claims));
            let signature = self.0.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
            format!("{signed}.{}", engine.encode(signature))
        }

        fn check(&self, text: &str) -> Result<bool, TokenError> {
            let token = Token::parse(text.as_bytes())?;
            token.check_claims("farm", RULES, NOW)?;
            Ok(token.is_signed_by(&self.1))
        }
    }

    #[test]
    fn tokens_as_firmware_writes_them_are_accepted() {
        let signer = Signer::new();
        for engine in [URL_SAFE_NO_PAD, URL_SAFE, STANDARD, STANDARD_NO_PAD] {
            for header in [HEADER, r#"{"alg":"ES256"}"#, r#"{ "typ": "JWT", "kid": 7, "alg": "ES256" }"#] {
                for claims in [
                    CLAIMS,
                    r#"{"aud":"farm","iat":"1700000000","exp":"1700003600"}"#,
                    r#"{"aud":"farm","iat":1700000000.25,"exp":1.7000036e9}"#,
                    r#"{"aud":"farm","iat":1699950000,"exp":1700003600,"nbf":1900000000,"sub":[1]}"#,
                ] {
                    let token = signer.sign(&engine, header, claims);
                    assert_eq!(signer.check(&token), Ok(true), "{token}");
                    assert_eq!(signer.check(&format!("{token}\0")), Ok(true));
                }
            }
        }
    }

    #[test]
    fn only_the_right_key_and_algorithm_verify() {
        let signer = Signer::new();
        let sign = |header| signer.sign(&URL_SAFE_NO_PAD, header, CLAIMS);
        assert_eq!(Signer::new().check(&sign(HEADER)), Ok(false));
        assert_eq!(signer.check(&sign(r#"{"alg":"RS256"}"#)), Ok(false));
        for header in [r#"{"alg":"none"}"#, r#"{"alg":"HS256"}"#, r#"{"alg":"es256"}"#, "{}"] {
            assert_eq!(signer.check(&sign(header)), Err(TokenError::Algorithm));
        }
    }

    #[test]
    fn each_missing_or_wrong_claim_is_named() {
        let signer = Signer::new();
        for (claims, error) in [
            (r#"{"iat":1700000000,"exp":1700000001}"#, TokenError::Audience),
            (r#"{"aud":"other","iat":1700000000,"exp":1700000001}"#, TokenError::Audience),
            (r#"{"aud":["farm"],"iat":1700000000,"exp":1700000001}"#, TokenError::Audience),
            (r#"{"aud":"farm","exp":1700000001}"#, TokenError::Time("iat")),
            (r#"{"aud":"farm","iat":1700000000,"exp":"inf"}"#, TokenError::Time("exp")),
        ] {
            assert_eq!(signer.check(&signer.sign(&URL_SAFE_NO_PAD, HEADER, claims)), Err(error));
        }
    }

    #[test]
    fn skew_and_lifetime_hold_on_both_sides_of_each_boundary() {
        let check = |issued_at, expires_at| Validity { issued_at, expires_at }.check(RULES, NOW);
        assert_eq!(check(NOW + 600, NOW + 700), Ok(()));
        assert_eq!(check(NOW + 601, NOW + 700), Err(TokenError::FromTheFuture { ahead: 601, skew: 600 }));
        assert_eq!(check(NOW - 700, NOW - 600), Ok(()));
        assert_eq!(check(NOW - 700, NOW - 601), Err(TokenError::Expired { ago: 601, age: 700 }));
        assert_eq!(check(NOW, NOW + 86_400), Ok(()));
        assert_eq!(check(NOW, NOW + 86_401), Err(TokenError::Lifetime { lifetime: 86_401, limit: 86_400 }));
        assert!(check(i64::MIN, i64::MAX).is_err());
        assert!(check(0, 3_600).unwrap_err().to_string().contains("clock is 53 years behind"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_changed_token_is_never_accepted(position in any::<prop::sample::Index>(), byte in 0x21u8..0x7f) {
            let signer = Signer::new();
            let mut token = signer.sign(&URL_SAFE_NO_PAD, HEADER, CLAIMS).into_bytes();
            let position = position.index(token.iter().rposition(|&byte| byte == b'.').unwrap());
            prop_assume!(std::mem::replace(&mut token[position], byte) != byte);
            prop_assert_ne!(signer.check(str::from_utf8(&token).unwrap()), Ok(true));
        }
    }
}
