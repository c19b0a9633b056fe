//! `queuellm list`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::StateArgs;
use super::state::PARTS;
use crate::cli::batch::span;
use crate::cli::output::{self, write_table};
use queuellm_base::disk::free_bytes;
use queuellm_base::disk::in_use::Users;
use queuellm_base::error::Result;
use queuellm_base::memory::Bytes;
use queuellm_hub::{CachedModel, Hub};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    state: StateArgs,
}

#[derive(Serialize)]
struct Report {
    cache_dir: PathBuf,
    models: Vec<Model>,
    state_dir: PathBuf,
    state_used_by: Option<String>,
    state: Vec<StatePart>,
}

#[derive(Serialize)]
struct Model {
    name: String,
    commit: Option<String>,
    bytes: u64,
    age_seconds: Option<u64>,
    pinned: bool,
    used_by: Option<String>,
}

#[derive(Serialize)]
struct StatePart {
    name: &'static str,
    bytes: u64,
    files: usize,
    about: &'static str,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (hub, state_dir, users) = (Hub::from_environment()?, args.state.folder()?, Users::now());
    let age = |time: SystemTime| time.elapsed().unwrap_or_default().as_secs();
    let model = |cached: CachedModel| Model {
        used_by: cached.user(&users),
        age_seconds: cached.downloaded.map(age),
        pinned: cached.is_pinned,
        bytes: cached.bytes,
        commit: cached.commit,
        name: cached.id,
    };
    let parts = PARTS.iter().map(|part| {
        let files = part.files(&state_dir);
        let bytes = files.iter().map(|(_, bytes)| bytes).sum();
        StatePart { name: part.name, bytes, files: files.len(), about: part.about }
    });
    let report = Report {
        cache_dir: hub.folder().into(),
        models: hub.models().into_iter().map(model).collect(),
        state_used_by: users.of(&state_dir),
        state: parts.filter(|part| part.files > 0).collect(),
        state_dir,
    };
    output::write_report(&report, args.json, Report::write)?;
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let models = self.models.iter().map(|model| {
            let age = model.age_seconds.map(|it| format!("{} ago", span(Duration::from_secs(it))));
            let note = match &model.used_by {
                Some(user) => format!("in use by {user}"),
                None if model.commit.is_none() => "an interrupted download".into(),
                None if model.pinned => String::new(),
                None => "another program's".into(),
            };
            [model.name.clone(), Bytes(model.bytes).to_string(), age.unwrap_or_default(), note]
        });
        let title = format!("Models in {}", place(&self.cache_dir));
        section(out, &title, ["NAME", "SIZE", "DOWNLOADED", "NOTE"], models)?;

        let user = self.state_used_by.as_ref().map(|user| format!(", in use by {user}"));
        let title = format!("\nState in {}{}", place(&self.state_dir), user.unwrap_or_default());
        let parts = self.state.iter().map(|StatePart { name, bytes, files, about }| {
            [name.to_string(), Bytes(*bytes).to_string(), files.to_string(), about.to_string()]
        });
        section(out, &title, ["NAME", "SIZE", "FILES", "HOLDS"], parts)
    }
}

fn place(folder: &Path) -> String {
    let free = free_bytes(folder).map(|bytes| format!(" ({} free)", Bytes(bytes)));
    format!("{folder:?}{}", free.unwrap_or_default())
}

fn section(
    out: &mut dyn Write,
    title: &str,
    heading: [&str; 4],
    rows: impl ExactSizeIterator<Item = [String; 4]>,
) -> io::Result<()> {
    if rows.len() == 0 {
        return writeln!(out, "{title}: none");
    }
    writeln!(out, "{title}")?;
    write_table(out, &Vec::from_iter([heading.map(String::from)].into_iter().chain(rows)))
}
