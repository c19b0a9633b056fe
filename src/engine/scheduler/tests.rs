use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use queuellm_backend::{AttentionShape, CacheSpec, DeltaShape, PAGE_SLOTS};
use queuellm_cache::Group;

use super::*;

const BLOCK: u64 = 1000;
const AMPLE: u64 = 1 << 40;

fn group(spec: CacheSpec, block_bytes: u64) -> Group {
    Group { spec, layers: 1, block_bytes, saved_bytes: block_bytes as usize }
}

/// Full attention alone; a window alone; and full attention with a window and a state. A page takes
/// a [`BLOCK`] in each.
static LAYOUTS: LazyLock<[KvLayout; 3]> = LazyLock::new(|| {
    let attention =
        |window| CacheSpec::Attention(AttentionShape { window, ..AttentionShape::new(1, 1, 8) });
    let state = CacheSpec::Recurrent(DeltaShape {
        key_heads: 1,
        value_heads: 1,
        key_dim: 8,
        value_dim: 8,
        taps: 4,
        decay_per_channel: false,
        tiled_keys: false,
        decay_floor: None,
    });
    let hybrid =
        [group(attention(None), 400), group(attention(Some(40)), 600), group(state, 3 * BLOCK)];
    [&[group(attention(None), BLOCK)][..], &[group(attention(Some(65)), BLOCK)], &hybrid]
        .map(KvLayout::of_groups)
});

/// A row takes a byte, and its logits a hundred.
struct Linear;

impl WorkspaceCosts for Linear {
    fn bytes(&self, capacity: Capacity) -> u64 {
        (capacity.rows + 100 * capacity.logit_rows) as u64
    }

    fn suits_host(&self, _: Capacity, _: u64) -> bool {
        true
    }
}

/// One that has computed five tokens, and has so many to go.
fn prompt(pending: usize) -> SequenceState {
    let length = 5 + pending;
    SequenceState {
        length,
        computed: 5,
        final_slots: length,
        is_decoding: false,
        is_scoring: false,
    }
}

fn decoding() -> SequenceState {
    SequenceState { is_decoding: true, ..prompt(1) }
}

fn candidate(length: usize, final_slots: usize) -> Candidate {
    Candidate { length, final_slots, shared_pages: 0, host_bytes: 0, least_kv_bytes: BLOCK }
}

const POLICY: Policy = Policy {
    max_batch: 16_384,
    fills_max_batch: false,
    is_offline: false,
    prefill_chunk: None,
    tile_rows: 384,
    routed_share: 1.0,
};
const ANY_WIDTH: Width = Width { at_a_cost: 16_384, for_free: 16_384 };

impl Snapshot<'_> {
    fn totals(&self, prompt_rows: usize) -> BatchTotals {
        let mut totals = BatchTotals::new(prompt_rows);
        self.running.iter().for_each(|sequence| totals.add(self.kv.layout, sequence));
        totals
    }

    fn finds_worthy(&self, candidate: &Candidate) -> bool {
        self.is_worth_admitting(&self.totals(0), ANY_WIDTH, candidate)
    }

    fn can_hold(&self, candidate: &Candidate) -> bool {
        self.has_memory_for(&self.totals(0), candidate)
    }

    fn rows(&self, prefill_chunk: Option<usize>, seconds: impl Fn(usize) -> f64) -> Vec<usize> {
        self.share_rows(Policy { prefill_chunk, ..POLICY }.prompt_rows(self.decoding(), seconds))
    }
}

/// With every sealed block resident, no spill quota and no headroom.
fn snapshot<'a>(running: &[SequenceState], free_bytes: u64) -> Snapshot<'a> {
    snapshot_of(&LAYOUTS[0], running, free_bytes)
}

