//! What each subschema says by itself, with the schemas in it as numbers.

use super::decimal::Step;
use super::json::{Json, Kind, Number};
use super::meter::{List, Meter, Table};

/// An index of a subschema.
pub type Id = u32;
/// An index of the automaton of a pattern or a format.
pub type PatternId = u32;

/// A set of types. A `number` is an integer or a fraction.
pub type Types = u8;
pub const NULL: Types = 1;
pub const BOOLEAN: Types = 2;
pub const INTEGER: Types = 4;
pub const FRACTION: Types = 8;
pub const STRING: Types = 16;
pub const ARRAY: Types = 32;
pub const OBJECT: Types = 64;
pub const NUMBER: Types = INTEGER | FRACTION;
pub const ANY: Types = 127;

pub fn type_of(json: &Json) -> Types {
    match &json.kind {
        Kind::Null => NULL,
        Kind::Bool(_) => BOOLEAN,
        Kind::Number(number) if number.exact.last_exponent() >= 0 => INTEGER,
        Kind::Number(_) => FRACTION,
        Kind::String(_) => STRING,
        Kind::Array(_) => ARRAY,
        Kind::Object(_) => OBJECT,
    }
}

/// How many characters, items or properties there may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
pub struct Count {
    pub min: u32,
    pub max: Option<u32>,
}

impl Count {
    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    pub fn allows(self, count: usize) -> bool {
        count >= self.min as usize && !self.is_passed(count)
    }

    pub fn is_passed(self, count: usize) -> bool {
        self.max.is_some_and(|max| count > max as usize)
    }

    /// How many more there may be after `count`, which is not beyond the maximum.
    pub fn after(self, count: usize) -> Self {
        let less = |bound: u32| bound.saturating_sub(count as u32);
        Self { min: less(self.min), max: self.max.map(less) }
    }
}

#[derive(Clone, Copy)]
pub struct Bound<'a> {
    pub number: &'a Number,
    pub upper: bool,
    pub exclusive: bool,
}

pub struct Keywords<'a> {
    pub at: u32,
    /// What cannot be enforced is left out, and not refused.
    pub is_lenient: bool,
    pub types: Types,
    /// The types that it has other keywords for.
    pub narrowed: Types,
    /// From `enum` and `const`, sorted as doubles compare.
    pub values: Option<List<&'a Json>>,
    /// The target of `$ref` too.
    pub all_of: List<Id>,
    pub any_of: Option<List<Id>>,
    /// With the keyword's place.
    pub one_of: Option<(u32, List<Id>)>,

    pub bounds: List<Bound<'a>>,
    pub step: Option<Step>,

    pub length: Count,
    pub pattern: Option<PatternId>,
    /// It takes only valid strings, but perhaps not all of them.
    pub format: Option<PatternId>,

    pub item_count: Count,
    pub first_items: List<Id>,
    pub other_items: Option<Id>,
    /// The place of `uniqueItems`, if that is true.
    pub unique: Option<u32>,

    pub property_count: Count,
    /// Of `properties`, as written.
    pub names: List<&'a str>,
    pub properties: Table<&'a str, Id>,
    pub required: List<&'a str>,
    pub pattern_properties: List<(PatternId, Id)>,
    pub other_properties: Option<Id>,
    pub property_names: Option<Id>,
}

impl Keywords<'_> {
    pub fn new(at: u32, meter: &Meter) -> Self {
        Self {
            at,
            is_lenient: false,
            types: ANY,
            narrowed: 0,
            values: None,
            all_of: meter.list(),
            any_of: None,
            one_of: None,
            bounds: meter.list(),
            step: None,
            length: Count::default(),
            pattern: None,
            format: None,
            item_count: Count::default(),
            first_items: meter.list(),
            other_items: None,
            unique: None,
            property_count: Count::default(),
            names: meter.list(),
            properties: meter.table(),
            required: meter.list(),
            pattern_properties: meter.list(),
            other_properties: None,
            property_names: None,
        }
    }

    pub fn item(&self, index: usize) -> Option<Id> {
        self.first_items.get(index).copied().or(self.other_items)
    }
}
