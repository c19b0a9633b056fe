//! `queuellm doctor`: checks this machine's disk and backends, or a model's files, and prints a table for a bug report.

mod hashes;
mod model;
mod runs;
mod table;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueHint::{AnyPath, DirPath};
use tempfile::TempDir;

use runs::Runs;
use table::Table;

use super::{interrupt, output};
use queuellm_backend::conformance::every_check;
use queuellm_backend::cpu::Cpu;
use queuellm_backend::cuda::Cuda;
use queuellm_backend::{Backend, KvType};
use queuellm_base::disk;
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::machine;
use queuellm_base::memory::{Bytes, GIB, MIB, system};
use queuellm_config::{EngineFlags, Settings, parse_size};
use queuellm_engine::{BackendChoice, IoChoice};
use queuellm_io::{DiskShare, measure_disks};
use queuellm_models::random;

#[derive(clap::Args)]
pub struct Args {
    /// Check this model's files instead, against the hub's hashes or those of the first check
    #[arg(short, long, value_hint = AnyPath, conflicts_with_all = ["dir", "size", "backend"])]
    model: Option<String>,

    /// Another copy of that model, to check too. Repeatable
    #[arg(long, value_name = "PATH", value_hint = AnyPath, requires = "model")]
    mirror: Vec<String>,

    /// The state folder, where hashes are recorded [default: ~/.local/state/queuellm]
    #[arg(long, value_name = "DIR", value_hint = DirPath)]
    state_dir: Option<String>,

    /// A folder on the disk to measure, where a model is written and then removed [default: the state folder]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,

    /// The size of that model, from 1MiB to 4GiB
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = model_size)]
    size: u64,

    /// Check only this backend, and fail if it is missing [default: all that are present]
    #[arg(long, ignore_case = true, default_value = "auto", hide_default_value = true)]
    backend: BackendChoice,

    /// Print the findings as one JSON object, to attach to a bug report
    #[arg(long)]
    json: bool,
}

fn model_size(text: &str) -> Result<u64, &'static str> {
    let size = parse_size(text).filter(|size| (MIB..=4 * GIB).contains(size));
    size.ok_or("it must be from 1MiB to 4GiB, with its unit")
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let flags = EngineFlags::locating(None, args.state_dir.clone())
        .with_model(args.model.clone(), args.mirror.clone());
    let failures = match args.model {
        Some(_) => model::examine(&Settings::load(&flags)?, args.json)?,
        None => examine_machine(args, &flags)?,
    };
    if failures > 0 {
        output::note(format_args!("error: {failures} of the checks failed"));
    }
    Ok(ExitCode::from(u8::from(failures > 0)))
}

fn examine_machine(args: &Args, flags: &EngineFlags) -> Result<usize> {
    #[cfg(not(mlx))]
    if args.backend == BackendChoice::Mlx {
        return Err(bad_input!("{}", queuellm_backend::NO_MLX));
    }
    let parent = match &args.dir {
        Some(folder) => folder.clone(),
        None => Settings::load(flags)?.state_dir()?,
    };
    interrupt::defer();
    let outcome = scratch_folder(&parent, args.size).and_then(|folder| {
        let outcome = examine(args, folder.path());
        if let Err(cause) = folder.close() {
            output::note(format_args!("warning: cannot remove the scratch folder: {cause}"));
        }
        outcome
    });
    interrupt::deliver();
    outcome
}

/// Returns how many checks failed.
fn examine(args: &Args, folder: &Path) -> Result<usize> {
    let cores = machine::compute_cores();
    let mut doctor = Doctor { table: Table::begin(args.json)?, folder, model_bytes: args.size };
    let (version, budget) = (env!("CARGO_PKG_VERSION"), Bytes(system::default_budget()));
    let system = format!("{} {}", std::env::consts::OS, std::env::consts::ARCH);
    let detail = format!("queuellm {version}, {system}, a default budget of {budget}");
    doctor.table.note("system", "version", detail)?;

    let written = random::write(folder, args.size);
    let written = written.map_err(|cause| failed!("cannot write the model: {cause}"));
    let has_model = written.is_ok();
    doctor.add("disk", "read rate", || written.and_then(|()| measure_disk(folder)))?;
    if has_model && matches!(args.backend, BackendChoice::Auto | BackendChoice::Cpu) {
        let device =
            format!("{}, {cores} cores", machine::processor().as_deref().unwrap_or("a CPU"));
        doctor.backend(Cpu::new(cores, None)?, &device, &[])?;
    }
    if has_model && matches!(args.backend, BackendChoice::Auto | BackendChoice::Cuda) {
        doctor.cuda(args.backend == BackendChoice::Cuda)?;
    }
    #[cfg(mlx)]
    if has_model && matches!(args.backend, BackendChoice::Auto | BackendChoice::Mlx) {
        doctor.mlx()?;
    }
    doctor.table.end()
}

