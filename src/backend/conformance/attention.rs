//! Checks of `store`, `attend`, `move_slots` and saved pages.

mod tiles;

use std::ops::Range;

use half::f16;
pub use tiles::*;

use super::{Random, assert_close, assert_same_bits, dot, download, upload};
use crate::{
    AttentionShape, Backend, KvType, PAGE_SLOTS, PageRef, Q8_GROUP, SOFTMAX_STATE, SPAN_PAGES,
    Segment, Span,
};

pub fn shapes() -> [AttentionShape; 7] {
    let (new, kv_type) = (AttentionShape::new, KvType::Q8);
    [
        AttentionShape { window: Some(3), ..new(1, 1, 2) },
        new(6, 2, 10),
        new(1, 1, 112),
        AttentionShape { window: Some(70), ..new(7, 1, 16) },
        AttentionShape { kv_type, ..new(2, 2, 38) },
        AttentionShape { latent: Some(18), scale: 0.15, ..new(3, 1, 34) },
        AttentionShape { latent: Some(32), kv_type, ..new(2, 1, 40) },
    ]
}

/// A row's queries, keys and values.
pub type Token = [Vec<f32>; 3];

pub fn tokens(shape: AttentionShape, count: usize, random: &mut Random) -> Vec<Token> {
    let heads = [shape.heads, shape.kv_heads, shape.kv_heads];
    let mut part = |heads| random.floats(heads * shape.head_dim).iter().map(|x| 2.5 * x).collect();
    (0..count).map(|_| heads.map(&mut part)).collect()
}

pub struct Cache<'a, B: Backend> {
    backend: &'a B,
    shape: AttentionShape,
    pub pages: Vec<B::Page>,
}

impl<'a, B: Backend> Cache<'a, B> {
    pub fn new(backend: &'a B, shape: AttentionShape) -> Self {
        Self::with_slots(backend, shape, 256)
    }

    pub fn with_slots(backend: &'a B, shape: AttentionShape, slots: usize) -> Self {
        let pages =
            (0..slots.div_ceil(PAGE_SLOTS)).map(|_| backend.new_page(shape).unwrap()).collect();
        Self { backend, shape, pages }
    }

    /// Stores `tokens` as the first positions.
    pub fn fill(&mut self, tokens: &[Token]) {
        let segment = Segment {
            rows: 0..tokens.len(),
            first_slot: 0,
            committed: tokens.len(),
            parents: Vec::new(),
        };
        Pass::new(self.backend, self.shape, tokens).store(&mut [(&segment, 0, &mut self.pages)]);
    }

    /// Attends with `tokens` at the positions from `first` on.
    pub fn extend(&mut self, first: usize, tokens: &[Token]) -> Vec<f32> {
        self.grow(first, first + tokens.len(), &[], tokens)
    }

    fn grow(
        &mut self,
        first_slot: usize,
        committed: usize,
        parents: &[u32],
        new: &[Token],
    ) -> Vec<f32> {
        let segment =
            Segment { rows: 0..new.len(), first_slot, committed, parents: parents.to_vec() };
        attend(self.backend, self.shape, new, &mut [(&segment, 0, &mut self.pages)])
    }
}

/// Some rows on the device, with memory for their results.
struct Pass<'a, B: Backend> {
    backend: &'a B,
    shape: AttentionShape,
    qkv: [B::Rows; 3],
    sinks: Option<B::Rows>,
    state: B::Rows,
    out: B::Rows,
}

impl<'a, B: Backend> Pass<'a, B> {
    fn new(backend: &'a B, shape: AttentionShape, tokens: &[Token]) -> Self {
        let qkv = [0, 1, 2].map(|part| {
            let values: Vec<_> = tokens.iter().flat_map(|token| token[part].clone()).collect();
            upload(backend, &values, tokens[0][part].len())
        });
        // Whatever these hold at first must not matter.
        let [state, out] = [SOFTMAX_STATE, shape.value_dim()].map(|width| {
            let cols = shape.heads * width;
            upload(backend, &vec![f32::NAN; tokens.len() * cols], cols)
        });
        Self { backend, shape, qkv, sinks: None, state, out }
    }

    fn store(&self, sequences: &mut [(&Segment, usize, &mut [B::Page])]) {
        self.backend.store(self.shape, [&self.qkv[1], &self.qkv[2]], sequences);
    }

