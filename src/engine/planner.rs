//! Weighs rows, draft nodes and pins against each other, for the next pass.

use super::scheduler::{self, Demand};
use super::sequence::Sequence;
use super::speculation::{Offer, Speculator};
use super::worker::Worker;
use crate::backend::Backend;
use crate::error::Result;
use crate::model::Capacity;

/// The share of the budget that optional rows leave free for requests that arrive in mid-pass.
const INTAKE_SHARE: u64 = 64;

impl<B: Backend> Worker<B> {
    /// Decides every request's ride, drafts included, and secures the memory for it.
    pub fn plan(&mut self) -> Result<()> {
        let demand = |sequence: &Sequence<B>| Demand {
            pending: sequence.pending(),
            decoding: sequence.is_decoding(),
            scoring: sequence.job.prompt_logprobs,
        };
        let demands: Vec<_> = self.running.iter().map(demand).collect();
        self.scratch.keep_seats(self.running.len());
        let room = self.room();
        let rows = scheduler::share_rows(
            &demands,
            self.settings.prefill_chunk,
            |rows| self.pass_seconds(rows),
            |needed| self.scratch.bytes(needed) <= room,
        );
        let base = scheduler::capacity(&demands, rows.iter().copied());
        self.running.iter_mut().zip(rows).for_each(|(sequence, rows)| sequence.rows = rows);

        let mut nodes = self.draft(base, room)?;
        // The estimate of a node's memory is rough, and other threads reserve too.
        while !self.secure(base.plus(nodes))? {
            if nodes == 0 {
                // A row each fits the seats and the promised KV.
                self.running.iter_mut().for_each(|sequence| sequence.rows = 1);
                let secured = self.secure(Capacity::default())?;
                assert!(secured, "admission promised a row to every request");
                break;
            }
            nodes = Speculator::select(&mut self.running, nodes * 15 / 16);
        }
        let optional = self.scratch.held_bytes().saturating_sub(self.scratch.floor_bytes());
        self.shared.ledger.set_yielding(optional + self.tree_page_bytes());
        Ok(())
    }

    /// Grows draft trees, and returns how many of their nodes are worth a row.
    fn draft(&mut self, base: Capacity, room: u64) -> Result<usize> {
        let Some(speculator) = &self.speculator else { return Ok(0) };
        let slot_bytes = self.model.kv.bytes_per_slot() + speculator.node_bytes();
        let bytes = |nodes: usize| self.scratch.bytes(base.plus(nodes)) + nodes as u64 * slot_bytes;
        // A tree's slots come first out of what was promised for tokens that do not exist yet.
        let decoding = self.running.iter().filter(|sequence| sequence.is_decoding());
        let promised: usize = decoding.map(|sequence| sequence.kv.unfilled_promise()).sum();
        let fits = |nodes: usize| {
            bytes(nodes) - nodes.min(promised) as u64 * self.model.kv.bytes_per_slot() <= room
        };
        let most_nodes = scheduler::largest(0, scheduler::MOST_ROWS, fits);
        // Memory for nodes is memory not pinned, which costs reads.
        let node_bytes = (bytes(64) - bytes(0)) / 64;
        let pinnable = self.pinnable_bytes().saturating_sub(bytes(0));
        let byte_seconds =
            if pinnable < self.cycle_bytes { self.pace.read_seconds(1) } else { 0.0 };
        let (pace, cycle_bytes) = (&self.pace, self.cycle_bytes);
        let seconds = |nodes: usize| {
            let pinned = pinnable.saturating_sub(nodes as u64 * node_bytes);
            pace.seconds(base.rows + nodes, cycle_bytes.saturating_sub(pinned))
        };
        let offer = Offer { most_nodes, seconds: &seconds, byte_seconds };
        let speculator = self.speculator.as_mut().expect("checked above");
        speculator.draft(&mut self.running, &offer, &self.shared, &mut self.sampling_row)
    }

    /// Sizes the workspace and the caches for the planned rides. False if they do not fit.
    fn secure(&mut self, needed: Capacity) -> Result<bool> {
        let beyond = |sequence: &Sequence<B>| sequence.kv.bytes_beyond_promise(sequence.slots());
        let pages: u64 = self.running.iter().map(beyond).sum();
        let has_trees = self.running.iter().any(|sequence| sequence.tree.riders() > 0);
        let limit = self.room().saturating_sub(pages);
        if has_trees && self.scratch.bytes(needed) > limit {
            return Ok(false);
        }
        self.running.iter_mut().for_each(|sequence| sequence.kv.shrink(sequence.slots()));
        if !self.scratch.fit(needed, limit) {
            return Ok(false);
        }
        for sequence in &mut self.running {
            if !sequence.kv.grow(sequence.slots())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The memory that a pass's workspace and trees may take.
    fn room(&self) -> u64 {
        let serves_others = self.settings.limits.max_batch > 1;
        let intake = if serves_others { self.shared.ledger.limit() / INTAKE_SHARE } else { 0 };
        let seats = self.scratch.floor_bytes();
        (self.scratch.ceiling() + self.tree_page_bytes()).saturating_sub(intake).max(seats)
    }

    /// Pages that the last pass's trees took from the budget, and that are kept for the next.
    pub fn tree_page_bytes(&self) -> u64 {
        self.running.iter().map(|Sequence { kv, .. }| kv.bytes_beyond_promise(kv.slots())).sum()
    }

    /// What could be pinned if passes took no memory.
    fn pinnable_bytes(&self) -> u64 {
        let unused = |sequence: &Sequence<B>| {
            self.model.kv.bytes(sequence.kv.slots()) - self.model.kv.bytes(sequence.kv.len())
        };
        let pages: u64 = self.running.iter().map(unused).sum();
        self.shared.ledger.spare() + self.scratch.held_bytes() + pages
    }

    pub fn pass_seconds(&self, rows: usize) -> f64 {
        self.pace.seconds(rows, self.unpinned_bytes())
    }

    pub fn unpinned_bytes(&self) -> u64 {
        self.cycle_bytes.saturating_sub(self.shared.ledger.spare())
    }
}
