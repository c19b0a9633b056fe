//! A call's arguments: one object, or a pair of tags for each, in which strings have no quotes.

use super::assembler::{DEAD, ONCE, Procedure};
use super::keys::Others;
use super::objects::Property;
use super::{Piece, Writer};
use crate::gbnf::automaton::{NodeId, RETURN};
use crate::schema::exclusion::LISTED;
use crate::schema::keywords::*;
use crate::schema::meter::{Result, Shared};
use crate::schema::regular::{self, Dfa};
use crate::schema::shapes::Shape;
use crate::schema::tools::Callable;
use crate::schema::validation::For;
use queuellm_text::calls::{
    ArgumentKinds, ArgumentSyntax, CallFormat, Kinds, Reply, TaggedArguments,
};

/// The keys that need no quotes, in any syntax.
pub const PLAIN_KEY: &str = r"[A-Za-z_][A-Za-z0-9_.\-]*";
const JSON_NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+\-]?[0-9]+)?";
/// In the order of [`queuellm_text::calls::TypeNames::others`].
const OTHER_TYPES: [Types; 5] = [NULL, BOOLEAN, NUMBER, ARRAY, OBJECT];
/// In the order of [`LISTED`].
const PYTHON_WORDS: [&str; 3] = ["None", "True", "False"];

#[derive(Clone, Copy)]
struct Tags<'f> {
    format: &'f CallFormat,
    syntax: TaggedArguments,
}

