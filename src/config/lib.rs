//! Settings: a flag beats a `QUEUELLM_*` variable, which beats the TOML file.

mod checks;
mod flags;
mod server;
mod sources;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use figment::Figment;
use figment::value::Value;
use serde::Deserialize;

pub use checks::PULL_CHECKS;
pub use flags::EngineFlags;
pub use server::Token;
pub use server::{Address, FreeText, ServerFlags, ServerSettings};
pub use values::parse_size;
use values::{choice, count, quota, rate, size, switch, text};

use queuellm_base::disk::in_use;
use queuellm_base::error::{Result, bad_input};
use queuellm_engine::{
    BackendChoice, EngineSettings, IoChoice, KernelChoice, KvSettings, KvType, Limits,
};
use queuellm_telemetry::{LogFormat, LogLevel};
use queuellm_text::date::Date;

/// `config/queuellm.toml` says what each key means.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "text")]
    model: Option<String>,
    #[serde(deserialize_with = "values::paths")]
    pub mirror: Vec<PathBuf>,
    #[serde(deserialize_with = "text")]
    draft: Option<String>,
    #[serde(deserialize_with = "switch")]
    no_speculation: bool,
    #[serde(deserialize_with = "size")]
    memory: Option<u64>,
    #[serde(deserialize_with = "choice")]
    backend: BackendChoice,
    #[serde(deserialize_with = "size")]
    gpu_memory: Option<u64>,
    wired_memory: bool,
    #[serde(deserialize_with = "rate")]
    max_read_rate: Option<u64>,
    #[serde(deserialize_with = "count::<_, _, 1, 1024>")]
    threads: Option<usize>,
    #[serde(deserialize_with = "text")]
    state_dir: Option<PathBuf>,
    #[serde(deserialize_with = "text")]
    spill_dir: Option<PathBuf>,
    #[serde(deserialize_with = "quota")]
    spill_quota: Option<u64>,
    #[serde(deserialize_with = "quota")]
    prefix_quota: Option<u64>,
    #[serde(deserialize_with = "count::<_, _, 0, 315_360_000>")]
    prefix_expiry_seconds: Option<usize>,
    #[serde(deserialize_with = "switch")]
    no_prefix_reuse: bool,
    #[serde(deserialize_with = "values::count_u32::<_, 2_592_000>")]
    checkpoint_seconds: u32,
    #[serde(deserialize_with = "values::day")]
    pub date: Option<Date>,

    #[serde(deserialize_with = "choice")]
    io: IoChoice,
    #[serde(deserialize_with = "switch")]
    no_read_checks: bool,
    #[serde(deserialize_with = "choice")]
    cpu_kernels: KernelChoice,
    #[serde(deserialize_with = "choice")]
    kv_type: KvType,
    #[serde(deserialize_with = "size")]
    read_ahead: Option<u64>,
    #[serde(deserialize_with = "count::<_, _, 1, 65_536>")]
    prefill_chunk: Option<usize>,
    #[serde(deserialize_with = "count::<_, _, 0, 4096>")]
    draft_nodes: Option<usize>,

    #[serde(deserialize_with = "count::<_, _, 1, 1_000_000>")]
    pub queue_depth: Option<usize>,
    #[serde(deserialize_with = "count::<_, _, 1, 65_536>")]
    max_batch: Option<usize>,
    #[serde(deserialize_with = "count::<_, _, 1, 100_000_000>")]
    default_max_tokens: Option<usize>,
    #[serde(deserialize_with = "size")]
    max_prompt_bytes: u64,

    /// Each command has its own default.
    #[serde(deserialize_with = "values::optional_choice")]
    pub log_level: Option<LogLevel>,
    #[serde(deserialize_with = "choice")]
    pub log_format: LogFormat,
    #[serde(deserialize_with = "count::<_, _, 0, 1_000_000_000>")]
    layer_span_every: usize,

    pub server: ServerSettings,
}

