//! Tests that drive the real binary.

#[cfg(feature = "hub")]
mod hub;
#[allow(dead_code)]
mod support;

mod config;
mod run;
mod traces;
