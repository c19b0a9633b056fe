//! `queuellm completions`: prints the script with which a shell completes commands and flags.

use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Command, output};
use queuellm_base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will load the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "queuellm", &mut script);
    output::write_results(|stdout| stdout.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}
