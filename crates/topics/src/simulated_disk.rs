//! A disk in memory that can stall, fail, fill up and lose power.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rangemap::RangeSet;

use crate::{Disk, DiskFile, Space};

/// A power cut keeps or loses each piece of this size on its own.
const SECTOR: usize = 64;

#[derive(Clone, Default)]
pub struct SimulatedDisk(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    resumed: Condvar,
}

#[derive(Clone, Default)]
struct State {
    files: Vec<Contents>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// The creates and removes since then.
    unsynced_names: Vec<(String, Option<usize>)>,
    /// Every change fails once this many more have been made.
    changes_left: Option<u64>,
    drops_what_fails_to_sync: bool,
    syncs_stall: bool,
    stalled_syncs: usize,
    syncs: u64,
    capacity: Option<u64>,
    /// What other programs have taken.
    taken: u64,
    last_stamp: i64,
}

#[derive(Clone, Default)]
struct Contents {
    now: Vec<u8>,
    synced: Vec<u8>,
    /// What the next sync writes.
    dirty: RangeSet<usize>,
    stamp: i64,
    /// How often a failed sync has dropped what was to be written.
    drops: u64,
}

struct Handle {
    disk: SimulatedDisk,
    file: usize,
    /// As on Linux, each handle that was open at a drop is told of it once, by its next sync.
    drops_seen: AtomicU64,
}

impl SimulatedDisk {
    pub fn with_capacity(bytes: u64) -> Self {
        Self::from(State { capacity: Some(bytes), ..State::default() })
    }

    /// Lets `changes` more writes, syncs and removes succeed, and fails the rest. `None` repairs it.
    pub fn fail_after(&self, changes: Option<u64>) {
        self.0.state.lock().changes_left = changes;
    }

    /// Has a failed sync forget what it was to write, as Linux does, so that the next one succeeds without it.
    pub fn drop_what_fails_to_sync(&self, drops: bool) {
        self.0.state.lock().drops_what_fails_to_sync = drops;
    }

    pub fn has_failed(&self) -> bool {
        self.0.state.lock().changes_left == Some(0)
    }

    /// While set, a file's sync does not return.
    pub fn stall_syncs(&self, stall: bool) {
        self.0.state.lock().syncs_stall = stall;
        self.0.resumed.notify_all();
    }

    /// How many syncs have not returned yet.
    pub fn stalled_syncs(&self) -> usize {
        self.0.state.lock().stalled_syncs
    }

    /// How many syncs of files and of names there have been.
    pub fn syncs(&self) -> u64 {
        self.0.state.lock().syncs
    }

    /// Has other programs take all the room but this much. `None` gives it back.
    pub fn leave_free(&self, bytes: Option<u64>) {
        let mut state = self.0.state.lock();
        state.taken = 0;
        state.taken = bytes.map_or(0, |bytes| state.space().free.saturating_sub(bytes));
    }

    /// What the next process would find if this one were killed now. The kernel still holds what was not synced.
    pub fn after_kill(&self) -> Self {
        let state = self.0.state.lock().clone();
        Self::from(State { changes_left: None, syncs_stall: false, stalled_syncs: 0, ..state })
    }

    /// What a new machine would find after the power went now: everything that was synced, and
    /// any part, in any order, of what was not.
    pub fn after_power_cut(&self, seed: u64) -> Self {
        let state = self.0.state.lock();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut names = state.synced_names.clone();
        for (name, file) in state.unsynced_names.iter().filter(|_| random.bool()) {
            set_name(&mut names, name, *file);
        }
        let mut files = Vec::new();
        for file in names.values_mut() {
            files.push(state.files[*file].after_power_cut(&mut random));
            *file = files.len() - 1;
        }
        let State { capacity, taken, last_stamp, .. } = *state;
        Self::from(State {
            files,
            synced_names: names.clone(),
            names,
            capacity,
            taken,
            last_stamp,
            ..State::default()
        })
    }

    fn from(state: State) -> Self {
        Self(Arc::new(Shared { state: Mutex::new(state), resumed: Condvar::new() }))
    }

    fn change(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.0.state.lock();
        if let Some(left) = &mut state.changes_left {
            *left = left.checked_sub(1).ok_or_else(|| io::Error::other("simulated disk failure"))?;
        }
        Ok(state)
    }
}

fn set_name(names: &mut BTreeMap<String, usize>, name: &str, file: Option<usize>) {
    match file {
        Some(file) => names.insert(name.to_owned(), file),
        None => names.remove(name),
    };
}

