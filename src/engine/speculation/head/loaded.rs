//! A draft head while it is in memory: its workspace, and running steps in that.

use std::sync::Arc;
use std::time::Instant;

use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_cache::LayerCaches;
use queuellm_models::{Capacity, DraftHead, DraftHeadBuilder, Workspace};

use super::budget::{HeadBudget, SMALLEST_STEP, step_bytes};
use super::cache::HeadCache;
use super::step::Step;
use super::times::StepTimes;
use crate::speculation::proposer::{Context, Draft, Expansion, caches_of};

pub struct Loaded<B: Backend> {
    pub head: DraftHead<B>,
    workspace: Option<Workspace<B>>,
    capacity: Capacity,
    /// The most that a step has needed since the last pass.
    needed: Capacity,
    /// As [`step_bytes`] orders them.
    step_memory: [Reservation; 2],
    fixed_memory: [Reservation; 2],
}

impl<B: Backend> Loaded<B> {
    pub fn new(
        head: DraftHead<B>,
        fixed_memory: [Reservation; 2],
        [host, working]: [&Arc<Ledger>; 2],
    ) -> Self {
        let (capacity, needed) = Default::default();
        let step_memory = [working.empty(), host.empty()];
        Self { head, workspace: None, capacity, needed, step_memory, fixed_memory }
    }

    /// Grows the workspace towards `wanted`, as far as the budget allows. False if there is none.
    pub fn fit(
        &mut self,
        wanted: Capacity,
        builder: &DraftHeadBuilder<B>,
        HeadBudget { largest_step, is_on_device, .. }: HeadBudget,
    ) -> Result<bool> {
        let mut wanted = Capacity {
            rows: wanted.rows.next_power_of_two().min(largest_step.rows),
            logit_rows: wanted.logit_rows.next_power_of_two().min(largest_step.logit_rows),
        };
        self.needed = self.needed.union(wanted);
        loop {
            let capacity = wanted.union(self.capacity).union(SMALLEST_STEP);
            if capacity == self.capacity {
                return Ok(true);
            }
            let held = self.step_memory.each_ref().map(Reservation::bytes);
            let mut parts =
                self.step_memory.iter_mut().zip(step_bytes(builder, capacity, is_on_device));
            if parts.all(|(memory, bytes)| memory.resize(bytes).is_ok()) {
                (self.workspace, self.capacity) = (None, Capacity::default());
                let model = &self.head.model;
                self.workspace = Some(Workspace::new(&**model.backend(), model.widths, capacity)?);
                self.capacity = capacity;
                return Ok(true);
            }
            self.step_memory.iter_mut().zip(held).for_each(|(memory, held)| memory.shrink(held));
            if wanted == Capacity::default() {
                return Ok(false);
            }
            wanted = Capacity { rows: wanted.rows / 2, logit_rows: wanted.logit_rows / 2 };
        }
    }

    /// Frees a workspace that is far larger than any step has needed since the last call.
    pub fn trim(&mut self) {
        if self.capacity.rows > 4 * std::mem::take(&mut self.needed).union(SMALLEST_STEP).rows {
            self.free_workspace();
        }
    }

    pub fn free_workspace(&mut self) {
        (self.workspace, self.capacity) = (None, Capacity::default());
        self.step_memory.iter_mut().for_each(|memory| memory.shrink(0));
    }

    /// What it has reserved. Its resident weights only borrow.
    pub fn bytes(&self) -> u64 {
        self.step_memory.iter().chain(&self.fixed_memory).map(Reservation::bytes).sum()
    }

    /// Reads the nodes, in as many steps as their rows take.
    pub fn expand(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut [Expansion],
        context: &mut Context<'_>,
        times: &mut StepTimes,
    ) -> Result<()> {
        let (capacity, mut step) = (self.capacity, Step::default());
        step.states.reserve_exact(capacity.rows * self.head.state_width);
        while let Some(&Expansion { request, node, .. }) = expansions.get(step.expansions.end) {
            step.add::<B>(request, &mut drafts[request], node, capacity.rows);
            if step.batch.tokens.len() == capacity.rows
                || step.expansions.len() == capacity.logit_rows
                || step.expansions.end == expansions.len()
            {
                self.run(&step, drafts, expansions, context, times)?;
                step.clear();
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        Step { batch, states, requests, expansions: served }: &Step,
        drafts: &mut [Draft<'_>],
        expansions: &mut [Expansion],
        context: &mut Context<'_>,
        times: &mut StepTimes,
    ) -> Result<()> {
        let (head, model) = (&self.head, &self.head.model);
        let work = self.workspace.as_mut().expect("the workspace has been fitted");
        let compute_since =
            |began: Instant| began.elapsed().saturating_sub(head.bands.take_stall()).as_secs_f64();

        let began = Instant::now();
        let mut caches = caches_of::<HeadCache<B>>(drafts, requests);
        head.begin(batch, states, work)?;
        let pages = batch.segments.iter().zip(caches.iter_mut().map(|cache| &mut cache.kv));
        model.layer(0, &mut LayerCaches::new(&**model.backend(), &model.kv, 0, pages), work)?;
        for (cache, segment) in caches.iter_mut().zip(&batch.segments) {
            cache.kv.commit(segment.committed - cache.kv.len());
            cache.parents.clone_from(&segment.parents);
        }
        model.backend().finish()?;
        times.layer.record(batch.tokens.len(), compute_since(began));
        if served.is_empty() {
            return Ok(());
        }

        let (began, expansions) = (Instant::now(), &mut expansions[served.clone()]);
        let mut owners = expansions.iter().map(|expansion| expansion.request);
        model.read_states(&batch.logit_rows, work, &mut |state| {
            let cache = owners.next().and_then(|it| drafts[it].state.cache_mut::<HeadCache<B>>());
            cache.into_iter().for_each(|cache| cache.states.push(0, state));
        })?;
        let logits = model.logits(batch, work)?.chunks(model.config.vocab);
        for (expansion, logits) in expansions.iter_mut().zip(logits) {
            expansion.predict(&mut drafts[expansion.request], logits, context);
        }
        times.output.record(expansions.len(), compute_since(began));
        Ok(())
    }
}
