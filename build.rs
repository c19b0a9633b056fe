//! Generates a gRPC client for the tests and benchmarks, as any other caller would have its own.

#[path = "src/backend/build.rs"]
mod mlx_cfg;

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    mlx_cfg::main()?;
    println!("cargo::rerun-if-changed=proto");
    let service = protox::compile(["queuellm/v1/inference.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(service)?)
}
