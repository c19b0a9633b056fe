//! Follows a type's [`Decoder`] on the device, with a row of an array for each block.

use mlx_rs::{Array, Dtype};

use super::ops::Ops;
use crate::mlx::error::Result;
use queuellm_formats::decoder::{Decoder, Field, LOW_HALVES};

/// The most that [`values`] allocates for a weight.
pub const BYTES_FOR_A_WEIGHT: usize = 24;

/// The weights, without any scales that lie apart. `blocks` has a row of bytes for each block.
pub fn values(decoder: &Decoder, blocks: &Array, multiplier: f32) -> Result<Array> {
    let count = blocks.sizes()[0];
    let levels = codes(decoder, blocks)?.looked_up(&decoder.levels.map(f32::from))?;
    let mut scales = Array::from_f32(decoder.unit * multiplier).shaped(&[1, 1])?;
    if !decoder.block_scale.is_empty() {
        let halves = read_all(decoder.block_scale, blocks)?.view_dtype(Dtype::Float16)?;
        scales = scales.multiply(halves.floats()?)?;
    }
    if decoder.group.is_present() {
        scales = scales.multiply(read(decoder.group, blocks)?.looked_up(decoder.group_scales)?)?;
    }
    let groups =
        levels.shaped(&[count, levels.size() / count / decoder.group_cols, decoder.group_cols])?;
    Ok(groups.multiply(scales.expand_dims(2)?)?)
}

/// Every weight's code, a byte each, in the order of their columns.
fn codes(decoder: &Decoder, blocks: &Array) -> Result<Array> {
    if decoder.index_cols == 1 {
        return read(decoder.index[0], blocks);
    }
    let column = |words: Array| words.shaped(&[words.size(), 1]);
    // From a word of eight codes to two words of four.
    let split = |words: Array| column(column(words)?.shifted_down(&[0, 4])?.and(LOW_HALVES)?);
    let entries = read_all(decoder.index, blocks)?.looked_up(decoder.codebook)?;
    let mut codes = if decoder.index_cols == 8 { split(entries)? } else { column(entries)? };
    if decoder.signs.is_present() {
        let bits = Vec::from_iter((0..1 << decoder.signs.width).map(|it| decoder.sign_bits(it)));
        codes = codes.or(&split(read(decoder.signs, blocks)?.looked_up(&bits)?)?)?;
    }
    Ok(codes.view_dtype(Dtype::Uint8)?)
}

/// A column for each of a field's numbers. They are bytes, unless one of them spans two.
fn read(Field { width, starts }: Field, blocks: &Array) -> Result<Array> {
    let bytes = |bit: usize| {
        let places = starts.iter().map(|&start| (usize::from(start) + bit) / 8);
        blocks.pick_columns(&Vec::from_iter(places))
    };
    let mut bits = bytes(0)?;
    if starts.iter().any(|start| usize::from(start % 8) + width > 8) {
        // Where a number ends in its first byte, the mask removes that byte's second copy.
        let [low, high] = [bits, bytes(width - 1)?].map(|bytes| bytes.as_dtype(Dtype::Uint16));
        bits = high?.above(8, &low?)?;
    }
    let shifts = Vec::from_iter(starts.iter().map(|start| u32::from(start % 8)));
    bits.each_shifted_down(&shifts)?.and((1 << width) - 1)
}

/// Joins the parts of each number, in 16 bits.
fn read_all(parts: &[Field], blocks: &Array) -> Result<Array> {
    let (mut number, mut width) =
        (read(parts[0], blocks)?.as_dtype(Dtype::Uint16)?, parts[0].width);
    for &part in &parts[1..] {
        number = read(part, blocks)?.as_dtype(Dtype::Uint16)?.above(width as u32, &number)?;
        width += part.width;
    }
    Ok(number)
}
