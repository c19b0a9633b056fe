//! Arrays, and sets.

use super::Writer;
use super::assembler::{DEAD, ONCE, Procedure};
use super::constants::Texts;
use crate::gbnf::automaton::{NodeId, RETURN};
use crate::schema::keywords::{ARRAY, Id, NUMBER, OBJECT, STRING, type_of};
use crate::schema::meter::{Result, Stop, refuse};

impl Writer<'_> {
    pub(super) fn array(&mut self, parts: &[Id]) -> Result<NodeId> {
        let schemas = self.schemas;
        let count = schemas.count(parts, |part| part.item_count);
        let first_items = schemas.each(parts).map(|part| part.first_items.len()).max().unwrap_or(0);
        let mut unique =
            schemas.each(parts).find_map(|part| part.unique).filter(|_| !count.is_passed(2));
        if let Some(at) = unique {
            let checked = match first_items {
                0 => self.check_set(&schemas.of_item(parts, 0)?, count.min, at),
                _ => refuse(at, "\"uniqueItems\" is not supported in a tuple"),
            };
            match checked {
                Err(Stop::Fault(..)) if schemas.each(parts).any(|it| it.is_lenient) => {
                    unique = None
                }
                checked => checked?,
            }
        }

        // The items up to `unrolled` have nodes of their own, and the others are counted.
        let unrolled = first_items.max(1).min(count.max.map_or(usize::MAX, |max| max as usize));
        let close = self.out.literal(b"]", RETURN)?;
        let mut next = if count.allows(unrolled) { close } else { DEAD };
        if !count.is_passed(unrolled + 1) {
            let item = self.item(parts, unrolled, unique, RETURN)?;
            next = self.out.call(Procedure::at(item), count.after(unrolled), close)?;
        }
        for index in (0..unrolled).rev() {
            let item = self.item(parts, index, unique, next)?;
            next = self.out.fork(&[item, if count.allows(index) { close } else { DEAD }])?;
        }
        let inside = self.gap(next)?;
        self.out.literal(b"[", inside)
    }

    /// With the comma before it, and the white space after it.
    fn item(
        &mut self,
        parts: &[Id],
        index: usize,
        unique: Option<u32>,
        next: NodeId,
    ) -> Result<NodeId> {
        let value = self.value(&self.schemas.of_item(parts, index)?, unique)?;
        let after = self.gap(next)?;
        let item = self.out.call(value, ONCE, after)?;
        if index == 0 {
            self.out.distinct(unique.is_some(), item)
        } else {
            self.comma(unique.is_some(), item)
        }
    }

    /// Refuses a set whose items are not scalars, or may run out before there are `min`.
    fn check_set(&mut self, item: &[Id], min: u32, at: u32) -> Result<()> {
        let (mut texts, mut strings, mut numbers) = (Texts::new(self.spacing, &self.meter), 0, 0);
        let is_scalar = |types| types & !(ARRAY | OBJECT) != 0;
        for shape in self.schemas.shapes(item)?.iter() {
            let listed = self.schemas.listed(shape);
            if !is_scalar(shape.types)
                || listed.is_some_and(|all| !all.iter().all(|it| is_scalar(type_of(it))))
            {
                return refuse(at, "\"uniqueItems\" is not supported over arrays or objects");
            }
            self.add_listed(shape, Some(at), &mut texts)?;
            if listed.is_none() && min > 1 && shape.types & STRING != 0 {
                let (dfa, max) = self.strings(&shape.parts)?;
                strings = dfa.count(max, min)?.max(strings);
            }
            if listed.is_none() && min > 1 && shape.types & NUMBER != 0 {
                numbers = self
                    .numbers(shape, true)?
                    .spellings(&self.meter)?
                    .count(None, min)?
                    .max(numbers);
            }
        }
        // A listed value may be one of the strings or numbers too.
        let texts = texts.sorted()?;
        let listed =
            |firsts: &[u8]| texts.iter().filter(|it| firsts.contains(&it[0])).count() as u32;
        let values = listed(b"ntf")
            + listed(&[self.spacing.quote()]).max(strings)
            + listed(b"-0123456789").max(numbers);
        if min > 1 && values < min {
            let cause =
                format!("\"uniqueItems\" needs {min} different values, and {values} were found");
            return refuse(at, cause);
        }
        Ok(())
    }
}
