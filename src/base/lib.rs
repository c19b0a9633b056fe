//! What every other crate stands on: errors, the memory ledger, files and the machine.

pub mod api_error;
pub mod disk;
pub mod error;
pub mod machine;
pub mod memory;
pub mod model_name;
pub mod show;

/// A path in the checkout, for the tests of any crate.
#[cfg(any(test, feature = "testing"))]
pub fn in_checkout(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
