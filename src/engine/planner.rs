//! Weighs rows, draft nodes and pins against each other, for the next pass.

use super::scheduler::{self, Demand};
use super::sequence::Sequence;
use super::speculation::{Offer, Speculator};
use super::worker::Worker;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_cache::KvLayout;
use queuellm_models::Capacity;

/// Idle KV pages make way for the drafting of this many nodes.
const EXPECTED_NODES: usize = 256;

impl<B: Backend> Worker<B> {
    /// Decides every request's ride, drafts included, and secures the memory for it. Each already
    /// has a seat.
    pub fn plan(&mut self) -> Result<()> {
        let demand = |sequence: &Sequence<B>| Demand {
            pending: sequence.pending(),
            filled: sequence.kv.len() % PAGE_SLOTS,
            decoding: sequence.is_at_its_tip(),
            scoring: sequence.is_scoring(),
        };
        let demands: Vec<_> = self.running.iter().map(demand).collect();
        self.pace.experts = self.streamer.expert_traffic();
        let room = self.room();
        let rows = scheduler::share_rows(
            &demands,
            self.settings.prefill_chunk,
            |rows| self.pace.prompt_seconds(rows, self.unpinned_bytes()),
            |needed, stacks| self.has_room(room, needed, stacks, 0),
        );
        let base = scheduler::capacity(&demands, rows.iter().copied());
        self.running.iter_mut().zip(rows).for_each(|(sequence, rows)| sequence.rows = rows);

        let mut nodes = self.draft(base)?;
        // The estimate of a node's memory is rough, other threads reserve too, and disks fill.
        while !self.secure(base.plus(nodes))? {
            if nodes == 0 {
                self.running.iter_mut().for_each(|sequence| sequence.rows = 1);
                let secured = self.secure(Capacity::default())?;
                assert!(secured, "every request has a seat");
                break;
            }
            nodes = Speculator::select(&mut self.running, nodes * 15 / 16);
        }
        self.shared.ledger.set_yielding(self.yieldable_bytes());
        Ok(())
    }

    /// Grows draft trees, and returns how many of their nodes are worth a row.
    fn draft(&mut self, base: Capacity) -> Result<usize> {
        let Some(speculator) = &self.speculator else { return Ok(0) };
        let (room, open) = (self.room(), self.stacks_to_come(Sequence::slots));
        // A tree's slots come first out of what is left of its sequence's last page.
        let at_tips = self.running.iter().filter(|sequence| sequence.is_at_its_tip());
        let unfilled: usize = at_tips.map(|one| one.slots().wrapping_neg() % PAGE_SLOTS).sum();
        let own_bytes = speculator.node_bytes();
        let fits = |nodes: usize| {
            let stacks = open + KvLayout::pages(nodes.saturating_sub(unfilled));
            self.has_room(room, base.plus(nodes), stacks, nodes as u64 * own_bytes)
        };
        let most_nodes = scheduler::largest(0, scheduler::MOST_ROWS, fits);
        let drafting = most_nodes.min(EXPECTED_NODES) as u64 * own_bytes + self.headroom();
        self.pool.borrow_mut().drop_idle_for(drafting);

        // Memory for nodes is memory not pinned, which costs reads.
        let slot_bytes = self.model.kv.bytes_per_slot() + own_bytes;
        let bytes = |nodes: usize| self.scratch.bytes(base.plus(nodes)) + nodes as u64 * slot_bytes;
        let node_bytes = (bytes(64) - bytes(0)) / 64;
        let pinnable = self.pinnable_bytes().saturating_sub(bytes(0));
        let byte_seconds = self.pace.byte_seconds(base.rows, pinnable >= self.cycle_bytes);
        let (pace, cycle_bytes) = (&self.pace, self.cycle_bytes);
        let kv_bytes = self.pool.borrow().streamed_bytes();
        let seconds = |nodes: usize| {
            let pinned = pinnable.saturating_sub(nodes as u64 * node_bytes);
            pace.seconds(base.rows + nodes, cycle_bytes.saturating_sub(pinned) + kv_bytes)
        };
        let offer = Offer { most_nodes, seconds: &seconds, byte_seconds };
        let speculator = self.speculator.as_mut().expect("checked above");
        speculator.draft(&mut self.running, &offer, &self.shared, &mut self.sampling_row)
    }

    /// What could be pinned if passes took no memory.
    fn pinnable_bytes(&self) -> u64 {
        let unused = |Sequence { kv, .. }: &Sequence<B>| kv.open_stacks() - kv.stacks_for(0);
        let stacks = self.running.iter().map(unused).sum::<usize>() as u64;
        self.shared.ledger.spare()
            + self.scratch.held_bytes()
            + stacks * self.model.kv.stack_bytes()
    }

    pub fn pass_seconds(&self, rows: usize) -> f64 {
        self.pace.seconds(rows, self.unpinned_bytes())
    }

    /// What a pass reads: weights that are not pinned, and KV that is not resident.
    pub fn unpinned_bytes(&self) -> u64 {
        self.cycle_bytes.saturating_sub(self.shared.ledger.spare())
            + self.pool.borrow().streamed_bytes()
    }
}
