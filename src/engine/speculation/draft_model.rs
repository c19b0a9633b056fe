//! A small resident model that reads tree nodes in batched steps.

use std::sync::Arc;
use std::time::Instant;

use super::draft_cache::DraftCache;
use super::proposer::{
    Context, DEEPEST, Draft, Expansion, ModelProposer, Proposer, StepCost, caches_of,
};
use super::tree::{NodeId, ROOT};
use crate::EngineSettings;
use crate::cost_model::{Curve, memory_scan_seconds};
use crate::shared::{Mode, Shared};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::{Error, Result};
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_cache::{LayerCaches, Slots};
use queuellm_io::WeightFiles;
use queuellm_models::{Batch, Capacity, Model, ModelBuilder, Workspace};
use queuellm_text::TokenId;

/// A step's rows: nodes, which want logits, and tokens that the draft has yet to catch up on.
pub const STEP: Capacity = Capacity { rows: 96, logit_rows: 32 };
/// Unread tokens that share a step with a root. More than that get steps of their own.
const CATCH_UP_ROWS: usize = STEP.rows / STEP.logit_rows;
/// The share of the budget that one request's window may fill, and the fewest tokens that it has.
const WINDOW_SHARE: u64 = 16;
const LEAST_WINDOW: usize = 256;
/// The windows for whose sake the target's KV is spilled. More of them need memory that is free.
const FAVOURED_WINDOWS: u64 = 2;

pub struct DraftModel<B: Backend> {
    builder: ModelBuilder<B>,
    pub files: Arc<WeightFiles>,
    /// Unset while the model is not worth the resident weights that it displaces.
    loaded: Option<Loaded<B>>,
    /// Promised for good, so that the model can always come back.
    memory: Reservation,
    /// The most tokens of a request that it sees.
    window: usize,
    is_on_device: bool,
    cost: Curve,
    load_seconds: f64,
    /// What holding the model has cost in reads since it was last worth a step.
    wasted_seconds: f64,
}

struct Loaded<B: Backend> {
    model: Model<B>,
    workspace: Workspace<B>,
}

impl<B: Backend> DraftModel<B> {
    /// Its memory, with the buffer that loading reads into.
    pub fn bytes(builder: &ModelBuilder<B>) -> u64 {
        let working = builder.workspace_bytes(STEP).max(builder.plan.buffer_len() as u64);
        builder.resident_bytes() + builder.fixed_bytes() + working
    }

    pub fn new(
        builder: ModelBuilder<B>,
        settings: &EngineSettings,
        ledger: &Ledger,
        is_on_device: bool,
        memory: Reservation,
    ) -> Result<Self> {
        let files =
            Arc::new(WeightFiles::of(&builder.checkpoint, settings.io, settings.max_read_rate)?);
        let cost = Curve::guess(memory_scan_seconds(builder.resident_bytes()));
        let context = builder.config.context;
        let affordable =
            (ledger.limit() / WINDOW_SHARE / builder.kv.bytes_per_slot().max(1)) as usize;
        let window = affordable.max(LEAST_WINDOW).min(context - DEEPEST.min(context / 4));
        let mut draft = Self {
            window,
            is_on_device,
            builder,
            files,
            loaded: None,
            memory,
            cost,
            load_seconds: 0.0,
            wasted_seconds: 0.0,
        };
        draft.load()?;
        Ok(draft)
    }

    fn load(&mut self) -> Result<()> {
        if self.loaded.is_none() {
            let began = Instant::now();
            self.memory.claim(self.memory.bytes());
            let mut weights = self.builder.load_resident(&self.files)?;
            if self.is_on_device {
                self.builder.copy_to_device(&mut weights)?;
            }
            let model = self.builder.build(&self.files, weights)?;
            let workspace = Workspace::new(&**model.backend(), model.widths, STEP)?;
            self.loaded = Some(Loaded { model, workspace });
            (self.load_seconds, self.wasted_seconds) = (began.elapsed().as_secs_f64(), 0.0);
        }
        Ok(())
    }

