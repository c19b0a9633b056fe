//! Reads the keywords of every subschema that the root reaches, and refuses those not enforced.

use super::decimal::Step;
use super::json::{Json, Kind, Member, Number};
use super::keywords::*;
use super::meter::{List, Meter, Result, Stop, Table, refuse};
use super::references::References;
use super::regular::{self, Dfa, formats};
use super::shapes::Schemas;
use crate::fault::Warnings;
use queuellm_base::show::one_line;

const MAX_COUNT: u32 = 1_000_000;
/// Of all different patterns together.
pub const MAX_PATTERN_BYTES: usize = 16_384;
const MAX_STEP_DIGITS: usize = 5;

/// They decide what is valid. Any other keyword that is not read is an annotation.
const UNSUPPORTED: [&str; 13] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "disallow",
    "divisibleBy",
    "extends",
    "if",
    "not",
    "unevaluatedItems",
    "unevaluatedProperties",
];

/// A faulty one of these would leave a value with no shape at all, so leniency does not cover them.
const STRUCTURAL: [&str; 7] = ["$ref", "allOf", "anyOf", "oneOf", "properties", "type", "enum"];

/// A whole schema.
#[derive(Clone, Copy)]
pub struct Root<'a> {
    pub json: &'a Json,
    /// See [`Keywords::is_lenient`].
    pub is_lenient: bool,
}

struct Reader<'a, 'w> {
    meter: &'w Meter,
    warnings: &'w mut Warnings,
    references: References<'a>,
    /// Each subschema that was met, and its number by its place.
    met: List<Root<'a>>,
    /// Of the subschema that is being read, and so of those in it.
    is_lenient: bool,
    ids: Table<u32, Id>,
    patterns: List<Dfa>,
    /// By whether it is a format, and its source or name.
    pattern_ids: Table<(bool, &'a str), PatternId>,
    pattern_bytes: usize,
}

/// The roots get the first numbers, in their order.
pub fn read<'a>(roots: &[Root<'a>], meter: &Meter, warnings: &mut Warnings) -> Result<Schemas<'a>> {
    let mut reader = Reader {
        meter,
        warnings,
        references: References::new(roots.iter().map(|root| root.json), meter)?,
        met: meter.list(),
        is_lenient: false,
        ids: meter.table(),
        patterns: meter.list(),
        pattern_ids: meter.table(),
        pattern_bytes: 0,
    };
    for root in roots {
        reader.is_lenient = root.is_lenient;
        reader.schema(root.json)?;
    }
    let mut all = meter.list();
    while let Some(&Root { json, is_lenient }) = reader.met.get(all.len()) {
        let mut keywords = Keywords { is_lenient, ..Keywords::new(json.at, meter) };
        reader.is_lenient = is_lenient;
        if matches!(json.kind, Kind::Bool(false)) {
            keywords.types = 0;
        }
        for member in json.members_as_written(meter)?.iter() {
            meter.turn_to(json.at, "the schema");
            // Some clients write every keyword that is not set as null.
            let is_unset = matches!(member.value.kind, Kind::Null);
            let may_be_left_out = is_lenient && (is_unset || !STRUCTURAL.contains(&&*member.name));
            match reader.keyword(json, member, &mut keywords) {
                Err(Stop::Fault(..)) if may_be_left_out => {}
                outcome => outcome?,
            }
        }
        meter.keep(size_of::<Keywords>() + 16)?;
        all.push(Box::new(keywords))?;
    }
    Ok(Schemas::new(all, reader.patterns, meter))
}

fn must_be<T>(member: &Member, what: &str) -> Result<T> {
    refuse(member.at, format!("\"{}\" must be {what}", member.name))
}

fn number(member: &Member) -> Result<&Number> {
    if let Kind::Number(number) = &member.value.kind {
        Ok(number)
    } else {
        must_be(member, "a number")
    }
}

fn string(member: &Member) -> Result<&str> {
    member.value.as_str().map_or_else(|| must_be(member, "a string"), Ok)
}

fn list(member: &Member) -> Result<&[Json]> {
    if let Kind::Array(items) = &member.value.kind { Ok(items) } else { must_be(member, "a list") }
}

/// Narrows a count by a keyword that starts with `min` or `max`.
fn narrow(count: &mut Count, member: &Member) -> Result<()> {
    let bound = number(member)?.double;
    if bound < 0.0 || type_of(&member.value) != INTEGER {
        return must_be(member, "a whole number that is not negative");
    }
    *count = count.and(match member.name.starts_with("min") {
        _ if bound > f64::from(MAX_COUNT) => {
            let cause = format!("\"{}\" is beyond the limit of {MAX_COUNT}", member.name);
            return refuse(member.at, cause);
        }
        true => Count { min: bound as u32, max: None },
        false => Count { min: 0, max: Some(bound as u32) },
    });
    Ok(())
}

