//! Asking before a command throws data away.

use std::io::{self, IsTerminal as _, Write as _};

use anyhow::Result;

use crate::exit::Exit;
use crate::output::printable;
use crate::remote::Remote;

/// Shows what `loss` says would be lost, and fails unless the operator agrees. A script is not asked,
/// and is spared the calls that `loss` makes.
pub(super) async fn confirm(
    remote: &Remote,
    loss: impl Future<Output = Result<Option<String>>>,
) -> Result<()> {
    let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
    if remote.args.quiet || !has_terminal {
        return Ok(());
    }
    let Some(loss) = loss.await? else { return Ok(()) };
    write!(io::stderr(), "{}\nDo you want to continue (y/N)? ", printable(&loss))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Exit::Failed.because("cancelled; nothing was changed")),
    }
}
