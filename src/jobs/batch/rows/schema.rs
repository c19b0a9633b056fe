//! The columns for the fields of a JSON Schema.

use serde_json::Value;

use crate::table::{Cell, Column, Kind};

/// The most subschemas that are looked at for one field, since references may form a cycle.
const MOST_PARTS: usize = 256;

/// Those of the outermost object, in their order. A field that is a list or an object is text.
pub fn fields(schema: &str) -> Vec<Column> {
    let root: Value = serde_json::from_str(schema).unwrap_or_default();
    let mut columns = Vec::<Column>::new();
    let objects = parts(&root, &root).into_iter().filter_map(|part| part["properties"].as_object());
    for (name, field) in objects.flatten() {
        let kind = parts(field, &root).into_iter().map(own_kind).fold(Kind::Empty, Kind::and);
        match columns.iter_mut().find(|column| column.name == *name) {
            Some(column) => column.kind = column.kind.and(kind),
            None => columns.push(Column { name: name.clone(), kind }),
        }
    }
    columns
}

/// A schema, and all that it refers to or combines.
fn parts<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let (mut parts, mut done) = (vec![schema], 0);
    while let Some(&part) = parts.get(done).filter(|_| done < MOST_PARTS) {
        parts.extend(part["$ref"].as_str().and_then(|it| root.pointer(it.strip_prefix('#')?)));
        parts.extend(
            ["allOf", "anyOf", "oneOf"].iter().filter_map(|&it| part[it].as_array()).flatten(),
        );
        done += 1;
    }
    parts
}

fn own_kind(schema: &Value) -> Kind {
    let of_name = |name: &Value| match name.as_str() {
        None | Some("null") => Kind::Empty,
        Some("boolean") => Kind::Bool,
        Some("integer") => Kind::Integer,
        Some("number") => Kind::Float,
        Some(_) => Kind::Text,
    };
    let names = schema["type"].as_array().into_iter().flatten().chain([&schema["type"]]);
    let values = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
    let of_value =
        |value: &Value| Cell::of_json(&value.to_string()).map_or(Kind::Text, |it| it.kind());
    let kind = names.map(of_name).chain(values.map(of_value)).fold(Kind::Empty, Kind::and);
    let says_more = ["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"];
    if says_more.iter().any(|&key| schema.get(key).is_some()) { kind } else { Kind::Text }
}

#[test]
fn fields_are_found_behind_references_and_keep_their_types() {
    let schema = r##"{"$ref": "#/$defs/a", "$defs": {"n": {"type": "integer"}, "a": {"properties": {
        "n": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, "x": {"enum": [1, 2.5]},
        "ok": {"type": ["boolean", "null"]}, "any": {"anyOf": [{}, {"type": "integer"}]},
        "loop": {"$ref": "#/$defs/a/properties/loop"}}}}}"##;
    let found =
        Vec::from_iter(fields(schema).iter().map(|it| format!("{} {:?}", it.name, it.kind)));
    assert_eq!(found, ["n Integer", "x Float", "ok Bool", "any Text", "loop Empty"]);
}
