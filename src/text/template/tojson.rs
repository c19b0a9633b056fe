//! The `tojson` filter.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{State, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::invalid;
use super::weight::{self, Weight};

/// Python's `json.dumps`. Jinja's own filter would escape HTML.
pub fn to_json(state: &State, value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let Weight { items, bytes, depth } = Weight::of(state, &value)?;
    let afford = |gap: usize| {
        weight::afford(state, bytes + items * (size_of::<serde_json::Value>() + gap) as u64)
    };
    afford(0)?;
    let mut json = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let mut bytes = Vec::new();
    if let Some(indent) = options.get::<Option<u8>>("indent")? {
        afford(2 * depth * usize::from(indent))?;
        let indent = vec![b' '; indent.into()];
        let style = PrettyFormatter::with_indent(&indent);
        json.serialize(&mut Serializer::with_formatter(&mut bytes, style))
    } else {
        let [item, key] = match options.get::<Option<Value>>("separators")? {
            Some(pair) => {
                [0, 1].map(|at| pair.get_item_by_index(at).unwrap_or_default().to_string())
            }
            None => [", ", ": "].map(str::to_owned),
        };
        afford(item.len().max(key.len()))?;
        json.serialize(&mut Serializer::with_formatter(&mut bytes, Separators { item, key }))
    }
    .map_err(invalid)?;
    let text = String::from_utf8(bytes).map_err(invalid)?;
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7F) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

/// As `json.dumps` writes it by default, but with every character as it is.
pub fn spaced_json(value: &serde_json::Value) -> String {
    let (mut bytes, style) = (Vec::new(), Separators { item: ", ".into(), key: ": ".into() });
    // Writing JSON to memory cannot fail.
    let _ = value.serialize(&mut Serializer::with_formatter(&mut bytes, style));
    String::from_utf8(bytes).unwrap_or_default()
}

struct Separators {
    item: String,
    key: String,
}

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        if first { Ok(()) } else { to.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(self.key.as_bytes())
    }
}
