//! Generates a gRPC client for `status`, `requests`, the tests and the benchmarks.

#[path = "src/backend/build.rs"]
mod mlx_cfg;

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    mlx_cfg::main()?;
    println!("cargo::rerun-if-changed=proto");
    let service = protox::compile(["queuellm/v1/inference.proto"], ["proto"])?;
    let client = tonic_prost_build::configure().build_server(false);
    // For `--json`.
    Ok(client.type_attribute(".", "#[derive(serde::Serialize)]").compile_fds(service)?)
}