impl Default for Settings {
    fn default() -> Self {
        let limits = Limits::default();
        Self {
            model: None,
            mirror: Vec::new(),
            draft: None,
            no_speculation: false,
            memory: None,
            backend: BackendChoice::default(),
            gpu_memory: None,
            wired_memory: false,
            max_read_rate: None,
            threads: None,
            state_dir: None,
            spill_dir: None,
            spill_quota: None,
            prefix_quota: None,
            prefix_expiry_seconds: None,
            no_prefix_reuse: false,
            checkpoint_seconds: 60,
            date: None,
            io: IoChoice::default(),
            no_read_checks: false,
            cpu_kernels: KernelChoice::default(),
            kv_type: KvType::default(),
            read_ahead: None,
            prefill_chunk: None,
            draft_nodes: None,
            queue_depth: None,
            max_batch: None,
            default_max_tokens: None,
            max_prompt_bytes: limits.max_prompt_bytes as u64,
            log_level: None,
            log_format: LogFormat::default(),
            layer_span_every: 1,
            server: ServerSettings::default(),
        }
    }
}

impl Settings {
    pub fn load(flags: &EngineFlags) -> Result<Self> {
        Self::load_for_server(flags, &ServerFlags::default())
    }

    pub fn load_for_server(flags: &EngineFlags, server: &ServerFlags) -> Result<Self> {
        Self::from_sources(flags, server, &std::env::vars_os().collect::<Vec<_>>())
    }

    fn from_sources(
        flags: &EngineFlags,
        server: &ServerFlags,
        variables: &[(OsString, OsString)],
    ) -> Result<Self> {
        let named_file = (variables.iter())
            .find(|(name, path)| name == sources::CONFIG_VARIABLE && !path.is_empty())
            .map(|(_, path)| PathBuf::from(path));
        let file = flags.config.clone().or(named_file).map(|path| expand_home(&path));
        let figment = (file.as_deref().map_or_else(|| Ok(Figment::new()), sources::file)?)
            .merge(sources::variables(variables)?)
            .merge(sources::flags("", flags)?)
            .merge(sources::flags("server.", server)?);
        let mut settings: Self = figment.extract().map_err(sources::explain)?;
        settings.locate_paths(&figment);
        Ok(settings)
    }

    /// Expands `~`, and starts a path from the file at the file's folder.
    fn locate_paths(&mut self, figment: &Figment) {
        let locate_value = |value: Option<&Value>, path: &mut PathBuf| {
            let file = value.and_then(|value| figment.get_metadata(value.tag())?.source.as_ref());
            let folder = file.and_then(|file| file.file_path()?.parent());
            *path = folder.unwrap_or(Path::new("")).join(expand_home(path));
        };
        let locate = |key, path: &mut _| locate_value(figment.find_value(key).ok().as_ref(), path);
        for (key, model) in [("model", &mut self.model), ("draft", &mut self.draft)] {
            let Some(model) = model else { continue };
            let mut path = PathBuf::from(&model);
            locate(key, &mut path);
            // Anything else may be a hub id.
            if model.starts_with(['.', '~']) || path.exists() {
                *model = path.to_string_lossy().into_owned();
            }
        }
        self.mirror.iter_mut().for_each(|path| locate("mirror", path));
        self.state_dir.iter_mut().for_each(|path| locate("state_dir", path));
        self.spill_dir.iter_mut().for_each(|path| locate("spill_dir", path));
        if let Some(path) = &mut self.server.token_file {
            locate("server.token_file", path);
        }
        // A name may have dots, so it cannot be part of a key.
        let grammars = figment.find_value("server.grammars").ok().and_then(Value::into_dict);
        for (name, path) in &mut self.server.grammars {
            locate_value(grammars.as_ref().and_then(|grammars| grammars.get(name)), path);
        }
    }

