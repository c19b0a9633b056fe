//! What an engine is started with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::scheduler::Policy;
use queuellm_backend::Backend;
pub use queuellm_backend::KvType;
use queuellm_base::model_name::name_of_path;
pub use queuellm_cache::KvSettings;
use queuellm_grammar::Format;
pub use queuellm_io::IoChoice;
use queuellm_io::{PopularityFile, ReadPlan, StreamerSettings};
use queuellm_text::date::Date;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Mlx,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KernelChoice {
    /// The fastest that this CPU has.
    #[default]
    Auto,
    Avx512,
    Avx2,
    Neon,
    /// Plain Rust: the reference.
    Portable,
}

#[derive(Debug, Clone, Default)]
pub struct EngineSettings {
    /// The model as the user named it.
    pub model_name: String,
    /// What replies call it, if the user has chosen that.
    pub served_name: Option<String>,
    pub model: PathBuf,
    /// Other copies of the model.
    pub mirrors: Vec<PathBuf>,
    pub draft: Option<PathBuf>,
    pub no_speculation: bool,
    /// Verify this many draft tokens in each pass, instead of the number that measures best.
    pub draft_nodes: Option<usize>,
    pub memory: Option<u64>,
    pub backend: BackendChoice,
    pub gpu_memory: Option<u64>,
    pub wired_memory: bool,
    pub cpu_kernels: KernelChoice,
    pub kv_type: KvType,
    pub io: IoChoice,
    pub no_read_checks: bool,
    /// Bytes a second, from each copy.
    pub max_read_rate: Option<u64>,
    /// The most bytes that are read ahead of compute.
    pub read_ahead: Option<u64>,
    pub threads: Option<usize>,
    /// The most prompt tokens in one pass.
    pub prefill_chunk: Option<usize>,
    pub kv: KvSettings,
    /// A durable request's KV is saved once computing it again would take this long.
    pub checkpoint_seconds: u32,
    pub limits: Limits,
    /// Nobody waits for tokens as they come, so only throughput counts.
    pub is_offline: bool,
    /// What chat templates take for today, unless a request says. Unset, it is the day in UTC.
    pub date: Option<Date>,
    /// The grammars that the caller will load at once. A budget that cannot hold them is refused.
    pub grammars: Vec<(Format, Arc<str>)>,
    /// Memory that the caller needs for itself, such as a server's connections.
    pub caller_bytes: u64,
    /// One pass in this many gets `layer.load` and `layer.compute` spans. Zero means none.
    pub layer_span_every: u64,
}

impl EngineSettings {
    /// What replies call the model: an id as it is, but only the end of a path.
    pub(crate) fn name_in_replies(&self) -> String {
        match &self.served_name {
            Some(name) => name.clone(),
            None if self.model != Path::new(&self.model_name) => self.model_name.clone(),
            None if self.model.file_name().is_some() => name_of_path(&self.model),
            None => name_of_path(self.model.canonicalize().as_ref().unwrap_or(&self.model)),
        }
    }

    /// The cap on reads from all copies together.
    pub(crate) fn total_read_cap(&self) -> Option<u64> {
        self.max_read_rate.map(|each| each.saturating_mul(1 + self.mirrors.len() as u64))
    }

    pub(crate) fn streaming<B: Backend>(&self, backend: &B) -> StreamerSettings<B::Buffer> {
        StreamerSettings {
            allocator: backend.buffer_allocator(),
            read_ahead: self.read_ahead,
            device: backend.device_memory(),
            checks_reads: !self.no_read_checks,
        }
    }

    pub(crate) fn popularity_file(&self, fingerprint: &str) -> Option<PopularityFile> {
        Some(PopularityFile::new(self.kv.state_dir.as_ref()?, fingerprint))
    }

    pub(crate) fn policy<B: Backend>(&self, plan: &ReadPlan) -> Policy {
        Policy {
            max_batch: self.limits.max_batch,
            fills_max_batch: self.limits.fills_max_batch,
            is_offline: self.is_offline,
            prefill_chunk: self.prefill_chunk,
            tile_rows: B::TILE_ROWS,
            routed_share: plan.routed_share(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Requests that may wait for a place in a pass.
    pub queue_depth: usize,
    /// The most requests that share a pass.
    pub max_batch: usize,
    /// The user chose that, so the cost model does not narrow it.
    pub fills_max_batch: bool,
    /// `max_tokens` for any request that gives none. Unset, only plain completions have a default.
    pub default_max_tokens: Option<u32>,
    /// Text in a prompt, or in all the messages of a conversation.
    pub max_prompt_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queue_depth: usize::MAX,
            max_batch: 16_384,
            fills_max_batch: false,
            default_max_tokens: None,
            max_prompt_bytes: 2 << 20,
        }
    }
}
