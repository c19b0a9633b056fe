//! The cache's decisions, with reads that end when the test says so.

use std::sync::Arc;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Forecast, Mixture, ReadPlan};
use queuellm_base::error::failed;
use queuellm_formats::{Factors, Tensor, WeightType};

const EXPERT: u64 = 48 << 10;
const EXPERTS: usize = 16;
const DENSE_BANDS: usize = 10;
const WINDOW: usize = 6;

/// Two mixtures, in each of which a row chooses two experts, of so many bands each.
fn plan(bands: usize, experts: usize) -> ReadPlan {
    plan_of(2, EXPERT as usize, [bands, experts, 2])
}

pub fn plan_of(mixtures: usize, bytes: usize, [bands, experts, used]: [usize; 3]) -> ReadPlan {
    let (mut plan, ty, factors) = (ReadPlan::new(4 << 20), WeightType::F32, Factors::default());
    let tensor = |bytes| Tensor { file: 0, offset: 0, ty, rows: 64, cols: bytes / 256, factors };
    (0..DENSE_BANDS).for_each(|_| _ = plan.add(tensor(EXPERT as usize)));
    for _ in 0..mixtures {
        // An expert's later bands are larger.
        let mut expert = |_| {
            (1..=bands).for_each(|size| _ = plan.add_table(tensor(size * bytes)));
            plan.bands.len() - bands..plan.bands.len()
        };
        let experts = (0..experts).map(&mut expert).collect();
        plan.mixtures.push(Mixture { experts, used });
    }
    plan
}

/// Bands count from the first expert's. A buffer is the band that it was last filled with.
pub struct Rig {
    plan: Arc<ReadPlan>,
    pub cache: ExpertCache<usize>,
    spare: u64,
    reading: Vec<usize>,
    reads: Vec<usize>,
    allocations: usize,
}

impl Rig {
    fn new(bands: usize, buffers: usize) -> Self {
        Self::of(plan(bands, EXPERTS), buffers)
    }

    pub fn of(plan: ReadPlan, buffers: usize) -> Self {
        let (spare, plan) = (Footprints::of(&plan).spare_for(buffers), Arc::new(plan));
        let cache = ExpertCache::new(Arc::clone(&plan), WINDOW);
        Self { plan, cache, spare, reading: Vec::new(), reads: Vec::new(), allocations: 0 }
    }

    fn expect(&mut self, guesses: impl IntoIterator<Item = (usize, usize)>) {
        let guess = |(mixture, expert)| Guess { mixture, expert, chance: 1.0 };
        self.cache.expect(&Vec::from_iter(guesses.into_iter().map(guess)));
    }

    fn request(&mut self, mixture: usize, experts: &[usize]) {
        let demands: Vec<_> = experts.iter().map(|&expert| Demand { expert, rows: 1 }).collect();
        self.cache.request(mixture, experts.len().div_ceil(2), &demands);
    }

    /// Starts every read that may start.
    fn start(&mut self) {
        let (cache, spare) = (&mut self.cache, self.spare);
        while let Some(read) = (cache.next_requested(spare, |_| true))
            .or_else(|| cache.next_predicted(spare, |_, _| true))
            .or_else(|| cache.next_to_warm_up(spare, |_| true))
        {
            self.allocations += usize::from(read.buffer.is_none());
            self.reading.push(read.band - DENSE_BANDS);
            self.reads.push(read.band - DENSE_BANDS);
        }
    }

    fn finish(&mut self, band: usize, outcome: queuellm_base::error::Result<usize>) {
        self.reading.retain(|&other| other != band);
        self.cache.finish(DENSE_BANDS + band, outcome, Instant::now()..Instant::now());
    }

    fn settle(&mut self) {
        self.start();
        self.reading.clone().into_iter().for_each(|band| self.finish(band, Ok(band)));
    }

