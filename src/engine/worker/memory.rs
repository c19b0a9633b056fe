//! Applies the scheduler's decisions to the ledger, the workspace and the KV pool.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_base::memory::{GIB, system};
use queuellm_cache::{EvictionCosts, Pool, Slots};
use queuellm_io::{ExpertTraffic, ReadPlan};
use queuellm_models::Capacity;

use super::workspace::Scratch;
use crate::cost_model::CostModel;
use crate::scheduler::{Candidate, KvState, Snapshot, WorkspaceCosts, batch_slots};
use crate::sequence::Sequence;
use crate::shared::Shared;
use crate::validate::RESERVED_TOKENS;

/// Memory that no weight wants still costs this share of its price, so that idle blocks go in the end.
const UNWANTED_RATE: f64 = 1.0 / 16.0;

/// What the running sequences can still give up for those that are admitted before the same pass.
pub struct Slack {
    /// The first so many hold no page beyond their next token's.
    shrunk: usize,
    /// The first so many may have draft caches, which take so many bytes.
    drafting: usize,
    pub draft_bytes: u64,
}

impl Slack {
    pub fn of<B: Backend>(running: &[Sequence<B>]) -> Self {
        let draft_bytes = running.iter().map(|it| it.drafting.cache_bytes()).sum();
        Self { shrunk: 0, drafting: running.len(), draft_bytes }
    }
}

pub struct MemoryManager<B: Backend> {
    shared: Arc<Shared>,
    pub pool: Rc<RefCell<Pool<B>>>,
    pub scratch: Scratch<B>,
    /// What a pass would read with no spare host memory.
    pub weight_bytes: u64,
    experts: ExpertTraffic,
}

impl<B: Backend> MemoryManager<B> {
    pub fn new(
        shared: Arc<Shared>,
        pool: Rc<RefCell<Pool<B>>>,
        scratch: Scratch<B>,
        plan: &ReadPlan,
    ) -> Self {
        let (weight_bytes, experts) = (plan.cycle_bytes(), plan.expert_traffic());
        Self { shared, pool, scratch, weight_bytes, experts }
    }

