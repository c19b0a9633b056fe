//! Generates the gRPC code, and sets `cfg(mlx)`. protox compiles the `.proto`, so no `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rustc-check-cfg=cfg(mlx)");
    if has_mlx()? {
        println!("cargo::rustc-cfg=mlx");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    // Source info carries the comments, to the Rust types and to `grpcurl describe`.
    compiler.include_source_info(true).open_file("queuellm/v1/inference.proto")?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .build_client(false)
        .compile_fds(compiler.file_descriptor_set())?;

    // The tests and benchmarks get a client of their own, as any other caller would.
    let client = out.join("client");
    fs::create_dir_all(&client)?;
    tonic_prost_build::configure()
        .build_server(false)
        .out_dir(client)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

/// Follows the manifest, in which a feature cannot be the default for one target alone.
fn has_mlx() -> Result<bool, env::VarError> {
    Ok(match env::var("CARGO_CFG_TARGET_OS")?.as_str() {
        "macos" => env::var("CARGO_CFG_TARGET_ARCH")? == "aarch64",
        "linux" => env::var_os("CARGO_FEATURE_MLX").is_some(),
        _ => false,
    })
}
