//! What a model needs, and how fast it will go here, without running it.
//!
//! Memory follows the engine's own profile and rules. Time comes from short trials of the disk and of
//! the kernels on the model's own shapes.

mod contention;
mod draft;
mod job;
mod preview;
mod simulator;
pub(crate) mod trial;

use std::cell::{Cell, OnceCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;

use super::choice::{Chosen, open_backend};
use super::grammars::{GrammarGauge, Need};
use super::profile::{MemoryProfile, TOKENS_TO_START};
use super::validate::{InputProcessor, Job};
use super::{EngineSettings, Prompt, Refusal, Request};
use contention::Contention;
pub use draft::{DraftEstimate, DraftGain};
pub use preview::preview;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::{Result, bad_input};
use queuellm_cache::common_prefix;
use queuellm_grammar::Format;
use queuellm_io::{DiskBenchmark, DiskShare, Routing, WeightFiles, measure_disks, spans_disks};
use queuellm_text::TokenId;
use simulator::Simulator;
use trial::{Bench, Trial};

/// A job's counts. The tokens are its totals.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Workload {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    /// The part of `prompt_tokens`, in whole pages, that repeats the start of another prompt.
    pub shared_tokens: u64,
    /// The prompt and output of the largest request.
    #[serde(skip)]
    pub longest: [usize; 2],
}

/// Counts tokens as the engine would, and notes what the job's grammars need.
pub struct Counter<'a> {
    processor: &'a InputProcessor,
    open_gauge: &'a dyn Fn() -> GrammarGauge,
    shares_prefixes: bool,
    gauge: OnceCell<GrammarGauge>,
    largest_grammar: Cell<Option<Need>>,
}

impl Counter<'_> {
    pub fn context(&self) -> usize {
        self.processor.context
    }

    /// A request's prompt, and its `max_tokens`. An answer with no limit counts as long as admission
    /// takes it to be.
    pub fn tokens(&self, request: Request) -> Result<(Arc<[TokenId]>, usize), Refusal> {
        self.job(request).map(|job| (job.prompt, job.reserved_tokens))
    }

    /// How many of a prompt's tokens a request can take from one with the prompt `earlier`.
    pub fn shared_tokens(&self, prompt: &[TokenId], earlier: &[TokenId]) -> usize {
        // Its last token is computed in any case, for the logits.
        let common = common_prefix(&prompt[..prompt.len().saturating_sub(1)], earlier);
        if self.shares_prefixes { common / PAGE_SLOTS * PAGE_SLOTS } else { 0 }
    }

    pub fn add_grammar(&self, format: Format, text: &str) {
        let need = self.gauge.get_or_init(self.open_gauge).need([(format, text)].into_iter());
        let both = self.largest_grammar.get().into_iter().chain([need]);
        self.largest_grammar.set(both.max_by_key(|need| need.bytes));
    }

    fn job(&self, request: Request) -> Result<Job, Refusal> {
        self.processor.tokenize(self.processor.check(request)?)
    }

    fn job_of(&self, prompt_tokens: usize, max_tokens: usize) -> Result<Job> {
        let mut request = Request::new(Prompt::Tokens(vec![0; prompt_tokens.max(1)]));
        request.params.max_tokens = Some(max_tokens as u32);
        self.job(request).map_err(|refusal| bad_input!("{refusal}"))
    }
}

