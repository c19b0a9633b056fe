//! Prepares the next pass: memory for every sequence, then their rows, their searches and their drafts.

use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_base::memory::Bytes;
use queuellm_cache::KvLayout;
use queuellm_models::Capacity;

use super::Worker;
use crate::Failure;
use crate::scheduler::{MOST_ROWS, Snapshot, WorkspaceCosts, largest};
use crate::sequence::Sequence;
use crate::speculation::{self, Context, DraftBudget, Speculator};
use crate::validate::RESERVED_TOKENS;

/// Idle KV blocks make way for the drafting of this many nodes.
const EXPECTED_NODES: usize = 256;

impl<B: Backend> Worker<B> {
    pub(super) fn snapshot(&self) -> Snapshot<'_> {
        let snapshot = self.memory.snapshot(&self.requests.running);
        Snapshot { draft_wanted_bytes: self.draft_wanted_bytes(), ..snapshot }
    }

    fn draft_wanted_bytes(&self) -> u64 {
        let running = &self.requests.running;
        let lengths = running.iter().filter(|it| it.job.max_tokens > 2).map(|it| it.tokens.len());
        let wanted =
            self.speculator.as_ref().map_or(0, |speculator| speculator.cache_bytes(lengths));
        wanted.saturating_sub(running.iter().map(|it| it.drafting.cache_bytes()).sum())
    }

    /// Gives every open-ended answer memory for at least one more token, or term. Where there is none, the
    /// youngest are preempted, and in the end fail.
    pub(super) fn extend_outputs(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.requests.running.get_mut(index) {
            let left = sequence.job.reserved_tokens - sequence.generated();
            // Extending early keeps draft trees at their full depth.
            let is_due = sequence.job.reserved_tokens < sequence.job.max_tokens
                && left < RESERVED_TOKENS / 2;
            if !is_due || self.memory.extend_output(sequence) || sequence.has_output_room() {
                index += 1;
                continue;
            }
            self.shrink();
            if self.memory.extend_output(&mut self.requests.running[index]) {
                index += 1;
            } else if self.requests.running.len() > 1 {
                self.requests.preempt_youngest();
            } else {
                let budget = Bytes(self.shared.ledger.limit());
                let cause = format!("the answer has outgrown the {budget} memory budget");
                self.requests.sort();
                match self.requests.paused.pop() {
                    Some(youngest) => youngest.sequence.sender.fail(Failure::Memory(cause)),
                    None => self.fail_running(&Failure::Memory(cause)),
                }
            }
        }
    }

    /// Gives every sequence a KV slot for one row. Where memory and disk cannot, the youngest are
    /// preempted, and one that is left alone fails.
    pub(super) fn secure_one_row_each(&mut self) -> Result<()> {
        let (mut secured, mut has_shrunk) = (0, false);
        while let Some(sequence) = self.requests.running.get_mut(secured) {
            if sequence.kv.grow(sequence.next_slot())? {
                secured += 1;
            } else if !std::mem::replace(&mut has_shrunk, true) {
                self.shrink();
            } else if self.requests.running.len() > 1 {
                self.requests.preempt_youngest();
            } else {
                let cause = self.memory.pool.borrow().fault().map(|fault| format!(": {fault}"));
                self.fail_running(&Failure::Memory(format!(
                    "the request's KV cache has outgrown the {} memory budget{}",
                    Bytes(self.shared.working().limit()),
                    cause.unwrap_or_else(|| " and the spill quota".into()),
                )));
            }
        }
        self.memory.scratch.keep_batch_slots(self.requests.running.len());
        Ok(())
    }

    fn shrink(&mut self) {
        self.speculator.iter_mut().for_each(Speculator::release);
        self.memory.shrink(&mut self.requests.running);
    }

    /// The rows that prompts may have in a pass, beside so many that decode.
    pub(super) fn prompt_rows(&self, decoding: usize) -> usize {
        let read_bytes = self.memory.read_bytes();
        self.policy
            .prompt_rows(decoding, |rows| self.runner.cost_model.prompt_seconds(rows, read_bytes))
    }

    /// Decides every sequence's rows, drafts included, and allocates for them.
    pub(super) fn plan(&mut self) -> Result<()> {
        let snapshot = self.snapshot();
        let rows = snapshot.share_rows(self.prompt_rows(snapshot.decoding()));
        let (base, open_bytes) = (snapshot.capacity(&rows), snapshot.open_bytes(&rows));
        self.requests
            .running
            .iter_mut()
            .zip(rows)
            .for_each(|(sequence, rows)| sequence.rows = rows);

        let (mut searched, search_bytes) = self.schedule_searches(base, open_bytes);
        let mut nodes = self.draft(base.plus(searched), open_bytes + search_bytes)?;
        // The estimate of a node's memory is rough, other threads reserve too, and disks fill.
        while !self.allocate(base.plus(searched + nodes))? {
            if nodes == 0 && searched > 0 {
                searched = searched * 3 / 4;
                self.limit_searches(searched);
                continue;
            }
            if nodes == 0 {
                self.requests.running.iter_mut().for_each(|sequence| sequence.rows = 1);
                self.limit_searches(0);
                let is_allocated = self.allocate(Capacity::default())?;
                assert!(is_allocated, "every sequence has memory for one row");
                break;
            }
            nodes = nodes * 15 / 16;
            speculation::schedule(self.requests.running.iter_mut().map(|it| &mut it.tree), nodes);
        }
        let headroom = self.snapshot().headroom();
        for sequence in &mut self.requests.running {
            sequence.kv.prepare_snapshots(sequence.slots(), headroom)?;
        }
        self.memory.announce_yield(&self.requests.running);
        Ok(())
    }

    fn allocate(&mut self, needed: Capacity) -> Result<bool> {
        let draft_wanted_bytes = self.draft_wanted_bytes();
        self.memory.allocate(&mut self.requests.running, needed, draft_wanted_bytes)
    }

    /// Grows draft trees, and returns how many of their nodes are worth a row.
    fn draft(&mut self, base: Capacity, open_bytes: u64) -> Result<usize> {
        let Some(speculator) = &self.speculator else { return Ok(0) };
        let (snapshot, memory, running) = (self.snapshot(), &self.memory, &self.requests.running);
        // A tree's slots come first out of what is left of its sequence's last block.
        let decoding = running.iter().filter(|sequence| sequence.is_at_its_tip());
        let unfilled: usize = decoding.map(|it| it.slots().end.wrapping_neg() % PAGE_SLOTS).sum();
        let (budget, own_bytes, layout) =
            (snapshot.pass_budget(), speculator.node_bytes(), &self.shared.costs.kv);
        let most_nodes = largest(0, MOST_ROWS, |nodes| {
            let pages = KvLayout::pages(nodes.saturating_sub(unfilled)) as u64;
            let open =
                open_bytes + pages * layout.page_bytes() + nodes as u64 * layout.node_bytes();
            snapshot.fits(budget, base.plus(nodes), open, nodes as u64 * own_bytes)
        });
        let drafting = most_nodes.min(EXPECTED_NODES) as u64 * own_bytes + snapshot.headroom();
        memory.pool.borrow_mut().drop_idle_for(drafting);

        // Memory for nodes is taken from resident weights, which costs reads.
        let slot_bytes = layout.bytes_per_slot() + layout.node_bytes() + own_bytes;
        let bytes =
            |nodes: usize| memory.scratch.bytes(base.plus(nodes)) + nodes as u64 * slot_bytes;
        let node_bytes = (bytes(64) - bytes(0)) / 64;
        let for_weights = memory.bytes_for_weights(running).saturating_sub(bytes(0));
        let (weight_bytes, kv_bytes) = (memory.weight_bytes, memory.pool.borrow().streamed_bytes());
        let (cost_model, scratch) = self.runner.lend_to_draft();
        let byte_seconds = cost_model.byte_seconds(base.rows, for_weights >= weight_bytes);
        let seconds = |nodes: usize| {
            let resident = for_weights.saturating_sub(nodes as u64 * node_bytes);
            cost_model.seconds(base.rows + nodes, weight_bytes.saturating_sub(resident) + kv_bytes)
        };
        let budget = DraftBudget { most_nodes, seconds: &seconds, byte_seconds };
        let speculator = self.speculator.as_mut().expect("checked above");
        let running = &mut self.requests.running;
        let mut drafts: Vec<_> = running.iter_mut().map(Sequence::draft).collect();
        let took =
            speculator.draft(&mut drafts, &budget, Context { shared: &self.shared, scratch })?;
        let trees: Vec<_> = drafts.into_iter().map(|draft| draft.tree).collect();
        for (sequence, tree) in running.iter_mut().zip(trees) {
            sequence.tree = tree;
            if sequence.is_decoding() {
                sequence.stats.draft_seconds += took;
            }
        }
        Ok(running.iter().map(|sequence| sequence.tree.scheduled()).sum())
    }
}
