//! Random batches of sequences in too little memory, against attention over pages that never move.

mod wide;

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::file::{checksum, files_with_extension};
use super::*;
use queuellm_backend::cpu::Cpu;
use queuellm_backend::{AttentionShape, CacheSpec, DeltaShape, SOFTMAX_STATE, Segment};
use queuellm_base::memory::{KIB, Ledger};
use queuellm_io::{IoChoice, WeightFiles};

const LAYERS: usize = 2;
const HEADS: usize = 2;
const DIM: usize = 16;
/// The values that a token's output has in the two layers together.
const WIDTH: usize = LAYERS * HEADS * DIM;
const STATE: DeltaShape = DeltaShape {
    key_heads: 1,
    value_heads: HEADS,
    key_dim: 4,
    value_dim: DIM,
    taps: 4,
    decay_per_channel: false,
    tiled_keys: false,
    decay_floor: None,
};

fn attention(window: Option<usize>) -> CacheSpec {
    CacheSpec::Attention(AttentionShape { window, ..AttentionShape::new(HEADS, 1, DIM) })
}

fn full() -> [CacheSpec; LAYERS] {
    [attention(None); LAYERS]
}

fn hybrid() -> [CacheSpec; LAYERS] {
    [CacheSpec::Recurrent(STATE), attention(None)]
}

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = checksum(&self.0.to_le_bytes());
        (self.0 % bound as u64) as usize
    }
}

/// Stands in for a model: a row's query, key and value depend on every token up to it.
fn rows(cpu: &Cpu, tokens: &[u32], first: usize, layer: usize) -> [<Cpu as Backend>::Rows; 4] {
    let seeds = tokens.iter().scan(layer as u64, |seed, &token| {
        *seed = checksum(&(*seed ^ u64::from(token) << 8).to_le_bytes());
        Some(*seed)
    });
    let seeds: Vec<_> = seeds.skip(first).collect();
    [(0, HEADS * DIM), (1, DIM), (2, DIM), (3, STATE.input_width())].map(|(part, cols)| {
        let values = seeds.iter().flat_map(|seed| {
            let mut dice = Dice(seed ^ part);
            (0..cols).map(move |_| dice.below(2000) as f32 / 1000.0 - 1.0)
        });
        let mut rows = cpu.new_rows(seeds.len() * cols).unwrap();
        cpu.upload(&values.collect::<Vec<_>>(), cols, &mut rows);
        rows
    })
}

fn segment(first_slot: usize, committed: usize) -> Segment {
    Segment { rows: 0..committed - first_slot, first_slot, committed, parents: Vec::new() }
}

/// One layer's output for the tokens from `first` on.
fn run_layer(
    cpu: &Cpu,
    spec: CacheSpec,
    mut caches: LayerCaches<'_, Cpu>,
    tokens: &[u32],
    first: usize,
    layer: usize,
) -> Vec<f32> {
    let [q, k, v, input] = rows(cpu, tokens, first, layer);
    let new = |width| cpu.new_rows((tokens.len() - first) * HEADS * width).unwrap();
    let (mut softmax, mut out) = (new(SOFTMAX_STATE), new(DIM));
    match spec {
        CacheSpec::Attention(shape) => {
            caches.attend(shape, [&q, &k, &v], None, &mut softmax, &mut out).unwrap()
        }
        CacheSpec::Entries(_) => unreachable!("sparse layers have tests of their own"),
        CacheSpec::Recurrent(shape) => {
            // A slow decay, so that a wrong state stays wrong.
            let mut values = vec![0.4; shape.parameters_len()];
            values[shape.taps * shape.channels()..].fill(-0.01);
            let parameters = queuellm_backend::conformance::upload(cpu, &values, values.len());
            caches.recur(shape, &Rc::new(parameters), &input, &mut out);
        }
    }
    cpu.download(&mut out).unwrap().to_vec()
}

