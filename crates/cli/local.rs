//! Commands that work on the data folder of this machine. The image has no shell to do these with.

use std::io::{Read as _, Write as _};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};

use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::{DataFolder, read_if_present};

pub(crate) fn never_started(folder: &DataFolder) -> String {
    format!("no gateway has started in {}; run `weirgate serve`, or give its --data-dir", folder.0.display())
}

pub(crate) fn print_ca(args: &FolderArgs) -> Result<()> {
    let folder = DataFolder(Config::data_dir(args)?);
    let pem = read_if_present(&folder.certificate("ca.pem"))?.with_context(|| never_started(&folder))?;
    Ok(std::io::stdout().write_all(pem.as_bytes())?)
}

pub(crate) fn check_health(args: &FolderArgs) -> Result<()> {
    let folder = DataFolder(Config::data_dir(args)?);
    let address = folder.admin_address()?.with_context(|| never_started(&folder))?;
    let ask = || {
        let mut stream = TcpStream::connect_timeout(&address, Duration::from_secs(3))?;
        stream.set_read_timeout(Some(Duration::from_secs(3)))?;
        stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")?;
        let mut reply = String::new();
        stream.take(4096).read_to_string(&mut reply).map(|_| reply)
    };
    let reply = ask().with_context(|| format!("no gateway answers at {address}"))?;
    ensure!(reply.starts_with("HTTP/1.1 200"), "what answers at {address} is not a healthy gateway");
    Ok(write!(std::io::stdout(), "{}", reply.rsplit("\r\n").next().unwrap_or_default())?)
}
