//! What a pass of like requests takes, by the engine's own scheduler and the trials' timings.

use super::contention::Contention;
use super::trial::{Load, Trial};
use super::{DeviceDivision, Division, Speed};
use crate::EngineSettings;
use crate::cost_model::CostModel;
use crate::costs::RequestCosts;
use crate::profile::MemoryProfile;
use crate::scheduler::{
    BatchTotals, Candidate, KvState, PassTimes, Policy, SequenceState, Snapshot, WorkspaceCosts,
    largest,
};
use crate::validate::Job;
use crate::worker::SMALLEST;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_cache::Usage;
use queuellm_io::{ExpertTraffic, Forecast, Routing};
use queuellm_models::Capacity;

pub struct Simulator<'a, B: Backend> {
    pub profile: &'a MemoryProfile<B>,
    pub settings: &'a EngineSettings,
    pub trial: Trial,
    pub contention: Contention,
    /// What every request is like.
    pub job: Job,
    /// The whole pages at the start of its prompt that it takes from another request, in tokens.
    pub shared_tokens: usize,
    pub policy: Policy,
    /// As in [`Snapshot`].
    pub weight_bytes: u64,
    pub experts: ExpertTraffic,
    /// What is set aside for a draft.
    pub draft_bytes: u64,
    pub routing: Option<&'a Routing>,
}

/// One pass.
#[derive(Clone, Copy)]
pub struct Pass {
    pub memory: Division,
    pub gpu_memory: Option<DeviceDivision>,
    pub spilled_bytes: u64,
    /// What it reads whatever its rows, and what they add.
    steady_bytes: u64,
    expert_bytes: u64,
    pub compute_seconds: f64,
    experts: ExpertTraffic,
    contention: Contention,
}

impl Pass {
    pub fn with_reads(self, bytes: u64) -> Self {
        Self { steady_bytes: self.steady_bytes + bytes, ..self }
    }

    pub fn seconds(&self) -> f64 {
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

    pub fn read_bytes(&self) -> u64 {
        self.steady_bytes + self.expert_bytes
    }
}

impl<B: Backend> Simulator<'_, B> {
    /// How many of so many requests admission lets share a pass.
    pub fn batch_size(&self, requests: u64) -> usize {
        let (costs, length) = (&self.profile.costs, self.job.prompt.len());
        let requests = requests.min(u64::from(u32::MAX)) as usize;
        let alone = self.pass(&[self.decoding(1, length)]);
        let compute = |rows| self.trial.seconds(&[self.decoding(rows, length)]).0;
        let cost_model = CostModel::reading_at(self.contention.read_rate, alone.experts);
        let total =
            |rows| cost_model.overlap(compute(rows), alone.steady_bytes, alone.experts.bytes(rows));
        let width = self.policy.width(requests, &PassTimes { compute: &compute, total: &total });
        let next = Candidate {
            length,
            final_slots: RequestCosts::kv_slots(&self.job),
            shared_pages: self.shared_tokens / PAGE_SLOTS,
            host_bytes: self.request_bytes(),
            least_kv_bytes: costs.least_kv(&self.job),
        };
        largest(1, requests.min(self.policy.max_batch), |size| {
            let (others, mut totals) =
                (self.snapshot(size - 1, length, self.shared_tokens), BatchTotals::default());
            others.running.iter().for_each(|sequence| totals.add(&costs.kv, sequence));
            // Those that outgrow the quota are preempted in turn, which gains nothing over fewer of them.
            let all_kv = self.kv_bytes(size, next.final_slots);
            let stay = all_kv <= others.usable_bytes().saturating_add(costs.spill_quota);
            others.is_worth_admitting(&totals, width, &next)
                && others.has_memory_for(&totals, &next)
                && stay
        })
    }

    /// What so many sequences hold of one copy of their shared prefix, and otherwise would.
    fn saved_by_sharing(&self, sequences: usize, length: usize) -> u64 {
        let pages = self.shared_tokens.min(length) / PAGE_SLOTS;
        (sequences.saturating_sub(1) * pages) as u64 * self.profile.costs.kv.full_page_bytes()
    }

    fn kv_bytes(&self, sequences: usize, slots: usize) -> u64 {
        sequences as u64 * self.profile.costs.kv.bytes(slots)
            - self.saved_by_sharing(sequences, slots)
    }

