//! A file of zeros that is given up when the disk has no room left for what must still be written.

use crate::Disk;
use crate::disk::fill_with_zeros;

pub(crate) const NAME: &str = "spare";
const MOST_BYTES: u64 = if cfg!(test) { 2048 } else { 2 << 20 };
const LEAST_BYTES: u64 = if cfg!(test) { 2048 } else { 256 * 1024 };

/// Sets room aside, or as much of it as there is.
pub fn reserve_spare(disk: &dyn Disk) {
    let reserve = || {
        let wanted = (disk.space()?.total / 64).clamp(LEAST_BYTES, MOST_BYTES);
        let file = disk.open_or_create(NAME)?;
        fill_with_zeros(&*file, file.size()?..wanted)
    };
    // Whoever needs the disk next reports its trouble.
    let _ = reserve();
}

/// Gives the room back to the file system.
pub fn release_spare(disk: &dyn Disk) {
    // There may be none.
    let _ = disk.remove(NAME);
}
