//! From the wire to the engine's requests. The shape is checked here, and the values by the engine.

use std::mem::take;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::proto;
use crate::names::{check_name, random_id};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::show::quoted;
use queuellm_engine::{ChatRequest, Params, Prompt, Request, SamplingOptions, ToolChoice};
use queuellm_openai::tools::template_variables_of;
use queuellm_text::date::{self, A_DATE};
use queuellm_text::{Message, Tool, ToolCall};

/// The request's id and the request. `prefix` is the path to its fields in the caller's message.
pub fn convert(
    mut wire: proto::GenerateRequest,
    prefix: &str,
) -> Result<(String, Request), ApiError> {
    check_name(&format!("{prefix}request_id"), &wire.request_id)?;
    check_name(&format!("{prefix}caller"), &wire.caller)?;
    if wire.resume_from != 0 && (!wire.durable || wire.request_id.is_empty()) {
        return Err(Kind::Invalid.error(format!(
            "{prefix}resume_from must be 0 without durable and a request_id, but is {}",
            wire.resume_from
        )));
    }
    if wire.durable && wire.store == Some(false) {
        return Err(Kind::Invalid.error(format!(
            "{prefix}store cannot be false for a durable request, whose journal is kept"
        )));
    }
    let date = date::parse(&wire.date);
    if date.is_none() && !wire.date.is_empty() {
        let given = quoted(&wire.date);
        return Err(Kind::Invalid.error(format!("{prefix}date must be {A_DATE}, but is {given}")));
    }
    let chat = chat(&mut wire, prefix)?;
    let prompt = only_prompt(wire.prompt, wire.messages, wire.token_ids, prefix)?;
    let sampling = wire.sampling.unwrap_or_default();
    let params = Params {
        chat,
        date,
        max_tokens: wire.max_tokens,
        sampling: SamplingOptions {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition_penalty: sampling.repetition_penalty,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            seed: sampling.seed,
            ..SamplingOptions::default()
        },
        stop: wire.stop,
        ignore_eos: wire.ignore_eos,
        plain_masking: false,
        stop_token_ids: wire.stop_token_ids,
        min_tokens: wire.min_tokens,
        logit_bias: wire.logit_bias.into_iter().collect(),
        logprobs: wire.logprobs,
        top_logprobs: wire.top_logprobs,
        prompt_logprobs: wire.prompt_logprobs,
    };
    let request = Request {
        params,
        keep_prefix: wire.keep_prefix,
        is_private: wire.store == Some(false),
        priority: wire.priority,
        caller: wire.caller,
        ..Request::new(prompt)
    };
    let id = if wire.request_id.is_empty() { random_id() } else { wire.request_id };
    Ok((id, request))
}

/// Takes the fields that apply only to a conversation.
fn chat(wire: &mut proto::GenerateRequest, prefix: &str) -> Result<ChatRequest, ApiError> {
    use proto::ToolChoice as Choice;
    let tool_choice = match (Choice::try_from(wire.tool_choice), take(&mut wire.tool_name)) {
        (Ok(Choice::Unspecified | Choice::Required), name) if !name.is_empty() => {
            ToolChoice::Named(name)
        }
        (Ok(Choice::Unspecified), _) => ToolChoice::Auto,
        (Ok(Choice::Required), _) => ToolChoice::Required,
        (Ok(Choice::None), name) if name.is_empty() => ToolChoice::None,
        _ => {
            let problem = "must be a known value, and with tool_name one that allows a call";
            return Err(ApiError::invalid(&format!("{prefix}tool_choice"), problem));
        }
    };
    let tool = |proto::Tool { name, description, parameters, strict }| Tool {
        name,
        description,
        parameters,
        strict,
    };
    let mut chat = ChatRequest {
        thinking: wire.thinking,
        continue_final_message: wire.continue_final_message,
        add_generation_prompt: wire.add_generation_prompt,
        tools: take(&mut wire.tools).into_iter().map(tool).collect(),
        tool_choice,
        parallel_tool_calls: wire.parallel_tool_calls,
        reasoning_effort: unless_empty(take(&mut wire.reasoning_effort)),
        ..ChatRequest::default()
    };
    if !wire.chat_template_kwargs.is_empty() {
        let name = format!("{prefix}chat_template_kwargs");
        template_variables_of(&take(&mut wire.chat_template_kwargs), &name, &mut chat)?;
    }
    Ok(chat)
}

fn message(wire: proto::ChatMessage) -> Message {
    let proto::ChatMessage { role, content, name, reasoning, tool_calls, tool_call_id } = wire;
    let call = |proto::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    Message {
        role,
        content,
        name,
        reasoning: unless_empty(reasoning),
        tool_calls: tool_calls.into_iter().map(call).collect(),
        tool_call_id: unless_empty(tool_call_id),
    }
}

fn unless_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn only_prompt(
    text: Option<String>,
    messages: Vec<proto::ChatMessage>,
    tokens: Vec<u32>,
    prefix: &str,
) -> Result<Prompt, ApiError> {
    match (text, messages.is_empty(), tokens.is_empty()) {
        (Some(text), true, true) => Ok(Prompt::Raw(text)),
        (None, false, true) => Ok(Prompt::Chat(messages.into_iter().map(message).collect())),
        (None, true, false) => Ok(Prompt::Tokens(tokens)),
        (text, no_messages, no_tokens) => {
            let set = [text.is_some(), !no_messages, !no_tokens].into_iter().filter(|&set| set);
            Err(Kind::Invalid.error(format!(
                "exactly one of {prefix}prompt, {prefix}messages and {prefix}token_ids \
                 must be set, but {} are",
                set.count()
            )))
        }
    }
}

