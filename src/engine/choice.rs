//! Opens the backend that the settings ask for, or the best one that works.

use super::{BackendChoice, EngineSettings, KernelChoice};
use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_backend::cuda::Cuda;
#[cfg(mlx)]
use queuellm_backend::mlx::Mlx;
use queuellm_backend::{Backend, conformance};
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::machine::compute_cores;
use queuellm_base::memory::GIB;

/// In a smaller budget, a GPU's driver and its large bands would leave little or nothing.
const LEAST_MEMORY_FOR_GPU: u64 = GIB;

pub enum Chosen {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
    #[cfg(mlx)]
    Mlx(Box<Mlx>),
}

pub fn open_backend(settings: &EngineSettings) -> Result<Chosen> {
    let refusal = |name: &str, error| match error {
        Error::Input(cause) => bad_input!("cannot use the {name} backend: {cause}"),
        failure => failure,
    };
    let cpu = || open_cpu(settings).map(Chosen::Cpu);
    match settings.backend {
        BackendChoice::Cpu => cpu(),
        BackendChoice::Auto => gpu_if_sound(settings).map_or_else(cpu, Ok),
        BackendChoice::Cuda => open_cuda(settings).map_err(|error| refusal("CUDA", error)),
        BackendChoice::Mlx => open_mlx().map_err(|error| refusal("MLX", error)),
    }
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

/// A machine with no GPU is ordinary. One whose GPU goes unused gets a warning. MLX's CPU device is
/// far slower than our own kernels, so only Metal counts.
fn gpu_if_sound(settings: &EngineSettings) -> Option<Chosen> {
    let has_metal = cfg!(all(mlx, target_os = "macos"));
    if !has_metal && let Some(absence) = Cuda::absence() {
        tracing::info!("computing on the CPU: {absence}");
        return None;
    }
    let opened = match settings.memory {
        Some(..LEAST_MEMORY_FOR_GPU) => Err(bad_input!(
            "--memory is under 1GiB, so the GPU is used only with --backend {}",
            if has_metal { "mlx" } else { "cuda" }
        )),
        _ if has_metal => open_mlx(),
        _ => open_cuda(settings),
    };
    opened.inspect_err(|cause| tracing::warn!("computing on the CPU: {cause}")).ok()
}

fn open_cuda(settings: &EngineSettings) -> Result<Chosen> {
    let cuda = Cuda::open(settings.gpu_memory)?;
    let name = cuda.describe();
    // A budget that cannot hold the check is refused later, with the smallest that the model needs.
    if settings.gpu_memory.is_none_or(|budget| budget > Cuda::SCRATCH_BYTES) {
        check(&cuda, &name)?;
    }
    tracing::info!("computing on {name}");
    Ok(Chosen::Cuda(Box::new(cuda)))
}

#[cfg(mlx)]
fn open_mlx() -> Result<Chosen> {
    let mlx = Mlx::open()?;
    check(&mlx, mlx.describe())?;
    tracing::info!("computing on {}", mlx.describe());
    Ok(Chosen::Mlx(Box::new(mlx)))
}

#[cfg(not(mlx))]
fn open_mlx() -> Result<Chosen> {
    Err(bad_input!("{}", queuellm_backend::NO_MLX))
}

fn check(backend: &impl Backend, name: &str) -> Result<()> {
    conformance::quick(backend).map_err(|finding| {
        failed!("{name} failed its check against the reference ({finding}); run `queuellm doctor`")
    })
}

pub fn thread_count(settings: &EngineSettings) -> usize {
    settings.threads.unwrap_or_else(compute_cores)
}
