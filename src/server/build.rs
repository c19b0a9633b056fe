//! Generates the gRPC server. protox compiles the `.proto`, so no `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let mut compiler = protox::Compiler::new(["../../proto"])?;
    // Source info carries the comments, to the Rust types and to `grpcurl describe`.
    compiler.include_source_info(true).open_file("queuellm/v1/inference.proto")?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .build_client(false)
        // A durable request's hash needs a map's entries in one order.
        .btree_map(".")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
