//! Sets `cfg(mlx)`, for each crate that names the MLX backend.

use std::env;

/// Follows the manifest, in which a feature cannot be the default for one target alone.
pub fn main() -> Result<(), env::VarError> {
    println!("cargo::rerun-if-env-changed=CARGO_FEATURE_MLX");
    println!("cargo::rustc-check-cfg=cfg(mlx)");
    let has_mlx = match env::var("CARGO_CFG_TARGET_OS")?.as_str() {
        "macos" => env::var("CARGO_CFG_TARGET_ARCH")? == "aarch64",
        "linux" => env::var_os("CARGO_FEATURE_MLX").is_some(),
        _ => false,
    };
    if has_mlx {
        println!("cargo::rustc-cfg=mlx");
    }
    Ok(())
}
