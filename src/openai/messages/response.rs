//! A message, whole or as the events of a stream, and Anthropic's errors.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::items::{Event, Item, ItemKind, Items, Members, Reply, Step};
use crate::{ApiError, Json, http_status};
use queuellm_engine::{FinishReason, Finished};

/// Nothing checks it, but some clients drop thinking that has none.
const SIGNATURE: &str = "unsigned";

/// What goes under the key `error`.
pub fn error_object(error: &ApiError) -> Value {
    let kind = match http_status(error.kind) {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 => "timeout_error",
        409 => "conflict_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": kind, "message": error.message})
}

pub fn whole(reply: Reply<'_>) -> Json<'_> {
    let blocks =
        Items::of_whole(reply.output).into_iter().map(move |item| block(reply, &item, SIGNATURE));
    message(reply, Json::list(blocks), reply.finished)
}

fn message<'a>(reply: Reply<'a>, content: Json<'a>, end: Option<&Finished>) -> Json<'a> {
    let mut members = vec![
        ("id", Json::of(reply.answer.id())),
        ("type", Json::of("message")),
        ("role", Json::of("assistant")),
    ];
    members.extend(reply.answer.provenance(reply.engine));
    members.push(("content", content));
    members.extend(ending(reply, end));
    members.push(usage(reply, end));
    Json::object(members)
}

fn ending<'a>(reply: Reply<'_>, end: Option<&Finished>) -> Members<'a> {
    let stops = &reply.handle.resolved().params.stop;
    let stop = end.and_then(|end| stops.get(end.stop_string?));
    let reason = end.map(|end| match end.reason {
        FinishReason::Length => "max_tokens",
        FinishReason::ToolCalls => "tool_use",
        FinishReason::Stop if stop.is_some() => "stop_sequence",
        FinishReason::Stop => "end_turn",
    });
    let mut members = vec![("stop_reason", Json::of(reason)), ("stop_sequence", Json::of(stop))];
    let outcome = end.and_then(|end| end.grammar);
    members.extend(outcome.map(|outcome| ("grammar_complete", Json::of(outcome.complete))));
    members
}

/// Unlike OpenAI's, its input tokens are only those that were not cached.
fn usage<'a>(reply: Reply<'_>, end: Option<&Finished>) -> (&'static str, Json<'a>) {
    let count = |count: fn(&Finished) -> usize| end.map_or(0, count);
    let cached = count(|end| end.cached_tokens);
    let usage = json!({
        "input_tokens": reply.handle.prompt_tokens().len().saturating_sub(cached),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": count(|end| end.output_tokens),
        "output_tokens_details": {"thinking_tokens": count(|end| end.reasoning_tokens)},
    });
    ("usage", Json::of(usage))
}

fn block<'a>(reply: Reply<'a>, item: &Item, signature: &str) -> Json<'a> {
    let text = item.text(reply.output);
    Json::object(match item.kind {
        ItemKind::Reasoning => vec![
            ("type", Json::of("thinking")),
            ("thinking", Json::string(text)),
            ("signature", Json::of(signature)),
        ],
        ItemKind::Text => vec![("type", Json::of("text")), ("text", Json::string(text))],
        ItemKind::Call(index) => {
            // The input has to be an object, also for a call that has just begun or was cut short.
            let is_whole = serde_json::from_str::<IgnoredAny>(text).is_ok();
            vec![
                ("type", Json::of("tool_use")),
                ("id", Json::of(&reply.output.tool_calls[index].id)),
                ("name", Json::of(&reply.output.tool_calls[index].name)),
                ("input", Json::raw(if is_whole { text } else { "{}" })),
            ]
        }
    })
}

pub fn first_event(reply: Reply<'_>) -> Event<'_> {
    ("message_start", vec![("message", message(reply, Json::raw("[]"), None))])
}

pub fn events<'a>(reply: Reply<'a>, step: &Step) -> Vec<Event<'a>> {
    let (Step::Begin(item) | Step::Extend(item) | Step::End(item)) = step;
    let index = || ("index", Json::of(item.index));
    let delta = |kind: &str, key, text| {
        let delta = Json::object(vec![("type", Json::of(kind)), (key, Json::string(text))]);
        ("content_block_delta", vec![index(), ("delta", delta)])
    };
    let (text, stop) = (item.text(reply.output), ("content_block_stop", vec![index()]));
    match (step, item.kind) {
        (Step::Begin(_), _) => {
            vec![("content_block_start", vec![index(), ("content_block", block(reply, item, ""))])]
        }
        (Step::Extend(_), ItemKind::Reasoning) => vec![delta("thinking_delta", "thinking", text)],
        (Step::Extend(_), ItemKind::Text) => vec![delta("text_delta", "text", text)],
        (Step::Extend(_), ItemKind::Call(_)) => {
            vec![delta("input_json_delta", "partial_json", text)]
        }
        (Step::End(_), ItemKind::Reasoning) => {
            vec![delta("signature_delta", "signature", SIGNATURE), stop]
        }
        (Step::End(_), _) => vec![stop],
    }
}

pub fn last_events<'a>(reply: Reply<'a>, end: &Finished) -> [Event<'a>; 2] {
    let delta = ("delta", Json::object(ending(reply, Some(end))));
    [("message_delta", vec![delta, usage(reply, Some(end))]), ("message_stop", Vec::new())]
}
