//! A file of requests in OpenAI's batch format, answered into a file of records that a rerun completes.
//!
//! [`Batch::open`] reads the whole input and compares the output with it, so that whatever can be
//! refused is refused before anything is written. What is known about each line is kept on disk, in
//! `index`. A [`Runner`] then owns the output and the journals, and its caller steps it.

mod backup;
mod entry;
mod index;
mod input;
mod job;
mod journals;
mod output;
mod record;
mod resume;
mod runner;
mod storage;
mod tally;
mod window;
mod workload;

use std::path::Path;
use std::sync::Arc;

pub use self::entry::Defaults;
use self::job::Job;
use self::journals::Journals;
pub use self::output::{Destination, is_stdout};
use self::resume::Held;
pub use self::runner::{Runner, State};
pub use self::tally::Tally;
use self::window::Window;
pub use self::workload::workload;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_engine::{Engine, Limits, LoadedGrammar};
use queuellm_text::date::Date;

/// File buffers, and the record that is being written.
const BUFFER_BYTES: u64 = MIB;

/// A batch that has been checked, and needs no engine yet.
pub struct Batch {
    pub job: Job,
    pub held: Held,
    /// What chat templates must take for today, if that was given or an earlier run has fixed it.
    pub date: Option<Date>,
    budget: u64,
}

impl Batch {
    /// With no `input`, it reads standard input. The output is locked, and not yet changed.
    pub fn open(
        input: Option<&Path>,
        output: &Path,
        defaults: Defaults,
        budget: u64,
        date: Option<Date>,
    ) -> Result<(Self, Destination)> {
        let destination = Destination::open(output, input)?;
        let job = Job::scan(input, defaults, budget, &destination.folder())?;
        let held = destination.examine(&job)?;
        let date = held.date(date)?.or_else(|| Journals::beside(destination.path()?).date());
        Ok((Self { job, held, date, budget }, destination))
    }

    /// What a runner takes beside what it reserves from the engine's ledger.
    pub fn memory_bytes(&self) -> u64 {
        BUFFER_BYTES + self.job.parsing_bytes + Window::limit_bytes(self.budget)
    }

    /// Readies the output for more records. `grammar` is for the lines that have none of their own.
    pub fn start<'a>(
        &'a self,
        destination: Destination,
        engine: &'a Engine,
        limits: Limits,
        grammar: Option<Arc<LoadedGrammar>>,
    ) -> Result<Runner<'a>> {
        let journals = destination.path().map(Journals::beside);
        let output = destination.begin(&self.job, &self.held)?;
        let (window, tally) =
            (Window::new(&self.job, self.budget), Tally::new(&self.job, &self.held));
        Ok(Runner::new(engine, limits, window, grammar, (output, journals), tally))
    }
}
