//! The memory budget: one ledger, the allocations that it counts, and what the system reports.

mod ledger;
mod region;
mod size;
pub mod system;

pub use ledger::{Ledger, Reservation, Shortfall, SpareUser};
pub use region::{Arena, Region};
pub use size::{Bytes, GIB, KIB, MIB};
