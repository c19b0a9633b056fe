//! Follows a wave of like requests through the engine's scheduler: they are admitted together, share the
//! rows of their prompts, and then decode side by side. A job is so many waves.

use super::contention::Contention;
use super::trial::{Load, Trial};
use super::{DeviceDivision, Division, JobEstimate, Speed, Workload};
use crate::EngineSettings;
use crate::cost_model::CostModel;
use crate::costs::RequestCosts;
use crate::profile::MemoryProfile;
use crate::scheduler::{Candidate, KvState, SequenceState, Snapshot, WorkspaceCosts, largest};
use crate::validate::Job;
use crate::worker::SMALLEST;
use queuellm_backend::Backend;
use queuellm_cache::Usage;
use queuellm_io::{ExpertTraffic, Forecast};
use queuellm_models::Capacity;

/// Passes grow dearer with the context, so each phase is added up in this many stretches.
const STRETCHES: usize = 16;

pub struct Simulator<'a, B: Backend> {
    pub profile: &'a MemoryProfile<B>,
    pub settings: &'a EngineSettings,
    pub trial: Trial,
    pub contention: Contention,
    /// What every request is like.
    pub job: Job,
}

/// One pass.
#[derive(Clone, Copy)]
struct Pass {
    memory: Division,
    gpu_memory: Option<DeviceDivision>,
    spilled_bytes: u64,
    /// What it reads whatever its rows, and what they add.
    steady_bytes: u64,
    expert_bytes: u64,
    compute_seconds: f64,
    experts: ExpertTraffic,
    contention: Contention,
}

impl Pass {
    fn seconds(&self) -> f64 {
        let read = self.read_seconds();
        let (compute, slowed) = self.contention.stretch(self.compute_seconds, read);
        let rate = self.contention.read_rate * if read > 0.0 { read / slowed } else { 1.0 };
        CostModel::reading_at(rate, self.experts).overlap(
            compute,
            self.steady_bytes,
            self.expert_bytes,
        )
    }

    fn read_seconds(&self) -> f64 {
        self.read_bytes() as f64 / self.contention.read_rate
    }

    fn read_bytes(&self) -> u64 {
        self.steady_bytes + self.expert_bytes
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    seconds: f64,
    passes: f64,
    read_bytes: f64,
}

impl Tally {
    fn add(&mut self, pass: &Pass, times: usize) {
        let (seconds, read_bytes) = (pass.seconds(), pass.read_bytes() as f64);
        self.absorb(Self { seconds, passes: 1.0, read_bytes }, times as f64);
    }

    fn absorb(&mut self, other: Self, times: f64) {
        self.seconds += times * other.seconds;
        self.passes += times * other.passes;
        self.read_bytes += times * other.read_bytes;
    }
}

impl<B: Backend> Simulator<'_, B> {
    /// How many of so many requests admission lets share a pass.
    pub fn batch_size(&self, requests: u64) -> usize {
        let (costs, length) = (&self.profile.costs, self.job.prompt.len());
        let next = Candidate {
            shareable: &[],
            length,
            final_slots: RequestCosts::kv_slots(&self.job),
            score_width: 0,
            host_bytes: self.request_bytes(),
            least_kv_bytes: costs.least_kv(&self.job),
        };
        let most = requests.min(self.settings.limits.max_batch as u64) as usize;
        largest(1, most, |size| {
            let others = self.snapshot(size - 1, length, 0);
            // Those that outgrow the quota are preempted in turn, which gains nothing over fewer of them.
            let all_kv = size as u64 * costs.kv.bytes(next.final_slots);
            let stay = all_kv <= others.usable_bytes().saturating_add(costs.spill_quota);
            others.is_worth_admitting(&next) && others.has_memory_for(&next) && stay
        })
    }

