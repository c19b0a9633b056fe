//! Reserves memory for open-ended answers as they grow. Reserving for the whole context at admission
//! would leave room for only a few of them in a pass.

use super::Failure;
use super::validate::RESERVED_TOKENS;
use super::worker::Worker;
use queuellm_backend::Backend;
use queuellm_base::memory::Bytes;

impl<B: Backend> Worker<B> {
    /// Gives every running request memory for at least one more token. Where there is none, the
    /// youngest are preempted, and in the end fail.
    pub fn extend_outputs(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get(index) {
            let (job, generated) = (&sequence.job, sequence.generated());
            let left = job.reserved_tokens - generated;
            // Extending early keeps draft trees at their full depth.
            let is_due = job.reserved_tokens < job.max_tokens && left < RESERVED_TOKENS / 2;
            if !is_due || self.extend(index) || left > 0 {
                index += 1;
                continue;
            }
            self.give_up_extras();
            if self.extend(index) {
                index += 1;
            } else if self.running.len() > 1 {
                self.set_aside_youngest();
            } else {
                let budget = Bytes(self.shared.ledger.limit());
                let cause = format!("the answer has outgrown the {budget} memory budget");
                match self.parked.pop() {
                    Some(youngest) => youngest.sequence.outbox.fail(Failure::Memory(cause)),
                    None => self.retire([Some(Err(Failure::Memory(cause)))]),
                }
            }
        }
    }

    /// False, with no change, if there is no memory.
    fn extend(&mut self, index: usize) -> bool {
        let (costs, ledger) = (&self.shared.costs, &self.shared.ledger);
        let sequence = &mut self.running[index];
        let (generated, job) = (sequence.generated(), &mut sequence.job);
        let wanted = job.max_tokens.min(generated + RESERVED_TOKENS);
        let before = (costs.running(job), std::mem::replace(&mut job.reserved_tokens, wanted));
        let own = costs.running(job) - before.0;
        let output =
            costs.queued(job) + costs.output_after(job, generated, sequence.output.text_bytes);
        let output = output.saturating_sub(sequence.outbox.reserved_bytes());
        if self.shared.device.is_none() {
            self.pool.borrow_mut().make_room(0, own + output);
        }
        let Ok((own, output)) =
            ledger.reserve(own).and_then(|own| Ok((own, ledger.reserve(output)?)))
        else {
            job.reserved_tokens = before.1;
            return false;
        };
        sequence.memory.absorb(own);
        sequence.outbox.pay_with(output);
        true
    }
}
