//! The fields of a query or of a posted form.

use std::str::FromStr;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use weirgate_gateway::auth::decode_base64;
use weirgate_gateway::{Gateway, Refusal};
use weirgate_rest::read_body;

const MAX_FIELDS: usize = 32;
/// As in the API, whose replies give amounts as JSON numbers.
const MAX_AMOUNT: u64 = 1 << 53;

pub(crate) struct Fields(Vec<(String, String)>);

impl Fields {
    pub(crate) fn of_query(head: &Parts) -> Self {
        Self::parse(head.uri.query().unwrap_or_default().as_bytes())
    }

    pub(crate) async fn read(
        head: &Parts,
        mut body: Incoming,
        limit: usize,
        gateway: &Gateway,
    ) -> Result<Self, Refusal> {
        let body = read_body(&head.headers, &mut body, limit, &gateway.budget).await?;
        let too_large =
            || Refusal::invalid("The form", format_args!("must have at most {} KB", limit / 1024));
        Ok(Self::parse(&body.ok_or_else(too_large)?.bytes))
    }

    fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().take(MAX_FIELDS).collect())
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// As it was sent. Empty if it is missing.
    pub(crate) fn exact(&self, name: &str) -> &str {
        self.pairs().find(|(key, _)| *key == name).map_or("", |(_, value)| value)
    }

    pub(crate) fn text(&self, name: &str) -> &str {
        self.exact(name).trim()
    }

    pub(crate) fn optional(&self, name: &str) -> Option<&str> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    pub(crate) fn is_checked(&self, name: &str) -> bool {
        self.optional(name).is_some()
    }

    /// One of the fixed words of a type, such as a window or an action.
    pub(crate) fn word<T: FromStr<Err = String>>(&self, name: &str) -> Result<T, Refusal> {
        self.text(name).parse().map_err(|rule| Refusal::invalid(format!("The {name}"), rule))
    }

    pub(crate) fn number<T: TryFrom<u64>>(&self, name: &str) -> Result<T, Refusal> {
        let number = self.text(name).parse().ok().filter(|&number: &u64| number <= MAX_AMOUNT);
        let wrong = || Refusal::invalid(format!("The {name}"), "must be a whole number from 0 to 2^53");
        number.and_then(|number| number.try_into().ok()).ok_or_else(wrong)
    }

    /// What [`payload_fields`](crate::ui::forms::payload_fields) holds.
    pub(crate) fn payload(&self) -> Result<Bytes, Refusal> {
        let data = self.exact("data");
        if self.text("encoding") != "base64" {
            // A browser sends each line break of a text area as CR LF.
            return Ok(data.replace("\r\n", "\n").into());
        }
        let decoded = decode_base64(data.split_whitespace().collect::<String>().as_bytes());
        decoded.map(Bytes::from).map_err(|_| Refusal::invalid("The data", "is not base64"))
    }

    /// Which of a page's forms this is.
    pub(crate) fn operation(&self) -> &str {
        self.text("operation")
    }

    pub(crate) fn unknown_operation(&self) -> Refusal {
        Refusal::NotFound(format!("The form {}", Refusal::quote(self.operation())))
    }
}
