//! Rotary frequencies, in `f32` and in transformers' order of operations: an angle multiplies any
//! difference by the position.

use std::f32::consts::TAU;

use super::{MAX_CONTEXT, usual_attention_scale};
use queuellm_formats::RopePairing;

pub const DEFAULT_THETA: f32 = 10_000.0;

#[derive(Debug, Clone, PartialEq)]
pub struct RopeConfig {
    /// How many of a head's values rotate.
    pub dims: usize,
    pub theta: f32,
    pub scaling: Scaling,
    /// One for each frequency, or none. This is how a GGUF holds Llama 3's scaling.
    pub divisors: Vec<f32>,
    pub pairing: RopePairing,
    /// A row turns as the position does that is so many before its own.
    pub lag: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RopeTable {
    /// Radians for each position, for each pair of a head.
    pub frequencies: Vec<f32>,
    /// What every cosine and sine is multiplied by.
    pub magnitude: f32,
    pub lag: usize,
}

impl RopeConfig {
    pub fn unscaled(dims: usize, theta: f32, pairing: RopePairing) -> Self {
        Self { dims, theta, scaling: Scaling::None, divisors: Vec::new(), pairing, lag: 0 }
    }

    pub fn table(&self) -> RopeTable {
        let frequency = |pair| {
            let divisor = self.divisors.get(pair).unwrap_or(&1.0);
            self.scaling.frequency(pair, self.dims, self.theta) / divisor
        };
        let magnitude = if let Scaling::Yarn(yarn) = self.scaling { yarn.magnitude } else { 1.0 };
        RopeTable {
            frequencies: (0..self.dims / 2).map(frequency).collect(),
            magnitude,
            lag: self.lag,
        }
    }
}

impl RopeTable {
    /// Appends a position's cosines, and then its sines.
    pub fn push_angles(&self, position: usize, out: &mut Vec<f32>) {
        let position = position.saturating_sub(self.lag);
        // The product is rounded to f32, as it was in training.
        let angles =
            self.frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
        out.extend(angles.clone().map(|angle| angle.cos() as f32 * self.magnitude));
        out.extend(angles.map(|angle| angle.sin() as f32 * self.magnitude));
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the waves that are long beside the original context, and keeps the short ones.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        original_context: f32,
    },
    Yarn(Yarn),
}

/// Slows the waves that turn fewer than `slow` times in the original context, keeps those that turn
/// more than `fast` times, and sharpens attention to make up for the longer context.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Yarn {
    pub factor: f32,
    pub original_context: f32,
    pub fast: f32,
    pub slow: f32,
    /// The blend between the two begins and ends on whole pairs.
    pub truncate: bool,
    /// What the rotated values are multiplied by.
    pub magnitude: f32,
    /// What latent attention multiplies whole queries and keys by.
    pub latent_magnitude: f32,
}

impl Yarn {
    pub const FAST: f32 = 32.0;
    pub const SLOW: f32 = 1.0;

    /// The magnitude that YaRN's authors fitted, with its logarithm times `weight`.
    pub fn magnitude(factor: f32, weight: f32) -> f32 {
        (1.0 + 0.1 * f64::from(weight) * f64::from(factor.max(1.0)).ln()) as f32
    }

    fn apply(&self, pair: usize, power: f32, head_dim: usize, theta: f32) -> f32 {
        let pair_turning = |turns: f32| {
            let ratio =
                f64::from(self.original_context) / (f64::from(turns) * std::f64::consts::TAU);
            head_dim as f64 * ratio.ln() / (2.0 * f64::from(theta).ln())
        };
        let (low, high) = (pair_turning(self.fast), pair_turning(self.slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        let unscaled = 1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
        1.0 / (self.factor * power) * (1.0 - unscaled) + 1.0 / power * unscaled
    }
}

impl Scaling {
    pub fn latent_attention_scale(&self, head_dim: usize) -> f32 {
        let usual = usual_attention_scale(head_dim);
        match self {
            Self::Yarn(yarn) => usual * yarn.latent_magnitude * yarn.latent_magnitude,
            _ => usual,
        }
    }

    /// People turn YaRN on to get a longer context, and leave the `stated` one as it was.
    pub fn context(&self, stated: usize) -> usize {
        let Self::Yarn(yarn) = self else { return stated };
        ((yarn.factor * yarn.original_context) as usize).clamp(stated, MAX_CONTEXT)
    }

    fn frequency(&self, pair: usize, head_dim: usize, theta: f32) -> f32 {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        // Rounding an f64 power gives the same bits with any system's maths library.
        let power = f64::from(theta).powf(f64::from(exponent)) as f32;
        let frequency = 1.0 / power;
        match *self {
            Self::Yarn(ref yarn) => yarn.apply(pair, power, head_dim, theta),
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, original_context } => {
                let wavelength = TAU / frequency;
                if wavelength < original_context / high {
                    frequency
                } else if wavelength > original_context / low {
                    frequency / factor
                } else {
                    let unscaled = (original_context / wavelength - low) / (high - low);
                    (1.0 - unscaled) * frequency / factor + unscaled * frequency
                }
            }
        }
    }
}
