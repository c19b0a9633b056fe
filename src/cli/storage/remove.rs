//! `queuellm rm`. Every name is checked before anything is removed.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::StateArgs;
use super::state::{PARTS, Part, Removal};
use crate::cli::output::{self, printable};
use queuellm_base::disk::in_use::Users;
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::memory::Bytes;
use queuellm_base::show::quoted;
use queuellm_hub::{CachedModel, Hub, ModelId};

#[derive(clap::Args)]
pub struct Args {
    /// A cached model, or a part of the state, as `queuellm list` names it
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,

    /// Remove every revision and quantisation that a model's name matches
    #[arg(long)]
    all: bool,

    /// Say what would be removed, and remove nothing
    #[arg(short = 'n', long)]
    dry_run: bool,

    #[command(flatten)]
    state: StateArgs,
}

enum Target {
    Model(Hub, Box<CachedModel>),
    /// With the files to remove, and how many are left because they are in use.
    State(&'static Part, Vec<(PathBuf, u64)>, usize),
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (users, mut targets) = (Users::now(), Vec::new());
    for name in &args.names {
        match PARTS.iter().find(|part| part.name == name) {
            Some(part) => targets.push(state(part, &args.state.folder()?, &users)?),
            None => targets.extend(models(name, args.all, &users)?),
        }
    }
    for target in targets {
        let (name, bytes, left) = match target {
            Target::Model(_, model) if args.dry_run => (model.id, model.bytes, 0),
            Target::Model(hub, model) => (model.id.clone(), hub.remove(&model)?, 0),
            Target::State(part, files, left) => {
                files
                    .iter()
                    .filter(|_| !args.dry_run)
                    .try_for_each(|(path, _)| remove_file(path))?;
                (part.name.into(), files.iter().map(|(_, bytes)| bytes).sum(), left)
            }
        };
        let verb = if args.dry_run { "would free up to" } else { "freed" };
        let left =
            if left > 0 { format!("; left {left} files that are in use") } else { String::new() };
        output::print_line(format_args!("{}: {verb} {}{left}", printable(&name), Bytes(bytes)))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn models(name: &str, takes_all: bool, users: &Users) -> Result<Vec<Target>> {
    let (shown, hub) = (quoted(name), Hub::from_environment()?);
    let id = ModelId::parse(name);
    let mut found =
        id.as_ref().map(|id| hub.models_matching(id, name.contains('@'))).unwrap_or_default();
    let is_exact = |model: &CachedModel| id.as_ref().is_some_and(|id| model.id == id.to_string());
    if !takes_all && found.iter().any(is_exact) {
        found.retain(is_exact);
    } else if !takes_all && found.len() > 1 {
        let names = Vec::from_iter(found.iter().map(|model| model.id.as_str())).join(", ");
        return Err(bad_input!("{shown} matches {names}: name one of them, or give --all"));
    }
    if found.is_empty() {
        return Err(match Path::new(name).exists() {
            true => bad_input!(
                "{shown} is a path, and rm takes only the names that `queuellm list` shows"
            ),
            false => bad_input!(
                "{shown} is neither a model in {:?} nor a part of the state ({}); see `queuellm list`",
                hub.folder(),
                PARTS.each_ref().map(|part| part.name).join(", ")
            ),
        });
    }
    let target = |model: CachedModel| match model.user(users) {
        Some(user) => Err(failed!("{} is in use by {user}, so nothing was removed", model.id)),
        None => Ok(Target::Model(hub.clone(), Box::new(model))),
    };
    found.into_iter().map(target).collect()
}

fn state(part: &'static Part, folder: &Path, users: &Users) -> Result<Target> {
    let name = part.name;
    if part.removal == Removal::OverHttp {
        return Err(bad_input!(
            "{name} belong to the server's callers: delete files with DELETE /v1/files/ID"
        ));
    }
    let all = part.files(folder);
    if part.removal == Removal::WhenIdle
        && let Some(user) =
            users.of(folder).or_else(|| all.iter().find_map(|(path, _)| users.of(path)))
    {
        let remedy = match name {
            "requests" | "answers" => ", or use `queuellm requests cancel --forget ID`",
            "grammars" => ", or call RemoveGrammar",
            _ => "",
        };
        return Err(failed!(
            "{user} uses the {name} in {folder:?}, so nothing was removed: stop it first{remedy}"
        ));
    }
    let (free, used): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(path, _)| users.of(path).is_none());
    Ok(Target::State(part, free, used.len()))
}

fn remove_file(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(failed!("cannot remove {path:?}: {error}"))
        }
        _ => Ok(()),
    }
}
