//! From the engine's reports to the wire.

use super::proto::{self, constrain_response, generate_response::Event};
use crate::refusals;
use crate::registry::NamedGrammar;
use crate::state::{Lifecycle, Loaded, State};
use queuellm_engine::{
    Delta, Engine, FinishReason, Finished, ModelInfo, Phase, Progress, QueueCause, RequestHandle,
    ResolvedParams, Scored, Stats, Status, ToolCallDelta, is_disk_bound,
};
use queuellm_grammar::Format;
use queuellm_jobs::durable::Attachment;
use queuellm_jobs::journal::Summary;
use queuellm_text::{TokenId, Tokenizer};

/// Scores go out in pieces, so that a stalled stream buffers little. Those in `top` count too.
const SCORES_PER_EVENT: usize = 32;

/// Counts of tokens, layers and requests are far below 2^32.
pub fn count(value: usize) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}

impl From<Event> for proto::GenerateResponse {
    fn from(event: Event) -> Self {
        Self { event: Some(event) }
    }
}

impl From<Event> for proto::ConstrainResponse {
    fn from(event: Event) -> Self {
        let event = match event {
            Event::Accepted(accepted) => constrain_response::Event::Accepted(accepted),
            Event::Progress(progress) => constrain_response::Event::Progress(progress),
            Event::Delta(delta) => constrain_response::Event::Delta(delta),
            Event::Finished(finished) => constrain_response::Event::Finished(finished),
        };
        Self { event: Some(event) }
    }
}

pub fn accepted(
    request_id: String,
    handle: &RequestHandle,
    grammar_id: Option<String>,
    model: &ModelInfo,
) -> proto::Accepted {
    proto::Accepted {
        request_id,
        seed: Some(handle.seed()),
        model_fingerprint: model.fingerprint.clone(),
        grammar_id: grammar_id.unwrap_or_default(),
        numerics_id: model.numerics_id.clone(),
        prompt_tokens: count(handle.prompt_tokens().len()),
        max_tokens: count(handle.max_tokens()),
        date: date(handle.resolved()),
        ..Default::default()
    }
}

pub fn attached(attachment: &Attachment) -> proto::Accepted {
    let Summary { opening, numerics_id, earlier_numerics, tokens, .. } = &attachment.summary;
    let earlier = |(end, id): &(usize, String)| proto::EarlierNumerics {
        numerics_id: id.clone(),
        until_token: count(*end),
    };
    proto::Accepted {
        request_id: opening.request_id.clone(),
        seed: Some(opening.resolved.seed()),
        model_fingerprint: opening.fingerprint.clone(),
        grammar_id: opening.grammar.as_ref().map(|it| it.id.clone()).unwrap_or_default(),
        numerics_id: numerics_id.clone(),
        prompt_tokens: opening.prompt_tokens,
        max_tokens: opening.resolved.max_tokens(),
        date: date(&opening.resolved),
        attached: attachment.is_repeat,
        output_tokens: count(*tokens),
        earlier_numerics: earlier_numerics.iter().map(earlier).collect(),
    }
}

fn date(resolved: &ResolvedParams) -> String {
    resolved.params.date.map(|date| date.to_string()).unwrap_or_default()
}

pub fn progress(progress: Progress, prompt_tokens: usize) -> Event {
    let (phase, queue_position, done) = match progress.phase {
        Phase::Queued { place } => (proto::Phase::Queued, place + 1, 0),
        Phase::Prefill { done } => (proto::Phase::Prefill, 0, done),
        Phase::Decode => (proto::Phase::Decode, 0, prompt_tokens),
    };
    Event::Progress(proto::Progress {
        phase: phase.into(),
        queue_position: count(queue_position),
        layer: count(progress.layer),
        layers: count(progress.layers),
        prompt_tokens_done: count(done),
    })
}

