//! The workspace of a pass, resized as the load changes. Resident weights may borrow what it frees.

use std::rc::Rc;

use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{MIB, Reservation};
use queuellm_models::{Capacity, Widths, Workspace};

use crate::scheduler::WorkspaceCosts;

/// What the fixed costs include, so that one request can always run.
pub const SMALLEST: Capacity = Capacity { rows: 8, logit_rows: 1 };
/// Unused room that is kept rather than allocated again.
const SLACK_BYTES: u64 = 8 * MIB;

pub struct Scratch<B: Backend> {
    backend: Rc<B>,
    widths: Widths,
    capacity: Capacity,
    /// Never given up, so that every running request can always have a row.
    floor: Capacity,
    workspace: Option<Workspace<B>>,
    memory: Reservation,
    /// What the host holds, if `memory` is a device's.
    host: Option<Reservation>,
}

impl<B: Backend> Scratch<B> {
    /// The reservations must already cover [`SMALLEST`].
    pub fn new(
        backend: Rc<B>,
        widths: Widths,
        memory: Reservation,
        host: Option<Reservation>,
    ) -> Self {
        Self { backend, widths, capacity: SMALLEST, floor: SMALLEST, workspace: None, memory, host }
    }

    /// From now on keeps a row with logits for each of so many requests. It must hold them already.
    pub fn keep_batch_slots(&mut self, requests: usize) {
        self.floor = SMALLEST.union(Capacity::default().plus(requests));
    }

    pub fn floor_bytes(&self) -> u64 {
        self.bytes(self.floor)
    }

    pub fn held_bytes(&self) -> u64 {
        self.memory.bytes()
    }

    /// What the host could have back of a workspace on a device.
    pub fn optional_host_bytes(&self) -> Option<u64> {
        Some(
            self.host
                .as_ref()?
                .bytes()
                .saturating_sub(self.widths.host_bytes(&*self.backend, self.floor)),
        )
    }

    /// The most that it could hold.
    pub fn ceiling(&self) -> u64 {
        self.memory.ceiling()
    }

    /// Holds at least `needed`, and no more than `limit` bytes unless it takes that. False if the
    /// budget has no room, and then nothing has changed.
    pub fn fit(&mut self, needed: Capacity, limit: u64) -> bool {
        let (needed, roomy) = (needed.union(self.floor), needed.union(self.capacity));
        let tolerated = limit.min(self.bytes(needed) / 8 * 9 + SLACK_BYTES);
        let is_tolerated = self.bytes(roomy) <= tolerated && self.suits_host(roomy, 0);
        let capacity = if is_tolerated { roomy } else { needed };
        if capacity != self.capacity {
            let (bytes, held) = (self.bytes(capacity), self.held_bytes());
            let host_bytes = self.widths.host_bytes(&*self.backend, capacity);
            let grow = |memory: &mut Reservation, bytes: u64| {
                memory.resize(bytes.max(memory.bytes())).is_ok()
            };
            if !(grow(&mut self.memory, bytes)
                && self.host.as_mut().is_none_or(|host| grow(host, host_bytes)))
            {
                self.memory.shrink(held);
                return false;
            }
            (self.capacity, self.workspace) = (capacity, None);
            self.memory.shrink(bytes);
            self.host.iter_mut().for_each(|host| host.shrink(host_bytes));
        }
        true
    }

    pub fn workspace(&mut self) -> Result<&mut Workspace<B>> {
        match &mut self.workspace {
            Some(workspace) => Ok(workspace),
            none => Ok(none.insert(Workspace::new(&*self.backend, self.widths, self.capacity)?)),
        }
    }
}

impl<B: Backend> WorkspaceCosts for Scratch<B> {
    fn bytes(&self, capacity: Capacity) -> u64 {
        self.widths.workspace_bytes(&*self.backend, capacity.union(self.floor))
    }

    fn suits_host(&self, capacity: Capacity, others: u64) -> bool {
        let [bytes, least] = [capacity.union(self.floor), self.floor]
            .map(|it| self.widths.host_bytes(&*self.backend, it));
        self.host.as_ref().is_none_or(|host| bytes == least || bytes + others <= host.ceiling())
    }
}
