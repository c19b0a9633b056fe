//! The models, opened, and what they take from the budget before any request. The engine starts from
//! this, and so does an estimate of it.

use std::rc::Rc;

use super::EngineSettings;
use super::costs::{Mebibytes, RequestCosts, advice};
use super::device::DevicePlan;
use super::grammars::{GrammarGauge, Need};
use super::lookahead::SearchCosts;
use super::speculation::{DraftModel, HeadBudget};
use super::validate::{InputProcessor, Job};
use super::worker::SMALLEST;
use queuellm_backend::{Backend, KvType};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::{Bytes, MIB, system};
use queuellm_formats::Checkpoint;
use queuellm_io::{Mirrors, Streamer, read_ahead_for};
use queuellm_models::{DraftHeadBuilder, HeadFile, ModelBuilder, ModelSpec};
use queuellm_text::{TokenId, Tokenizer};

/// Stacks, and what the allocator holds back, beyond what is measured at the start.
const UNTRACKED_BYTES: u64 = 4 * MIB;
/// Sampling's copies of one row of logits, for each token of the vocabulary.
pub const SAMPLING_BYTES: u64 = 48;
/// What a tokenizer or a grammar may take in a budget that is exceeded already, so that the refusal
/// can name one that works.
const GAUGE_BYTES: u64 = 64 * MIB;
/// With no request known, the budget must hold one of this many tokens.
pub const TOKENS_TO_START: usize = 128;

pub struct MemoryProfile<B: Backend> {
    pub target: ModelBuilder<B>,
    pub mirrors: Vec<Checkpoint>,
    pub draft: Option<ModelBuilder<B>>,
    /// None if the checkpoint has no draft head, and otherwise the head or why it is not used.
    pub head: Option<Result<(DraftHeadBuilder<B>, HeadBudget), String>>,
    pub processor: InputProcessor,
    pub device: Option<DevicePlan>,
    pub costs: RequestCosts,
    pub budget: u64,
    pub fixed: FixedBytes,
}

/// The parts of [`RequestCosts::fixed`].
#[derive(Clone, Copy)]
pub struct FixedBytes {
    /// Code, stacks, the tokenizer, the norms, an integrated GPU's share, and whatever the caller asked for.
    pub process: u64,
    pub weight_buffers: u64,
    pub kv_buffers: u64,
    pub scratch: u64,
    pub draft: u64,
}

impl FixedBytes {
    fn total(self) -> u64 {
        self.process + self.weight_buffers + self.kv_buffers + self.scratch + self.draft
    }
}

impl<B: Backend> MemoryProfile<B> {
    pub fn new(backend: &Rc<B>, settings: &mut EngineSettings) -> Result<Self> {
        // The free space is looked at once, so that admission and the spill file agree.
        let spill_quota = *settings.kv.spill_quota.insert(settings.kv.spill_quota());
        // Before the model, so that two sets of headers are never in memory at once.
        let mirrors = Mirrors::open(&settings.mirrors)?;
        let draft_path = settings.draft.as_deref().filter(|_| !settings.no_speculation);
        let (head_file, head_text) = draft_path.and_then(HeadFile::open).unzip();
        let draft_path = draft_path.filter(|_| head_file.is_none());
        let (mut spec, text) = ModelSpec::open_with(&settings.model, head_file)?;
        let head = spec.take_draft_head().map(|head| match head {
            _ if settings.no_speculation => Err("speculation is off".to_owned()),
            _ if draft_path.is_some() => Err("the draft model takes its place".to_owned()),
            head => head.map_err(|error| error.to_string()),
        });
        let chat_formats = spec.chat_formats();
        let target = ModelBuilder::exact(Rc::clone(backend), spec, settings.kv_type);
        let budget = match settings.memory {
            Some(given) => backend.usable_budget(given),
            None => backend.default_budget(),
        };
        let mirrors = mirrors.of(&target.checkpoint)?;
        let (plan, files, copies) = (&target.plan, &target.checkpoint.files, 1 + mirrors.len());
        settings.read_ahead =
            settings.read_ahead.or_else(|| read_ahead_for(plan, files, copies, budget));
        let tokenizer = Tokenizer::load_within(text, &chat_formats, free_bytes(budget))?;
        let (config, sampling) = (&target.config, &target.checkpoint.sampling);
        let processor = InputProcessor {
            tokenizer,
            limits: settings.limits,
            defaults: sampling.clone(),
            date: settings.date,
            context: config.context,
            vocab: config.vocab,
        };
        let check = |text| processor.tokenizer.check_draft(text, free_bytes(budget));
        let has_head_file = head_text.map(check).transpose()?.is_some();
        let open_draft = |path| {
            let (spec, text) = ModelSpec::open(path)?;
            check(text)
                .map(|()| ModelBuilder::approximate(Rc::clone(backend), spec, settings.kv_type))
        };
        let draft = draft_path.map(open_draft).transpose()?;
        let build_head = |spec: Box<_>| DraftHeadBuilder::new(&target, *spec, settings.kv_type);
        let head = head.map(|head| head.map(build_head));
        let device = DevicePlan::new(&**backend, &target, draft.as_ref(), spill_quota)?;
        let shared = device.as_ref().and_then(|device| device.shared.as_ref());

        let measure = || FixedBytes {
            process: system::baseline_bytes()
                + UNTRACKED_BYTES
                + settings.caller_bytes
                + SAMPLING_BYTES * config.vocab as u64
                + target.fixed_bytes()
                + shared.map_or(0, |(bytes, _)| *bytes),
            weight_buffers: Streamer::<B::Buffer>::reserved_bytes(&target.plan, copies),
            kv_buffers: target.kv.buffer_bytes(),
            scratch: match device {
                Some(_) => target.host_bytes(SMALLEST),
                None => target.workspace_bytes(SMALLEST),
            },
            draft: draft.as_ref().map_or(0, DraftModel::bytes),
        };
        let mut fixed = measure();
        let free = budget.saturating_sub(fixed.total());
        let head = head.map(|head| head.and_then(|head| fit_head(head, free, device.is_some())));
        if let Some(Err(why)) = &head {
            // The tables of a head that was dropped were in the measured heap.
            fixed = measure();
            match has_head_file {
                true => tracing::warn!("the draft head is not used: {why}"),
                false => tracing::debug!("the draft head is not used: {why}"),
            }
        }
        let token_len = |token| processor.tokenizer.token_bytes(token as TokenId).len();
        let costs = RequestCosts {
            fixed: fixed.total(),
            kv: target.kv.clone(),
            spill_quota,
            stores_prefixes: settings.kv.stores_prefixes(),
            device_kv: device.as_ref().map(|device| device.kv_bytes),
            // A stray byte becomes a three-byte replacement character.
            longest_token_bytes: 2
                + (0..processor.tokenizer.vocab_size()).map(token_len).max().unwrap_or(1),
        };
        Ok(Self { target, mirrors, draft, head, processor, device, costs, budget, fixed })
    }

