//! Checks aimed at attention that takes rows and heads in tiles, and rounds its operands.

use super::{Cache, Pass, held, reference, rows, shapes, span, tokens, tolerance};
use crate::conformance::{Random, assert_close, assert_same_bits, download};
use crate::{AttentionShape, Backend, KvType, SPAN_PAGES, Segment};

/// No rounding blurs this, so one position too many or too few shows in any row.
pub fn equal_scores_give_the_mean_of_just_the_seen_values(backend: &impl Backend) {
    for window in [None, Some(1), Some(64), Some(65), Some(100)] {
        let shape = AttentionShape { window, ..AttentionShape::new(3, 1, 4) };
        let mut tokens = tokens(shape, 200, &mut Random::new(10));
        tokens.iter_mut().for_each(|[query, ..]| query.fill(0.0));
        let expected = (0..tokens.len()).flat_map(|row| reference(shape, &tokens[..=row]));
        let out = Cache::new(backend, shape).extend(0, &tokens);
        assert_close(&out, &Vec::from_iter(expected), 1e-5, &format!("{shape:?}"));
    }
}

/// The scale makes up for their size, or else the greatest score takes all the weight.
pub fn queries_may_be_beyond_the_range_of_f16(backend: &impl Backend) {
    let usual = AttentionShape::new(2, 1, 24);
    let mut tokens = tokens(usual, 70, &mut Random::new(11));
    let query = tokens[69][0].clone();
    let attend = |shape, tokens: &[_]| {
        let mut cache = Cache::new(backend, shape);
        cache.fill(&tokens[..69]);
        cache.extend(69, &tokens[69..])
    };
    for size in [1e-12, 1e12] {
        let shape = AttentionShape { scale: usual.scale / size, ..usual };
        tokens[69][0] = query.iter().map(|x| x * size).collect();
        let (out, expected) = (attend(shape, &tokens), reference(shape, &tokens));
        assert_close(&out, &expected, tolerance(backend, usual, 1e-5), &format!("times {size}"));
    }
    tokens[69][0] = vec![0.0; query.len()];
    (tokens[69][0][0], tokens[69][0][24], tokens[40][1][0], tokens[66][1][0]) =
        (1e6, -1e6, 3.0, -3.0);
    let values = [40, 66].map(|position| super::rounded(KvType::F16, &tokens[position][2]));
    let expected = Vec::from_iter(values.concat().into_iter().map(f64::from));
    assert_close(&attend(usual, &tokens), &expected, 1e-5, "scores of half a million");
}

/// Its key is finite, so its score does not give it away.
pub fn an_infinite_value_reaches_only_the_rows_that_see_it(backend: &impl Backend) {
    const SPOILT: usize = 5;
    for shape in shapes().into_iter().filter(|shape| shape.latent.is_none()) {
        let mut tokens = tokens(shape, 12, &mut Random::new(12));
        let expected = Cache::new(backend, shape).extend(0, &tokens);
        tokens[SPOILT][2][1] = f32::INFINITY;
        let out = Cache::new(backend, shape).extend(0, &tokens);
        for row in 0..tokens.len() {
            let [out, expected] = [&out, &expected].map(|all| rows(shape, all, row..row + 1));
            let what = format!("{shape:?}, row {row}");
            if row >= SPOILT && shape.window.is_none_or(|window| row < SPOILT + window) {
                assert!(!out[1].is_finite(), "{what}");
            } else {
                assert_same_bits(out, expected, &what);
            }
        }
    }
}

pub fn wide_and_many_heads_match_f64_whatever_the_schedule(backend: &impl Backend) {
    let new = AttentionShape::new;
    for shape in [
        new(140, 2, 8),
        AttentionShape { kv_type: KvType::Q8, window: Some(90), ..new(4, 2, 256) },
        AttentionShape { latent: Some(512), scale: 0.04, ..new(5, 1, 576) },
    ] {
        check_schedules(backend, shape);
    }
}

/// Attends with the end of a prompt and a tree: together, in spans, and a row at a time. Returns the result.
pub fn check_schedules<B: Backend>(backend: &B, shape: AttentionShape) -> Vec<f32> {
    const STORED: usize = 126;
    // Slots 130 and 131 are siblings, and 132 follows the first.
    let segment =
        Segment { rows: 0..7, first_slot: STORED, committed: 130, parents: vec![129, 129, 130] };
    let (all, what) = (tokens(shape, 133, &mut Random::new(13)), &format!("{shape:?}"));
    let (new, mut cache) = (&all[STORED..], Cache::new(backend, shape));
    cache.fill(&all[..STORED]);
    let whole = cache.grow(STORED, segment.committed, &segment.parents, new);
    let path = [&all[..131], &all[132..]].concat();
    let expected = reference(shape, &path);
    assert_close(rows(shape, &whole, 6..7), &expected, tolerance(backend, shape, 3e-5), what);

    let (pages, mut pass) = (held::<B>(&cache.pages[..5]), Pass::new(backend, shape, new));
    for run in [0..SPAN_PAGES, SPAN_PAGES..5] {
        pass.attend(&[span(&segment, &pages, 0, run)]);
    }
    assert_same_bits(&download(backend, pass.out), &whole, what);
    for (position, row) in [(127, 1), (131, 6)] {
        let alone = cache.extend(position, &path[position..=position]);
        assert_same_bits(&alone, rows(shape, &whole, row..row + 1), what);
    }
    whole
}
