//! Where the owner's token comes from, and what will do as one.

use anyhow::{Result, bail, ensure};

use crate::data_folder::{DataFolder, TOKEN_VARIABLE, read_if_present, token_from_environment};
use crate::exit::Exit;

const MIN_LENGTH: usize = 16;
/// A generated token is this prefix and that many hexadecimal digits.
const GENERATED_PREFIX: &str = "wg_";
const GENERATED_DIGITS: usize = 48;

pub(crate) struct OwnerToken {
    pub(crate) secret: String,
    /// The variable or the file, for messages.
    pub(crate) source: String,
}

/// `None` if the variable is not set.
pub(crate) fn from_variable() -> Result<Option<String>> {
    let Some(token) = token_from_environment() else { return Ok(None) };
    if let Err(fault) = check_strength(&token) {
        bail!(
            "{TOKEN_VARIABLE} {fault}; set it to what `openssl rand -hex 16` prints, or unset it to use a generated token"
        );
    }
    Ok(Some(token))
}

/// `None` if there is no file. It fails, with the file and the cure, if the file holds no good token.
pub(crate) fn from_file(folder: &DataFolder) -> Result<Option<String>> {
    let Some(text) = read_if_present(&folder.token_file())? else { return Ok(None) };
    let token = text.trim();
    if let Err(fault) = check_whole(token).and_then(|()| check_strength(token)) {
        bail!("{} {fault}; `weirgate token --reset` writes a new token", folder.token_file().display());
    }
    Ok(Some(token.to_owned()))
}

/// The token with which a command on this machine acts as the owner.
pub(crate) fn for_local_command(folder: &DataFolder) -> Result<OwnerToken> {
    // Its length is for the gateway to judge, at its start.
    if let Some(secret) = token_from_environment() {
        return Ok(OwnerToken { secret, source: format!("this shell's {TOKEN_VARIABLE}") });
    }
    let source = folder.token_file().display().to_string();
    if folder.token_variable_mark().exists() {
        return Err(Exit::Denied.because(format!(
            "the gateway was last started with {TOKEN_VARIABLE}, so it takes no token from {source}; \
             set that variable here too, or start the gateway without it"
        )));
    }
    match from_file(folder)? {
        Some(secret) => Ok(OwnerToken { secret, source }),
        None => bail!("{source} is missing; `weirgate token --reset` writes a new token"),
    }
}

fn check_strength(token: &str) -> Result<()> {
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "must hold one token of printable ASCII, with no space"
    );
    ensure!(
        token.len() >= MIN_LENGTH,
        "is too short: the owner's token needs at least {MIN_LENGTH} characters, and this has {}",
        token.len()
    );
    Ok(())
}

/// The start of a generated token could be long enough, and yet be a token that no client has.
fn check_whole(token: &str) -> Result<()> {
    let Some(digits) = token.strip_prefix(GENERATED_PREFIX) else { return Ok(()) };
    let is_hexadecimal = digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    ensure!(
        !is_hexadecimal || digits.len() >= GENERATED_DIGITS,
        "holds a generated token that was cut short"
    );
    ensure!(is_hexadecimal || digits.len() != GENERATED_DIGITS, "holds a generated token that was altered");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_holds_a_whole_generated_token_or_a_long_enough_one_of_the_operators() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = DataFolder(temporary.path().into());
        let is_taken = |text: &str| {
            std::fs::write(folder.token_file(), text).unwrap();
            from_file(&folder).is_ok()
        };
        let generated = weirgate_gateway::new_secret().unwrap();
        for good in [&generated, "sixteen-letters!\r\n", "wg_chosen-by-the-operator"] {
            assert!(is_taken(good), "{good}");
        }
        for length in 0..generated.len() {
            assert!(!is_taken(&generated[..length]), "{length}");
        }
        for bad in ["fifteen-letters", "two words of some length", &format!("{}X", &generated[..50])] {
            assert!(!is_taken(bad), "{bad}");
        }
    }
}