    /// The engine with so many sequences of one length, of which so many tokens are computed.
    fn snapshot(&self, sequences: usize, length: usize, computed: usize) -> Snapshot<'_> {
        let MemoryProfile { costs, budget, device, .. } = self.profile;
        let sequence = SequenceState {
            length,
            computed,
            final_slots: RequestCosts::kv_slots(&self.job),
            is_decoding: computed >= self.job.prompt.len(),
            is_scoring: false,
        };
        let (free_bytes, layout) = (self.free_bytes(sequences), &costs.kv);
        let sealed = sequences as u64 * layout.sealed_bytes(computed)
            - self.saved_by_sharing(sequences, computed);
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
            weight_bytes: self.weight_bytes,
            experts: self.experts,
            draft_held_bytes: 0,
            draft_wanted_bytes: 0,
        }
    }

    pub fn speed(&self, requests: usize) -> Speed {
        let (prompt_tokens, output_tokens) = (self.job.prompt.len(), self.job.max_tokens);
        let pass = self.pass(&[self.decoding(requests, prompt_tokens + output_tokens / 2)]);
        Speed {
            requests,
            prompt_tokens,
            output_tokens,
            prompt_tokens_per_second: (requests * prompt_tokens) as f64
                / self.prefill_seconds(requests),
            output_tokens_per_second: requests as f64 / pass.seconds(),
            read_bytes_per_token: pass.read_bytes() / requests as u64,
            compute_seconds: pass.compute_seconds,
            read_seconds: pass.read_seconds(),
            memory: pass.memory,
            gpu_memory: pass.gpu_memory,
            spilled_bytes: pass.spilled_bytes,
        }
    }

    pub fn decoding(&self, sequences: usize, context: usize) -> Load {
        Load { sequences, rows_each: 1, context, logits_each: 1 }
    }

    /// The rows that the scheduler gives to so many prompts, of the first of which so many tokens are done.
    pub fn prompt_rows(&self, decoding: Load, prompts: usize, done: usize) -> usize {
        let length = self.job.prompt.len();
        let least = self.pass(&[Load { sequences: decoding.sequences.max(1), ..decoding }]);
        let rows = self.policy.prompt_rows(decoding.sequences, |rows_each| {
            let load = Load { sequences: 1, rows_each, context: done, logits_each: 0 };
            let (compute_seconds, _) = self.trial.seconds(&[load]);
            Pass { compute_seconds, expert_bytes: least.experts.absent_bytes as u64, ..least }
                .seconds()
        });
        let mut snapshot =
            self.snapshot(decoding.sequences, decoding.context + 1, decoding.context);
        let own = (length - self.shared_tokens).max(1);
        let first = self.snapshot(1, length, done);
        let others = self.snapshot(prompts.min(rows / own + 1) - 1, length, self.shared_tokens);
        if decoding.sequences == 0 {
            snapshot.kv = first.kv;
        }
        snapshot.running.extend(first.running.into_iter().chain(others.running));
        snapshot.share_rows(rows)[decoding.sequences..].iter().sum()
    }

    pub fn pass(&self, loads: &[Load]) -> Pass {
        let MemoryProfile { costs, budget, fixed, target, device, .. } = self.profile;
        let (sequences, capacity) =
            (loads.iter().map(|it| it.sequences).sum(), Load::capacity(loads));
        let slots = |load: &Load| load.context + load.rows_each.div_ceil(2);
        let longest = loads.iter().map(slots).fold(0, usize::max);
        let (count, activations) = (sequences as u64, self.bytes(capacity));
        let all_kv =
            loads.iter().map(|load| self.kv_bytes(load.sequences, slots(load))).sum::<u64>();
        let usable =
            self.snapshot(sequences, longest, self.shared_tokens.min(longest)).usable_bytes();
        let kv =
            all_kv.min(usable.saturating_sub(activations).max(count * costs.kv.least_open_bytes()));
        let left = self.free_bytes(sequences).saturating_sub(activations + kv);
        let (on_host, host_kv, device_room) = match device {
            Some(_) => (target.host_bytes(capacity.union(SMALLEST)), 0, left),
            None => (activations, kv, 0),
        };
        let spare = self.host_bytes(sequences).saturating_sub(on_host + host_kv);
        let forecast = Forecast::new(
            &target.plan,
            spare.saturating_add(device_room),
            self.settings.read_ahead,
            target.plan.is_wide(capacity.rows),
        )
        .with_routing(self.routing);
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
            draft: self.draft_bytes,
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
        let (compute_seconds, routed_seconds) = self.trial.seconds(loads);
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
            expert_bytes: expert_bytes(capacity.rows),
            compute_seconds,
            experts,
            contention: self.contention,
        }
    }

    /// Whether the workspace for these rows fits beside the KV that cannot spill.
    pub fn has_memory_for(&self, load: Load) -> bool {
        let open = load.sequences as u64 * self.profile.costs.kv.least_open_bytes();
        self.bytes(Load::capacity(&[load])) + open <= self.free_bytes(load.sequences)
    }

    /// What a request holds beside its KV.
    fn request_bytes(&self) -> u64 {
        let (costs, job) = (&self.profile.costs, &self.job);
        costs.queued(job) + costs.running(job) + costs.output(job)
    }

    /// What the budget has for passes and weights, beside so many requests.
    fn host_bytes(&self, requests: usize) -> u64 {
        let MemoryProfile { costs, budget, fixed, .. } = self.profile;
        let fixed = costs.fixed - fixed.scratch - fixed.draft + self.draft_bytes;
        budget.saturating_sub(fixed + requests as u64 * self.request_bytes())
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