    /// Reads end in the worst order, the latest first.
    pub fn compute(&mut self, mixture: usize, expert: usize) {
        for band in self.plan.mixtures[mixture].experts[expert].clone() {
            self.cache.begin_use(band);
            let buffer = loop {
                self.start();
                if let Some(buffer) = self.cache.poll() {
                    break buffer.unwrap();
                }
                let latest = *self.reading.last().expect("compute waits for no read");
                self.finish(latest, Ok(latest));
            };
            assert_eq!(*buffer, band - DENSE_BANDS);
            drop(buffer);
            self.cache.end_use();
        }
    }

    /// Returns the bands that were read.
    fn layer(&mut self, mixture: usize, experts: &[usize]) -> Vec<usize> {
        self.request(mixture, experts);
        experts.iter().for_each(|&expert| self.compute(mixture, expert));
        std::mem::take(&mut self.reads)
    }
}

#[test]
fn the_floor_ignores_the_number_of_experts() {
    let floors = [4, 256].map(|experts| Footprints::of(&plan(1, experts)).reserved);
    assert!(floors[0] == floors[1] && floors[0] < 4 * EXPERT);
}

#[test]
fn a_warm_cache_refills_buffers_of_mixed_sizes() {
    let mut rig = Rig::new(3, 12);
    let pass = |rig: &mut Rig, step: usize| rig.layer(step % 2, &[step % 7, 7 + step % 9]).len();
    (0..50).for_each(|step| _ = pass(&mut rig, step));
    rig.allocations = 0;
    let reads: usize = (50..100).map(|step| pass(&mut rig, step)).sum();
    assert!(reads > 200 && rig.allocations < reads / 20, "{} for {reads}", rig.allocations);
}

#[test]
fn each_chosen_expert_is_read_once_in_three_buffers() {
    let mut rig = Rig::new(1, 0);
    assert_eq!(rig.layer(0, &[1, 4, 5, 8, 9, 12, 15]), [1, 4, 5, 8, 9, 12, 15]);
    assert_eq!(rig.allocations, 3);
    assert_eq!(rig.cache.take_stats().read_bytes, 7 * EXPERT);
}

#[test]
fn popular_experts_outlast_a_stream_of_rare_ones() {
    let mut rig = Rig::new(1, 4);
    for pass in 0..60 {
        let rare = 1 + pass % 15;
        let reads = [rig.layer(0, &[0, rare]), rig.layer(1, &[0, rare])].concat();
        assert!(pass < 4 || reads.iter().all(|band| band % EXPERTS > 0), "{pass}: {reads:?}");
    }
    // Nearly all of a row's second expert in each layer, though even routing would miss twice that.
    let traffic = rig.cache.traffic();
    assert!((1.8..2.1).contains(&(traffic.bytes(1) as f64 / EXPERT as f64)), "{traffic:?}");
    assert_eq!(traffic.bytes(1000), 28 * EXPERT);

    (0..300).for_each(|pass| _ = [rig.layer(0, &[pass % 14, 15]), rig.layer(1, &[pass % 14, 15])]);
    assert!(rig.cache.has(0, 15) && rig.cache.has(1, 15), "the topic has changed");
}

#[test]
fn passes_that_need_every_expert_still_hit_the_cache() {
    let (mut rig, all) = (Rig::new(1, 20), Vec::from_iter(0..EXPERTS));
    for pass in 0..6 {
        let reads = rig.layer(0, &all).len() + rig.layer(1, &all).len();
        assert!(pass < 2 || reads <= 2 * EXPERTS - 20 + WINDOW, "{reads} in pass {pass}");
    }
}

