//! A file of requests in OpenAI's batch format, answered into a file of records that a rerun completes.
//!
//! [`Batch::open`] reads the whole input and compares the output with it, so that whatever can be
//! refused is refused before anything is written. What is known about each line is kept on disk, in
//! `index`, and so is the `order` of the lines. A [`Runner`] then owns the output and the journals,
//! and its caller steps it.
//!
//! A table's `rows` become such lines, and a [`TableOutput`] is written from their records.

mod backlog;
mod backup;
mod host;
mod index;
mod input;
mod journals;
mod line;
mod order;
mod output;
mod record;
mod resume;
mod rows;
mod runner;
mod scan;
mod scope;
mod sorter;
mod source;
mod split;
pub(crate) mod spool;
pub(crate) mod storage;
mod tally;
mod wakeups;
mod workload;
mod writes;

use std::path::Path;
use std::sync::Arc;

pub use self::host::{Admit, Host};
use self::input::Input;
use self::journals::{Folder, Journals};
pub use self::line::Defaults;
pub use self::output::{Destination, is_stdout};
use self::resume::ExistingOutput;
use self::rows::TableTarget;
pub use self::rows::{RowOptions, TableOutput};
pub use self::runner::{Runner, State};
use self::scan::ScannedInput;
pub use self::scope::{Scope, Shard};
pub use self::source::Options;
use self::source::Source;
pub use self::split::{Totals, split};
pub use self::tally::Tally;
pub use self::workload::workload;
pub use self::writes::FileWrites;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_engine::{Engine, Limits, LoadedGrammar};
use queuellm_text::date::Date;

/// File buffers, and the record that is being written.
const BUFFER_BYTES: u64 = MIB;

/// A batch that has been checked, and needs no engine yet.
pub struct Batch {
    pub scanned: ScannedInput,
    pub existing: ExistingOutput,
    /// What chat templates must take for today, if that was given or an earlier run has fixed it.
    pub date: Option<Date>,
}

impl Batch {
    /// For lines in OpenAI's format, and their records. With no `input`, it reads standard input. The
    /// output is locked, and not yet changed.
    pub fn open(
        input: Option<&Path>,
        output: &Path,
        defaults: Defaults,
        budget: u64,
        date: Option<Date>,
    ) -> Result<(Self, Destination)> {
        let destination = Destination::open(output, input)?;
        let folder = destination.folder();
        let input = Input::open(input, scan::line_limit(budget), &folder)?;
        let scanned = ScannedInput::of_lines(input, defaults, Scope::default(), &folder)?;
        Ok((Self::compare(scanned, &destination, date)?, destination))
    }

    /// As [`Batch::open`], but either file may be a table. The destination is then for the records
    /// from which the table is written.
    pub fn open_any(
        input: Option<&Path>,
        output: &Path,
        options: Options,
        budget: u64,
        date: Option<Date>,
    ) -> Result<(Self, Destination, Option<TableOutput>)> {
        let destination = Destination::open(output, input)?;
        let folder = destination.folder();
        let source = Source::open(input, options, budget, &folder)?;
        let Some(format) = source.output_format(output)? else {
            let (scanned, _) = source.scan(false)?;
            return Ok((Self::compare(scanned, &destination, date)?, destination, None));
        };
        let target = TableTarget::new(destination, format)?;
        let records = Destination::open(&target.records(), input)?;
        let (mut scanned, rows) = source.scan(true)?;
        let table = rows.map(|rows| TableOutput::new(target, rows, &mut scanned.notes));
        let batch = Self::compare(scanned, &records, date)?;
        // A trial of a few rows must not take the place of a night's table.
        if batch.existing.other_answers > 0 {
            table.iter().for_each(TableOutput::keep_if_larger);
        }
        Ok((batch, records, table))
    }

    fn compare(scanned: ScannedInput, output: &Destination, date: Option<Date>) -> Result<Self> {
        let existing = output.examine(&scanned)?;
        let date = existing.date(date)?.or_else(|| Folder::beside(output.path()?).date());
        Ok(Self { scanned, existing, date })
    }

    /// The longest line that is read under this budget.
    pub fn line_limit(budget: u64) -> u64 {
        scan::line_limit(budget) as u64
    }

    /// What a runner takes beside what it reserves from the engine's ledger.
    pub fn memory_bytes(&self) -> u64 {
        BUFFER_BYTES + self.scanned.parsing_bytes
    }

    /// Readies the output for more records. `grammar` is for the lines that have none of their own.
    pub fn start<'a>(
        &'a self,
        destination: Destination,
        engine: &'a Engine,
        limits: Limits,
        grammar: Option<Arc<LoadedGrammar>>,
    ) -> Result<Runner<'a>> {
        let folder = destination.path().map(Folder::beside);
        let output = destination.begin(&self.scanned, &self.existing)?;
        let journals = folder.map(|folder| Journals::open(folder, engine));
        let (lines, tally) = (self.scanned.unanswered(), Tally::new(&self.scanned, &self.existing));
        Ok(Runner::new(engine, limits, Box::new(lines.fuse()), grammar, (output, journals), tally))
    }
}
