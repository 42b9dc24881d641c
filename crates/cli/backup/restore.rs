use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use flate2::read::GzDecoder;
use weirgate_gateway::registry::Token;
use weirgate_gateway::role_name;
use weirgate_gateway::topics::{Depth, Severity};

use super::{FORMATS, SEAL};
use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::DataFolder;
use crate::exit::Exit;
use crate::output::{note, printable};
use crate::serve::with_cause;
use crate::text::open;

/// In the order in which they are put in place. `serve` refuses data that has no CA beside it, so it
/// cannot start on a restore that was interrupted.
const PARTS: [&str; 4] = ["registry.sqlite", "topics", "admin.token", "certs"];

/// Nothing is put in place until the whole backup has been read and its checksum has held.
pub(crate) fn restore(args: &FolderArgs, path: &Path) -> Result<()> {
    let (folder, file) = (DataFolder(Config::data_dir(args)?), open(path)?);
    let _lock = folder.lock()?;
    if [folder.registry(), folder.topics(), folder.certificate("ca.key")].iter().any(|path| path.exists()) {
        let cure = "restore never overwrites, so give an empty --data-dir";
        return Err(Exit::Exists.because(format!("{} holds a gateway already; {cure}", folder.0.display())));
    }
    let scratch = tempfile::Builder::new().prefix("restore-").tempdir_in(&folder.0)?;
    // When root restores for a gateway that runs as another user, that user must own it all.
    let owner = folder.0.metadata()?;
    let hand_over = |path: &Path| match rustix::process::geteuid().is_root() {
        true => std::os::unix::fs::chown(path, Some(owner.uid()), Some(owner.gid())),
        false => Ok(()),
    };
    unpack(file, scratch.path(), &hand_over)
        .with_context(|| format!("{} is not a whole backup, or cannot be unpacked", path.display()))?;
    let unpacked = DataFolder(scratch.path().to_owned());
    let tokens = tokio::runtime::Runtime::new()?.block_on(verify_and_mark(&unpacked))?;
    hand_over(&folder.0.join("lock"))?;
    for part in PARTS.into_iter().filter(|part| scratch.path().join(part).exists()) {
        hand_over(&scratch.path().join(part))?;
        File::open(scratch.path().join(part))?.sync_all()?;
        fs::rename(scratch.path().join(part), folder.0.join(part))
            .with_context(|| format!("cannot put {part} in place"))?;
        File::open(&folder.0)?.sync_all()?;
    }
    note(format_args!(
        "Restored into {}. Start the gateway with the same --hostname as before.",
        folder.0.display()
    ));
    warn_of_access(&folder, &tokens);
    Ok(())
}

/// Gives the tokens that the backup holds.
async fn verify_and_mark(unpacked: &DataFolder) -> Result<Vec<Token>> {
    let storage = unpacked.storage();
    let survey = storage.survey(Depth::Full).await.map_err(with_cause)?;
    if let Some(loss) = survey.findings().iter().find(|finding| finding.severity == Severity::Loss) {
        bail!("the backup was made of damaged data: {loss}. `weirgate check FILE` says what can be saved");
    }
    storage.mark_restored().await.map_err(with_cause)?;
    Ok(survey.registry.unwrap_or_default().tokens)
}

fn warn_of_access(folder: &DataFolder, tokens: &[Token]) {
    note(
        "\nWarning: access is as it was at the backup. Tokens that were revoked since then work again, and so do \
         devices that were blocked or deleted, and keys that were removed. Revoke and block them again.\n\n\
         The backup holds these tokens:",
    );
    if folder.token_file().exists() {
        note("  the owner's, which `weirgate token --reset` replaces");
    } else if tokens.is_empty() {
        note("  none");
    }
    for Token { project, name, role, .. } in tokens {
        note(printable(&format!("  projects/{project}/tokens/{name} ({})", role_name(*role))));
    }
}

/// After an error, `target` holds what could be read. `hand_over` is given each new file.
pub(crate) fn unpack(
    file: impl Read,
    target: &Path,
    hand_over: &impl Fn(&Path) -> io::Result<()>,
) -> Result<()> {
    for folder in ["certs", "topics"] {
        fs::DirBuilder::new().mode(0o700).create(target.join(folder))?;
    }
    let (mut archive, mut seal) = (tar::Archive::new(GzDecoder::new(file)), String::new());
    // Raw, so that no extension header is read into memory. A backup has none.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if name == SEAL {
            entry.take(64).read_to_string(&mut seal)?;
            continue;
        }
        ensure!(
            entry.header().entry_type().is_file() && is_ours(&name),
            "it holds {name:?}, which no backup does"
        );
        let mode = if name == "certs/ca.pem" { 0o644 } else { 0o600 };
        let mut file = File::options().write(true).create_new(true).mode(mode).open(target.join(&name))?;
        io::copy(&mut entry, &mut file)?;
        file.sync_all()?;
        hand_over(&target.join(&name))?;
    }
    // The checksum is at the very end.
    io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink())?;
    match &*seal {
        "" => bail!("it ends early"),
        seal if FORMATS.contains(&seal) => Ok(()),
        _ => bail!("it needs a newer Weirgate"),
    }
}

fn is_ours(name: &str) -> bool {
    match name.split_once('/') {
        Some(("certs" | "topics", file)) => !file.contains('/') && file.starts_with(char::is_alphanumeric),
        _ => matches!(name, "registry.sqlite" | "admin.token"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_can_land_outside_the_data_folder() {
        assert!(["certs/ca.pem", "topics/0000abcd.topic", "registry.sqlite"].into_iter().all(is_ours));
        for name in
            ["/etc/x", "../x", "certs/..", "certs/../../x", "certs/a/b", "topics/", "certs", "lock", ""]
        {
            assert!(!is_ours(name), "{name}");
        }
    }
}