fn types_named(name: &Json) -> Result<Types> {
    Ok(match name.as_str() {
        Some("null") => NULL,
        Some("boolean") => BOOLEAN,
        Some("integer") => INTEGER,
        Some("number") => NUMBER,
        Some("string") => STRING,
        Some("array") => ARRAY,
        Some("object") => OBJECT,
        _ => {
            let cause = "\"type\" must be null, boolean, integer, number, string, array or object";
            return refuse(name.at, cause);
        }
    })
}

impl<'a> Reader<'a, '_> {
    fn schema(&mut self, json: &'a Json) -> Result<Id> {
        if !matches!(json.kind, Kind::Object(_) | Kind::Bool(_)) {
            return refuse(json.at, "a schema is a JSON object");
        }
        if let Some(&id) = self.ids.get(&json.at) {
            return Ok(id);
        }
        self.ids.insert(json.at, self.met.len() as Id)?;
        self.met.push(Root { json, is_lenient: self.is_lenient })
    }

    fn schemas(&mut self, member: &'a Member) -> Result<List<Id>> {
        let mut ids = self.meter.list();
        for item in list(member)? {
            ids.push(self.schema(item)?)?;
        }
        Ok(ids)
    }

    fn named(&self, member: &'a Member) -> Result<List<&'a Member>> {
        if !matches!(member.value.kind, Kind::Object(_)) {
            return must_be(member, "an object");
        }
        member.value.members_as_written(self.meter)
    }

    fn pattern(&mut self, source: &'a str, at: u32) -> Result<PatternId> {
        if let Some(&id) = self.pattern_ids.get(&(false, source)) {
            return Ok(id);
        }
        self.pattern_bytes += source.len();
        if self.pattern_bytes > MAX_PATTERN_BYTES {
            let limit = format!("the limit of {MAX_PATTERN_BYTES} bytes");
            return refuse(at, format!("this takes all patterns together beyond {limit}"));
        }
        self.meter.turn_to(at, "the pattern");
        let id = self.patterns.push(regular::search(source, at, self.meter)?)?;
        self.pattern_ids.insert((false, source), id).map(|_| id)
    }

    fn format(&mut self, json: &Json, member: &'a Member, into: &mut Keywords) -> Result<()> {
        let name = string(member)?;
        let Some(pattern) = formats::pattern(name) else {
            // zod gives each of its own formats a pattern.
            if !formats::ANNOTATIONS.contains(&name) && json.get("pattern").is_none() {
                let cause = || format!("the format \"{}\" is not enforced", one_line(name, 64));
                self.warnings.add(member.value.at as usize, cause);
            }
            return Ok(());
        };
        if !self.pattern_ids.contains_key(&(true, name)) {
            self.pattern_ids.insert((true, name), self.patterns.len() as PatternId)?;
            self.patterns.push(regular::whole(&pattern, self.meter)?)?;
        }
        into.format = Some(self.pattern_ids[&(true, name)]);
        into.length = into.length.and(Count { min: 0, max: formats::max_length(name) });
        Ok(())
    }

    fn keyword(
        &mut self,
        json: &'a Json,
        member: &'a Member,
        into: &mut Keywords<'a>,
    ) -> Result<()> {
        let value = &member.value;
        match &*member.name {
            "type" if matches!(value.kind, Kind::Array(_)) => {
                let mut names = value.items().iter().map(types_named);
                into.types &= names.try_fold(0, |all, types| types.map(|types| all | types))?;
            }
            "type" => into.types &= types_named(value)?,
            "enum" | "const" => {
                let all =
                    if member.name == "enum" { list(member)? } else { std::slice::from_ref(value) };
                let is_in = |earlier: &List<&Json>, value: &Json| {
                    earlier.iter().any(|it| it.compare(value, true).is_eq())
                };
                let shared = all
                    .iter()
                    .filter(|it| into.values.as_ref().is_none_or(|earlier| is_in(earlier, it)));
                let mut values = self.meter.collect(shared)?;
                values.sort_unstable_by(|a, b| a.compare(b, false));
                into.values = Some(values);
            }
            "$ref" => {
                let target = self.schema(self.references.resolve(value)?)?;
                into.all_of.push(target)?;
            }
            "allOf" => into.all_of.extend(self.schemas(member)?.iter().copied())?,
            "anyOf" => into.any_of = Some(self.schemas(member)?),
            "oneOf" => into.one_of = Some((member.at, self.schemas(member)?)),
            // How zod writes `never`.
            "not" if matches!(&value.kind, Kind::Object(members) if members.is_empty()) => {
                into.types = 0;
            }
            name if UNSUPPORTED.contains(&name) => {
                return refuse(member.at, format!("the keyword \"{name}\" is not supported"));
            }
            _ if self.number_keyword(json, member, into)? => into.narrowed |= NUMBER,
            _ if self.string_keyword(json, member, into)? => into.narrowed |= STRING,
            _ if self.array_keyword(json, member, into)? => into.narrowed |= ARRAY,
            _ if self.object_keyword(member, into)? => into.narrowed |= OBJECT,
            _ => {}
        }
        Ok(())
    }

    /// This and the next three say whether the keyword was theirs.
    fn number_keyword(
        &self,
        json: &Json,
        member: &'a Member,
        into: &mut Keywords<'a>,
    ) -> Result<bool> {
        let upper = member.name.ends_with("aximum");
        match &*member.name {
            "minimum" | "maximum" => {
                // Draft 4 has a flag beside the bound.
                let flag = json.get(if upper { "exclusiveMaximum" } else { "exclusiveMinimum" });
                let exclusive = flag.is_some_and(|flag| matches!(flag.kind, Kind::Bool(true)));
                into.bounds.push(Bound { number: number(member)?, upper, exclusive })?;
            }
            "exclusiveMinimum" | "exclusiveMaximum" if type_of(&member.value) != BOOLEAN => {
                into.bounds.push(Bound { number: number(member)?, upper, exclusive: true })?;
            }
            "multipleOf" => {
                let step = &number(member)?.exact;
                if step.sign() <= 0 || step.digits.len() > MAX_STEP_DIGITS {
                    let digits = format!("at most {MAX_STEP_DIGITS} significant digits");
                    return must_be(member, &format!("above 0, with {digits}"));
                }
                let (factor, exponent) = (step.residue(u64::MAX), step.last_exponent());
                into.step = Some(Step { factor, exponent });
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn string_keyword(
        &mut self,
        json: &Json,
        member: &'a Member,
        into: &mut Keywords,
    ) -> Result<bool> {
        match &*member.name {
            "minLength" | "maxLength" => narrow(&mut into.length, member)?,
            "pattern" => into.pattern = Some(self.pattern(string(member)?, member.value.at)?),
            "format" => self.format(json, member, into)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn array_keyword(
        &mut self,
        json: &Json,
        member: &'a Member,
        into: &mut Keywords,
    ) -> Result<bool> {
        let items = json.get("items").map(type_of);
        let is_tuple = items == Some(ARRAY) || items.is_none() && json.get("prefixItems").is_some();
        match (&*member.name, &member.value.kind) {
            ("minItems" | "maxItems", _) => narrow(&mut into.item_count, member)?,
            ("items", Kind::Array(_)) if json.get("prefixItems").is_some() => {
                return must_be(member, "one schema, beside \"prefixItems\"");
            }
            ("prefixItems", _) | ("items", Kind::Array(_)) => {
                into.first_items = self.schemas(member)?
            }
            ("items", _) => into.other_items = Some(self.schema(&member.value)?),
            ("additionalItems", _) if is_tuple => {
                into.other_items = Some(self.schema(&member.value)?)
            }
            ("uniqueItems", &Kind::Bool(unique)) => into.unique = unique.then_some(member.at),
            ("uniqueItems", _) => return must_be(member, "true or false"),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn object_keyword(&mut self, member: &'a Member, into: &mut Keywords<'a>) -> Result<bool> {
        match &*member.name {
            "minProperties" | "maxProperties" => narrow(&mut into.property_count, member)?,
            "properties" => {
                for property in self.named(member)?.iter() {
                    into.names.push(&property.name)?;
                    into.properties.insert(&property.name, self.schema(&property.value)?)?;
                }
            }
            "patternProperties" => {
                for property in self.named(member)?.iter() {
                    let pattern = self.pattern(&property.name, property.at)?;
                    into.pattern_properties.push((pattern, self.schema(&property.value)?))?;
                }
            }
            "required" => {
                for name in list(member)? {
                    let Some(name) = name.as_str() else {
                        return must_be(member, "a list of names");
                    };
                    into.required.push(name)?;
                }
            }
            "additionalProperties" => into.other_properties = Some(self.schema(&member.value)?),
            "propertyNames" => into.property_names = Some(self.schema(&member.value)?),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
