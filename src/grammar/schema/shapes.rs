//! Multiplies `$ref`, `allOf`, `anyOf` and `oneOf` out into alternatives that have none of them.
//!
//! Only the value's own level is expanded. Its properties and items stay lists of subschemas, so a
//! definition is expanded once however many paths lead to it.

use std::cell::RefCell;

use super::keywords::{ANY, Count, Id, Keywords, PatternId, Types};
use super::meter::{List, Meter, Result, Shared, Table, refuse};
use super::regular::Dfa;

const MAX_ALTERNATIVES: usize = 10_000;
/// Of references and combinations on one value.
const MAX_DEPTH: usize = 100;

/// One alternative: the values that satisfy the own keywords of every part.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub types: Types,
    pub parts: Shared<Id>,
    /// Each subschema with a `oneOf` that led here, and the index of the option that was taken.
    pub taken: Shared<(Id, usize)>,
}

/// All subschemas that the root reaches.
pub struct Schemas<'a> {
    keywords: List<Box<Keywords<'a>>>,
    pub patterns: List<Dfa>,
    expanded: RefCell<Table<Shared<Id>, Shared<Shape>>>,
    pub meter: Meter,
}

impl<'a> Schemas<'a> {
    pub fn new(keywords: List<Box<Keywords<'a>>>, patterns: List<Dfa>, meter: &Meter) -> Self {
        Self { keywords, patterns, expanded: RefCell::new(meter.table()), meter: meter.clone() }
    }

