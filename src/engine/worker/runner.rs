//! Runs one pass over the weights, with the rows of every running sequence.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use queuellm_backend::{Backend, Segment};
use queuellm_base::error::{Result, failed};
use queuellm_cache::{KvReadPlan, LayerCaches, Tile};
use queuellm_io::{LoadStats, PopularityFile, Streamer};
use queuellm_models::{Batch, Model};
use queuellm_telemetry::{self as telemetry, TRACE_TARGET};
use tracing::Span;
use tracing::field::Empty;

use super::MemoryManager;
use super::logits::{LogitsReducer, Progress};
use super::requests::Requests;
use super::sampling_threads::SamplingThreads;
use crate::EngineSettings;
use crate::choice::thread_count;
use crate::cost_model::{CostModel, Timing};
use crate::sequence::{Ending, Sequence};
use crate::shared::{Mode, Shared};
use crate::speculation::Speculator;

/// The experts' popularity is stored this often, and when the engine stops.
const POPULARITY_INTERVAL: Duration = Duration::from_secs(300);

pub struct Runner<B: Backend> {
    shared: Arc<Shared>,
    model: Model<B>,
    streamer: Arc<Streamer<B::Buffer>>,
    /// Learns from each pass.
    pub cost_model: CostModel,
    /// One row of logits, for sampling to work on.
    sampling_row: Vec<f32>,
    threads: usize,
    /// One pass in this many gets spans for its layers. Zero means none.
    layer_span_every: u64,
    popularity_file: Option<PopularityFile>,
    popularity_stored: Instant,
}

/// What a pass has cost so far.
struct Tally {
    began: Instant,
    /// The files' count of bytes at the start.
    read_before: u64,
    /// The disks' time at work: at the start, and since then once the pass has ended.
    disk_time: Duration,
    thread_share: f64,
    bytes: u64,
    kv_bytes: u64,
    expert_bytes: u64,
    used_expert_bytes: u64,
    wasted_bytes: u64,
    stall: Duration,
    /// Rows left in mid-pass, so its time says little about its size.
    thinned: bool,
}

impl<B: Backend> Runner<B> {
    pub fn new(
        shared: Arc<Shared>,
        model: Model<B>,
        streamer: Arc<Streamer<B::Buffer>>,
        cost_model: CostModel,
        settings: &EngineSettings,
    ) -> Self {
        let (threads, layer_span_every) = (thread_count(settings), settings.layer_span_every);
        let sampling_row = vec![0.0; model.config.vocab];
        Self {
            popularity_file: settings.popularity_file(&shared.info.fingerprint),
            popularity_stored: Instant::now(),
            shared,
            model,
            streamer,
            cost_model,
            sampling_row,
            threads,
            layer_span_every,
        }
    }

    pub fn store_popularity(&mut self) {
        self.popularity_stored = Instant::now();
        if let Some((file, shares)) = self.popularity_file.as_ref().zip(self.streamer.popularity())
        {
            file.write(&shares);
        }
    }

    /// What a pass would read with no spare host memory.
    pub fn weight_bytes(&self) -> u64 {
        self.streamer.host_cycle_bytes()
    }

    pub fn refresh_expert_traffic(&mut self) {
        self.cost_model.experts = self.streamer.expert_traffic();
    }

    /// The cost model, and a row for the draft model's logits.
    pub fn lend_to_draft(&mut self) -> (&CostModel, &mut [f32]) {
        (&self.cost_model, &mut self.sampling_row)
    }

    /// Says for each sequence that is left how it has ended, if it has.
    pub(super) fn run(
        &mut self,
        requests: &mut Requests<B>,
        memory: &mut MemoryManager<B>,
        speculator: Option<&mut Speculator>,
        span: &Span,
    ) -> Result<Vec<Option<Ending>>> {
        let mut batch = batch_of(&requests.running);
        span.record("rows", batch.tokens.len() as i64);

        let thread_share = self.cost_model.thread_share(batch.tokens.len(), memory.read_bytes());
        self.model.backend().finish()?;
        self.streamer.expect_rows(batch.tokens.len());
        let mut tally = Tally {
            began: Instant::now(),
            read_before: self.shared.files.bytes_read(),
            thread_share: self.model.backend().set_thread_share(thread_share),
            bytes: 0,
            kv_bytes: 0,
            disk_time: self.shared.files.busy_time(),
            expert_bytes: 0,
            used_expert_bytes: 0,
            wasted_bytes: 0,
            stall: Duration::ZERO,
            thinned: false,
        };
        let outcome = self.forward(requests, memory, &mut batch, &mut tally).and_then(|any_left| {
            match any_left {
                true => self.conclude(requests, memory, speculator, &batch, &mut tally),
                false => Ok(Vec::new()),
            }
        });
        self.model.backend().set_thread_share(1.0);
        self.streamer.rewind();
        span.record("bytes_read", tally.bytes as i64);
        span.record("stall_seconds", tally.stall.as_secs_f64());
        let endings = outcome?;
        if self.popularity_stored.elapsed() > POPULARITY_INTERVAL {
            self.store_popularity();
        }
        {
            let mut gauges = self.shared.gauges.lock();
            (gauges.layer, gauges.passes) = (0, gauges.passes + 1);
        }
        Ok(endings)
    }