/// What the lists of an encoded GenerateRequest take when decoded, beyond their size on the wire.
/// An empty message is 2 bytes there and 144 here, so the size alone does not bound the memory.
pub fn generate_list_bytes(message: &[u8]) -> u64 {
    const MESSAGES: u32 = 2;
    const TOKEN_IDS: u32 = 3;
    const STOP: u32 = 6;
    const TOOLS: u32 = 30;
    /// Of a message.
    const TOOL_CALLS: u32 = 31;
    const LOGIT_BIAS: u32 = 40;
    const STOP_TOKEN_IDS: u32 = 42;
    // A vector that doubles holds its old and new buffers at once, and malloc rounds strings up.
    const ENTRY_BYTES: usize = 3 * size_of::<proto::ChatMessage>() + 64;
    const TOKEN_BYTES: usize = 3 * size_of::<u32>();
    let cost = |(tag, payload): (u32, &[u8])| match tag {
        MESSAGES => {
            let calls = fields(payload).filter(|&(tag, _)| tag == TOOL_CALLS).count();
            ((1 + calls) * ENTRY_BYTES) as u64
        }
        STOP => ENTRY_BYTES as u64,
        // A durable request's hash copies the tools, and encodes them again.
        TOOLS => (ENTRY_BYTES + 2 * payload.len()) as u64,
        TOKEN_IDS => (TOKEN_BYTES * payload.len().max(1)) as u64,
        // A durable request's hash copies these two.
        LOGIT_BIAS => 64,
        STOP_TOKEN_IDS => (2 * TOKEN_BYTES * payload.len().max(1)) as u64,
        _ => 0,
    };
    fields(message).map(cost).sum()
}

/// The same for an encoded ConstrainRequest.
pub fn constrain_list_bytes(message: &[u8]) -> u64 {
    const REQUEST: u32 = 2;
    let requests = fields(message).filter(|&(tag, _)| tag == REQUEST);
    requests.map(|(_, request)| generate_list_bytes(request)).sum()
}

/// The same for an encoded RankRequest, whose candidates are then copied into one text.
pub fn rank_list_bytes(message: &[u8]) -> u64 {
    const REQUEST: u32 = 1;
    const CANDIDATES: u32 = 2;
    const CANDIDATE_BYTES: usize = 3 * (size_of::<String>() + size_of::<usize>()) + 32;
    let cost = |(tag, payload): (u32, &[u8])| match tag {
        REQUEST => generate_list_bytes(payload),
        CANDIDATES => (CANDIDATE_BYTES + 3 * payload.len()) as u64,
        _ => 0,
    };
    fields(message).map(cost).sum()
}

/// Each field's number, with its payload if it has a length. It ends where decoding would fail.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (tag, wire_type) = decode_key(&mut rest).ok()?;
        if wire_type == WireType::LengthDelimited {
            let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
            return Some((tag, rest.split_off(..length)?));
        }
        skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
        Some((tag, &[][..]))
    })
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;

    #[test]
    fn the_bound_on_lists_covers_what_decoding_allocates() {
        let empty = proto::GenerateRequest { max_tokens: Some(1), ..Default::default() };
        let tool_calls = vec![Default::default(); 1025];
        let calling = proto::ChatMessage { tool_calls, ..Default::default() };
        for request in [
            proto::GenerateRequest { messages: vec![Default::default(); 1025], ..empty.clone() },
            proto::GenerateRequest { tools: vec![Default::default(); 1025], ..empty.clone() },
            proto::GenerateRequest { messages: vec![calling], ..empty.clone() },
            proto::GenerateRequest { stop: vec![String::new(); 1025], ..empty.clone() },
            proto::GenerateRequest { token_ids: vec![1; 1025], ..empty.clone() },
            proto::GenerateRequest { stop_token_ids: vec![1; 1025], ..empty.clone() },
        ] {
            let encoded = request.encode_to_vec();
            let decoded = proto::GenerateRequest::decode(&encoded[..]).unwrap();
            let calls: usize = decoded.messages.iter().map(|it| it.tool_calls.capacity()).sum();
            let allocated = calls * size_of::<proto::ToolCall>()
                + decoded.tools.capacity() * size_of::<proto::Tool>()
                + decoded.messages.capacity() * size_of::<proto::ChatMessage>()
                + decoded.stop.capacity() * size_of::<String>()
                + (decoded.token_ids.capacity() + decoded.stop_token_ids.capacity())
                    * size_of::<u32>();
            let bound = generate_list_bytes(&encoded);
            assert!(bound >= allocated as u64, "{bound} < {allocated}");

            let outer = proto::ConstrainRequest { request: Some(request), ..Default::default() };
            assert_eq!(constrain_list_bytes(&outer.encode_to_vec()), bound);
        }
        let text = proto::GenerateRequest { prompt: Some("x".repeat(1000)), ..empty };
        assert_eq!(generate_list_bytes(&text.encode_to_vec()), 0);
    }
}