    /// Names the arithmetic, with whatever the model runs by in place of what its files say. So work
    /// that was stored without a correction is known for this model's, and for other numerics.
    pub fn numerics_id(&self, backend: &B, kv_type: KvType) -> String {
        let corrections =
            [self.target.config.correction.as_deref(), self.processor.tokenizer.correction()];
        corrections
            .into_iter()
            .flatten()
            .fold(backend.numerics_id(kv_type), |id, name| id + "+" + name)
    }

    pub fn grammar_gauge(&self) -> GrammarGauge {
        GrammarGauge::new(&self.processor.tokenizer, free_bytes(self.budget))
    }

    /// The smallest budget that works for a request, which takes `tokenizing` bytes to read, and for
    /// the grammars. A budget that is too small is refused with it.
    pub fn check_budget(
        &self,
        job: Option<&Job>,
        tokenizing: u64,
        grammars: Option<Need>,
    ) -> Result<Mebibytes> {
        let Self { ref costs, budget, .. } = *self;
        let (running, work) = match job {
            Some(job) => (costs.total(job), costs.describe(job)),
            None => {
                let tokens = TOKENS_TO_START.min(self.processor.context);
                let kv = costs.kv.least_resident_bytes(tokens, 0, costs.spill_quota);
                (
                    if costs.device_kv.is_some() { MIB } else { kv + MIB },
                    format!("a request of {tokens} tokens"),
                )
            }
        };
        // Loading the tokenizer may have taken more than anything later will.
        let loading = system::peak_resident_bytes().saturating_sub(costs.fixed);
        let Need { bytes: grammar_bytes, is_lower_bound } = grammars.unwrap_or_default();
        // The job does not have its grammar yet.
        let weighs = grammars.is_some() && job.is_none_or(|job| !job.params.plain_masking);
        let search = SearchCosts::of_terms(job.map_or(0, Job::top_logprobs));
        let search = search.bytes + u64::from(costs.device_kv.is_none()) * costs.search_kv(search);
        let running = running + u64::from(weighs) * search;
        let needed = (running.max(tokenizing) + grammar_bytes).max(loading);
        let smallest = costs.smallest_budget(needed);
        if costs.fixed + needed <= budget {
            return Ok(smallest);
        }
        // Otherwise the GPU's share would grow with the budget.
        let shared = self.device.as_ref().and_then(|device| device.shared.as_ref());
        let proviso = shared.map(|(_, share)| format!(", with --gpu-memory {share}"));
        Err(bad_input!(
            "the memory budget of {} is too small for this model{}{} and {work}; {}{}",
            Bytes(budget),
            if self.draft.is_some() { ", its draft" } else { "" },
            if grammars.is_some() { ", the grammar" } else { "" },
            advice(smallest, is_lower_bound),
            proviso.unwrap_or_default(),
        ))
    }
}

/// `free` is the budget less the fixed costs.
fn fit_head<B: Backend>(
    head: DraftHeadBuilder<B>,
    free: u64,
    is_on_device: bool,
) -> Result<(DraftHeadBuilder<B>, HeadBudget), String> {
    let budget = HeadBudget::new(&head, free, is_on_device);
    match budget.least_free_bytes().saturating_sub(free) {
        0 => Ok((head, budget)),
        lacking => Err(format!("it needs {} more of --memory", Mebibytes::holding(lacking))),
    }
}

fn free_bytes(budget: u64) -> u64 {
    match system::peak_resident_bytes() > budget {
        true => GAUGE_BYTES,
        false => budget.saturating_sub(system::resident_bytes()),
    }
}
