//! A JSON Schema's descriptions, as lines for a prompt.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Of a longer path only the end is shown, which bounds the text by the size of the schema.
const MAX_LABEL_BYTES: usize = 96;
/// What [`descriptions`] may take for each byte of its source, while it runs.
pub const DESCRIBING_BYTES: u64 = 16;

/// A line for each description, in the schema's order, with the path of what it describes. A schema
/// that is not valid JSON has none: compiling reports that.
pub fn descriptions(source: &str) -> String {
    let mut lines = String::new();
    let mut reader = serde_json::Deserializer::from_str(source.trim_start_matches('\u{feff}'));
    let walk = Walk { path: "", is_table: false, lines: &mut lines };
    walk.deserialize(&mut reader).map_or_else(|_| String::new(), |()| lines.trim_end().into())
}

/// Visits a schema, a list of them, or a table of them by name.
struct Walk<'a> {
    path: &'a str,
    is_table: bool,
    lines: &'a mut String,
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a schema")
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(Walk { lines: self.lines, ..self })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let Self { path, is_table, lines } = self;
        while let Some(key) = members.next_key::<String>()? {
            let (path, is_table) = match key.as_str() {
                _ if is_table && path.is_empty() => (key, false),
                _ if is_table => (format!("{path}.{key}"), false),
                "properties" | "patternProperties" => (path.into(), true),
                "$defs" | "definitions" => (String::new(), true),
                "items" | "prefixItems" | "additionalItems" => (format!("{path}[]"), false),
                "additionalProperties" => (format!("{path}.*"), false),
                "anyOf" | "oneOf" | "allOf" => (path.into(), false),
                "description" => {
                    let raw: &serde_json::value::RawValue = members.next_value()?;
                    add_line(
                        lines,
                        path,
                        &serde_json::from_str::<String>(raw.get()).unwrap_or_default(),
                    );
                    continue;
                }
                _ => {
                    members.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            let path = &path[path.ceil_char_boundary(path.len().saturating_sub(MAX_LABEL_BYTES))..];
            members.next_value_seed(Walk { path, is_table, lines })?;
        }
        Ok(())
    }
}

fn add_line(lines: &mut String, path: &str, description: &str) {
    match (path, description.trim()) {
        (_, "") => {}
        ("", text) => lines.extend([text, "\n"]),
        (path, text) => lines.extend(["- ", path, ": ", text, "\n"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_description_is_shown_with_its_path() {
        let schema = r##"{"description": "A patient. ", "properties": {
            "description": {"type": "string", "description": "In a word"},
            "age": {"anyOf": [{"description": "In months", "maximum": 1e999}, true]},
            "visits": {"items": {"properties": {"día": {"description": "ISO 8601"}}}},
            "tag": {"const": {"description": "a value, not a schema"}, "description": null},
            "home": {"$ref": "#/$defs/Place"}
        }, "$defs": {"Place": {"additionalProperties": {"description": "A line"}}}}"##;
        let expected = "A patient.\n- description: In a word\n- age: In months\n\
                        - visits[].día: ISO 8601\n- Place.*: A line";
        assert_eq!(descriptions(schema), expected);
        assert_eq!(descriptions(r#"{"type": "object", "title": "T"}"#), "");
    }

    #[test]
    fn long_names_cannot_multiply_the_text() {
        let options = [r#"{"description":"x"}"#; 1000].join(",");
        let schema =
            format!(r#"{{"properties":{{"{}":{{"anyOf":[{options}]}}}}}}"#, "é".repeat(999));
        let text = descriptions(&schema);
        assert_eq!(text.lines().count(), 1000);
        assert!(3 * text.len() as u64 <= DESCRIBING_BYTES * schema.len() as u64);
    }
}
