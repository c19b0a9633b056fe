//! The code that `build.rs` generates from `proto/`.

tonic::include_proto!("queuellm.v1");

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
