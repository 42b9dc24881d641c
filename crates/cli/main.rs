//! The `weirgate` command.

mod args;
mod backup;
mod commands;
mod config;
mod data_folder;
mod exit;
mod import;
mod local;
mod output;
mod remote;
mod serve;
mod text;

use std::process::ExitCode;

use anyhow::Result;

use crate::args::{Cli, Command, ServeArgs};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    run(args::parse()).map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS)
}

fn run(Cli { folder, remote, command }: Cli) -> Result<()> {
    match command {
        Command::Serve(args) => serve::run(ServeArgs { folder, ..args }),
        Command::Remote(command) => command.run(remote, &folder),
        Command::Ca => local::print_ca(&folder),
        Command::Token { reset } => local::print_token(&folder, reset),
        Command::Backup { file } => backup::back_up(&folder, remote.endpoint.as_deref(), &file),
        Command::Restore { file } => backup::restore(&folder, &file),
        Command::Health => local::check_health(&folder),
        Command::Config(args::ConfigCommand::Check { file, serve }) => {
            let folder = args::FolderArgs { config: file.or(folder.config), ..folder };
            config::check(ServeArgs { folder, ..*serve }, remote.json)
        }
        Command::Config(args::ConfigCommand::Example) => Ok(output::say(config::EXAMPLE.trim_end())?),
        Command::Completions { shell } => args::print_completions(shell),
    }
}
