//! Tells the runner's thread which lines have events, so that it looks at no others.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Wakeups {
    lines: Mutex<Vec<u64>>,
    woken: Condvar,
}

struct LineWaker(Arc<Wakeups>, u64);

impl Wake for LineWaker {
    fn wake(self: Arc<Self>) {
        self.0.add(self.1);
    }
}

impl Wakeups {
    pub fn waker(self: &Arc<Self>, line: u64) -> Waker {
        Arc::new(LineWaker(Arc::clone(self), line)).into()
    }

    pub fn add(&self, line: u64) {
        self.lines.lock().push(line);
        self.woken.notify_one();
    }

    /// Waits until a line has been woken.
    pub fn wait(&self, patience: Duration) {
        self.woken.wait_while_for(&mut self.lines.lock(), |lines| lines.is_empty(), patience);
    }

    /// Those that have been woken since the last call, in ascending order.
    pub fn take(&self) -> Vec<u64> {
        let mut lines = std::mem::take(&mut *self.lines.lock());
        lines.sort_unstable();
        lines.dedup();
        lines
    }
}
