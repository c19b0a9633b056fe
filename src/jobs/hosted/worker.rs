//! The thread that answers one batch.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::batches::{BatchObject, Claim, Counts, INPUT, RECORDS, Status};
use super::{Hosted, RUNNING_BATCHES};
use crate::batch::{Admit, Batch, Defaults, Host, Runner, State};
use queuellm_base::api_error::ApiError;
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_base::memory::{MIB, Reservation};
use queuellm_openai::CompletionRequest;

/// How often the counts are stored, and a cancellation is looked for.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The pause after a fault that may pass.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// How long an idle engine may lack the memory for reading an input.
const MEMORY_PATIENCE: Duration = Duration::from_secs(60);
const MOST_CRASHES: u32 = 5;
/// File buffers and the sort, while an input is checked.
const SCAN_BYTES: u64 = 3 * MIB;

impl Hosted {
    /// Returns when the batch has ended, or has to be claimed again.
    pub(super) fn work_on(&self, claim: Claim, admit: Arc<Admit>) {
        let Err(error) = self.advance(&claim, admit) else { return };
        let began = Instant::now();
        if !self.is_pausing.load(Relaxed) {
            tracing::warn!(folder = ?claim.folder, "a batch is interrupted, and will go on: {error}");
        }
        while !self.is_pausing.load(Relaxed) && began.elapsed() < RETRY_AFTER {
            std::thread::sleep(LOOK_EVERY);
        }
    }

    fn advance(&self, claim: &Claim, admit: Arc<Admit>) -> Result<()> {
        let mut batch = self.change(claim, |batch| match batch.queuellm.crashes {
            MOST_CRASHES.. => batch.give_up(
                "server_error",
                &format!(
                    "the server died {MOST_CRASHES} times while it ran, with no progress between"
                ),
            ),
            _ => batch.queuellm.crashes += 1,
        })?;
        if batch.status.has_lines_to_answer() {
            let outcome = self.answer(claim, &batch, admit);
            batch = self.change(claim, |batch| {
                batch.queuellm.crashes = batch.queuellm.crashes.saturating_sub(1);
                match &outcome {
                    Ok(true) if batch.status == Status::InProgress => {
                        batch.enter(Status::Finalizing)
                    }
                    // Once its input has been accepted, any error is the server's, and may pass.
                    Err(Error::Input(cause)) if batch.status == Status::Validating => {
                        let path = format!("{:?}", claim.folder.join(INPUT));
                        let cause = cause.replace(&path, &batch.input_file_id);
                        batch.give_up("invalid_file", &cause);
                    }
                    _ => {}
                }
            })?;
            if batch.status.has_lines_to_answer() {
                return outcome.map(drop);
            }
        }
        self.conclude(claim).map(drop).map_err(fault)
    }

    fn change(&self, claim: &Claim, change: impl FnOnce(&mut BatchObject)) -> Result<BatchObject> {
        self.update(claim.id, change).map_err(fault)
    }

    /// True if every line has a record.
    fn answer(&self, claim: &Claim, stored: &BatchObject, admit: Arc<Admit>) -> Result<bool> {
        let (engine, date) = (&*self.engine, stored.queuellm.date);
        let (input, budget) = (claim.folder.join(INPUT), engine.ledger().limit());
        let line =
            longest_line(&input).map_err(|error| failed!("cannot read {input:?}: {error}"))?;
        let line = line.min(Batch::line_limit(budget));
        let bytes = SCAN_BYTES + 2 * line + CompletionRequest::parsing_bytes(line);
        let Some(mut memory) = self.reserve(claim, bytes)? else { return Ok(false) };
        let defaults = Defaults {
            model: engine.info().name.clone(),
            max_tokens: stored.queuellm.default_max_tokens,
            has_loaded_grammars: true,
            ..Defaults::default()
        };
        let (batch, destination) =
            Batch::open(Some(&input), &claim.folder.join(RECORDS), defaults, budget, Some(date))?;
        memory.shrink(batch.memory_bytes());
        // As for a durable request, other numerics are no reason to lose the work so far.
        destination.check_model(&batch.existing, engine.info(), true)?;
        let mut runner = batch.start(destination, engine, self.settings.limits, None)?;
        let (slots, places) = (Arc::clone(&self.slots), self.settings.limits.queue_depth);
        let share = move || places / (RUNNING_BATCHES as usize - slots.available_permits()).max(1);
        runner.share_engine(Host::new(admit, stored.id.clone(), date, Box::new(share)));
        tracing::info!(batch = stored.id, done = runner.tally.recorded(), "a batch is running");
        let outcome = self.follow(claim, &mut runner);
        runner.end()?;
        outcome
    }

