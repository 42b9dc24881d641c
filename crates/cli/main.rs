//! The `weirgate` command.

mod args;
mod backup;
mod check;
mod commands;
mod config;
mod data_folder;
mod exit;
mod import;
mod local;
mod output;
mod owner_token;
mod remote;
mod serve;
mod text;
mod token_command;

use std::process::ExitCode;

use anyhow::Result;

use crate::args::{Cli, Command, ServeArgs};
use crate::commands::RemoteCommand;
use crate::exit::Exit;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    run(args::parse()).map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS)
}

fn run(Cli { folder, remote, command }: Cli) -> Result<()> {
    let is_elsewhere = remote.endpoint.as_ref().is_some_and(|endpoint| !endpoint.trim().is_empty())
        && folder.data_dir.is_none()
        && folder.config.is_none();
    match command {
        Command::Serve(args) => serve::run(ServeArgs { folder, ..args }),
        Command::Remote(command) => command.run(remote, &folder),
        Command::Ca if is_elsewhere => RemoteCommand::Ca.run(remote, &folder),
        Command::Health if is_elsewhere => RemoteCommand::Health.run(remote.without_token(), &folder),
        Command::Backup { .. }
        | Command::Restore { .. }
        | Command::Check(_)
        | Command::Token { reset: true }
            if is_elsewhere =>
        {
            Err(Exit::Usage.because(
                "this works on a data folder, not through --endpoint; run it there, with --data-dir",
            ))
        }
        Command::Ca => local::print_ca(&folder),
        Command::Token { reset } => token_command::run(&folder, reset),
        Command::Backup { file } => backup::back_up(&folder, &file),
        Command::Restore { file } => backup::restore(&folder, &file),
        Command::Check(check) => check.run(&folder, remote.json),
        Command::Health => local::check_health(&folder),
        Command::Config(args::ConfigCommand::Check { file, serve }) => {
            let folder = args::FolderArgs { config: file.or(folder.config), ..folder };
            config::check(ServeArgs { folder, ..*serve }, remote.json)
        }
        Command::Config(args::ConfigCommand::Example) => Ok(output::say(config::EXAMPLE.trim_end())?),
        Command::Completions { shell } => args::print_completions(shell),
    }
}
