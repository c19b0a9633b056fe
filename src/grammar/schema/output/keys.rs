//! The members of an object whose keys are not declared.

use super::Writer;
use super::arguments::PLAIN_KEY;
use super::assembler::{DEAD, ONCE, Procedure};
use crate::gbnf::automaton::{NodeId, RETURN};
use crate::schema::keywords::{Id, PatternId, STRING};
use crate::schema::meter::{List, Result, Shared, refuse};
use crate::schema::regular::{self, Dfa};
use crate::schema::validation::For;

#[derive(Clone, Copy)]
pub struct Others {
    /// A member and the white space after it.
    pub first: Procedure,
    /// The same after a comma.
    pub later: Procedure,
    /// How many different keys there are, counting no further than the object's minimum.
    pub capacity: u32,
}

impl Others {
    pub const NONE: Self =
        Self { first: Procedure::at(DEAD), later: Procedure::at(DEAD), capacity: 0 };
}

/// What a count of keys rests on, until it is known which values can be written.
pub struct Supply {
    at: u32,
    capacity: u32,
    /// A set of keys among `propertyNames`' alternatives, the member of a part of it, and its size.
    regions: List<(usize, NodeId, u32)>,
}

impl Supply {
    /// The sets may overlap, so the largest counts.
    fn count(&self, is_live: impl Fn(NodeId) -> bool) -> u32 {
        let sets = self.regions.chunk_by(|a, b| a.0 == b.0);
        let size = |set: &[(usize, NodeId, u32)]| {
            set.iter().filter(|it| is_live(it.1)).fold(0u32, |sum, it| sum.saturating_add(it.2))
        };
        sets.map(size).max().unwrap_or(0)
    }

    pub fn check(&self, live: &[bool]) -> Result<()> {
        if (1..self.capacity).contains(&self.count(|id| live[id as usize])) {
            return refuse(self.at, "\"minProperties\" counts on keys whose values match nothing");
        }
        Ok(())
    }
}

impl Writer<'_> {
    /// `declared` is sorted, and `min` is the object's least number of members.
    pub(super) fn others(&mut self, parts: &[Id], declared: &[&str], min: u32) -> Result<Others> {
        let schemas = self.schemas;
        let patterns = schemas.each(parts).flat_map(|part| &*part.pattern_properties);
        let patterns = self.meter.collect(patterns.map(|it| it.0))?.into_set();
        let at = parts.first().map_or(0, |&part| schemas.get(part).at);
        let mut supply = Supply { at, capacity: 0, regions: self.meter.list() };
        if !patterns.is_empty()
            || !schemas.shapes(&schemas.of_key(parts, None, |_| Ok(false))?)?.is_empty()
        {
            let declared = Dfa::of_words(declared, &self.meter)?;
            for (set, (keys, max)) in self.key_sets(parts)?.iter().enumerate() {
                let mut keys = keys.without(&declared)?;
                if self.spacing.is_bare() {
                    keys = keys.and(&regular::whole(PLAIN_KEY, &self.meter)?)?;
                }
                for (keys, matched) in self.regions(keys, &patterns)?.iter() {
                    let ids = schemas.of_key(parts, None, |it| Ok(matched.contains(&it)))?;
                    let value = self.after_key(&ids)?;
                    if value != DEAD {
                        let key = Procedure::at(match self.spacing.is_bare() {
                            true => self.raw(keys, *max, RETURN)?,
                            false => self.quoted(keys, *max)?,
                        });
                        let member = self.out.call(key, ONCE, value)?;
                        supply.regions.push((set, member, keys.count(*max, min)?))?;
                    }
                }
            }
        }
        let members = self.meter.collect(supply.regions.iter().map(|it| it.1))?;
        self.out.breadth += members.len();
        let first = Procedure { entry: self.out.fork(&members)?, calls_first: true };
        let again = self.out.call(first, ONCE, RETURN)?;
        let later = Procedure::at(self.comma(true, again)?);
        let capacity = supply.count(|_| true).min(min);
        if capacity > 1 {
            self.supplies.push(Supply { capacity, ..supply })?;
        }
        Ok(Others { first, later, capacity })
    }

    /// What `propertyNames` allows, as sets of strings with a maximum length.
    fn key_sets(&self, parts: &[Id]) -> Result<List<(Dfa, Option<u32>)>> {
        let schemas = self.schemas;
        let ids = self.meter.collect(schemas.each(parts).filter_map(|part| part.property_names))?;
        let (mut sets, mut words) = (self.meter.list(), self.meter.list());
        for shape in schemas.shapes(&ids)?.iter().filter(|shape| shape.types & STRING != 0) {
            let Some(values) = schemas.listed(shape) else {
                schemas.exclude_rivals(shape, STRING)?;
                sets.push(self.strings(&shape.parts)?)?;
                continue;
            };
            for value in values {
                if schemas.fits(shape, value, For::EveryReader)? {
                    words.extend(value.as_str())?;
                }
            }
        }
        sets.push((Dfa::of_words(&words.into_set(), &self.meter)?, None))?;
        Ok(sets)
    }

    /// Divides keys by which patterns they match.
    fn regions(&self, keys: Dfa, patterns: &[PatternId]) -> Result<List<(Dfa, Shared<PatternId>)>> {
        let none = self.meter.list().share()?;
        let mut regions = self.meter.collect((!keys.is_empty()).then_some((keys, none)))?;
        for &id in patterns {
            let (pattern, mut divided) = (&self.schemas.patterns[id as usize], self.meter.list());
            while let Some((keys, matched)) = regions.pop() {
                let also = self.meter.collect(matched.iter().copied().chain([id]))?.share()?;
                let halves = [(keys.and(pattern)?, also), (keys.without(pattern)?, matched)];
                divided.extend(halves.into_iter().filter(|half| !half.0.is_empty()))?;
            }
            regions = divided;
        }
        Ok(regions)
    }
}