    fn follow(&self, claim: &Claim, runner: &mut Runner<'_>) -> Result<bool> {
        let (first_pass, mut look_due) = (self.engine.status().passes, Instant::now());
        let recorded_before = runner.tally.recorded();
        loop {
            if Instant::now() >= look_due {
                let tally = &runner.tally;
                let completed = tally.answered_before + tally.answered;
                let counts = Counts { total: tally.lines, completed, failed: tally.errors };
                // The second pass is the first that is sure to have begun after the batch did.
                let has_progress = tally.recorded() > recorded_before
                    || self.engine.status().passes >= first_pass + 2;
                if !self.report(claim, counts, has_progress)? {
                    return Ok(false);
                }
                look_due = Instant::now() + LOOK_EVERY;
            }
            if self.is_pausing.load(Relaxed) {
                return Ok(false);
            }
            if runner.step()? == State::Complete {
                return Ok(true);
            }
        }
    }

    /// Stores what has changed. False if the batch has been cancelled.
    fn report(&self, claim: &Claim, counts: Counts, has_progress: bool) -> Result<bool> {
        let mut batch = self.batches.read(claim.id).map_err(fault)?;
        let is_cleared = has_progress && batch.queuellm.crashes > 1;
        if batch.status == Status::Validating || batch.request_counts != counts || is_cleared {
            batch = self.change(claim, |batch| {
                batch.request_counts = counts;
                // This start stays counted, in case it ends in a crash.
                batch.queuellm.crashes = if is_cleared { 1 } else { batch.queuellm.crashes };
                if batch.status == Status::Validating {
                    batch.enter(Status::InProgress);
                }
            })?;
        }
        Ok(batch.status.has_lines_to_answer())
    }

    /// Waits for as long as requests hold the memory. `None` if the batch is paused or cancelled first.
    fn reserve(&self, claim: &Claim, bytes: u64) -> Result<Option<Reservation>> {
        let mut idle_since = Instant::now();
        while !self.is_pausing.load(Relaxed)
            && self.batches.read(claim.id).map_err(fault)?.status.has_lines_to_answer()
        {
            let shortfall = match self.engine.ledger().reserve_soon(bytes) {
                Ok(memory) => return Ok(Some(memory)),
                Err(shortfall) => shortfall,
            };
            let status = self.engine.status();
            if status.queued + status.running > 0 {
                idle_since = Instant::now();
            } else if idle_since.elapsed() >= MEMORY_PATIENCE {
                return Err(bad_input!("there is no memory to read its longest line: {shortfall}"));
            }
            // A waiter keeps new requests out, so they get their turn in between.
            std::thread::sleep(4 * LOOK_EVERY);
        }
        Ok(None)
    }
}

fn fault(error: ApiError) -> Error {
    Error::Failed(error.message)
}

/// No line is longer than this as UTF-8.
fn longest_line(path: &Path) -> io::Result<u64> {
    let file = File::open(path)?;
    let (size, mut text, mut longest) = (file.metadata()?.len(), BufReader::new(file), 0);
    // In UTF-16 a newline's byte may be half of any character.
    if text.fill_buf()?.iter().take(4).any(|byte| matches!(byte, 0 | 0xFE | 0xFF)) {
        return Ok(2 * size);
    }
    loop {
        match text.skip_until(b'\n')? {
            0 => return Ok(longest),
            length => longest = longest.max(length as u64),
        }
    }
}