impl State {
    fn change_name(&mut self, name: &str, file: Option<usize>) {
        set_name(&mut self.names, name, file);
        self.unsynced_names.push((name.to_owned(), file));
    }

    fn space(&self) -> Space {
        let used: u64 = self.names.values().map(|&file| self.files[file].now.len() as u64).sum();
        let total = self.capacity.unwrap_or(1 << 28);
        Space { free: total.saturating_sub(used + self.taken), total }
    }

    /// The file, made at least `size` long, with a new stamp.
    fn grow(&mut self, file: usize, size: usize) -> io::Result<&mut Contents> {
        let growth = size.saturating_sub(self.files[file].now.len());
        if growth > 0 && growth as u64 > self.space().free {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.last_stamp += 1;
        let contents = &mut self.files[file];
        contents.stamp = self.last_stamp;
        contents.now.extend_from_slice(&vec![0; growth]);
        Ok(contents)
    }
}

impl Contents {
    fn sync(&mut self) {
        self.synced.truncate(self.now.len());
        self.synced.extend_from_slice(&vec![0; self.now.len() - self.synced.len()]);
        for span in std::mem::take(&mut self.dirty) {
            copy_within_both(&self.now, &mut self.synced, span);
        }
    }

    fn after_power_cut(&self, random: &mut fastrand::Rng) -> Self {
        let between = random.usize(..=self.now.len()).max(self.synced.len());
        let mut bytes = self.synced.clone();
        bytes.resize([self.synced.len(), self.now.len(), between][random.usize(..3)], 0);
        for span in self.dirty.iter() {
            for start in (span.start / SECTOR * SECTOR..span.end).step_by(SECTOR).filter(|_| random.bool()) {
                copy_within_both(&self.now, &mut bytes, start..start + SECTOR);
            }
        }
        Self { now: bytes.clone(), synced: bytes, stamp: self.stamp, ..Self::default() }
    }
}

fn copy_within_both(from: &[u8], to: &mut [u8], span: Range<usize>) {
    let end = span.end.min(from.len()).min(to.len());
    if span.start < end {
        to[span.start..end].copy_from_slice(&from[span.start..end]);
    }
}

impl Disk for SimulatedDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.state.lock().names.keys().cloned().collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.change()?;
        let file = state.files.len();
        state.files.push(Contents::default());
        state.change_name(name, Some(file));
        Ok(Box::new(Handle { disk: self.clone(), file, drops_seen: 0.into() }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        if self.has_failed() {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        self.open_to_read(name)
    }

    fn open_to_read(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let state = self.0.state.lock();
        let file = *state.names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(Handle { disk: self.clone(), file, drops_seen: state.files[file].drops.into() }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change()?.change_name(name, None);
        Ok(())
    }

    fn sync_names(&self) -> io::Result<()> {
        let mut state = self.change()?;
        state.syncs += 1;
        state.synced_names = state.names.clone();
        state.unsynced_names.clear();
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(self.0.state.lock().space())
    }
}

impl DiskFile for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.0.state.lock().files[self.file].now.len() as u64)
    }

    fn size_in_folder(&self) -> io::Result<Option<u64>> {
        let state = self.disk.0.state.lock();
        let is_named = state.names.values().any(|&file| file == self.file);
        Ok(is_named.then(|| state.files[self.file].now.len() as u64))
    }

    fn stamp(&self) -> io::Result<i64> {
        Ok(self.disk.0.state.lock().files[self.file].stamp)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let state = self.disk.0.state.lock();
        let bytes = state.files[self.file].now.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let span = offset as usize..offset as usize + bytes.len();
        let mut state = self.disk.change()?;
        let contents = state.grow(self.file, span.end)?;
        contents.now[span.clone()].copy_from_slice(bytes);
        if !span.is_empty() {
            contents.dirty.insert(span);
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.disk.change()?.grow(self.file, size as usize)?.now.truncate(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.change().inspect_err(|_| {
            let mut state = self.disk.0.state.lock();
            if state.drops_what_fails_to_sync {
                let contents = &mut state.files[self.file];
                contents.dirty.clear();
                contents.drops += 1;
                self.drops_seen.store(contents.drops, Relaxed);
            }
        })?;
        state.syncs += 1;
        state.stalled_syncs += 1;
        self.disk.0.resumed.wait_while(&mut state, |state| state.syncs_stall);
        state.stalled_syncs -= 1;
        let contents = &mut state.files[self.file];
        contents.sync();
        if self.drops_seen.swap(contents.drops, Relaxed) < contents.drops {
            return Err(io::Error::other("simulated failure of an earlier write"));
        }
        Ok(())
    }
}
