//! Work that outlives its caller and the process. Nothing here knows a socket or a terminal.
//!
//! A [`journal`] holds one request and its output so far. [`durable`] requests have one each. The
//! lines of a [`batch`] have theirs in one [`log`]. A server keeps its clients' files and batches in [`hosted`].

pub mod batch;
pub mod durable;
pub mod grammar_store;
pub mod hosted;
pub mod journal;
pub mod log;
mod table;
mod workers;

pub use workers::Workers;
