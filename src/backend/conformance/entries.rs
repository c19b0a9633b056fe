//! Entries are written, copied, gathered, scored and pooled alike wherever they lie.

use half::f16;

use super::{Random, assert_close, assert_same_bits, dot, download, upload};
use crate::{
    AttentionShape, Backend, CacheSpec, EntryPurpose, EntryRef, EntryShape, Gather, KvType,
    PAGE_SLOTS, PageRef, PoolShape, SOFTMAX_STATE, Segment, Span,
};

/// Entries in pages, and the same pages as they are saved.
struct Stored<B: Backend> {
    shape: EntryShape,
    pages: Vec<B::Page>,
    saved: B::Buffer,
}

impl<B: Backend> Stored<B> {
    /// Row `i` of the parts becomes the entry at place `i`. The odd ones get there by a copy.
    fn new(backend: &B, shape: EntryShape, parts: &[&[f32]], count: usize) -> Self {
        let new = |shape: EntryShape| {
            backend.new_pages(CacheSpec::Entries(shape), count.div_ceil(shape.per_page())).unwrap()
        };
        let parts =
            Vec::from_iter(parts.iter().map(|part| upload(backend, part, part.len() / count)));
        let (parts, by_slot) = (Vec::from_iter(&parts), EntryShape { pool: 1, ..shape });
        let (mut pages, mut others) = (new(shape), new(by_slot));
        let [even, odd] =
            [0, 1].map(|first| Vec::from_iter((first..count).step_by(2).map(|at| (at, at))));
        backend.write_entries(by_slot, &parts, &odd, &mut others);
        // The last of them makes a stop at place 0.
        let (&(last, _), rest) = odd.split_last().unwrap();
        backend.copy_entries(shape, Some(&others), &[rest, &[(last, 0)]].concat(), &mut pages);
        backend.copy_entries(shape, None, &[(0, last)], &mut pages);
        backend.write_entries(shape, &parts, &even, &mut pages);

        let len = shape.page_bytes();
        let mut saved = backend.buffer_allocator()(pages.len() * len).unwrap();
        for (page, bytes) in pages.iter_mut().zip(saved.chunks_mut(len)) {
            backend.save_page(page, bytes).unwrap();
            backend.load_page(bytes, page).unwrap();
        }
        Self { shape, pages, saved }
    }

    /// Those that `is_saved` accepts are found in the buffer.
    fn entries(&self, places: &[usize], is_saved: impl Fn(usize) -> bool) -> Vec<EntryRef<'_, B>> {
        let entry = |&place: &usize| {
            let (page, bytes) = self.shape.locate(place);
            match is_saved(place) {
                true => EntryRef::Read {
                    buffer: &self.saved,
                    start: page * self.shape.page_bytes() + bytes.start,
                },
                false => EntryRef::Held { page: &self.pages[page], start: bytes.start },
            }
        };
        places.iter().map(entry).collect()
    }
}

fn rounded(values: &[f32]) -> Vec<f32> {
    values.iter().map(|&value| f16::from_f32(value).to_f32()).collect()
}

/// One row's attention over the first `len` slots.
fn attend<B: Backend>(
    backend: &B,
    shape: AttentionShape,
    q: &[f32],
    pages: &[B::Page],
    len: usize,
) -> Vec<f32> {
    let segment = &Segment { rows: 0..1, first_slot: len - 1, committed: len, parents: Vec::new() };
    let pages = &Vec::from_iter(pages.iter().map(PageRef::Held));
    let [mut state, mut out] = [SOFTMAX_STATE, shape.value_dim()]
        .map(|width| backend.new_rows(shape.heads * width).unwrap());
    let span = Span { segment, first_page: 0, pages, opens: true, closes: true };
    backend.attend(shape, &upload(backend, q, q.len()), None, &[span], &mut state, &mut out);
    download(backend, out)
}

pub fn gathered_entries_attend_as_stored_slots_do<B: Backend>(backend: &B) {
    const COUNT: usize = 90;
    let random = &mut Random::new(5);
    let latent = AttentionShape { latent: Some(32), ..AttentionShape::new(3, 1, 42) };
    let shapes = [
        (latent, 1),
        (latent, 128),
        (AttentionShape::new(4, 2, 32), 4),
        (AttentionShape::new(3, 3, 10), 1),
    ];
    for ((shape, pool), kv_type) in
        shapes.into_iter().flat_map(|it| [(it, KvType::F16), (it, KvType::Q8)])
    {
        let entries =
            EntryShape { pool, ..EntryShape::attended(AttentionShape { kv_type, ..shape }, None) };
        let cols = shape.kv_heads * shape.head_dim;
        let parts = Vec::from_iter((0..entries.width / cols).map(|_| random.floats(COUNT * cols)));
        let stored =
            Stored::new(backend, entries, &Vec::from_iter(parts.iter().map(Vec::as_slice)), COUNT);
        let places = Vec::from_iter((0..COUNT).filter(|place| place % 7 != 3));
        let (len, q) = (places.len(), random.floats(shape.heads * shape.head_dim));
        let new_pages =
            || backend.new_pages(CacheSpec::Attention(shape), len.div_ceil(PAGE_SLOTS)).unwrap();

        let (mut kv, mut bytes) = ([Vec::new(), Vec::new()], vec![0; entries.entry_bytes()]);
        for &place in &places {
            let values = Vec::from_iter(
                parts.iter().flat_map(|part| &part[place * cols..][..cols]).copied(),
            );
            entries.encode(&values, &mut bytes);
            let decoded = Vec::from_iter(entries.decode(&bytes).map(f16::to_f32));
            let exact = Vec::from_iter(values.into_iter().map(f64::from));
            assert_close(
                &decoded,
                &exact,
                if kv_type == KvType::Q8 { 5e-3 } else { 5e-4 },
                "an entry",
            );
            kv[0].extend_from_slice(&decoded[..cols]);
            kv[1].extend_from_slice(&decoded[entries.width - cols..]);
        }
        let (mut plain, kv) = (new_pages(), kv.map(|values| upload(backend, &values, cols)));
        let segment = Segment { rows: 0..len, first_slot: 0, committed: len, parents: Vec::new() };
        backend.store(shape, kv.each_ref(), &mut [(&segment, 0, &mut plain)]);

        let (mut pages, list) = (new_pages(), stored.entries(&places, |place| place % 3 == 0));
        for part in [5..len, 0..5] {
            let gather = Gather { first_slot: part.start, entries: &list[part], pages: &mut pages };
            backend.gather_entries(entries, &mut [gather]);
        }
        backend.fence(&stored.saved).unwrap();
        let [actual, expected] =
            [pages, plain].map(|pages| attend(backend, shape, &q, &pages, len));
        assert_same_bits(&actual, &expected, &format!("{entries:?}"));
    }
}