    pub fn get(&self, id: Id) -> &Keywords<'a> {
        &self.keywords[id as usize]
    }

    pub fn each(&self, parts: &[Id]) -> impl Iterator<Item = &Keywords<'a>> + Clone {
        parts.iter().map(|&id| self.get(id))
    }

    pub fn count(&self, parts: &[Id], which: fn(&Keywords) -> Count) -> Count {
        self.each(parts).map(which).fold(Count::default(), Count::and)
    }

    pub fn matches(&self, pattern: PatternId, text: &str) -> Result<bool> {
        self.meter.work(text.len() + 1)?;
        Ok(self.patterns[pattern as usize].matches(text))
    }

    /// The strings that match all of these.
    pub fn intersection(&self, patterns: &[PatternId]) -> Result<Dfa> {
        let everything = Dfa::everything(&self.meter)?;
        patterns.iter().try_fold(everything, |all, &id| all.and(&self.patterns[id as usize]))
    }

    /// The subschemas for an array's item.
    pub fn of_item(&self, parts: &[Id], index: usize) -> Result<List<Id>> {
        self.meter.work(parts.len())?;
        self.meter.collect(self.each(parts).filter_map(|part| part.item(index)))
    }

    /// The subschemas for an object's property.
    pub fn of_property(&self, parts: &[Id], name: &str) -> Result<List<Id>> {
        self.of_key(parts, Some(name), |pattern| self.matches(pattern, name))
    }

    /// The same for keys that match certain patterns, and with no `name` are declared nowhere.
    pub fn of_key(
        &self,
        parts: &[Id],
        name: Option<&str>,
        matches: impl Fn(PatternId) -> Result<bool>,
    ) -> Result<List<Id>> {
        let mut ids = self.meter.list();
        for part in self.each(parts) {
            self.meter.work(1 + name.map_or(0, str::len) / 16)?;
            let before = ids.len();
            ids.extend(name.and_then(|name| part.properties.get(name)).copied())?;
            for &(pattern, id) in part.pattern_properties.iter() {
                ids.extend(matches(pattern)?.then_some(id))?;
            }
            if ids.len() == before {
                ids.extend(part.other_properties)?;
            }
        }
        Ok(ids)
    }

    /// The alternatives for a value that must satisfy all of `ids`.
    pub fn shapes(&self, ids: &[Id]) -> Result<Shared<Shape>> {
        if let Some(known) = self.expanded.borrow().get(ids) {
            return Ok(known.clone());
        }
        let mut shapes = self.alone(ANY, None)?;
        for &id in ids {
            shapes = self.product(&shapes, &self.expand(id, &mut Vec::new())?)?;
        }
        self.remember(ids, shapes)
    }

    fn remember(&self, ids: &[Id], shapes: List<Shape>) -> Result<Shared<Shape>> {
        let (ids, shapes) = (self.meter.collect(ids.iter().copied())?.share()?, shapes.share()?);
        self.expanded.borrow_mut().insert(ids, shapes.clone())?;
        Ok(shapes)
    }

    fn alone(&self, types: Types, part: Option<Id>) -> Result<List<Shape>> {
        let (parts, taken) = (self.meter.collect(part)?.share()?, self.meter.list().share()?);
        self.meter.collect((types != 0).then_some(Shape { types, parts, taken }))
    }

    /// `path` holds the subschemas that are being expanded.
    fn expand(&self, id: Id, path: &mut Vec<Id>) -> Result<Shared<Shape>> {
        if let Some(known) = self.expanded.borrow().get(&[id][..]) {
            return Ok(known.clone());
        }
        let keywords = self.get(id);
        if path.contains(&id) {
            return refuse(keywords.at, "a \"$ref\" leads back to this schema, on the same value");
        }
        if path.len() == MAX_DEPTH {
            let cause = format!("references on one value nest beyond the limit of {MAX_DEPTH}");
            return refuse(keywords.at, cause);
        }
        path.push(id);
        let narrows = keywords.narrowed != 0 || keywords.values.is_some();
        let mut shapes = self.alone(keywords.types, narrows.then_some(id))?;
        let mut narrow = |others: &[Shape]| {
            self.meter.turn_to(keywords.at, "the schema");
            self.product(&shapes, others).map(|both| shapes = both)
        };
        for &other in keywords.all_of.iter() {
            narrow(&self.expand(other, path)?)?;
        }
        let one_of = keywords.one_of.as_ref().map(|(_, options)| (options, true));
        for (options, is_exclusive) in keywords.any_of.iter().map(|it| (it, false)).chain(one_of) {
            let mut any = self.meter.list();
            for (index, &option) in options.iter().enumerate() {
                for mut shape in self.expand(option, path)?.iter().cloned() {
                    if is_exclusive {
                        shape.taken = self.joined(&shape.taken, &[(id, index)])?;
                    }
                    any.push(shape)?;
                }
                self.check_count(&any)?;
            }
            narrow(&any)?;
        }
        path.pop();
        self.remember(&[id], shapes)
    }

    fn check_count(&self, shapes: &[Shape]) -> Result<()> {
        if shapes.len() > MAX_ALTERNATIVES {
            return self
                .meter
                .beyond(format_args!("{MAX_ALTERNATIVES} alternatives for one value"));
        }
        Ok(())
    }

    fn product(&self, ours: &[Shape], theirs: &[Shape]) -> Result<List<Shape>> {
        self.meter.work(ours.len() * theirs.len())?;
        let (mut shapes, mut seen) = (self.meter.list(), self.meter.table());
        for our in ours {
            for their in theirs.iter().filter(|their| our.types & their.types != 0) {
                let shape = Shape {
                    types: our.types & their.types,
                    parts: self.joined(&our.parts, &their.parts)?,
                    taken: self.joined(&our.taken, &their.taken)?,
                };
                if seen.insert(shape.clone(), ())? {
                    shapes.push(shape)?;
                }
                self.check_count(&shapes)?;
            }
        }
        Ok(shapes)
    }

    /// Keeps the order, which decides the order of properties.
    fn joined<T: Copy + PartialEq>(&self, ours: &Shared<T>, theirs: &[T]) -> Result<Shared<T>> {
        self.meter.work(ours.len() + ours.len() * theirs.len() / 8)?;
        let mut new = theirs.iter().filter(|their| !ours.contains(their)).peekable();
        if new.peek().is_none() {
            return Ok(ours.clone());
        }
        self.meter.collect(ours.iter().chain(new).copied())?.share()
    }

    /// The alternatives of the options that a `oneOf` did not take, and the keyword's place.
    pub fn rivals(
        &self,
        (holder, taken): (Id, usize),
    ) -> impl Iterator<Item = Result<(u32, Shared<Shape>)>> {
        self.get(holder).one_of.iter().flat_map(move |(at, options)| {
            let others = options.iter().enumerate().filter(move |&(index, _)| index != taken);
            others.map(|(_, &option)| Ok((*at, self.shapes(&[option])?)))
        })
    }
}