    fn attend(&mut self, spans: &[Span<'_, B>]) {
        let (q, sinks) = (&self.qkv[0], self.sinks.as_ref());
        self.backend.attend(self.shape, q, sinks, spans, &mut self.state, &mut self.out);
    }
}

fn held<B: Backend>(pages: &[B::Page]) -> Vec<PageRef<'_, B>> {
    pages.iter().map(PageRef::Held).collect()
}

/// The span of `run` among a sequence's `pages`, whose spans begin at `first`.
fn span<'a, B: Backend>(
    segment: &'a Segment,
    pages: &'a [PageRef<'a, B>],
    first: usize,
    run: Range<usize>,
) -> Span<'a, B> {
    let (opens, closes) = (run.start == first, run.end == pages.len());
    Span { segment, first_page: run.start, pages: &pages[run], opens, closes }
}

/// Stores the tokens, and attends over each sequence in one span.
fn attend<B: Backend>(
    backend: &B,
    shape: AttentionShape,
    tokens: &[Token],
    sequences: &mut [(&Segment, usize, &mut [B::Page])],
) -> Vec<f32> {
    let mut pass = Pass::new(backend, shape, tokens);
    pass.store(sequences);
    let all: Vec<_> = sequences.iter().map(|(segment, _, pages)| (*segment, held(pages))).collect();
    let spans = all.iter().map(|(segment, pages)| span(segment, pages, 0, 0..pages.len()));
    pass.attend(&spans.collect::<Vec<_>>());
    download(backend, pass.out)
}

/// One head's key or value as a page gives it back.
pub fn rounded(kv_type: KvType, values: &[f32]) -> Vec<f32> {
    let half = |x: f32| f16::from_f32(x).to_f32();
    let groups = values.chunks(Q8_GROUP).flat_map(|group| {
        let scale = half(group.iter().fold(0.0, |most: f32, x| most.max(x.abs())) / 127.0);
        group.iter().map(move |&x| match kv_type {
            KvType::F16 => half(x),
            KvType::Q8 => half((x / scale).round_ties_even() * scale),
        })
    });
    groups.collect()
}

/// What the last of `tokens` gets.
fn reference(shape: AttentionShape, tokens: &[Token]) -> Vec<f64> {
    reference_with_sinks(shape, tokens, &vec![f32::NEG_INFINITY; shape.heads])
}

fn reference_with_sinks(shape: AttentionShape, tokens: &[Token], sinks: &[f32]) -> Vec<f64> {
    let seen = &tokens[shape.window.map_or(0, |window| tokens.len().saturating_sub(window))..];
    let mut out = Vec::new();
    for (head, query) in tokens[tokens.len() - 1][0].chunks(shape.head_dim).enumerate() {
        let start = head / (shape.heads / shape.kv_heads) * shape.head_dim;
        let stored = |part: &[f32]| rounded(shape.kv_type, &part[start..][..shape.head_dim]);
        let (mut sums, mut total) = (vec![0.0; shape.value_dim()], f64::from(sinks[head]).exp());
        for [_, key, value] in seen {
            let weight = (dot(query, &stored(key)) * f64::from(shape.scale)).exp();
            let value = stored(if shape.latent.is_some() { key } else { value });
            total += weight;
            sums.iter_mut().zip(value).for_each(|(sum, x)| *sum += weight * f64::from(x));
        }
        out.extend(sums.iter().map(|sum| sum / total));
    }
    out
}

fn rows(shape: AttentionShape, values: &[f32], rows: Range<usize>) -> &[f32] {
    let cols = shape.heads * shape.value_dim();
    &values[rows.start * cols..rows.end * cols]
}

/// A rounded query moves a score by a share of its size. At the usual scale, [`tokens`] make scores and
/// values of a few units.
fn tolerance<B: Backend>(_: &B, shape: AttentionShape, in_f32: f64) -> f64 {
    let score_size = f64::from(shape.scale.abs()) * (shape.head_dim as f64).sqrt();
    in_f32 + 12.0 * B::ATTENTION_ROUNDING * score_size.max(1.0)
}

pub fn attention_matches_f64(backend: &impl Backend) {
    for shape in shapes() {
        let tokens = tokens(shape, 140, &mut Random::new(1));
        let out = Cache::new(backend, shape).extend(0, &tokens);
        for row in [0, 1, 5, 31, 32, 63, 64, 65, 100, 128, 133, 139] {
            let (expected, what) = (reference(shape, &tokens[..=row]), format!("{shape:?}, {row}"));
            assert_close(
                rows(shape, &out, row..row + 1),
                &expected,
                tolerance(backend, shape, 1e-5),
                &what,
            );
        }
    }
}