impl<'a> Writer<'a> {
    /// Reads a tool's arguments, and goes on to `next`. `reply` learns their types.
    pub(super) fn arguments(
        &mut self,
        tool: &Callable<'_>,
        reply: &mut Reply,
        next: NodeId,
    ) -> Result<NodeId> {
        let schemas = self.schemas;
        self.meter.turn_to(schemas.get(tool.schema).at, "the schema");
        let shapes = schemas.shapes(&[tool.schema])?;
        let objects =
            shapes.iter().filter(|it| it.types & OBJECT != 0 && schemas.listed(it).is_none());
        let (objects, mut ways) = (self.meter.collect(objects)?, self.meter.list());
        let mut types = self.meter.table();
        for shape in objects.iter() {
            let required = schemas.exclude_rivals(shape, OBJECT)?;
            // Only a bare `"type": "object"` asks for any arguments at all.
            let takes_none = !shape.parts.is_empty() || shape.types != OBJECT;
            let is_closed = takes_none && self.says_nothing_of_others(&shape.parts);
            let ArgumentSyntax::Tagged(syntax) = reply.format.syntax.arguments else {
                let object = Procedure::at(self.object(&shape.parts, &required, is_closed)?);
                ways.push(self.out.call(object, ONCE, next)?)?;
                continue;
            };
            let tags = Tags { format: &reply.format, syntax };
            let mut member = |writer: &mut Self, key: Option<&'a str>| {
                // The parser knows only the key, so a string must not read as another shape's value.
                let mut all = 0;
                for other in objects.iter() {
                    all |= writer.types(&writer.of_argument(other, key)?)?;
                }
                types.insert(key, all)?;
                let shapes = writer.of_argument(shape, key)?;
                let value = writer.tagged_value(&shapes, all, tags)?;
                writer.markup(tags.format, &[syntax.after_key], value)
            };
            let mut properties = self.meter.list();
            let names = self.property_names(&shape.parts, &required)?;
            for &(name, required) in names.iter() {
                let mut entry = DEAD;
                if !name.contains(syntax.after_key)
                    && schemas.is_valid_name(&shape.parts, name, For::EveryReader)?
                {
                    let value = member(self, Some(name))?;
                    let key = self.out.literal(name.as_bytes(), value)?;
                    entry = self.markup(tags.format, &[syntax.before_key], key)?;
                }
                self.note_property(
                    entry,
                    (name, required),
                    &schemas.of_property(&shape.parts, name)?,
                )?;
                properties.push(Property { member: Procedure::at(entry), required })?;
            }
            let mut other = DEAD;
            let has_rules_for_keys =
                |it: &Keywords| it.property_names.is_some() || !it.pattern_properties.is_empty();
            if !is_closed && !schemas.each(&shape.parts).any(has_rules_for_keys) {
                // A key that another shape declares would be read with that shape's types.
                let declared = objects.iter().flat_map(|it| schemas.each(&it.parts));
                let declared = declared.flat_map(|part| part.names.iter().chain(&*part.required));
                let declared = self.meter.collect(declared.copied())?.into_set();
                let keys = regular::whole(PLAIN_KEY, &self.meter)?;
                let keys = keys.without(&Dfa::of_words(&declared, &self.meter)?)?;
                let value = member(self, None)?;
                let key = self.raw(&keys, None, value)?;
                other = self.markup(tags.format, &[syntax.before_key], key)?;
            }
            // Such keys may repeat, so only the first counts towards a minimum.
            let others =
                Others { first: Procedure::at(other), later: Procedure::at(other), capacity: 1 };
            let count = schemas.count(&shape.parts, |part| part.property_count);
            ways.push(self.members(&properties, others, count, Some(next))?)?;
        }
        for (key, &all) in types.iter() {
            let [null, boolean, number, array, object] = OTHER_TYPES.map(|kind| all & kind != 0);
            self.meter
                .keep(2 * size_of::<ArgumentKinds>() + tool.name.len() + key.map_or(0, str::len))?;
            reply.arguments.push(ArgumentKinds {
                tool: tool.name.to_owned(),
                key: key.map(str::to_owned),
                may_be_string: all & STRING != 0,
                others: Kinds { null, boolean, number, array, object },
            });
        }
        self.out.fork(&ways)
    }

    /// The alternatives for the value of a key, or with none, of those that are not declared.
    fn of_argument(&self, object: &Shape, key: Option<&str>) -> Result<Shared<Shape>> {
        let ids = match key {
            Some(name) => self.schemas.of_property(&object.parts, name)?,
            None => self.schemas.of_key(&object.parts, None, |_| Ok(false))?,
        };
        self.schemas.shapes(&ids)
    }

    /// An `enum` with no `type` has those of its values.
    fn types(&self, shapes: &[Shape]) -> Result<Types> {
        self.meter.work(shapes.len())?;
        let types = |shape: &Shape| match self.schemas.listed(shape) {
            Some(values) => shape.types & values.iter().fold(0, |all, it| all | type_of(it)),
            None => shape.types,
        };
        Ok(shapes.iter().fold(0, |all, shape| all | types(shape)))
    }

    /// From after a key to the end of its argument. `all` has the types that the parser will expect.
    fn tagged_value(&mut self, shapes: &[Shape], all: Types, tags: Tags<'_>) -> Result<NodeId> {
        let Tags { format, syntax } = tags;
        let gap = self.markup(format, &[syntax.gap], RETURN)?;
        let close = self.markup(format, &[syntax.after_value], gap)?;
        let named = |writer: &mut Self, name, value| match syntax.types {
            Some(types) => writer.markup(format, &[&[name, types.end].concat()], value),
            None => Ok(value),
        };
        let mut ways = self.meter.list();
        let rivals = if syntax.types.is_some() { 0 } else { all & !STRING };
        for shape in shapes.iter().filter(|shape| shape.types & STRING != 0) {
            let piece = Piece::RawString(shape.clone(), rivals);
            let string = self.piece(piece, |it| it.raw_string(shape, rivals, tags, close))?;
            ways.push(named(self, syntax.types.map_or("", |it| it.string), string.entry)?)?;
        }
        for (index, kind) in OTHER_TYPES.into_iter().enumerate() {
            let narrowed = shapes.iter().map(|it| Shape { types: it.types & kind, ..it.clone() });
            let narrowed = self.meter.collect(narrowed.filter(|it| it.types != 0))?.share()?;
            let value = self.value_of(narrowed, None)?;
            let value = self.out.call(value, ONCE, close)?;
            ways.push(named(self, syntax.types.map_or("", |it| it.others[index]), value)?)?;
        }
        for (value, word) in LISTED.iter().zip(PYTHON_WORDS).filter(|_| syntax.has_python_words) {
            for shape in shapes {
                if self.schemas.fits(shape, value, For::EveryReader)? {
                    ways.push(self.out.literal(word.as_bytes(), close)?)?;
                }
            }
        }
        self.out.fork(&ways)
    }

    /// A string that neither spells its own end nor reads as a value of one of the `rivals`' types.
    fn raw_string(
        &mut self,
        shape: &Shape,
        rivals: Types,
        Tags { format, syntax }: Tags<'_>,
        close: NodeId,
    ) -> Result<NodeId> {
        let schemas = self.schemas;
        let (mut strings, max) = match schemas.listed(shape) {
            Some(values) => {
                let mut words = self.meter.list();
                for value in values {
                    if schemas.fits(shape, value, For::EveryReader)? {
                        words.extend(value.as_str())?;
                    }
                }
                (Dfa::of_words(&words.into_set(), &self.meter)?, None)
            }
            None => {
                schemas.exclude_rivals(shape, STRING)?;
                self.strings(&shape.parts)?
            }
        };
        let python = |words| if syntax.has_python_words { words } else { "" };
        let readings = [
            format!("^(null{})$", python("|None")),
            format!("^(true|false{})$", python("|True|False")),
            format!("^{JSON_NUMBER}$"),
            r"^\[".to_owned(),
            r"^\{".to_owned(),
        ];
        let readings = OTHER_TYPES.into_iter().zip(readings).filter(|it| rivals & it.0 != 0);
        let end = str::from_utf8(&format.bytes(syntax.after_value)).ok().map(regular::escaped);
        for pattern in readings.map(|it| it.1).chain(end) {
            strings = strings.without(&regular::search(&pattern, 0, &self.meter)?)?;
        }
        self.raw(&strings, max, close)
    }
}