#[test]
fn guesses_follow_demands_and_wrong_ones_are_counted() {
    let mut rig = Rig::new(1, 32);
    rig.request(0, &[2, 3]);
    rig.expect([9, 0, 4, 5].map(|expert| (1, expert)));
    rig.start();
    assert_eq!(std::mem::take(&mut rig.reads), [2, 3, 25, 16, 20], "half a window of guesses");
    [2, 3, 25, 16].into_iter().for_each(|band| rig.finish(band, Ok(band)));
    (2..4).for_each(|expert| rig.compute(0, expert));
    assert_eq!(rig.cache.take_stats().read_bytes, 2 * EXPERT);

    assert_eq!(rig.layer(1, &[5, 9]), [21]);
    rig.settle();
    let stats = rig.cache.take_stats();
    assert_eq!([stats.read_bytes, stats.wasted_bytes], [4 * EXPERT, 2 * EXPERT]);
}

#[test]
fn a_guess_for_a_later_layer_is_held_until_that_layer() {
    let mut rig = Rig::of(plan_of(3, EXPERT as usize, [1, EXPERTS, 2]), 5);
    rig.request(0, &[0, 1]);
    rig.expect([(2, 7)]);
    rig.settle();
    (0..2).for_each(|expert| rig.compute(0, expert));
    rig.layer(1, &Vec::from_iter(0..EXPERTS));
    assert_eq!(rig.layer(2, &[7, 8]), [2 * EXPERTS + 8]);
    assert_eq!(rig.cache.take_stats().wasted_bytes, 0);
}

#[test]
fn a_long_prompt_leaves_the_popular_experts_in_the_cache() {
    let (mut rig, all) = (Rig::new(1, 12), (0..EXPERTS).map(|expert| Demand { expert, rows: 512 }));
    (0..100).for_each(|pass| _ = rig.layer(pass % 2, &[3, 4]));
    for mixture in [0, 1, 0, 1] {
        rig.cache.request(mixture, 4096, &Vec::from_iter(all.clone()));
        (0..EXPERTS).for_each(|expert| rig.compute(mixture, expert));
    }
    rig.reads.clear();
    assert_eq!([rig.layer(0, &[3, 4]), rig.layer(1, &[3, 4])], [[0; 0]; 2]);
}

#[test]
fn a_large_cache_grows_by_buffers_that_were_touched_beforehand() {
    const LARGE: usize = 4 << 20;
    let held_after = |prefaults: bool| {
        let mut rig = Rig::of(plan_of(2, LARGE, [1, 200, 2]), 300);
        for step in 0..400 {
            rig.layer(step % 2, &[step / 2 % 100, 100 + step / 2 % 100]);
            while let Some(len) = prefaults.then(|| rig.cache.next_to_prefault(rig.spare)).flatten()
            {
                rig.cache.add_prefaulted(len, Some(0));
            }
            assert!(rig.cache.held_bytes() <= Footprints::of(&rig.plan).reserved + rig.spare);
        }
        let held = rig.cache.held_bytes() as usize / LARGE;
        assert!(rig.cache.shrink_to(0) && rig.cache.held_bytes() < 4 * LARGE as u64);
        (held, rig.allocations)
    };
    assert!(matches!(held_after(true), (300, 64..70)), "{:?}", held_after(true));
    // With no idle core it still grows, slowly.
    assert!(matches!(held_after(false), (67..75, 67..75)), "{:?}", held_after(false));
}

#[test]
fn stored_popularity_warms_the_next_cache_and_informs_a_forecast() {
    let (mut rig, folder) = (Rig::new(1, 4), tempfile::tempdir().unwrap());
    assert_eq!(rig.cache.lasting_shares(), None);
    (0..600).for_each(|pass| _ = rig.layer(pass % 2, &[5, 9 + pass % 2]));
    let file = PopularityFile::new(folder.path(), "model");
    file.write(&rig.cache.lasting_shares().unwrap().0);
    let shares = file.read(&rig.plan).unwrap();

    let mut next = Rig::new(1, 4);
    next.cache.restore(&shares, true);
    next.settle();
    next.cache.end_warm_up();
    next.reads.clear();
    assert_eq!([next.layer(0, &[5, 9]), next.layer(1, &[5, 10])], [[0; 0]; 2]);
    assert_eq!(next.cache.take_stats().read_bytes, 0);

    let routing = Routing::new(&rig.plan, &shares);
    assert!(routing.bytes(28.0 / 32.0, 1) < 0.25 * EXPERT as f64);
    assert!((routing.bytes(1.0, 1) / EXPERT as f64 - 4.0).abs() < 0.01);

    let path = folder.path().join("experts/model");
    let mut bytes = std::fs::read(&path).unwrap();
    assert_eq!(file.read(&plan(1, EXPERTS - 1)), None);
    bytes[40] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert_eq!(file.read(&rig.plan), None);
}

