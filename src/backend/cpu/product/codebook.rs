//! The tuned arithmetic of IQ2_XXS and IQ3_XXS, which needs no gather.
//!
//! A codebook entry fits in two bytes as *ranks*: each column's place among the type's magnitudes.
//! The four bytes of a word belong to a group's four runs of eight columns, so one operation treats
//! one column of each run. Ranks lie wherever lets them join their sign bits with no shift, and each
//! such layout has its own table from four bits to a level.

use super::scheme::{LEVEL_ZERO, Order};
use crate::cpu::simd::{BytePairs, Simd};
use queuellm_formats::WeightType::{IQ2_XXS, IQ3_XXS};
use queuellm_formats::decoder::{Decoder, LOW_HALVES};

const IQ2: &Decoder = IQ2_XXS.decoder().unwrap();
const IQ3: &Decoder = IQ3_XXS.decoder().unwrap();

/// Byte `column % 2` has the column's rank, in the two bits of its half that its sign is not in.
pub static IQ2_XXS_PAIRS: BytePairs = {
    let (mut pairs, mut at) = ([[0; 2]; 256], 0);
    while at < 256 * 8 {
        let (entry, column) = (at / 8, at % 8);
        pairs[entry][column % 2] |= rank(IQ2, entry, column) << (column & 6 ^ 2);
        at += 1;
    }
    BytePairs::new(pairs)
};

/// Each column has four bits: its rank, with a gap at bit `column` for its sign.
pub static IQ3_XXS_PAIRS: BytePairs = {
    let (mut pairs, mut at) = ([[0; 2]; 256], 0);
    while at < 256 * 4 {
        let (entry, column) = (at / 4, at % 4);
        let (rank, below) = (rank(IQ3, entry, column), (1 << column) - 1);
        pairs[entry][column / 2] |= (rank & below | (rank & !below) << 1) << (column % 2 * 4);
        at += 1;
    }
    BytePairs::new(pairs)
};

const fn rank(decoder: &Decoder, entry: usize, column: usize) -> u8 {
    (decoder.codebook[entry] >> Decoder::shift_of(column) & 7) as u8
}

/// For each bit that a sign may be in, the level that every four bits stand for.
const fn levels(decoder: &Decoder) -> [[i8; 16]; 4] {
    let (mut levels, mut at) = ([[0; 16]; 4], 0);
    while at < 4 * 16 {
        let (sign, bits) = (at / 16, at % 16);
        let rank = match decoder.index_cols {
            8 => bits >> (sign & 2 ^ 2) & 3,
            _ => bits & ((1 << sign) - 1) | bits >> (sign + 1) << sign,
        };
        levels[sign][bits] = decoder.levels[rank | (bits >> sign & 1) << 3] + LEVEL_ZERO as i8;
        at += 1;
    }
    levels
}

/// From four fields of seven signs, four bytes of eight. The eighth makes the count of ones even.
#[inline(always)]
pub fn signs<S: Simd>(s: S, word: S::Words, order: Order) -> S::Words {
    const PARITY: [i8; 16] = {
        let (mut parity, mut bits) = ([0; 16], 0);
        while bits < 16 {
            parity[bits] = (bits.count_ones() << 7) as i8;
            bits += 1;
        }
        parity
    };
    let mut sevens = s.and(word, s.splat_word(0x7f));
    for byte in 1..4 {
        let (from, to) = (7 * order.eights()[byte], 8 * byte);
        let moved =
            if from < to { s.shift_left(word, to - from) } else { s.shift_right(word, from - to) };
        sevens = s.or(sevens, s.and(moved, s.splat_word(0x7f << to)));
    }
    let folded = s.and(s.xor(sevens, s.shift_right(sevens, 4)), s.splat_word(LOW_HALVES));
    s.or(sevens, s.look_up(PARITY, folded))
}

#[inline(always)]
fn level<S: Simd>(s: S, levels: [i8; 16], bytes: S::Words, half: usize) -> S::Words {
    s.look_up(levels, s.and(s.shift_right(bytes, 4 * half), s.splat_word(LOW_HALVES)))
}

/// A group's levels, from its entries of [`IQ2_XXS_PAIRS`].
#[inline(always)]
pub fn iq2_xxs<S: Simd>(s: S, ranks: [S::Words; 2], signs: S::Words) -> [S::Words; 8] {
    let (levels, mut codes) = (const { levels(IQ2) }, [signs; 8]);
    for column in 0..4 {
        let of_ranks = if column < 2 { 0xcccc_cccc } else { 0x3333_3333 };
        let both = s.select(of_ranks, ranks[column % 2], signs);
        codes[column] = level(s, levels[column], both, 0);
        codes[column + 4] = level(s, levels[column], both, 1);
    }
    codes
}

/// A group's levels, from its even and its odd entries of [`IQ3_XXS_PAIRS`].
#[inline(always)]
pub fn iq3_xxs<S: Simd>(s: S, ranks: [[S::Words; 2]; 2], signs: S::Words) -> [S::Words; 8] {
    let (levels, mut codes) = (const { levels(IQ3) }, [signs; 8]);
    // Each entry's four signs, in both halves of a byte.
    let doubled = [
        s.select(LOW_HALVES, signs, s.shift_left(signs, 4)),
        s.select(LOW_HALVES, s.shift_right(signs, 4), signs),
    ];
    for pair in 0..4 {
        let (entry, byte) = (pair / 2, pair % 2);
        let gaps = s.splat_word(0x2121_2121 << (2 * byte));
        let both = s.or(ranks[entry][byte], s.and(doubled[entry], gaps));
        codes[2 * pair] = level(s, levels[2 * byte], both, 0);
        codes[2 * pair + 1] = level(s, levels[2 * byte + 1], both, 1);
    }
    codes
}
