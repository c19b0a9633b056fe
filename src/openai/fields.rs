//! Reads JSON member by member, so that an error names its parameter and none is overlooked.
//!
//! Values stay slices of the text until they are asked for. A tree of them could take thirty times
//! the text's size.

use std::fmt::{self, Display};

use serde::Deserializer as _;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{ApiError, Kind};
use queuellm_base::show::excerpt;

const MAX_MEMBERS: usize = 64;

type Result<T> = std::result::Result<T, ApiError>;

/// An object's members that have not been taken yet. One that is `null` counts as absent.
#[derive(Default)]
pub struct Object<'a> {
    /// What goes before a member's name, as in `messages[0].`.
    prefix: String,
    members: Vec<(String, &'a RawValue)>,
    asked_for: Vec<&'static str>,
}

impl<'a> Object<'a> {
    /// `what` names the text, for an error.
    pub fn parse(text: &'a str, what: &str) -> Result<Self> {
        let (object, outcome) = Self::salvage(text, what);
        outcome.map(|()| object)
    }

    /// Also gives the members that came before a fault.
    pub fn salvage(text: &'a str, what: &str) -> (Self, Result<()>) {
        let mut object = Self::default();
        let outcome = if text.trim_start().starts_with('{') {
            let mut reader = serde_json::Deserializer::from_str(text);
            let read = reader.deserialize_map(Members(&mut object.members, MAX_MEMBERS));
            read.and_then(|()| reader.end()).map_err(|error| {
                let cause = error.to_string().replace(" at line 1 column ", " at byte ");
                let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
                match &line[line.floor_char_boundary(error.column().saturating_sub(1))..] {
                    rest if error.is_syntax() && !rest.is_empty() => {
                        format!("{what} is not valid JSON: {cause}, at {:?}", excerpt(rest))
                    }
                    _ => format!("{what} is not valid JSON: {cause}"),
                }
            })
        } else {
            Err(format!("{what} must be a JSON object, but begins with {:?}", excerpt(text)))
        };
        let invalid = |message| Kind::Invalid.error(message).coded("invalid_json");
        (object, outcome.map_err(invalid))
    }

    pub fn take(&mut self, name: &'static str) -> Option<Field<'a>> {
        self.asked_for.push(name);
        let at = self.members.iter().position(|(key, _)| key == name)?;
        let text = self.members.remove(at).1.get();
        (text != "null").then(|| Field { path: format!("{}{name}", self.prefix), text })
    }

    pub fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    /// A member that is still to be taken.
    pub fn peek(&self, name: &str) -> Option<Field<'a>> {
        let text = self.members.iter().find(|(key, _)| key == name)?.1.get();
        (text != "null").then(|| Field { path: format!("{}{name}", self.prefix), text })
    }

    /// Reads a member, if it is there.
    pub fn get<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&Field<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(name).as_ref().map(read).transpose()
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.get(name, Field::boolean)?.unwrap_or(false))
    }

    pub fn require(&mut self, name: &'static str) -> Result<Field<'a>> {
        self.take(name).ok_or_else(|| {
            let path = format!("{}{name}", self.prefix);
            ApiError::invalid(&path, "is missing").coded("missing_required_parameter")
        })
    }

    /// Accepts a member that we do not honour, if its value is one of those that ask for nothing.
    pub fn only(&mut self, name: &'static str, neutral: &[&str]) -> Result<()> {
        match self.take(name) {
            Some(field) if !neutral.contains(&field.compact().as_str()) => {
                Err(field.unsupported(&neutral.join(" or ")))
            }
            _ => Ok(()),
        }
    }

    /// The members that have not been taken.
    pub fn into_rest(self) -> Vec<(String, &'a RawValue)> {
        self.members
    }

    /// Refuses any member that is left.
    pub fn finish(self) -> Result<()> {
        let Some((key, _)) = self.members.iter().find(|(_, value)| value.get() != "null") else {
            return Ok(());
        };
        let key = excerpt(key);
        let distances = self.asked_for.iter().map(|name| (strsim::osa_distance(&key, name), name));
        let near = distances.min().filter(|&(distance, _)| distance <= key.len() / 4);
        let hint = near.map(|(_, name)| format!("; did you mean {name}?")).unwrap_or_default();
        let problem = format_args!("is not a supported parameter{hint}");
        Err(ApiError::invalid(&(self.prefix + &key), problem).coded("unsupported_parameter"))
    }
}

/// A value, with the path to it.
pub struct Field<'a> {
    path: String,
    text: &'a str,
}

impl<'a> Field<'a> {
    /// A text that is known to be one JSON value.
    pub(crate) fn whole(name: &str, text: &'a str) -> Self {
        Self { path: name.to_owned(), text }
    }

