//! Tests that drive the real binary.

#[allow(dead_code)]
mod support;

mod config;
mod run;
mod traces;
