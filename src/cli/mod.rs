//! The command line: one file for each command.

mod batch;
mod client;
mod completions;
mod doctor;
mod generation;
mod grammar;
mod input;
mod interrupt;
mod output;
mod plan;
mod plan_draft;
mod pull;
mod requests;
mod run;
mod screen;
mod serve;
mod status;
mod storage;

use std::process::ExitCode;

use clap::Parser;

use queuellm_base::error::Error;
use queuellm_base::{disk, memory};

#[derive(Parser)]
#[command(name = "queuellm", version, about, max_term_width = 100)]
enum Command {
    /// Answer one prompt
    Run(Box<run::Args>),
    /// Answer each row of a table, or a file in OpenAI's batch format
    Batch(Box<batch::Args>),
    /// Check a grammar, with no model
    #[command(subcommand)]
    Grammar(grammar::Command),
    /// Serve the gRPC API, and OpenAI's over HTTP
    Serve(Box<serve::Args>),
    /// Show a running server's queue, speed and memory, and what limits it
    Status(status::Args),
    /// List a running server's requests, or fetch or cancel one
    Requests(requests::Args),
    /// Say what a model needs and how fast it will go here, without running it
    Plan(Box<plan::Args>),
    /// Download a model from Hugging Face
    Pull(pull::Args),
    /// Show the cached models and the state that take up the disk
    #[command(visible_alias = "ls")]
    List(storage::list::Args),
    /// Remove cached models, or parts of the state
    Rm(storage::remove::Args),
    /// Check this machine's disk and backends, or a model's files
    Doctor(doctor::Args),
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Args),
}

/// Runs the command that the process was started with.
///
/// The status is 0 for success, 1 for a failed run or a rejected text, and 2 for bad usage or input.
pub fn main() -> ExitCode {
    memory::system::configure_allocator();
    disk::survive_size_limit();
    disk::allow_many_files();
    #[cfg(mlx)]
    queuellm_backend::mlx::relax_gpu_watchdog();
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(*args),
        Command::Batch(args) => batch::run(&args),
        Command::Grammar(command) => grammar::run(command),
        Command::Serve(args) => serve::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Requests(args) => requests::run(args),
        Command::Plan(args) => plan::run(&args),
        Command::Pull(args) => pull::run(args),
        Command::List(args) => storage::list::run(&args),
        Command::Rm(args) => storage::remove::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => completions::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        output::note(format_args!("error: {error}"));
        ExitCode::from(match error {
            Error::Failed(_) | Error::Storage(_) => 1,
            Error::Input(_) => 2,
        })
    })
}
