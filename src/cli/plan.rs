//! `queuellm plan`: what a model needs, and how long a job will take here.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgGroup, value_parser};
use serde::Serialize;

use super::batch::{self, InputOptions, span};
use super::grammar::GrammarFile;
use super::output::{self, figure, printable};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Bytes;
use queuellm_config::{EngineFlags, Settings};
use queuellm_engine::estimate::{
    Counter, DeviceDivision, Estimate, HeadEstimate, JobEstimate, Speed, Workload, estimate,
};
use queuellm_hub::Download;
use queuellm_hub::resolve_or_outline;
use queuellm_jobs::batch::FileWrites;
use queuellm_models::check_settings;
use queuellm_telemetry::{LogLevel, Telemetry};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(group(ArgGroup::new("answer").args(["output_tokens", "max_tokens"])))]
pub struct Args {
    /// The job is this input of `batch`, with every answer as long as its max_tokens, or 512
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["requests", "prompt_tokens", "output_tokens"])]
    input: Option<PathBuf>,

    /// Requests in the job [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), requires = "prompt_tokens")]
    requests: Option<u32>,

    /// Tokens in a request's prompt, on average
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), requires = "answer")]
    prompt_tokens: Option<u32>,

    /// Tokens in a request's answer, on average
    #[arg(long, value_name = "N", requires = "prompt_tokens")]
    output_tokens: Option<u32>,

    #[command(flatten)]
    options: InputOptions,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    engine: EngineFlags,
}

impl Args {
    /// The job that the counts describe, if they were given.
    fn workload(&self, counter: &Counter) -> Result<Option<Workload>> {
        let output_tokens = self.output_tokens.or(self.options.generation.max_tokens);
        let Some((prompt, output)) = self.prompt_tokens.zip(output_tokens) else {
            return Ok(None);
        };
        let (tokens, context) = (prompt as usize + output as usize, counter.context());
        if tokens > context {
            return Err(bad_input!(
                "--prompt-tokens and --output-tokens come to {tokens}, but the model's context is {context}"
            ));
        }
        let requests = u64::from(self.requests.unwrap_or(1));
        let [prompt_tokens, output_tokens] =
            [prompt, output].map(|each| requests * u64::from(each));
        let longest = [prompt as usize, output as usize];
        Ok(Some(Workload { requests, prompt_tokens, output_tokens, shared_tokens: 0, longest }))
    }
}

#[derive(Serialize)]
struct Report<'a> {
    model: &'a str,
    download: Option<&'a Download>,
    draft_download: Option<&'a Download>,
    #[serde(flatten)]
    estimate: Estimate,
    batch_files: Option<FileWrites>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let settings = Settings::load(&args.engine)?;
    let telemetry =
        Telemetry::start(settings.log_level.unwrap_or(LogLevel::Warn), settings.log_format)?;
    if args.input.is_none() {
        args.options.check_unused(args.prompt_tokens.is_some())?;
    }
    let grammar = args.options.read_grammar(&settings)?;
    let options = args.options.resolve(&settings, grammar.as_ref())?;
    let (mut outline, mut draft_outline) = (None, None);
    let mut engine = settings.engine_with(
        |model| resolve_or_outline(model, check_settings, &mut outline),
        |draft| resolve_or_outline(draft, check_settings, &mut draft_outline),
    )?;
    engine.is_offline = true;
    engine.caller_bytes = telemetry.memory_bytes();
    engine.grammars.extend(grammar.as_ref().map(GrammarFile::setting));
    let [download, draft_download] =
        [&outline, &draft_outline].map(|it| it.as_ref().map(|it| &it.download));
    let folder = download.map(|download| download.folder.as_path());
    let mut batch_files = None;
    let mut estimate = estimate(&engine, folder, |counter| {
        let Some(path) = &args.input else { return args.workload(counter) };
        let (workload, writes) = batch::workload(path, options, &settings, counter)?;
        batch_files = Some(writes);
        Ok(Some(workload))
    })?;
    if let Some((job, files)) = estimate.job.as_mut().zip(batch_files) {
        job.written_bytes += files.total();
    }
    let model = settings.model()?;
    let report = Report { model, download, draft_download, estimate, batch_files };
    output::write_report(&report, args.json, Report::write)?;
    Ok(ExitCode::SUCCESS)
}

