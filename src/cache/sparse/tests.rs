//! Sparse layers against plain arithmetic, and the same bits under chunks, trees, spill and kept prefixes.

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use crate::file::{checksum, files_with_extension};
use crate::*;
use queuellm_backend::conformance::{Random, assert_same_bits, download, upload};
use queuellm_backend::cpu::Cpu;
use queuellm_backend::{
    AttentionShape, CacheSpec, EntryShape, KvType, PoolShape, SOFTMAX_STATE, Segment,
};
use queuellm_base::memory::{GIB, Ledger};
use queuellm_io::{IoChoice, WeightFiles};

const INDEX_HEADS: usize = 5;
const INDEX_DIM: usize = 8;

/// One layer, whose inputs depend on every token up to their own.
#[derive(Debug, Clone, Copy)]
struct Layer {
    shape: AttentionShape,
    pool: usize,
    /// Without it there is no indexer.
    keep: Option<usize>,
}

/// A token's query, key, value and entry to pool; then the indexer's query, key and weights.
type Inputs = [Vec<f32>; 7];

impl Layer {
    /// As GLM-5, Qwen4, and the two kinds of DeepSeek V4.
    fn kinds() -> [Self; 4] {
        let latent = AttentionShape { latent: Some(40), ..AttentionShape::new(2, 1, 48) };
        let windowed = AttentionShape { window: Some(9), latent: Some(48), ..latent };
        [
            Self { shape: latent, pool: 1, keep: Some(70) },
            Self { shape: AttentionShape::new(4, 2, 24), pool: 4, keep: Some(5) },
            Self { shape: windowed, pool: 4, keep: Some(6) },
            Self { shape: windowed, pool: 40, keep: None },
        ]
    }

    fn selector(self) -> Option<Selector> {
        self.keep.map(|keep| Selector { heads: INDEX_HEADS, pool: self.pool, keep })
    }

    fn keys<Rows>(self, entries: Rows) -> SparseKeys<Rows> {
        match self.shape.window {
            None => SparseKeys::Tokens { pool: self.pool },
            Some(_) => SparseKeys::Compressed {
                entries,
                pool: self.pool,
                is_selected: self.keep.is_some(),
            },
        }
    }

    fn specs(self) -> Vec<CacheSpec> {
        let mean = |width| {
            PoolShape { width, tokens: self.pool, overlaps: false, is_gated: false }.inputs()
        };
        let mut shapes = Vec::new();
        shapes.extend(self.shape.window.map(|_| mean(self.shape.head_dim)));
        if let Some(selector) = self.selector() {
            shapes.extend((self.pool > 1).then(|| mean(INDEX_DIM)));
            shapes.push(selector.keys(INDEX_DIM));
        }
        shapes.extend(self.keys(()).caches(self.shape, self.keep.unwrap_or(0)));
        shapes.into_iter().map(CacheSpec::Entries).collect()
    }

    /// Those of the last token. They are eighths, so that pools and scores are exact and ties are many.
    fn inputs(self, tokens: &[u32]) -> Inputs {
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.shape;
        let bytes =
            Vec::from_iter(tokens.iter().rev().take(50).flat_map(|token| token.to_le_bytes()));
        let (mut random, kv) =
            (Random::new(checksum(&bytes) ^ tokens.len() as u64), kv_heads * head_dim);
        [heads * head_dim, kv, kv, head_dim, INDEX_HEADS * INDEX_DIM, INDEX_DIM, INDEX_HEADS]
            .map(|width| (0..width).map(|_| random.below(17) as f32 / 8.0 - 1.0).collect())
    }

