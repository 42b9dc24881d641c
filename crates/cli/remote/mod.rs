//! Finding a gateway, and calling its admin API.

mod names;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use clap::Args;
use clap::builder::FalseyValueParser;
use serde_json::Value;
use url::{Host, Url};
use weirgate_client::{Admin, AdminError, Method, encode_path};

pub(crate) use self::names::{DeviceArg, SIMULATION_PROJECT, last_id, project_of, registry_of};
use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::{DataFolder, TOKEN_VARIABLE};
use crate::exit::Exit;
use crate::local::never_started;
use crate::output::{Output, Table, items};
use crate::owner_token;
use crate::text::{quoted, read_text};

pub(crate) const HEADING: &str = "Gateway and project";
/// Enough for a script to update one device twice in a row, which is limited to once a second.
const PATIENCE: Duration = Duration::from_secs(3);
/// Enough for bulk work to sit out a limit on calls a minute.
const BULK_PATIENCE: Duration = Duration::from_secs(180);

#[derive(Args)]
#[command(next_help_heading = HEADING)]
pub(crate) struct RemoteArgs {
    /// The admin port, such as https://iot.example:8080 [default: the local gateway's]
    #[allow(rustdoc::bare_urls, reason = "this is the help text")]
    #[arg(long, global = true, env = "WEIRGATE_ENDPOINT", value_name = "URL")]
    pub(crate) endpoint: Option<String>,
    /// An operator's token [default: the local owner's]
    #[arg(long, global = true, env = "WEIRGATE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The CA certificate to trust, which `weirgate ca` prints [default: the system's]
    #[arg(long, global = true, env = "WEIRGATE_CA", value_name = "FILE")]
    pub(crate) ca: Option<PathBuf>,
    /// [default: the only one; `default` on an empty gateway]
    #[arg(long, global = true, env = "WEIRGATE_PROJECT", value_name = "ID")]
    pub(crate) project: Option<String>,
    /// [default: the registry's; `local` for a new registry]
    #[arg(long, global = true, env = "WEIRGATE_REGION", visible_alias = "location", value_name = "ID")]
    pub(crate) region: Option<String>,
    /// An id, or projects/P/locations/L/registries/R [default: the only one]
    #[arg(long, global = true, env = "WEIRGATE_REGISTRY", value_name = "NAME")]
    pub(crate) registry: Option<String>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Do not ask before throwing data away
    #[arg(long, short, global = true, env = "WEIRGATE_QUIET", value_parser = FalseyValueParser::new())]
    pub(crate) quiet: bool,
}

pub(crate) struct Remote {
    pub(crate) admin: Admin,
    pub(crate) out: Output,
    pub(crate) args: RemoteArgs,
    /// Those that lead another command to this gateway, but for the token. Each follows a space.
    pub(crate) flags: String,
    endpoint: Url,
    /// Where the token was found, if it is the local owner's.
    token_source: Option<String>,
}

/// Where a device on this machine reaches the gateway.
pub(crate) struct Entrance {
    pub(crate) host: String,
    pub(crate) mqtt_port: u16,
    pub(crate) http_port: u16,
    /// The one given with `--ca`, or else the gateway's own.
    pub(crate) ca: String,
    /// Whether the system's roots vouch for `host`, so that `ca` is not the one to trust.
    pub(crate) is_public: bool,
}

impl RemoteArgs {
    /// For a path that is open to all.
    pub(crate) fn without_token(self) -> Self {
        Self { token: Some("none".into()), ..self }
    }
}

