//! The flags of every command that starts an engine.

use std::path::PathBuf;

use clap::ValueHint::{AnyPath, DirPath};
use serde::Serialize;

use queuellm_engine::{BackendChoice, IoChoice, KernelChoice, KvType};
use queuellm_telemetry::{LogFormat, LogLevel};

const ENGINE: &str = "Engine";
const ADVANCED: &str = "Engine (advanced)";
const LOGS: &str = "Logs";

// Each field is named as its setting. Numbers stay text here, to be checked with the other sources.
#[derive(Debug, Clone, Default, Serialize, clap::Args)]
pub struct EngineFlags {
    /// A checkpoint folder, a GGUF file, or a Hugging Face id: owner/name[@REVISION][:QUANT]
    #[arg(short, long, value_hint = AnyPath, help_heading = ENGINE)]
    model: Option<String>,

    /// Another copy of the model, on another disk; each read goes to the copy that is quickest. Repeatable
    #[arg(long, value_name = "PATH", value_hint = AnyPath, help_heading = ENGINE)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mirror: Vec<String>,

    /// A small model with the same tokenizer, or a draft head (mtp-*.gguf): faster, with the same answer
    #[arg(long, value_name = "MODEL", value_hint = AnyPath, help_heading = ENGINE)]
    draft: Option<String>,

    /// No drafting of any kind: one token for each request in a pass
    #[arg(long, help_heading = ENGINE)]
    no_speculation: bool,

    /// The most memory the process may hold, as in 512MiB or 12GB [default: 3/4 of what is available]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = ENGINE)]
    memory: Option<String>,

    /// Where to compute [default: auto]
    #[arg(long, ignore_case = true, help_heading = ENGINE)]
    backend: Option<BackendChoice>,

    /// The most GPU memory to use, beside its driver's own [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = ENGINE)]
    gpu_memory: Option<String>,

    /// A cap on disk reads from each copy of the model, as in 300MB/s [default: none]
    #[arg(long, value_name = "RATE", allow_hyphen_values = true, help_heading = ENGINE)]
    max_read_rate: Option<String>,

    /// Compute threads [default: one for each core, less a Mac's efficiency cores]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ENGINE)]
    threads: Option<String>,

    /// Where grammars, journals, kept prefixes and spilled KV go [default: ~/.local/state/queuellm]
    #[arg(long, value_name = "DIR", value_hint = DirPath, help_heading = ENGINE)]
    state_dir: Option<String>,

    /// A folder on another disk for spilled KV [default: the state folder]
    #[arg(long, value_name = "DIR", value_hint = DirPath, help_heading = ENGINE)]
    spill_dir: Option<String>,

    /// The most KV to spill to the disk; 0 for none [default: half of the free space]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = ENGINE)]
    spill_quota: Option<String>,

    /// The most prompt state to keep on the disk for later runs; 0 for none [default: 32GiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = ENGINE)]
    prefix_quota: Option<String>,

    /// How long prompt state that no request asked to keep stays on the disk after its last use [default: 86400, a day]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ENGINE)]
    prefix_expiry_seconds: Option<String>,

    /// Share no prompt state between requests, in memory or on the disk
    #[arg(long, help_heading = ENGINE)]
    no_prefix_reuse: bool,

    /// Save a durable request's or a batch line's KV once computing it again would take this long [default: 60]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ADVANCED)]
    checkpoint_seconds: Option<String>,

    /// What a chat template takes for today [default: the day in UTC; for a batch, the day it began]
    #[arg(long, value_name = "YYYY-MM-DD", help_heading = ENGINE)]
    date: Option<String>,

    /// A TOML file of settings. A flag beats a QUEUELLM_* variable, which beats the file
    #[arg(long, value_name = "FILE", help_heading = ENGINE)]
    #[serde(skip)]
    pub(crate) config: Option<PathBuf>,

    /// How weights are read [default: auto]
    #[arg(long, value_name = "MODE", ignore_case = true, help_heading = ADVANCED)]
    io: Option<IoChoice>,

    /// Do not compare each read of weights with the first read of the same bytes
    #[arg(long, help_heading = ADVANCED)]
    no_read_checks: bool,

    /// On a Mac, keep memory wired for the GPU. It may be faster, but has been reported to panic macOS
    #[arg(long, help_heading = ADVANCED)]
    wired_memory: bool,

    /// The CPU's instruction set [default: auto]
    #[arg(long, value_name = "SET", ignore_case = true, help_heading = ADVANCED)]
    cpu_kernels: Option<KernelChoice>,

    /// How keys and values are stored; q8 nearly halves them, and changes answers slightly [default: f16]
    #[arg(long, value_name = "TYPE", ignore_case = true, help_heading = ADVANCED)]
    kv_type: Option<KvType>,

    /// The most that is read ahead of compute [default: 12 bands, 48MiB on the CPU; more with several disks]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help_heading = ADVANCED)]
    read_ahead: Option<String>,

    /// The most prompt tokens in one pass [default: from the memory plan]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ADVANCED)]
    prefill_chunk: Option<String>,

    /// Draft tokens to verify in each pass [default: the number that measures best]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ADVANCED)]
    draft_nodes: Option<String>,

    /// Requests that may wait for a place in a pass [default: as many as memory holds]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ADVANCED)]
    queue_depth: Option<String>,

    /// Requests that may share a pass [default: as many as raise throughput]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = ADVANCED)]
    max_batch: Option<String>,

    /// The least severe lines to log [default: info for serve, otherwise warn]
    #[arg(long, value_name = "LEVEL", ignore_case = true, help_heading = LOGS)]
    log_level: Option<LogLevel>,

    /// How to write logs on stderr [default: text]
    #[arg(long, value_name = "FORMAT", ignore_case = true, help_heading = LOGS)]
    log_format: Option<LogFormat>,
}

impl EngineFlags {
    /// For a command that starts no engine, and only has to find a server or its state.
    pub fn locating(config: Option<PathBuf>, state_dir: Option<String>) -> Self {
        Self { config, state_dir, ..Self::default() }
    }

    pub fn with_model(self, model: Option<String>, mirror: Vec<String>) -> Self {
        Self { model, mirror, ..self }
    }
}
