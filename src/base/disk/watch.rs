//! Finds system calls that do not return.
//!
//! Time is counted in the watcher's own beats, and never read from a clock. While the process is
//! suspended, stopped or frozen it does not beat, so none of that is a stall.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::file::Operation;

struct Call {
    id: u64,
    path: Arc<Path>,
    operation: Operation,
    offset: u64,
}

/// The calls under way, oldest first, and how many there have been. A few dozen threads make them.
static CALLS: Mutex<(Vec<Call>, u64)> = Mutex::new((Vec::new(), 0));

/// Lists a call until it is dropped.
pub(super) struct UnderWay(u64);

impl UnderWay {
    pub fn begin(path: &Arc<Path>, operation: Operation, offset: u64) -> Self {
        let (calls, count) = &mut *CALLS.lock();
        *count += 1;
        calls.push(Call { id: *count, path: Arc::clone(path), operation, offset });
        Self(*count)
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        CALLS.lock().0.retain(|call| call.id != self.0);
    }
}

#[derive(Default)]
pub struct Watch {
    /// The calls that were under way at the last beat, each with the beats that it has lasted.
    ages: Vec<(u64, u32)>,
}

impl Watch {
    /// To be called once a second.
    pub fn beat(&mut self) {
        let ages = CALLS.lock().0.iter().map(|call| (call.id, self.age(call) + 1)).collect();
        self.ages = ages;
    }

    /// Describes the calls that have lasted so many beats and have still not returned, oldest first.
    pub fn stalls(&self, beats: u32) -> Vec<String> {
        let describe = |call @ Call { path, offset, .. }: &Call| {
            let (path, seconds) = (path.display(), self.age(call));
            let what = match call.operation {
                Operation::Read => format!("read of {path} at offset {offset}"),
                Operation::Write => format!("write to {path} at offset {offset}"),
                Operation::Sync => format!("sync of {path}"),
            };
            format!("a {what} has stalled for {seconds} s")
        };
        CALLS.lock().0.iter().filter(|call| self.age(call) >= beats).map(describe).collect()
    }

    fn age(&self, call: &Call) -> u32 {
        self.ages.iter().find(|&&(id, _)| id == call.id).map_or(0, |&(_, age)| age)
    }
}
