//! What the operating system says about memory, and the allocator settings that the budget needs.
//!
//! The *resident set* is what the budget bounds. On macOS that is the physical footprint.
#![allow(unsafe_code, reason = "std has no allocator settings or memory statistics")]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod native;

use std::sync::LazyLock;

pub use native::{
    PAGE_ENTRY_BYTES, baseline_bytes, configure_allocator, peak_resident_bytes, release_free_pages,
    resident_bytes,
};

/// 4 KiB on x86-64, 16 KiB on Apple Silicon, and either or 64 KiB on Linux on Arm.
pub fn page_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| configured(libc::_SC_PAGESIZE) as usize);
    *BYTES
}

/// The budget when none is given: three quarters of what this process could have without swapping.
pub fn default_budget() -> u64 {
    native::available_bytes() / 4 * 3
}

/// For a system that does not say what is available.
fn guess_available_bytes() -> u64 {
    configured(libc::_SC_PHYS_PAGES) * page_bytes() as u64 / 3 * 2
}

fn configured(name: libc::c_int) -> u64 {
    // SAFETY: sysconf takes an integer and has no effects.
    unsafe { libc::sysconf(name) }.max(0) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{MIB, Region};

    #[test]
    fn the_system_reports_filled_memory_and_a_budget_within_the_machine() {
        let mut region = Region::new(32 << 20).unwrap();
        region.fill(1);
        let (now, baseline) = (resident_bytes(), baseline_bytes());
        assert!(now.min(baseline).min(peak_resident_bytes()) >= 32 * MIB, "{now} {baseline}");
        std::hint::black_box(region);
        let machine = configured(libc::_SC_PHYS_PAGES) * page_bytes() as u64;
        assert!((16 * MIB..machine).contains(&default_budget()), "{}", default_budget());
    }
}
