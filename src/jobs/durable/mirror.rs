//! A durable request behind an ordinary request handle, for callers that gather several of those.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Attachment, DurableRequests};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::{KIB, Reservation};
use queuellm_engine::{Event, EventSender, Failure, RequestHandle, Scored};

/// How often the phase is copied, and a handle that has been dropped is noticed.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Memory for the output is reserved this far ahead, and covers the channel and the task at first.
const STEP_BYTES: u64 = 16 * KIB;
const EVENT_TOKENS: usize = 512;

impl Attachment {
    /// A handle that gives the journal's events, from the first. Dropping it leaves the request running.
    pub async fn into_handle(mut self) -> Result<RequestHandle, ApiError> {
        let owner = Arc::clone(&self.owner);
        // The prompt is read into a list, and copied into the handle.
        let prompt_bytes = 8 * u64::from(self.summary.opening.prompt_tokens);
        let memory = owner.reserve(STEP_BYTES + prompt_bytes).await?;
        let (resolved, prompt) = (self.summary.opening.resolved.clone(), self.prompt().await?);
        let (sender, handle) = owner.engine.mirror(&prompt, resolved);
        sender.pay_with(memory);
        tokio::spawn(async move {
            if let Err(error) = self.copy_events(&sender).await {
                sender.fail(Failure::Mirrored(error));
            }
        });
        Ok(handle)
    }

    async fn copy_events(&mut self, sender: &EventSender) -> Result<(), ApiError> {
        let mut credit = 0;
        while !sender.is_abandoned() {
            let Some(event) = self.next(Instant::now() + LOOK_EVERY, |_| EVENT_TOKENS).await?
            else {
                self.progress().inspect(|progress| sender.set_phase(progress.phase));
                continue;
            };
            let bytes = held_bytes(&event);
            if bytes > credit {
                sender.pay_with(self.owner.reserve(bytes + STEP_BYTES).await?);
                credit += bytes + STEP_BYTES;
            }
            credit -= bytes;
            let is_last = matches!(event, Event::Finished(_));
            sender.post(event);
            if is_last {
                break;
            }
        }
        Ok(())
    }
}

impl DurableRequests {
    async fn reserve(&self, bytes: u64) -> Result<Reservation, ApiError> {
        let ledger = Arc::clone(self.engine.ledger());
        let reserved = self.reserving.run(move || ledger.reserve_soon(bytes)).await?;
        reserved.map_err(|lack| Kind::Busy.error(format_args!("no memory for the answer: {lack}")))
    }
}

/// What an event adds to an answer that is held whole, in buffers that grow by doubling.
fn held_bytes(event: &Event) -> u64 {
    let scores = |scores: &[Scored]| -> usize {
        scores.iter().map(|it| size_of::<Scored>() + 16 + size_of_val(&it.top[..])).sum()
    };
    let bytes = match event {
        Event::PromptScores { scores: own, .. } => scores(own),
        Event::Delta(delta) => {
            let texts = delta.text.len() + delta.reasoning.len();
            let calls = delta.tool_calls.iter().map(|it| size_of_val(it) + it.text_bytes());
            size_of_val(&delta.tokens[..]) + calls.sum::<usize>() + texts + scores(&delta.logprobs)
        }
        Event::Finished(_) | Event::Failed(_) => 0,
    };
    2 * bytes as u64
}
