//! A device's public keys, and making a key pair for it.

use std::fs::{self, File};
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use weirgate_client::{AdminError, DeviceKey, unix_now};
use weirgate_gateway::auth::PublicKey;

use super::confirm::confirm;
use super::{losses, parse_fields};
use crate::data_folder::read_if_present;
use crate::exit::Exit;
use crate::output::{cell, items, note, print_json, say};
use crate::remote::{DeviceArg, Entrance, Remote, last_id, project_of};
use crate::text::{is_dash, quoted, read_text};

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// Add a key, beside those that the device has
    #[command(mut_group("NewKeys", |group| group.required(true)))]
    Create {
        #[command(flatten)]
        device: DeviceArg,
        #[command(flatten)]
        keys: NewKeys,
    },
    /// List a device's keys
    List(DeviceArg),
    /// Remove a key. A connection that signed in with it is dropped
    Delete {
        #[command(flatten)]
        device: DeviceArg,
        /// Its place in `credentials list`
        #[arg(long, value_name = "N")]
        index: usize,
    },
}

#[derive(Args)]
pub(crate) struct NewKeys {
    /// A public key or certificate in PEM: FILE, or path=FILE,expiration-time=TIME. Repeatable
    #[arg(long, value_name = "FILE", value_parser = |text: &str| parse_fields(text, ["path", "type", "expiration-time"]))]
    public_key: Vec<[Option<String>; 3]>,
    /// Make a key pair here. Only its public half is sent
    #[arg(long, value_name = "ALGORITHM", value_parser = ["es256", "rs256"], num_args = 0..=1, require_equals = true, default_missing_value = "es256")]
    generate_key: Option<String>,
    /// Where the private key goes, or - for standard output [default: DEVICE.private.pem]
    #[arg(long, value_name = "FILE", requires = "generate_key")]
    key_file: Option<PathBuf>,
}

impl Verb {
    pub(super) async fn run(self, remote: &Remote) -> Result<()> {
        let (Self::Create { device, .. } | Self::List(device) | Self::Delete { device, .. }) = &self;
        let name = remote.device(device.as_str()).await?;
        let mut held = credentials_of(remote, &name).await?;
        match self {
            Self::Create { keys, .. } => {
                let add = async |new: Vec<Value>| {
                    held.extend(new);
                    remote.update(&name, json!({ "credentials": held })).await
                };
                keys.register(remote, &name, "Added a key to", add).await
            }
            Self::List(_) => {
                held.iter_mut().enumerate().for_each(|(index, key)| key["index"] = index.into());
                let row = |key: &Value| {
                    let expiry = cell(&key["expirationTime"]).replace("1970-01-01T00:00:00Z", "never");
                    vec![cell(&key["index"]), cell(&key["publicKey"]["format"]), expiry]
                };
                Ok(remote.out.table("INDEX\tFORMAT\tEXPIRES", &row).print(&held)?)
            }
            Self::Delete { index, .. } if index >= held.len() => Err(Exit::NotFound
                .because(format!("{name} has no key {index}; `weirgate credentials list` shows its keys"))),
            Self::Delete { index, .. } => {
                let removed = held.remove(index);
                confirm(remote, async { Ok(losses::of_deleting_key(&name, index, held.len())) }).await?;
                // The keys may have changed while the question was open.
                let mut held = credentials_of(remote, &name).await?;
                if held.get(index) != Some(&removed) {
                    bail!(
                        "the keys of {name} have changed meanwhile; `weirgate credentials list` shows them"
                    );
                }
                held.remove(index);
                let device = remote.update(&name, json!({ "credentials": held })).await?;
                Ok(remote.out.done(&device, format_args!("Removed key {index} from {name}."))?)
            }
        }
    }
}

async fn credentials_of(remote: &Remote, device: &str) -> Result<Vec<Value>> {
    Ok(items(&remote.get(device, "?fieldMask=credentials").await?["credentials"]).to_vec())
}

