//! Exit codes, and the line that explains a failure.

use std::fmt;
use std::io::ErrorKind;
use std::process::ExitCode;

use weirgate_client::AdminError;

use crate::output::{note, printable};

pub(crate) const HELP: &str = "Exit codes: 0 done, 1 failed, 2 wrong command line or value, 3 done in part, \
    4 not found, 5 token refused, 6 gateway unreachable, 7 over a limit, 8 exists already.";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    Failed = 1,
    Usage = 2,
    Partial = 3,
    NotFound = 4,
    Denied = 5,
    Unreachable = 6,
    OverLimit = 7,
    Exists = 8,
}

#[derive(Debug)]
struct Failure(Exit, String);

impl Exit {
    pub(crate) fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Failure(self, message.to_string()).into()
    }

    /// Whether any other call would fail the same way.
    pub(crate) fn is_about_the_gateway(error: &anyhow::Error) -> bool {
        error.is::<AdminError>()
            && matches!(status_of(error), "" | "UNAUTHENTICATED" | "UNAVAILABLE" | "INTERNAL")
    }

    fn of(error: &AdminError) -> Self {
        match error.status() {
            "" => Self::Unreachable,
            "INVALID_ARGUMENT" => Self::Usage,
            "NOT_FOUND" => Self::NotFound,
            "UNAUTHENTICATED" | "PERMISSION_DENIED" => Self::Denied,
            "RESOURCE_EXHAUSTED" => Self::OverLimit,
            "ALREADY_EXISTS" => Self::Exists,
            _ => Self::Failed,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Failure {}

pub(crate) fn report(error: &anyhow::Error) -> ExitCode {
    // Whoever reads the output, such as `head`, has had enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let (exit, message) = match error.downcast_ref::<AdminError>() {
        Some(refusal @ AdminError::Unreachable(_)) => {
            (Exit::of(refusal), format!("{error}: {}. {}", error.root_cause(), next_step(refusal)))
        }
        Some(refusal) => (Exit::of(refusal), format!("{error:#} {}", next_step(refusal))),
        None => (error.downcast_ref().map_or(Exit::Failed, |Failure(exit, _)| *exit), format!("{error:#}")),
    };
    note(format_args!("weirgate: {}", printable(message.trim_end())));
    ExitCode::from(exit as u8)
}

/// What to try on the command line, where the gateway's own message cannot say it.
fn next_step(error: &AdminError) -> String {
    const LISTS: [(&str, &str); 7] = [
        ("The registry ", "registries"),
        ("The device ", "devices"),
        ("The topic ", "topics"),
        ("The subscription ", "subscriptions"),
        ("The quota ", "quotas"),
        ("The limit ", "limits"),
        ("The token ", "tokens"),
    ];
    let AdminError::Refused { status, message, .. } = error else {
        return "Check that it runs, and check --endpoint and --ca.".into();
    };
    match status.as_str() {
        "NOT_FOUND" => LISTS
            .iter()
            .find(|(start, _)| message.starts_with(start))
            .map_or_else(String::new, |(_, noun)| format!("`weirgate {noun} list` shows those that do.")),
        "UNAUTHENTICATED" => "Give it with --token or WEIRGATE_TOKEN.".into(),
        "RESOURCE_EXHAUSTED" => "`weirgate quotas list` shows the limits and their usage.".into(),
        _ => String::new(),
    }
}

/// The name of the `google.rpc.Code` with which the gateway refused, or nothing.
pub(crate) fn status_of(error: &anyhow::Error) -> &str {
    error.downcast_ref().map_or("", AdminError::status)
}