#[test]
fn only_a_failure_that_compute_waits_for_is_reported() {
    let mut rig = Rig::new(1, 0);
    rig.request(0, &[0, 1]);
    rig.start();
    rig.cache.begin_use(DENSE_BANDS);
    (0..2).for_each(|band| rig.finish(band, Err(failed!("band {band}"))));
    assert_eq!(rig.cache.poll(), Some(Err(failed!("band 0"))));
    rig.cache.end_use();
    assert!(rig.cache.held_bytes() == 0 && !rig.cache.has_reads());
    rig.compute(0, 1);
}

#[test]
fn a_forecast_pins_the_dense_before_it_caches_experts() {
    let (plan, dense) = (plan(1, EXPERTS), DENSE_BANDS as u64 * EXPERT);
    let forecast = |spare| Forecast::new(&plan, spare, Some(0), false);
    let absent = 29.0 / 32.0 * (4 * EXPERT) as f64;
    assert_eq!(forecast(0).pass_bytes(1), dense + absent as u64);
    assert_eq!(forecast(0).pass_bytes(500), dense + 29 * EXPERT);
    let resident = DENSE_BANDS as u64 * queuellm_base::memory::Region::footprint(EXPERT as usize);
    assert_eq!(
        [forecast(resident).resident_bytes, forecast(resident).expert_cache_bytes],
        [resident, 0]
    );
    assert_eq!(forecast(resident + EXPERT).expert_cache_bytes, EXPERT);
    assert_eq!(forecast(resident + 30 * EXPERT).pass_bytes(9), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each step is a layer's experts, a guess, where the pass is cancelled, and the buffers to have.
    #[test]
    fn nothing_sticks_and_every_read_is_counted(
        bands in 1..4usize,
        steps in prop::collection::vec((any::<[u16; 2]>(), 0..24usize, 0..20usize), 1..12),
    ) {
        let mut rig = Rig::new(bands, 0);
        let footprints = Footprints::of(&rig.plan);
        for (step, (masks, cancelled_at, buffers)) in steps.into_iter().enumerate() {
            let [chosen, guessed] =
                masks.map(|mask| (0..EXPERTS).filter(|e| mask >> e & 1 == 1).collect::<Vec<_>>());
            rig.request(step % 2, &chosen);
            rig.expect(guessed.iter().map(|&expert| (1 - step % 2, expert)));
            rig.start();
            rig.spare = footprints.spare_for(buffers);
            while !rig.cache.shrink_to(rig.spare) {
                rig.finish(rig.reading[0], Ok(rig.reading[0]));
            }
            for &expert in chosen.iter().take(cancelled_at) {
                rig.compute(step % 2, expert);
                prop_assert!(rig.cache.held_bytes() <= footprints.reserved + rig.spare);
            }
            if cancelled_at < chosen.len() {
                rig.cache.cancel();
            }
        }
        rig.cache.cancel();
        rig.settle();
        let read: usize = rig.reads.iter().map(|&band| rig.plan.bands[DENSE_BANDS + band].bytes()).sum();
        prop_assert_eq!(rig.cache.take_stats().read_bytes, read as u64);
        prop_assert!(rig.reading.is_empty() && rig.cache.shrink_to(0));
    }
}
