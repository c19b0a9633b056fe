//! `batch --dry-run`: the first prompt as the model will see it. No weights are downloaded or read.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;

use crate::cli::grammar::GrammarFile;
use crate::cli::output::{note, print_line, printable};
use queuellm_base::error::{Result, bad_input};
use queuellm_config::Settings;
use queuellm_engine::estimate::preview;
use queuellm_hub::resolve_or_outline;
use queuellm_jobs::batch::Batch;
use queuellm_models::check_settings;

pub fn show(
    batch: &Batch,
    settings: &Settings,
    grammar: Option<&GrammarFile>,
    quiet: bool,
) -> Result<ExitCode> {
    let Some((place, completion)) = batch.scanned.first_request()? else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut outline = None;
    let mut engine = settings.engine_with(
        |model| resolve_or_outline(model, check_settings, &mut outline),
        |draft| Ok(draft.into()),
    )?;
    (engine.draft, engine.no_speculation, engine.date) = (None, true, batch.date);
    let for_all = grammar.map(GrammarFile::setting);
    let for_all = for_all.as_ref().map(|(format, text)| (*format, &**text));
    let grammar = completion.grammar_text().or(for_all);
    let grammar =
        grammar.map(|(format, text)| (format, text, completion.thinking_budget.unwrap_or(0)));
    let (text, tokens) = preview(engine, completion.request_for(0), grammar)?
        .map_err(|refusal| bad_input!("{place}: {}", completion.explain(refusal)))?;
    if !quiet {
        note(format_args!("prompt: {tokens} tokens, for {place}"));
    }
    print_line(if stdout().is_terminal() { printable(&text) } else { text.as_str().into() })?;
    Ok(ExitCode::SUCCESS)
}
