//! QueueLLM runs language models far larger than memory by streaming their weights off an SSD.
//!
//! This crate is the command line. The supported interfaces are that, gRPC and HTTP, and
//! `docs/architecture.md` maps the other crates.

#[cfg(not(fuzzing))]
mod cli;
#[cfg(any(test, fuzzing))]
pub mod fuzz;

#[cfg(not(fuzzing))]
pub use cli::main;