pub fn a_sink_joins_the_softmax_once<B: Backend>(backend: &B) {
    const COMMITTED: usize = 130;
    // The last two positions, and then two siblings.
    let segment =
        Segment { rows: 0..4, first_slot: 128, committed: COMMITTED, parents: vec![129; 2] };
    let random = &mut Random::new(9);
    for shape in shapes() {
        let (tokens, mut cache) = (tokens(shape, 132, random), Cache::new(backend, shape));
        // Some are far above every score, and some far below.
        let sinks = Vec::from_iter(random.floats(shape.heads).iter().map(|x| 4.0 + 9.0 * x));
        cache.fill(&tokens[..128]);
        let new_pass = || Pass {
            sinks: Some(upload(backend, &sinks, shape.heads)),
            ..Pass::new(backend, shape, &tokens[128..])
        };
        let (mut whole, mut cut) = (new_pass(), new_pass());
        whole.store(&mut [(&segment, 0, &mut cache.pages)]);
        let pages = held::<B>(&cache.pages[..5]);
        whole.attend(&[span(&segment, &pages, 0, 0..5)]);
        for run in [0..2, 2..4, 4..5] {
            cut.attend(&[span(&segment, &pages, 0, run)]);
        }
        let (out, what) = (download(backend, whole.out), format!("{shape:?}"));
        let expected = [129, 130, 131].map(|n| reference_with_sinks(shape, &tokens[..n], &sinks));
        assert_close(
            rows(shape, &out, 0..3),
            &expected.concat(),
            tolerance(backend, shape, 1e-5),
            &what,
        );
        assert_same_bits(&download(backend, cut.out), &out, &what);
    }
}

/// Heads of the sizes that models have, and enough of them to be shared among threads.
pub fn usual_shapes() -> [AttentionShape; 3] {
    let new = AttentionShape::new;
    [
        new(9, 3, 64),
        AttentionShape { kv_type: KvType::Q8, ..new(2, 1, 128) },
        AttentionShape { latent: Some(512), scale: 0.07, ..new(8, 1, 576) },
    ]
}

pub fn usual_heads_match_f64(backend: &impl Backend) {
    usual_shapes().into_iter().for_each(|shape| shape_matches_f64(backend, shape));
}

pub fn shape_matches_f64(backend: &impl Backend, shape: AttentionShape) {
    let (tokens, mut cache) = (tokens(shape, 67, &mut Random::new(7)), Cache::new(backend, shape));
    cache.fill(&tokens[..65]);
    let expected = [66, 67].map(|len| reference(shape, &tokens[..len])).concat();
    assert_close(
        &cache.extend(65, &tokens[65..]),
        &expected,
        tolerance(backend, shape, 3e-5),
        &format!("{shape:?}"),
    );
}

pub fn attention_does_not_depend_on_chunks_or_neighbours(backend: &impl Backend) {
    for shape in shapes() {
        let tokens = tokens(shape, 140, &mut Random::new(2));
        let whole = Cache::new(backend, shape).extend(0, &tokens);
        let (mut cache, mut neighbour) = (Cache::new(backend, shape), Cache::new(backend, shape));
        let mut first_slot = 0;
        for len in [1, 2, 3, 4, 5, 47, 1, 1, 1, 68, 1, 6] {
            let chunk = first_slot..first_slot + len;
            let theirs = Segment { rows: 0..2, first_slot: 0, committed: 2, parents: Vec::new() };
            // A chain is a tree too.
            let parents = chunk.clone().map(|slot| (slot as u32).wrapping_sub(1)).collect();
            let ours = Segment { rows: 2..2 + len, first_slot, committed: first_slot, parents };
            let both =
                &mut [(&theirs, 0, &mut neighbour.pages[..]), (&ours, 0, &mut cache.pages[..])];
            let out =
                attend(backend, shape, &[&tokens[..2], &tokens[chunk.clone()]].concat(), both);
            let expected = [rows(shape, &whole, 0..2), rows(shape, &whole, chunk)].concat();
            assert_same_bits(&out, &expected, &format!("{shape:?}, from {first_slot}"));
            first_slot += len;
        }
    }
}

