//! Typed reading of a model's settings, with errors that name the file, the key and the value.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::file::{ModelFile, excerpt, problem};
use queuellm_base::disk::text::decode;
use queuellm_base::error::{Error, Result};

pub type Object = Map<String, Value>;

/// Parses a JSON file of at most `limit` bytes, in UTF-8 or UTF-16.
pub fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> Result<T> {
    let file = ModelFile::open(path)?;
    file.signature()?;
    if file.len > limit {
        return Err(problem!(path, "is too large: {} bytes, and the limit is {limit}", file.len));
    }
    let text = decode(file.read(0..file.len)?).map_err(|cause| problem!(path, "{cause}"))?;
    serde_json::from_str(&text)
        .map_err(|error| problem!(path, "is malformed JSON: {}", excerpt(&error.to_string())))
}

/// An object of settings. A null counts as absent.
///
/// It remembers the keys that were asked for, so that the others can be refused.
pub struct Fields<'a> {
    pub path: &'a Path,
    /// What stands before a key in its full name.
    prefix: String,
    object: &'a Object,
    asked: RefCell<BTreeSet<&'a str>>,
}

impl<'a> Fields<'a> {
    pub fn new(path: &'a Path, prefix: &str, object: &'a Object) -> Self {
        Self { path, prefix: prefix.to_owned(), object, asked: RefCell::default() }
    }

    /// The same settings, to look at a key without its counting as asked for.
    pub fn peek(&self) -> Self {
        Self::new(self.path, &self.prefix, self.object)
    }

    /// Counts keys as asked for, whatever their values.
    pub fn accept(&self, keys: &[&str]) {
        let present = keys.iter().filter_map(|&key| self.object.get_key_value(key));
        self.asked.borrow_mut().extend(present.map(|(key, _)| key.as_str()));
    }

    pub fn was_asked(&self, key: &str) -> bool {
        self.asked.borrow().contains(key)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.accept(&[key]);
        self.object.get(key).filter(|value| !value.is_null())
    }

    /// True also for a null, where that means something other than the default.
    pub fn mentions(&self, key: &str) -> bool {
        self.object.contains_key(key)
    }

    /// The keys whose value is anything but null, false, zero or empty.
    pub fn enabled(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let is_on = |value: &Value| match value {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
        };
        self.object.iter().filter(move |(_, value)| is_on(value)).map(|(key, _)| key.as_str())
    }

    pub fn nested(&self, key: &str) -> Result<Option<Self>> {
        let object = self.typed(key, "an object", Value::as_object)?;
        let prefix = format!("{}{key}.", self.prefix);
        Ok(object.map(|object| Self::new(self.path, &prefix, object)))
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    /// One of the `allowed` strings, of which the first is the default.
    pub fn choice(&self, key: &str, allowed: &[&'a str]) -> Result<&'a str> {
        let text = self.text(key)?.unwrap_or(allowed[0]);
        if allowed.contains(&text) {
            return Ok(text);
        }
        Err(self.refuse(key, &format!("but this architecture supports {}", allowed.join(" and "))))
    }

    /// A list, of what `wanted` puts into words.
    pub fn list<T: DeserializeOwned>(&self, key: &str, wanted: &str) -> Result<Option<Vec<T>>> {
        self.typed(key, wanted, |value| serde_json::from_value(value.clone()).ok())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    /// A whole number from 1 to `max`.
    pub fn count(&self, key: &str, max: usize) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from 1 to {max}"), |value| {
            let count = value.as_f64().filter(|count| count.fract() == 0.0)?;
            (1.0..=max as f64).contains(&count).then_some(count as usize)
        })
    }

    /// A whole number from 0 to `max`.
    pub fn whole(&self, key: &str, max: usize) -> Result<Option<usize>> {
        match self.get(key).and_then(Value::as_f64) {
            Some(0.0) => Ok(Some(0)),
            _ => self.count(key, max),
        }
    }

    pub fn required_count(&self, key: &str, max: usize) -> Result<usize> {
        self.count(key, max)?.ok_or_else(|| self.missing(key))
    }

    /// A finite number that is `valid`, which `wanted` puts into words.
    pub fn number(&self, key: &str, wanted: &str, valid: fn(f32) -> bool) -> Result<Option<f32>> {
        self.typed(key, wanted, |value| {
            Some(value.as_f64()? as f32).filter(|&number| number.is_finite() && valid(number))
        })
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.number(key, "a number above 0", |number| number > 0.0)
    }

    pub fn required_positive(&self, key: &str) -> Result<f32> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    /// For a factor that we do not apply.
    pub fn require_one(&self, key: &str) -> Result<()> {
        match self.get(key) {
            Some(value) if value.as_f64() != Some(1.0) => {
                Err(self.refuse(key, "but only 1 is supported"))
            }
            _ => Ok(()),
        }
    }

    pub fn missing(&self, key: &str) -> Error {
        problem!(self.path, "`{}{key}` is missing", self.prefix)
    }

    /// Refuses settings that do not go together.
    pub fn problem(&self, what: impl Display) -> Error {
        problem!(self.path, "{what}")
    }

    /// Refuses the value that `key` has. `why` completes the sentence.
    pub fn refuse(&self, key: &str, why: &str) -> Error {
        let value = excerpt(&self.get(key).unwrap_or(&Value::Null).to_string());
        problem!(self.path, "`{}{}` is {value}, {why}", self.prefix, excerpt(key))
    }

    fn typed<T>(
        &self,
        key: &str,
        wanted: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let refusal = || self.refuse(key, &format!("but must be {wanted}"));
        self.get(key).map(|value| convert(value).ok_or_else(refusal)).transpose()
    }
}
