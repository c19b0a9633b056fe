//! Gives an unfinished journal's request to the engine again.

use std::sync::Arc;

use super::DurableRequests;
use super::active::ACTIVE_BYTES;
use super::state::Halt;
use crate::journal::{GrammarUse, Journal, Record};
use queuellm_base::api_error::Kind;
use queuellm_base::memory::Reservation;
use queuellm_engine::{Constraint, GrammarSource, Refusal, RequestHandle};
use queuellm_telemetry::observer::durable_span;

/// After so many crashes with no progress between them, a request is resumed only while no other such
/// request is, so that one that only shared passes with the culprit is cleared.
const SUSPECT_CRASHES: u32 = 2;
pub const MOST_CRASHES: u32 = 5;

/// Also gives the memory for running it.
pub fn resume(
    journal: &mut Journal,
    owner: &DurableRequests,
) -> Result<(RequestHandle, Reservation), Halt> {
    let crashes = journal.summary().crashes;
    if crashes >= MOST_CRASHES {
        return Err(Halt::lasting(Kind::Quarantined.error(format!(
            "the request is set aside: the server died {crashes} times while it ran, with no \
             progress between; Cancel it with forget to send it anew"
        ))));
    }
    if crashes >= SUSPECT_CRASHES && is_trying_a_suspect(owner) {
        return Err(Halt::temporary("the server is finding out which request crashes it"));
    }

    let engine = &owner.engine;
    let bytes = ACTIVE_BYTES + journal.summary().request_bytes();
    let mut memory = engine.ledger().reserve_soon(bytes).map_err(|shortfall| {
        Halt::temporary(format_args!("there is no memory for it: {shortfall}"))
    })?;
    let mut request = journal.request()?;
    let summary = journal.summary();
    request.span = durable_span(&summary.opening.request_id, None);
    engine.track_durable(&summary.opening.request_id, summary.tokens, &mut request);
    if let Some(GrammarUse { id, thinking_budget }) = summary.opening.grammar_in_force().cloned() {
        request.constraint = Some(Constraint { grammar: grammar(&id, owner)?, thinking_budget });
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
    let handle = engine.submit(request).or_else(|refusal| {
        journal.append(&Record::Paused)?;
        journal.sync()?;
        Err(halt(refusal))
    })?;
    memory.shrink(ACTIVE_BYTES);
    Ok((handle, memory))
}

fn halt(refusal: Refusal) -> Halt {
    match refusal {
        Refusal::Busy(_) | Refusal::Unavailable(_) => Halt::temporary(refusal),
        Refusal::TooLarge(_) => Halt::lasting(refusal),
        Refusal::Invalid { .. } | Refusal::Grammar(..) => cannot_resume(refusal),
    }
}

fn is_trying_a_suspect(owner: &DurableRequests) -> bool {
    let running = owner.table.lock().all_running();
    // Its own start is counted too.
    running.iter().any(|active| active.journal.lock().summary().crashes > SUSPECT_CRASHES)
}

/// The very grammar that the request began with, whatever has become of its name.
fn grammar(id: &str, owner: &DurableRequests) -> Result<Arc<GrammarSource>, Halt> {
    if let Some(source) = (owner.find_grammar)(id) {
        return Ok(source);
    }
    let (engine, store) = (&owner.engine, &owner.folder.grammars);
    let stored = store.read(&store.path_of(id), engine.ledger()).map_err(|error| {
        if error.is_lack_of_memory() { Halt::temporary(error) } else { cannot_resume(error) }
    })?;
    engine.grammar_source(stored.format, &stored.source).map_err(halt)
}

fn cannot_resume(cause: impl std::fmt::Display) -> Halt {
    let message = format!("the request cannot be resumed here: {cause}");
    Halt::lasting(Kind::Precondition.error(message))
}
