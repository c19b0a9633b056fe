//! `oneOf`: showing that what is generated for one option is valid for no other.

use super::json::{Json, Kind};
use super::keywords::*;
use super::meter::{List, Result, refuse};
use super::shapes::{Schemas, Shape};
use super::validation::For;

/// How far into properties and items a difference is looked for.
const MAX_DEPTH: usize = 4;

/// Values of these types are listed one by one.
pub static LISTED: [Json; 3] = [
    Json { at: 0, kind: Kind::Null },
    Json { at: 0, kind: Kind::Bool(true) },
    Json { at: 0, kind: Kind::Bool(false) },
];

impl<'a> Schemas<'a> {
    /// An `enum` or `const` that holds all values of a shape.
    pub fn listed(&self, shape: &Shape) -> Option<&[&'a Json]> {
        let lists = shape.parts.iter().filter_map(|&part| self.get(part).values.as_deref());
        lists.min_by_key(|values| values.len())
    }

    /// Refuses a shape whose values of one type may be valid for another option of its `oneOf`.
    /// Returns the optional properties that must be written to tell it from them.
    pub fn exclude_rivals(&self, shape: &Shape, kind: Types) -> Result<List<&'a str>> {
        let mut tags = self.meter.list();
        for rivals in shape.taken.iter().flat_map(|&taken| self.rivals(taken)) {
            let (at, rivals) = rivals?;
            self.meter.turn_to(at, "\"oneOf\"");
            for rival in rivals.iter() {
                if kind == OBJECT && self.is_tag(&tags, shape, rival)? {
                    continue;
                }
                if !self.differ(shape, rival, kind, 0)? {
                    let Some(tag) = self.find_tag(shape, rival, kind)? else {
                        if shape.taken.iter().any(|&(holder, _)| self.get(holder).is_lenient) {
                            continue;
                        }
                        let cause = "the options of \"oneOf\" do not plainly exclude each other; \
                            use \"anyOf\" if a value may match several";
                        return refuse(at, cause);
                    };
                    tags.push(tag)?;
                }
            }
        }
        Ok(tags)
    }

    fn is_tag(&self, names: &[&str], ours: &Shape, theirs: &Shape) -> Result<bool> {
        for name in names {
            if self.property_differs(ours, theirs, name, 0)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A property with listed values, none of which the rival takes.
    fn find_tag(&self, ours: &Shape, theirs: &Shape, kind: Types) -> Result<Option<&'a str>> {
        for &name in self.each(&ours.parts).filter(|_| kind == OBJECT).flat_map(|it| &*it.names) {
            let shapes = self.shapes(&self.of_property(&ours.parts, name)?)?;
            if !shapes.is_empty()
                && shapes.iter().all(|shape| self.listed(shape).is_some())
                && self.property_differs(ours, theirs, name, 0)?
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn property_differs(
        &self,
        ours: &Shape,
        theirs: &Shape,
        name: &str,
        depth: usize,
    ) -> Result<bool> {
        let (ours, theirs) =
            (self.of_property(&ours.parts, name)?, self.of_property(&theirs.parts, name)?);
        self.all_differ(&ours, &theirs, depth + 1)
    }

    fn all_differ(&self, ours: &[Id], theirs: &[Id], depth: usize) -> Result<bool> {
        let (ours, theirs) = (self.shapes(ours)?, self.shapes(theirs)?);
        for our in ours.iter() {
            for their in theirs.iter() {
                if depth > MAX_DEPTH || !self.differ(our, their, ANY, depth)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// True only if no value of these types has both shapes.
    fn differ(&self, ours: &Shape, theirs: &Shape, types: Types, depth: usize) -> Result<bool> {
        self.meter.work(1 + ours.parts.len() + theirs.parts.len())?;
        let shared = ours.types & theirs.types & types;
        if shared == 0 {
            return Ok(true);
        }
        if let Some(values) = self.listed(ours).or(self.listed(theirs)) {
            let among = if types & NUMBER == 0 { types } else { types | NUMBER };
            for value in values.iter().filter(|value| type_of(value) & among != 0) {
                if self.fits(theirs, value, For::SomeReader)?
                    && self.fits(ours, value, For::SomeReader)?
                {
                    return Ok(false);
                }
            }
            return Ok(true);
        }
        let apart =
            |which| self.count(&ours.parts, which).and(self.count(&theirs.parts, which)).is_empty();
        Ok(shared & (NULL | BOOLEAN) == 0
            && (shared & NUMBER == 0 || self.ranges_differ(ours, theirs)?)
            && (shared & STRING == 0
                || apart(|it| it.length)
                || self.patterns_differ(ours, theirs)?)
            && (shared & ARRAY == 0
                || apart(|it| it.item_count)
                || self.items_differ(ours, theirs, depth)?)
            && (shared & OBJECT == 0
                || apart(|it| it.property_count)
                || self.properties_differ(ours, theirs, depth)?))
    }

    fn ranges_differ(&self, ours: &Shape, theirs: &Shape) -> Result<bool> {
        let bounds =
            self.each(&ours.parts).chain(self.each(&theirs.parts)).flat_map(|it| &*it.bounds);
        self.meter.work(bounds.clone().count().pow(2))?;
        Ok(bounds.clone().filter(|bound| bound.upper).any(|high| {
            bounds.clone().filter(|bound| !bound.upper).any(|low| {
                high.number.double < low.number.double
                    || high.number.exact == low.number.exact && (high.exclusive || low.exclusive)
            })
        }))
    }

    fn patterns_differ(&self, ours: &Shape, theirs: &Shape) -> Result<bool> {
        let parts = self.each(&ours.parts).chain(self.each(&theirs.parts));
        Ok(self.intersection(&self.meter.collect(parts.filter_map(|it| it.pattern))?)?.is_empty())
    }

    fn items_differ(&self, ours: &Shape, theirs: &Shape, depth: usize) -> Result<bool> {
        let parts = self.each(&ours.parts).chain(self.each(&theirs.parts));
        let certain = parts.clone().map(|part| part.item_count.min as usize).max().unwrap_or(0);
        let kinds = parts.map(|part| part.first_items.len() + 1).max().unwrap_or(0);
        for index in 0..certain.min(kinds) {
            let (ours, theirs) =
                (self.of_item(&ours.parts, index)?, self.of_item(&theirs.parts, index)?);
            if self.all_differ(&ours, &theirs, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// By a property that either requires.
    fn properties_differ(&self, ours: &Shape, theirs: &Shape, depth: usize) -> Result<bool> {
        for name in
            self.each(&ours.parts).chain(self.each(&theirs.parts)).flat_map(|it| &*it.required)
        {
            if self.property_differs(ours, theirs, name, depth)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