pub fn a_tree_node_attends_as_a_plain_position(backend: &impl Backend) {
    const NODES: usize = 90;
    let random = &mut Random::new(3);
    for (shape, committed) in shapes().into_iter().zip([1, 60, 29, 123, 62, 31, 5]) {
        let all = tokens(shape, committed + NODES + 1, random);
        // Near parents make paths that cross pages and blocks; far ones make a bushy tree.
        let back = |j: usize| 1 + random.below((j + 1).min(if j % 7 == 6 { NODES } else { 4 }));
        let parents: Vec<_> = (0..NODES)
            .map(back)
            .zip(committed..)
            .map(|(back, slot)| (slot - back) as u32)
            .collect();
        let (mut tree, mut plain) = (Cache::new(backend, shape), Cache::new(backend, shape));
        plain.fill(&all[..committed]);
        // The tree grows in two steps, as a draft's does; the first also brings the committed prefix.
        let middle = committed + NODES - 9;
        let mut out = tree.grow(0, committed, &parents[..NODES - 9], &all[..middle]);
        out.extend(tree.grow(middle, committed, &parents, &all[middle..committed + NODES]));

        let mut path = Vec::new();
        for node in committed..committed + NODES {
            let up = |&slot: &usize| {
                Some(parents[slot - committed] as usize).filter(|&up| up >= committed)
            };
            let last =
                std::mem::replace(&mut path, std::iter::successors(Some(node), up).collect());
            path.reverse();
            let kept = path.iter().zip(&last).take_while(|(a, b)| a == b).count();
            let new: Vec<_> = path[kept..].iter().map(|&slot| all[slot].clone()).collect();
            let expected = plain.extend(committed + kept, &new);
            let expected = rows(shape, &expected, new.len() - 1..new.len());
            let what = format!("{shape:?}, slot {node}");
            assert_same_bits(rows(shape, &out, node..node + 1), expected, &what);
        }

        let moves: Vec<_> = path.iter().copied().zip(committed..).collect();
        backend.move_slots(shape, &mut tree.pages, &moves);
        let (position, next) = (committed + path.len(), &all[committed + NODES..]);
        assert_same_bits(
            &tree.extend(position, next),
            &plain.extend(position, next),
            "after moves",
        );
    }
}

pub fn attention_does_not_depend_on_spans_or_where_pages_lie<B: Backend>(backend: &B) {
    // The new rows are the committed prefix's last tokens, which straddle a cut, and then a tree.
    const STORED: usize = 189;
    const COMMITTED: usize = 194;
    let parents = [193, 193, 194, 195, 195, 197];
    let segment =
        Segment { rows: 0..11, first_slot: STORED, committed: COMMITTED, parents: parents.into() };
    for shape in shapes() {
        let tokens = tokens(shape, COMMITTED + parents.len(), &mut Random::new(5));
        let (old, new) = tokens.split_at(STORED);
        let [mut whole, mut cut] = [(); 2].map(|()| Cache::new(backend, shape));
        whole.fill(old);
        let expected = whole.grow(STORED, COMMITTED, &parents, new);

        // Pages that are saved and loaded again take more slots, and are then saved once more.
        let len = backend.saved_page_bytes(crate::CacheSpec::Attention(shape));
        assert!(len.is_multiple_of(64));
        let mut buffer = backend.buffer_allocator()(64 + cut.pages.len() * len).unwrap();
        let mut partly = Cache::new(backend, shape);
        partly.fill(old);
        for (from, to) in partly.pages.iter().zip(&mut cut.pages) {
            backend.save_page(from, &mut buffer[..len]).unwrap();
            backend.load_page(&buffer[..len], to).unwrap();
        }
        let written = STORED / PAGE_SLOTS;
        let stored = &mut [(&segment, written, &mut cut.pages[written..])];
        Pass::new(backend, shape, new).store(stored);
        for (page, saved) in cut.pages.iter().zip(buffer[64..].chunks_mut(len)) {
            backend.save_page(page, saved).unwrap();
        }

        let seen = segment.pages_seen(shape.window);
        let last = COMMITTED / (SPAN_PAGES * PAGE_SLOTS) * SPAN_PAGES;
        for (first, step, read_every) in
            [(0, 1, 1), (0, 2, 2), (seen.start, 1, 3), (seen.start, 9, 1)]
        {
            let mut pages = held::<B>(&cut.pages[..seen.end]);
            for page in (0..pages.len()).step_by(read_every) {
                pages[page] = PageRef::Read { buffer: &buffer, start: 64 + page * len };
            }
            let cuts: Vec<_> =
                (first..=last).step_by(step * SPAN_PAGES).chain([seen.end]).collect();
            let mut pass = Pass::new(backend, shape, new);
            for run in cuts.windows(2) {
                pass.attend(&[span(&segment, &pages, first, run[0]..run[1])]);
            }
            let what = format!("{shape:?}, cut at {cuts:?}");
            assert_same_bits(&download(backend, pass.out), &expected, &what);
        }
    }
}