pub fn scores_match_f64_and_do_not_depend_on_their_neighbours<B: Backend>(backend: &B) {
    for case in [(13, 22, 270, true), (4, 128, 37, false), (35, 64, 70, true), (1, 3, 2, true)] {
        scores_match_f64(backend, case);
    }
}

pub fn scores_match_f64<B: Backend>(
    backend: &B,
    (heads, dim, count, is_weighted): (usize, usize, usize, bool),
) {
    const ROWS: usize = 19;
    let random = &mut Random::new(6);
    let shape = EntryShape { pool: 4, ..EntryShape::new(dim, EntryPurpose::Scored { heads }) };
    let (keys, q) = (rounded(&random.floats(count * dim)), random.floats(ROWS * heads * dim));
    let weights = if is_weighted { random.floats(ROWS * heads) } else { vec![1.0; ROWS * heads] };
    let stored = Stored::new(backend, shape, &[&keys], count);
    let (queries, factors) = (upload(backend, &q, heads * dim), upload(backend, &weights, heads));
    let score = |rows, list: &[EntryRef<'_, B>]| {
        let mut out = backend.new_rows(ROWS * count).unwrap();
        backend.score_entries(
            shape,
            (&queries, is_weighted.then_some(&factors)),
            rows,
            list,
            &mut out,
        );
        download(backend, out)
    };
    let all = score(0..ROWS, &stored.entries(&Vec::from_iter(0..count), |_| false));
    let expected = q.chunks(heads * dim).zip(weights.chunks(heads)).flat_map(|(q, weights)| {
        keys.chunks(dim).map(move |key| {
            q.chunks(dim)
                .zip(weights)
                .map(|(q, &weight)| f64::from(weight) * dot(q, key).max(0.0))
                .sum()
        })
    });
    assert_close(&all, &Vec::from_iter(expected), 1e-4, "scores");
    let some = Vec::from_iter((1..count).rev().step_by(3));
    let expected = Vec::from_iter(some.iter().map(|key| all[17 * count + key]));
    assert_same_bits(
        &score(17..18, &stored.entries(&some, |key| key % 2 == 0)),
        &expected,
        "some scores",
    );
}

pub fn pools_match_f64_and_do_not_depend_on_their_neighbours<B: Backend>(backend: &B) {
    let random = &mut Random::new(7);
    for (width, tokens, overlaps, is_gated) in
        [(21, 4, true, true), (40, 3, false, true), (7, 4, false, false), (6, 40, false, true)]
    {
        let shape = PoolShape { width, tokens, overlaps, is_gated };
        assert_eq!(PoolShape::of_inputs(shape.inputs(), tokens, is_gated), shape);
        let (count, cols) = (3 * tokens, shape.input_width());
        let values = rounded(&random.floats(count * cols));
        let gates =
            Vec::from_iter(rounded(&random.floats(count * cols)).iter().map(|gate| 4.0 * gate));
        let bias = random.floats(tokens * cols);
        let stored = Stored::new(
            backend,
            shape.inputs(),
            &[&values[..], &gates][..1 + usize::from(is_gated)],
            count,
        );
        let (biases, mut out) =
            (upload(backend, &bias, cols), backend.new_rows(4 * width).unwrap());
        let inputs = |pool: usize| {
            Vec::from_iter(((pool + 1) * tokens).saturating_sub(shape.reach())..(pool + 1) * tokens)
        };
        let lists = [0, 1, 2].map(|pool| stored.entries(&inputs(pool), |_| false));
        let biases = is_gated.then_some(&biases);
        backend.pool_entries(
            shape,
            biases,
            &[(0, &lists[0]), (1, &lists[1]), (2, &lists[2])],
            (4, &mut out),
        );
        backend.pool_entries(
            shape,
            biases,
            &[(3, &stored.entries(&inputs(2), |token| token % 2 == 0))],
            (4, &mut out),
        );
        let out = download(backend, out);

        let expected = (0..3 * width).map(|at| {
            let (pool, mut total, mut sum) = (at / width, 0.0, 0.0);
            for token in inputs(pool) {
                let channel =
                    at % width + if overlaps && token / tokens == pool { width } else { 0 };
                let gate = gates[token * cols + channel] + bias[token % tokens * cols + channel];
                let weight = if is_gated { f64::from(gate).exp() } else { 1.0 };
                (total, sum) =
                    (total + weight, sum + weight * f64::from(values[token * cols + channel]));
            }
            sum / total
        });
        assert_close(&out[..3 * width], &Vec::from_iter(expected), 1e-5, &format!("{shape:?}"));
        assert_same_bits(&out[3 * width..], &out[2 * width..3 * width], "a pool alone");
    }
}
