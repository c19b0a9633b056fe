//! The filters that `guard.rs` puts into a template. They pass on every value that is fit to use.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::invalid;

pub const WEIGHED: &str = "_weighed";
pub const COPIED: &str = "_copied";
pub const FACTOR: &str = "_factor";

const DEEPEST: usize = 32;
const ITEMS_PER_FUEL: u64 = 16;
const BYTES_PER_FUEL: u64 = 64;

pub fn add_filters(environment: &mut Environment<'_>) {
    environment.add_filter(WEIGHED, |state: &State, value: Value| {
        // Otherwise views of views could pile up, each of which takes stack to read.
        let is_view = value.kind() == ValueKind::Iterable;
        if is_view { copy(state, value) } else { Weight::of(state, &value).map(|_| value) }
    });
    environment.add_filter(COPIED, copy);
    environment.add_filter(FACTOR, |value: Value| match value.as_object() {
        Some(_) => Err(invalid("only numbers and text can be multiplied")),
        None => Ok(value),
    });
}

/// The size of a value, with whatever it holds twice counted twice.
#[derive(Default)]
pub struct Weight {
    pub items: u64,
    pub bytes: u64,
    pub depth: usize,
}

impl Weight {
    /// Charges for the walk, and fails if the fuel that is left could not pay to write the value out.
    pub fn of(state: &State, value: &Value) -> Result<Self, Error> {
        let mut weight = Self::default();
        weight.add(state, value, 0)?;
        afford(state, weight.bytes).map(|()| weight)
    }

    fn add(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > DEEPEST {
            return Err(invalid(format!("a value is nested over {DEEPEST} deep")));
        }
        (self.items, self.depth) = (self.items + 1, self.depth.max(depth));
        self.bytes += value.as_str().map_or(0, str::len) as u64;
        if self.items.is_multiple_of(ITEMS_PER_FUEL) {
            state.consume_fuel(1)?;
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        let mut add = |item: Value| self.add(state, &item, depth + 1);
        match value.kind() {
            ValueKind::Map => object
                .try_iter_pairs()
                .into_iter()
                .flatten()
                .flat_map(<[_; 2]>::from)
                .try_for_each(&mut add),
            _ => object.try_iter().into_iter().flatten().try_for_each(&mut add),
        }
    }
}

/// Fails if the fuel that is left could not pay for so many bytes.
pub fn afford(state: &State, bytes: u64) -> Result<(), Error> {
    let is_short = state.fuel_levels().is_some_and(|(_, left)| bytes / BYTES_PER_FUEL > left);
    if is_short { Err(ErrorKind::OutOfFuel.into()) } else { Ok(()) }
}

/// The value as plain data, which refers to no namespace, macro or loop.
fn copy(state: &State, value: Value) -> Result<Value, Error> {
    fn plain(value: Value) -> Value {
        let Some(object) = value.as_object() else { return value };
        if value.kind() == ValueKind::Map {
            let pairs = object.try_iter_pairs().into_iter().flatten();
            return Value::from_pairs(pairs.map(|(key, item)| (plain(key), plain(item))));
        }
        let items: Vec<_> = object.try_iter().into_iter().flatten().map(plain).collect();
        if value.is_tuple() { Tuple::from(items).into() } else { items.into() }
    }
    // A copy takes a slot for each item.
    state.consume_fuel(Weight::of(state, &value)?.items / 2)?;
    Ok(plain(value))
}
