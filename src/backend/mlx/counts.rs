//! What a backend that computes nothing would have launched.

use std::collections::{BTreeMap, HashSet};

use super::launch::Launch;

#[derive(Debug, Clone, Copy, Default)]
pub struct Launches {
    /// Each is one node of MLX's graph, and one dispatch.
    pub count: u64,
    /// What they read and write of the GPU's memory, if each reads a byte once.
    pub bytes: u64,
}

#[derive(Debug, Default)]
pub struct Counts {
    pub by_kernel: BTreeMap<&'static str, Launches>,
    buffers: HashSet<u64>,
}

impl Counts {
    pub(super) fn add(&mut self, launch: &Launch) {
        let own = self.by_kernel.entry(launch.kernel.function.name()).or_default();
        own.count += 1;
        own.bytes += launch.bytes_moved();
        self.buffers.extend(launch.buffers.iter().map(|buffer| buffer.id));
    }

    /// How many of Metal's buffers the launches used.
    pub fn buffers(&self) -> usize {
        self.buffers.len()
    }
}