#[derive(Serialize)]
pub struct Estimate {
    pub layers: usize,
    pub context: usize,
    /// The files of weights.
    pub weight_bytes: u64,
    pub budget_bytes: u64,
    pub smallest_budget_bytes: u64,
    pub kv_bytes_per_token: u64,
    /// The same once a sequence is longer than every window.
    pub long_kv_bytes_per_token: u64,
    /// A request's recurrent state.
    pub state_bytes: u64,
    /// None if the checkpoint has no draft head.
    pub draft_head: Option<HeadEstimate>,
    /// None unless a draft model or a draft head is used.
    pub draft: Option<DraftEstimate>,
    pub numerics_id: String,
    pub io_mode: &'static str,
    /// Bytes a second.
    pub read_rate: f64,
    /// Each copy's share of each disk, unless there is only one.
    pub disks: Vec<DiskShare>,
    /// Whether the experts' popularity is that of an earlier run, and not even. None for a dense model.
    pub knows_routing: Option<bool>,
    /// A request of the job's average size, on its own.
    pub alone: Speed,
    /// As many of them as share a pass.
    pub together: Speed,
    pub job: Option<JobEstimate>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadEstimate {
    Used {
        /// Its own weights, and the memory that it takes beside them while it is in use.
        weight_bytes: u64,
        memory_bytes: u64,
    },
    Unused {
        reason: String,
    },
}

#[derive(Clone, Copy, Serialize)]
pub struct Speed {
    pub requests: usize,
    /// Of each request.
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub prompt_tokens_per_second: f64,
    /// The rest describes a decoding pass, halfway through the output.
    pub output_tokens_per_second: f64,
    pub read_bytes_per_token: u64,
    pub compute_seconds: f64,
    pub read_seconds: f64,
    pub memory: Division,
    /// KV that is on the disk, and is read in every pass.
    pub spilled_bytes: u64,
    pub gpu_memory: Option<DeviceDivision>,
}

/// What a device holds beside its fixed costs.
#[derive(Clone, Copy, Serialize)]
pub struct DeviceDivision {
    pub activations: u64,
    pub kv: u64,
    pub weights: u64,
}

/// The parts add up to the budget.
#[derive(Clone, Copy, Serialize)]
pub struct Division {
    pub process: u64,
    pub draft: u64,
    pub activations: u64,
    pub requests: u64,
    pub kv: u64,
    pub read_buffers: u64,
    pub pinned_weights: u64,
    pub cached_experts: u64,
    pub unused: u64,
}

impl Division {
    pub fn parts(self) -> [(&'static str, u64); 9] {
        [
            ("program, tokenizer, norms", self.process),
            ("draft model", self.draft),
            ("activations", self.activations),
            ("requests", self.requests),
            ("KV cache", self.kv),
            ("read buffers", self.read_buffers),
            ("pinned weights", self.pinned_weights),
            ("cached experts", self.cached_experts),
            ("unused", self.unused),
        ]
    }
}

#[derive(Serialize)]
pub struct JobEstimate {
    #[serde(flatten)]
    pub workload: Workload,
    /// How many requests share a pass.
    pub width: usize,
    pub seconds: f64,
    /// The part of them that goes to prompts.
    pub prompt_seconds: f64,
    pub passes: u64,
    pub read_bytes: u64,
    /// Of KV, spilled or saved in checkpoints.
    pub written_bytes: u64,
}

/// `download_folder` is where the weights will be, if the model is only an outline. `workload` counts
/// the job, if there is one.
pub fn estimate(
    settings: &EngineSettings,
    download_folder: Option<&Path>,
    workload: impl FnOnce(&Counter) -> Result<Option<Workload>>,
) -> Result<Estimate> {
    match open_backend(settings)? {
        Chosen::Cpu(cpu) => on(cpu, settings.clone(), download_folder, workload),
        Chosen::Cuda(cuda) => on(*cuda, settings.clone(), download_folder, workload),
        #[cfg(mlx)]
        Chosen::Mlx(mlx) => on(*mlx, settings.clone(), download_folder, workload),
    }
}

fn on<B: Backend>(
    backend: B,
    mut settings: EngineSettings,
    download_folder: Option<&Path>,
    workload: impl FnOnce(&Counter) -> Result<Option<Workload>>,
) -> Result<Estimate> {
    let backend = Rc::new(backend);
    let profile = MemoryProfile::new(&backend, &mut settings)?;
    let (target, processor, open_gauge) =
        (&profile.target, &profile.processor, &|| profile.grammar_gauge());
    let mut counter = Counter {
        processor,
        open_gauge,
        shares_prefixes: !settings.kv.no_prefix_reuse,
        gauge: OnceCell::new(),
        largest_grammar: Cell::new(None),
    };
    settings.grammars.iter().for_each(|(format, text)| counter.add_grammar(*format, text));
    let workload = workload(&counter)?;
    counter.gauge.take();
    let (typical, longest) = match workload {
        Some(Workload { requests, prompt_tokens, output_tokens, longest, .. }) => {
            let [prompt, output] =
                [prompt_tokens, output_tokens].map(|all| (all / requests.max(1)) as usize);
            let longest = counter.job_of(longest[0], longest[1])?;
            (counter.job_of(prompt, output)?, Some(longest))
        }
        None => {
            let half = TOKENS_TO_START.min(counter.context()) / 2;
            (counter.job_of(half, half)?, None)
        }
    };
    let smallest = profile.check_budget(longest.as_ref(), 0, counter.largest_grammar.get())?;
    if let Some(shortfall) = longest.and_then(|job| profile.costs.device_shortfall(&job)) {
        return Err(bad_input!("{shortfall}"));
    }

    let disk = match download_folder {
        Some(folder) => DiskBenchmark::on_scratch_file(folder, &target.plan, settings.io)?,
        None => {
            // With the cap, copies that share a disk are measured as they would run.
            let cap = settings.max_read_rate.filter(|_| !profile.mirrors.is_empty());
            let files =
                WeightFiles::mirrored(&target.checkpoint, &profile.mirrors, settings.io, cap);
            DiskBenchmark::of(files?, &target.plan)
        }
    };
    let mut disks = Vec::new();
    if download_folder.is_none()
        && (!profile.mirrors.is_empty() || spans_disks(&target.checkpoint.files))
    {
        for copy in [&target.checkpoint].into_iter().chain(&profile.mirrors) {
            disks.extend(measure_disks(&copy.files, settings.io)?);
        }
    }
    let popularity = settings.popularity_file(&target.checkpoint.fingerprint);
    let shares = popularity.and_then(|file| file.read(&target.plan));
    let routing = shares.map(|shares| Routing::new(&target.plan, &shares));
    let free_bytes = profile.budget.saturating_sub(profile.costs.fixed);
    let mut bench = Bench::new(&*backend, target, free_bytes)?;
    let contention = Contention::measure(&*backend, &settings, &disk, &mut bench)?;
    let trial = Trial::run(bench, target)?;
    let shared = workload.map_or(0, |it| it.shared_tokens / it.requests.saturating_sub(1).max(1));
    let shared = (shared as usize).min(typical.prompt.len() - 1);
    let mut simulator = Simulator {
        profile: &profile,
        settings: &settings,
        trial,
        contention,
        job: typical,
        shared_tokens: shared / PAGE_SLOTS * PAGE_SLOTS,
        policy: settings.policy::<B>(&target.plan),
        weight_bytes: target.plan.cycle_bytes(),
        experts: target.plan.expert_traffic(),
        draft_bytes: profile.fixed.draft,
        routing: routing.as_ref(),
    };
    let requests = workload.map_or(u64::MAX, |workload| workload.requests);
    let head = profile.head.iter().flatten().map(|(head, _)| &head.model);
    let draft = profile.draft.iter().chain(head).next().map(|draft| {
        let bench = Bench::new(&*backend, draft, free_bytes + profile.fixed.draft)?;
        Trial::run(bench, draft).map(|trial| simulator.draft(&trial, requests))
    });
    let (draft, batch_size) = (draft.transpose()?, simulator.batch_size(requests));
    let file_bytes = |path| std::fs::metadata(path).map_or(0, |file| file.len());
    Ok(Estimate {
        layers: target.config.layers,
        context: counter.context(),
        weight_bytes: target.checkpoint.files.iter().map(file_bytes).sum(),
        budget_bytes: profile.budget,
        smallest_budget_bytes: smallest.bytes(),
        kv_bytes_per_token: target.kv.bytes_per_slot(),
        long_kv_bytes_per_token: target.kv.full_page_bytes() / PAGE_SLOTS as u64,
        state_bytes: target.kv.state_bytes(),
        draft_head: profile.head.as_ref().map(|head| match head {
            Ok((head, budget)) => HeadEstimate::Used {
                weight_bytes: head.plan.own.total_bytes(),
                memory_bytes: budget.least_bytes,
            },
            Err(reason) => HeadEstimate::Unused { reason: reason.clone() },
        }),
        draft,
        numerics_id: profile.numerics_id(&backend, settings.kv_type),
        io_mode: disk.mode,
        read_rate: simulator.contention.read_rate,
        disks,
        knows_routing: (!target.plan.mixtures.is_empty()).then_some(routing.is_some()),
        alone: simulator.speed(1),
        together: simulator.speed(batch_size),
        job: workload.map(|workload| simulator.job(workload, batch_size)),
    })
}
