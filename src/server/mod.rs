//! The gRPC door to the engine.
//!
//! Its settings and flags are in `crate::config`.
