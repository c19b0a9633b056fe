//! Whether a given value is valid: for the values of an `enum`, and the names of properties.

use std::cmp::Ordering;

use super::json::{Json, Kind, Number};
use super::keywords::{Bound, FRACTION, INTEGER, Id, Keywords, type_of};
use super::meter::Result;
use super::shapes::{Schemas, Shape};

/// Readers differ on formats and on long numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum For {
    EveryReader,
    SomeReader,
}

fn is_within(number: &Number, bound: &Bound, whom: For) -> bool {
    let inside = if bound.upper { Ordering::Less } else { Ordering::Greater };
    let holds = |order: Ordering| order == inside || order.is_eq() && !bound.exclusive;
    let other = bound.number;
    let orders = [
        number.exact.cmp(&other.exact),
        number.compare_mixed(other),
        number.compare_doubles(other),
    ];
    if whom == For::EveryReader {
        orders.into_iter().all(holds)
    } else {
        orders.into_iter().any(holds)
    }
}

impl Schemas<'_> {
    fn is_valid(&self, ids: &[Id], value: &Json, whom: For) -> Result<bool> {
        for shape in self.shapes(ids)?.iter() {
            if self.fits(shape, value, whom)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn is_valid_name(&self, parts: &[Id], name: &str, whom: For) -> Result<bool> {
        let ids = self.meter.collect(self.each(parts).filter_map(|part| part.property_names))?;
        let _copy = self.meter.charge(name.len())?;
        Ok(ids.is_empty()
            || self.is_valid(&ids, &Json { at: 0, kind: Kind::String(name.into()) }, whom)?)
    }

    pub fn fits(&self, shape: &Shape, value: &Json, whom: For) -> Result<bool> {
        self.meter.work(1 + shape.parts.len())?;
        let types = match &value.kind {
            Kind::Number(number) if whom == For::SomeReader && number.double.fract() == 0.0 => {
                INTEGER | FRACTION
            }
            _ => type_of(value),
        };
        if shape.types & types == 0 {
            return Ok(false);
        }
        for part in self.each(&shape.parts) {
            if !self.is_listed(part, value, whom)? || !self.has_own(part, value, whom)? {
                return Ok(false);
            }
        }
        if !self.has_valid_contents(&shape.parts, value, whom)? {
            return Ok(false);
        }
        if whom == For::EveryReader {
            for rivals in shape.taken.iter().flat_map(|&taken| self.rivals(taken)) {
                for rival in rivals?.1.iter() {
                    if self.fits(rival, value, For::SomeReader)? {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    fn is_listed(&self, part: &Keywords, value: &Json, whom: For) -> Result<bool> {
        let Some(values) = &part.values else { return Ok(true) };
        let first = values.partition_point(|it| it.compare(value, false).is_lt());
        for alike in values[first..].iter().take_while(|it| it.compare(value, false).is_eq()) {
            self.meter.work(1 + value.items().len() + value.members().len())?;
            if whom == For::SomeReader || alike.compare(value, true).is_eq() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Checks the keywords that hold no subschema.
    fn has_own(&self, part: &Keywords, value: &Json, whom: For) -> Result<bool> {
        Ok(match &value.kind {
            Kind::Null | Kind::Bool(_) => true,
            Kind::Number(number) => {
                self.meter.work(
                    number.exact.digits.len() + number.exact.exponent.unsigned_abs() as usize,
                )?;
                part.bounds.iter().all(|bound| is_within(number, bound, whom))
                    && part.step.is_none_or(|step| step.divides(&number.exact))
            }
            Kind::String(text) => {
                self.meter.work(text.len() / 16)?;
                let format = part.format.filter(|_| whom == For::EveryReader);
                for pattern in part.pattern.into_iter().chain(format) {
                    if !self.matches(pattern, text)? {
                        return Ok(false);
                    }
                }
                part.length.allows(text.chars().count())
            }
            Kind::Array(items) => {
                let checked = if part.unique.is_some() { &items[..] } else { &[] };
                let order = |a: &&Json, b: &&Json| a.compare(b, whom == For::SomeReader);
                let mut sorted = self.meter.collect(checked)?;
                sorted.sort_unstable_by(order);
                part.item_count.allows(items.len())
                    && sorted.is_sorted_by(|a, b| order(a, b).is_lt())
            }
            Kind::Object(members) => {
                self.meter.work(part.required.len())?;
                part.property_count.allows(members.len())
                    && part.required.iter().all(|name| value.get(name).is_some())
            }
        })
    }

    fn has_valid_contents(&self, parts: &[Id], value: &Json, whom: For) -> Result<bool> {
        for (index, item) in value.items().iter().enumerate() {
            if !self.is_valid(&self.of_item(parts, index)?, item, whom)? {
                return Ok(false);
            }
        }
        for member in value.members() {
            if !self.is_valid_name(parts, &member.name, whom)?
                || !self.is_valid(&self.of_property(parts, &member.name)?, &member.value, whom)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