/// Each token's outputs together.
fn by_token([a, b]: [Vec<f32>; LAYERS]) -> Vec<f32> {
    a.chunks(HEADS * DIM).zip(b.chunks(HEADS * DIM)).flat_map(|(a, b)| [a, b].concat()).collect()
}

struct Rig {
    cpu: Rc<Cpu>,
    specs: [CacheSpec; LAYERS],
    layout: KvLayout,
    ledger: Arc<Ledger>,
    pool: Rc<RefCell<Pool<Cpu>>>,
}

impl Rig {
    fn new(
        folder: &Path,
        identity: &str,
        specs: [CacheSpec; LAYERS],
        blocks: u64,
        spill: u64,
    ) -> Self {
        let cpu = Rc::new(Cpu::new(1, None).unwrap());
        let layout = KvLayout::new(&*cpu, &specs);
        let ledger = Ledger::new(layout.buffer_bytes() + blocks * layout.least_open_bytes());
        let settings = KvSettings {
            state_dir: Some(folder.to_owned()),
            spill_quota: Some(spill * saved_bytes(&layout)),
            prefix_quota: Some(600 * KIB),
            ..KvSettings::default()
        };
        let meter = Arc::new(WeightFiles::open(&[], IoChoice::Auto, None).unwrap());
        let pool =
            Pool::new(cpu.clone(), layout.clone(), &settings, identity, meter, &ledger).unwrap();
        Self { cpu, specs, layout, ledger, pool }
    }

    /// Every token's output, with all pages open.
    fn reference(&self, tokens: &[u32]) -> Vec<f32> {
        let mut pages = OpenPages::new(self.cpu.clone(), self.layout.clone());
        pages.grow(Slots::plain(tokens.len())).unwrap();
        let segment = segment(0, tokens.len());
        by_token(std::array::from_fn(|layer| {
            let caches =
                LayerCaches::new(&*self.cpu, &self.layout, layer, [(&segment, &mut pages)]);
            run_layer(&self.cpu, self.specs[layer], caches, tokens, 0, layer)
        }))
    }

    fn adopt(&self, tokens: &[u32], keep: bool) -> KvCache<Cpu> {
        let retention = if keep { Retention::KeepPrompt } else { Retention::Shared };
        let mut cache = KvCache::new(&self.pool, tokens.len(), retention);
        cache.adopt(tokens, None, true, |_| unreachable!("no scores were asked for")).unwrap();
        cache
    }

    /// Takes a cache to the end of `tokens`. `None` if it has no room, or had to go back instead.
    fn advance(&self, cache: &mut KvCache<Cpu>, tokens: &[u32]) -> Option<Vec<f32>> {
        cache.rewind_to_loss(tokens);
        let (first, slots) = (cache.len(), Slots::plain(tokens.len()));
        cache.grow(slots).unwrap().then_some(())?;
        cache.prepare_snapshots(slots, 0).unwrap();
        let segment = segment(first, tokens.len());
        let mut read_plan = KvReadPlan::begin(&self.pool, [&*cache].into_iter(), 0).unwrap();
        let out = by_token(std::array::from_fn(|layer| {
            let caches =
                LayerCaches::new(&*self.cpu, &self.layout, layer, [(&segment, cache.open_mut())]);
            run_layer(
                &self.cpu,
                self.specs[layer],
                caches.after(&mut read_plan),
                tokens,
                first,
                layer,
            )
        }));
        drop(read_plan);
        (!cache.rewind_to_loss(tokens)).then_some(())?;
        cache.commit(tokens.len() - first);
        cache.seal(tokens);
        Some(out)
    }

    /// Runs a sequence alone, and returns how many of its tokens were cached.
    fn run(&self, tokens: &[u32], keep: bool) -> usize {
        let (mut cache, expected) = (self.adopt(tokens, keep), self.reference(tokens));
        cache.rewind_to_loss(tokens);
        let mut cached = cache.len();
        while cache.len() < tokens.len() {
            let end = tokens.len().min(cache.len() + 50);
            match self.advance(&mut cache, &tokens[..end]) {
                Some(out) => assert!(expected[..end * WIDTH].ends_with(&out)),
                None => cached = cached.min(cache.len()),
            }
        }
        cache.close(tokens);
        self.pool.borrow_mut().finish_writes();
        cached
    }
}

