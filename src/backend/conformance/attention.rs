//! Checks of `attend` and `move_slots`.

use std::ops::Range;

use half::f16;

use super::{Random, assert_close, assert_same_bits, dot, download, upload};
use crate::backend::{AttentionShape, Backend, PAGE_SLOTS, Segment};

pub const SHAPES: [AttentionShape; 4] = [
    AttentionShape { heads: 1, kv_heads: 1, head_dim: 2, window: Some(3) },
    AttentionShape { heads: 6, kv_heads: 2, head_dim: 10, window: None },
    AttentionShape { heads: 1, kv_heads: 1, head_dim: 112, window: None },
    AttentionShape { heads: 7, kv_heads: 1, head_dim: 16, window: Some(70) },
];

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
    pages: Vec<B::Page>,
}

impl<'a, B: Backend> Cache<'a, B> {
    pub fn new(backend: &'a B, shape: AttentionShape) -> Self {
        let pages = (0..256 / PAGE_SLOTS).map(|_| backend.new_page(shape).unwrap()).collect();
        Self { backend, shape, pages }
    }

    /// Attends with `tokens` at the positions from `first` on.
    pub fn extend(&mut self, first: usize, tokens: &[Token]) -> Vec<f32> {
        self.grow(first, first + tokens.len(), &[], tokens)
    }

    fn grow(
        &mut self,
        first_slot: usize,
        trunk: usize,
        parents: &[u32],
        new: &[Token],
    ) -> Vec<f32> {
        let segment = Segment { rows: 0..new.len(), first_slot, trunk, parents: parents.to_vec() };
        attend(self.backend, self.shape, new, &mut [(&segment, &mut self.pages)])
    }
}

fn attend<B: Backend>(
    backend: &B,
    shape: AttentionShape,
    tokens: &[Token],
    sequences: &mut [(&Segment, &mut [B::Page])],
) -> Vec<f32> {
    let qkv = [0, 1, 2].map(|part| {
        let values: Vec<_> = tokens.iter().flat_map(|token| token[part].clone()).collect();
        upload(backend, &values, tokens[0][part].len())
    });
    let mut out = backend.new_rows(tokens.len() * shape.heads * shape.head_dim).unwrap();
    backend.attend(shape, qkv.each_ref(), sequences, &mut out);
    download(backend, out)
}

/// What the last of `tokens` gets.
fn reference(shape: AttentionShape, tokens: &[Token]) -> Vec<f64> {
    let seen = &tokens[shape.window.map_or(0, |window| tokens.len().saturating_sub(window))..];
    let mut out = Vec::new();
    for (head, query) in tokens[tokens.len() - 1][0].chunks(shape.head_dim).enumerate() {
        let stored = |part: &[f32]| -> Vec<f32> {
            let start = head / (shape.heads / shape.kv_heads) * shape.head_dim;
            part[start..][..shape.head_dim].iter().map(|&x| f16::from_f32(x).to_f32()).collect()
        };
        let (mut sums, mut total) = (vec![0.0; shape.head_dim], 0.0);
        for [_, key, value] in seen {
            let weight = (dot(query, &stored(key)) / (shape.head_dim as f64).sqrt()).exp();
            total += weight;
            sums.iter_mut().zip(stored(value)).for_each(|(sum, x)| *sum += weight * f64::from(x));
        }
        out.extend(sums.iter().map(|sum| sum / total));
    }
    out
}

fn rows(shape: AttentionShape, values: &[f32], rows: Range<usize>) -> &[f32] {
    let cols = shape.heads * shape.head_dim;
    &values[rows.start * cols..rows.end * cols]
}

pub fn attention_matches_f64(backend: &impl Backend) {
    for shape in SHAPES {
        let tokens = tokens(shape, 140, &mut Random::new(1));
        let out = Cache::new(backend, shape).extend(0, &tokens);
        for row in [0, 1, 5, 31, 32, 63, 64, 65, 100, 128, 133, 139] {
            let (expected, what) = (reference(shape, &tokens[..=row]), format!("{shape:?}, {row}"));
            assert_close(rows(shape, &out, row..row + 1), &expected, 1e-5, &what);
        }
    }
}

pub fn attention_does_not_depend_on_chunks_or_neighbours(backend: &impl Backend) {
    for shape in SHAPES {
        let tokens = tokens(shape, 140, &mut Random::new(2));
        let whole = Cache::new(backend, shape).extend(0, &tokens);
        let (mut cache, mut neighbour) = (Cache::new(backend, shape), Cache::new(backend, shape));
        let mut first_slot = 0;
        for len in [1, 2, 3, 4, 5, 47, 1, 1, 1, 68, 1, 6] {
            let chunk = first_slot..first_slot + len;
            let theirs = Segment { rows: 0..2, first_slot: 0, trunk: 2, parents: Vec::new() };
            // A chain is a tree too.
            let parents = chunk.clone().map(|slot| (slot as u32).wrapping_sub(1)).collect();
            let ours = Segment { rows: 2..2 + len, first_slot, trunk: first_slot, parents };
            let both = &mut [(&theirs, &mut neighbour.pages[..]), (&ours, &mut cache.pages[..])];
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
    for (shape, trunk) in SHAPES.into_iter().zip([1, 60, 29, 123]) {
        let all = tokens(shape, trunk + NODES + 1, random);
        // Near parents make paths that cross pages and blocks; far ones make a bushy tree.
        let back = |j: usize| 1 + random.below((j + 1).min(if j % 7 == 6 { NODES } else { 4 }));
        let parents: Vec<_> =
            (0..NODES).map(back).zip(trunk..).map(|(back, slot)| (slot - back) as u32).collect();
        let (mut tree, mut plain) = (Cache::new(backend, shape), Cache::new(backend, shape));
        plain.extend(0, &all[..trunk]);
        // The tree grows in two steps, as a draft's does; the first also brings the trunk.
        let middle = trunk + NODES - 9;
        let mut out = tree.grow(0, trunk, &parents[..NODES - 9], &all[..middle]);
        out.extend(tree.grow(middle, trunk, &parents, &all[middle..trunk + NODES]));

        let mut path = Vec::new();
        for node in trunk..trunk + NODES {
            let up = |&slot: &usize| Some(parents[slot - trunk] as usize).filter(|&up| up >= trunk);
            let last =
                std::mem::replace(&mut path, std::iter::successors(Some(node), up).collect());
            path.reverse();
            let kept = path.iter().zip(&last).take_while(|(a, b)| a == b).count();
            let new: Vec<_> = path[kept..].iter().map(|&slot| all[slot].clone()).collect();
            let expected = plain.extend(trunk + kept, &new);
            let expected = rows(shape, &expected, new.len() - 1..new.len());
            let what = format!("{shape:?}, slot {node}");
            assert_same_bits(rows(shape, &out, node..node + 1), expected, &what);
        }

        let moves: Vec<_> = path.iter().copied().zip(trunk..).collect();
        backend.move_slots(shape, &mut tree.pages, &moves);
        let (position, next) = (trunk + path.len(), &all[trunk + NODES..]);
        assert_same_bits(
            &tree.extend(position, next),
            &plain.extend(position, next),
            "after moves",
        );
    }
}

pub fn unseen_slots_never_leak(backend: &impl Backend) {
    for shape in SHAPES {
        let clean = tokens(shape, 80, &mut Random::new(4));
        let poison = clean[0].clone().map(|part| vec![f32::NAN; part.len()]);
        let expected = Cache::new(backend, shape).extend(0, &clean);

        let mut cache = Cache::new(backend, shape);
        cache.extend(0, &vec![poison.clone(); 100]);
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
