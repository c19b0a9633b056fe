//! Work that outlives its caller and the process. Nothing here knows a socket or a terminal.
//!
//! A [`journal`] holds one request and its output so far. [`durable`] requests and the lines of a
//! [`batch`] are both resumed from journals.

pub mod batch;
pub mod durable;
pub mod grammar_store;
pub mod journal;
mod workers;

pub use workers::Workers;
