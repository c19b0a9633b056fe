//! Opens the backend that the settings ask for, or the best one that works.

use super::{BackendChoice, EngineSettings, KernelChoice};
use crate::backend::conformance;
use crate::backend::cpu::{Cpu, Isa};
use crate::backend::cuda::Cuda;
use crate::error::{Error, Result, bad_input, failed};
use crate::machine::compute_cores;
use crate::memory::GIB;

/// In a smaller budget, a GPU's driver and its large bands would leave little or nothing.
const LEAST_MEMORY_FOR_GPU: u64 = GIB;

pub enum Chosen {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
}

pub fn open_backend(settings: &EngineSettings) -> Result<Chosen> {
    let cuda = match settings.backend {
        BackendChoice::Cpu => None,
        BackendChoice::Auto => cuda_if_sound(settings),
        BackendChoice::Cuda => Some(open_cuda(settings).map_err(|error| match error {
            Error::Input(cause) => bad_input!("cannot use the CUDA backend: {cause}"),
            failure => failure,
        })?),
        BackendChoice::Mlx => {
            return Err(bad_input!("this build has no MLX backend; use --backend cpu"));
        }
    };
    match cuda {
        Some(cuda) => Ok(Chosen::Cuda(Box::new(cuda))),
        None => open_cpu(settings).map(Chosen::Cpu),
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
    Cpu::new(settings.threads.unwrap_or_else(compute_cores), isa)
}

/// A machine with no GPU is ordinary. One whose GPU goes unused gets a warning.
fn cuda_if_sound(settings: &EngineSettings) -> Option<Cuda> {
    if let Some(absence) = Cuda::absence() {
        tracing::info!("computing on the CPU: {absence}");
        return None;
    }
    let opened = match settings.memory {
        Some(..LEAST_MEMORY_FOR_GPU) => {
            Err(bad_input!("--memory is under 1GiB, so the GPU is used only with --backend cuda"))
        }
        _ => open_cuda(settings),
    };
    opened.inspect_err(|cause| tracing::warn!("computing on the CPU: {cause}")).ok()
}

fn open_cuda(settings: &EngineSettings) -> Result<Cuda> {
    let cuda = Cuda::open(settings.gpu_memory)?;
    let name = cuda.describe();
    // A budget that cannot hold the check is refused later, with the smallest that the model needs.
    if settings.gpu_memory.is_none_or(|budget| budget > Cuda::SCRATCH_BYTES) {
        conformance::quick(&cuda).map_err(|finding| {
            failed!(
                "{name} failed its check against the reference ({finding}); run `queuellm doctor`"
            )
        })?;
    }
    tracing::info!("computing on {name}");
    Ok(cuda)
}
