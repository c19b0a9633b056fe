//! Tells `kernels/weights.metal` about a weight type, and about a band of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::kernel::{Function, Kernel};
use super::launch::{Access, Launch};
use super::memory::{Buffer, Memory};
use super::{Mlx, decoder};
use crate::Band;
use crate::blocks::IQ4_LEVELS;
use queuellm_base::error::Result;
use queuellm_formats::WeightType;

/// Those of the types that have been used. The largest take 33 KiB.
pub type Tables = HashMap<WeightType, Memory>;

pub fn constants(ty: WeightType) -> Vec<(&'static str, String)> {
    let format = match ty {
        _ if ty.decoder().is_some() => "DECODED".into(),
        WeightType::FP8(_) => "FP8".into(),
        WeightType::Affine { .. } => "AFFINE".into(),
        _ => format!("{ty:?}"),
    };
    let factors = ty.scale_grid().map_or("0".into(), |grid| format!("{:?}", grid.float));
    let (values, bytes) = ty.block();
    let mut constants = vec![
        ("FORMAT", format),
        ("FACTORS", factors),
        ("BLOCK_VALUES", format!("{values}u")),
        ("BLOCK_BYTES", format!("{bytes}u")),
    ];
    if let WeightType::Affine { bits, .. } = ty {
        constants.push(("BITS", format!("{bits}u")));
    }
    constants.extend(ty.decoder().into_iter().flat_map(decoder::constants));
    constants
}

fn tables(ty: WeightType) -> Option<Vec<u8>> {
    match ty {
        WeightType::IQ4_NL | WeightType::IQ4_XS => Some(decoder::pairs(IQ4_LEVELS)),
        _ => ty.decoder().map(decoder::tables),
    }
}

impl Mlx {
    /// A launch whose first argument is the band.
    pub(super) fn launch_on(&self, function: Function, band: &Band<'_, Buffer>) -> Result<Launch> {
        let Band { ty, cols, .. } = *band;
        let parts = band.parts(0..band.rows.len());
        let (grid, (values, block_bytes)) = (ty.scale_grid(), ty.block());
        assert!(grid.is_none_or(|grid| grid.cols() >= 16), "a run of 16 has one scale");

        // A decoder's blocks are read a byte at a time, and so are scales of one byte.
        let mut offsets = 4;
        if ty.decoder().is_none() {
            offsets |=
                parts[0].start | ty.row_bytes(cols) | if values > 1 { block_bytes } else { 0 };
        }
        if grid.is_some_and(|grid| grid.float.bytes() > 1) {
            offsets |= parts[1].start | parts[2].start;
        }
        let kernel = function.with([("ALIGNMENT", 1 << offsets.trailing_zeros())]);
        let mut launch = self.launch(Kernel { weights: Some(ty), ..kernel });

        for part in parts {
            launch.pass((!part.is_empty()).then(|| band.buffer.0.all().part(part)), Access::Read);
        }
        let mut known = self.tables.borrow_mut();
        if let Entry::Vacant(place) = known.entry(ty)
            && let Some(bytes) = tables(ty)
        {
            place.insert(Memory::new(bytes.len(), &self.progress)?).bytes().copy_from_slice(&bytes);
        }
        launch.pass(known.get(&ty).map(Memory::all), Access::Read);
        launch.numbers([cols, ty.row_bytes(cols)]);
        launch.numbers(grid.map_or([0; 4], |grid| {
            [grid.across(cols), grid.row_shift.into(), grid.col_shift.into(), band.skipped]
        }));
        launch.floats([ty.decoder().map_or(1.0, |decoder| decoder.unit) * band.multiplier]);
        Ok(launch)
    }
}
