//! What a draft head may take of the memory budget.

use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::memory::Region;
use queuellm_models::{Capacity, DraftHeadBuilder, STATE_ROWS};

use super::states::{LEAST_STATES, StateList};
use crate::scheduler::largest;

/// The share of the budget, beside the fixed costs, that steps may take. Caches may take as much again.
const BUDGET_SHARE: u64 = 8;
pub const SMALLEST_STEP: Capacity = step_of(STATE_ROWS);
const MOST_STEP_NODES: usize = 1024;
/// The most unread states of one request, while the head is in use and while it is idle.
const MOST_UNREAD: [usize; 2] = [512, 32];
/// The budget never cuts the head's context below this.
const LEAST_WINDOW: usize = 256;

/// A step has as many rows again as nodes, for tokens that the head has yet to read.
const fn step_of(nodes: usize) -> Capacity {
    Capacity { rows: 2 * nodes, logit_rows: nodes }
}

/// A step's activations where the backend computes, and what the host holds beside them.
pub fn step_bytes<B: Backend>(
    head: &DraftHeadBuilder<B>,
    step: Capacity,
    on_device: bool,
) -> [u64; 2] {
    let states = Region::footprint(4 * head.state_width * step.rows);
    let host = if on_device { head.model.widths.host_bytes(&**head.backend(), step) } else { 0 };
    [head.model.workspace_bytes(step), states + host]
}

#[derive(Debug, Clone, Copy)]
pub struct HeadBudget {
    /// What it needs to run at all.
    pub least_bytes: u64,
    pub(super) largest_step: Capacity,
    /// The most tokens of a request that the head sees.
    pub(super) window: usize,
    pub(super) is_on_device: bool,
    /// The most for a step's activations, and again for the caches of all requests.
    allowance: u64,
    /// A token's state, and its KV.
    pub(super) token_bytes: u64,
}

impl HeadBudget {
    /// `free_bytes` is the budget less the fixed costs.
    pub fn new<B: Backend>(
        head: &DraftHeadBuilder<B>,
        free_bytes: u64,
        is_on_device: bool,
    ) -> Self {
        let bytes = |step| step_bytes(head, step, is_on_device).iter().sum::<u64>();
        let (allowance, slot_bytes) = (free_bytes / BUDGET_SHARE, head.model.kv.bytes_per_slot());
        let fits = |nodes| bytes(step_of(nodes)) <= allowance;
        Self {
            least_bytes: head.fixed_bytes() + bytes(SMALLEST_STEP),
            largest_step: step_of(largest(STATE_ROWS, MOST_STEP_NODES, fits)),
            window: ((allowance / slot_bytes.max(1)) as usize).max(LEAST_WINDOW),
            is_on_device,
            allowance,
            token_bytes: StateList::entry_bytes(head.state_width) as u64 + slot_bytes,
        }
    }

    /// The free budget below which the head is not used: it must leave requests as much as it takes.
    pub fn least_free_bytes(self) -> u64 {
        2 * self.least_bytes
    }

    /// How many unread states each of so many requests may have: a power of two.
    pub(super) fn most_unread(self, requests: usize, is_idle: bool) -> usize {
        let affordable = (self.allowance / requests.max(1) as u64 / self.token_bytes) as usize;
        1 << affordable.clamp(LEAST_STATES, MOST_UNREAD[usize::from(is_idle)]).ilog2()
    }

    /// What requests of these lengths should have: for their caches, and for the head with its steps.
    pub(super) fn wanted_bytes<B: Backend>(
        self,
        head: &DraftHeadBuilder<B>,
        lengths: &mut dyn Iterator<Item = usize>,
    ) -> [u64; 2] {
        let states = Region::footprint(LEAST_STATES * StateList::entry_bytes(head.state_width));
        let bytes = |tokens: usize| states + head.model.kv.open_bytes(0, tokens + PAGE_SLOTS);
        let (requests, caches) = lengths.fold((0, 0), |(n, sum), it| (n + 1, sum + bytes(it)));
        if requests == 0 {
            return [0; 2];
        }
        let step = step_of(requests.clamp(STATE_ROWS, self.largest_step.logit_rows));
        let steps: u64 = step_bytes(head, step, self.is_on_device).iter().sum();
        [caches.min(self.allowance), head.fixed_bytes() + steps]
    }
}
