//! Text from files and from the command line.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};

/// Far more than any key, certificate, config or command has.
const MAX_SMALL_FILE: u64 = 2 << 20;

pub(crate) fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The file, or standard input for `-`.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if is_dash(path) {
        return Ok(Box::new(std::io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = open(path)?.take(MAX_SMALL_FILE + 1).read_to_end(&mut bytes);
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= MAX_SMALL_FILE, "{} has more than 2 MB", path.display());
    Ok(bytes)
}

/// UTF-8, or whatever its byte-order mark says.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path)?).0.into_owned())
}

/// One word of a shell command.
pub(crate) fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

/// `90s`, `1h`, `7d`, or a number of seconds.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    let within_a_century = parsed.ok().filter(|duration| duration.as_secs() < 100 * 365 * 86_400);
    within_a_century.ok_or_else(|| "must be a length of time, such as 90s, 1h or 7d".into())
}
