//! JSON that says which version of its format it has.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Deserialize)]
struct Anything {}

pub(crate) fn write(contents: &impl Serialize) -> Result<String, Error> {
    Ok(serde_json::to_string(&Versioned { version: VERSION, contents }).map_err(std::io::Error::from)?)
}

pub(crate) fn read<T: DeserializeOwned>(name: &str, json: &[u8]) -> Result<T, Error> {
    let damaged =
        |error: serde_json::Error| Error::Damaged { file: name.to_owned(), cause: error.to_string() };
    let found = serde_json::from_slice::<Versioned<Anything>>(json).map_err(damaged)?.version;
    if found > VERSION {
        return Err(Error::NewerFormat { file: name.to_owned(), found });
    }
    Ok(serde_json::from_slice::<Versioned<T>>(json).map_err(damaged)?.contents)
}