/// A block of every group, on the disk.
fn saved_bytes(layout: &KvLayout) -> u64 {
    layout.groups().iter().map(Group::saved_block_bytes).sum()
}

fn kept_files(folder: &Path) -> Vec<std::path::PathBuf> {
    files_with_extension(&folder.join("kv"), "prefix").collect()
}

fn flip_a_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

#[test]
fn bits_and_accounts_survive_sharing_spilling_restarts_and_damage() {
    let windows = [[None, None], [None, Some(70)], [Some(70); 2], [Some(40), None]];
    let [cached, streamed, refused] =
        random_batches(&windows.map(|windows| windows.map(attention)));
    assert!(cached > 5000 && streamed > 500 && refused > 5, "{cached} {streamed} {refused}");
}

#[test]
fn so_does_recurrent_state() {
    let state = CacheSpec::Recurrent(STATE);
    let [cached, streamed, _] =
        random_batches(&[hybrid(), [attention(Some(40)), state], [state; 2]]);
    assert!(cached > 5000 && streamed > 0, "{cached} {streamed}");
}

/// Returns the tokens that were reused, the pages that passes read, and the passes that were refused.
fn random_batches(models: &[[CacheSpec; LAYERS]]) -> [usize; 3] {
    let (mut cached, mut streamed, mut refused) = (0, 0, 0);
    for seed in 0..3 * models.len() as u64 {
        let (folder, mut dice) = (tempfile::tempdir().unwrap(), Dice(seed));
        let specs = models[seed as usize % models.len()];
        for _restart in 0..2 {
            let (blocks, spill) = (8 + dice.below(8) as u64, dice.below(30) as u64);
            let rig = Rig::new(folder.path(), "model", specs, blocks, spill);
            let mut sequences = Vec::new();
            for _ in 0..45 {
                if sequences.is_empty() || sequences.len() < 3 && dice.below(3) == 0 {
                    let mut tokens = vec![dice.below(2) as u32; 40 + dice.below(300)];
                    let fork = dice.below(tokens.len());
                    tokens[fork] += dice.below(3) as u32;
                    let cache = rig.adopt(&tokens, dice.below(2) == 0);
                    cached += cache.len();
                    sequences.push((cache, rig.reference(&tokens), tokens));
                }
                let turn = dice.below(sequences.len());
                let (cache, expected, tokens) = &mut sequences[turn];
                cache.rewind_to_loss(tokens);
                let end = tokens.len().min(cache.len() + 1 + dice.below(90));
                let out = rig.advance(cache, &tokens[..end]);
                assert!(out.iter().all(|out| expected[..end * WIDTH].ends_with(out)), "{seed}");
                refused += usize::from(out.is_none());
                streamed +=
                    (rig.pool.borrow().usage().streamed / rig.layout.page_bytes().max(1)) as usize;
                if out.is_none() || end == tokens.len() {
                    cache.close(tokens);
                    sequences.remove(turn);
                }

                let mut pool = rig.pool.borrow_mut();
                pool.age_idle_pages(EvictionCosts { byte_seconds: 1e-6, row_seconds: 1e-2 });
                pool.reload(dice.below(2) as u64 * rig.ledger.available()).unwrap();
                assert!(pool.resident_bytes() <= blocks * rig.layout.least_open_bytes());
                assert!(pool.spilled_bytes() <= spill * saved_bytes(&rig.layout));
                let files = kept_files(folder.path());
                let sizes: Vec<_> =
                    files.iter().map(|path| path.metadata().unwrap().len()).collect();
                assert!(sizes.iter().sum::<u64>() <= 600 * KIB);
                if let Some(victim) = Some(dice.below(30)).filter(|&victim| victim < files.len()) {
                    flip_a_bit(&files[victim], dice.below(sizes[victim] as usize) as u64);
                }
            }
            drop(sequences);
            let mut pool = rig.pool.borrow_mut();
            pool.make_room(0, rig.ledger.limit());
            let usage = pool.usage();
            assert_eq!([usage.resident, usage.streamed], [0; 2]);
            assert_eq!([pool.held_bytes(), pool.resident_bytes()], [0; 2]);
            assert_eq!(pool.index.idle_pages() == 0, pool.blocks.entries().count() == 0);
        }
    }
    [cached, streamed, refused]
}

