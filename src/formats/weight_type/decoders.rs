//! The decoder of each type that has one. The layouts of GGUF's types are llama.cpp's.

use super::codebooks;
use super::decoder::{Decoder, Field, field};
use super::scales::{E8M0, UE4M3};

const LEADING_F16: &[Field] = &[field!(16 bits at 0)];
/// The scales of an IQ type's groups.
const ODD: [f32; 16] = [1., 3., 5., 7., 9., 11., 13., 15., 17., 19., 21., 23., 25., 27., 29., 31.];

/// Levels for codes whose bit 3 is a sign.
const fn signed([a, b, c, d, e, f, g, h]: [i8; 8]) -> [i8; 16] {
    [a, b, c, d, e, f, g, h, -a, -b, -c, -d, -e, -f, -g, -h]
}

/// -1, 0 and 1, plus an eighth or minus one. The top bit of an index chooses which.
const IQ1: Decoder = Decoder {
    levels: [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    unit: 0.125,
    index_cols: 8,
    codebook: &codebooks::IQ1,
    group_scales: ODD.split_at(8).0,
    ..Decoder::PLAIN
};

pub const IQ1_S: Decoder = Decoder {
    index: &[
        field!(8 bits at 16 + 8 * i, for i in 0..32),
        field!(3 bits at 272 + i / 4 * 16 + i % 4 * 3, for i in 0..32),
        field!(1 bits at 287 + i / 4 * 16, for i in 0..32),
    ],
    block_scale: LEADING_F16,
    group: field!(3 bits at 284 + 16 * i, for i in 0..8),
    ..IQ1
};

pub const IQ1_M: Decoder = Decoder {
    index: &[
        field!(8 bits at 8 * i, for i in 0..32),
        field!(4 bits at 256 + 4 * i, for i in 0..32),
    ],
    block_scale: &[
        field!(4 bits at 396),
        field!(4 bits at 412),
        field!(4 bits at 428),
        field!(4 bits at 444),
    ],
    group: field!(3 bits at 384 + i / 4 * 16 + i % 4 * 3, for i in 0..16),
    group_cols: 16,
    ..IQ1
};

const IQ2: Decoder = Decoder {
    levels: signed([8, 25, 43, 0, 0, 0, 0, 0]),
    unit: 0.125,
    index_cols: 8,
    block_scale: LEADING_F16,
    group_scales: &ODD,
    ..Decoder::PLAIN
};

pub const IQ2_XXS: Decoder = Decoder {
    index: &[field!(8 bits at 16 + i / 4 * 64 + i % 4 * 8, for i in 0..32)],
    codebook: &codebooks::IQ2_XXS,
    signs: field!(7 bits at 48 + i / 4 * 64 + i % 4 * 7, for i in 0..32),
    group: field!(4 bits at 76 + 64 * i, for i in 0..8),
    ..IQ2
};

pub const IQ2_XS: Decoder = Decoder {
    index: &[field!(9 bits at 16 + 16 * i, for i in 0..32)],
    codebook: &codebooks::IQ2_XS,
    signs: field!(7 bits at 25 + 16 * i, for i in 0..32),
    group: field!(4 bits at 528 + 4 * i, for i in 0..16),
    group_cols: 16,
    ..IQ2
};

pub const IQ2_S: Decoder = Decoder {
    index: &[
        field!(8 bits at 16 + 8 * i, for i in 0..32),
        field!(2 bits at 528 + 2 * i, for i in 0..32),
    ],
    codebook: &codebooks::IQ2_S,
    signs: field!(8 bits at 272 + 8 * i, for i in 0..32),
    group: field!(4 bits at 592 + 4 * i, for i in 0..16),
    group_cols: 16,
    ..IQ2
};

const IQ3: Decoder =
    Decoder { index_cols: 4, block_scale: LEADING_F16, group_scales: &ODD, ..Decoder::PLAIN };

pub const IQ3_XXS: Decoder = Decoder {
    levels: signed([4, 12, 20, 28, 36, 44, 52, 62]),
    unit: 0.25,
    index: &[field!(8 bits at 16 + 8 * i, for i in 0..64)],
    codebook: &codebooks::IQ3_XXS,
    signs: field!(7 bits at 528 + i / 4 * 32 + i % 4 * 7, for i in 0..32),
    group: field!(4 bits at 556 + 32 * i, for i in 0..8),
    ..IQ3
};

pub const IQ3_S: Decoder = Decoder {
    levels: signed([1, 3, 5, 7, 9, 11, 13, 15]),
    index: &[
        field!(8 bits at 16 + 8 * i, for i in 0..64),
        field!(1 bits at 528 + i, for i in 0..64),
    ],
    codebook: &codebooks::IQ3_S,
    signs: field!(8 bits at 592 + 8 * i, for i in 0..32),
    group: field!(4 bits at 848 + 4 * i, for i in 0..8),
    ..IQ3
};

/// The standard's 4-bit floats: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives.
const E2M1: Decoder =
    Decoder { levels: signed([0, 1, 2, 3, 4, 6, 8, 12]), unit: 0.5, ..Decoder::PLAIN };

pub const MXFP4: Decoder = Decoder {
    index: &[field!(4 bits at 8 + i % 16 * 8 + i / 16 * 4, for i in 0..32)],
    group: field!(8 bits at 0),
    group_scales: &E8M0,
    ..E2M1
};

pub const NVFP4: Decoder = Decoder {
    index: &[field!(4 bits at 32 + i / 16 * 64 + i % 8 * 8 + i / 8 % 2 * 4, for i in 0..64)],
    group: field!(8 bits at 8 * i, for i in 0..4),
    group_cols: 16,
    group_scales: &UE4M3,
    ..E2M1
};

const NEIGHBOURS: &[Field] = &[field!(4 bits at 4 * i, for i in 0..32)];

pub const FP4: Decoder = Decoder { index: NEIGHBOURS, ..E2M1 };

pub const INT4: Decoder = Decoder {
    levels: [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7],
    index: NEIGHBOURS,
    ..Decoder::PLAIN
};

const _: () = {
    FP4.check(32, 16);
    INT4.check(32, 16);
};