/// The text goes with the last piece, so that it never runs ahead of its tokens.
pub fn deltas(mut delta: Delta, tokenizer: &Tokenizer) -> impl Iterator<Item = Event> {
    let total = delta.tokens.len();
    let step = tokens_per_event(delta.logprobs.first().map(|scored| scored.top.len()));
    (0..total.max(1)).step_by(step).map(move |start| {
        let end = total.min(start.saturating_add(step));
        let mut piece = proto::Delta {
            offset: count(delta.offset + start),
            token_ids: delta.tokens[start..end].to_vec(),
            logprobs: scores(delta.logprobs.get(start..end).unwrap_or_default(), tokenizer),
            ..Default::default()
        };
        if end == total {
            piece.text = std::mem::take(&mut delta.text);
            piece.reasoning = std::mem::take(&mut delta.reasoning);
            let call = |ToolCallDelta { index, id, name, arguments }| proto::ToolCallDelta {
                index,
                id,
                name,
                arguments,
            };
            piece.tool_calls = delta.tool_calls.drain(..).map(call).collect();
        }
        Event::Delta(piece)
    })
}

pub fn prompt_scores(
    offset: usize,
    scored: &[Scored],
    tokenizer: &Tokenizer,
) -> impl Iterator<Item = Event> {
    let step = tokens_per_event(scored.first().map(|scored| scored.top.len()));
    scored.chunks(step).enumerate().map(move |(index, piece)| {
        Event::Delta(proto::Delta {
            prompt_offset: count(offset + index * step),
            prompt_logprobs: scores(piece, tokenizer),
            ..Default::default()
        })
    })
}

/// `top` counts the likeliest tokens in each score, if there are scores.
pub fn tokens_per_event(top: Option<usize>) -> usize {
    top.map_or(usize::MAX, |top| SCORES_PER_EVENT.div_ceil(1 + top))
}

fn scores(scored: &[Scored], tokenizer: &Tokenizer) -> Vec<proto::TokenScore> {
    let score = |&(token_id, logprob): &(TokenId, f32)| proto::TokenScore {
        token_id,
        logprob,
        text: String::from_utf8_lossy(tokenizer.token_bytes(token_id)).into_owned(),
        top: Vec::new(),
    };
    let with_top = |scored: &Scored| proto::TokenScore {
        top: scored.top.iter().map(score).collect(),
        ..score(&(scored.token, scored.logprob))
    };
    scored.iter().map(with_top).collect()
}

pub fn finished(finished: &Finished) -> Event {
    let reason = match finished.reason {
        FinishReason::Stop => proto::FinishReason::Stop,
        FinishReason::Length => proto::FinishReason::Length,
        FinishReason::ToolCalls => proto::FinishReason::ToolCalls,
    };
    Event::Finished(proto::Finished {
        reason: reason.into(),
        prompt_tokens: count(finished.prompt_tokens),
        cached_tokens: count(finished.cached_tokens),
        output_tokens: count(finished.output_tokens),
        reasoning_tokens: count(finished.reasoning_tokens),
        grammar_complete: finished.grammar.map(|grammar| grammar.complete),
        grammar_mean_removed: finished.grammar.map(|grammar| grammar.mean_removed),
        grammar_max_removed: finished.grammar.map(|grammar| grammar.max_removed),
        stats: Some(stats(&finished.stats)),
    })
}

pub fn stats(stats: &Stats) -> proto::Stats {
    proto::Stats {
        passes: stats.passes,
        bytes_read: stats.bytes_read,
        prefill_seconds: stats.prefill_seconds,
        decode_passes: stats.decode_passes,
        decode_bytes_read: stats.decode_bytes_read,
        decode_seconds: stats.decode_seconds,
        stall_seconds: stats.stall_seconds,
        queue_seconds: stats.queue_seconds,
        draft_seconds: stats.draft_seconds,
        kv_bytes_read: stats.kv_bytes_read,
        restored_tokens: stats.restored_tokens,
        lookahead_rows: stats.lookahead_rows,
        decode_expert_bytes: stats.decode_expert_bytes,
        decode_missed_bytes: stats.decode_missed_bytes,
        decode_wasted_bytes: stats.decode_wasted_bytes,
        decode_disk_seconds: stats.decode_disk_seconds,
        drafted_tokens: stats.drafted_tokens,
        accepted_tokens: stats.accepted_tokens,
    }
}

pub fn loaded_grammar(name: String, entry: &NamedGrammar) -> proto::LoadGrammarResponse {
    proto::LoadGrammarResponse {
        grammar_id: entry.loaded.grammar.id().to_owned(),
        name,
        source_bytes: entry.loaded.source.text().len() as u64,
        memory_bytes: entry.loaded.memory_bytes(),
        rules: count(entry.loaded.grammar.rules()),
        warnings: entry.loaded.grammar.warnings().to_vec(),
    }
}

