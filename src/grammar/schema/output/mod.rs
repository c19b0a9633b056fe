//! From subschemas to the engine's automaton: a procedure for each kind of value.

mod arguments;
mod arrays;
mod assembler;
mod characters;
mod constants;
mod keys;
mod objects;
mod pruning;
mod reply;
mod scalars;

use self::assembler::{Assembler, DEAD, ONCE, Procedure};
use self::constants::Texts;
use self::keys::Supply;
pub use self::reply::write_reply;
use super::exclusion::LISTED;
use super::keywords::{ARRAY, Count, Id, NUMBER, OBJECT, PatternId, STRING, Types};
use super::meter::{List, Meter, Result, Shared, Table, refuse};
use super::regular::numbers::Numbers;
use super::shapes::{Schemas, Shape};
use super::validation::For;
use crate::gbnf::automaton::{Automaton, NodeId};
use queuellm_base::show::one_line;

/// Enough for indented JSON, and too little to pad with.
const SPACE: &str = r"[ \t]|\r?\n[ \t]{0,64}";
/// A longer `enum` gets a procedure of its own, for all values that refer to it.
const MAX_POOLED: usize = 16;
const MATCHES_NOTHING: &str = "the schema matches nothing";

/// What comes between the parts of the JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spacing {
    Compact,
    /// One space after each colon and comma.
    Spaced,
    Flexible,
    /// Compact, with keys sorted and bare, and strings unescaped between two of this marker.
    Bare(u8),
}

impl Spacing {
    fn quote(self) -> u8 {
        if let Self::Bare(marker) = self { marker } else { b'"' }
    }

    fn is_bare(self) -> bool {
        matches!(self, Self::Bare(_))
    }
}

/// What a procedure reads. Each is built once.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Piece<'a> {
    /// With the place of the `uniqueItems` that it is an item of.
    Value(Shared<Shape>, Option<u32>),
    Listed(Shape, Option<u32>),
    /// With whether its characters may have any spelling.
    String(Shared<PatternId>, Count, bool),
    Character,
    /// A tagged argument's string and the markup after it, with the types that it must not read as.
    RawString(Shape, Types),
    Number(Numbers),
    Array(Shared<Id>),
    /// With the tags that must be written.
    Object(Shared<Id>, Shared<&'a str>),
}

struct Writer<'a> {
    schemas: &'a Schemas<'a>,
    meter: Meter,
    out: Assembler,
    spacing: Spacing,
    /// An object that declares properties, and says nothing of others, gets no others.
    closes_objects: bool,
    /// Matches nothing unless the spacing is flexible.
    space: Procedure,
    pieces: Table<Piece<'a>, Procedure>,
    /// Values that have an entry and no nodes yet. They wait here so that nothing recurses.
    waiting: List<(NodeId, Shared<Shape>, Option<u32>)>,
    /// The member, place and name of each required property, to say why a schema matches nothing.
    required: List<(NodeId, u32, &'a str)>,
    supplies: List<Supply>,
    wide_mask_bytes: usize,
}

pub fn write(schemas: &Schemas, spacing: Spacing) -> Result<Automaton> {
    let (mut writer, at) = (Writer::new(schemas)?, schemas.get(0).at);
    writer.restyle(spacing)?;
    let start = writer.value(&[0], None)?.entry;
    writer.finish(start, &[(start, at)])?.map_or_else(|| refuse(at, MATCHES_NOTHING), Ok)
}

impl<'a> Writer<'a> {
    fn new(schemas: &'a Schemas<'a>) -> Result<Self> {
        let meter = &schemas.meter;
        Ok(Self {
            schemas,
            meter: meter.clone(),
            out: Assembler::new(meter)?,
            spacing: Spacing::Spaced,
            closes_objects: false,
            space: Procedure::at(DEAD),
            pieces: meter.table(),
            waiting: meter.list(),
            required: meter.list(),
            supplies: meter.list(),
            wide_mask_bytes: 0,
        })
    }

    /// Completes the values so far. Later ones have this spacing, and share only characters with them.
    fn restyle(&mut self, spacing: Spacing) -> Result<()> {
        self.fill_waiting()?;
        let character = self.pieces.get(&Piece::Character).copied();
        (self.spacing, self.pieces) = (spacing, self.meter.table());
        if let Some(character) = character {
            self.pieces.insert(Piece::Character, character)?;
        }
        let space = if spacing == Spacing::Flexible { self.verbatim(SPACE)? } else { DEAD };
        self.space = Procedure::at(space);
        Ok(())
    }

    fn fill_waiting(&mut self) -> Result<()> {
        while let Some((entry, shapes, unique)) = self.waiting.pop() {
            self.fill(entry, &shapes, unique)?;
        }
        Ok(())
    }

    /// `roots` has each schema's first node and its place. One that matches nothing is refused.
    /// `None` if they all match something, but `start` does not.
    fn finish(mut self, start: NodeId, roots: &[(NodeId, u32)]) -> Result<Option<Automaton>> {
        self.fill_waiting()?;
        self.meter.turn_to(0, "the schema");
        let live = self.out.live_nodes()?;
        if let Some(&(_, from)) = roots.iter().find(|root| !live[root.0 as usize]) {
            let to = roots.iter().map(|root| root.1).filter(|&at| at > from).min();
            let own = from..to.unwrap_or(u32::MAX);
            return match self
                .required
                .iter()
                .rfind(|it| own.contains(&it.1) && !live[it.0 as usize])
            {
                Some(&(_, at, name)) => {
                    let name = one_line(name, 64);
                    refuse(at, format!("{MATCHES_NOTHING}: no value fits \"{name}\""))
                }
                None => refuse(from, MATCHES_NOTHING),
            };
        }
        if !live[start as usize] {
            return Ok(None);
        }
        self.supplies.iter().try_for_each(|supply| supply.check(&live))?;
        let any_character = self.pieces.get(&Piece::Character).map(|it| it.entry);
        let wide_mask_bytes = self.wide_mask_bytes;
        Ok(Some(Automaton { any_character, wide_mask_bytes, ..self.out.finish(start, &live)? }))
    }

