//! A table's values, and the types of its columns.

use std::io::{self, Read};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cell {
    Null,
    Text(String),
    /// As JSON spells it, so that no digit is lost.
    Number(String),
    Bool(bool),
    /// A list or an object, on one line.
    Json(String),
}

/// The narrowest type that holds all of a column's cells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Empty,
    Bool,
    Integer,
    Float,
    Text,
}

impl Kind {
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Empty, kind) | (kind, Self::Empty) => kind,
            _ if self == other => self,
            (Self::Integer | Self::Float, Self::Integer | Self::Float) => Self::Float,
            _ => Self::Text,
        }
    }

    /// What a text spells. Only JSON's numbers count, so a postcode keeps its leading zero, and so
    /// does an id of more digits than an integer holds.
    pub(super) fn of_text(text: &str) -> Self {
        let digits = text.strip_prefix('-').unwrap_or(text);
        let is_number = digits.starts_with(|c: char| c.is_ascii_digit())
            && text.ends_with(|c: char| c.is_ascii_digit())
            && serde_json::from_str::<f64>(text).is_ok();
        match text {
            "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => Self::Bool,
            _ if !is_number => Self::Text,
            _ if text.contains(['.', 'e', 'E']) => Self::Float,
            _ if text.parse::<i64>().is_ok() => Self::Integer,
            _ => Self::Text,
        }
    }
}

impl Cell {
    /// `json` is one valid value.
    pub fn of_json(json: &str) -> serde_json::Result<Self> {
        Ok(match json.as_bytes().first() {
            None | Some(b'n') => Self::Null,
            Some(b't' | b'f') => Self::Bool(json == "true"),
            Some(b'"') => Self::Text(serde_json::from_str(json)?),
            // JSON has no line break inside a string.
            Some(b'[' | b'{') => Self::Json(json.split(['\n', '\r']).map(str::trim).collect()),
            Some(_) => Self::Number(json.to_owned()),
        })
    }

    pub fn number(value: impl ToString) -> Self {
        Self::Number(value.to_string())
    }

    /// As a prompt or a CSV file shows it.
    pub fn text(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Text(text) | Self::Number(text) | Self::Json(text) => text,
            Self::Bool(true) => "true",
            Self::Bool(false) => "false",
        }
    }

    pub fn is_blank(&self) -> bool {
        self.text().trim().is_empty()
    }

    pub fn to_json(&self) -> String {
        match self {
            Self::Null => "null".into(),
            Self::Text(text) => serde_json::Value::from(text.as_str()).to_string(),
            other => other.text().into(),
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Null => Kind::Empty,
            Self::Bool(_) | Self::Number(_) => Kind::of_text(self.text()),
            Self::Text(_) | Self::Json(_) => Kind::Text,
        }
    }

    /// CSV has only text, so its cells take the type that their whole column spells.
    pub(super) fn typed(self, column: Kind) -> Self {
        let Self::Text(text) = self else { return self };
        match (column, Kind::of_text(&text)) {
            (Kind::Bool, Kind::Bool) => Self::Bool(text.eq_ignore_ascii_case("true")),
            (Kind::Integer | Kind::Float, Kind::Integer | Kind::Float) => Self::Number(text),
            _ => Self::Text(text),
        }
    }

    /// Appends the form that scratch files hold.
    pub(super) fn store(&self, bytes: &mut Vec<u8>) {
        let tag = match self {
            Self::Null => return bytes.push(0),
            Self::Text(_) => 1,
            Self::Number(_) => 2,
            Self::Bool(_) => 3,
            Self::Json(_) => 4,
        };
        bytes.push(tag);
        bytes.extend((self.text().len() as u32).to_le_bytes());
        bytes.extend_from_slice(self.text().as_bytes());
    }

    pub(super) fn load(source: &mut impl Read) -> io::Result<Self> {
        let mut tag = [0];
        source.read_exact(&mut tag)?;
        if tag == [0] {
            return Ok(Self::Null);
        }
        let mut bytes = vec![0; load_length(source)?];
        source.read_exact(&mut bytes)?;
        let text = String::from_utf8(bytes).map_err(io::Error::other)?;
        Ok(match tag {
            [1] => Self::Text(text),
            [2] => Self::Number(text),
            [3] => Self::Bool(text == "true"),
            _ => Self::Json(text),
        })
    }
}

pub(super) fn load_length(source: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes) as usize)
}

#[test]
fn only_what_survives_as_a_number_is_one() {
    let of_all = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| Kind::of_text(text)));
    assert_eq!(of_all(&["0", "-12", "9223372036854775807"]), [Kind::Integer; 3]);
    assert_eq!(of_all(&["0.5", "-1e-3", "12.0"]), [Kind::Float; 3]);
    let texts = ["01234", "+1", " 1", "1 ", "1,5", "1.", "NaN", "1e999", "9223372036854775808", ""];
    assert_eq!(of_all(&texts), [Kind::Text; 10]);
}
