//! Follows a wave of like requests through the engine's rules: they are admitted together, share the
//! rows of their prompts, and then decode side by side. A job is so many waves.

use super::contention::Contention;
use super::trial::{Load, Trial};
use super::{DeviceDivision, Division, JobEstimate, Speed, Workload};
use crate::admission::{CROWD_HEADROOM_SHARE, is_worth_spilling, seats_beside};
use crate::costs::RequestCosts;
use crate::pace::Pace;
use crate::scheduler::{self, Demand};
use crate::scratch::SMALLEST;
use crate::survey::Survey;
use crate::validate::Job;
use crate::{EngineSettings, room};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_io::{ExpertTraffic, Forecast};
use queuellm_models::Capacity;

/// Passes grow dearer with the context, so each phase is added up in this many stretches.
const STRETCHES: usize = 16;

pub struct Simulator<'a, B: Backend> {
    pub survey: &'a Survey<B>,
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
        Pace::reading_at(rate, self.experts).overlap(compute, self.steady_bytes, self.expert_bytes)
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
    pub fn crowd(&self, requests: u64) -> usize {
        let Survey { costs, budget, target, .. } = self.survey;
        let (stack, whole) =
            (costs.kv.stack_bytes(), costs.kv.bytes(RequestCosts::kv_slots(&self.job)));
        let prompt = costs.kv.bytes(self.job.prompt.len() + PAGE_SLOTS);
        let most = requests.min(self.settings.limits.max_batch as u64) as usize;
        scheduler::largest(1, most, |crowd| {
            let (riders, count) = (crowd - 1, crowd as u64);
            let memory = self
                .flexible_bytes(crowd)
                .saturating_sub(self.workspace_bytes(seats_beside(riders)));
            let has_seat = (count * stack).max(costs.least_kv(&self.job))
                + self.unless_on_device(budget / CROWD_HEADROOM_SHARE)
                <= memory;
            // Riders that outgrow the quota take turns, which gains nothing over fewer of them.
            let has_room = count * whole.max(prompt) <= memory.saturating_add(costs.spill_quota)
                && 2 * riders as u64 * stack < memory;
            let spills_well =
                has_room && is_worth_spilling(riders, whole, target.plan.cycle_bytes());
            has_seat && (count * whole <= memory || spills_well)
        })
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

    pub fn job(&self, workload: Workload, crowd: usize) -> JobEstimate {
        let (mut prompts, mut all) = (Tally::default(), Tally::default());
        let (full, rest) = (workload.requests / crowd as u64, workload.requests % crowd as u64);
        for (size, waves) in
            [(crowd, full), (rest as usize, 1)].into_iter().filter(|wave| wave.0 > 0)
        {
            prompts.absorb(self.prompts(size), waves as f64);
            all.absorb(self.outputs(size), waves as f64);
        }
        all.absorb(prompts, 1.0);
        // What stays in memory is read once, by the first pass.
        let first = self.pass(self.prompt_load(crowd, 0));
        let on_device = first.gpu_memory.map_or(0, |memory| memory.weights);
        let kept = first.memory.pinned_weights + first.memory.cached_experts + on_device;
        let loading =
            Pass { steady_bytes: first.steady_bytes + kept, ..first }.seconds() - first.seconds();
        JobEstimate {
            workload,
            seconds: all.seconds + loading,
            prompt_seconds: prompts.seconds + loading,
            passes: all.passes as u64,
            read_bytes: (all.read_bytes as u64).saturating_add(kept),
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
        let (kv, pending) = (self.survey.costs.kv, self.job.prompt.len() - done);
        let (usable, overflows) = self.usable_bytes(sequences, self.job.prompt.len());
        let beside_kv = usable.saturating_sub(sequences as u64 * kv.bytes(done));
        let room = beside_kv.max(room::pass_share(usable, overflows));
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
        let fits = |needed, stacks| {
            self.workspace_bytes(needed) + stacks as u64 * kv.stack_bytes() <= room
        };
        let demand = Demand { pending, filled: done % PAGE_SLOTS, decoding: false, scoring: false };
        let rows_each = scheduler::share_rows(
            &vec![demand; sequences],
            self.settings.prefill_chunk,
            seconds,
            fits,
        )[0];
        Load {
            sequences,
            rows_each,
            context: done + rows_each / 2,
            wants_logits: rows_each == pending,
        }
    }

    fn pass(&self, load: Load) -> Pass {
        let Survey { costs, budget, fixed, target, device, .. } = self.survey;
        let (count, slots) = (load.sequences as u64, load.context + load.rows_each.div_ceil(2));
        let activations = self.workspace_bytes(load.capacity());
        let all_kv = count * costs.kv.bytes(slots);
        let for_kv = self.usable_bytes(load.sequences, slots).0.saturating_sub(activations);
        let kv = all_kv.min(for_kv.max(count * costs.kv.stack_bytes()));
        let seen = costs.kv.shape.window.map_or(all_kv, |window| count * costs.kv.bytes(window));
        let left = self.flexible_bytes(load.sequences).saturating_sub(activations + kv);
        let (on_host, host_kv, device_room) = match device {
            Some(_) => (target.widths.host_bytes(load.capacity().union(SMALLEST)), 0, left),
            None => (activations, kv, 0),
        };
        let spare = self.host_bytes(load.sequences).saturating_sub(on_host + host_kv);
        let forecast = Forecast::new(
            &target.plan,
            spare.saturating_add(device_room),
            self.settings.read_ahead,
        );
        // A device takes the trunk first.
        let device_pins = forecast.pinned_bytes.min(device_room);
        let device_experts = forecast.expert_cache_bytes.min(device_room - device_pins);
        let gpu_memory = device.as_ref().map(|_| DeviceDivision {
            activations,
            kv,
            weights: device_pins + device_experts,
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
            pinned_weights: forecast.pinned_bytes - device_pins,
            cached_experts: forecast.expert_cache_bytes - device_experts,
            unused: 0,
        };
        memory.unused = budget.saturating_sub(memory.parts().iter().map(|(_, bytes)| bytes).sum());

        let trunk_bytes = forecast.pass_bytes(0);
        let expert_bytes = |rows| forecast.pass_bytes(rows) - trunk_bytes;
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
            steady_bytes: trunk_bytes + (all_kv - kv).min(seen),
            expert_bytes: expert_bytes(load.capacity().rows),
            compute_seconds,
            experts,
            contention: self.contention,
        }
    }

    /// What a request holds beside its KV.
    fn request_bytes(&self) -> u64 {
        let (costs, job) = (self.survey.costs, &self.job);
        costs.queued(job) + costs.running(job) + costs.output(job)
    }

    fn workspace_bytes(&self, capacity: Capacity) -> u64 {
        self.survey.target.workspace_bytes(capacity.union(SMALLEST))
    }

    /// What the budget has for passes and weights, beside so many requests.
    fn host_bytes(&self, requests: usize) -> u64 {
        let Survey { costs, budget, fixed, .. } = self.survey;
        budget.saturating_sub(costs.fixed - fixed.scratch + requests as u64 * self.request_bytes())
    }

    /// What the workspace and KV could hold together.
    fn flexible_bytes(&self, requests: usize) -> u64 {
        let on_device = self.survey.device.as_ref().map(|device| device.working.limit());
        on_device.unwrap_or_else(|| self.host_bytes(requests))
    }

    /// Memory that the engine leaves for arrivals, which need none of a device's.
    fn unless_on_device(&self, bytes: u64) -> u64 {
        if self.survey.device.is_some() { 0 } else { bytes }
    }

    /// The same without the engine's headroom, and whether so many slots each outgrow memory.
    fn usable_bytes(&self, requests: usize, slots: usize) -> (u64, bool) {
        let flexible = self.flexible_bytes(requests);
        let overflows = requests as u64 * self.survey.costs.kv.bytes(slots) > flexible;
        let intake = self.unless_on_device(room::intake_bytes(self.survey.budget, requests));
        let headroom = intake + u64::from(overflows) * room::read_ahead_bytes(flexible);
        (flexible.saturating_sub(headroom), overflows)
    }
}
