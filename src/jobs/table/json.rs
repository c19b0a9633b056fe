//! Reads rows that are JSON objects: in an array, one to a line, or simply one after another.

use std::fmt;
use std::io::{self, BufReader, Read};

use serde::Deserializer as _;
use serde::de::{Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Cell, Format, MAX_COLUMNS, Origin, Table};
use queuellm_base::disk::text::BYTE_ORDER_MARK;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;

const RECORDS: &str = "pandas writes one object for each row with orient=\"records\"";

pub fn read(origin: &Origin<'_>) -> Result<Table> {
    let (mut table, name) = (Table::new(origin.folder), origin.name);
    let bytes = BufReader::new((origin.text)()).bytes();
    let mut splitter = Splitter { bytes, origin, line: 1, previous: 0, is_in_array: false };
    let mut is_by_column = false;
    while table.rows < origin.most_rows
        && let Some((line, bytes)) = splitter.next_object()?
    {
        let refuse = |problem| bad_input!("the row on line {line} of {name} {problem}");
        let text = String::from_utf8(bytes);
        let text = text.map_err(|_| refuse("is not UTF-8 text; save it as UTF-8".to_owned()))?;
        let cells = members(&text).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let near = &line[line.floor_char_boundary(error.column().saturating_sub(20))..];
            refuse(format!("is not valid JSON: {cause}, near {}", quoted(near.trim())))
        })?;
        let is_object = |cell: &Cell| matches!(cell, Cell::Json(json) if json.starts_with('{'));
        is_by_column = table.rows == 0
            && !splitter.is_in_array
            && !cells.is_empty()
            && cells.iter().all(|(_, cell)| is_object(cell));
        table.push_named(cells)?;
    }
    if is_by_column && origin.format == Format::Json {
        return Err(bad_input!("{name} is one object of objects, not a list of rows; {RECORDS}"));
    }
    if table.rows > 0 {
        (origin.check_names)(&table.names())?;
    }
    Ok(table)
}

/// An object's members, in their order and with their numbers as they are written.
pub fn members(text: &str) -> serde_json::Result<Vec<(String, Cell)>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let members = reader.deserialize_map(Members)?;
    reader.end().map(|()| members)
}

struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, Cell)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if members.len() == MAX_COLUMNS {
                return Err(A::Error::custom(format_args!("more than {MAX_COLUMNS} members")));
            }
            members.push((name, Cell::of_json(value.get()).map_err(A::Error::custom)?));
        }
        Ok(members)
    }
}

/// Finds where each object ends. serde_json would hold a value of any size before that was known.
struct Splitter<'a, 'o, R> {
    bytes: io::Bytes<R>,
    origin: &'a Origin<'o>,
    line: u64,
    previous: u8,
    is_in_array: bool,
}

impl<R: Read> Splitter<'_, '_, R> {
    fn next_byte(&mut self) -> Result<Option<u8>> {
        let byte = self.bytes.next().transpose();
        let byte = byte.map_err(|error| bad_input!("cannot read {}: {error}", self.origin.name))?;
        self.line +=
            u64::from(byte == Some(b'\r') || byte == Some(b'\n') && self.previous != b'\r');
        self.previous = byte.unwrap_or_default();
        Ok(byte)
    }

    /// With the line on which it begins.
    fn next_object(&mut self) -> Result<Option<(u64, Vec<u8>)>> {
        let name = self.origin.name;
        loop {
            match (self.next_byte()?, self.is_in_array) {
                (None, false) => return Ok(None),
                (None, true) => return Err(bad_input!("{name} ends before its list does")),
                (Some(b'{'), _) => return Ok(Some((self.line, self.rest_of_object()?))),
                (Some(b'['), false) | (Some(b']'), true) => self.is_in_array ^= true,
                (Some(b',' | 0x1A), _) => {}
                (Some(byte), _) if byte.is_ascii_whitespace() => {}
                (Some(byte), _) if BYTE_ORDER_MARK.contains(&byte) => {}
                (Some(byte), _) => {
                    return Err(bad_input!(
                        "line {} of {name} has {:?} where a row should begin; each row must be a \
                         JSON object, such as {{\"prompt\": \"Why is the sky blue?\"}}",
                        self.line,
                        char::from(byte)
                    ));
                }
            }
        }
    }

    /// An object that is not whole is given as far as it goes, for the parser to explain.
    fn rest_of_object(&mut self) -> Result<Vec<u8>> {
        let (line, mut object) = (self.line, vec![b'{']);
        let (mut depth, mut is_in_string, mut is_escaped) = (1, false, false);
        while depth > 0
            && let Some(byte) = self.next_byte()?
        {
            if object.len() >= self.origin.row_limit {
                let (name, problem) = (self.origin.name, self.origin.too_long());
                return Err(bad_input!(
                    "the row on line {line} of {name} is not closed, or {problem}; {RECORDS}"
                ));
            }
            object.push(byte);
            match (is_in_string, byte) {
                (true, b'\n') => break,
                (_, b'"') if !is_escaped => is_in_string ^= true,
                (false, b'{') => depth += 1,
                (false, b'}') => depth -= 1,
                // Python writes this for a data frame's missing value.
                (false, b'N') if object.ends_with(b"NaN") => {
                    object.truncate(object.len() - 3);
                    object.extend(b"null");
                }
                _ => {}
            }
            is_escaped = byte == b'\\' && !is_escaped;
        }
        Ok(object)
    }
}