fn snapshot_of<'a>(
    layout: &'a KvLayout,
    running: &[SequenceState],
    free_bytes: u64,
) -> Snapshot<'a> {
    let resident = running.iter().map(|sequence| layout.sealed_bytes(sequence.computed)).sum();
    let usage = Usage { resident, ..Usage::default() };
    Snapshot {
        running: running.to_vec(),
        max_batch: 64,
        budget: 0,
        free_bytes,
        is_on_device: false,
        workspace: &Linear,
        kv: KvState { layout, usage, floor_bytes: 0, spilled_bytes: 0 },
        weight_bytes: AMPLE,
        experts: ExpertTraffic::default(),
        draft_held_bytes: 0,
        draft_wanted_bytes: 0,
    }
}

#[test]
fn a_long_prompt_does_not_starve_those_decoding() {
    let compute_bound = |rows| 30.0 + rows as f64;
    let running = [prompt(5000), decoding(), prompt(10)];
    assert_eq!(snapshot(&running, AMPLE).rows(None, compute_bound), [21, 1, 10]);
    assert_eq!(snapshot(&running[..1], AMPLE).rows(None, compute_bound), [512]);
}

#[test]
fn prompts_take_the_rows_that_the_disk_hides() {
    let disk_bound = |rows: usize| rows.max(1000) as f64;
    let engine = snapshot(&[prompt(5000), decoding()], AMPLE);
    assert_eq!(engine.rows(None, disk_bound), [1999, 1]);
    assert_eq!(engine.rows(Some(7), disk_bound), [7, 1]);
}

#[test]
fn rows_are_limited_by_the_memory_for_their_logits_and_their_blocks() {
    let scoring = [SequenceState { is_scoring: true, ..prompt(20) }, decoding()];
    assert_eq!(snapshot(&scoring, 2 * BLOCK + 909).rows(None, |_| 1.0), [8, 1]);
    // Its KV overflows, so a sixth is kept for read-ahead.
    let rows = snapshot(&[prompt(300), decoding()], 54 * BLOCK / 10).rows(None, |_| 1.0);
    assert_eq!(rows, [3 * PAGE_SLOTS - 5, 1]);
}

#[test]
fn kv_that_must_spill_is_admitted_only_if_it_costs_less_than_a_share_of_the_pass() {
    let (mut engine, long) =
        (snapshot(&[decoding(); 2], 9 * BLOCK), candidate(10, 50 * PAGE_SLOTS));
    for (weight_bytes, is_admitted) in [(200 * BLOCK, true), (199 * BLOCK, false)] {
        engine.weight_bytes = weight_bytes;
        assert_eq!(engine.finds_worthy(&long), is_admitted);
        assert!(engine.finds_worthy(&candidate(10, 6 * PAGE_SLOTS)));
    }
    engine.weight_bytes = AMPLE;
    let long_prompt = candidate(20 * PAGE_SLOTS, 20 * PAGE_SLOTS);
    assert!(!engine.finds_worthy(&long_prompt));
    engine.kv.usage.spill_capacity = 20 * BLOCK;
    assert!(engine.finds_worthy(&long_prompt));
}

#[test]
fn a_window_costs_the_same_at_any_length_and_a_state_costs_at_once() {
    let admits = |layout: usize, blocks: u64, final_slots| {
        let engine = snapshot_of(&LAYOUTS[layout], &[decoding()], blocks * BLOCK + 300);
        Snapshot { weight_bytes: 0, ..engine }.finds_worthy(&candidate(10, final_slots))
    };
    // The one that runs takes a page. A window of 65 reaches over four.
    assert!(admits(1, 5, 1 << 20) && !admits(1, 4, 1 << 20) && !admits(0, 5, 5 * PAGE_SLOTS));
    assert!(admits(2, 8, 10) && !admits(2, 7, 10));
}

#[test]
fn sequences_that_share_a_window_each_come_to_have_their_own() {
    let choice = SequenceState { length: 641, computed: 640, final_slots: 2000, ..decoding() };
    let mut engine = snapshot_of(&LAYOUTS[1], &[choice; 4], AMPLE);
    engine.kv.usage.resident /= 4;
    let mut growth = KvGrowth::default();
    engine.running.iter().for_each(|it| growth.add(engine.kv.layout, it, it.final_slots));
    assert_eq!(growth.bytes(engine.kv.usage), 4 * 4 * BLOCK);
}

