//! A schema's source as a tree that knows its places and keeps its numbers exact.

use std::cmp::Ordering;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::decimal::Decimal;
use super::meter::{List, Meter, Result, Stop, refuse};
use queuellm_base::show::one_line;

const MAX_NESTING: usize = 100;
const MAX_MEMBERS: usize = 2000;
const MAX_NUMBER_BYTES: usize = 400;

pub struct Json {
    /// Where it starts in the source.
    pub at: u32,
    pub kind: Kind,
}

pub enum Kind {
    Null,
    Bool(bool),
    Number(Box<Number>),
    String(String),
    Array(Vec<Json>),
    /// Sorted by name. Of two with one name, the later counts.
    Object(Vec<Member>),
}

pub struct Number {
    pub text: String,
    pub exact: Decimal,
    /// What a reader that parses doubles sees.
    pub double: f64,
}

/// From here on, a double skips integers.
pub const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

impl Number {
    pub fn is_written_as_integer(&self) -> bool {
        !self.text.contains(['.', 'e', 'E'])
    }

    /// The order for a reader that keeps integers exact and parses the rest as doubles, as Python does.
    pub fn compare_mixed(&self, other: &Self) -> Ordering {
        let value = |number: &Self| match number.is_written_as_integer() {
            true => number.exact.clone(),
            false => Decimal::of_whole(number.double),
        };
        if self.double == other.double && self.double.abs() >= EXACT_INTEGERS {
            return value(self).cmp(&value(other));
        }
        self.compare_doubles(other)
    }

    pub fn compare_doubles(&self, other: &Self) -> Ordering {
        (self.double + 0.0).total_cmp(&(other.double + 0.0))
    }
}

pub struct Member {
    pub at: u32,
    pub name: String,
    pub value: Json,
}

impl Json {
    pub fn members(&self) -> &[Member] {
        if let Kind::Object(members) = &self.kind { members } else { &[] }
    }

    pub fn items(&self) -> &[Json] {
        if let Kind::Array(items) = &self.kind { items } else { &[] }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Kind::String(text) = &self.kind { Some(text) } else { None }
    }

    pub fn get(&self, name: &str) -> Option<&Json> {
        let members = self.members();
        Some(
            &members[members.binary_search_by(|member| member.name.as_str().cmp(name)).ok()?].value,
        )
    }

    pub fn members_as_written(&self, meter: &Meter) -> Result<List<&Member>> {
        let mut members = meter.collect(self.members())?;
        members.sort_unstable_by_key(|member| member.at);
        Ok(members)
    }

    /// A total order of values. Unless it is `exact`, numbers are equal if their doubles are.
    pub fn compare(&self, other: &Self, exact: bool) -> Ordering {
        let rank = |json: &Self| match &json.kind {
            Kind::Null => (0, 0),
            Kind::Bool(value) => (1, usize::from(*value)),
            Kind::Number(_) => (2, 0),
            Kind::String(_) => (3, 0),
            Kind::Array(items) => (4, items.len()),
            Kind::Object(members) => (5, members.len()),
        };
        rank(self).cmp(&rank(other)).then_with(|| match (&self.kind, &other.kind) {
            (Kind::Number(a), Kind::Number(b)) if exact => {
                a.exact.cmp(&b.exact).then_with(|| a.compare_mixed(b))
            }
            (Kind::Number(a), Kind::Number(b)) => a.compare_doubles(b),
            (Kind::String(a), Kind::String(b)) => a.cmp(b),
            _ => {
                let items = self.items().iter().zip(other.items());
                let members = self.members().iter().zip(other.members()).map(|(a, b)| {
                    a.name.cmp(&b.name).then_with(|| a.value.compare(&b.value, exact))
                });
                let mut orders = items.map(|(a, b)| a.compare(b, exact)).chain(members);
                orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
            }
        })
    }
}

pub fn parse(source: &str, meter: &Meter) -> Result<Json> {
    // serde_json's buffer, which doubles as it grows, holds the open brackets or one string.
    let _buffer = meter.charge(3 * source.len())?;
    serde_json::from_str::<&RawValue>(source).map_err(|error| malformed(source, 0, &error))?;
    Reader { source, offset: 0, meter }.value((0, ""), 0)
}

