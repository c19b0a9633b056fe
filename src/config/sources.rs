//! Where settings come from: a file, variables and flags, each named so that errors can point to it.

use std::ffi::OsString;
use std::path::Path;

use figment::error::Kind;
use figment::providers::{Format, Toml};
use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{ServerSettings, Settings};
use queuellm_base::disk::text::read_text;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::show::quoted;

const PREFIX: &str = "QUEUELLM_";
pub const CONFIG_VARIABLE: &str = "QUEUELLM_CONFIG";
const MAX_FILE_BYTES: usize = 1 << 20;

/// The values that one flag, one variable or one file gives.
struct SettingsSource {
    origin: Metadata,
    values: Dict,
}

impl SettingsSource {
    fn single(origin: String, key: &str, value: Value) -> Self {
        let values = figment::util::nest(key, value).into_dict().unwrap_or_default();
        Self { origin: Metadata::named(origin), values }
    }
}

impl Provider for SettingsSource {
    fn metadata(&self) -> Metadata {
        self.origin.clone()
    }

    fn data(&self) -> figment::Result<Map<Profile, Dict>> {
        Ok(Profile::Default.collect(self.values.clone()))
    }
}

pub fn file(path: &Path) -> Result<Figment> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    // The parser's own report quotes the line, which may hold the token.
    let values = Toml::from_str(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| text.floor_char_boundary(span.start));
        let (before, after) = text.split_at(offset);
        let on_line = before.rsplit('\n').next().unwrap_or_default();
        let (line, column) = (1 + before.matches('\n').count(), 1 + on_line.chars().count());
        let cause = likely_slip(on_line, after)
            .unwrap_or_else(|| error.message().trim().replace('\n', "; "));
        bad_input!("{path:?} is not valid TOML at line {line}, column {column}: {cause}")
    })?;
    Ok(Figment::from(SettingsSource { origin: Metadata::from(format!("{path:?}"), path), values }))
}

/// A plainer cause than the parser's, from the text on either side of where it stopped.
fn likely_slip(on_line: &str, after: &str) -> Option<String> {
    let next = after.chars().next().unwrap_or('\n');
    let is_odd_space = !next.is_ascii() && next.is_whitespace();
    let value = on_line.split_once('=').map(|(_, value)| value.trim_start().chars().next());
    if next == '\r' && !after.starts_with("\r\n") {
        Some("lines must end with LF or CRLF, not CR alone".into())
    } else if is_odd_space {
        Some(format!("U+{:04X} must be a plain space", u32::from(next)))
    } else if matches!(next, '“' | '‘' | '„') {
        Some("quotes must be straight, as in \"512MiB\"".into())
    } else if value?.unwrap_or(next).is_alphanumeric() {
        Some("anything but a plain number, true or false needs quotes, as in \"512MiB\"".into())
    } else {
        None
    }
}

/// Every `QUEUELLM_*` variable. Values stay text: figment's `Env` would read `007` as a number.
pub fn variables(all: &[(OsString, OsString)]) -> Result<Figment> {
    let mut figment = Figment::new();
    for (name, value) in all {
        let name = name.to_string_lossy();
        let Some(suffix) = name.strip_prefix(PREFIX) else { continue };
        // Scripts that start the program need some names of their own.
        if name == CONFIG_VARIABLE || suffix == "BIN" || suffix.starts_with("TEST_") {
            continue;
        }
        let name = name.escape_debug();
        let key = variable_key(suffix).map_err(|nearest| {
            let hint = nearest.map(|key| format!("; did you mean {}?", variable_name(&key)));
            bad_input!("the variable {name} is not a setting{}", hint.unwrap_or_default())
        })?;
        let value = value.to_str().ok_or_else(|| bad_input!("the variable {name} is not UTF-8"))?;
        // Empty is how compose files say "not set", but an empty token must not open the server.
        if !value.is_empty() || key.starts_with("server.token") {
            let origin = format!("the variable {name}");
            figment = figment.merge(SettingsSource::single(origin, &key, value.into()));
        }
    }
    Ok(figment)
}

/// The key for a variable's name, or else the nearest key. `SERVER_` may be left out.
fn variable_key(suffix: &str) -> Result<String, Option<String>> {
    let name = suffix.to_ascii_lowercase().replace("__", "_");
    let in_server = name.strip_prefix("server_").unwrap_or(&name);
    if let Some(grammar) = in_server.strip_prefix("grammars_") {
        return Ok(format!("server.grammars.{grammar}"));
    }
    let is_named = |key: &String| match key.strip_prefix("server.") {
        Some(field) => field == in_server,
        None => *key == name && name != "server",
    };
    all_keys().find(is_named).ok_or_else(|| nearest_key(in_server))
}

fn variable_name(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "_").to_ascii_uppercase())
}

/// The flags that were given. Each field of `flags` is named as its key, after `table`.
pub fn flags(table: &str, flags: &impl Serialize) -> Result<Figment> {
    let fields = Value::serialize(flags).map_err(|error| bad_input!("in a flag, {error}"))?;
    let given = (fields.into_dict().into_iter().flatten())
        .filter(|(_, value)| !matches!(value, Value::Empty(..) | Value::Bool(_, false)));
    Ok(given.fold(Figment::new(), |figment, (field, value)| {
        let origin = format!("--{}", field.replace('_', "-"));
        figment.merge(SettingsSource::single(origin, &format!("{table}{field}"), value))
    }))
}

/// Names the key and where it came from.
pub fn explain(error: figment::Error) -> Error {
    let key = error.path.join(".");
    let origin = error.metadata.as_ref().map_or("the settings", |origin| &origin.name);
    match &error.kind {
        Kind::UnknownField(field, _) => {
            let hint = match nearest_key(field) {
                Some(near) if near == *field => "; move it above the first [table]".to_owned(),
                Some(near) => format!("; did you mean {near}?"),
                None => String::new(),
            };
            bad_input!("unknown key {} in {origin}{hint}", quoted(&key))
        }
        Kind::InvalidType(_, expected) => {
            let expected = match expected.as_str() {
                "a map" | "struct ServerSettings" => "a table",
                other => other,
            };
            bad_input!("{} (from {origin}) must be {expected}", key.escape_debug())
        }
        problem => bad_input!("{} (from {origin}) {problem}", key.escape_debug()),
    }
}

fn nearest_key(wrong: &str) -> Option<String> {
    let wrong: String = wrong.to_ascii_lowercase().replace('-', "_").chars().take(64).collect();
    let likeness = |key: &str| {
        let field = key.strip_prefix("server.").unwrap_or(key);
        strsim::normalized_damerau_levenshtein(&wrong, field)
    };
    let nearest = all_keys().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (likeness(&nearest) >= 0.55).then_some(nearest)
}

pub fn all_keys() -> impl Iterator<Item = String> {
    let server = fields::<ServerSettings>().iter().map(|field| format!("server.{field}"));
    fields::<Settings>().iter().map(ToString::to_string).chain(server)
}

/// Serde tells a struct's fields only in its complaint about an unknown one.
fn fields<T: DeserializeOwned>() -> &'static [&'static str] {
    match Figment::from(("?", 0)).extract::<T>().map_err(|error| error.kind) {
        Err(Kind::UnknownField(_, fields)) => fields,
        _ => &[],
    }
}