    /// The tokens to skip, if a request needs a new window. A window starts three quarters full, since
    /// moving it means reading it again.
    fn new_window(&self, draft: &Draft<'_>) -> Option<usize> {
        let (cache, len) = (draft.state.cache::<DraftCache<B>>(), draft.tokens.len());
        let serves = cache.is_some_and(|cache| cache.seen(draft.tokens) <= self.window);
        (!serves).then(|| if len <= self.window { 0 } else { len - (3 * self.window).div_ceil(4) })
    }
}

impl<B: Backend> Proposer for DraftModel<B> {
    /// Reads up to [`STEP`] nodes in one batch. A request whose cache the budget cannot hold is left out.
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        for expansion in expansions.iter() {
            let draft = &mut drafts[expansion.request];
            if let (Some(skipped), Some(Loaded { model, .. })) =
                (self.new_window(draft), &self.loaded)
            {
                let cache =
                    DraftCache::new(model.backend(), &model.kv, context.shared.working(), skipped);
                draft.state.cache = Some(Box::new(cache));
            }
        }
        let loaded = self.loaded.as_mut().expect("the model is prepared before each step");
        let (mut batch, mut batched) = (Batch::default(), Vec::new());
        for group in expansions.chunk_by(|a, b| a.request == b.request) {
            let draft = &mut drafts[group[0].request];
            if loaded.catch_up(draft, group.len(), context.shared)? {
                loaded.add_to_batch(draft, group.iter().map(|it| it.node), &mut batch);
                batched.push(group[0].request);
            }
        }
        expansions.retain(|expansion| batched.contains(&expansion.request));
        if expansions.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        let mut caches = caches_of(drafts, &batched);
        let vocab = loaded.model.config.vocab;
        let logits = loaded.forward(&batch, &mut caches)?;
        for (expansion, logits) in expansions.iter_mut().zip(logits.chunks(vocab)) {
            expansion.predict(&mut drafts[expansion.request], logits, context);
        }
        self.cost.record(batch.tokens.len(), began.elapsed().as_secs_f64());
        Ok(())
    }
}

