//! Objects: the declared properties in the schema's order, and then any others.

use super::Writer;
use super::assembler::{DEAD, ONCE, Procedure};
use super::constants::write_key;
use super::keys::Others;
use crate::gbnf::automaton::{NodeId, RETURN};
use crate::schema::keywords::{Count, Id};
use crate::schema::meter::{List, Result};
use crate::schema::validation::For;

#[derive(Clone, Copy)]
pub struct Property {
    /// Its key, its value and the white space after.
    pub member: Procedure,
    pub required: bool,
}

impl<'a> Writer<'a> {
    /// `tags` are required too. If `is_closed`, it has only the properties that it names.
    pub(super) fn object(
        &mut self,
        parts: &[Id],
        tags: &[&'a str],
        is_closed: bool,
    ) -> Result<NodeId> {
        let count = self.schemas.count(parts, |part| part.property_count);
        let (names, mut properties) = (self.property_names(parts, tags)?, self.meter.list());
        for &(name, required) in names.iter() {
            properties
                .push(Property { member: self.declared(parts, name, required)?, required })?;
        }
        let names = self.meter.collect(names.iter().map(|it| it.0))?.into_set();
        let others = if is_closed { Others::NONE } else { self.others(parts, &names, count.min)? };
        self.members(&properties, others, count, None)
    }

    /// In the order in which they are written, each with whether it is required.
    pub(super) fn property_names(
        &self,
        parts: &[Id],
        tags: &[&'a str],
    ) -> Result<List<(&'a str, bool)>> {
        let schemas = self.schemas;
        let required = schemas.each(parts).flat_map(|part| &*part.required).chain(tags);
        let sorted = self.meter.collect(required.clone().copied())?.into_set();
        let (mut seen, mut names) = (self.meter.table(), self.meter.list());
        for &name in schemas.each(parts).flat_map(|part| &*part.names).chain(required) {
            if seen.insert(name, ())? {
                names.push((name, sorted.binary_search(&name).is_ok()))?;
            }
        }
        if self.spacing.is_bare() {
            let lower = |name: &'a str| name.chars().flat_map(char::to_lowercase);
            names.sort_unstable_by(|a, b| lower(a.0).cmp(lower(b.0)).then(a.cmp(b)));
        }
        Ok(names)
    }

    /// Whether nothing in these parts asks for keys beside those that they name.
    pub(super) fn says_nothing_of_others(&self, parts: &[Id]) -> bool {
        let named = self.schemas.each(parts).map(|part| part.names.len()).max().unwrap_or(0);
        self.schemas.each(parts).all(|part| {
            part.other_properties.or(part.property_names).is_none()
                && part.pattern_properties.is_empty()
                && part.property_count.min as usize <= named
        })
    }

    fn declared(&mut self, parts: &[Id], name: &'a str, required: bool) -> Result<Procedure> {
        let ids = self.schemas.of_property(parts, name)?;
        let mut entry = DEAD;
        if self.schemas.is_valid_name(parts, name, For::EveryReader)? {
            let mut key = self.meter.list();
            write_key(name, self.spacing, &mut key)?;
            let value = self.after_key(&ids)?;
            entry = self.out.literal(&key, value)?;
        }
        self.note_property(entry, (name, required), &ids).map(|()| Procedure::at(entry))
    }

    /// Remembers a required one, to say why a schema matches nothing.
    pub(super) fn note_property(
        &mut self,
        entry: NodeId,
        (name, required): (&'a str, bool),
        ids: &[Id],
    ) -> Result<()> {
        let first = ids.first().filter(|_| required);
        self.required.extend(first.map(|&id| (entry, self.schemas.get(id).at, name)))
    }

    /// The rest of a member whose value has these subschemas.
    pub(super) fn after_key(&mut self, ids: &[Id]) -> Result<NodeId> {
        let (value, after) = (self.value(ids, None)?, self.gap(RETURN)?);
        let value = self.out.call(value, ONCE, after)?;
        let spaced = self.after_separator(value)?;
        let colon = self.out.literal(b":", spaced)?;
        self.gap(colon)
    }

    /// Built from the end backwards, for each place in the list and each number of members before it.
    /// With an `end`, there are no brackets and commas, and that node follows the last member.
    pub(super) fn members(
        &mut self,
        properties: &[Property],
        others: Others,
        count: Count,
        end: Option<NodeId>,
    ) -> Result<NodeId> {
        self.out.breadth += properties.iter().filter(|it| !it.required).count();
        let has_others = others.first.entry != DEAD;
        // Beyond this, the number of members makes no difference.
        let top = match count.max {
            Some(max) if has_others || (max as usize) < properties.len() => max,
            _ => count.min,
        };
        let top = top.max(1) as usize;
        let close = end.map_or_else(|| self.out.literal(b"}", RETURN), Ok)?;
        let mut required_before = properties.iter().filter(|it| it.required).count();
        let mut may_close = true;
        // By the number written: where the next member begins, and where the last one has ended.
        let (mut begins, mut ends): (List<NodeId>, List<NodeId>) =
            (self.meter.list(), self.meter.list());
        let mut later_fewest = 0;
        for place in (0..=properties.len()).rev() {
            let property = properties.get(place);
            if property.is_some_and(|it| it.required) {
                (required_before, may_close) = (required_before - 1, false);
            }
            let fewest = required_before.min(top);
            let (mut our_begins, mut our_ends) = (self.meter.list(), self.meter.list());
            for written in fewest..=place.min(top) {
                let later =
                    |nodes: &[NodeId], written: usize| nodes[written.min(top) - later_fewest];
                let begin = match property {
                    _ if count.is_passed(written + 1) => DEAD,
                    Some(property) => {
                        let ours =
                            self.out.call(property.member, ONCE, later(&ends, written + 1))?;
                        let skipped =
                            if property.required { DEAD } else { later(&begins, written) };
                        self.out.fork(&[ours, skipped])?
                    }
                    None if count.after(written).min > others.capacity => DEAD,
                    None => {
                        let more = self.out.call(others.later, count.after(written + 1), close)?;
                        self.out.call(others.first, ONCE, more)?
                    }
                };
                let distinct = has_others && may_close;
                let more = match written {
                    _ if end.is_some() => begin,
                    0 => self.out.distinct(distinct, begin)?,
                    _ => self.comma(distinct, begin)?,
                };
                our_begins.push(begin)?;
                our_ends.push(self.out.fork(&[
                    more,
                    if may_close && count.allows(written) { close } else { DEAD },
                ])?)?;
            }
            (begins, ends, later_fewest) = (our_begins, our_ends, fewest);
        }
        if end.is_some() {
            return Ok(ends[0]);
        }
        let inside = self.gap(ends[0])?;
        self.out.literal(b"{", inside)
    }
}