    /// The engine with so many sequences of one length, of which so many tokens are computed.
    fn snapshot(&self, sequences: usize, length: usize, computed: usize) -> Snapshot<'_> {
        let MemoryProfile { costs, budget, target, device, .. } = self.profile;
        let sequence = SequenceState {
            shareable: &[],
            length,
            computed,
            final_slots: RequestCosts::kv_slots(&self.job),
            score_width: 0,
            is_decoding: false,
            is_scoring: false,
        };
        let (free_bytes, layout) = (self.free_bytes(sequences), &costs.kv);
        let sealed = sequences as u64 * layout.sealed_bytes(computed);
        let resident =
            sealed.min(free_bytes.saturating_sub(sequences as u64 * layout.state_bytes()));
        let streamed = sealed - resident;
        let spill_capacity = layout.freed_by_spilling(costs.spill_quota).saturating_sub(streamed);
        Snapshot {
            running: vec![sequence; sequences],
            max_batch: sequences,
            budget: *budget,
            free_bytes,
            is_on_device: device.is_some(),
            workspace: self,
            kv: KvState {
                layout,
                usage: Usage {
                    resident,
                    spillable: resident.min(spill_capacity),
                    streamed,
                    spill_capacity,
                },
                floor_bytes: costs.least_kv(&self.job),
                spilled_bytes: streamed,
            },
            weight_bytes: target.plan.cycle_bytes(),
            draft_held_bytes: 0,
            draft_wanted_bytes: 0,
        }
    }

    pub fn speed(&self, requests: usize) -> Speed {
        let (prompt_tokens, output_tokens) = (self.job.prompt.len(), self.job.max_tokens);
        let pass = self.decoding_pass(requests, prompt_tokens + output_tokens / 2);
        Speed {
            requests,
            prompt_tokens,
            output_tokens,
            prompt_tokens_per_second: (requests * prompt_tokens) as f64
                / self.prompts(requests).seconds,
            output_tokens_per_second: requests as f64 / pass.seconds(),
            read_bytes_per_token: pass.read_bytes() / requests as u64,
            compute_seconds: pass.compute_seconds,
            read_seconds: pass.read_seconds(),
            memory: pass.memory,
            gpu_memory: pass.gpu_memory,
            spilled_bytes: pass.spilled_bytes,
        }
    }

    pub fn job(&self, workload: Workload, batch_size: usize) -> JobEstimate {
        let (mut prompts, mut all) = (Tally::default(), Tally::default());
        let (full, rest) =
            (workload.requests / batch_size as u64, workload.requests % batch_size as u64);
        for (size, waves) in
            [(batch_size, full), (rest as usize, 1)].into_iter().filter(|wave| wave.0 > 0)
        {
            prompts.absorb(self.prompts(size), waves as f64);
            all.absorb(self.outputs(size), waves as f64);
        }
        all.absorb(prompts, 1.0);
        // What stays in memory is read once, by the first pass.
        let first = self.pass(self.prompt_load(batch_size, 0));
        let on_device = first.gpu_memory.map_or(0, |memory| memory.weights);
        let resident = first.memory.pinned_weights + first.memory.cached_experts + on_device;
        let loading = Pass { steady_bytes: first.steady_bytes + resident, ..first }.seconds()
            - first.seconds();
        JobEstimate {
            workload,
            seconds: all.seconds + loading,
            prompt_seconds: prompts.seconds + loading,
            passes: all.passes as u64,
            read_bytes: (all.read_bytes as u64).saturating_add(resident),
        }
    }

    fn prompts(&self, sequences: usize) -> Tally {
        let (length, mut done, mut tally) = (self.job.prompt.len(), 0, Tally::default());
        while done < length {
            let load = self.prompt_load(sequences, done);
            // The last pass is on its own, since it has fewer rows and wants logits.
            let passes = ((length - done - 1).min(length / STRETCHES) / load.rows_each).max(1);
            let context = done + passes * load.rows_each / 2;
            tally.add(&self.pass(Load { context, ..load }), passes);
            done += passes * load.rows_each;
        }
        tally
    }

    /// The prompt's last pass gives the first token.
    fn outputs(&self, sequences: usize) -> Tally {
        let (passes, mut tally) = (self.job.max_tokens.saturating_sub(1), Tally::default());
        for stretch in 0..STRETCHES {
            let [from, to] = [stretch, stretch + 1].map(|edge| passes * edge / STRETCHES);
            let context = self.job.prompt.len() + (from + to).div_ceil(2);
            tally.add(&self.decoding_pass(sequences, context), to - from);
        }
        tally
    }

    fn decoding_pass(&self, sequences: usize, context: usize) -> Pass {
        self.pass(Load { sequences, rows_each: 1, context, wants_logits: true })
    }

    /// What the scheduler gives prompts of which so many tokens are done.
    fn prompt_load(&self, sequences: usize, done: usize) -> Load {
        let length = self.job.prompt.len();
        let least = self.decoding_pass(sequences, done + 1);
        let seconds = |rows_each| {
            let (compute_seconds, _) = self.trial.seconds(Load {
                sequences: 1,
                rows_each,
                context: done,
                wants_logits: false,
            });
            Pass { compute_seconds, expert_bytes: least.experts.absent_bytes as u64, ..least }
                .seconds()
        };
        let snapshot = self.snapshot(sequences, length, done);
        let rows_each = snapshot.share_rows(self.settings.prefill_chunk, seconds)[0];
        Load {
            sequences,
            rows_each,
            context: done + rows_each / 2,
            wants_logits: rows_each == length - done,
        }
    }

    fn pass(&self, load: Load) -> Pass {
        let MemoryProfile { costs, budget, fixed, target, device, .. } = self.profile;
        let (count, slots) = (load.sequences as u64, load.context + load.rows_each.div_ceil(2));
        let activations = self.bytes(load.capacity());
        let all_kv = count * costs.kv.bytes(slots);
        let for_kv =
            self.snapshot(load.sequences, slots, 0).usable_bytes().saturating_sub(activations);
        let kv = all_kv.min(for_kv.max(count * costs.kv.least_open_bytes()));
        let left = self.free_bytes(load.sequences).saturating_sub(activations + kv);
        let (on_host, host_kv, device_room) = match device {
            Some(_) => (target.host_bytes(load.capacity().union(SMALLEST)), 0, left),
            None => (activations, kv, 0),
        };
        let spare = self.host_bytes(load.sequences).saturating_sub(on_host + host_kv);
        let forecast = Forecast::new(
            &target.plan,
            spare.saturating_add(device_room),
            self.settings.read_ahead,
        );
        // A device takes the dense weights first.
        let device_dense = forecast.resident_bytes.min(device_room);
        let device_experts = forecast.expert_cache_bytes.min(device_room - device_dense);
        let gpu_memory = device.as_ref().map(|_| DeviceDivision {
            activations,
            kv,
            weights: device_dense + device_experts,
        });
        let mut memory = Division {
            process: fixed.process,
            draft: fixed.draft,
            activations: on_host,
            requests: count * self.request_bytes(),
            kv: host_kv,
            read_buffers: fixed.weight_buffers
                + fixed.kv_buffers
                + forecast.read_ahead_bytes.min(spare),
            pinned_weights: forecast.resident_bytes - device_dense,
            cached_experts: forecast.expert_cache_bytes - device_experts,
            unused: 0,
        };
        memory.unused = budget.saturating_sub(memory.parts().iter().map(|(_, bytes)| bytes).sum());

        let dense_bytes = forecast.pass_bytes(0);
        let expert_bytes = |rows| forecast.pass_bytes(rows) - dense_bytes;
        let (compute_seconds, routed_seconds) = self.trial.seconds(load);
        let experts = ExpertTraffic {
            absent_bytes: expert_bytes(usize::MAX) as f64,
            row_bytes: expert_bytes(1) as f64,
            routed_share: routed_seconds / compute_seconds,
        };
        Pass {
            memory,
            gpu_memory,
            spilled_bytes: all_kv - kv,
            steady_bytes: dense_bytes + (all_kv - kv),
            expert_bytes: expert_bytes(load.capacity().rows),
            compute_seconds,
            experts,
            contention: self.contention,
        }
    }

    /// What a request holds beside its KV.
    fn request_bytes(&self) -> u64 {
        let (costs, job) = (&self.profile.costs, &self.job);
        costs.queued(job) + costs.running(job) + costs.output(job)
    }

    /// What the budget has for passes and weights, beside so many requests.
    fn host_bytes(&self, requests: usize) -> u64 {
        let MemoryProfile { costs, budget, fixed, .. } = self.profile;
        budget.saturating_sub(costs.fixed - fixed.scratch + requests as u64 * self.request_bytes())
    }

    /// What the workspace and KV could hold together.
    fn free_bytes(&self, requests: usize) -> u64 {
        let on_device = self.profile.device.as_ref().map(|device| device.working.limit());
        on_device.unwrap_or_else(|| self.host_bytes(requests))
    }
}

impl<B: Backend> WorkspaceCosts for Simulator<'_, B> {
    fn bytes(&self, capacity: Capacity) -> u64 {
        self.profile.target.workspace_bytes(capacity.union(SMALLEST))
    }

    /// The host's part of a device's workspace is not modelled as a limit.
    fn suits_host(&self, _: Capacity, _: u64) -> bool {
        true
    }
}
