//! Divides the memory of a device that has its own.

use std::sync::Arc;

use super::costs::Mebibytes;
use super::profile::TOKENS_TO_START;
use super::speculation::STEP;
use super::worker::SMALLEST;
use queuellm_backend::Backend;
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::memory::{Bytes, Ledger, Reservation};
use queuellm_models::ModelBuilder;

pub struct DevicePlan {
    /// The account in which the workspace and KV are planned. Resident weights borrow what they do not fill.
    pub working: Arc<Ledger>,
    /// What that leaves for KV beside the smallest workspace.
    pub kv_bytes: u64,
    /// Whether the draft's weights are on the device. Otherwise they cross the bus in each step.
    pub holds_draft: bool,
    /// What a GPU with no memory of its own takes of the host's, and the `--gpu-memory` that comes to.
    pub shared: Option<(u64, Mebibytes)>,
    _scratch: Reservation,
}

impl DevicePlan {
    /// None if the backend computes in the host's memory. A budget that does not hold a short request
    /// is refused, with the smallest one that does.
    pub fn new<B: Backend>(
        backend: &B,
        target: &ModelBuilder<B>,
        draft: Option<&ModelBuilder<B>>,
        spill_quota: u64,
    ) -> Result<Option<Self>> {
        let Some(memory) = backend.device_memory() else { return Ok(None) };
        let tokens = TOKENS_TO_START.min(target.config.context);
        let least_kv = target.kv.least_resident_bytes(tokens, 0, spill_quota);
        let drafting = draft.map_or(0, |draft| draft.vector_bytes() + draft.workspace_bytes(STEP));
        let fixed = memory.scratch_bytes + target.vector_bytes() + drafting;
        let (limit, workspace) = (memory.ledger.limit(), target.workspace_bytes(SMALLEST));
        let Some(free) = limit.checked_sub(fixed + workspace + least_kv) else {
            return Err(bad_input!(
                "{} of GPU memory is too small for this model; the smallest --gpu-memory that works is {}",
                Bytes(limit),
                Mebibytes::holding(fixed + workspace + least_kv),
            ));
        };
        let draft_bytes =
            draft.map(ModelBuilder::device_bytes).filter(|&bytes| bytes <= free / 3 * 2);
        let working = limit - fixed - draft_bytes.unwrap_or(0);
        let scratch = memory.ledger.reserve(memory.scratch_bytes);
        Ok(Some(Self {
            working: Ledger::new(working),
            kv_bytes: working - workspace,
            holds_draft: draft_bytes.is_some(),
            shared: (memory.host_bytes > 0).then(|| (memory.host_bytes, Mebibytes::holding(limit))),
            _scratch: scratch
                .map_err(|shortfall| failed!("cannot start on the GPU: {shortfall}"))?,
        }))
    }
}
