//! Turns a type's [`Decoder`] into constants and tables for `kernels/weights.metal`.
//!
//! Where a field lies becomes arithmetic, so that only levels and scales are looked up.

use queuellm_formats::decoder::{Decoder, Field};

/// The tables are the pairs of levels, the groups' scales, and then the codebook.
const GROUP_SCALES: usize = 2 * 256;

fn codebook_start(decoder: &Decoder) -> usize {
    (GROUP_SCALES + size_of_val(decoder.group_scales)).next_multiple_of(8)
}

/// For each byte, the levels of its low half and of its high half.
pub fn pairs(levels: [i8; 16]) -> Vec<u8> {
    (0..256).flat_map(|byte| [levels[byte % 16] as u8, levels[byte / 16] as u8]).collect()
}

pub fn tables(decoder: &Decoder) -> Vec<u8> {
    let mut bytes = pairs(decoder.levels);
    bytes.extend(decoder.group_scales.iter().flat_map(|scale| scale.to_le_bytes()));
    bytes.resize(codebook_start(decoder), 0);
    let signs: &[u32] = if decoder.signs.is_present() { &[0, 8] } else { &[0] };
    for codes in decoder.codebook {
        for (four, sign) in
            (0..decoder.index_cols / 4).flat_map(|at| signs.iter().map(move |it| (at, it)))
        {
            let code =
                |column| (codes >> Decoder::shift_of(4 * four + column) & 15 | sign) as usize;
            bytes.extend((0..4).map(|column| decoder.levels[code(column)] as u8));
        }
    }
    bytes
}

/// An expression in `i` for `starts[i]`. In every type so far, each bit of `i` adds a step of its own.
fn start(starts: &[u16]) -> String {
    let at = |index: usize| i32::from(starts[index]);
    let steps = Vec::from_iter((0..starts.len().ilog2()).map(|bit| at(1 << bit) - at(0)));
    let sum = |index: usize| -> i32 {
        steps.iter().enumerate().map(|(bit, step)| step * (index >> bit & 1) as i32).sum()
    };
    if !starts.len().is_power_of_two() || (0..starts.len()).any(|it| at(it) != at(0) + sum(it)) {
        let choices = (1..starts.len()).map(|index| format!("(i) == {index}u ? {}u : ", at(index)));
        return format!("({}{}u)", String::from_iter(choices), at(0));
    }
    let (mut terms, mut bit) = (vec![format!("{}u", at(0))], 0);
    for run in steps.chunk_by(|low, high| *high == 2 * low) {
        terms.push(format!("((i) >> {bit} & {}u) * {}u", (1 << run.len()) - 1, run[0] as u32));
        bit += run.len();
    }
    format!("({})", terms.join(" + "))
}

/// An expression in `block` and `i` for a number whose parts these are.
fn read(parts: &[Field]) -> String {
    let (mut terms, mut shift) = (vec!["0u".to_owned()], 0);
    for &Field { width, starts } in parts.iter().filter(|part| part.is_present()) {
        let may_span = starts.iter().any(|&start| usize::from(start) % 8 + width > 8);
        terms.push(format!("bits_at(block, {}, {width}u, {may_span}) << {shift}", start(starts)));
        shift += width;
    }
    format!("({})", terms.join(" | "))
}

pub fn constants(decoder: &Decoder) -> Vec<(&'static str, String)> {
    let numbers = [
        ("INDEX_COLS", decoder.index_cols),
        ("PACKS_NEIGHBOURS", decoder.packs_neighbours().into()),
        ("SIGN_WIDTH", decoder.signs.width),
        ("HAS_BLOCK_SCALE", (!decoder.block_scale.is_empty()).into()),
        ("HAS_GROUPS", decoder.group.is_present().into()),
        ("GROUP_COLS", decoder.group_cols),
        ("GROUP_SCALES", GROUP_SCALES),
        ("CODEBOOK", codebook_start(decoder)),
    ];
    let mut constants = Vec::from(numbers.map(|(name, value)| (name, format!("{value}u"))));
    constants.extend([
        ("READ_SIGNS(block, i)", read(&[decoder.signs])),
        ("READ_GROUP(block, i)", read(&[decoder.group])),
        ("READ_BLOCK_SCALE(block, i)", read(decoder.block_scale)),
    ]);
    constants.push(match decoder.index_cols {
        1 => (
            "FOUR_START(i)",
            start(&Vec::from_iter(decoder.index[0].starts.iter().copied().step_by(4))),
        ),
        _ => ("READ_INDEX(block, i)", read(decoder.index)),
    });
    constants
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_with_no_pattern_is_spelled_out() {
        assert_eq!(
            start(&[16, 19, 32, 35]),
            "(16u + ((i) >> 0 & 1u) * 3u + ((i) >> 1 & 1u) * 16u)"
        );
        assert_eq!(
            start(&[0, 8, 16, 4]),
            "((i) == 1u ? 8u : (i) == 2u ? 16u : (i) == 3u ? 4u : 0u)"
        );
    }
}