#[test]
fn a_window_holds_no_more_as_its_sequence_grows() {
    let folder = tempfile::tempdir().unwrap();
    // Five pages of memory, and no spill.
    let rig = Rig::new(folder.path(), "model", [attention(Some(40)); LAYERS], 5, 0);
    let tokens = Vec::from_iter(0..700);
    let (mut cache, expected) = (rig.adopt(&tokens, false), rig.reference(&tokens));
    for end in (20..=700).step_by(20) {
        assert!(
            expected[..end * WIDTH].ends_with(&rig.advance(&mut cache, &tokens[..end]).unwrap())
        );
        assert!(rig.pool.borrow().usage().resident <= 3 * rig.layout.page_bytes());
    }
}

#[test]
fn a_state_is_resumed_where_a_prompt_or_an_answer_ended_or_where_prompts_parted() {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::new(folder.path(), "model", hybrid(), 60, 0);
    let first = Vec::from_iter(0..300);
    let fork = |shared: usize, token| [&first[..shared], &[token; 20]].concat();
    assert_eq!(rig.run(&first, false), 0);
    assert_eq!(rig.run(&fork(300, 1), false), 300);
    assert_eq!(rig.run(&fork(297, 1), false), 288);
    assert_eq!(rig.run(&fork(170, 1), false), 0);
    assert_eq!(rig.run(&fork(170, 2), false), 160);
    assert_eq!(rig.run(&fork(100, 2), false), 0);
}

#[test]
fn windows_and_states_come_back_from_kept_prefixes_and_checkpoints() {
    let tokens = Vec::from_iter(0..300);
    let windowed = [attention(Some(40)), attention(None)];
    for (specs, kept, checkpointed) in [(hybrid(), 288, 192), (windowed, 299, 192)] {
        let folder = tempfile::tempdir().unwrap();
        let rig = || Rig::new(folder.path(), "model", specs, 30, 0);
        let first = rig();
        let mut cache = first.adopt(&tokens, false);
        for end in [50, 100, 150, 200] {
            first.advance(&mut cache, &tokens[..end]).unwrap();
            cache.checkpoint(&tokens);
        }
        first.pool.borrow_mut().finish_writes();
        let kv = folder.path().join("kv");
        let files = || files_with_extension(&kv, "checkpoint");
        let of_second_group =
            files().filter(|path| path.to_string_lossy().ends_with("-1.checkpoint"));
        assert!(specs != hybrid() || of_second_group.count() == 1, "only the last state stays");
        assert_eq!(rig().run(&tokens, false), checkpointed);
        cache.discard_checkpoints(&tokens);
        assert_eq!(files().count(), 0);

        rig().run(&tokens, true);
        assert_eq!(rig().run(&tokens, false), kept);
    }
}

#[test]
fn a_prompt_is_kept_whole_whatever_it_adopted_and_though_it_is_preempted() {
    let tokens = Vec::from_iter(0..330);
    let windowed = [attention(Some(40)), attention(None)];
    for (specs, asked, cached) in [(hybrid(), 310, 288), (windowed, 110, 109)] {
        let folder = tempfile::tempdir().unwrap();
        let rig = || Rig::new(folder.path(), "model", specs, 9, 30);
        let first = rig();
        first.run(&tokens[..300], false);
        let mut cache = first.adopt(&tokens[..310], true);
        while cache.len() < tokens.len() {
            let end = tokens.len().min(cache.len() + 20);
            first.advance(&mut cache, &tokens[..end]).unwrap();
        }
        cache.close(&tokens);
        first.pool.borrow_mut().finish_writes();
        assert_eq!(rig().run(&tokens[..asked], false), cached);
    }
}

