//! Times a GPU against the CPU on a model's commonest matrix.
//!
//! The result is kept in the state directory. The backend decides the bits, so a job that is started again
//! must not change backends because a timing came out differently.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::estimate::trial::{QUICK, activations, fill_with_weights};
use queuellm_backend::cpu::Cpu;
use queuellm_backend::{Backend, Band, KvType};
use queuellm_base::disk;
use queuellm_base::error::Result;
use queuellm_base::machine::compute_cores;
use queuellm_base::memory::Region;
use queuellm_formats::Tensor;
use queuellm_io::{Extents, Placing, ReadPlan};
use queuellm_models::ModelBuilder;

/// A step of decoding, and a short prompt or a batch.
const ROWS: [usize; 2] = [1, 128];
/// How many times as fast the CPU must be. A GPU gains on it with more rows and with longer contexts.
const CPU_HANDICAP: f64 = 1.25;
/// Bands take turns among so many bytes, so that they come from memory and not from a cache.
const COLD_BYTES: u64 = 64 << 20;

/// For products of both numbers of [`ROWS`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    gpu_seconds: f64,
    cpu_seconds: f64,
}

impl Timing {
    /// The kept one, or else a new one, which is then kept.
    pub fn of<B: Backend>(
        gpu: &B,
        model: &ModelBuilder<B>,
        state_dir: Option<&Path>,
    ) -> Result<Self> {
        let name =
            format!("{}-{}", model.checkpoint.fingerprint, gpu.numerics_id(KvType::default()));
        let path = state_dir.map(|folder| folder.join("timings").join(name.replace('/', "_")));
        let kept = path.as_ref().and_then(|path| std::fs::read(path).ok());
        if let Some(timing) = kept.and_then(|json| serde_json::from_slice(&json).ok()) {
            return Ok(timing);
        }
        let timing = Self::measure(gpu, model)?;
        if let Some(Err(cause)) = path.map(|path| timing.write(path)) {
            tracing::debug!("cannot keep the timing of the GPU: {cause}");
        }
        Ok(timing)
    }

    fn measure<B: Backend>(gpu: &B, model: &ModelBuilder<B>) -> Result<Self> {
        let (tensor, total) = (model.matrix_kinds()[0], model.plan.total_bytes());
        let room = gpu.device_memory().map_or(0, |memory| memory.ledger.limit());
        let share = (room as f64 / total as f64).min(1.0);
        let mut gpu_seconds = 0.0;
        for (share, is_on_device) in [(share, true), (1.0 - share, false)] {
            if share > 0.0 {
                gpu_seconds += share * seconds(gpu, tensor, total, is_on_device)?;
            }
        }
        // With every core, since `--threads` must not change the bits.
        let cpu_seconds = seconds(&Cpu::new(compute_cores(), None)?, tensor, total, false)?;
        Ok(Self { gpu_seconds, cpu_seconds })
    }

    fn write(self, path: PathBuf) -> std::io::Result<()> {
        disk::create_folder(path.parent().unwrap_or(&path))?;
        let draft = path.with_added_extension(std::process::id().to_string());
        disk::write_atomically(&path, &draft, |file| file.write(0, &serde_json::to_vec(&self)?))
            .map(drop)
    }

    pub fn prefers_cpu(self) -> bool {
        CPU_HANDICAP * self.cpu_seconds < self.gpu_seconds
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [gpu, cpu] = [self.gpu_seconds, self.cpu_seconds].map(|seconds| 1e3 * seconds);
        write!(f, "this model's commonest matrix took it {gpu:.2} ms, and the CPU {cpu:.2} ms")
    }
}

fn seconds<B: Backend>(backend: &B, tensor: Tensor, total: u64, is_on_device: bool) -> Result<f64> {
    let first_band = ReadPlan::new(B::BAND_BYTES).add(tensor).bands().next();
    let (height, cols) = (first_band.map_or(0, |(_, rows)| rows.len()), tensor.cols);
    let extents = Extents::of(tensor, 0..height);
    let len = Region::footprint(extents.buffer_len()) as usize;
    let count = (COLD_BYTES.min(total) as usize / len).max(1);
    let mut weights = backend.buffer_allocator()(count * len)?;
    fill_with_weights(&mut weights);
    let starts = Vec::from_iter((0..count).map(|index| index * len + extents.start()));
    if let Some(device) = backend.device_memory().filter(|_| is_on_device) {
        let parts = |&start: &usize| Band::new(&(), start, tensor, 0..height).parts(0..height);
        let parts = Vec::from_iter(starts.iter().flat_map(parts));
        weights =
            (device.copy)(&weights, &parts, Placing::Alone)?.map_or(weights, |(copy, _)| copy);
    }
    let (mut starts, mut sum) = (starts.into_iter().cycle(), 0.0);
    for rows in ROWS {
        let (mut operand, mut out) =
            (backend.new_operand(rows, cols)?, backend.new_rows(rows * height)?);
        backend.prepare(&activations(backend, rows, cols)?, tensor.ty, &mut operand);
        sum += QUICK.time(backend, &mut out, |out| {
            let band = Band::new(&weights, starts.next().unwrap_or_default(), tensor, 0..height);
            backend.product(&operand, band, height, out);
        })?;
    }
    Ok(sum * tensor.rows as f64 / height as f64)
}

#[test]
fn a_close_call_goes_to_the_gpu() {
    let prefers_cpu = |gpu_seconds| Timing { gpu_seconds, cpu_seconds: 1.0 }.prefers_cpu();
    assert_eq!([0.1, 1.2, 1.3].map(prefers_cpu), [false, false, true]);
}
