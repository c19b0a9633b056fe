//! The checkpoint's own draft head: one more layer, which guesses from the target's last states.
//!
//! Nothing of it is in the fixed costs. It takes memory that is free when a step pays, and gives that
//! back when a request needs it.

mod budget;
mod cache;
mod loaded;
mod states;
mod step;
mod times;

use std::sync::Arc;
use std::time::Instant;

use queuellm_backend::{Backend, Segment};
use queuellm_base::error::{Error, Result};
use queuellm_base::memory::Ledger;
use queuellm_io::{Streamer, WeightFiles};
use queuellm_models::{Capacity, DraftHeadBuilder};

pub use self::budget::HeadBudget;
use self::cache::{HeadCache, opening_tokens};
use self::loaded::Loaded;
use self::times::StepTimes;
use super::proposer::{Context, Draft, Expansion, ModelProposer, Proposer, ReadStates, StepCost};
use super::tree::{NodeId, ROOT};
use crate::shared::Mode;

/// A head is idle after so many passes in which no step paid.
const IDLE_PASSES: usize = 8;

pub struct HeadProposer<B: Backend> {
    builder: DraftHeadBuilder<B>,
    budget: HeadBudget,
    files: Arc<WeightFiles>,
    target: Arc<Streamer<B::Buffer>>,
    /// The host's account, and that of activations and KV, which is another only on a device.
    host: Arc<Ledger>,
    working: Arc<Ledger>,
    loaded: Option<Loaded<B>>,
    times: StepTimes,
    load_seconds: f64,
    idle_passes: usize,
    /// What holding the head has cost in reads since it was last worth a step.
    wasted_seconds: f64,
}

impl<B: Backend> HeadProposer<B> {
    pub fn new(
        (builder, budget): (DraftHeadBuilder<B>, HeadBudget),
        files: Arc<WeightFiles>,
        target: &Arc<Streamer<B::Buffer>>,
        [host, working]: [&Arc<Ledger>; 2],
    ) -> Self {
        let times = StepTimes::guess(&builder, budget.largest_step.rows);
        Self {
            builder,
            budget,
            files,
            target: Arc::clone(target),
            host: Arc::clone(host),
            working: Arc::clone(working),
            loaded: None,
            times,
            load_seconds: 0.0,
            idle_passes: 0,
            wasted_seconds: 0.0,
        }
    }

    fn is_idle(&self) -> bool {
        self.idle_passes >= IDLE_PASSES
    }

    /// Leaves it unloaded if the budget has no room.
    fn load(&mut self) -> Result<()> {
        let vectors = if self.budget.is_on_device { self.builder.model.vector_bytes() } else { 0 };
        let reserved =
            [self.working.reserve(vectors), self.host.reserve(self.builder.fixed_bytes())];
        let [Ok(on_device), Ok(on_host)] = reserved else { return Ok(()) };
        let began = Instant::now();
        let head = self.builder.build(&self.files, &self.target)?;
        self.loaded = Some(Loaded::new(head, [on_device, on_host], [&self.host, &self.working]));
        self.load_seconds = began.elapsed().as_secs_f64() + self.times.dense_reads;
        self.wasted_seconds = 0.0;
        Ok(())
    }

    /// See [`Loaded::fit`].
    fn fit(&mut self, wanted: Capacity) -> Result<bool> {
        self.loaded.as_mut().map_or(Ok(false), |it| it.fit(wanted, &self.builder, self.budget))
    }

    /// Makes room in a request's cache for some of its nodes. False if the budget has none.
    fn grow(&self, draft: &mut Draft<'_>, nodes: usize) -> Result<bool> {
        let Some(cache) = draft.state.cache_mut::<HeadCache<B>>() else { return Ok(false) };
        if cache.has_read_root {
            return cache.grow(nodes);
        }
        if cache.kv.len() < self.budget.window && cache.grow(nodes)? {
            return Ok(true);
        }
        cache.forget(self.builder.backend(), &self.builder.model.kv);
        cache.grow(nodes)
    }
}

impl<B: Backend> Proposer for HeadProposer<B> {
    /// A request whose cache the budget cannot hold is left out, and all are if a read fails.
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let (mut served, mut rows) = (Vec::new(), 0);
        for group in expansions.chunk_by(|a, b| a.request == b.request) {
            let draft = &mut drafts[group[0].request];
            if !draft.sender.is_abandoned() && self.grow(draft, group.len())? {
                served.push(group[0].request);
                rows += self.backlog(draft).max(group.len());
            }
        }
        expansions.retain(|expansion| served.binary_search(&expansion.request).is_ok());
        if expansions.is_empty() || !self.fit(Capacity { rows, logit_rows: expansions.len() })? {
            expansions.clear();
            return Ok(());
        }
        let loaded = self.loaded.as_mut().expect("it has a workspace");
        match loaded.expand(drafts, expansions, context, &mut self.times) {
            Err(Error::Storage(_)) if context.shared.mode() != Mode::Stopped => {
                expansions.clear();
                served.into_iter().for_each(|request| drafts[request].state.drop_cache());
                loaded.head.bands.rewind();
                self.release();
                Ok(())
            }
            outcome => outcome,
        }
    }
}

