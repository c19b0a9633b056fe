//! vLLM's `structured_outputs`, as a grammar.

use super::fields::Field;
use super::grammars::ANY_OBJECT;
use super::{ApiError, GrammarChoice};
use queuellm_grammar::Format;

const MAX_CHOICES: usize = 10_000;

pub fn grammar(field: &Field<'_>) -> Result<GrammarChoice, ApiError> {
    let mut options = field.object()?;
    let gbnf = |source| GrammarChoice::Source(Format::Gbnf, source);
    let schema = |source| GrammarChoice::Source(Format::JsonSchema, source);
    let schema_text = |json: &Field<'_>| match json.text().starts_with('"') {
        true => json.string(),
        false => Ok(json.compact()),
    };
    let given = [
        options.get("choice", alternatives)?.map(gbnf),
        options.get("regex", Field::string)?.map(GrammarChoice::Regex),
        options.get("json", schema_text)?.map(schema),
        options.flag("json_object")?.then(|| schema(ANY_OBJECT.to_owned())),
        options.get("grammar", Field::string)?.map(gbnf),
    ];
    // White space is already fixed, and nothing ever falls back to free text.
    options.flag("disable_any_whitespace")?;
    options.flag("disable_fallback")?;
    options.only("disable_additional_properties", &["false"])?;
    options.finish()?;
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(only), None) => Ok(only),
        _ => Err(field.must_be("exactly one of choice, regex, json, json_object and grammar")),
    }
}

fn alternatives(choices: &Field<'_>) -> Result<String, ApiError> {
    let mut source = String::from("root ::=");
    let mut separator = " ";
    let read = choices.list(MAX_CHOICES, |choice| {
        let text = choice.string()?;
        if text.is_empty() {
            return Err(choice.must_be("a string of at least 1 character"));
        }
        source.extend([std::mem::replace(&mut separator, " | "), "\""]);
        for letter in text.chars() {
            match letter {
                '"' | '\\' => source.extend(['\\', letter]),
                ..' ' => source += &format!("\\x{:02X}", u32::from(letter)),
                _ => source.push(letter),
            }
        }
        source.push('"');
        Ok(())
    })?;
    if read.is_empty() { Err(choices.must_be("a list of at least 1 string")) } else { Ok(source) }
}
