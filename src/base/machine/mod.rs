//! The machine's processor, and its sleep.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod native;

pub use native::{Awake, processor, run_only_when_idle};

/// The cores that are worth a compute thread. Every job would wait for an efficiency core's share.
pub fn compute_cores() -> usize {
    let all = std::thread::available_parallelism().map_or(1, usize::from);
    all.saturating_sub(native::efficiency_cores()).max(1)
}
