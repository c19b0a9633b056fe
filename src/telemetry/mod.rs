//! Logs on stderr, and traces and metrics over OTLP.

mod logs;
pub mod metrics;

use tracing_subscriber::layer::SubscriberExt;

pub use logs::{LogFormat, LogLevel};

use crate::error::{Result, failed};

/// The service's default name, the instrumentation scope and the GenAI provider.
const SCOPE: &str = "queuellm";

/// The process's logging and export. Dropping it flushes what is queued, so drop the engine first.
pub struct Telemetry {}

impl Telemetry {
    /// Call it once, outside any tokio runtime.
    pub fn start(level: LogLevel, format: LogFormat) -> Result<Self> {
        let subscriber = tracing_subscriber::registry().with(logs::layer(level, format));
        tracing::subscriber::set_global_default(subscriber)
            .map_err(|error| failed!("cannot start logging: {error}"))?;
        Ok(Self {})
    }

    /// The most memory that export can take. It belongs in the engine's `caller_bytes`.
    pub fn memory_bytes(&self) -> u64 {
        0
    }
}

fn is_ours(item: &tracing::Metadata<'_>) -> bool {
    item.target().starts_with("queuellm")
}
