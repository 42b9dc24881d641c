//! A disk in memory that can stall, fail and lose power.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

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

#[derive(Default)]
struct State {
    files: Vec<Contents>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// The creates, renames and removes since then. Each is all or nothing.
    unsynced_names: Vec<Vec<(String, Option<usize>)>>,
    /// Every change fails once this many more have been made.
    changes_left: Option<u64>,
    syncs_stall: bool,
    stalled_syncs: usize,
    capacity: Option<u64>,
}

#[derive(Clone, Default)]
struct Contents {
    now: Vec<u8>,
    synced: Vec<u8>,
}

struct Handle(SimulatedDisk, usize);

impl SimulatedDisk {
    /// Lets `changes` more writes, syncs and renames succeed, and fails the rest. `None` mends it.
    pub fn fail_after(&self, changes: Option<u64>) {
        self.0.state.lock().changes_left = changes;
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

    /// The size that [`Disk::space`] reports.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.state.lock().capacity = Some(bytes);
    }

    /// What a new machine would find after the power went now: everything that was synced, and
    /// any part, in any order, of what was not.
    pub fn after_power_cut(&self, seed: u64) -> Self {
        let (state, mut random) = (self.0.state.lock(), fastrand::Rng::with_seed(seed));
        let mut names = state.synced_names.clone();
        state.unsynced_names.iter().filter(|_| random.bool()).for_each(|changes| apply(&mut names, changes));
        let tear = |Contents { now, synced }: &Contents| {
            let mut bytes = synced.clone();
            bytes.resize(
                [synced.len(), now.len(), random.usize(..=now.len()).max(synced.len())][random.usize(..3)],
                0,
            );
            for (kept, written) in bytes.chunks_mut(SECTOR).zip(now.chunks(SECTOR)).filter(|_| random.bool())
            {
                let shared = kept.len().min(written.len());
                kept[..shared].copy_from_slice(&written[..shared]);
            }
            Contents { now: bytes.clone(), synced: bytes }
        };
        let files = state.files.iter().map(tear).collect();
        let state = State { files, synced_names: names.clone(), names, ..State::default() };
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

fn apply(names: &mut BTreeMap<String, usize>, changes: &[(String, Option<usize>)]) {
    for (name, file) in changes {
        match file {
            Some(file) => names.insert(name.clone(), *file),
            None => names.remove(name),
        };
    }
}

impl State {
    fn find(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn change_names(&mut self, changes: Vec<(String, Option<usize>)>) {
        apply(&mut self.names, &changes);
        self.unsynced_names.push(changes);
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
        state.change_names(vec![(name.to_owned(), Some(file))]);
        Ok(Box::new(Handle(self.clone(), file)))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(Handle(self.clone(), self.0.state.lock().find(name)?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.change()?;
        let file = state.find(from)?;
        state.change_names(vec![(from.to_owned(), None), (to.to_owned(), Some(file))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.change()?.change_names(vec![(name.to_owned(), None)]);
        Ok(())
    }

    fn sync_names(&self) -> io::Result<()> {
        let mut state = self.change()?;
        state.synced_names = state.names.clone();
        state.unsynced_names.clear();
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let state = self.0.state.lock();
        let used: u64 = state.names.values().map(|&file| state.files[file].now.len() as u64).sum();
        let total = state.capacity.unwrap_or(1 << 40);
        Ok(Space { free: total.saturating_sub(used), total })
    }
}

impl DiskFile for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.0.state.lock().files[self.1].now.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let state = self.0.0.state.lock();
        let bytes = state.files[self.1].now.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.0.change()?;
        let (now, end) = (&mut state.files[self.1].now, offset as usize + bytes.len());
        now.resize(now.len().max(end), 0);
        now[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.change()?.files[self.1].now.resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.0.change()?;
        state.stalled_syncs += 1;
        self.0.0.resumed.wait_while(&mut state, |state| state.syncs_stall);
        state.stalled_syncs -= 1;
        let file = &mut state.files[self.1];
        file.synced = file.now.clone();
        Ok(())
    }
}