    /// Runs the layers. False if every request left on the way.
    fn forward(
        &mut self,
        requests: &mut Requests<B>,
        memory: &mut MemoryManager<B>,
        batch: &mut Batch,
        tally: &mut Tally,
    ) -> Result<bool> {
        let every = self.layer_span_every;
        let traced = every > 0 && self.shared.gauges.lock().passes.is_multiple_of(every);
        self.shared.gauges.lock().layer = 0;
        let mut kv_reads = KvReads::plan(requests, memory, batch, 0)?;
        self.model.begin(batch, memory.scratch.workspace()?)?;
        for layer in 0..self.model.config.layers {
            let span = traced.then(|| {
                tracing::info_span!(
                    target: TRACE_TARGET,
                    "layer.compute",
                    layer = layer as i64,
                    rows = batch.tokens.len() as i64,
                    stall_seconds = Empty,
                )
            });
            let began = Instant::now();
            let pages = requests.running.iter_mut().map(|sequence| sequence.kv.open_mut());
            let (backend, layout) = (&**self.model.backend(), &self.model.kv);
            let mut caches = match &mut kv_reads {
                KvReads { tiles: Some(tiles), plans } => {
                    LayerCaches::in_tiles(backend, layout, layer, (tiles, plans), pages)
                }
                KvReads { tiles: None, plans } => {
                    let pages = batch.segments.iter().zip(pages);
                    LayerCaches::new(backend, layout, layer, pages).after(&mut plans[0])
                }
            };
            self.model.layer(layer, &mut caches, memory.scratch.workspace()?)?;

            let mut loads = self.streamer.take_stats();
            for kv in kv_reads.plans.iter_mut().map(KvReadPlan::take_stats) {
                (loads.read_bytes, loads.stall) =
                    (loads.read_bytes + kv.bytes, loads.stall + kv.stall);
                tally.kv_bytes += kv.bytes;
            }
            let loads = tally.add(loads);
            if let Some(span) = span {
                span.record("stall_seconds", loads.stall.as_secs_f64());
                trace_load(layer, &loads, began);
            }
            self.publish_layer(layer + 1, requests.running.len(), tally);
            if self.shared.mode() == Mode::Stopped {
                return Err(failed!("the engine was stopped"));
            }
            if self.drop_cancelled(requests, memory, batch)? {
                tally.thinned = true;
                drop(kv_reads);
                kv_reads = KvReads::plan(requests, memory, batch, layer + 1)?;
            }
            if requests.running.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn publish_layer(&self, finished: usize, width: usize, tally: &Tally) {
        let (pinned_bytes, read_rate) = (self.streamer.resident_bytes(), self.streamer.read_rate());
        let mut gauges = self.shared.gauges.lock();
        (gauges.layer, gauges.last_layer) = (finished, Some(Instant::now()));
        (gauges.pinned_bytes, gauges.read_rate) = (pinned_bytes, read_rate);
        let stalled = tally.stall.div_duration_f64(tally.began.elapsed()).min(1.0);
        gauges.compute_share = Some((1.0 - stalled) * tally.thread_share);
        gauges.widest_pass = gauges.widest_pass.max(width);
    }

    /// Frees the requests whose callers have gone, and takes their rows out of the pass.
    fn drop_cancelled(
        &mut self,
        requests: &mut Requests<B>,
        memory: &mut MemoryManager<B>,
        batch: &mut Batch,
    ) -> Result<bool> {
        requests.paused.retain_mut(|paused| paused.sequence.stays());
        if !requests.running.iter().any(|sequence| sequence.sender.is_abandoned()) {
            return Ok(false);
        }
        let (mut segments, mut kept_rows) = (batch.segments.iter(), Vec::new());
        requests.running.retain_mut(|sequence| {
            let rows = segments.next().filter(|_| sequence.stays());
            rows.map(|segment| kept_rows.extend(segment.rows.clone())).is_some()
        });
        requests.publish();
        *batch = batch_of(&requests.running);
        if !kept_rows.is_empty() {
            self.model.keep_rows(&kept_rows, batch, memory.scratch.workspace()?);
        }
        Ok(true)
    }

    /// Computes the logits, and hands each request its own.
    fn conclude(
        &mut self,
        requests: &mut Requests<B>,
        memory: &mut MemoryManager<B>,
        speculator: Option<&mut Speculator>,
        batch: &Batch,
        tally: &mut Tally,
    ) -> Result<Vec<Option<Ending>>> {
        // Proposers learn nothing from the rows of a search.
        let own_rows = |(sequence, segment): (&Sequence<B>, &Segment)| match sequence.search_rows()
        {
            0 => segment.clone(),
            _ => Segment {
                rows: segment.rows.start..segment.rows.start + sequence.plain_rows(),
                parents: Vec::new(),
                ..*segment
            },
        };
        let searches = requests.running.iter().any(|sequence| sequence.lookahead.is_some());
        let segments = searches
            .then(|| Vec::from_iter(requests.running.iter().zip(&batch.segments).map(own_rows)));
        let mut rewound = requests.rewind_losses().unwrap_or_default().into_iter();
        let were_decoding = Vec::from_iter(requests.running.iter().map(Sequence::is_decoding));
        let begin = |(sequence, segment): (_, &Segment)| match rewound.next().flatten() {
            // Its rows attended to a damaged page, so nothing that they gave is used.
            Some(ending) => Progress::void(ending),
            None => Progress::begin(sequence, batch, segment.rows.start),
        };
        let mut progress =
            Vec::from_iter(requests.running.iter_mut().zip(&batch.segments).map(begin));
        let generated = |all: &[Sequence<B>]| all.iter().map(Sequence::generated).sum::<usize>();
        let before = generated(&requests.running);
        let prompts = requests.running.iter().filter(|sequence| !sequence.is_decoding());
        let prompt_rows: usize = prompts.map(|sequence| sequence.rows).sum();
        let sampling = self.reduce_logits(&mut requests.running, &mut progress, memory, batch)?;
        {
            let [prompt, output] = &mut self.shared.gauges.lock().activity.tokens;
            *prompt += prompt_rows as u64;
            *output += generated(&requests.running).saturating_sub(before) as u64;
        }
        tally.add(self.streamer.take_stats());
        tally.disk_time = self.shared.files.busy_time().saturating_sub(tally.disk_time);
        let device_time = self.model.backend().finish()?;
        self.shared.files.check_unchanged()?;
        self.shared.gauges.lock().fault = None;
        if !tally.thinned {
            // A wait for the disk is no stall while a device is at work.
            let took = tally.began.elapsed().saturating_sub(sampling);
            let stall = tally.stall.min(took.saturating_sub(device_time));
            self.cost_model.record(&Timing {
                rows: batch.tokens.len(),
                seconds: took.as_secs_f64(),
                thread_share: tally.thread_share,
                stall_seconds: stall.as_secs_f64(),
                bytes: self.shared.files.bytes_read() - tally.read_before,
                busy_rate: self.streamer.read_rate(),
                expert_bytes: tally.expert_bytes,
            });
        }

        for (sequence, was_decoding) in requests.running.iter_mut().zip(were_decoding) {
            tally.charge(sequence, was_decoding);
            sequence.kv.seal(&sequence.tokens);
        }
        if let Some(speculator) = speculator {
            let mut drafts = Vec::from_iter(requests.running.iter_mut().map(Sequence::draft));
            let work = memory.scratch.workspace()?;
            speculator.learn(
                &mut drafts,
                segments.as_ref().unwrap_or(&batch.segments),
                &mut |rows, visit| self.model.read_states(rows, work, visit),
            )?;
        }
        Ok(progress.into_iter().map(|progress| progress.ending).collect())
    }

    /// Runs the head, and returns the time that went to sampling and scoring.
    fn reduce_logits(
        &mut self,
        sequences: &mut [Sequence<B>],
        progress: &mut [Progress],
        memory: &mut MemoryManager<B>,
        batch: &Batch,
    ) -> Result<Duration> {
        let (Shared { ledger, processor, files, .. }, work) =
            (&*self.shared, memory.scratch.workspace()?);
        let rows = batch.logit_rows.len().min(work.logit_rows());
        let threads = SamplingThreads::new(&mut self.sampling_row, rows, self.threads, ledger);
        let mut reducer = LogitsReducer { sequences, progress, threads, processor };
        let mut sampling = Duration::ZERO;
        self.model.each_logits(batch, work, |tile, logits| {
            // Nothing that came of a changed file may reach a caller.
            files.check_unchanged()?;
            let began = Instant::now();
            reducer.take(tile, logits);
            sampling += began.elapsed();
            Ok(())
        })?;
        drop(reducer);
        let began = Instant::now();
        sequences.iter_mut().zip(progress).for_each(|(it, own)| own.finish(it, processor));
        Ok(sampling + began.elapsed())
    }
}

/// The span of a pass, under the first of its requests and linked to all of them.
pub fn pass_span<B: Backend>(running: &[Sequence<B>]) -> Span {
    let requests = || running.iter().map(|sequence| &sequence.job.span);
    let span = tracing::info_span!(
        target: TRACE_TARGET,
        parent: requests().find_map(Span::id),
        "pass",
        requests = running.len() as i64,
        rows = Empty,
        bytes_read = Empty,
        stall_seconds = Empty,
    );
    for request in requests() {
        span.follows_from(request);
    }
    span
}

/// A plan for each tile of a pass, or one for a pass that is not in tiles.
struct KvReads<B: Backend> {
    tiles: Option<Vec<Tile>>,
    plans: Vec<KvReadPlan<B>>,
}

impl<B: Backend> KvReads<B> {
    fn plan(
        Requests { running, .. }: &Requests<B>,
        memory: &mut MemoryManager<B>,
        batch: &Batch,
        layer: usize,
    ) -> Result<Self> {
        let tile_rows = memory.scratch.workspace()?.tile_rows();
        let tiles = tile_rows.map(|rows| Tile::all(&batch.segments, rows));
        let caches = |sequences: Range<usize>| running[sequences].iter().map(|it| &it.kv);
        let of_tile = |tile: &Tile| KvReadPlan::new(&memory.pool, caches(tile.sequences.clone()));
        let plans = match &tiles {
            Some(tiles) => tiles.iter().map(of_tile).collect(),
            None => vec![KvReadPlan::begin(&memory.pool, caches(0..running.len()), layer)?],
        };
        Ok(Self { tiles, plans })
    }
}

fn batch_of<B: Backend>(running: &[Sequence<B>]) -> Batch {
    let mut batch = Batch::default();
    running.iter().for_each(|sequence| sequence.add_to_batch(&mut batch));
    batch
}

impl Tally {
    fn add(&mut self, loads: LoadStats) -> LoadStats {
        self.bytes += loads.read_bytes;
        self.expert_bytes += loads.expert_bytes;
        self.used_expert_bytes += loads.used_expert_bytes;
        self.wasted_bytes += loads.wasted_bytes;
        self.stall += loads.stall;
        loads
    }

    fn charge<B: Backend>(&self, sequence: &mut Sequence<B>, was_decoding: bool) {
        let stats = &mut sequence.stats;
        stats.passes += 1;
        stats.bytes_read += self.bytes;
        stats.kv_bytes_read += self.kv_bytes;
        stats.stall_seconds += self.stall.as_secs_f64();
        if was_decoding {
            stats.decode_passes += 1;
            stats.decode_bytes_read += self.bytes;
            stats.decode_expert_bytes += self.used_expert_bytes;
            stats.decode_missed_bytes += self.expert_bytes - self.wasted_bytes;
            stats.decode_wasted_bytes += self.wasted_bytes;
            stats.decode_disk_seconds += self.disk_time.as_secs_f64();
        }
    }
}

/// A layer's reads run ahead of its compute, so their span is recorded afterwards, with its true times.
fn trace_load(layer: usize, loads: &LoadStats, compute_began: Instant) {
    let source = match (loads.read_bytes, loads.resident_bytes) {
        (0, _) => "pinned",
        (_, 0) => "read",
        _ => "mixed",
    };
    let times = loads.reading.clone().unwrap_or(compute_began..compute_began);
    telemetry::record_span("layer.load", times, || {
        vec![
            ("layer", (layer as i64).into()),
            ("source", source.into()),
            ("bytes", ((loads.read_bytes + loads.resident_bytes) as i64).into()),
            ("bytes_read", (loads.read_bytes as i64).into()),
            ("expert_bytes_read", (loads.expert_bytes as i64).into()),
            ("wasted_bytes", (loads.wasted_bytes as i64).into()),
            ("stall_seconds", loads.stall.as_secs_f64().into()),
        ]
    });
}
