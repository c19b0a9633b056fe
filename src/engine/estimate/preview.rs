//! A request's prompt as the model will see it, with no weights read.

use std::rc::Rc;

use crate::choice::open_cpu;
use crate::grammars::Grammars;
use crate::profile::MemoryProfile;
use crate::{Constraint, EngineSettings, Refusal, Request};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Ledger;
use queuellm_grammar::Format;

/// The prompt's text, with its control tokens spelled out, and its length in tokens. A `grammar`, which
/// comes with its thinking budget, can change the prompt.
pub fn preview(
    mut settings: EngineSettings,
    mut request: Request,
    grammar: Option<(Format, &str, u32)>,
) -> Result<Result<(String, usize), Refusal>> {
    let backend = Rc::new(open_cpu(&settings)?);
    let MemoryProfile { processor, budget, .. } = MemoryProfile::new(&backend, &mut settings)?;
    if let Some((format, text, thinking_budget)) = grammar {
        let source = Grammars::new(&Ledger::new(budget)).source(format, text);
        let grammar =
            source.map_err(|shortfall| bad_input!("no memory for the grammar: {shortfall}"))?;
        request.constraint = Some(Constraint { grammar, thinking_budget });
    }
    let job = processor.check(request).and_then(|checked| processor.tokenize(checked));
    Ok(job.map(|job| {
        let bytes = job.prompt.iter().flat_map(|&token| processor.tokenizer.token_bytes(token));
        (String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into_owned(), job.prompt.len())
    }))
}
