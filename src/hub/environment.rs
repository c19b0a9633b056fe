//! The hub's variables, read as `huggingface_hub` reads them.

use std::env;
use std::path::{Path, PathBuf};

use queuellm_net::variable;

pub fn cache() -> Option<PathBuf> {
    path_variable("HF_HUB_CACHE")
        .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
}

/// The variable that forbids the network. Of the two, the first that is set decides.
pub fn offline() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    names.find(|name| variable(name).is_some()).filter(|name| is_on(name))
}

pub fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| {
        let caches =
            path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Some(caches?.join("huggingface"))
    })
}

/// No shell expands a path that comes from a service's or a container's settings.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let value = value.into_string().map_or_else(|raw| raw, |text| expand(&text, variable).into());
    match Path::new(&value).strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(value.into()),
    }
}

/// Replaces each `$NAME` and `${NAME}` that is set.
fn expand(text: &str, variable: impl Fn(&str) -> Option<String>) -> String {
    let replace = |piece: &str| {
        let end = piece.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let (name, rest) = match piece.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => piece.split_at(end.unwrap_or(piece.len())),
        };
        Some(variable(name)? + rest)
    };
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, piece| done + &replace(piece).unwrap_or_else(|| format!("${piece}")))
}

#[test]
fn only_variables_that_are_set_are_expanded() {
    let expanded = expand("/$A/${A}b/$Ab/${A/$", |name| (name == "A").then(|| "x".into()));
    assert_eq!(expanded, "/x/xb/$Ab/${A/$");
}