    fn run(self, cpu: &Cpu, mut caches: LayerCaches<'_, Cpu>, rows: &[Inputs]) -> Vec<f32> {
        let [q, k, v, entries, index_q, mut index_k, weights] = std::array::from_fn(|part| {
            upload(
                cpu,
                &Vec::from_iter(rows.iter().flat_map(|row| row[part].clone())),
                rows[0][part].len(),
            )
        });
        let new = |width: usize| cpu.new_rows(rows.len() * width).unwrap();
        let mut sizes = SparseSizes::default();
        sizes.keep = self.keep.unwrap_or(0);
        self.specs().into_iter().for_each(|spec| sizes.add(spec));
        let scratch = &mut SparseScratch::new(cpu, sizes, rows.len()).unwrap();
        let mut pooled = new(self.shape.head_dim);
        if self.shape.window.is_some() {
            caches.pool((self.pool, &[&entries]), None, &mut pooled).unwrap();
        }
        if let Some(selector) = self.selector() {
            if self.pool > 1 {
                let raw = std::mem::replace(&mut index_k, new(INDEX_DIM));
                caches.pool((self.pool, &[&raw]), None, &mut index_k).unwrap();
            }
            let queries = (&index_q, Some(&weights));
            caches.select((selector, Candidates::All), queries, Some(&index_k), scratch).unwrap();
        }
        let [mut softmax, mut out] =
            [SOFTMAX_STATE, self.shape.value_dim()].map(|width| new(self.shape.heads * width));
        caches
            .attend_sparse(
                self.keys(&pooled),
                [&q, &k, &v],
                None,
                (&mut softmax, scratch),
                &mut out,
            )
            .unwrap();
        download(cpu, out)
    }

    /// The output of the last of the rows, with no cache.
    fn expected(self, rows: &[Inputs]) -> Vec<f32> {
        let (Self { shape, pool, keep }, last) = (self, &rows[rows.len() - 1]);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let mean = |number: usize, part: usize| {
            let channel = |at| {
                rows[number * pool..][..pool].iter().map(|row| row[part][at]).sum::<f32>()
                    / pool as f32
            };
            Vec::from_iter((0..last[part].len()).map(channel))
        };
        let scores = Vec::from_iter((0..rows.len() / pool).map(|number| {
            let (key, heads) = (mean(number, 5), last[4].chunks(INDEX_DIM).zip(&last[6]));
            heads.map(|(q, weight)| weight * dot(q, &key).max(0.0)).sum::<f32>()
        }));
        let mut numbers = Vec::from_iter(0..scores.len());
        numbers.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
        numbers.truncate(keep.unwrap_or(usize::MAX));
        let token = |row: &Inputs| {
            [row[1].clone(), row[if shape.latent.is_some() { 1 } else { 2 }].clone()]
        };
        let mut slots = Vec::new();
        for number in numbers {
            match shape.window {
                None => slots.extend(rows[number * pool..][..pool].iter().map(token)),
                Some(_) => slots.push([mean(number, 3), mean(number, 3)]),
            }
        }
        slots.extend(rows.iter().rev().take(shape.window.unwrap_or(rows.len() % pool)).map(token));
        let heads = last[0].chunks(shape.head_dim).enumerate().flat_map(|(head, q)| {
            let first = head / (shape.heads / shape.kv_heads) * shape.head_dim;
            let weights = Vec::from_iter(
                slots.iter().map(|[key, _]| (shape.scale * dot(q, &key[first..])).exp()),
            );
            let sum = |at: usize| {
                slots
                    .iter()
                    .zip(&weights)
                    .map(|([_, value], weight)| weight * value[first + at])
                    .sum::<f32>()
            };
            Vec::from_iter((0..shape.value_dim()).map(|at| sum(at) / weights.iter().sum::<f32>()))
        });
        heads.collect()
    }
}

struct Rig {
    cpu: Rc<Cpu>,
    layer: Layer,
    layout: KvLayout,
    pool: Rc<RefCell<Pool<Cpu>>>,
}

impl Rig {
    fn new(folder: &Path, layer: Layer) -> Self {
        let cpu = Rc::new(Cpu::new(2, None).unwrap());
        let layout = KvLayout::new(&*cpu, &layer.specs()).with_first_caches(&[0]);
        let settings = KvSettings {
            state_dir: Some(folder.to_owned()),
            spill_quota: Some(GIB),
            ..KvSettings::default()
        };
        let meter = Arc::new(WeightFiles::open(&[], IoChoice::Auto, None).unwrap());
        let pool =
            Pool::new(cpu.clone(), layout.clone(), &settings, "model", meter, &Ledger::new(GIB))
                .unwrap();
        Self { cpu, layer, layout, pool }
    }

    fn inputs(&self, tokens: &[u32], first: usize) -> Vec<Inputs> {
        (first..tokens.len()).map(|last| self.layer.inputs(&tokens[..=last])).collect()
    }

    fn adopt(&self, tokens: &[u32], retention: Retention) -> KvCache<Cpu> {
        let mut cache = KvCache::new(&self.pool, tokens.len(), retention);
        cache.adopt(tokens, None, true, |_| unreachable!("no scores were asked for")).unwrap();
        cache
    }