pub fn grammar_info(name: String, entry: &NamedGrammar) -> proto::GrammarInfo {
    let format = match entry.loaded.grammar.format() {
        Format::Gbnf => proto::GrammarFormat::Gbnf,
        Format::JsonSchema => proto::GrammarFormat::JsonSchema,
        Format::Tools => proto::GrammarFormat::Unspecified,
        Format::Terms => proto::GrammarFormat::Terms,
        Format::DistinctTerms => proto::GrammarFormat::DistinctTerms,
    };
    proto::GrammarInfo {
        name,
        grammar_id: entry.loaded.grammar.id().to_owned(),
        format: format.into(),
        source_bytes: entry.loaded.source.text().len() as u64,
        memory_bytes: entry.loaded.memory_bytes(),
        rules: count(entry.loaded.grammar.rules()),
        preloaded: entry.preloaded,
    }
}

pub fn health(server: &State) -> proto::HealthResponse {
    let state = match server.health() {
        Lifecycle::Starting => proto::State::Starting,
        Lifecycle::Ready => proto::State::Ready,
        Lifecycle::Unhealthy => proto::State::Unhealthy,
        Lifecycle::Draining => proto::State::Draining,
    };
    let (state, version) = (state.into(), env!("CARGO_PKG_VERSION").to_owned());
    let Some(Loaded { engine, durables, .. }) = server.loaded() else {
        return proto::HealthResponse { state, version, ..Default::default() };
    };
    let (info, status) = (engine.info(), engine.status());
    proto::HealthResponse {
        state,
        activity: Some(activity(engine, &status)),
        uptime_seconds: server.opened.elapsed().as_secs_f64(),
        refused_calls: refusals::count(),
        fault: status.fault.unwrap_or_default(),
        version,
        model: info.source.clone(),
        model_name: info.name.clone(),
        model_fingerprint: info.fingerprint.clone(),
        numerics_id: info.numerics_id.clone(),
        backend: info.backend.to_owned(),
        io_mode: info.io_mode.to_owned(),
        context_tokens: count(info.context),
        queue_depth: count(status.queued),
        running_requests: count(status.running),
        durable_requests: count(durables.count()),
        memory_budget_bytes: status.memory_budget,
        memory_resident_bytes: status.memory_resident,
        memory_reserved_bytes: status.memory_reserved,
        weight_bytes: info.weight_bytes,
        pinned_bytes: status.pinned_bytes,
        kv_resident_bytes: status.kv_resident_bytes,
        kv_spilled_bytes: status.kv_spilled_bytes,
        passes: status.passes,
        bytes_read: status.bytes_read,
        read_bytes_per_second: status.read_rate,
        seconds_since_last_layer: status.since_last_layer.map(|since| since.as_secs_f64()),
    }
}

fn activity(engine: &Engine, status: &Status) -> proto::Activity {
    let recent = &status.activity;
    // The first pass may take minutes, and has a share of its own before it ends.
    let compute_share = recent.compute_share().or(status.compute_share);
    let speed_limit = match compute_share.map(is_disk_bound) {
        None => proto::SpeedLimit::Unspecified,
        Some(true) => proto::SpeedLimit::Disk,
        Some(false) => proto::SpeedLimit::Compute,
    };
    let queue_limit = match status.queue_cause {
        None if status.queued == 0 => proto::QueueLimit::Unspecified,
        None => proto::QueueLimit::Pass,
        Some(QueueCause::MaxBatch) => proto::QueueLimit::MaxBatch,
        Some(QueueCause::Width) => proto::QueueLimit::Width,
        Some(QueueCause::Prompts) => proto::QueueLimit::Prompts,
        Some(QueueCause::Memory) => proto::QueueLimit::Memory,
    };
    let [prompt_tokens_per_second, output_tokens_per_second] = recent.tokens_per_second();
    proto::Activity {
        prompt_tokens: recent.tokens[0],
        output_tokens: recent.tokens[1],
        prompt_tokens_per_second,
        output_tokens_per_second,
        seconds_per_pass: recent.seconds_per_pass(),
        compute_share,
        speed_limit: speed_limit.into(),
        queue_limit: queue_limit.into(),
        queue_wait_seconds: engine.queue_wait().unwrap_or_default().as_secs_f64(),
        layer: count(status.layer),
        layers: count(engine.info().layers),
    }
}
