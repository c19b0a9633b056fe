//! An input's size in tokens and in bytes written, for `plan --input`.

use std::cmp::max_by_key;
use std::path::Path;
use std::sync::Arc;

use super::line::ParsedLine;
use super::source::{Options, Source};
use super::tally::Problems;
use super::writes::FileWrites;
use queuellm_base::api_error::ApiError;
use queuellm_base::error::{Result, bad_input};
use queuellm_engine::estimate::{Counter, Workload};
use queuellm_openai::{CompletionRequest, GrammarChoice};
use queuellm_text::TokenId;

/// Each choice is a request that runs to its `max_tokens`, if it has one. Bad lines go to `show`, and
/// are left out.
pub fn workload(
    path: Option<&Path>,
    options: Options,
    budget: u64,
    counter: &Counter,
    show: impl FnMut(String),
) -> Result<(Workload, FileWrites)> {
    let (scanned, rows) =
        Source::open(path, options, budget, &std::env::temp_dir())?.scan(false)?;
    let table_bytes = rows.map_or(0, |rows| rows.bytes());
    let mut total = (Workload::default(), FileWrites::of_input(&scanned, table_bytes));
    let mut problems = Problems::default();
    // Lines come with those that begin alike together, so each prompt shares the most with the last.
    let (mut last_grammar, mut last_prompt) = (None, Arc::default());
    for entry in scanned.unanswered() {
        let ParsedLine { line_id, completion } = entry?;
        if let Ok(CompletionRequest {
            grammar: grammar @ Some(GrammarChoice::Source(format, text)),
            ..
        }) = &completion
            && *grammar != last_grammar
        {
            counter.add_grammar(*format, text);
            last_grammar.clone_from(grammar);
        }
        match completion
            .and_then(|completion| with_request(total, &completion, counter, &mut last_prompt))
        {
            Ok(more) => total = more,
            Err(error) => problems.add(&line_id, &error),
        }
    }
    problems.take().into_iter().for_each(show);
    if total.0.requests == 0 {
        return Err(bad_input!("{} has no line that could be answered", scanned.input.name));
    }
    Ok(total)
}

fn with_request(
    (mut total, mut writes): (Workload, FileWrites),
    completion: &CompletionRequest,
    counter: &Counter,
    last_prompt: &mut Arc<[TokenId]>,
) -> Result<(Workload, FileWrites), ApiError> {
    for first_choice in (0..completion.choices()).step_by(completion.n) {
        let counted = counter.tokens(completion.request_for(first_choice));
        let (prompt, output) = counted.map_err(|refusal| completion.explain(refusal))?;
        let shared = counter.shared_tokens(&prompt, last_prompt)
            + (completion.n - 1) * counter.shared_tokens(&prompt, &prompt);
        *last_prompt = prompt;
        let prompt = last_prompt.len();
        writes.add(completion, [prompt, output].map(|tokens| tokens as u64));
        total.shared_tokens += shared as u64;
        total.requests += completion.n as u64;
        total.prompt_tokens += (completion.n * prompt) as u64;
        total.output_tokens += (completion.n * output) as u64;
        total.longest = max_by_key(total.longest, [prompt, output], |&[prompt, output]| {
            (prompt + output, output)
        });
    }
    Ok((total, writes))
}