#[test]
fn a_kept_prefix_is_found_to_the_token_by_its_own_model_alone() {
    let folder = tempfile::tempdir().unwrap();
    let rig = |identity| Rig::new(folder.path(), identity, full(), 6, 20);
    let first: Vec<_> = (0..210).collect();
    let second = [&first[..171], &[7; 30]].concat();
    assert_eq!(rig("model").run(&first, false), 0);
    assert_eq!(kept_files(folder.path()).len(), 0);
    assert_eq!(rig("model").run(&first, true), 0);
    assert_eq!(rig("model").run(&second, false), 171);
    assert_eq!(rig("model").run(&first, false), 209);
    assert_eq!(rig("another").run(&first, false), 0);
}

#[test]
fn no_damage_to_a_kept_file_is_believed() {
    let folder = tempfile::tempdir().unwrap();
    let (rig, tokens) = (|| Rig::new(folder.path(), "model", full(), 4, 20), [5; 96]);
    rig().run(&tokens, true);
    let path = kept_files(folder.path()).remove(0);
    let whole = fs::read(&path).unwrap();
    // Each field of the preamble and of a record, the checksum, and each layer's first and last page.
    let header = [0, 12, 16, 32, 36, 40, 44, 48, 52, 56, 184, 512];
    for offset in header.into_iter().chain([4096, 3 * 4096, 4 * 4096, 6 * 4096]) {
        fs::write(&path, &whole).unwrap();
        flip_a_bit(&path, offset);
        assert_eq!(rig().run(&tokens, false), 0, "at {offset}");
        assert!(!path.exists(), "at {offset}");
    }
    for len in [0, 43, 4096, whole.len() - 1] {
        fs::write(&path, &whole[..len]).unwrap();
        assert_eq!(rig().run(&tokens, false), 0, "cut at {len}");
    }
    fs::write(&path, &whole).unwrap();
    assert_eq!(rig().run(&tokens, false), 95);
}

#[test]
fn a_lost_page_sends_its_user_back_though_a_kept_file_has_it() {
    let folder = tempfile::tempdir().unwrap();
    let (rig, tokens) = (|| Rig::new(folder.path(), "model", full(), 4, 20), [5; 320]);
    let own = rig();
    let mut cache = own.adopt(&tokens, false);
    (32..=320).step_by(32).for_each(|end| drop(own.advance(&mut cache, &tokens[..end]).unwrap()));
    rig().run(&tokens, true);
    let mut pool = own.pool.borrow_mut();
    let spilled = pool.blocks.entries().find(|(_, entry)| entry.block.is_none()).unwrap().0;
    pool.condemn(spilled);
    let found = pool.find_stored(&tokens, super::prefix_store::Purpose::Prefix);
    pool.release_all(&found.held);
    drop(pool);
    assert!(cache.rewind_to_loss(&tokens));
}

#[test]
fn a_newer_file_is_never_read_replaced_or_removed() {
    let folder = tempfile::tempdir().unwrap();
    let (rig, tokens) = (|| Rig::new(folder.path(), "model", full(), 4, 20), [5; 96]);
    rig().run(&tokens, true);
    let path = kept_files(folder.path()).remove(0);
    let mut newer = fs::read(&path).unwrap();
    newer[8] += 1;
    fs::write(&path, &newer).unwrap();
    assert_eq!(rig().run(&tokens, true), 0);
    // These overflow the quota, and it is the oldest.
    (6..30).for_each(|token| assert_eq!(rig().run(&[token; 96], true), 0));
    assert!(kept_files(folder.path()).len() < 25);
    assert!(fs::read(&path).unwrap() == newer);
}
