//! A small resident model that reads tree nodes in batched steps.

use std::sync::Arc;
use std::time::Instant;

use super::DEEPEST;
use super::draft_cache::DraftCache;
use super::tree::{NodeId, ROOT};
use crate::EngineSettings;
use crate::cost_model::{Curve, memory_scan_seconds};
use crate::sequence::Sequence;
use crate::shared::{Mode, Shared};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::{Error, Result};
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_cache::Attending;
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
    pub cost: Curve,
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
        let affordable = (ledger.limit() / WINDOW_SHARE / builder.kv.bytes_per_slot()) as usize;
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

    /// Loads it if need be. False while its files are at fault: answers are the same without it.
    pub fn wake(&mut self) -> Result<bool> {
        match self.files.fault().map_or_else(|| self.load(), Err) {
            Err(Error::Storage(_)) => {
                self.loaded = None;
                self.memory.claim(0);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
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

    /// Called once a pass. Lends its memory to resident weights when idling has cost as much as a reload would.
    pub fn account(&mut self, was_useful: bool, byte_seconds: f64) {
        let cost = byte_seconds * self.memory.bytes() as f64;
        self.wasted_seconds = if was_useful { 0.0 } else { self.wasted_seconds + cost };
        if self.wasted_seconds > self.load_seconds && self.loaded.take().is_some() {
            self.memory.claim(0);
        }
    }

    /// The time before it could take a step.
    pub fn wake_seconds(&self) -> f64 {
        if self.loaded.is_some() { 0.0 } else { self.load_seconds }
    }

    pub fn slot_bytes(&self) -> u64 {
        self.builder.kv.bytes_per_slot()
    }

    /// Whether a node lies within this model's context.
    pub fn reaches(&self, sequence: &Sequence<B>, node: NodeId) -> bool {
        let context = self.builder.config.context;
        sequence.tokens.len().min(self.window) + sequence.tree.nodes[node].depth <= context
    }

    /// The tokens to skip, if a request needs a new window. It starts with room to grow, since moving
    /// it means reading it again.
    fn new_window(&self, sequence: &Sequence<B>) -> Option<usize> {
        let (cache, len) = (sequence.drafting.cache.as_ref(), sequence.tokens.len());
        let serves = cache.is_some_and(|cache| cache.seen(&sequence.tokens) <= self.window);
        (!serves).then(|| if len <= self.window { 0 } else { len - (3 * self.window).div_ceil(4) })
    }

    /// Tokens of the request that this model has yet to read.
    pub fn backlog(&self, sequence: &Sequence<B>) -> usize {
        let cache = sequence.drafting.cache.as_ref();
        let passed = || cache.map_or(0, |cache| cache.skipped + cache.kv.len());
        sequence.tokens.len() - self.new_window(sequence).unwrap_or_else(passed)
    }

    pub fn appetite(&self, running: &[Sequence<B>]) -> u64 {
        let bytes = |tokens: usize| self.builder.kv.bytes(tokens.min(self.window) + PAGE_SLOTS);
        let drafted = running.iter().filter(|sequence| sequence.job.max_tokens > 2);
        let wanted: u64 = drafted.map(|sequence| bytes(sequence.tokens.len())).sum();
        let held = running.iter().map(|sequence| sequence.drafting.cache_bytes()).sum();
        wanted.min(FAVOURED_WINDOWS * bytes(self.window)).saturating_sub(held)
    }

    /// Reads up to [`STEP`] nodes, ordered by sequence, and calls `expand` with the logits after
    /// each. A sequence whose cache the budget has no room for is marked and left out.
    pub fn step(
        &mut self,
        running: &mut [Sequence<B>],
        nodes: &[(usize, NodeId)],
        shared: &Shared,
        mut expand: impl FnMut(&mut Sequence<B>, NodeId, &[f32]),
    ) -> Result<()> {
        for &(sequence, _) in nodes {
            if let (Some(skipped), Some(loaded)) =
                (self.new_window(&running[sequence]), &self.loaded)
            {
                let Model { kv, .. } = loaded.model;
                let cache = DraftCache::new(loaded.model.backend(), kv, shared.working(), skipped);
                running[sequence].drafting.cache = Some(cache);
            }
        }
        let Some(loaded) = &mut self.loaded else { return Ok(()) };
        let (mut batch, mut batched) = (Batch::default(), Vec::new());
        for group in nodes.chunk_by(|a, b| a.0 == b.0) {
            let sequence = &mut running[group[0].0];
            if loaded.prepare(sequence, group.len(), shared)? {
                loaded.add_to_batch(sequence, group.iter().map(|&(_, node)| node), &mut batch);
                batched.extend_from_slice(group);
            } else {
                sequence.drafting.sits_out = true;
            }
        }
        if batched.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        let is_batched = |index: &usize| batched.iter().any(|&(sequence, _)| sequence == *index);
        let scheduled = running.iter_mut().enumerate().filter(|(index, _)| is_batched(index));
        let mut caches: Vec<_> =
            scheduled.filter_map(|(_, entry)| entry.drafting.cache.as_mut()).collect();
        let vocab = loaded.model.config.vocab;
        let logits = loaded.forward(&batch, &mut caches)?;
        for (&(sequence, node), logits) in batched.iter().zip(logits.chunks(vocab)) {
            expand(&mut running[sequence], node, logits);
        }
        self.cost.record(batch.tokens.len(), began.elapsed().as_secs_f64());
        Ok(())
    }
}

impl<B: Backend> Loaded<B> {
    /// Makes room for some nodes, and works off any long backlog. False if it cannot.
    fn prepare(
        &mut self,
        sequence: &mut Sequence<B>,
        nodes: usize,
        shared: &Shared,
    ) -> Result<bool> {
        let Sequence { drafting, tokens, sender, .. } = sequence;
        let Some(cache) = &mut drafting.cache else { return Ok(false) };
        if !cache.grow(cache.seen(tokens) + cache.parents.len() + nodes)? {
            return Ok(false);
        }
        while cache.seen(tokens) - cache.kv.len() > CATCH_UP_ROWS {
            if sender.is_abandoned() || shared.mode() == Mode::Stopped {
                return Ok(false);
            }
            let mut batch = Batch::default();
            batch.begin_sequence(cache.kv.len());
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
        sequence: &mut Sequence<B>,
        nodes: impl Iterator<Item = NodeId>,
        batch: &mut Batch,
    ) {
        let Sequence { drafting, tokens, tree, .. } = sequence;
        let Some(cache) = &mut drafting.cache else { return };
        batch.resume_tree(cache.kv.len(), std::mem::take(&mut cache.parents));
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
            let mut caches = Attending::new(&**model.backend(), model.kv, layer, pages);
            model.layer(layer, &mut caches, workspace)?;
        }
        for (cache, segment) in caches.iter_mut().zip(&batch.segments) {
            cache.kv.commit(segment.committed - cache.kv.len());
            cache.parents.clone_from(&segment.parents);
        }
        model.logits(batch, workspace)
    }
}
