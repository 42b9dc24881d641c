//! Small JSON files that are replaced whole: a topic's settings, a subscription's position.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Disk, Error, versioned};

pub(crate) const UNFINISHED: &str = ".tmp";

/// After a power cut the file holds either the old contents or the new.
pub(crate) fn save(disk: &dyn Disk, name: &str, contents: &impl Serialize) -> Result<(), Error> {
    let unfinished = format!("{name}{UNFINISHED}");
    let file = disk.create(&unfinished)?;
    file.write_at(versioned::write(contents)?.as_bytes(), 0)?;
    file.sync()?;
    disk.rename(&unfinished, name)?;
    Ok(disk.sync_names()?)
}

pub(crate) fn load<T: DeserializeOwned>(disk: &dyn Disk, name: &str) -> Result<T, Error> {
    let file = disk.open(name)?;
    let mut json = vec![0; file.size()? as usize];
    file.read_at(&mut json, 0)?;
    versioned::read(name, &json)
}
