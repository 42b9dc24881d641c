//! Device keys and the rules for their JWTs. Pure: the caller supplies `now`.
//!
//! The rules follow what Cloud IoT Core accepted, which is wider than what a strict JWT library
//! does: see [`Token`].

mod certificate;
mod key;
mod token;

pub use certificate::{Certificate, CertificateDetails};
pub use key::{Algorithm, KeyError, KeyFormat, PublicKey};
pub use token::{Rules, Token, TokenError, Validity};

use base64::Engine as _;
use base64::engine::general_purpose::GeneralPurposeConfig;
use base64::engine::{DecodePaddingMode, GeneralPurpose};

/// Decodes base64 in either alphabet, padded or not, as Google's services did.
pub fn decode_base64(text: &[u8]) -> Result<Vec<u8>, base64::DecodeError> {
    const ANY_PADDING: GeneralPurposeConfig =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    const STANDARD: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, ANY_PADDING);
    const URL_SAFE: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::URL_SAFE, ANY_PADDING);

    if text.contains(&b'-') || text.contains(&b'_') { URL_SAFE.decode(text) } else { STANDARD.decode(text) }
}
