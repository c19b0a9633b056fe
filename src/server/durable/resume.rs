//! Gives an unfinished journal's request to the engine again.

use std::sync::Arc;

use tonic::{Code, Status};

use super::live::Halt;
use crate::state::Loaded;
use crate::status::status;
use queuellm_engine::{Constraint, GrammarSource, Refusal, RequestHandle};
use queuellm_journal::{GrammarUse, Journal, Record};

/// After so many crashes with no progress between them, a request is resumed only while no other such
/// request is, so that those that merely rode beside the culprit are cleared.
const SUSPECT_CRASHES: u32 = 2;
const MOST_CRASHES: u32 = 5;

pub fn resume(journal: &mut Journal, loaded: &Loaded) -> Result<RequestHandle, Halt> {
    let crashes = journal.summary().crashes;
    if crashes >= MOST_CRASHES {
        return Err(Halt::lasting(Status::aborted(format!(
            "the request is set aside: the server died {crashes} times while it ran, with no \
             progress between; Cancel it with forget to send it anew"
        ))));
    }
    if crashes >= SUSPECT_CRASHES && is_trying_a_suspect(loaded) {
        return Err(Halt::passing("the server is finding out which request crashes it"));
    }

    let engine = &loaded.engine;
    let _memory = (engine.ledger().reserve_soon(journal.request_bytes())).map_err(|shortfall| {
        Halt::passing(format_args!("there is no memory for it: {shortfall}"))
    })?;
    let mut request = journal.request()?;
    let summary = journal.summary();
    request.span = super::span(&summary.opening.request_id, None);
    if let Some(GrammarUse { id, thinking_budget }) = summary.opening.grammar.clone() {
        request.constraint = Some(Constraint { grammar: grammar(&id, loaded)?, thinking_budget });
    }

    let numerics_id = &engine.info().numerics_id;
    if summary.numerics_id != *numerics_id {
        tracing::warn!(
            request_id = ?summary.opening.request_id,
            "its first {} tokens were computed as {:?}, and it goes on as {numerics_id:?}",
            summary.tokens,
            summary.numerics_id,
        );
        journal.append(&Record::Numerics(numerics_id.clone()))?;
    }
    journal.append(&Record::Started)?;
    journal.sync()?;
    engine.submit(request).or_else(|refusal| {
        journal.append(&Record::Paused)?;
        journal.sync()?;
        Err(halt(refusal))
    })
}

fn halt(refusal: Refusal) -> Halt {
    match refusal {
        Refusal::Busy(_) | Refusal::Unavailable(_) => Halt::passing(refusal),
        Refusal::TooLarge(cause) => Halt::lasting(status(Code::ResourceExhausted, cause)),
        Refusal::Invalid { .. } | Refusal::Grammar(..) => cannot_resume(refusal),
    }
}

fn is_trying_a_suspect(loaded: &Loaded) -> bool {
    let running: Vec<_> = loaded.durables.running.lock().values().cloned().collect();
    // Its own start is counted too.
    running.iter().any(|live| live.journal.lock().summary().crashes > SUSPECT_CRASHES)
}

/// The very grammar that the request began with, whatever has become of its name.
fn grammar(id: &str, loaded: &Loaded) -> Result<Arc<GrammarSource>, Halt> {
    let Loaded { engine, grammars, durables, .. } = loaded;
    if let Some(entry) = grammars.entries().values().find(|entry| entry.loaded.source.id() == id) {
        return Ok(Arc::clone(&entry.loaded.source));
    }
    let store = &durables.folder.grammars;
    let stored = store.read(&store.path_of(id), engine.ledger()).map_err(|error| {
        if error.is_lack_of_memory() { Halt::passing(error) } else { cannot_resume(error) }
    })?;
    engine.grammar_source(stored.format, &stored.source).map_err(halt)
}

fn cannot_resume(cause: impl std::fmt::Display) -> Halt {
    let message = format!("the request cannot be resumed here: {cause}");
    Halt::lasting(status(Code::FailedPrecondition, message))
}
