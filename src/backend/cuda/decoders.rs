//! Decoders on the device. Each is sent when a type first needs it, and stays.

use std::collections::HashMap;

use super::Cuda;
use super::device::Scratch;
use super::kernels::DecoderTables;
use queuellm_base::error::Result;
use queuellm_formats::decoder::Field;
use queuellm_formats::{UE4M3, WeightType};

/// The largest takes 32 KiB, out of what [`Cuda::SCRATCH_BYTES`] allows for tables.
pub type Decoders = HashMap<WeightType, (DecoderTables, Scratch)>;

#[derive(Default)]
struct Words(Vec<u32>);

impl Words {
    /// Returns where they begin.
    fn add(&mut self, words: impl IntoIterator<Item = u32>) -> u32 {
        let start = self.0.len() as u32;
        self.0.extend(words);
        start
    }

    fn floats(&mut self, values: &[f32]) -> u32 {
        self.add(values.iter().map(|value| value.to_bits()))
    }

    fn field(&mut self, field: Field) -> [u32; 2] {
        [field.width as u32, self.add(field.starts.iter().map(|&start| start.into()))]
    }

    fn fields<const N: usize>(&mut self, parts: &[Field]) -> [[u32; 2]; N] {
        std::array::from_fn(|i| self.field(parts.get(i).copied().unwrap_or(Field::NONE)))
    }
}

impl Cuda {
    /// Empty for a type that has no decoder.
    pub(super) fn decoder_tables(&self, ty: WeightType) -> Result<DecoderTables> {
        let Some(decoder) = ty.decoder() else { return Ok(DecoderTables::default()) };
        let mut decoders = self.decoders.borrow_mut();
        if let Some(&(tables, _)) = decoders.get(&ty) {
            return Ok(tables);
        }
        let (mut words, mut memory) = (Words::default(), Scratch::default());
        words.floats(&decoder.levels.map(f32::from));
        let tables = DecoderTables {
            block_values: ty.block().0 as u32,
            block_bytes: ty.block().1 as u32,
            index_cols: decoder.index_cols as u32,
            group_cols: decoder.group_cols as u32,
            codebook: words.add(decoder.codebook.iter().copied()),
            group_scales: words.floats(decoder.group_scales),
            ue4m3: words.floats(&UE4M3),
            index: words.fields(decoder.index),
            block_scale: words.fields(decoder.block_scale),
            signs: words.field(decoder.signs),
            group: words.field(decoder.group),
            tables: memory.at_least(&self.device, size_of_val(&words.0[..]))?,
        };
        self.staging.borrow_mut().send(&words.0, u32::to_ne_bytes, tables.tables)?;
        decoders.insert(ty, (tables, memory));
        Ok(tables)
    }
}
