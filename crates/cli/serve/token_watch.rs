//! The owner's token in a gateway: chosen at start, and followed in its file from then on.

use std::io::ErrorKind;

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use weirgate_gateway::Gateway;

use super::deferred_writes::DeferredWrites;
use crate::data_folder::{DataFolder, TOKEN_VARIABLE, token_from_environment};
use crate::owner_token;

/// Checks the variable, and leaves word for other shells of whether it is in use.
pub(super) fn note_source(folder: &DataFolder, writes: &DeferredWrites) -> Result<()> {
    let mark = folder.token_variable_mark();
    if owner_token::from_variable()?.is_none() {
        return match std::fs::remove_file(&mark) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", mark.display())),
        };
    }
    // It is empty, so that it needs no room on the disk.
    writes.write(mark, String::new(), 0o644);
    if folder.token_file().exists() {
        tracing::warn!(
            file = %folder.token_file().display(),
            "this token is not in use while {TOKEN_VARIABLE} is set; delete the file, or it works again at a start without it"
        );
    }
    Ok(())
}

/// From the variable, or else from the file, which is made if it is missing.
pub(super) fn load_or_create(folder: &DataFolder, writes: &DeferredWrites) -> Result<String> {
    if let Some(token) = owner_token::from_variable()? {
        return Ok(token);
    }
    if let Some(token) = owner_token::from_file(folder)? {
        return Ok(token);
    }
    if folder.has_data() {
        tracing::warn!(
            file = %folder.token_file().display(),
            "the owner's token is missing beside existing data, so a new one replaces it; `weirgate token` prints it"
        );
    }
    let token = weirgate_gateway::new_secret()?;
    writes.write(folder.token_file(), format!("{token}\n"), 0o600);
    Ok(token)
}

/// A token has no checksum, so an altered one can be told only from what the last start had.
pub(super) async fn report_a_change(folder: &DataFolder, gateway: &Gateway, token: &str) {
    if token_from_environment().is_none() && gateway.remember_owner_token(token).await {
        tracing::warn!(
            file = %folder.token_file().display(),
            "the owner's token is not the one of the last start; if nobody has reset it, the file was altered"
        );
    }
}

#[derive(Default)]
pub(super) struct TokenWatch {
    /// What was last wrong with the file, so that it is reported once.
    reported: Mutex<Option<String>>,
}

impl TokenWatch {
    /// Picks up a reset token. A file with no good token changes nothing.
    pub(super) fn refresh(&self, folder: &DataFolder, gateway: &Gateway) {
        if token_from_environment().is_some() {
            return;
        }
        let mut reported = self.reported.lock();
        let fault = match owner_token::from_file(folder) {
            Ok(Some(token)) => {
                gateway.set_owner_token(&token);
                *reported = None;
                return;
            }
            Ok(None) => format!("{} is missing", folder.token_file().display()),
            Err(error) => format!("{error:#}"),
        };
        if reported.as_ref() != Some(&fault) {
            tracing::warn!(fault, "the owner's token stays as it was");
            *reported = Some(fault);
        }
    }
}
