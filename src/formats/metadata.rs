//! The key-value pairs of a GGUF header.

use std::collections::BTreeMap;

/// A value, widened to the largest type of its kind.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
}

pub type Metadata = BTreeMap<String, Value>;
