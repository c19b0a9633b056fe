//! Tests that drive the real binary.

#[cfg(feature = "hub")]
mod hub;
#[allow(dead_code)]
mod support;

mod answers;
mod bad_input;
mod config;
mod layouts;
mod run;
mod traces;
mod weights;
mod grammar_check;
