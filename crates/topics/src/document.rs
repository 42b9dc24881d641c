//! Small JSON files that are replaced whole: a topic's settings, a subscription's position.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Disk, Error};

const VERSION: u32 = 1;
pub(crate) const UNFINISHED: &str = ".tmp";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Anything {}

/// After a power cut the file holds either the old contents or the new.
pub(crate) fn save(disk: &dyn Disk, name: &str, contents: &impl Serialize) -> Result<(), Error> {
    let json = serde_json::to_vec(&Versioned { version: VERSION, contents }).map_err(std::io::Error::from)?;
    let unfinished = format!("{name}{UNFINISHED}");
    let file = disk.create(&unfinished)?;
    file.write_at(&json, 0)?;
    file.sync()?;
    disk.rename(&unfinished, name)?;
    Ok(disk.sync_names()?)
}

pub(crate) fn load<T: DeserializeOwned>(disk: &dyn Disk, name: &str) -> Result<T, Error> {
    let file = disk.open(name)?;
    let mut json = vec![0; file.size()? as usize];
    file.read_at(&mut json, 0)?;
    let damaged =
        |error: serde_json::Error| Error::Damaged { file: name.to_owned(), cause: error.to_string() };
    let found = serde_json::from_slice::<Versioned<Anything>>(&json).map_err(damaged)?.version;
    if found > VERSION {
        return Err(Error::NewerFormat { file: name.to_owned(), found });
    }
    Ok(serde_json::from_slice::<Versioned<T>>(&json).map_err(damaged)?.contents)
}
