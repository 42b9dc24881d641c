//! Where a cluster's two engines are. The URLs hold passwords, so no message quotes one.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use url::Url;

pub(crate) struct ClusterConfig {
    pub(crate) postgres: Url,
    pub(crate) nats: Vec<Url>,
    pub(crate) nats_ca: Option<PathBuf>,
}

fn parse(setting: &str, text: &str, schemes: [&str; 2]) -> Result<Url> {
    Url::parse(text.trim()).ok().filter(|url| schemes.contains(&url.scheme())).with_context(|| {
        format!("cluster: {setting} must be a URL that starts with {}://, with any / # or ? in its password escaped", schemes.join(":// or "))
    })
}

/// Its scheme, host, port and path.
pub(crate) fn without_secrets(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
}

impl ClusterConfig {
    pub(super) fn read(
        postgres: Option<String>,
        nats: Option<String>,
        nats_ca: Option<PathBuf>,
    ) -> Result<Option<Self>> {
        let (postgres, nats) = match [postgres, nats].map(|text| text.filter(|text| !text.trim().is_empty()))
        {
            [None, None] => return Ok(None),
            [Some(postgres), Some(nats)] => (postgres, nats),
            _ => bail!("cluster: postgres and nats must both be set"),
        };
        let nats = nats.split(',').map(|url| parse("nats", url, ["nats", "tls"])).collect::<Result<_>>()?;
        Ok(Some(Self { postgres: parse("postgres", &postgres, ["postgres", "postgresql"])?, nats, nats_ca }))
    }

    /// From the first URL that has any: a user and a password, or a token alone.
    pub(crate) fn nats_credentials(&self) -> Option<(String, Option<String>)> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let url = self.nats.iter().find(|url| !url.username().is_empty())?;
        Some((decode(url.username()), url.password().map(decode)))
    }

    pub(super) fn shown(&self) -> Value {
        let nats: Value = self.nats.iter().map(without_secrets).collect();
        let mut shown = json!({ "postgres": without_secrets(&self.postgres), "nats": nats });
        self.nats_ca.as_ref().inspect(|path| shown["nats_ca"] = path.to_string_lossy().into());
        shown
    }
}
