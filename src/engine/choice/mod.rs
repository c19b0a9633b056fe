//! Opens the backend that the settings ask for, or the best one that works.

mod timing;

use std::rc::Rc;

use timing::Timing;

use super::device::DevicePlan;
use super::speculation::DraftModel;
use super::{BackendChoice, EngineSettings, KernelChoice};
use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_backend::cuda::Cuda;
#[cfg(mlx)]
use queuellm_backend::mlx::Mlx;
use queuellm_backend::{Backend, conformance};
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::machine::compute_cores;
use queuellm_base::memory::{GIB, system};
use queuellm_io::Streamer;
use queuellm_models::{ModelBuilder, ModelSpec};

/// In a smaller budget, a GPU's driver and its large bands would leave little or nothing.
const LEAST_MEMORY_FOR_GPU: u64 = GIB;
/// For the tokenizer, logits and requests, beside an integrated GPU's share.
const HOST_MARGIN: u64 = GIB / 4;
/// Metal's emulator is far slower than our own kernels, so only Metal counts as a GPU.
const HAS_METAL: bool = cfg!(all(mlx, target_os = "macos"));

pub enum Chosen {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
    #[cfg(mlx)]
    Mlx(Box<Mlx>),
}

/// A GPU that is fit for the model.
struct Gpu {
    chosen: Chosen,
    /// Its name, and what was found.
    report: String,
    is_checked: bool,
    is_slower: bool,
}

pub fn open_backend(settings: &EngineSettings) -> Result<Chosen> {
    let refusal = |name: &str, error| match error {
        Error::Input(cause) => bad_input!("cannot use the {name} backend: {cause}"),
        failure => failure,
    };
    let gpu = match settings.backend {
        BackendChoice::Cpu => None,
        BackendChoice::Auto => gpu_if_best(settings),
        BackendChoice::Cuda => Some(open_cuda(settings).map_err(|error| refusal("CUDA", error))?),
        BackendChoice::Mlx => Some(open_mlx(settings).map_err(|error| refusal("MLX", error))?),
    };
    let Some(Gpu { chosen, report, .. }) = gpu else { return open_cpu(settings).map(Chosen::Cpu) };
    tracing::info!("computing on {report}");
    Ok(chosen)
}

/// What `auto` makes of this machine's GPU for the model. None if there is plainly no GPU.
pub fn examine_gpu(settings: &EngineSettings) -> Option<Result<String>> {
    let verdict = |Gpu { report, is_checked, is_slower, .. }| match is_checked {
        true => {
            Ok(format!("{report}; so auto takes the {}", if is_slower { "CPU" } else { "GPU" }))
        }
        false => Err(bad_input!("{report} was not checked, since a run would be refused")),
    };
    let settings = EngineSettings { backend: BackendChoice::Auto, ..settings.clone() };
    absence().is_none().then(|| open_gpu(&settings).and_then(verdict))
}

pub fn open_cpu(settings: &EngineSettings) -> Result<Cpu> {
    let isa = match settings.cpu_kernels {
        KernelChoice::Auto => None,
        KernelChoice::Avx512 => Some(Isa::Avx512),
        KernelChoice::Avx2 => Some(Isa::Avx2),
        KernelChoice::Neon => Some(Isa::Neon),
        KernelChoice::Portable => Some(Isa::Portable),
    };
    Cpu::new(thread_count(settings), isa)
}

fn absence() -> Option<&'static str> {
    if HAS_METAL { None } else { Cuda::absence() }
}

/// A machine with no GPU is ordinary. One whose GPU goes unused gets a warning.
fn gpu_if_best(settings: &EngineSettings) -> Option<Gpu> {
    if let Some(absence) = absence() {
        tracing::info!("computing on the CPU: {absence}");
        return None;
    }
    match open_gpu(settings) {
        Ok(Gpu { report, is_slower: true, .. }) => {
            tracing::warn!("computing on the CPU, which is faster than {report}");
        }
        Ok(gpu) => return Some(gpu),
        Err(cause) => tracing::warn!("computing on the CPU: {cause}"),
    }
    None
}

