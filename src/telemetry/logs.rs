//! Log lines on stderr, readable or JSON.

use std::io::IsTerminal;

use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::{Layer, Registry, fmt};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

pub fn layer(level: LogLevel, format: LogFormat) -> Box<dyn Layer<Registry> + Send + Sync> {
    let ours = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // Libraries log headers and frames at their lower levels, and those hold tokens and prompts.
    let libraries = ours.min(LevelFilter::WARN);
    // Spans are for traces. Leaving them out here keeps lines short, and spans free while OTLP is off.
    let filter = filter_fn(move |item| {
        let least = if super::is_ours(item) { ours } else { libraries };
        item.is_event() && *item.level() <= least
    });
    let lines = fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        LogFormat::Text => {
            let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            lines.with_ansi(colour).with_target(false).boxed()
        }
    };
    lines.with_filter(filter.with_max_level_hint(ours)).boxed()
}