impl Remote {
    pub(crate) fn find(mut args: RemoteArgs, folder: &FolderArgs) -> Result<Self> {
        // Compose passes a variable that is not set as an empty one.
        for given in
            [&mut args.endpoint, &mut args.token, &mut args.project, &mut args.region, &mut args.registry]
        {
            *given = given.take().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        }
        let mut token_source = None;
        let (endpoint, token) = match (&args.endpoint, args.token.clone()) {
            (Some(endpoint), Some(token)) => (parse_endpoint(endpoint)?, token),
            // The local owner's token is never sent to another address.
            (Some(_), None) => {
                return Err(Exit::Usage.because("--endpoint needs --token or WEIRGATE_TOKEN as well"));
            }
            (None, token) => {
                let folder = DataFolder(Config::data_dir(folder)?);
                let absent =
                    || Exit::Unreachable.because(format!("{} or --endpoint", never_started(&folder)));
                let address = folder.admin_address()?.ok_or_else(absent)?;
                let token = match token {
                    Some(token) => token,
                    None => {
                        let owner = owner_token::for_local_command(&folder)?;
                        token_source = Some(owner.source);
                        owner.secret
                    }
                };
                (parse_endpoint(&address.to_string())?, token)
            }
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Exit::Usage.because("--token must be printable ASCII, with no space"));
        }
        let ca = match (&args.ca, &args.endpoint) {
            (Some(path), _) => Some(read_text(path)?),
            (None, None) => Some(read_text(&DataFolder(Config::data_dir(folder)?).certificate("ca.pem"))?),
            (None, Some(_)) => None,
        };
        if ca.as_ref().is_some_and(|pem| !pem.contains("-----BEGIN CERTIFICATE-----")) {
            return Err(Exit::Usage.because("--ca must hold a certificate in PEM, as `weirgate ca` prints"));
        }
        let admin = Admin::new(endpoint.as_str(), &token, ca.as_deref())?.with_patience(PATIENCE);
        let paths = [("ca", &args.ca), ("config", &folder.config), ("data-dir", &folder.data_dir)];
        let paths =
            paths.map(|(flag, path)| (flag, path.as_ref().map(|path| path.to_string_lossy().into_owned())));
        let flags = [("endpoint", args.endpoint.clone())].into_iter().chain(paths);
        let flags =
            flags.filter_map(|(flag, value)| Some(format!(" --{flag} {}", quoted(&value?)))).collect();
        Ok(Self { admin, out: Output { json: args.json }, args, flags, endpoint, token_source })
    }

    pub(crate) fn for_bulk_work(self) -> Self {
        Self { admin: self.admin.with_patience(BULK_PATIENCE), ..self }
    }

    /// `suffix` follows the resource's `name` as it stands, query included.
    pub(crate) async fn call(&self, method: Method, name: &str, suffix: &str, body: Value) -> Result<Value> {
        // A URL would resolve these, and the call would reach another resource.
        if name.split('/').any(|id| matches!(id, "" | "." | "..")) {
            return Err(Exit::Usage.because(format!("{name} has an id that is empty or only dots")));
        }
        let reply = self.admin.call(method, &format!("{}{suffix}", encode_path(name)), body).await;
        reply.map_err(|error| self.explain(error))
    }

    pub(crate) fn explain(&self, error: AdminError) -> anyhow::Error {
        let address = self.endpoint.as_str().trim_end_matches('/');
        if let Some(source) = &self.token_source
            && error.status() == "UNAUTHENTICATED"
        {
            return anyhow::Error::new(error).context(format!(
                "the gateway does not take the token in {source}; check which {TOKEN_VARIABLE} it was started with, if any"
            ));
        }
        match error {
            AdminError::Refused { .. } => error.into(),
            _ => anyhow::Error::new(error).context(format!("no gateway answers at {address}")),
        }
    }

    pub(crate) async fn get(&self, name: &str, suffix: &str) -> Result<Value> {
        self.call(Method::GET, name, suffix, Value::Null).await
    }

    pub(crate) async fn post(&self, name: &str, suffix: &str, body: Value) -> Result<Value> {
        self.call(Method::POST, name, suffix, body).await
    }

    pub(crate) async fn patch(&self, name: &str, suffix: &str, body: Value) -> Result<Value> {
        self.call(Method::PATCH, name, suffix, body).await
    }

    /// Changes the top-level fields that `fields` holds.
    pub(crate) async fn update(&self, name: &str, fields: Value) -> Result<Value> {
        let names = fields.as_object().into_iter().flat_map(|fields| fields.keys());
        let mask = names.cloned().collect::<Vec<_>>().join(",");
        if mask.is_empty() {
            return Err(Exit::Usage.because("say what to change; --help lists the flags"));
        }
        self.patch(name, &format!("?updateMask={mask}"), fields).await
    }

    pub(crate) async fn describe(&self, name: &str) -> Result<()> {
        Ok(self.out.describe(&self.get(name, "").await?)?)
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        let reply = self.call(Method::DELETE, name, "", Value::Null).await?;
        Ok(self.out.done(&reply, format_args!("Deleted {name}."))?)
    }

    /// Gives `visit` the list called `field` of each page, until it says that it has had enough.
    pub(crate) async fn pages(
        &self,
        (name, suffix): (&str, &str),
        field: &str,
        mut visit: impl AsyncFnMut(&[Value]) -> Result<bool>,
    ) -> Result<()> {
        let first = format!("{suffix}{}prettyPrint=false", if suffix.contains('?') { '&' } else { '?' });
        let mut next = first.clone();
        loop {
            let page = self.get(name, &next).await?;
            match (visit(items(&page[field])).await?, page["nextPageToken"].as_str()) {
                (true, Some(token)) => next = format!("{first}&pageToken={}", encode_path(token)),
                _ => return Ok(()),
            }
        }
    }

    /// The whole of a list that a quota keeps short.
    pub(crate) async fn all(&self, name: &str, suffix: &str, field: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        let keep = async |page: &[Value]| {
            all.extend_from_slice(page);
            Ok(true)
        };
        self.pages((name, suffix), field, keep).await.map(|()| all)
    }

    /// Prints a list, or its first `limit` entries.
    pub(crate) async fn list(
        &self,
        path: (&str, &str),
        field: &str,
        limit: Option<usize>,
        mut table: Table<'_>,
    ) -> Result<()> {
        let mut left = limit.unwrap_or(usize::MAX);
        let print = async |page: &[Value]| {
            table.add(&page[..page.len().min(left)])?;
            left = left.saturating_sub(page.len());
            Ok(left > 0)
        };
        self.pages(path, field, print).await?;
        Ok(table.finish()?)
    }

    pub(crate) async fn entrance(&self) -> Result<Entrance> {
        let gateway = self.get("gateway", "").await?;
        let port = |name: &str| gateway[name].as_u64()?.try_into().ok();
        // Over TLS the endpoint's host is known to fit its certificate. Otherwise `localhost` asks for the
        // gateway's own, even beside an operator's.
        let is_tls = self.endpoint.scheme() == "https";
        let host = match self.endpoint.host().filter(|host| is_tls || !is_loopback(host)) {
            Some(host) => host.to_string().trim_matches(['[', ']']).to_owned(),
            None => "localhost".into(),
        };
        let ca = match &self.args.ca {
            Some(path) => read_text(path)?,
            None => gateway["ca"].as_str().unwrap_or_default().to_owned(),
        };
        let (mqtt_port, http_port) =
            port("mqttPort").zip(port("httpPort")).context("the gateway does not name its device ports")?;
        Ok(Entrance { host, mqtt_port, http_port, ca, is_public: is_tls && self.args.ca.is_none() })
    }
}

