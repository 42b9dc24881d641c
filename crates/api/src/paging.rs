//! Page tokens. One holds the name of the last entry that was sent.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use weirgate_gateway::registry::Page;
use weirgate_gateway::{Paging, Refusal};

const MARK: &str = "after ";

pub(crate) fn paging(page_size: i32, page_token: &str) -> Result<Paging, Refusal> {
    let size = not_negative("pageSize", page_size.into())? as usize;
    if page_token.is_empty() {
        return Ok(Paging { after: String::new(), size });
    }
    let text = URL_SAFE_NO_PAD.decode(page_token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let after = text.as_deref().and_then(|text| text.strip_prefix(MARK)).ok_or_else(bad_token)?;
    Ok(Paging { after: after.to_owned(), size })
}

pub(crate) fn bad_token() -> Refusal {
    Refusal::invalid("pageToken", "must be the nextPageToken of an earlier reply")
}

/// Empty on the last page.
pub(crate) fn next_token<T>(page: &Page<T>, name: impl Fn(&T) -> String) -> String {
    page.items
        .last()
        .filter(|_| page.has_more)
        .map_or_else(String::new, |last| URL_SAFE_NO_PAD.encode(format!("{MARK}{}", name(last))))
}

pub(crate) fn not_negative(field: &str, number: i64) -> Result<u64, Refusal> {
    number.try_into().map_err(|_| Refusal::invalid(field, "must not be negative"))
}
