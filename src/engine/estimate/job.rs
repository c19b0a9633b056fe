//! Follows a job through its passes. Prompts finish in turn, in passes that they share with answers, and a
//! request takes the slot of one that has ended.

use std::collections::VecDeque;

use queuellm_backend::Backend;

use super::simulator::{Pass, Simulator};
use super::trial::Load;
use super::{JobEstimate, Workload};

/// Passes grow dearer with the context, so a prompt and an answer are each added up in so many steps.
const STEPS: usize = 16;
/// A job that is longer than twice so many batches goes on at the rate of the second half of those.
const BATCHES: usize = 3;

#[derive(Clone, Copy, Default)]
struct Tally {
    seconds: f64,
    prompt_seconds: f64,
    passes: f64,
    read_bytes: f64,
    /// The largest share of the KV in full pages that was on the disk.
    spilled_share: f64,
}

impl Tally {
    /// What a job comes to, if every so many more requests add what took `shorter` to this.
    fn extended(self, shorter: Self, times: f64) -> Self {
        let extend = |part: fn(Self) -> f64| part(self) + times * (part(self) - part(shorter));
        Self {
            seconds: extend(|it| it.seconds),
            prompt_seconds: extend(|it| it.prompt_seconds),
            passes: extend(|it| it.passes),
            read_bytes: extend(|it| it.read_bytes),
            ..self
        }
    }
}

/// Requests whose prompts ended at about the same time.
struct Cohort {
    requests: usize,
    generated: usize,
}

impl<B: Backend> Simulator<'_, B> {
    pub fn job(&self, workload: Workload, width: usize) -> JobEstimate {
        let (requests, some) = (workload.requests as usize, BATCHES * width);
        let run = |requests| self.run(requests, width, self.job.max_tokens);
        let all = match requests.checked_sub(2 * some) {
            Some(more) => run(2 * some).extended(run(some), more as f64 / some as f64),
            None => run(requests),
        };
        // What stays in memory is read once, by the first pass.
        let rows = self.prompt_rows(self.decoding(0, 0), width.min(requests).max(1), 0);
        let first = self.pass(&[self.prompts(rows, 0, 1)]);
        let on_device = first.gpu_memory.map_or(0, |memory| memory.weights);
        let resident = first.memory.pinned_weights + first.memory.cached_experts + on_device;
        let loading = first.with_reads(resident).seconds() - first.seconds();
        JobEstimate {
            workload,
            width,
            seconds: all.seconds + loading,
            prompt_seconds: all.prompt_seconds + loading,
            passes: all.passes as u64,
            read_bytes: (all.read_bytes as u64).saturating_add(resident),
            written_bytes: (requests as f64 * self.written_bytes(width, all.spilled_share)) as u64,
        }
    }

    pub fn prefill_seconds(&self, requests: usize) -> f64 {
        self.run(requests, requests, 1).seconds
    }

    /// The KV that a request spills, and saves in checkpoints. Each page is written once for each.
    fn written_bytes(&self, width: usize, spilled_share: f64) -> f64 {
        let (kv, length) = (&self.profile.costs.kv, self.job.prompt.len() + self.job.max_tokens);
        let own = kv.sealed_bytes(length).saturating_sub(kv.sealed_bytes(self.shared_tokens));
        let again = Load { sequences: width, rows_each: length, context: 0, logits_each: 0 };
        let seconds = self.trial.seconds(&[again]).0 / width as f64;
        let is_saved = self.profile.costs.stores_prefixes
            && seconds >= f64::from(self.settings.checkpoint_seconds);
        own as f64 * (spilled_share + f64::from(is_saved))
    }

    /// So many rows of prompts in each of so many passes, after so many tokens of the first.
    fn prompts(&self, rows: usize, done: usize, passes: usize) -> Load {
        let (length, shared) = (self.job.prompt.len(), self.shared_tokens);
        if rows < length - done {
            let context = (done + passes * rows / 2).min(length);
            return Load { sequences: 1, rows_each: rows, context, logits_each: 0 };
        }
        let sequences = 1 + (rows - (length - done)) / (length - shared);
        let rows_each = rows / sequences;
        Load { sequences, rows_each, context: length.saturating_sub(rows_each / 2), logits_each: 1 }
    }

    /// A prompt's last pass gives the first token of its answer.
    fn run(&self, mut waiting: usize, width: usize, answer: usize) -> Tally {
        let (length, own) = (self.job.prompt.len(), self.job.prompt.len() - self.shared_tokens);
        let (mut cohorts, mut tally) = (VecDeque::<Cohort>::new(), Tally::default());
        // Of the first prompt that waits. The very first computes the shared prefix.
        let mut done = 0;
        while waiting > 0 || !cohorts.is_empty() {
            let running: usize = cohorts.iter().map(|it| it.requests).sum();
            let generated: usize = cohorts.iter().map(|it| it.requests * it.generated).sum();
            let mut decoding = self.decoding(running, length + generated / running.max(1));
            let mut passes = match cohorts.front() {
                Some(oldest) => (answer - oldest.generated).min(answer.div_ceil(STEPS)),
                None => usize::MAX,
            };
            let (prompts, mut rows, mut ended) = (waiting.min(width - running), 0, 0);
            if prompts > 0 {
                let sharing = if done < self.shared_tokens { 1 } else { prompts };
                rows = self.prompt_rows(decoding, sharing, done);
                let left = length - done + (sharing - 1) * own;
                let step = (prompts * own / STEPS).min(left) / rows;
                passes = passes.min(step).max(1);
                ended = (done + passes * rows).checked_sub(length).map_or(0, |more| 1 + more / own);
            }
            decoding.context += passes / 2;
            let prefill = (rows > 0).then(|| self.prompts(rows, done, passes));
            let loads =
                Vec::from_iter(prefill.into_iter().chain((running > 0).then_some(decoding)));
            self.add(&mut tally, &self.pass(&loads), (prefill, decoding), passes);

            (waiting, done) = (waiting - ended, done + passes * rows - ended * own);
            cohorts.iter_mut().for_each(|cohort| cohort.generated += passes);
            if ended > 0 {
                cohorts.push_back(Cohort { requests: ended, generated: 1 + (passes - 1) / 2 });
            }
            cohorts.retain(|cohort| cohort.generated < answer);
        }
        tally
    }

    fn add(&self, tally: &mut Tally, pass: &Pass, loads: (Option<Load>, Load), passes: usize) {
        let ((prefill, decoding), times) = (loads, passes as f64);
        let prefill_seconds = prefill.map_or(0.0, |load| self.trial.seconds(&[load]).0);
        tally.seconds += times * pass.seconds();
        tally.prompt_seconds += times * pass.seconds() * prefill_seconds / pass.compute_seconds;
        tally.passes += times;
        tally.read_bytes += times * pass.read_bytes() as f64;
        let sealed = |load: Load| {
            load.sequences as u64
                * self.profile.costs.kv.sealed_bytes(load.context + load.rows_each / 2)
        };
        let sealed = sealed(decoding) + prefill.map_or(0, sealed);
        let share = (pass.spilled_bytes as f64 / sealed.max(1) as f64).min(1.0);
        tally.spilled_share = tally.spilled_share.max(share);
    }
}
