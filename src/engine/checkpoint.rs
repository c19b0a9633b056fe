//! Writes durable requests' KV to the disk, so that resuming one computes only its tail.

use super::sequence::Sequence;
use super::worker::Worker;
use queuellm_backend::{Backend, PAGE_SLOTS};

impl<B: Backend> Worker<B> {
    /// Saves what would be slow to compute again. So quick work never wears the disk.
    pub fn checkpoint(&mut self) {
        let worth = f64::from(self.settings.checkpoint_seconds);
        for sequence in self.running.iter_mut().filter(|sequence| sequence.job.durable) {
            let unsaved = sequence.kv.unsaved_tokens();
            let is_due = |rows| self.pace.prompt_seconds(rows, 0) >= worth;
            if unsaved >= PAGE_SLOTS && is_due(unsaved) {
                sequence.kv.checkpoint(&sequence.tokens);
            }
        }
    }
}

impl<B: Backend> Sequence<B> {
    pub fn discard_checkpoints(&mut self) {
        if self.was_resumed || self.kv.has_checkpointed() {
            self.kv.discard_checkpoints(&self.tokens);
        }
    }
}