#[test]
fn a_request_goes_before_draft_caches_and_after_the_headroom() {
    let mut engine = snapshot(&[decoding()], 10 * BLOCK);
    let large = Candidate { host_bytes: 8 * BLOCK, ..candidate(1, 1) };
    assert!(!engine.can_hold(&large));
    engine.draft_held_bytes = BLOCK;
    assert!(engine.can_hold(&large));
    engine.budget = 16 * BLOCK;
    assert!(!engine.can_hold(&large));
    engine.is_on_device = true;
    assert!(engine.can_hold(&large), "none of that is the device's");
}

#[test]
fn a_shared_prefix_is_awaited_if_it_is_long_or_its_rows_are_not_free() {
    let (tokens, mut prompts) = (Vec::from_iter(0..400), RunningPrompts::default());
    prompts.add(0, &[7; 400].into(), 0, &prompt(395));
    prompts.add(1, &tokens[..].into(), 0, &prompt(395));
    prompts.add(2, &[0; 400].into(), 0, &prompt(395));
    let leader = |length, score_width| prompts.find(&tokens[..length].into(), score_width).1;
    assert_eq!(leader(257, 0), Some(Leader { place: 1, end: 256, coming: 256 }));
    assert_eq!([leader(257, 1), leader(32, 0)], [None; 2]);
    let awaits = |others: usize, length, seconds: fn(usize) -> f64| {
        let batch = snapshot(&vec![prompt(395); others], AMPLE).totals(0);
        should_await_prefix(leader(length, 0).unwrap(), &batch, seconds)
    };
    assert!(awaits(1, 257, |_| 1.0) && !awaits(1, 256, |_| 1.0));
    assert!(awaits(1, 65, |rows| rows as f64) && !awaits(1, 64, |rows| rows as f64));
    assert!(awaits(1000, 65, |rows| rows as f64), "a wide batch pays for those rows too");
}

#[test]
fn prompts_finish_in_turn() {
    let rows = snapshot(&[prompt(100); 5], AMPLE).share_rows(250);
    assert_eq!(rows, [100, 100, 48, 1, 1]);
    let rows = snapshot(&[prompt(900), prompt(900), prompt(80)], AMPLE).share_rows(103);
    assert_eq!(rows, [51, 1, 51]);
    let has_rows = |running: &[_]| snapshot(running, AMPLE).totals(2000).has_rows_for_a_prompt();
    assert!(has_rows(&[prompt(20); 99]) && !has_rows(&[prompt(20); 100]));
    assert!(has_rows(&[prompt(900); 63]));
    assert!(has_rows(&[&[decoding(); 99][..], &[prompt(90_000); 7]].concat()));
}

#[test]
fn the_batch_widens_until_compute_hides_the_reads() {
    let width = |policy: Policy, requests, read: f64| {
        let (compute, total) = (&|rows| rows as f64, &|rows| read.max(rows as f64));
        let Width { at_a_cost, for_free } = policy.width(requests, &PassTimes { compute, total });
        [at_a_cost, for_free]
    };
    assert_eq!(width(POLICY, 9000, 0.0), [64, 16]);
    assert_eq!(width(Policy { is_offline: true, ..POLICY }, 9000, 0.0), [64, 384]);
    assert_eq!(width(Policy { routed_share: 1.0 / 32.0, ..POLICY }, 9000, 0.0), [64, 512]);
    assert_eq!(width(POLICY, 9000, 1051.0)[0], 1000);
    assert_eq!(width(POLICY, 1024, 1051.0)[0], 1024, "none is left for a second round");
    assert_eq!(width(POLICY, 1 << 20, 1e9)[0], 16_384);
    assert_eq!(width(Policy { max_batch: 8, ..POLICY }, 9000, 1e9), [8; 2]);
    assert_eq!(
        width(Policy { max_batch: 999, fills_max_batch: true, ..POLICY }, 9000, 0.0),
        [999; 2]
    );
}

