//! Reads a bounded run of lines ahead, and gives them out with those that begin alike together.
//! The engine then computes what they share once.

use std::cmp::Ordering;

use super::entry::Entry;
use super::job::Job;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_openai::Order;

const MAX_LINES: usize = 2048;
const MAX_BYTES: u64 = 32 * MIB;
const BUDGET_SHARE: u64 = 64;
/// An entry, its custom_id and an error's message.
const ENTRY_BYTES: u64 = 2 * size_of::<Entry>() as u64 + 1024;

pub struct Window<'a> {
    limit_bytes: u64,
    rest: Box<dyn Iterator<Item = Result<Entry>> + 'a>,
    /// The next is the last.
    entries: Vec<Entry>,
}

impl<'a> Window<'a> {
    /// The line that goes over this limit is still covered by the memory for parsing it.
    pub fn limit_bytes(budget: u64) -> u64 {
        MAX_BYTES.min(budget / BUDGET_SHARE)
    }

    pub fn new(job: &'a Job, budget: u64) -> Self {
        let limit_bytes = Self::limit_bytes(budget);
        Self { limit_bytes, rest: Box::new(job.unanswered().fuse()), entries: Vec::new() }
    }

    pub fn take(&mut self) -> Result<Option<Entry>> {
        if self.entries.is_empty() {
            self.refill()?;
        }
        Ok(self.entries.pop())
    }

    pub fn put_back(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    fn refill(&mut self) -> Result<()> {
        let mut bytes = 0;
        while bytes <= self.limit_bytes
            && self.entries.len() < MAX_LINES
            && let Some(entry) = self.rest.next().transpose()?
        {
            bytes += ENTRY_BYTES + entry.order.as_ref().map_or(0, Order::memory_bytes);
            self.entries.push(entry);
        }
        self.entries.sort_unstable_by(|a, b| turn(b, a));
        Ok(())
    }
}

/// Bad lines go first, since their records cost nothing.
fn turn(a: &Entry, b: &Entry) -> Ordering {
    let by_request = match (&a.order, &b.order) {
        (Ok(a), Ok(b)) => (b.request.priority.cmp(&a.request.priority)).then(a.compare_prompts(b)),
        (a, b) => a.is_ok().cmp(&b.is_ok()),
    };
    by_request.then(a.origin.line.cmp(&b.origin.line))
}
