//! The ways in which only this backend cuts and spreads its work change no bit.

use super::*;
use crate::conformance::{download, upload};
use crate::{PAGE_SLOTS, PageRef, SOFTMAX_STATE, Step, Walk};

/// The same work on each backend, and the kernels that it takes there.
fn compare(tunings: &[Tuning], work: impl Fn(&Mlx) -> Vec<f32>) -> (Vec<f32>, Vec<Counts>) {
    let expected = work(&open_with(tunings[0]));
    for (index, &tuning) in tunings.iter().enumerate().skip(1) {
        assert_same_bits(&work(&open_with(tuning)), &expected, &format!("tuning {index}"));
    }
    let counts = |&tuning: &Tuning| {
        let mlx = Mlx { counting: Mlx::counting().unwrap().counting, ..open_with(tuning) };
        work(&mlx);
        mlx.take_counts()
    };
    (expected, tunings.iter().map(counts).collect())
}

fn launches(counts: &[Counts], kernel: &str) -> Vec<u64> {
    counts.iter().map(|it| it.by_kernel.get(kernel).map_or(0, |own| own.count)).collect()
}

#[test]
fn the_checks_of_pages_hold_with_a_buffer_for_each_and_no_scratch_to_spare() {
    let groups = ["attention", "entries", "recurrent", "convolution"];
    let (mlx, mut checks) = (open_with(CRAMPED), conformance::every_check());
    checks.retain(|check| groups.contains(&check.group));
    assert!(checks.len() > groups.len());
    checks.iter().for_each(|check| check.run(&mlx).unwrap());
}

#[test]
fn the_check_at_the_start_reaches_every_variant() {
    let map = HeadProduct {
        from: HeadPart::whole(4),
        weights: HeadPart::whole(4),
        to: HeadPart::whole(32),
        transposed: true,
    };
    let model = Operations {
        products: vec![(WeightType::Q4_K, 4096, 4096), (WeightType::Q4_K, 256, 4096)],
        head_products: vec![((WeightType::Q8_0, 8, 32), map)],
        caches: vec![CacheSpec::Attention(AttentionShape::new(8, 2, 64))],
        ..Operations::default()
    };
    let mlx = open_with(Tuning::METAL);
    mlx.check_variants(&model);
    assert_eq!(mlx.busy_groups.get(), Tuning::METAL.busy_groups);

    let mut variants =
        Vec::from_iter(mlx.progress.compiled.lock().iter().map(|it| it.function.name()));
    variants.retain(|name| !["copy_rows", "fill_slots"].contains(name));
    variants.sort_unstable();
    let expected = [
        ("attend", 3),
        ("fold_blocks", 3),
        ("multiply", 2),
        ("multiply_tiles", 1),
        ("multiply_transposed", 2),
    ];
    assert_eq!(variants, expected.map(|(name, count)| vec![name; count]).concat());
}

#[test]
fn both_kernels_of_a_product_give_the_same_bits() {
    let random = &mut Random::new(4);
    for (ty, rows, cols) in [(WeightType::Q6_K, 133, 1280), (WeightType::SCALED[0], 150, 333)] {
        let (matrix, x) = (Matrix::random(ty, rows, cols, random), random.floats(43 * cols));
        matrix.check(&open_with(CRAMPED), &x, 2e-6);
        let (_, counts) = compare(&[Tuning::METAL, CRAMPED], |mlx| matrix.multiply(mlx, &x, rows));
        assert_eq!(
            [launches(&counts, "multiply"), launches(&counts, "multiply_tiles")],
            [[1, 0], [0, 1]]
        );
    }
}

/// Two rows at the end of each context. The sequences' pages are allocated in turn.
fn attend(mlx: &Mlx, shape: AttentionShape, lens: &[usize]) -> Vec<f32> {
    let (random, cols) = (&mut Random::new(6), shape.kv_heads * shape.head_dim);
    let mut pages = Vec::from_iter(lens.iter().map(|_| Vec::new()));
    for first in (0..lens[0]).step_by(PAGE_SLOTS) {
        let open = pages.iter_mut().zip(lens).filter(|(_, len)| first < **len);
        open.for_each(|(pages, _)| pages.push(mlx.new_page(shape).unwrap()));
    }
    let segment = |rows: Range<usize>, len: usize| Segment {
        first_slot: len - rows.len(),
        rows,
        committed: len,
        parents: Vec::new(),
    };
    for (pages, &len) in pages.iter_mut().zip(lens) {
        let kv = [(); 2].map(|()| upload(mlx, &random.floats(len * cols), cols));
        mlx.store(shape, kv.each_ref(), &mut [(&segment(0..len, len), 0, pages)]);
    }
    let (rows, width) = (2 * lens.len(), shape.heads * shape.head_dim);
    let segments =
        Vec::from_iter((0..).zip(lens).map(|(at, &len)| segment(2 * at..2 * at + 2, len)));
    let pages = Vec::from_iter(pages.iter().map(|it| Vec::from_iter(it.iter().map(PageRef::Held))));
    let spans = segments.iter().zip(&pages).map(|(segment, pages)| Span {
        segment,
        first_page: 0,
        pages,
        opens: true,
        closes: true,
    });
    let [mut state, mut out] =
        [SOFTMAX_STATE * shape.heads, width].map(|cols| mlx.new_rows(rows * cols).unwrap());
    let q = upload(mlx, &random.floats(rows * width), width);
    mlx.attend(shape, &q, None, &Vec::from_iter(spans), &mut state, &mut out);
    download(mlx, out)
}