#[test]
fn kv_displaces_weights_only_while_the_pass_waits_for_reads() {
    let (engine, next) = (snapshot(&[decoding(); 64], 99 * BLOCK), candidate(10, 10));
    let admits = |weight_bytes, at_a_cost| {
        let engine = Snapshot { weight_bytes, running: engine.running.clone(), ..engine };
        engine.is_worth_admitting(&engine.totals(0), Width { at_a_cost, for_free: 99 }, &next)
    };
    assert!(admits(9 * BLOCK, 64) && !admits(40 * BLOCK, 64) && admits(40 * BLOCK, 65));
}

#[test]
fn experts_are_worth_spilling_for_only_in_a_batch_that_can_share_them() {
    let mut engine = snapshot(&[decoding(); 4], 4000 * BLOCK);
    (engine.weight_bytes, engine.kv.usage.spill_capacity) = (0, AMPLE);
    engine.running.iter_mut().for_each(|sequence| sequence.final_slots = 1000 * PAGE_SLOTS);
    engine.experts = ExpertTraffic { absent_bytes: 32e7, row_bytes: 1e7, routed_share: 0.9 };
    let admits = |at_a_cost| {
        let (width, next) = (Width { at_a_cost, for_free: 0 }, candidate(10, 1000 * PAGE_SLOTS));
        engine.is_worth_admitting(&engine.totals(0), width, &next)
    };
    assert!(!admits(5) && admits(64));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    /// With weights that cost nothing to read, no KV is worth spilling, so all of it must fit.
    #[test]
    fn every_job_ends_and_no_pass_exceeds_the_memory(
        jobs in prop::collection::vec((1..400usize, 1..40usize), 1..30),
        blocks in 16..80u64,
        layout in 0..3usize,
        prefill_chunk in prop::option::of(1..300usize),
    ) {
        let free_bytes = blocks * BLOCK;
        let (mut waiting, mut running) = (jobs.iter().peekable(), Vec::new());
        let take = |running: &[_]| Snapshot { weight_bytes: 0, ..snapshot_of(&LAYOUTS[layout], running, free_bytes) };
        let mut rows_left: usize = jobs.iter().map(|(length, output)| length + output - 1).sum();
        while rows_left > 0 {
            while let Some(&&(length, output)) = waiting.peek() {
                let (engine, next) = (take(&running), candidate(length, length + output - 1));
                if !(engine.finds_worthy(&next) && engine.can_hold(&next)) {
                    break;
                }
                let final_slots = next.final_slots;
                running.push(SequenceState { length, computed: 0, final_slots, ..prompt(0) });
                waiting.next();
            }
            prop_assert!(!running.is_empty(), "an idle engine admits");

            let engine = take(&running);
            let rows = engine.rows(prefill_chunk, |rows| 50.0 + rows as f64);
            let kv_bytes = engine.kv.usage.resident + engine.open_bytes(&rows);
            prop_assert!(Linear.bytes(engine.capacity(&rows)) + kv_bytes <= free_bytes);
            for (sequence, rows) in running.iter_mut().zip(rows) {
                prop_assert!((1..=sequence.pending()).contains(&rows));
                (sequence.computed, rows_left) = (sequence.computed + rows, rows_left - rows);
                sequence.is_decoding = sequence.pending() == 0;
                sequence.length += usize::from(sequence.is_decoding);
            }
            running.retain(|sequence| sequence.computed < sequence.final_slots);
        }
    }

    #[test]
    fn more_memory_never_turns_a_request_away(
        prompts in prop::collection::vec(1..900usize, 0..12),
        (length, output) in (1..900usize, 0..900usize),
        (free, more) in (0..200 * BLOCK, 0..50 * BLOCK),
        spill_capacity in 0..100 * BLOCK,
        layout in 0..3usize,
    ) {
        let running = Vec::from_iter(prompts.into_iter().map(prompt));
        let admits = |free_bytes| {
            let (mut engine, next) = (snapshot_of(&LAYOUTS[layout], &running, free_bytes), candidate(length, length + output));
            engine.kv.usage.spill_capacity = spill_capacity;
            engine.finds_worthy(&next) && engine.can_hold(&next)
        };
        prop_assert!(admits(free + more) || !admits(free));
    }
}
