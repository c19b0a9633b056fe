//! About how much a batch writes beside its KV, from the usual lengths of its JSON.

use serde::Serialize;

use super::scan::ScannedInput;
use queuellm_openai::{CompletionRequest, Endpoint};

/// A token as text, and as a number in a list.
const TEXT_BYTES: u64 = 4;
const ID_BYTES: u64 = 5;

/// A record without its choices, and a choice without its tokens.
const RECORD_BYTES: u64 = 930;
const CHOICE_BYTES: u64 = 80;
/// A token's own log-probability in a record, and each of its `top_logprobs`.
const CHAT_SCORE_BYTES: [u64; 2] = [90, 72];
const COMPLETION_SCORE_BYTES: [u64; 2] = [55, 28];

/// A journal without its tokens, an entry of one token, and a score as above.
const JOURNAL_BYTES: u64 = 720;
const ENTRY_BYTES: u64 = 58;
const JOURNAL_SCORE_BYTES: [u64; 2] = [22, 18];

/// A line's slots in the index, and its place in the order.
const LINE_BYTES: u64 = 192 + 256;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct FileWrites {
    pub output_bytes: u64,
    pub log_bytes: u64,
    /// The copies of the input and of the output, the index and the order.
    pub temporary_bytes: u64,
}

impl FileWrites {
    /// A table is copied and written once more, and its lines are a file of their own.
    pub(super) fn of_input(scanned: &ScannedInput, table_bytes: u64) -> Self {
        let output_bytes = scanned.lines * RECORD_BYTES + table_bytes;
        let text_bytes = scanned.text_bytes * (1 + u64::from(scanned.defaults.are_rows));
        let temporary_bytes = text_bytes + scanned.lines * LINE_BYTES + output_bytes;
        Self { output_bytes, log_bytes: 0, temporary_bytes }
    }

    /// Counts the `n` choices of one prompt.
    pub(super) fn add(&mut self, completion: &CompletionRequest, [prompt, output]: [u64; 2]) {
        let (params, choices) = (&completion.request.params, completion.n as u64);
        let echoed = if completion.echo { prompt } else { 0 };
        let scored = if params.logprobs { echoed + output } else { 0 };
        let scores = |[own, top]: [u64; 2]| scored * (own + top * u64::from(params.top_logprobs));
        let ids = if completion.token_ids { ID_BYTES * (prompt + output) } else { 0 };
        let shown_scores = scores(match completion.endpoint {
            Endpoint::Chat => CHAT_SCORE_BYTES,
            Endpoint::Completion | Endpoint::Rank => COMPLETION_SCORE_BYTES,
        });
        let shown = choices * (CHOICE_BYTES + TEXT_BYTES * (echoed + output) + ids + shown_scores);
        self.output_bytes += shown;
        self.temporary_bytes += shown;
        // The last token goes straight to the record.
        if let entries @ 1.. = output.saturating_sub(1) {
            let tokens = ID_BYTES * prompt + ENTRY_BYTES * entries + scores(JOURNAL_SCORE_BYTES);
            self.log_bytes += choices * (JOURNAL_BYTES + tokens);
        }
    }

    pub fn total(self) -> u64 {
        self.output_bytes + self.log_bytes + self.temporary_bytes
    }
}