    pub fn model(&self) -> Result<&str> {
        self.model.as_deref().ok_or_else(|| {
            bad_input!(
                "no model is named: give --model, QUEUELLM_MODEL, or model in a --config file"
            )
        })
    }

    pub fn memory_budget(&self) -> u64 {
        self.memory.unwrap_or_else(queuellm_base::memory::system::default_budget)
    }

    pub fn limits(&self) -> Limits {
        Limits {
            queue_depth: self.queue_depth.unwrap_or(Limits::default().queue_depth),
            max_batch: self.max_batch.unwrap_or(Limits::default().max_batch),
            fills_max_batch: self.max_batch.is_some(),
            default_max_tokens: self.default_max_tokens.map(|tokens| tokens as u32),
            max_prompt_bytes: self.max_prompt_bytes as usize,
        }
    }

    /// Finds the models, which downloads any that is not cached. The caller sets `caller_bytes`
    /// and `grammars`.
    pub fn engine(&self) -> Result<EngineSettings> {
        self.engine_with(
            |model| queuellm_hub::resolve_checked(model, checks::TARGET_CHECKS),
            |draft| queuellm_hub::resolve_checked(draft, checks::DRAFT_CHECKS),
        )
    }

    /// The same, with other ways to find the model and the draft. They and the state directory are marked
    /// as in use.
    pub fn engine_with(
        &self,
        find_model: impl FnOnce(&str) -> Result<PathBuf>,
        find_draft: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<EngineSettings> {
        let model = self.model()?;
        // Or the mistake would show only at the first spill, hours later.
        if let Some(folder) = self.spill_dir.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(bad_input!(
                "spill_dir is {folder:?}, which is not a folder; make it first"
            ));
        }
        let draft = self.draft.as_deref().filter(|_| !self.no_speculation);
        // The draft is the smaller download, so a mistake in its name shows before the long one.
        let draft = draft.map(find_draft).transpose()?;
        let (path, state_dir) = (find_model(model)?, self.state_dir().ok());
        let held = [&path].into_iter().chain(&self.mirror).chain(&draft).chain(&state_dir);
        held.for_each(|path| in_use::hold(path));
        Ok(EngineSettings {
            model_name: model.to_owned(),
            served_name: None,
            model: path,
            mirrors: self.mirror.clone(),
            draft,
            no_speculation: self.no_speculation,
            draft_nodes: self.draft_nodes,
            memory: self.memory,
            backend: self.backend,
            gpu_memory: self.gpu_memory,
            wired_memory: self.wired_memory,
            cpu_kernels: self.cpu_kernels,
            kv_type: self.kv_type,
            io: self.io,
            no_read_checks: self.no_read_checks,
            max_read_rate: self.max_read_rate,
            read_ahead: self.read_ahead,
            threads: self.threads,
            prefill_chunk: self.prefill_chunk,
            kv: KvSettings {
                has_one_request: false,
                state_dir,
                spill_dir: self.spill_dir.clone(),
                spill_quota: self.spill_quota,
                prefix_quota: self.prefix_quota,
                prefix_expiry: self.prefix_expiry_seconds.map(|it| Duration::from_secs(it as u64)),
                no_prefix_reuse: self.no_prefix_reuse,
            },
            checkpoint_seconds: self.checkpoint_seconds,
            limits: self.limits(),
            is_offline: false,
            date: self.date,
            grammars: Vec::new(),
            caller_bytes: 0,
            layer_span_every: self.layer_span_every as u64,
        })
    }

    /// The folder may not exist yet.
    pub fn state_dir(&self) -> Result<PathBuf> {
        if let Some(folder) = &self.state_dir {
            return Ok(folder.clone());
        }
        std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
            .map(|folder| folder.join("queuellm"))
            .ok_or_else(|| bad_input!("there is no home folder to keep state in: give --state-dir"))
    }
}

/// A shell does this for most flags, but nothing does for a file, a variable or `--flag=~/path`.
fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}
