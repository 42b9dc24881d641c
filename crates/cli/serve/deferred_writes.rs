//! Files that a start writes, but that must not stop it when the disk is full.

use std::path::PathBuf;

use anyhow::Result;
use parking_lot::Mutex;

use crate::data_folder::update_file;

/// The writes that have failed so far.
#[derive(Default)]
pub(super) struct DeferredWrites(Mutex<Vec<Write>>);

struct Write {
    path: PathBuf,
    contents: String,
    mode: u32,
}

impl DeferredWrites {
    /// Writes the file now, or warns and leaves it to [`retry`](Self::retry).
    pub(super) fn write(&self, path: PathBuf, contents: String, mode: u32) {
        let write = Write { path, contents, mode };
        if write.attempt().is_ok() {
            return;
        }
        // The old contents would mislead whoever reads them, and their room may be all that is needed.
        let _ = std::fs::remove_file(&write.path);
        if let Err(error) = write.attempt() {
            tracing::warn!(error = format!("{error:#}"), "going on from memory until this can be written");
            self.0.lock().push(write);
        }
    }

    pub(super) fn retry(&self) {
        let mut waiting = self.0.lock();
        for write in std::mem::take(&mut *waiting) {
            match write.attempt() {
                Ok(()) => tracing::info!(file = %write.path.display(), "the file is written now"),
                Err(_) => waiting.push(write),
            }
        }
    }
}

impl Write {
    fn attempt(&self) -> Result<()> {
        update_file(&self.path, self.contents.as_bytes(), self.mode)
    }
}
