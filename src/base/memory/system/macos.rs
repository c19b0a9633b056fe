//! macOS charges a process for its physical footprint: the pages that it has written, compressed
//! or not, its Metal buffers and its page tables. Code and other clean pages of files are free.

use std::ffi::c_void;
use std::sync::LazyLock;

use super::{guess_available_bytes, page_bytes};
use crate::memory::allocator::Allocator;

/// What the mapping of one page adds to the resident set, beside the page.
pub const PAGE_ENTRY_BYTES: usize = 8;

/// malloc here has no settings, and keeps large blocks that are freed.
#[cfg_attr(not(feature = "bench"), global_allocator)]
#[cfg_attr(feature = "bench", allow(dead_code, reason = "a benchmark has an allocator of its own"))]
static ALLOCATOR: Allocator = Allocator;

pub fn configure_allocator() {}

/// Returns the allocator's free pages to the system, after work that made many small allocations.
pub fn release_free_pages() {
    unsafe extern "C" {
        fn malloc_zone_pressure_relief(zone: *mut c_void, goal: usize) -> usize;
    }
    // SAFETY: no zone and no goal mean all that is free in every zone, and nothing else is touched.
    unsafe { malloc_zone_pressure_relief(std::ptr::null_mut(), 0) };
}

pub fn resident_bytes() -> u64 {
    usage().ri_phys_footprint
}

pub fn peak_resident_bytes() -> u64 {
    let usage = usage();
    usage.ri_lifetime_max_phys_footprint.max(usage.ri_phys_footprint)
}

/// What the process holds apart from the ledger.
pub fn baseline_bytes() -> u64 {
    release_free_pages();
    resident_bytes()
}

/// What is free, and what the system would drop without writing: cached files and purgeable pages.
pub fn available_bytes() -> u64 {
    #[allow(deprecated, reason = "libc points to a crate for this one call")]
    // SAFETY: it takes no arguments. Each call adds a reference to the port, so there is one.
    static HOST: LazyLock<libc::mach_port_t> = LazyLock::new(|| unsafe { libc::mach_host_self() });
    let mut words = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: the statistics are plain integers, and the call fills at most `words` words of them.
    let (status, pages) = unsafe {
        let mut pages: libc::vm_statistics64 = std::mem::zeroed();
        let out = (&raw mut pages).cast();
        (libc::host_statistics64(*HOST, libc::HOST_VM_INFO64, out, &mut words), pages)
    };
    if status != libc::KERN_SUCCESS {
        return guess_available_bytes();
    }
    // Pages that were read ahead are counted both as free and as files'.
    let free = pages.free_count.saturating_sub(pages.speculative_count);
    let counts = [free, pages.external_page_count, pages.purgeable_count];
    counts.into_iter().map(u64::from).sum::<u64>() * page_bytes() as u64
}

/// A process may always ask about itself.
fn usage() -> libc::rusage_info_v4 {
    // SAFETY: the record is plain integers, and is of the version that is asked for.
    unsafe {
        let mut usage: libc::rusage_info_v4 = std::mem::zeroed();
        libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V4, (&raw mut usage).cast());
        usage
    }
}
