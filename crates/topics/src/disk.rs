//! The thin file layer under the log and the subscriptions, which tests can make fail.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt as _, FileExt as _, MetadataExt as _, OpenOptionsExt as _};
use std::path::PathBuf;

static ZEROS: [u8; 64 * 1024] = [0; _];

/// One flat folder.
pub trait Disk: Send + Sync + 'static {
    fn list(&self) -> io::Result<Vec<String>>;
    /// Makes an empty file, in place of any of that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Works on a disk that takes no writes too.
    fn open_to_read(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes every earlier create and remove survive a power cut.
    fn sync_names(&self) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;

    fn open_or_create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        match self.open(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.create(name),
            opened => opened,
        }
    }
}

pub trait DiskFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// `None` if the file has been removed since it was opened.
    fn size_in_folder(&self) -> io::Result<Option<u64>>;
    /// A number that changes whenever anyone writes to the file.
    fn stamp(&self) -> io::Result<i64>;
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Makes the contents and the size survive a power cut.
    fn sync(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// A folder on the real file system.
pub struct Folder(PathBuf);

impl Folder {
    /// One that is only to be read, and need not exist.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn create(path: PathBuf) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        File::open(path.join(".."))?.sync_all()?;
        Ok(Self(path))
    }
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
        }
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).truncate(true).mode(0o600).open(self.0.join(name))?;
        // When root repairs the folder of a gateway that runs as another user, that user must own the file.
        if rustix::process::geteuid().is_root() {
            let folder = self.0.metadata()?;
            let _ = std::os::unix::fs::fchown(&file, Some(folder.uid()), Some(folder.gid()));
        }
        Ok(Box::new(file))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(OpenOptions::new().read(true).write(true).open(self.0.join(name))?))
    }

    fn open_to_read(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(File::open(self.0.join(name))?))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::statvfs(&self.0)?;
        Ok(Space { free: stats.f_bavail * stats.f_frsize, total: stats.f_blocks * stats.f_frsize })
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn size_in_folder(&self) -> io::Result<Option<u64>> {
        let metadata = self.metadata()?;
        Ok((metadata.nlink() > 0).then_some(metadata.len()))
    }

    /// The time of the last change, which unlike that of the last modification cannot be set.
    fn stamp(&self) -> io::Result<i64> {
        let metadata = self.metadata()?;
        Ok(metadata.ctime().wrapping_mul(1_000_000_000).wrapping_add(metadata.ctime_nsec()))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// For reading. An error names the file.
pub(crate) fn open_if_present(disk: &dyn Disk, name: &str) -> io::Result<Option<Box<dyn DiskFile>>> {
    match disk.open_to_read(name) {
        Ok(file) => Ok(Some(file)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unreadable(name, &error)),
    }
}

pub(crate) fn read_if_present(disk: &dyn Disk, name: &str) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = open_if_present(disk, name)? else { return Ok(None) };
    read_whole(&*file).map(Some).map_err(|error| unreadable(name, &error))
}

pub(crate) fn read_whole(file: &dyn DiskFile) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.size()? as usize];
    file.read_at(&mut bytes, 0)?;
    Ok(bytes)
}

fn unreadable(name: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {name}: {error}"))
}

/// The zeros are really written, so that the file system sets their room aside.
pub(crate) fn fill_with_zeros(file: &dyn DiskFile, span: Range<u64>) -> io::Result<()> {
    for offset in span.clone().step_by(ZEROS.len()) {
        file.write_at(&ZEROS[..ZEROS.len().min((span.end - offset) as usize)], offset)?;
    }
    Ok(())
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}
