//! The grammar that a request asks for.

use super::fields::{Field, Object};
use super::{ApiError, Kind, structured};
use queuellm_grammar::{Format, content_id};

pub const ANY_OBJECT: &str = r#"{"type":"object"}"#;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum GrammarChoice {
    /// It comes with the request.
    Source(Format, String),
    /// A regular expression, which becomes GBNF once there is memory to translate it.
    Regex(String),
    /// A server has it loaded. An `id` that is not empty insists on its content.
    Loaded { name: String, id: String },
}

impl GrammarChoice {
    /// Tells it from every other choice, without compiling it.
    pub fn key(&self) -> String {
        match self {
            Self::Source(format, source) => content_id(*format, source),
            Self::Regex(pattern) => format!("regex {}", content_id(Format::Gbnf, pattern)),
            Self::Loaded { name, id } => format!("loaded {name:?} {id:?}"),
        }
    }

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
        let given = [
            schema.map(|schema| Self::Source(Format::JsonSchema, schema)),
            body.get("structured_outputs", structured::grammar)?,
            gbnf.map(|gbnf| Self::Source(Format::Gbnf, gbnf)),
            name.map(|name| Self::Loaded { name, id: id.unwrap_or_default() }),
        ];
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (only, None) => Ok(only),
            _ => Err(Kind::Invalid.error(
                "at most one of response_format, structured_outputs, grammar and grammar_name may be given",
            )),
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
            let schema = named_schema(&mut named, description)?;
            named.finish()?;
            Some(schema)
        }
        _ => return Err(kind.unsupported(r#""text", "json_object" or "json_schema""#)),
    };
    format.finish()?;
    Ok(schema)
}

/// Takes a schema with its name, `description` and `strict`.
pub fn named_schema(
    named: &mut Object<'_>,
    description: &mut Option<String>,
) -> Result<String, ApiError> {
    named.get("name", Field::string)?;
    *description = named.get("description", Field::string)?.filter(|it| !it.is_empty());
    named.flag("strict")?;
    Ok(named.require("schema")?.compact())
}