/// A backend may share out a long context in ways that it does not a short one.
pub fn a_long_context_attends_as_its_blocks_do<B: Backend>(backend: &B) {
    const COMMITTED: usize = 21 * SPAN_PAGES * PAGE_SLOTS + 3;
    let parents = vec![COMMITTED as u32 - 1; 2];
    let segment = Segment { rows: 0..2, first_slot: COMMITTED, committed: COMMITTED, parents };
    for shape in [AttentionShape::new(3, 3, 8), AttentionShape::new(7, 7, 2)] {
        let tokens = tokens(shape, COMMITTED + 2, &mut Random::new(8));
        let mut cache = Cache::with_slots(backend, shape, tokens.len());
        cache.fill(&tokens[..COMMITTED]);
        let whole = cache.grow(COMMITTED, COMMITTED, &segment.parents, &tokens[COMMITTED..]);
        assert_close(
            rows(shape, &whole, 0..1),
            &reference(shape, &tokens[..=COMMITTED]),
            tolerance(backend, shape, 1e-5),
            "long",
        );

        let (pages, mut pass) =
            (held::<B>(&cache.pages), Pass::new(backend, shape, &tokens[COMMITTED..]));
        for first in (0..pages.len()).step_by(SPAN_PAGES) {
            pass.attend(&[span(&segment, &pages, 0, first..pages.len().min(first + SPAN_PAGES))]);
        }
        assert_same_bits(&download(backend, pass.out), &whole, &format!("{shape:?}"));
    }
}

/// Two sequences have one prefix, and each takes the rest of its context in a call of its own.
pub fn sequences_may_share_pages<B: Backend>(backend: &B) {
    const PREFIX: usize = SPAN_PAGES * PAGE_SLOTS;
    for shape in shapes() {
        let tokens = tokens(shape, PREFIX + 5, &mut Random::new(6));
        let (prefix, new) = tokens.split_at(PREFIX);
        let segments = [0..2, 2..5].map(|rows| Segment {
            committed: PREFIX + rows.len(),
            rows,
            first_slot: PREFIX,
            parents: Vec::new(),
        });
        let mut shared = Cache::new(backend, shape);
        shared.fill(prefix);
        let alone = segments.iter().flat_map(|own| shared.extend(PREFIX, &new[own.rows.clone()]));
        let expected: Vec<_> = alone.collect();

        let mut pass = Pass::new(backend, shape, new);
        let mut tails = [(); 2].map(|()| [backend.new_page(shape).unwrap()]);
        let own =
            segments.iter().zip(&mut tails).map(|(own, tail)| (own, SPAN_PAGES, &mut tail[..]));
        pass.store(&mut own.collect::<Vec<_>>());
        let pages =
            tails.each_ref().map(|tail| [held(&shared.pages[..SPAN_PAGES]), held(tail)].concat());
        pass.attend(&[0, 1].map(|i| span(&segments[i], &pages[i], 0, 0..SPAN_PAGES)));
        for i in [1, 0] {
            pass.attend(&[span(&segments[i], &pages[i], 0, SPAN_PAGES..SPAN_PAGES + 1)]);
        }
        assert_same_bits(&download(backend, pass.out), &expected, &format!("{shape:?}"));
    }
}

pub fn unseen_slots_never_leak(backend: &impl Backend) {
    for shape in shapes() {
        let clean = tokens(shape, 80, &mut Random::new(4));
        let poison = clean[0].clone().map(|part| vec![f32::NAN; part.len()]);
        let expected = Cache::new(backend, shape).extend(0, &clean);

        let mut cache = Cache::new(backend, shape);
        cache.fill(&vec![poison.clone(); 100]);
        let out = cache.extend(0, &[&clean[..75], std::slice::from_ref(&poison)].concat());
        assert_same_bits(rows(shape, &out, 0..75), rows(shape, &expected, 0..75), "later slots");
        assert!(rows(shape, &out, 75..76).iter().all(|value| value.is_nan()));

        let out = cache.grow(75, 75, &[74, 74], &[poison.clone(), clean[75].clone()]);
        assert_same_bits(rows(shape, &out, 1..2), rows(shape, &expected, 75..76), "a sibling");

        if let Some(window) = shape.window {
            let out = cache.extend(0, &[&[poison], &clean[1..]].concat());
            let past = window..clean.len();
            let expected = rows(shape, &expected, past.clone());
            assert_same_bits(rows(shape, &out, past), expected, "a slot before the window");
        }
    }
}
