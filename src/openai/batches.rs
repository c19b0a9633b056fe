//! The body that creates a batch.

use std::collections::BTreeMap;

use super::fields::{Field, Object};
use super::{Api, ApiError};

/// OpenAI's limits.
const MAX_METADATA: usize = 16;
const MAX_KEY_CHARACTERS: usize = 64;
const MAX_VALUE_CHARACTERS: usize = 512;

pub struct BatchRequest {
    pub input_file_id: String,
    pub endpoint: &'static str,
    pub completion_window: String,
    pub metadata: Option<BTreeMap<String, String>>,
    pub output_expires_after_seconds: Option<u32>,
}

impl BatchRequest {
    pub fn parse(body: &str) -> Result<Self, ApiError> {
        let mut body = Object::parse(body, "the body")?;
        let request = Self {
            input_file_id: body.require("input_file_id")?.string()?,
            endpoint: Api::of_batch_url(&body.require("endpoint")?)?.path(),
            completion_window: body.get("completion_window", window)?.unwrap_or("24h".into()),
            metadata: body.get("metadata", metadata)?,
            output_expires_after_seconds: body.get("output_expires_after", lifetime)?,
        };
        body.finish().map(|()| request)
    }
}

/// It is only repeated, since no batch is ended for taking long.
fn window(field: &Field<'_>) -> Result<String, ApiError> {
    Some(field.string()?).filter(|it| it.len() <= 16).ok_or_else(|| field.must_be(r#""24h""#))
}

fn metadata(field: &Field<'_>) -> Result<BTreeMap<String, String>, ApiError> {
    let pairs = field.map(MAX_METADATA, |key, value| match value.string()? {
        _ if key.chars().count() > MAX_KEY_CHARACTERS => {
            Err(field.must_be(format_args!("keyed by at most {MAX_KEY_CHARACTERS} characters")))
        }
        text if text.chars().count() > MAX_VALUE_CHARACTERS => {
            Err(value.must_be(format_args!("at most {MAX_VALUE_CHARACTERS} characters")))
        }
        text => Ok((key.to_owned(), text)),
    });
    pairs.map(BTreeMap::from_iter)
}

fn lifetime(field: &Field<'_>) -> Result<u32, ApiError> {
    let mut expiry = field.object()?;
    expiry.only("anchor", &[r#""created_at""#])?;
    let seconds = expiry.require("seconds")?.integer(1, u32::MAX.into())?;
    expiry.finish().map(|()| seconds as u32)
}