/// A client of the gateway that runs on `folder`.
pub(crate) fn local_admin(folder: &DataFolder, token: &str) -> Result<Admin> {
    let address = folder.admin_address()?.context("its address is not known yet")?;
    let ca = read_text(&folder.certificate("ca.pem"))?;
    Ok(Admin::new(parse_endpoint(&address.to_string())?.as_str(), token, Some(&ca))?)
}

/// With no scheme, loopback is clear text and anything else is TLS, as on the gateway's side.
fn parse_endpoint(text: &str) -> Result<Url> {
    let with = |scheme| Url::parse(&format!("{scheme}://{text}")).ok();
    let url = if text.contains("://") {
        Url::parse(text).ok()
    } else {
        with("http").filter(|url| url.host().is_some_and(|host| is_loopback(&host))).or(with("https"))
    };
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| Exit::Usage.because("--endpoint must be a URL, such as https://iot.example:8080"))
}

fn is_loopback(host: &Host<&str>) -> bool {
    match host {
        Host::Domain(name) => *name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_goes_in_clear_text_only_to_loopback_or_where_the_url_says_so() {
        for (given, scheme) in [
            ("127.0.0.1:8080", "http"),
            ("[::1]:8080", "http"),
            ("localhost:8080", "http"),
            ("iot.example:8080", "https"),
            ("localhost.example", "https"),
            ("http://iot.example", "http"),
        ] {
            assert_eq!(parse_endpoint(given).unwrap().scheme(), scheme, "{given}");
        }
        assert!(parse_endpoint("mqtt://iot.example").is_err());
    }
}