    /// The rows' outputs and the bytes that were read. The last rows are nodes with these parents.
    fn pass(&self, cache: &mut KvCache<Cpu>, rows: &[Inputs], parents: &[u32]) -> (Vec<f32>, u64) {
        let (first_slot, end) = (cache.len(), cache.len() + rows.len());
        assert!(cache.grow(Slots { end, nodes: parents.len() }).unwrap());
        let segment = Segment {
            rows: 0..rows.len(),
            first_slot,
            committed: end - parents.len(),
            parents: parents.to_vec(),
        };
        let mut read_plan = KvReadPlan::begin(&self.pool, [&*cache].into_iter(), 0).unwrap();
        let caches = LayerCaches::new(&*self.cpu, &self.layout, 0, [(&segment, cache.open_mut())]);
        let out = self.layer.run(&self.cpu, caches.after(&mut read_plan), rows);
        (out, read_plan.take_stats().bytes)
    }

    /// Takes a cache to the end of `tokens`.
    fn advance(&self, cache: &mut KvCache<Cpu>, tokens: &[u32]) -> (Vec<f32>, u64) {
        let outcome = self.pass(cache, &self.inputs(tokens, cache.len()), &[]);
        cache.commit(tokens.len() - cache.len());
        cache.seal(tokens);
        outcome
    }

    /// Every token's output, from one pass.
    fn whole(&self, tokens: &[u32]) -> Vec<f32> {
        let mut cache = KvCache::new(&self.pool, tokens.len(), Retention::Private);
        self.pass(&mut cache, &self.inputs(tokens, 0), &[]).0
    }

    fn spill(&self) {
        self.pool.borrow_mut().make_room(0, GIB);
    }
}

#[test]
fn every_kind_of_layer_matches_plain_arithmetic() {
    for layer in Layer::kinds() {
        let folder = tempfile::tempdir().unwrap();
        let (rig, tokens) = (Rig::new(folder.path(), layer), Vec::from_iter(0..130));
        let (rows, out) = (rig.inputs(&tokens, 0), rig.whole(&tokens));
        for (last, actual) in out.chunks(out.len() / tokens.len()).enumerate() {
            for (actual, expected) in actual.iter().zip(layer.expected(&rows[..=last])) {
                assert!(
                    (actual - expected).abs() < 1e-3,
                    "{layer:?} at {last}: {actual} is not {expected}"
                );
            }
        }
    }
}

#[test]
fn bits_survive_chunks_draft_trees_and_spill() {
    let coarse = Layer::kinds()
        .map(|it| Layer { shape: AttentionShape { kv_type: KvType::Q8, ..it.shape }, ..it });
    for (seed, layer) in Layer::kinds().into_iter().chain([coarse[1], coarse[2]]).enumerate() {
        let (folder, random) = (tempfile::tempdir().unwrap(), &mut Random::new(seed as u64));
        let (rig, mut tokens) = (Rig::new(folder.path(), layer), Vec::new());
        let (mut cache, mut outputs, mut read) =
            (rig.adopt(&[0], Retention::Private), Vec::new(), 0);
        while tokens.len() < 260 {
            let plain = [1, 1, 2, 45][random.below(4)];
            tokens.extend((0..plain).map(|_| random.below(100) as u32));
            // Each node of the tree, as its tokens and its slots.
            let (mut paths, mut parents) = (vec![(tokens.clone(), Vec::new())], Vec::new());
            let mut rows = rig.inputs(&tokens, cache.len());
            for slot in tokens.len()..tokens.len() + 12 {
                let parent = paths.len() - 1 - random.below(paths.len().min(3));
                let (mut own, mut slots) = paths[parent].clone();
                parents.push((tokens.len() + parent - 1) as u32);
                own.push(slot as u32);
                slots.push(slot);
                rows.push(layer.inputs(&own));
                paths.push((own, slots));
            }
            if random.below(2) == 0 {
                rig.spill();
            }
            let (first_slot, (out, bytes)) = (cache.len(), rig.pass(&mut cache, &rows, &parents));
            let (width, (accepted, slots)) =
                (out.len() / rows.len(), paths.swap_remove(random.below(13)));
            let kept = (first_slot..tokens.len()).chain(slots.iter().copied());
            outputs.extend(kept.flat_map(|slot| &out[(slot - first_slot) * width..][..width]));
            cache.commit(plain);
            cache.commit_path(slots);
            (tokens, read) = (accepted, read + bytes);
            cache.seal(&tokens);
            rig.pool.borrow_mut().reload(random.below(4) as u64 * rig.layout.page_bytes()).unwrap();
        }
        assert!(read > 0);
        assert_same_bits(&outputs, &rig.whole(&tokens), &format!("{layer:?}"));
    }
}