impl Report<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Estimate { layers, context, numerics_id, io_mode, read_rate, job, .. } = &self.estimate;
        writeln!(
            out,
            "model    {}: {layers} layers, a context of {context}",
            printable(self.model)
        )?;
        match self.download {
            Some(download) => writeln!(out, "disk     {}", describe(download))?,
            None => writeln!(
                out,
                "disk     {} of weights, already here",
                Bytes(self.estimate.weight_bytes)
            )?,
        }
        if let Some(download) = self.draft_download {
            writeln!(out, "draft    {}", describe(download))?;
        }
        match &self.estimate.draft_head {
            Some(HeadEstimate::Used { weight_bytes, memory_bytes }) => writeln!(
                out,
                "head     a draft head of {}, which takes at least {} of memory while it is used",
                Bytes(*weight_bytes),
                Bytes(*memory_bytes)
            )?,
            Some(HeadEstimate::Unused { reason }) => {
                writeln!(out, "head     the draft head is not used: {}", printable(reason))?;
            }
            None => {}
        }
        let Estimate { budget_bytes, smallest_budget_bytes, kv_bytes_per_token, .. } =
            self.estimate;
        let smallest = smallest_budget_bytes >> 20;
        writeln!(
            out,
            "memory   {}; the smallest budget that works is {smallest}MiB",
            Bytes(budget_bytes)
        )?;
        write!(out, "KV       {} a token", Bytes(kv_bytes_per_token))?;
        let Estimate { long_kv_bytes_per_token, state_bytes, .. } = self.estimate;
        if long_kv_bytes_per_token < kv_bytes_per_token {
            write!(out, ", and {} once past the window", Bytes(long_kv_bytes_per_token))?;
        }
        if state_bytes > 0 {
            write!(out, "; {} of recurrent state for each request", Bytes(state_bytes))?;
        }
        writeln!(out)?;
        if let Some(is_known) = self.estimate.knows_routing {
            let routing = if is_known { "as in earlier runs" } else { "taken to be even" };
            writeln!(out, "experts  their popularity is {routing}")?;
        }
        for disk in &self.estimate.disks {
            let (bytes, rate) = (Bytes(disk.bytes), figure(disk.read_rate / 1e9));
            writeln!(out, "device   {rate} GB/s for {bytes}, with {}", printable(&disk.path))?;
        }
        writeln!(
            out,
            "machine  {numerics_id}; {io_mode} reads at {} GB/s\n",
            figure(read_rate / 1e9)
        )?;
        self.write_speeds(out)?;
        if let Some(job) = job {
            self.write_job(job, out)?;
        }
        super::plan_draft::write(self.estimate.draft.as_ref(), out)
    }

    fn write_job(&self, job: &JobEstimate, out: &mut dyn Write) -> io::Result<()> {
        let time = |seconds| span(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        let Workload { requests, prompt_tokens, output_tokens, shared_tokens, .. } = job.workload;
        write!(out, "\njob      requests: {requests}; prompt tokens: {prompt_tokens}")?;
        if shared_tokens > 0 {
            write!(out, " ({shared_tokens} shared)")?;
        }
        writeln!(out, "; output tokens: {output_tokens}")?;
        writeln!(out, "width    up to {} of them in a pass", job.width)?;
        writeln!(
            out,
            "time     about {} ({} for prompts): {} passes, which read {} GB",
            time(job.seconds),
            time(job.prompt_seconds),
            job.passes,
            figure(job.read_bytes as f64 / 1e9)
        )?;
        let kv = Bytes(job.written_bytes - self.batch_files.map_or(0, FileWrites::total));
        let Some(FileWrites { output_bytes, log_bytes, temporary_bytes }) = self.batch_files else {
            return writeln!(out, "writes   about {kv} of KV");
        };
        let [all, output, log, temporary] =
            [job.written_bytes, output_bytes, log_bytes, temporary_bytes].map(Bytes);
        writeln!(
            out,
            "writes   about {all}: {kv} of KV, {output} of output, {log} of journals, {temporary} of temporary files"
        )
    }

    fn write_speeds(&self, out: &mut dyn Write) -> io::Result<()> {
        let Estimate { alone, together, .. } = self.estimate;
        let columns = if together.requests > 1 { &[alone, together][..] } else { &[alone] };
        let mut row = |label: &str, cell: &dyn Fn(&Speed) -> String| {
            let cells: String =
                columns.iter().map(|speed| format!("{:>14}", cell(speed))).collect();
            writeln!(out, "{}", format!("{label:<32}{cells}").trim_end())
        };
        let heading =
            format!("requests of {} + {} tokens", alone.prompt_tokens, alone.output_tokens);
        row(&heading, &|speed| format!("{} at a time", speed.requests))?;
        row("  prompt tokens a second", &|speed| figure(speed.prompt_tokens_per_second))?;
        row("  output tokens a second", &|speed| figure(speed.output_tokens_per_second))?;
        row("  read for each output token", &|speed| {
            Bytes(speed.read_bytes_per_token).to_string()
        })?;
        row("  limited by", &|speed| {
            if speed.read_seconds > speed.compute_seconds { "the disk" } else { "compute" }.into()
        })?;
        if columns.iter().any(|speed| speed.spilled_bytes > 0) {
            row("  KV spilled to the disk", &|speed| Bytes(speed.spilled_bytes).to_string())?;
        }
        row("the budget while decoding", &|_| String::new())?;
        for (index, (label, _)) in alone.memory.parts().into_iter().enumerate() {
            let bytes = |speed: &Speed| speed.memory.parts()[index].1;
            if columns.iter().any(|speed| bytes(speed) > 0) {
                row(&format!("  {label}"), &|speed| Bytes(bytes(speed)).to_string())?;
            }
        }
        if alone.gpu_memory.is_some() {
            row("GPU memory", &|_| String::new())?;
            for (index, label) in ["activations", "KV cache", "weights"].into_iter().enumerate() {
                let part = |gpu: DeviceDivision| [gpu.activations, gpu.kv, gpu.weights][index];
                row(&format!("  {label}"), &|speed| {
                    Bytes(speed.gpu_memory.map_or(0, part)).to_string()
                })?;
            }
        }
        Ok(())
    }
}

fn describe(download: &Download) -> String {
    let Download { bytes, lacking_bytes, free_bytes, ref folder } = *download;
    let free = match free_bytes {
        Some(free) if free < lacking_bytes => {
            format!(", which has only {} free: NOT ENOUGH", Bytes(free))
        }
        Some(free) => format!(", which has {} free", Bytes(free)),
        None => String::new(),
    };
    format!("{}, with {} to download to {folder:?}{free}", Bytes(bytes), Bytes(lacking_bytes))
}