    /// The value as it is written.
    pub fn text(&self) -> &'a str {
        self.text
    }

    pub fn must_be(&self, wanted: impl Display) -> ApiError {
        let value = excerpt(self.text);
        ApiError::invalid(&self.path, format_args!("must be {wanted}, but is {value}"))
    }

    /// `supported` lists the values that would do, if any would.
    pub fn unsupported(&self, supported: &str) -> ApiError {
        let problem = match supported {
            "" => "is not supported".to_owned(),
            _ => format!("is supported only as {supported}, but is {}", excerpt(self.text)),
        };
        ApiError::invalid(&self.path, problem).coded("unsupported_parameter")
    }

    pub fn is_list(&self) -> bool {
        self.text.starts_with('[')
    }

    pub fn boolean(&self) -> Result<bool> {
        self.text.parse().map_err(|_| self.must_be("true or false"))
    }

    pub fn string(&self) -> Result<String> {
        let wanted = match self.text.starts_with('"') {
            true => "a string with no half of a surrogate pair",
            false => "a string",
        };
        serde_json::from_str(self.text).map_err(|_| self.must_be(wanted))
    }

    pub fn number(&self) -> Result<f32> {
        self.text.parse().map_err(|_| self.must_be("a number"))
    }

    /// A data frame writes whole numbers as `16.0` where their column has gaps.
    pub fn integer(&self, low: i128, high: i128) -> Result<i128> {
        let number = self.text.strip_suffix(".0").unwrap_or(self.text).parse().ok();
        (number.filter(|number| (low..=high).contains(number)))
            .ok_or_else(|| self.must_be(format_args!("a whole number from {low} to {high}")))
    }

    pub fn count(&self) -> Result<u32> {
        self.integer(0, u32::MAX.into()).map(|count| count as u32)
    }

    pub fn object(&self) -> Result<Object<'a>> {
        if !self.text.starts_with('{') {
            return Err(self.must_be("an object"));
        }
        let object = Object::parse(self.text, &self.path).map_err(|e| e.about(&self.path))?;
        Ok(Object { prefix: format!("{}.", self.path), ..object })
    }

    /// Reads each entry of a list that has at most `limit`.
    pub fn list<T>(
        &self,
        limit: usize,
        mut read: impl FnMut(&Field<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let entries = serde_json::Deserializer::from_str(self.text)
            .deserialize_seq(Entries(limit))
            .map_err(|_| self.must_be(format_args!("a list of at most {limit} entries")))?;
        let field = |(index, entry): (usize, &'a RawValue)| Field {
            path: format!("{}[{index}]", self.path),
            text: entry.get(),
        };
        // Collecting would leave room for up to twice as many.
        let mut items = Vec::with_capacity(entries.len());
        for entry in entries.into_iter().enumerate() {
            items.push(read(&field(entry))?);
        }
        Ok(items)
    }

    /// Reads each member of an object that has at most `limit`, whose keys are the caller's own.
    pub fn map<T>(
        &self,
        limit: usize,
        mut read: impl FnMut(&str, &Field<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut members = Vec::new();
        serde_json::Deserializer::from_str(self.text)
            .deserialize_map(Members(&mut members, limit))
            .map_err(|_| {
                self.must_be(format_args!("an object of at most {limit} distinct keys"))
            })?;
        let member = |(key, value): (String, &'a RawValue)| {
            read(
                &key,
                &Field { path: format!("{}.{}", self.path, excerpt(&key)), text: value.get() },
            )
        };
        members.into_iter().map(member).collect()
    }

    /// The value without the white space between its tokens.
    pub fn compact(&self) -> String {
        let (mut in_string, mut escaped) = (false, false);
        let mut compact = self.text.to_owned();
        compact.retain(|letter| {
            in_string ^= letter == '"' && !escaped;
            escaped = letter == '\\' && !escaped;
            in_string || !letter.is_ascii_whitespace()
        });
        compact
    }
}

struct Members<'o, 'a>(&'o mut Vec<(String, &'a RawValue)>, usize);

impl<'a> Visitor<'a> for Members<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<String, _>()? {
            if self.0.iter().any(|(earlier, _)| *earlier == key) {
                return Err(de::Error::custom(format_args!("{:?} is repeated", excerpt(&key))));
            }
            if self.0.len() == self.1 {
                return Err(de::Error::custom(format_args!("more than {} members", self.1)));
            }
            self.0.push((key, value));
        }
        Ok(())
    }
}

struct Entries(usize);

impl<'a> Visitor<'a> for Entries {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(
        self,
        mut list: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = list.next_element()? {
            if entries.len() == self.0 {
                return Err(de::Error::custom("too long"));
            }
            entries.push(entry);
        }
        Ok(entries)
    }
}
