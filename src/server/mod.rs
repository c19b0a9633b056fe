//! The gRPC door to the engine.

mod settings;

pub use settings::{ServerFlags, ServerSettings};