/// Walks a source that is known to be JSON.
struct Reader<'a> {
    source: &'a str,
    offset: usize,
    meter: &'a Meter,
}

impl<'a> Reader<'a> {
    /// The first byte of the next value or closing bracket.
    fn peek(&mut self) -> u8 {
        let rest = self.source[self.offset..].trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        self.offset = self.source.len() - rest.len();
        rest.bytes().next().unwrap_or(b']')
    }

    fn scalar(&mut self) -> Result<&'a str> {
        let mut rest = serde_json::Deserializer::from_str(&self.source[self.offset..]);
        let raw = <&RawValue>::deserialize(&mut rest);
        let text = raw.map_err(|error| malformed(self.source, self.offset, &error))?.get();
        self.offset += text.len();
        Ok(text)
    }

    fn string(&mut self) -> Result<String> {
        let (at, text) = (self.offset, self.scalar()?);
        self.meter.keep(text.len() + 32)?;
        serde_json::from_str(text).map_err(|error| malformed(self.source, at, &error))
    }

    fn number(&mut self) -> Result<Number> {
        let (at, text) = (self.offset as u32, self.scalar()?);
        if text.len() > MAX_NUMBER_BYTES {
            return refuse(
                at,
                format!("a number is beyond the limit of {MAX_NUMBER_BYTES} digits"),
            );
        }
        self.meter.keep(size_of::<Number>() + 2 * text.len() + 96)?;
        let (exact, double) = (Decimal::parse(text), text.parse().unwrap_or(f64::NAN));
        if !double.is_finite() || (double == 0.0) != (exact.sign() == 0) {
            return refuse(at, "a number is beyond the range of a double");
        }
        Ok(Number { text: text.into(), exact, double })
    }

    /// `key` is the place and name of the nearest member around it.
    fn value(&mut self, key: (u32, &str), depth: usize) -> Result<Json> {
        let (first, at) = (self.peek(), self.offset as u32);
        if depth > MAX_NESTING {
            return refuse(
                at,
                format!("the schema nests beyond the limit of {MAX_NESTING} levels"),
            );
        }
        let check_count = |count: usize| {
            if count < MAX_MEMBERS {
                return Ok(());
            }
            let name = one_line(key.1, 64);
            refuse(key.0, format!("\"{name}\" has more than the limit of {MAX_MEMBERS} members"))
        };
        let kind = match first {
            b'[' => {
                self.offset += 1;
                let mut items = self.meter.list();
                while self.peek() != b']' {
                    if key.1 != "enum" {
                        check_count(items.len())?;
                    }
                    items.push(self.value(key, depth + 1)?)?;
                }
                self.offset += 1;
                Kind::Array(items.into_vec()?)
            }
            b'{' => {
                self.offset += 1;
                let mut members = self.meter.list();
                while self.peek() != b'}' {
                    check_count(members.len())?;
                    let (at, name) = (self.offset as u32, self.string()?);
                    let value = self.value((at, &name), depth + 1)?;
                    members.push(Member { at, name, value })?;
                }
                self.offset += 1;
                members.sort_unstable_by(|a, b| a.name.cmp(&b.name).then(b.at.cmp(&a.at)));
                members.dedup_by(|a, b| a.name == b.name);
                Kind::Object(members.into_vec()?)
            }
            b'"' => Kind::String(self.string()?),
            b't' | b'f' => Kind::Bool(self.scalar()? == "true"),
            b'n' => self.scalar().map(|_| Kind::Null)?,
            _ => Kind::Number(Box::new(self.number()?)),
        };
        Ok(Json { at, kind })
    }
}

/// `error` is from reading the source from `start` on.
fn malformed(source: &str, start: usize, error: &serde_json::Error) -> Stop {
    // serde_json counts columns in bytes, and appends the place to its message.
    let lines_before = source[start..].split_inclusive('\n').take(error.line().saturating_sub(1));
    let offset =
        start + lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
    let (before, after) = source.split_at(source.floor_char_boundary(offset));
    let message = error.to_string();
    let cause = match message.split(" at line ").next().unwrap_or_default() {
        _ if before.trim_end().ends_with(',') && after.starts_with([']', '}']) => "trailing comma",
        cause => cause,
    };
    Stop::Fault(offset as u32, format!("invalid JSON: {cause}"))
}
