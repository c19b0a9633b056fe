//! The functions that [`Backend::gate`](super::Backend::gate) applies to each value.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Identity,
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU's usual approximation, computed as `x * sigmoid(x * (a + b * x²))`.
    GeluTanh,
    Sigmoid,
    /// SiTU: `x` under a soft cap of `cap`, times `sigmoid(x)`. It also puts the other factor under a
    /// soft cap of `up_cap`, if there is one.
    Situ {
        cap: f32,
        up_cap: Option<f32>,
    },
    /// `x * sigmoid(sharpness * x)`, with `x` at most `limit`. It also changes the other factor:
    /// that is held within `±limit`, and then has 1 added.
    ClampedSwiglu {
        limit: f32,
        sharpness: f32,
    },
    /// SiLU, with `x` at most `limit`. The other factor is held within `±limit`.
    ClampedSilu {
        limit: f32,
    },
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// [`Activation::GeluTanh`]'s `a` and `b`: `2 * sqrt(2 / π)`, and 0.044715 times that.
pub(crate) const GELU: [f32; 2] = [1.595_769, 0.071_354_816];