impl<B: Backend> ModelProposer for DraftModel<B> {
    /// Loads the model if need be. False while its files are at fault.
    fn prepare(&mut self) -> Result<bool> {
        match self.files.fault().map_or_else(|| self.load(), Err) {
            Err(Error::Storage(_)) => {
                self.loaded = None;
                self.memory.claim(0);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn step_cost(&self) -> StepCost {
        let load_seconds = if self.loaded.is_some() { 0.0 } else { self.load_seconds };
        StepCost { load_seconds, most_nodes: STEP.logit_rows }
    }

    fn step_seconds(&self, nodes: usize) -> f64 {
        self.cost.seconds(nodes)
    }

    fn catch_up_seconds(&self, tokens: usize) -> f64 {
        self.cost.seconds(tokens + 1) - self.cost.seconds(1)
    }

    fn backlog(&self, draft: &Draft<'_>) -> usize {
        let cache = draft.state.cache::<DraftCache<B>>();
        let passed = || cache.map_or(0, |cache| cache.skipped + cache.kv.len());
        draft.tokens.len() - self.new_window(draft).unwrap_or_else(passed)
    }

    fn reaches(&self, draft: &Draft<'_>, node: NodeId) -> bool {
        let context = self.builder.config.context;
        draft.tokens.len().min(self.window) + draft.tree.nodes[node].depth <= context
    }

    /// Lends its memory to resident weights once idling has cost as much as a reload would.
    fn account(&mut self, was_useful: bool, byte_seconds: f64) {
        let cost = byte_seconds * self.memory.bytes() as f64;
        self.wasted_seconds = if was_useful { 0.0 } else { self.wasted_seconds + cost };
        if self.wasted_seconds > self.load_seconds && self.loaded.take().is_some() {
            self.memory.claim(0);
        }
    }

    /// Keeps the KV of the confirmed path, and drops that of the other nodes.
    fn observe(&mut self, Draft { tokens, state, tree, .. }: &mut Draft<'_>) {
        let Some(cache) = state.cache_mut::<DraftCache<B>>() else { return };
        // The last token is read again as the next root, since its logits were not saved.
        let most = (cache.seen(tokens) - 1).saturating_sub(cache.kv.len());
        cache.kv.commit_path(tree.confirmed().map_while(|node| node.draft_slot).take(most));
        let nodes = std::mem::take(&mut cache.parents).len();
        cache.shrink(Slots { end: cache.kv.len() + nodes, nodes });
    }

    fn node_bytes(&self) -> u64 {
        self.builder.kv.bytes_per_slot() + self.builder.kv.node_bytes()
    }

    fn cache_bytes(&self, lengths: &mut dyn Iterator<Item = usize>) -> u64 {
        let bytes =
            |tokens: usize| self.builder.kv.open_bytes(0, tokens.min(self.window) + PAGE_SLOTS);
        lengths.map(bytes).sum::<u64>().min(FAVOURED_WINDOWS * bytes(self.window))
    }
}

impl<B: Backend> Loaded<B> {
    /// Grows a request's cache for some nodes, and works off any long backlog. False if it cannot.
    fn catch_up(&mut self, draft: &mut Draft<'_>, nodes: usize, shared: &Shared) -> Result<bool> {
        let Draft { state, tokens, sender, .. } = draft;
        let Some(cache) = state.cache_mut::<DraftCache<B>>() else { return Ok(false) };
        let nodes = cache.parents.len() + nodes;
        if !cache.grow(Slots { end: cache.seen(tokens) + nodes, nodes })? {
            return Ok(false);
        }
        while cache.seen(tokens) - cache.kv.len() > CATCH_UP_ROWS {
            if sender.is_abandoned() || shared.mode() == Mode::Stopped {
                return Ok(false);
            }
            let mut batch = Batch::default();
            batch.begin_sequence(cache.kv.len());
            batch.recall(&tokens[cache.skipped..][..cache.kv.len()], &[]);
            let before_root = cache.seen(tokens) - 1 - cache.kv.len();
            for token in cache.unread(tokens).take(before_root.min(STEP.rows)) {
                batch.push_token(self.known(token), false);
            }
            self.forward(&batch, &mut [&mut *cache])?;
        }
        Ok(true)
    }

    fn add_to_batch(
        &self,
        draft: &mut Draft<'_>,
        nodes: impl Iterator<Item = NodeId>,
        batch: &mut Batch,
    ) {
        let Draft { state, tokens, tree, .. } = draft;
        let Some(cache) = state.cache_mut::<DraftCache<B>>() else { return };
        let mut stored_nodes = vec![0; cache.parents.len()];
        for node in &tree.nodes {
            let place = node.draft_slot.and_then(|slot| slot.checked_sub(cache.kv.len()));
            if let Some(token) = place.and_then(|place| stored_nodes.get_mut(place)) {
                *token = node.token;
            }
        }
        batch.resume_tree(cache.kv.len(), std::mem::take(&mut cache.parents));
        batch.recall(&tokens[cache.skipped..][..cache.kv.len()], &stored_nodes);
        for node in nodes {
            let slot = if node == ROOT {
                let root = cache.seen(tokens) - 1;
                for (position, token) in (cache.kv.len()..).zip(cache.unread(tokens)) {
                    batch.push_token(self.known(token), position == root);
                }
                root
            } else {
                let node = &tree.nodes[node];
                let parent_slot =
                    tree.nodes[node.parent].draft_slot.expect("parents are read first");
                batch.push_node(self.known(node.token), parent_slot, node.depth)
            };
            tree.nodes[node].draft_slot = Some(slot);
        }
    }

    /// The target's vocabulary may be padded further. A stand-in spoils only a guess.
    fn known(&self, token: TokenId) -> TokenId {
        if (token as usize) < self.model.config.vocab { token } else { 0 }
    }

    fn forward(&mut self, batch: &Batch, caches: &mut [&mut DraftCache<B>]) -> Result<&[f32]> {
        let Self { model, workspace } = self;
        model.begin(batch, workspace)?;
        for layer in 0..model.config.layers {
            let pages = batch.segments.iter().zip(caches.iter_mut().map(|cache| &mut cache.kv));
            let mut caches = LayerCaches::new(&**model.backend(), &model.kv, layer, pages);
            model.layer(layer, &mut caches, workspace)?;
        }
        for (cache, segment) in caches.iter_mut().zip(&batch.segments) {
            cache.kv.commit(segment.committed - cache.kv.len());
            cache.parents.clone_from(&segment.parents);
        }
        model.logits(batch, workspace)
    }
}