fn open_gpu(settings: &EngineSettings) -> Result<Gpu> {
    match settings.memory {
        Some(..LEAST_MEMORY_FOR_GPU) => Err(bad_input!(
            "--memory is under 1GiB, so the GPU is used only with --backend {}",
            if HAS_METAL { "mlx" } else { "cuda" }
        )),
        _ if HAS_METAL => open_mlx(settings),
        _ => open_cuda(settings),
    }
}

fn open_cuda(settings: &EngineSettings) -> Result<Gpu> {
    let cuda = Cuda::open_within(settings.memory, settings.gpu_memory)?;
    examine(cuda.describe(), cuda, Chosen::Cuda, settings)
}

#[cfg(mlx)]
fn open_mlx(settings: &EngineSettings) -> Result<Gpu> {
    let mlx = Mlx::open_with(settings.wired_memory)?;
    examine(mlx.describe().to_owned(), mlx, Chosen::Mlx, settings)
}

#[cfg(not(mlx))]
fn open_mlx(_: &EngineSettings) -> Result<Gpu> {
    Err(bad_input!("{}", queuellm_backend::NO_MLX))
}

fn examine<B: Backend>(
    name: String,
    backend: B,
    choose: fn(Box<B>) -> Chosen,
    settings: &EngineSettings,
) -> Result<Gpu> {
    let backend = Rc::new(backend);
    let found = try_model(&backend, &name, settings)?;
    let (report, is_slower) = match found {
        Some((checks, Some(timing))) => {
            (format!("{name}: it passed {checks} checks; {timing}"), timing.prefers_cpu())
        }
        Some((checks, None)) => (format!("{name}: it passed {checks} checks"), false),
        None => (name, false),
    };
    let backend = Rc::into_inner(backend).expect("the models have been dropped");
    Ok(Gpu { chosen: choose(Box::new(backend)), report, is_checked: found.is_some(), is_slower })
}

/// Returns how many checks passed, and for `auto` a timing. None if the model or a budget is about to be
/// refused anyway.
fn try_model<B: Backend>(
    backend: &Rc<B>,
    name: &str,
    settings: &EngineSettings,
) -> Result<Option<(usize, Option<Timing>)>> {
    let (is_auto, kv_type) = (settings.backend == BackendChoice::Auto, settings.kv_type);
    let Ok((mut spec, _)) = ModelSpec::open(&settings.model) else { return Ok(None) };
    // Proposals change no answer, so neither a draft nor a head is checked.
    spec.take_draft_head();
    let target = ModelBuilder::exact(Rc::clone(backend), spec, kv_type);
    let draft = settings.draft.as_deref().filter(|_| !settings.no_speculation);
    let draft = draft.and_then(|path| ModelSpec::open(path).ok());
    let draft = draft.map(|(spec, _)| ModelBuilder::approximate(Rc::clone(backend), spec, kv_type));
    let may_decline = is_auto && settings.gpu_memory.is_none();
    match DevicePlan::new(&**backend, &target, draft.as_ref(), settings.kv.spill_quota()) {
        Ok(Some(DevicePlan { shared: Some((share, _)), .. })) if may_decline => {
            let host = system::baseline_bytes()
                + HOST_MARGIN
                + target.fixed_bytes()
                + Streamer::<B::Buffer>::reserved_bytes(&target.plan, 1 + settings.mirrors.len())
                + draft.as_ref().map_or(0, DraftModel::bytes);
            if share + host > settings.memory.unwrap_or_else(system::default_budget) {
                return Err(bad_input!("the share of {name} leaves too little of --memory"));
            }
        }
        Ok(_) => {}
        Err(cause) if may_decline => {
            return Err(bad_input!("{name} has too little memory free: {cause}"));
        }
        Err(_) => return Ok(None),
    }
    let checks = conformance::check_model(&**backend, &target.operations()).map_err(|finding| {
        // A device that has failed outright says why more plainly than the check that it broke.
        let finding = backend.finish().err().unwrap_or(finding);
        failed!("{name} failed its check against the reference ({finding}); run `queuellm doctor`")
    })?;
    let timing = is_auto.then(|| Timing::of(&**backend, &target, settings.kv.state_dir.as_deref()));
    Ok(Some((checks, timing.transpose()?)))
}

pub fn thread_count(settings: &EngineSettings) -> usize {
    settings.threads.unwrap_or_else(compute_cores)
}