    /// The state of things, as if the draft model wanted nothing more.
    pub fn snapshot(&self, running: &[Sequence<B>]) -> Snapshot<'_> {
        let (shared, pool) = (&self.shared, self.pool.borrow());
        Snapshot {
            running: running.iter().map(Sequence::state).collect(),
            max_batch: shared.processor.limits.max_batch,
            budget: shared.ledger.limit(),
            free_bytes: shared
                .working()
                .available_beside(self.scratch.held_bytes() + pool.held_bytes()),
            is_on_device: shared.device.is_some(),
            workspace: &self.scratch,
            kv: KvState {
                layout: &shared.costs.kv,
                usage: pool.usage(),
                floor_bytes: pool.floor_bytes(),
                spilled_bytes: pool.streamed_bytes(),
            },
            weight_bytes: self.weight_bytes,
            experts: self.experts,
            draft_held_bytes: running.iter().map(|it| it.drafting.cache_bytes()).sum(),
            draft_wanted_bytes: 0,
        }
    }

    /// What a pass reads: weights and KV that are not resident.
    pub fn read_bytes(&self) -> u64 {
        self.weight_bytes.saturating_sub(self.shared.ledger.spare())
            + self.pool.borrow().streamed_bytes()
    }

    /// What weights could have if passes took no memory.
    pub fn bytes_for_weights(&self, running: &[Sequence<B>]) -> u64 {
        let unused = |Sequence { kv, .. }: &Sequence<B>| {
            kv.open().bytes() - kv.open().bytes_for(Slots::default())
        };
        self.shared.ledger.spare()
            + self.scratch.held_bytes()
            + running.iter().map(unused).sum::<u64>()
    }

    /// Gives a candidate a row of the workspace, promises it its least KV, and frees its host bytes
    /// if it can.
    pub fn add_batch_slot(
        &mut self,
        running: &mut [Sequence<B>],
        candidate: &Candidate,
        slack: &mut Slack,
    ) -> bool {
        let (slots, mut bytes) = (batch_slots(running.len() + 1), candidate.host_bytes);
        // On a device, only the host's part of the workspace is in their way.
        if self.shared.device.is_some()
            && std::mem::take(&mut bytes) > self.shared.ledger.available()
        {
            self.scratch.fit(slots, 0);
        }
        let floor = candidate.least_kv_bytes.max(self.pool.borrow().floor_bytes());
        let beside_workspace = bytes + floor.saturating_sub(self.pool.borrow().held_bytes());
        let workspace = self.scratch.bytes(slots);
        let is_short = |scratch: &Scratch<B>| workspace + beside_workspace > scratch.ceiling();
        if is_short(&self.scratch) {
            let unshrunk = std::mem::replace(&mut slack.shrunk, running.len())..;
            running[unshrunk].iter_mut().for_each(|it| it.kv.shrink(it.next_slot()));
            self.scratch.fit(slots, 0);
            let growth = (workspace + bytes).saturating_sub(self.scratch.held_bytes());
            self.pool.borrow_mut().make_room(0, growth);
        }
        // A request goes before the others' speculation.
        while slack.drafting > 0 && slack.draft_bytes > 0 && is_short(&self.scratch) {
            slack.drafting -= 1;
            let drafting = &mut running[slack.drafting].drafting;
            slack.draft_bytes -= drafting.cache_bytes();
            drafting.drop_cache();
        }
        let limit = self.scratch.ceiling().saturating_sub(beside_workspace);
        self.scratch.fit(slots, limit) && self.pool.borrow_mut().set_floor(floor)
    }

    /// Keeps promised only what the most demanding request needs to finish alone.
    pub fn set_floor<'a>(&mut self, admitted: impl Iterator<Item = &'a Sequence<B>>) {
        let floor = admitted.map(|sequence| self.shared.costs.least_kv(&sequence.job)).max();
        self.pool.borrow_mut().set_floor(floor.unwrap_or(0));
    }

    /// Reserves for an open-ended answer's next tokens. Reserving for the whole context at admission
    /// would leave room for few of them in a batch. False, with no change, if there is no memory.
    pub fn extend_output(&mut self, sequence: &mut Sequence<B>) -> bool {
        let (costs, ledger) = (&self.shared.costs, &self.shared.ledger);
        let (generated, job) = (sequence.generated(), &mut sequence.job);
        let (had_bytes, had_tokens) = (costs.running(job), job.reserved_tokens);
        job.reserved_tokens = job.max_tokens.min(generated + RESERVED_TOKENS);
        let own = costs.running(job) - had_bytes;
        let output =
            costs.queued(job) + costs.output_after(job, generated, sequence.output.text_bytes);
        let output = output.saturating_sub(sequence.sender.reserved_bytes());
        if self.shared.device.is_none() {
            self.pool.borrow_mut().make_room(0, own + output);
        }
        let [Ok(own), Ok(output)] = [own, output].map(|bytes| ledger.reserve(bytes)) else {
            job.reserved_tokens = had_tokens;
            return false;
        };
        sequence.memory.absorb(own);
        sequence.sender.pay_with(output);
        true
    }

    /// Frees all that a pass of one row for each sequence can do without.
    pub fn shrink(&mut self, running: &mut [Sequence<B>]) {
        self.scratch.keep_batch_slots(running.len());
        self.scratch.fit(Capacity::default(), 0);
        for sequence in running {
            sequence.lookahead.iter_mut().for_each(|search| search.trim());
            sequence.kv.shrink(sequence.next_slot());
            sequence.kv.release_followers();
            sequence.drafting.drop_cache();
        }
    }

    /// Sizes the workspace and the caches for the scheduled rows. False if they do not fit.
    pub fn allocate(
        &mut self,
        running: &mut [Sequence<B>],
        needed: Capacity,
        draft_wanted_bytes: u64,
    ) -> Result<bool> {
        let open = open_bytes(running, Sequence::slots);
        let snapshot = Snapshot { draft_wanted_bytes, ..self.snapshot(running) };
        let (limit, headroom) = (snapshot.pass_budget().beside(open), snapshot.headroom());
        let has_trees = running.iter().any(|it| it.tree.scheduled() > 0 || it.search_rows() > 1);
        if has_trees && self.scratch.bytes(needed) > limit {
            return Ok(false);
        }
        running.iter_mut().for_each(|sequence| sequence.kv.shrink(sequence.slots()));
        let more = open - running.iter().map(|it| it.kv.open().bytes()).sum::<u64>();
        let others = more + headroom;
        // A workspace that can shrink does so before any block is spilled.
        self.scratch.fit(needed, limit.min(self.scratch.ceiling().saturating_sub(others)));
        let growth = self.scratch.bytes(needed).saturating_sub(self.scratch.held_bytes());
        self.pool.borrow_mut().make_room(more, growth + headroom);
        let slack = self.scratch.held_bytes();
        Ok(grow_each(running)? && self.scratch.fit(needed, limit.min(slack)))
    }

    /// Evicts idle blocks that are no longer worth their memory, and takes spilled ones back into
    /// memory that no weight has a use for.
    pub fn rebalance(&mut self, cost_model: &CostModel, headroom: u64) -> Result<()> {
        let (spare, mut pool) = (self.shared.ledger.spare(), self.pool.borrow_mut());
        let unwanted = spare.saturating_sub(self.weight_bytes + self.weight_bytes / 8);
        let discount = if spare > self.weight_bytes { UNWANTED_RATE } else { 1.0 };
        let row_seconds = cost_model.compute.seconds(4 * PAGE_SLOTS) / (4 * PAGE_SLOTS) as f64;
        pool.expire();
        pool.age_idle_pages(EvictionCosts {
            byte_seconds: discount * cost_model.read_seconds(1),
            row_seconds,
        });
        // A little at a time, since no pass runs meanwhile.
        let available = unwanted.min(self.shared.working().available());
        pool.reload(available.saturating_sub(2 * headroom).min(GIB))
    }

    /// Tells callers that wait for memory how much they can have once this pass ends.
    pub fn announce_yield(&self, running: &[Sequence<B>]) {
        let bytes = self.scratch.optional_host_bytes().unwrap_or_else(|| {
            let pool = self.pool.borrow();
            let usage = pool.usage();
            // The next pass needs a slot beyond this one's rows, and none of its trees.
            let next = |it: &Sequence<B>| Slots::plain(it.kv.len() + it.rows + 1);
            let staying =
                (usage.resident + open_bytes(running, next)).saturating_sub(usage.spillable);
            let kv = pool.held_bytes().saturating_sub(pool.floor_bytes().max(staying));
            kv + self.scratch.held_bytes().saturating_sub(self.scratch.floor_bytes())
        });
        self.shared.ledger.set_yielding(bytes);
    }

    /// What an idle engine's blocks hold of the budget.
    pub fn idle_kv_bytes(&self) -> u64 {
        if self.shared.device.is_some() { 0 } else { self.pool.borrow().held_bytes() }
    }

    /// Gives back what passes took, once no request is left.
    pub fn release(&mut self) {
        self.shrink(&mut []);
        self.set_floor(std::iter::empty());
        let arrivals = self.snapshot(&[]).arrivals_bytes();
        let mut pool = self.pool.borrow_mut();
        pool.clear_fault();
        pool.make_room(0, arrivals);
        pool.tidy();
        drop(pool);
        self.shared.ledger.set_yielding(self.idle_kv_bytes());
        system::release_free_pages();
    }
}

/// What the sequences have open or will add, until each holds its `slots`.
fn open_bytes<B: Backend>(running: &[Sequence<B>], slots: impl Fn(&Sequence<B>) -> Slots) -> u64 {
    running.iter().map(|sequence| sequence.kv.open().bytes_for(slots(sequence))).sum()
}

fn grow_each<B: Backend>(running: &mut [Sequence<B>]) -> Result<bool> {
    for sequence in running {
        if !sequence.kv.grow(sequence.slots())? {
            return Ok(false);
        }
    }
    Ok(true)
}
