//! The memory budget: one ledger, the allocations that it counts, and what the system reports.

#[cfg(any(target_os = "macos", test))]
mod allocator;
mod arena;
mod ledger;
mod region;
mod size;
pub mod system;

pub use arena::Arena;
pub use ledger::{Ledger, Reservation, Shortfall, SpareUser};
pub use region::Region;
pub use size::{Bytes, GIB, KIB, MIB};

/// A block of the heap that is at least this large leaves the resident set as it is freed.
const LARGE_BLOCK_BYTES: usize = 256 << 10;