impl<B: Backend> ModelProposer for HeadProposer<B> {
    /// Loads the head if need be. False while its files are at fault, or the budget has no room.
    fn prepare(&mut self) -> Result<bool> {
        if self.files.fault().is_some() || self.host.has_waiters() {
            self.release();
        } else if self.loaded.is_none() {
            self.load()
                .or_else(|it| if matches!(it, Error::Storage(_)) { Ok(()) } else { Err(it) })?;
        }
        self.fit(Capacity::default())
    }

    fn begin_round(&mut self) {
        self.times.forecast_reads(&self.builder, &self.target);
    }

    fn step_cost(&self) -> StepCost {
        let load_seconds = if self.loaded.is_some() { 0.0 } else { self.load_seconds };
        StepCost { load_seconds, most_nodes: self.budget.largest_step.logit_rows }
    }

    fn step_seconds(&self, nodes: usize) -> f64 {
        self.times.step_seconds(nodes)
    }

    fn catch_up_seconds(&self, tokens: usize) -> f64 {
        self.times.catch_up_seconds(tokens)
    }

    fn backlog(&self, draft: &Draft<'_>) -> usize {
        let cache = draft.state.cache::<HeadCache<B>>().filter(|cache| !cache.has_read_root);
        cache.map_or(0, |cache| cache.states.len())
    }

    fn reaches(&self, draft: &Draft<'_>, node: NodeId) -> bool {
        let Some(cache) = draft.state.cache::<HeadCache<B>>() else { return false };
        match node {
            ROOT => self.backlog(draft) > 0 && cache.next_position + 1 == draft.tokens.len(),
            _ => draft.tree.nodes[draft.tree.nodes[node].parent].draft_slot.is_some(),
        }
    }

    /// Gives its memory to the target's weights once idling has cost as much as a reload would.
    fn account(&mut self, was_useful: bool, byte_seconds: f64) {
        self.idle_passes = if was_useful { 0 } else { self.idle_passes + 1 };
        let Some(loaded) = &mut self.loaded else { return };
        let cost = byte_seconds * (loaded.bytes() + loaded.head.bands.resident_bytes()) as f64;
        self.wasted_seconds = if was_useful { 0.0 } else { self.wasted_seconds + cost };
        loaded.trim();
        if self.wasted_seconds > self.load_seconds || self.host.has_waiters() {
            self.release();
        }
    }

    fn observe(&mut self, draft: &mut Draft<'_>) {
        draft.state.cache_mut::<HeadCache<B>>().into_iter().for_each(HeadCache::drop_tree);
    }

    fn keep_states(
        &mut self,
        drafts: &mut [Draft<'_>],
        segments: &[Segment],
        read: &mut ReadStates<'_>,
    ) -> Result<()> {
        let most = self.budget.most_unread(drafts.len(), self.is_idle());
        let (opening, mut rows, mut owners) = (opening_tokens(most), Vec::new(), Vec::new());
        for (request, (draft, segment)) in drafts.iter_mut().zip(segments).enumerate() {
            // The last token needs no guess after it.
            if draft.generated().max(1) + 2 > draft.job.max_tokens {
                continue;
            }
            let cache = draft.state.cache::<HeadCache<B>>();
            let unseen = cache.map_or(0, |cache| cache.next_position)..draft.tokens.len() - 1;
            let plain = segment.rows.start..segment.rows.end - segment.parents.len();
            let confirmed = draft.tree.confirmed_rows().map(|row| plain.end - 1 + row);
            for (position, row) in (segment.first_slot..).zip(plain.clone().chain(confirmed)) {
                let is_wanted = position < opening || position + most - opening >= unseen.end;
                if is_wanted && unseen.contains(&position) {
                    rows.push(row);
                    owners.push((request, position));
                }
            }
        }
        let (builder, mut owners) = (&self.builder, owners.into_iter());
        read(&rows, &mut |state| {
            let Some((request, position)) = owners.next() else { return };
            let Draft { state: own, tokens, .. } = &mut drafts[request];
            own.cache.get_or_insert_with(|| {
                let (layout, ledgers) = (&builder.model.kv, [&self.host, &self.working]);
                Box::new(HeadCache::new(builder.backend(), layout, builder.state_width, ledgers))
            });
            let cache = own.cache_mut::<HeadCache<B>>().into_iter();
            cache.for_each(|cache| cache.keep(position, tokens[position + 1], state, most));
        })
    }

    fn rest(&mut self) {
        self.idle_passes = 0;
        self.loaded.iter_mut().for_each(Loaded::free_workspace);
    }

    fn optional_bytes(&self) -> u64 {
        self.loaded.as_ref().map_or(0, Loaded::bytes)
    }

    fn release(&mut self) {
        self.loaded.take().iter().for_each(|loaded| loaded.head.bands.close());
    }

    fn node_bytes(&self) -> u64 {
        self.budget.token_bytes + self.builder.model.kv.node_bytes()
    }

    /// With what the head lacks for its steps.
    fn cache_bytes(&self, lengths: &mut dyn Iterator<Item = usize>) -> u64 {
        if self.is_idle() {
            return 0;
        }
        let [caches, head] = self.budget.wanted_bytes(&self.builder, lengths);
        caches + head.saturating_sub(self.optional_bytes())
    }
}