#[test]
fn attention_is_the_same_whole_spread_and_cut_by_buffers_scratch_or_time() {
    let small_scratch = Tuning { scratch_bytes: 40 << 10, ..Tuning::METAL };
    let whole = Tuning { busy_groups: 1, ..Tuning::METAL };
    let shape = AttentionShape::new(6, 2, 24);
    let tunings = [whole, Tuning::METAL, small_scratch, CRAMPED, Tuning { most_flops: 1, ..whole }];
    let (_, counts) = compare(&tunings, |mlx| attend(mlx, shape, &[900, 333, 5]));
    assert_eq!(launches(&counts, "attend"), [1, 1, 3, 2, 22]);
    assert_eq!(launches(&counts, "fold_blocks"), [0, 1, 3, 0, 0]);
}

/// Its queries do not fit threadgroup memory, and its 40 heads take five threadgroups.
#[test]
fn a_very_wide_head_attends_to_the_mean_of_equal_keys() {
    let mlx = open_with(Tuning::METAL);
    let shape = AttentionShape::new(40, 1, 900);
    let mut tokens = tokens(shape, 3, &mut Random::new(7));
    // The last key has every query against it, and the other two are equal.
    for (token, key) in tokens.iter_mut().zip([0.0, 0.0, -9.0]) {
        token[0].iter_mut().for_each(|query| *query = query.abs());
        token[1].fill(key);
    }
    let out = Cache::new(&mlx, shape).extend(0, &tokens);
    let [first, second] =
        [0, 1].map(|at| conformance::attention::rounded(KvType::F16, &tokens[at][2]));
    for (at, actual) in out[2 * 40 * 900..].iter().enumerate() {
        assert!((actual - (first[at % 900] + second[at % 900]) / 2.0).abs() < 1e-6, "[{at}]");
    }
}

/// Two sequences each take 40 tokens as a branch, whose every input is in a buffer of its own, and then
/// take them for good, from one buffer.
pub fn branches(mlx: &Mlx) -> Vec<f32> {
    const TOKENS: usize = 40;
    let shape = DeltaShape {
        key_heads: 1,
        value_heads: 2,
        key_dim: 19,
        value_dim: 5,
        taps: 4,
        decay_per_channel: false,
        tiled_keys: false,
        decay_floor: None,
    };
    let (random, cols) = (&mut Random::new(8), shape.input_width());
    let parameters =
        Vec::from_iter(random.floats(shape.parameters_len()).iter().map(|it| -it.abs()));
    let (parameters, inputs) =
        (upload(mlx, &parameters, parameters.len()), random.floats(2 * TOKENS * cols));
    let together = upload(mlx, &inputs, cols);
    let apart = Vec::from_iter(inputs.chunks(cols).map(|row| upload(mlx, row, cols)));
    let mut states = mlx.new_pages(CacheSpec::Recurrent(shape), 2).unwrap();
    let sequences = states.iter_mut().zip([0, TOKENS]).map(|(state, first)| {
        let walk = |is_committed| {
            let step = |row| match is_committed {
                true => Step { input: &together, row, output: Some(2 * TOKENS + row) },
                false => Step { input: &apart[row], row: 0, output: Some(row) },
            };
            Walk {
                steps: (first..first + TOKENS).map(step).collect(),
                is_first: false,
                is_committed,
            }
        };
        Recurrence { state, walks: vec![walk(false), walk(true)] }
    });
    let mut out = mlx.new_rows(4 * TOKENS * shape.output_width()).unwrap();
    mlx.delta_rule(
        shape,
        &parameters,
        &mut Vec::from_iter(sequences),
        Some((4 * TOKENS, &mut out)),
    );
    download(mlx, out)
}

#[test]
fn a_branch_that_is_cut_leaves_the_state_as_it_was() {
    let (out, counts) = compare(&[Tuning::METAL, CRAMPED], branches);
    let (branches, committed) = out.split_at(out.len() / 2);
    assert_same_bits(branches, committed, "a branch");
    assert_eq!(launches(&counts, "delta_rule"), [4, 160]);
}

#[test]
fn a_pool_may_lie_in_more_buffers_than_a_launch_has() {
    let shape = PoolShape { width: 6, tokens: 30 * PAGE_SLOTS, overlaps: false, is_gated: true };
    let (_, counts) = compare(&[Tuning::METAL, CRAMPED], |mlx| {
        let inputs = shape.inputs();
        let pages = (0..30).flat_map(|_| mlx.new_pages(CacheSpec::Entries(inputs), 1).unwrap());
        let mut pages = Vec::from_iter(pages);
        let rows = upload(mlx, &Random::new(9).floats(shape.tokens * inputs.width), inputs.width);
        let writes = Vec::from_iter((0..shape.tokens).map(|at| (at, at)));
        mlx.write_entries(inputs, &[&rows], &writes, &mut pages);
        let entries = (0..shape.tokens).map(|at| inputs.locate(at));
        let entries =
            entries.map(|(page, bytes)| EntryRef::Held { page: &pages[page], start: bytes.start });
        let mut out = mlx.new_rows(shape.width).unwrap();
        mlx.pool_entries(shape, None, &[(0, &Vec::from_iter(entries))], (1, &mut out));
        download(mlx, out)
    });
    assert_eq!(launches(&counts, "copy_scattered"), [0, 2]);
}
