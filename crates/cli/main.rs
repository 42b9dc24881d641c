//! The `weirgate` command.

mod args;
mod config;
mod data_folder;
mod local;
mod serve;

use std::process::ExitCode;

use crate::args::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let outcome = match args::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Ca(folder) => local::print_ca(&folder),
        Command::Token { folder, reset } => local::print_token(&folder, reset),
        Command::Health(folder) => local::check_health(&folder),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("weirgate: {error:#}");
            ExitCode::FAILURE
        }
    }
}