#[test]
fn a_kept_prefix_is_read_where_it_lies_and_damage_to_it_is_found() {
    for layer in Layer::kinds() {
        let (folder, tokens) = (tempfile::tempdir().unwrap(), Vec::from_iter(0..200));
        let first = Rig::new(folder.path(), layer);
        let (expected, mut cache) =
            (first.whole(&tokens), first.adopt(&tokens[..171], Retention::KeepPrompt));
        first.advance(&mut cache, &tokens[..171]);
        cache.close(&tokens);
        first.pool.borrow_mut().finish_writes();

        let second = Rig::new(folder.path(), layer);
        let mut cache = second.adopt(&tokens, Retention::Private);
        assert_eq!(cache.len(), 171);
        let (out, read) = second.advance(&mut cache, &tokens);
        assert!(read > 0 && expected.ends_with(&out), "{layer:?}");
        assert!(!cache.rewind_to_loss(&tokens));

        let third = Rig::new(folder.path(), layer);
        let mut cache = third.adopt(&tokens, Retention::Private);
        for path in files_with_extension(&folder.path().join("kv"), "prefix") {
            let mut bytes = fs::read(&path).unwrap();
            bytes.iter_mut().skip(4096).step_by(4096).for_each(|byte| *byte ^= 1);
            fs::write(path, bytes).unwrap();
        }
        third.pass(&mut cache, &third.inputs(&tokens, 171), &[]);
        assert!(cache.rewind_to_loss(&tokens), "{layer:?}");
        // Where a window is damaged too, the first attempt finds only that.
        while {
            let rows = third.inputs(&tokens, cache.len());
            let out = third.pass(&mut cache, &rows, &[]).0;
            let was_damaged = cache.rewind_to_loss(&tokens);
            assert!(was_damaged || expected.ends_with(&out), "{layer:?}");
            was_damaged
        } {}
    }
}

/// The inputs are random, so a selection is scattered as widely as it can be.
#[test]
fn a_token_at_sixteen_times_the_selection_reads_under_a_quarter_of_spilled_kv() {
    const SELECTED: usize = 128;
    // The keys and values of GLM-5, and of Qwen4.
    let glm = AttentionShape { latent: Some(512), ..AttentionShape::new(1, 1, 576) };
    for (shape, pool) in [(glm, 1), (AttentionShape::new(2, 2, 256), 4)] {
        let folder = tempfile::tempdir().unwrap();
        let rig = Rig::new(folder.path(), Layer { shape, pool, keep: Some(SELECTED / pool) });
        // The context is filled by a layer that stores the same, and attends to next to nothing.
        let filler = Rig {
            layer: Layer { keep: Some(1), ..rig.layer },
            cpu: rig.cpu.clone(),
            layout: rig.layout.clone(),
            pool: rig.pool.clone(),
        };
        let (tokens, context) = (Vec::from_iter(0..16 * SELECTED as u32 + 8), 16 * SELECTED);
        let mut cache = rig.adopt(&tokens, Retention::Private);
        filler.advance(&mut cache, &tokens[..context]);
        rig.spill();
        assert_eq!(rig.pool.borrow().usage().resident, 0);

        let full_scan = (context * EntryShape::attended(shape, None).entry_bytes()) as u64;
        let index = rig
            .layout
            .groups()
            .iter()
            .filter(|it| it.is_full() && !it.spec.entries().unwrap().is_selected());
        let index_scan =
            index.map(|it| it.saved_block_bytes() * KvLayout::pages(context) as u64).sum::<u64>();
        for end in context + 1..=tokens.len() {
            let read = rig.advance(&mut cache, &tokens[..end]).1 - index_scan;
            println!("pools of {pool}: {read} of {full_scan} bytes");
            assert!(
                (full_scan / 17..=full_scan / 4).contains(&read),
                "{read} of {full_scan} bytes"
            );
        }
    }
}
