//! Rotary frequencies, in `f32` and in transformers' order of operations: an angle multiplies any
//! difference by the position.

use std::f32::consts::TAU;

pub const DEFAULT_THETA: f32 = 10_000.0;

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
}

pub fn frequencies(head_dim: usize, theta: f32, scaling: &Scaling) -> Vec<f32> {
    let unscaled = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        // Rounding an f64 power gives the same bits with any system's maths library.
        1.0 / f64::from(theta).powf(f64::from(exponent)) as f32
    };
    (0..head_dim / 2).map(|pair| scaling.apply(unscaled(pair))).collect()
}

impl Scaling {
    fn apply(&self, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, original_context } => {
                let wavelength = TAU / frequency;
                if wavelength < original_context / high {
                    frequency
                } else if wavelength > original_context / low {
                    frequency / factor
                } else {
                    let kept = (original_context / wavelength - low) / (high - low);
                    (1.0 - kept) * frequency / factor + kept * frequency
                }
            }
        }
    }
}
