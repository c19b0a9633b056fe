//! A response object, whole or as the events of a stream.

use std::borrow::Cow;

use serde_json::json;

use super::REASONING_TAG;
use crate::items::{Event, Item, ItemKind, Items, Members, Reply, Step};
use crate::{ApiError, Json, Kind, error_object, logprobs};
use queuellm_engine::FinishReason;

const IN_PROGRESS: &str = "in_progress";

pub fn whole(reply: Reply<'_>) -> Json<'_> {
    finished(reply, &Items::of_whole(reply.output))
}

/// That of the response, and of its last item.
fn final_status(reply: Reply<'_>) -> &'static str {
    let is_cut = reply.finished.is_some_and(|end| end.reason == FinishReason::Length);
    if is_cut { "incomplete" } else { "completed" }
}

fn finished<'a>(reply: Reply<'a>, items: &[Item]) -> Json<'a> {
    let (status, count) = (final_status(reply), items.len());
    let output = Vec::from(items).into_iter().map(move |item| ended_item(reply, &item, count));
    let details = (status != "completed").then(|| json!({"reason": "max_output_tokens"}));
    let usage = reply.finished.map(|end| {
        json!({
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.output_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": end.prompt_tokens + end.output_tokens,
        })
    });
    let mut members = vec![
        ("output", Json::list(output)),
        ("error", Json::of(())),
        ("incomplete_details", Json::of(details)),
        ("usage", Json::of(usage)),
    ];
    let outcome = reply.finished.and_then(|end| end.grammar);
    members.extend(outcome.map(|outcome| ("grammar_complete", Json::of(outcome.complete))));
    response(reply, status, members)
}

fn unfinished<'a>(reply: Reply<'a>, status: &str, error: Json<'a>) -> Members<'a> {
    let nulls = ["incomplete_details", "usage"].map(|name| (name, Json::of(())));
    let members = [("output", Json::raw("[]")), ("error", error)].into_iter().chain(nulls);
    vec![("response", response(reply, status, members.collect()))]
}

fn response<'a>(reply: Reply<'a>, status: &str, own: Members<'a>) -> Json<'a> {
    let (answer, sampling) = (reply.answer, &reply.handle.resolved().params.sampling);
    let mut members = vec![
        ("id", Json::of(answer.id())),
        ("object", Json::of("response")),
        ("created_at", Json::of(answer.created)),
        ("status", Json::of(status)),
    ];
    members.extend(answer.provenance(reply.engine));
    members.extend(own);
    members.extend([
        ("temperature", Json::of(sampling.temperature)),
        ("top_p", Json::of(sampling.top_p)),
        ("previous_response_id", Json::of(())),
        ("store", Json::of(false)),
    ]);
    members.extend(answer.completion.echoed.iter().map(|(name, value)| (*name, Json::raw(value))));
    Json::object(members)
}

fn item_id<'a>(reply: Reply<'_>, item: &Item) -> Json<'a> {
    let prefix = match item.kind {
        ItemKind::Reasoning => "rs",
        ItemKind::Text => "msg",
        ItemKind::Call(_) => "fc",
    };
    Json::of(format!("{prefix}_{}_{}", reply.answer.id().trim_start_matches("resp_"), item.index))
}

/// `count` is the number of items that have begun.
fn ended_item<'a>(reply: Reply<'a>, item: &Item, count: usize) -> Json<'a> {
    item_json(reply, item, if item.index + 1 == count { final_status(reply) } else { "completed" })
}

fn item_json<'a>(reply: Reply<'a>, item: &Item, status: &str) -> Json<'a> {
    let (text, is_whole) = (item.text(reply.output), status != IN_PROGRESS);
    let content = || Json::list(is_whole.then(|| part(reply, item)).into_iter());
    let mut members = vec![("id", item_id(reply, item)), ("status", Json::of(status))];
    match item.kind {
        ItemKind::Reasoning => {
            let kind = ("type", Json::of("reasoning"));
            members.extend([kind, ("summary", Json::raw("[]")), ("content", content())]);
            if is_whole && reply.answer.completion.returns_reasoning {
                let parts = [REASONING_TAG, text].into_iter().map(Cow::from);
                members.push(("encrypted_content", Json::concatenation(parts)));
            }
        }
        ItemKind::Text => members.extend([
            ("type", Json::of("message")),
            ("role", Json::of("assistant")),
            ("content", content()),
        ]),
        ItemKind::Call(index) => members.extend([
            ("type", Json::of("function_call")),
            ("call_id", Json::of(&reply.output.tool_calls[index].id)),
            ("name", Json::of(&reply.output.tool_calls[index].name)),
            ("arguments", Json::string(text)),
        ]),
    }
    Json::object(members)
}

