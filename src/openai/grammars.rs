//! The grammar that a request asks for.

use super::fields::{Field, Object};
use super::{ApiError, Kind};
use queuellm_grammar::Format;

const ANY_OBJECT: &str = r#"{"type":"object"}"#;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GrammarChoice {
    /// It comes with the request.
    Source(Format, String),
    /// A server has it loaded. An `id` that is not empty insists on its content.
    Loaded { name: String, id: String },
}

impl GrammarChoice {
    /// `description` gets that of a `response_format`.
    pub(crate) fn read(
        body: &mut Object<'_>,
        description: &mut Option<String>,
    ) -> Result<Option<Self>, ApiError> {
        let schema =
            body.get("response_format", |format| schema_of(format, description))?.flatten();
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
            _ => Err(Kind::Invalid
                .error("at most one of response_format, grammar and grammar_name may be given")),
        }
    }
}

/// The JSON Schema that a `response_format` stands for. Every schema is enforced, `strict` or not.
fn schema_of(
    format: &Field<'_>,
    description: &mut Option<String>,
) -> Result<Option<String>, ApiError> {
    let mut format = format.object()?;
    let kind = format.require("type")?;
    let schema = match kind.string()?.as_str() {
        "text" => None,
        "json_object" => Some(ANY_OBJECT.to_owned()),
        "json_schema" => {
            let mut named = format.require("json_schema")?.object()?;
            named.get("name", Field::string)?;
            *description = named.get("description", Field::string)?.filter(|it| !it.is_empty());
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
