//! Conversions between stored weights and f32, on the host and in plain Rust.

mod decode;
mod decoder;
mod encode;
#[cfg(test)]
pub mod tests;

pub use decode::{dequantize, dequantize_inline, dequantize_parts, factor, factors};
pub use decoder::{DECODED_COLS, decoded};
pub use encode::quantize;

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
