//! `queuellm serve`: the gRPC stage, and the HTTP front end beside it.

use std::process::ExitCode;

use queuellm_base::error::Result;
use queuellm_config::{EngineFlags, ServerFlags, Settings};
use queuellm_server as server;
use queuellm_telemetry::{LogLevel, Telemetry};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let settings = Settings::load_for_server(&args.engine, &args.server)?;
    let level = settings.log_level.unwrap_or(LogLevel::Info);
    let telemetry =
        Telemetry::start_with_scraping(level, settings.log_format, settings.server.http.is_some())?;
    server::serve(settings, telemetry.memory_bytes())?;
    Ok(ExitCode::SUCCESS)
}