    fn piece(
        &mut self,
        piece: Piece<'a>,
        build: impl FnOnce(&mut Self) -> Result<NodeId>,
    ) -> Result<Procedure> {
        if let Some(&known) = self.pieces.get(&piece) {
            return Ok(known);
        }
        let calls_first = matches!(piece, Piece::Value(..));
        let procedure = Procedure { entry: build(self)?, calls_first };
        self.pieces.insert(piece, procedure).map(|_| procedure)
    }

    /// A value that satisfies all of `ids`.
    fn value(&mut self, ids: &[Id], unique: Option<u32>) -> Result<Procedure> {
        self.value_of(self.schemas.shapes(ids)?, unique)
    }

    fn value_of(&mut self, shapes: Shared<Shape>, unique: Option<u32>) -> Result<Procedure> {
        if shapes.is_empty() {
            return Ok(Procedure::at(DEAD));
        }
        self.meter.work(shapes.iter().map(|shape| 1 + shape.parts.len()).sum())?;
        self.piece(Piece::Value(shapes.clone(), unique), |writer| {
            let entry = writer.out.allot()?;
            writer.waiting.push((entry, shapes, unique)).map(|_| entry)
        })
    }

    fn fill(&mut self, entry: NodeId, shapes: &[Shape], unique: Option<u32>) -> Result<()> {
        let (mut pooled, mut options) = (Texts::new(self.spacing, &self.meter), self.meter.list());
        for shape in shapes {
            let at = shape.parts.first().map_or(0, |&part| self.schemas.get(part).at);
            self.meter.turn_to(at, "the schema");
            let listed = self.schemas.listed(shape);
            if listed.is_some_and(|values| values.len() > MAX_POOLED) {
                let own = self.piece(Piece::Listed(shape.clone(), unique), |writer| {
                    let mut texts = Texts::new(writer.spacing, &writer.meter);
                    writer.add_listed(shape, unique, &mut texts)?;
                    writer.trie(&texts)
                })?;
                options.push(own.entry)?;
                continue;
            }
            self.add_listed(shape, unique, &mut pooled)?;
            let kinds: &[Types] = match unique {
                _ if listed.is_some() => &[],
                Some(_) => &[NUMBER, STRING],
                None => &[NUMBER, STRING, ARRAY, OBJECT],
            };
            for &kind in kinds.iter().filter(|&kind| shape.types & kind != 0) {
                let tags = self.schemas.exclude_rivals(shape, kind)?.share()?;
                self.meter.turn_to(at, "the schema");
                options.push(self.of_kind(shape, kind, tags, unique.is_some())?.entry)?;
            }
        }
        options.push(self.trie(&pooled)?)?;
        // Each ends by returning, so going to its entry is calling it last.
        let options = options.into_set();
        self.out.breadth += options.len() - 1;
        self.out.set_fork(entry, &options)
    }

    fn of_kind(
        &mut self,
        shape: &Shape,
        kind: Types,
        tags: Shared<&'a str>,
        one_spelling: bool,
    ) -> Result<Procedure> {
        let parts = shape.parts.iter().filter(|&&id| self.schemas.get(id).narrowed & kind != 0);
        let parts = self.meter.collect(parts.copied())?.share()?;
        match kind {
            NUMBER => self.number(shape, one_spelling),
            STRING => self.string(&parts, one_spelling),
            ARRAY => self.piece(Piece::Array(parts.clone()), |writer| writer.array(&parts)),
            _ => {
                let declares = self.schemas.each(&parts).any(|part| !part.names.is_empty());
                let is_closed =
                    self.closes_objects && declares && self.says_nothing_of_others(&parts);
                let piece = Piece::Object(parts.clone(), tags.clone());
                self.piece(piece, |writer| writer.object(&parts, &tags, is_closed))
            }
        }
    }

    /// Adds a shape's `enum`, or else its null and booleans.
    fn add_listed(&self, shape: &Shape, unique: Option<u32>, texts: &mut Texts) -> Result<()> {
        let plain = LISTED.each_ref();
        for value in self.schemas.listed(shape).unwrap_or(&plain) {
            if self.schemas.fits(shape, value, For::EveryReader)? {
                texts.add(value, unique)?;
            }
        }
        Ok(())
    }

    /// Where flexible white space may come.
    fn gap(&mut self, next: NodeId) -> Result<NodeId> {
        self.out.call(self.space, Count { min: 0, ..ONCE }, next)
    }

    fn after_separator(&mut self, next: NodeId) -> Result<NodeId> {
        if self.spacing == Spacing::Spaced { self.out.literal(b" ", next) } else { self.gap(next) }
    }

    fn comma(&mut self, distinct: bool, next: NodeId) -> Result<NodeId> {
        let spaced = self.after_separator(next)?;
        let marked = self.out.distinct(distinct, spaced)?;
        self.out.literal(b",", marked)
    }
}