struct Doctor<'a> {
    table: Table,
    folder: &'a Path,
    model_bytes: u64,
}

impl Doctor<'_> {
    fn add(
        &mut self,
        part: &str,
        name: &str,
        check: impl FnOnce() -> Result<String>,
    ) -> Result<()> {
        let outcome = check();
        // Ctrl-C reaches a run too, whose end is then no finding.
        if interrupt::is_pending() {
            return Err(failed!("interrupted"));
        }
        self.table.add(part, name, outcome)
    }

    /// `streaming` are the options that keep weights from staying on the device.
    fn backend<B: Backend>(
        &mut self,
        backend: B,
        device: &str,
        streaming: &[OsString],
    ) -> Result<()> {
        let numerics_id = backend.numerics_id(KvType::default());
        self.table.note(B::NAME, "device", format_args!("{device}, {numerics_id}"))?;
        let mut checks = every_check::<B>();
        checks.sort_by_key(|check| check.group);
        for checks in checks.chunk_by(|a, b| a.group == b.group) {
            self.add(B::NAME, checks[0].group, || {
                checks.iter().try_for_each(|check| check.run(&backend))?;
                Ok(format!("{} checks against the reference", checks.len()))
            })?;
        }
        drop(backend);

        let runs = Runs { folder: self.folder, model_bytes: self.model_bytes, backend: B::NAME };
        let plain = runs.plain();
        let plain = || plain.as_ref().map_err(Clone::clone);
        self.add(B::NAME, "same answer", || runs.rescheduled(plain()?))?;
        self.add(B::NAME, "streamed run", || runs.streamed(plain()?, streaming))
    }

    #[cfg(mlx)]
    fn mlx(&mut self) -> Result<()> {
        match queuellm_backend::mlx::Mlx::open() {
            Ok(mlx) => {
                let budget = Bytes(mlx.default_budget());
                let device = format!("{}, a default budget of {budget}", mlx.describe());
                self.backend(mlx, &device, &[])
            }
            Err(error) => self.table.add("mlx", "device", Err(error)),
        }
    }

    fn cuda(&mut self, required: bool) -> Result<()> {
        match Cuda::open(None) {
            Ok(cuda) => {
                let gpu_memory = Cuda::SCRATCH_BYTES + 2 * MIB + self.model_bytes / 64;
                let device = cuda.describe();
                self.backend(cuda, &device, &[format!("--gpu-memory={gpu_memory}").into()])
            }
            Err(Error::Input(absent)) if !required => self.table.note("cuda", "device", absent),
            Err(error) => self.table.add("cuda", "device", Err(error)),
        }
    }
}

fn measure_disk(folder: &Path) -> Result<String> {
    let disks = measure_disks(&[folder.join(random::WEIGHTS)], IoChoice::Auto)?;
    Ok(disks.iter().map(describe_disk).collect())
}

fn describe_disk(DiskShare { bytes, read_rate, io_mode, .. }: &DiskShare) -> String {
    format!("{:.2} GB/s for {}, {io_mode} I/O", read_rate / 1e9, Bytes(*bytes))
}

/// A new folder on a disk that has `bytes` free. Its path is absolute, and so is no hub id or option.
fn scratch_folder(parent: &Path, bytes: u64) -> Result<TempDir> {
    let folder = fs::create_dir_all(parent)
        .and_then(|()| TempDir::with_prefix_in("doctor-", parent))
        .map_err(|cause| bad_input!("cannot write in {parent:?}: {cause}; give --dir"))?;
    match disk::free_bytes(parent) {
        Some(free) if free < bytes => Err(bad_input!(
            "{parent:?} has {} free, and the model takes {}; give --dir or a smaller --size",
            Bytes(free),
            Bytes(bytes)
        )),
        _ => Ok(folder),
    }
}
