use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use clap::Args;
use serde_json::json;
use weirgate_client::{DeviceKey, unix_now};

use super::credentials::key_file;
use crate::args::FolderArgs;
use crate::output::Output;
use crate::remote::{Remote, RemoteArgs, last_id, project_of};
use crate::text::{parse_duration, read_text};

#[derive(Args)]
pub(crate) struct Jwt {
    /// Its whole name, or its id with --project, needs no gateway
    #[arg(value_name = "DEVICE", required_unless_present = "key_file")]
    device: Option<String>,
    /// The device's private key, or - for standard input [default: DEVICE.private.pem]
    #[arg(long, visible_alias = "key", value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// How long it is good for. A gateway takes at most 24h by default
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    lifetime: Duration,
}

impl Jwt {
    pub(super) async fn run(self, args: RemoteArgs, folder: &FolderArgs) -> Result<()> {
        let (device, out) = (self.device.unwrap_or_default(), Output { json: args.json });
        let path = self.key_file.unwrap_or_else(|| key_file(&device));
        let key = DeviceKey::from_pem(&read_text(&path)?).with_context(|| path.display().to_string())?;
        let project = match &args.project {
            _ if device.starts_with("projects/") => project_of(&device).to_owned(),
            Some(project) => last_id(project).to_owned(),
            None => last_id(&Remote::find(args, folder)?.project().await?).to_owned(),
        };
        let jwt = key.jwt(&project, unix_now(), self.lifetime.as_secs() as i64);
        Ok(out.done(&json!({ "jwt": jwt }), &jwt)?)
    }
}
