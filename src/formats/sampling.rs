//! The sampling settings that a checkpoint ships with, whichever format they came from.

use std::ops::RangeInclusive;

use super::fields::Fields;
use queuellm_base::error::Result;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    // A request has the same ranges, since one that is resumed states the defaults that it began with.
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const PENALTIES: RangeInclusive<f32> = 0.1..=10.0;

    /// Reads the settings that both formats have, given what this one calls the two that differ.
    pub(crate) fn read(fields: &Fields, temperature: &str, penalty: &str) -> Result<Self> {
        Ok(Self {
            temperature: fields
                .number(temperature, "from 0 to 100", |t| Self::TEMPERATURES.contains(&t))?,
            // Some tools write -1 for "no limit".
            top_k: fields
                .number("top_k", "a whole number", |k| k.fract() == 0.0)?
                .map(|k| k as u32),
            top_p: fields.number("top_p", "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)?,
            min_p: fields.number("min_p", "from 0 to 1", |p| (0.0..=1.0).contains(&p))?,
            repetition_penalty: fields
                .number(penalty, "from 0.1 to 10", |p| Self::PENALTIES.contains(&p))?,
        })
    }
}
