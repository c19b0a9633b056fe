//! Measures a disk by streaming from it for a moment, as a pass would.

use std::io::Write;
use std::ops::DerefMut;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use tempfile::NamedTempFile;

use super::weight_cache::{extra_ring_bytes, ring_limit};
use super::{BandSource, IoChoice, ReadPlan, Streamer, StreamerSettings, WeightFiles};
use queuellm_base::disk;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{Ledger, MIB};
use queuellm_formats::{Tensor, WeightType};

/// More bands than any disk reads during a measurement.
const MOST_BANDS: usize = 1 << 14;
/// With so few, most would stay in the ring and not be read again.
const FEW_BANDS: usize = 32;
const SCRATCH_FILE_BYTES: u64 = 256 * MIB;

pub struct DiskBenchmark {
    files: Arc<WeightFiles>,
    plan: ReadPlan,
    pub mode: &'static str,
    _scratch_file: Option<NamedTempFile>,
}

impl DiskBenchmark {
    /// A model with experts is measured on those, out of order, since that is most of what it reads.
    pub fn of(files: WeightFiles, model: &ReadPlan) -> Self {
        let mut experts: Vec<_> =
            model.mixtures.iter().flat_map(|mixture| mixture.experts.clone()).collect();
        experts.sort_by_key(|bands| (bands.start as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let runs =
            experts.into_iter().chain(model.mixtures.is_empty().then_some(0..model.bands.len()));
        let mut plan = ReadPlan::new(model.band_bytes());
        plan.bands.extend(runs.flatten().take(MOST_BANDS).map(|band| model.bands[band]));
        plan.cycle = plan.bands.len();
        Self { mode: files.mode(), files: Arc::new(files), plan, _scratch_file: None }
    }

    /// For a model that is not downloaded yet: measures the disk of `folder` on a file of noise.
    pub fn on_scratch_file(folder: &Path, model: &ReadPlan, io: IoChoice) -> Result<Self> {
        let folder = folder.ancestors().find(|folder| folder.is_dir()).unwrap_or(folder);
        let rows = model.total_bytes().min(SCRATCH_FILE_BYTES).div_ceil(MIB) as usize;
        let file = write_noise(folder, rows).map_err(|cause| {
            failed!("cannot write a file in {folder:?} to measure its disk: {cause}; HF_HOME moves the cache")
        })?;
        let (mut plan, cols) = (ReadPlan::new(model.band_bytes()), MIB as usize / 4);
        plan.add(Tensor {
            file: 0,
            offset: 0,
            ty: WeightType::F32,
            rows,
            cols,
            factors: Default::default(),
        });
        let benchmark = Self::of(WeightFiles::open(&[file.path().to_owned()], io, None)?, &plan);
        Ok(Self { _scratch_file: Some(file), ..benchmark })
    }

    /// Whether there is so little to read that it is read just once, however long the work takes.
    pub fn is_small(&self) -> bool {
        self.plan.cycle <= FEW_BANDS
    }

    /// The bytes a second that arrive during `work`, and its result.
    pub fn read_while<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static, T>(
        &self,
        settings: StreamerSettings<Buffer>,
        work: impl FnOnce() -> T,
    ) -> Result<(f64, T)> {
        let (plan, done) = (&self.plan, AtomicBool::new(false));
        let most_ahead = (plan.buffer_len() * FEW_BANDS / 2) as u64;
        let read_ahead = settings.read_ahead.map(|bytes| bytes.min(most_ahead));
        let ledger = Ledger::new(extra_ring_bytes(plan, ring_limit(plan, read_ahead)));
        let (started, before) = (Instant::now(), self.files.bytes_read());
        let settings = StreamerSettings { read_ahead, ..settings };
        let streamer = Streamer::start(plan.clone(), Arc::clone(&self.files), ledger, settings)?;
        let read = || {
            let goes_on = |&turn: &usize| match self.is_small() {
                true => turn < plan.cycle,
                false => turn == 0 || !done.load(Relaxed),
            };
            let visit = |turn| streamer.visit(turn % plan.cycle, &mut |_, _| Ok(()));
            (0..).take_while(goes_on).try_for_each(visit)?;
            Ok((self.files.bytes_read() - before) as f64 / started.elapsed().as_secs_f64())
        };
        let (rate, outcome): (Result<f64>, T) = std::thread::scope(|scope| {
            let reader = scope.spawn(read);
            let outcome = work();
            done.store(true, Relaxed);
            (reader.join().unwrap_or_else(|_| Err(failed!("a reader died"))), outcome)
        });
        streamer.close();
        Ok((rate?, outcome))
    }
}

/// Some disks would compress a pattern.
fn write_noise(folder: &Path, mebibytes: usize) -> std::io::Result<NamedTempFile> {
    let (mut file, mut state) = (NamedTempFile::new_in(folder)?, 1u64);
    disk::keep_uncached(file.as_file());
    let mut noise = vec![[0; 8]; MIB as usize / 8];
    for _ in 0..mebibytes {
        noise.fill_with(|| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            state.to_le_bytes()
        });
        file.write_all(noise.as_flattened())?;
    }
    disk::settle(file.as_file()).map(|()| file)
}
