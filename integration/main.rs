//! Tests that drive the real binary.

#[cfg(feature = "hub")]
mod hub;
mod support;

mod answers;
mod bad_input;
mod batch;
mod budget;
mod completions;
mod config;
mod cuda;
mod disks;
mod doctor;
mod draft_head;
mod families;
mod formats;
#[cfg(target_os = "linux")]
mod gpu;
mod grammar_check;
mod grpc;
mod http;
mod kv_cache;
mod layouts;
mod machine;
mod mlx;
mod operators;
mod plan;
mod released;
mod run;
mod same_answer;
mod schemas;
mod terms;
mod tools;
mod traces;
mod weights;