/// The only part of a message or of reasoning.
fn part<'a>(reply: Reply<'a>, item: &Item) -> Json<'a> {
    let text = ("text", Json::string(item.text(reply.output)));
    Json::object(match item.kind {
        ItemKind::Reasoning => vec![("type", Json::of("reasoning_text")), text],
        _ => {
            let annotations = ("annotations", Json::raw("[]"));
            vec![("type", Json::of("output_text")), text, annotations, scores(reply, item)]
        }
    })
}

fn scores<'a>(reply: Reply<'a>, item: &Item) -> (&'static str, Json<'a>) {
    let scores = &reply.output.logprobs[item.scores.clone()];
    ("logprobs", logprobs::list(scores, reply.engine.tokenizer()))
}

pub fn first_events(reply: Reply<'_>) -> [Event<'_>; 2] {
    let event = |name| (name, unfinished(reply, IN_PROGRESS, Json::of(())));
    ["response.created", "response.in_progress"].map(event)
}

/// `count` is the number of items that have begun.
pub fn events<'a>(reply: Reply<'a>, step: &Step, count: usize) -> Vec<Event<'a>> {
    let (Step::Begin(item) | Step::Extend(item) | Step::End(item)) = step;
    let (place, has_part) =
        (|| ("output_index", Json::of(item.index)), !matches!(item.kind, ItemKind::Call(_)));
    let inside = |name, member| {
        let mut members = vec![("item_id", item_id(reply, item)), place(), member];
        members.extend(has_part.then(|| ("content_index", Json::of(0))));
        (name, members)
    };
    let with_text = |name, key| {
        let (name, mut members) = inside(name, (key, Json::string(item.text(reply.output))));
        members.extend((item.kind == ItemKind::Text).then(|| scores(reply, item)));
        (name, members)
    };
    let with_part = |name| has_part.then(|| inside(name, ("part", part(reply, item))));
    let (delta, done, key) = match item.kind {
        ItemKind::Reasoning => {
            ("response.reasoning_text.delta", "response.reasoning_text.done", "text")
        }
        ItemKind::Text => ("response.output_text.delta", "response.output_text.done", "text"),
        ItemKind::Call(_) => (
            "response.function_call_arguments.delta",
            "response.function_call_arguments.done",
            "arguments",
        ),
    };
    let events = match step {
        Step::Begin(_) => {
            let added = vec![place(), ("item", item_json(reply, item, IN_PROGRESS))];
            [
                Some(("response.output_item.added", added)),
                with_part("response.content_part.added"),
                None,
            ]
        }
        Step::Extend(_) => [Some(with_text(delta, "delta")), None, None],
        Step::End(_) => [
            Some(with_text(done, key)),
            with_part("response.content_part.done"),
            Some((
                "response.output_item.done",
                vec![place(), ("item", ended_item(reply, item, count))],
            )),
        ],
    };
    events.into_iter().flatten().collect()
}

pub fn last_event<'a>(reply: Reply<'a>, items: &[Item]) -> Event<'a> {
    let is_whole = final_status(reply) == "completed";
    let name = if is_whole { "response.completed" } else { "response.incomplete" };
    (name, vec![("response", finished(reply, items))])
}

/// Some clients look for the first, and the official ones raise an exception only at the second.
pub fn failure_events<'a>(reply: Reply<'a>, error: &ApiError) -> [Event<'a>; 2] {
    let code = match error.kind {
        Kind::Busy => "rate_limit_exceeded",
        Kind::Invalid | Kind::Precondition | Kind::TooLarge => "invalid_prompt",
        _ => "server_error",
    };
    let (brief, whole) = (json!({"code": code, "message": error.message}), error_object(error));
    let mut members = Vec::from(["code", "message", "param"].map(|it| (it, Json::of(&whole[it]))));
    members.push(("error", Json::of(&whole)));
    [("response.failed", unfinished(reply, "failed", Json::of(brief))), ("error", members)]
}
