//! The grammar that a request asks for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::fields::{Field, Object};
use super::{ApiError, Kind};
use crate::engine::Engine;
use crate::grammar::{Format, Grammar, content_id};

const ANY_OBJECT: &str = r#"{"type":"object"}"#;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GrammarChoice {
    /// It comes with the request.
    Source(Format, String),
    /// A server has it loaded. An `id` that is not empty insists on its content.
    Loaded { name: String, id: String },
}

impl GrammarChoice {
    pub(super) fn read(body: &mut Object<'_>) -> Result<Option<Self>, ApiError> {
        let schema = body.get("response_format", schema_of)?.flatten();
        let gbnf = body.get("grammar", Field::string)?;
        let name = body.get("grammar_name", Field::string)?;
        let id = body.get("grammar_id", Field::string)?;
        if id.is_some() && name.is_none() {
            return Err(ApiError::invalid("grammar_id", "needs grammar_name"));
        }
        match (schema, gbnf, name) {
            (None, None, None) => Ok(None),
            (Some(schema), None, None) => Ok(Some(Self::Source(Format::JsonSchema, schema))),
            (None, Some(gbnf), None) => Ok(Some(Self::Source(Format::Gbnf, gbnf))),
            (None, None, Some(name)) => Ok(Some(Self::Loaded { name, id: id.unwrap_or_default() })),
            _ => Err(ApiError::new(
                Kind::Invalid,
                "at most one of response_format, grammar and grammar_name may be given",
            )),
        }
    }
}

/// The JSON Schema that a `response_format` stands for. Every schema is enforced, `strict` or not.
fn schema_of(format: &Field<'_>) -> Result<Option<String>, ApiError> {
    let mut format = format.object()?;
    let kind = format.require("type")?;
    let schema = match kind.string()?.as_str() {
        "text" => None,
        "json_object" => Some(ANY_OBJECT.to_owned()),
        "json_schema" => {
            let mut named = format.require("json_schema")?.object()?;
            named.get("name", Field::string)?;
            named.get("description", Field::string)?;
            named.flag("strict")?;
            let schema = named.require("schema")?.compact();
            named.finish()?;
            Some(schema)
        }
        _ => return Err(kind.unsupported(r#""text", "json_object" or "json_schema""#)),
    };
    format.finish()?;
    Ok(schema)
}

/// Lets requests that bring the same source share one grammar, for as long as any of them lives.
#[derive(Default)]
pub struct Compiled(Mutex<HashMap<String, Weak<Grammar>>>);

impl Compiled {
    /// Compiles on the calling thread, if it must.
    pub fn get(
        &self,
        engine: &Engine,
        format: Format,
        source: &str,
    ) -> Result<Arc<Grammar>, ApiError> {
        let id = content_id(format, source);
        if let Some(grammar) = self.0.lock().get(&id).and_then(Weak::upgrade) {
            return Ok(grammar);
        }
        let param = if format == Format::Gbnf { "grammar" } else { "response_format" };
        let compiled = engine.compile_grammar(format, source);
        let grammar = compiled.map_err(|error| ApiError::of_grammar(&error, param))?;
        let mut known = self.0.lock();
        known.retain(|_, grammar| grammar.strong_count() > 0);
        known.insert(id, Arc::downgrade(&grammar));
        Ok(grammar)
    }
}
