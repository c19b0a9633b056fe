//! Reads a bounded run of lines ahead, and gives them out with those that begin alike together.
//! The engine then computes what they share once.

use std::cmp::Ordering;

use super::line::ParsedLine;
use super::scan::ScannedInput;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_openai::CompletionRequest;

const MAX_LINES: usize = 2048;
const MAX_BYTES: u64 = 32 * MIB;
const BUDGET_SHARE: u64 = 64;
/// An entry, its custom_id and an error's message.
const ENTRY_BYTES: u64 = 2 * size_of::<ParsedLine>() as u64 + 1024;

pub struct Window<'a> {
    limit_bytes: u64,
    rest: Box<dyn Iterator<Item = Result<ParsedLine>> + 'a>,
    /// The next is the last.
    entries: Vec<ParsedLine>,
}

impl<'a> Window<'a> {
    /// The line that goes over this limit is still covered by the memory for parsing it.
    pub fn limit_bytes(budget: u64) -> u64 {
        MAX_BYTES.min(budget / BUDGET_SHARE)
    }

    pub fn new(scanned: &'a ScannedInput, budget: u64) -> Self {
        let limit_bytes = Self::limit_bytes(budget);
        Self { limit_bytes, rest: Box::new(scanned.unanswered().fuse()), entries: Vec::new() }
    }

    pub fn take(&mut self) -> Result<Option<ParsedLine>> {
        if self.entries.is_empty() {
            self.refill()?;
        }
        Ok(self.entries.pop())
    }

    pub fn put_back(&mut self, entry: ParsedLine) {
        self.entries.push(entry);
    }

    fn refill(&mut self) -> Result<()> {
        let mut bytes = 0;
        while bytes <= self.limit_bytes
            && self.entries.len() < MAX_LINES
            && let Some(entry) = self.rest.next().transpose()?
        {
            bytes +=
                ENTRY_BYTES + entry.completion.as_ref().map_or(0, CompletionRequest::memory_bytes);
            self.entries.push(entry);
        }
        self.entries.sort_unstable_by(|a, b| submission_order(b, a));
        Ok(())
    }
}

/// Bad lines go first, since their records cost nothing.
fn submission_order(a: &ParsedLine, b: &ParsedLine) -> Ordering {
    let by_request = match (&a.completion, &b.completion) {
        (Ok(a), Ok(b)) => (b.request.priority.cmp(&a.request.priority)).then(a.compare_prompts(b)),
        (a, b) => a.is_ok().cmp(&b.is_ok()),
    };
    by_request.then(a.line_id.line.cmp(&b.line_id.line))
}