impl NewKeys {
    /// Gives the credentials to `store`, which returns the device, and says that it `did` so.
    pub(super) async fn register(
        self,
        remote: &Remote,
        device: &str,
        did: &str,
        store: impl AsyncFnOnce(Vec<Value>) -> Result<Value>,
    ) -> Result<()> {
        let mut credentials = self.public_key.iter().map(read_credential).collect::<Result<Vec<_>>>()?;
        let Some(algorithm) = self.generate_key else {
            let stored = store(credentials).await?;
            remote.out.done(&stored, format_args!("{did} {device}."))?;
            if items(&stored["credentials"]).is_empty() {
                note(
                    "It has no key, so it can connect only through a gateway. `weirgate credentials create` adds one.",
                );
            }
            return Ok(());
        };
        let key = if algorithm == "rs256" { DeviceKey::new_rs256()? } else { DeviceKey::new_es256()? };
        credentials.push(key.credential());
        let (path, entrance) = (self.key_file.unwrap_or_else(|| key_file(device)), remote.entrance().await?);
        if is_dash(&path) {
            let mut stored = store(credentials).await?;
            let command = mosquitto_pub(&entrance, Path::new("ca.pem"), device, &key);
            if remote.out.json {
                (stored["privateKey"], stored["command"]) = (key.private_pem.into(), command.into());
                return Ok(print_json(&stored)?);
            }
            note(format_args!(
                "{did} {device}. With ca.pem from `weirgate ca`, publish as it:\n\n  {command}\n"
            ));
            return Ok(say(key.private_pem.trim_end())?);
        }

        // The key is on disk first, so that no device is left with a key that nobody holds.
        write_private(&path, &key.private_pem)?;
        let ca = match &remote.args.ca {
            None if !entrance.is_public => write_ca(&path, &entrance.ca)?,
            given => given.clone().unwrap_or_default(),
        };
        let mut stored = store(credentials).await.inspect_err(|error| {
            if matches!(error.downcast_ref(), Some(AdminError::Refused { .. })) {
                let _ = fs::remove_file(&path);
            }
        })?;
        let (command, path) = (mosquitto_pub(&entrance, &ca, device, &key), path.to_string_lossy());
        if remote.out.json {
            (stored["privateKeyFile"], stored["command"]) = (path.into(), command.into());
            return Ok(print_json(&stored)?);
        }
        say(format_args!("{did} {device}.\nIts private key is in {}.", quoted(&path)))?;
        Ok(say(format_args!(
            "\nPublish as it, within the hour (`weirgate jwt` makes a new password):\n\n  {command}"
        ))?)
    }
}

/// Where a generated key goes, and where `jwt` looks for one.
pub(super) fn key_file(device: &str) -> PathBuf {
    format!("{}.private.pem", last_id(device)).into()
}

/// gcloud's `type` is taken and not needed: the PEM says which format it is in.
fn read_credential([path, _, expiry]: &[Option<String>; 3]) -> Result<Value> {
    let path = path.as_deref().unwrap_or_default();
    let pem = read_text(Path::new(path))?;
    let (_, format) =
        PublicKey::from_pem(&pem).map_err(|fault| Exit::Usage.because(format!("{path} {fault}")))?;
    Ok(json!({ "publicKey": { "format": format.to_string(), "key": pem }, "expirationTime": expiry }))
}

fn write_private(path: &Path, pem: &str) -> Result<()> {
    if path.exists() {
        let cure = "a key is never overwritten, so name another file with --key-file";
        return Err(Exit::Exists.because(format!("{} exists already; {cure}", path.display())));
    }
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(pem.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot write {} (`--key-file -` prints the key)", path.display()))
}

/// Puts the CA beside the key, and leaves another gateway's `ca.pem` alone.
fn write_ca(key: &Path, pem: &str) -> Result<PathBuf> {
    let usual = key.with_file_name("ca.pem");
    let path = match read_if_present(&usual)? {
        Some(held) if held == pem => return Ok(usual),
        Some(_) => key.with_extension("ca.pem"),
        None => usual,
    };
    fs::write(&path, pem).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn mosquitto_pub(entrance: &Entrance, ca: &Path, device: &str, key: &DeviceKey) -> String {
    let [host, client_id, topic] =
        [&entrance.host, device, &format!("/devices/{}/events", last_id(device))].map(quoted);
    let trust = if entrance.is_public {
        "--tls-use-os-certs".into()
    } else {
        format!("--cafile {}", quoted(&ca.to_string_lossy()))
    };
    let (port, jwt) = (entrance.mqtt_port, key.jwt(project_of(device), unix_now(), 3_600));
    format!(
        "mosquitto_pub -h {host} -p {port} {trust} -i {client_id} -u unused -P {jwt} -q 1 -t {topic} -m hello"
    )
}
