//! `weirgate token`. A running gateway is asked first, since only it knows which token works.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use tokio::time::Instant;

use crate::args::FolderArgs;
use crate::config::Config;
use crate::data_folder::{DataFolder, TOKEN_VARIABLE, read_if_present, token_from_environment};
use crate::exit::Exit;
use crate::local::never_started;
use crate::output::{note, say};
use crate::owner_token;
use crate::remote::local_admin;

/// A gateway looks at the token's file twice a second.
const PATIENCE: Duration = Duration::from_secs(3);
const RESET_PATIENCE: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_millis(100);

enum Answer {
    Accepted,
    Refused,
    /// With the reason.
    None(anyhow::Error),
}

pub(crate) fn run(args: &FolderArgs, reset: bool) -> Result<()> {
    let folder = DataFolder(Config::data_dir(args)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if reset { runtime.block_on(replace(&folder)) } else { runtime.block_on(print(&folder)) }
}

async fn print(folder: &DataFolder) -> Result<()> {
    let has_token = token_from_environment().is_some() || folder.token_file().exists();
    ensure!(has_token || folder.has_been_used(), never_started(folder));
    let token = owner_token::for_local_command(folder)?;
    if !folder.is_locked() {
        if folder.is_cluster_node() {
            note("This node is stopped, so it has not heard of any reset on another node.");
        }
        return Ok(say(token.secret)?);
    }
    match ask_until_accepted(folder, &token.secret, Instant::now() + PATIENCE).await {
        Answer::Accepted => {}
        Answer::Refused => {
            return Err(Exit::Denied.because(format!(
                "the running gateway does not take the token in {}; give this shell the same \
                 {TOKEN_VARIABLE} as the gateway, or none if it has none",
                token.source
            )));
        }
        Answer::None(why) => note(format_args!("The gateway could not confirm this token: {why:#}.")),
    }
    Ok(say(token.secret)?)
}

async fn replace(folder: &DataFolder) -> Result<()> {
    ensure!(
        token_from_environment().is_none(),
        "the token comes from {TOKEN_VARIABLE}; change it there and restart"
    );
    ensure!(
        !folder.token_variable_mark().exists(),
        "nothing was reset: the gateway was last started with {TOKEN_VARIABLE}; change it there and restart"
    );
    ensure!(folder.has_been_used(), never_started(folder));
    let token = weirgate_gateway::new_secret()?;
    folder.write_owner_token(&token)?;

    let doubt = doubt_about_reset(folder, &token).await?;
    say(&token)?;
    if let Some(doubt) = doubt {
        return Err(Exit::Partial.because(doubt));
    }
    if folder.is_cluster_node() {
        note(format_args!(
            "The other nodes drop the old token within a second, but for any that has {TOKEN_VARIABLE} set."
        ));
    }
    Ok(())
}

/// Why the old token may still work somewhere. It fails if the new one is known not to work.
async fn doubt_about_reset(folder: &DataFolder, token: &str) -> Result<Option<String>> {
    if !folder.is_locked() {
        let doubt = "this node is stopped, so the old token works on the other nodes until it starts; \
                     start it, or reset the token on a running node";
        return Ok(folder.is_cluster_node().then(|| doubt.to_owned()));
    }
    let deadline = Instant::now() + RESET_PATIENCE;
    match ask_until_accepted(folder, token, deadline).await {
        Answer::Accepted => {}
        Answer::Refused => bail!(
            "the running gateway has not taken the new token, so the old one still works; \
             if it was started with {TOKEN_VARIABLE}, change it there and restart"
        ),
        Answer::None(why) => {
            return Ok(Some(format!(
                "the new token is written, but the gateway has not confirmed it ({why:#}); \
                 restart the gateway to be sure that the old one is dropped"
            )));
        }
    }
    while folder.is_cluster_node() && read_if_present(&folder.agreed_token_file())?.as_deref() != Some(token)
    {
        if Instant::now() >= deadline {
            let doubt = "this node has the new token, but the old one works on the other nodes \
                         until this node reaches PostgreSQL";
            return Ok(Some(doubt.to_owned()));
        }
        tokio::time::sleep(ASK_EVERY).await;
    }
    Ok(None)
}

/// Gives the last answer if the deadline comes first.
async fn ask_until_accepted(folder: &DataFolder, token: &str, deadline: Instant) -> Answer {
    let mut answer = Answer::None(anyhow!("it does not answer"));
    while Instant::now() < deadline {
        answer = match tokio::time::timeout_at(deadline, ask(folder, token)).await {
            Ok(Ok(true)) => return Answer::Accepted,
            Ok(Ok(false)) => Answer::Refused,
            Ok(Err(why)) => Answer::None(why),
            Err(_) => break,
        };
        tokio::time::sleep(ASK_EVERY).await;
    }
    answer
}

/// Whether the gateway takes the token.
async fn ask(folder: &DataFolder, token: &str) -> Result<bool> {
    match local_admin(folder, token)?.get("gateway").await {
        Ok(_) => Ok(true),
        Err(error) if error.status() == "UNAUTHENTICATED" => Ok(false),
        Err(error) => Err(error.into()),
    }
}
