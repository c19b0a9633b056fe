//! From a request's messages to a prompt, and whether the output then begins as thinking.

use super::{ChatRequest, Constraint};
use queuellm_base::error::Result;
use queuellm_text::calls::Start;
use queuellm_text::date::Date;
use queuellm_text::{ChatEnding, ChatOptions, Message, Part, ReasoningSyntax, TokenId, Tokenizer};

pub struct Encoded {
    pub tokens: Vec<TokenId>,
    /// The output starts a text of its own, rather than continuing the prompt's.
    pub is_reply: bool,
    /// The prompt ends inside a thinking block.
    pub thinking: bool,
}

/// The state of the thinking switch. Under a grammar that is the budget, for a model that can think.
pub fn thinking_switch(
    tokenizer: &Tokenizer,
    chat: &ChatRequest,
    constraint: Option<&Constraint>,
) -> Option<bool> {
    let budgeted = budgeted(constraint).filter(|_| tokenizer.reasoning().is_some());
    chat.thinking.or(budgeted).or(chat.asks_for_effort().then_some(true))
}

/// Where a prompt leaves a reply that may call tools.
pub fn reply_start(
    tokenizer: &Tokenizer,
    prompt: &Encoded,
    switch: Option<bool>,
    constraint: Option<&Constraint>,
) -> Start {
    let is_undecided =
        tokenizer.reasoning().is_some_and(|it| it.is_undecided(&prompt.tokens, tokenizer));
    match (prompt.thinking, prompt.is_reply && is_undecided) {
        (true, _) if budgeted(constraint) == Some(true) => Start::Budgeted,
        (true, _) => Start::Reasoning,
        (false, true) if switch == Some(false) => Start::Direct,
        (false, true) => Start::Undecided,
        (false, false) => Start::Answer,
    }
}

fn budgeted(constraint: Option<&Constraint>) -> Option<bool> {
    constraint.map(|constraint| constraint.thinking_budget > 0)
}

pub fn encode_chat(
    tokenizer: &Tokenizer,
    mut messages: Vec<Message>,
    (chat, date): (&ChatRequest, Date),
    constraint: Option<&Constraint>,
) -> Result<Encoded> {
    let ending = ending(chat, &messages);
    describe_format(&mut messages, chat, constraint, ending);
    let switch = thinking_switch(tokenizer, chat, constraint);
    let options = ChatOptions {
        thinking: switch,
        ending,
        date,
        tools: &chat.tools,
        effort: chat.reasoning_effort.as_deref(),
        variables: Some(&chat.template_variables),
    };
    let mut tokens = tokenizer.encode_chat(&messages, options)?;
    let is_reply = ending == ChatEnding::GenerationPrompt;
    let Some(reasoning) = tokenizer.reasoning() else {
        return Ok(Encoded { tokens, is_reply, thinking: false });
    };
    let mut is_open = reasoning.is_open(&tokens, ending == ChatEnding::Continued, tokenizer);
    // A call has a channel of its own, so the prompt cannot choose one. The grammar keeps reasoning out.
    let has_channels = matches!(reasoning.syntax, ReasoningSyntax::Channels(_));
    if has_channels && switch == Some(false) && !is_open && chat.has_call_grammar(constraint) {
        return Ok(Encoded { tokens, is_reply, thinking: false });
    }
    // Where the template has no switch and the model opens its own reasoning, only an empty block prevents it.
    let thinks_anyway = tokenizer.reasoning_format().is_some() && !tokenizer.has_thinking_switch();
    if switch == Some(false)
        && is_reply
        && thinks_anyway
        && reasoning.is_undecided(&tokens, tokenizer)
    {
        reasoning.lead_to(Part::Reasoning, &mut tokens, is_open, tokenizer);
        is_open = true;
    }
    // Switching thinking off closes open reasoning. Only a grammar's budget opens it.
    let forced = budgeted(constraint).or(switch.filter(|&on| !on));
    Ok(Encoded { is_reply, ..settle(tokenizer, tokens, is_open, forced) })
}

/// For a prompt of plain text or of token ids.
pub fn plain(
    tokenizer: &Tokenizer,
    tokens: Vec<TokenId>,
    constraint: Option<&Constraint>,
) -> Result<Encoded> {
    let is_open = tokenizer.reasoning().is_some_and(|it| it.is_open(&tokens, false, tokenizer));
    Ok(settle(tokenizer, tokens, is_open, budgeted(constraint)))
}

fn ending(chat: &ChatRequest, messages: &[Message]) -> ChatEnding {
    let is_begun =
        messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
    match (chat.continue_final_message, chat.add_generation_prompt) {
        (Some(true), _) => ChatEnding::Continued,
        (None, None) if is_begun => ChatEnding::Continued,
        (_, Some(false)) => ChatEnding::Closed,
        _ => ChatEnding::GenerationPrompt,
    }
}

/// The most text that a schema's descriptions add to a conversation.
pub fn description_bytes(chat: &ChatRequest, constraint: Option<&Constraint>) -> usize {
    descriptions(chat, constraint).iter().map(|text| text.len()).sum()
}

fn descriptions<'a>(chat: &'a ChatRequest, constraint: Option<&'a Constraint>) -> [&'a str; 2] {
    let own = constraint.map(|constraint| constraint.grammar.descriptions());
    [chat.format_description.as_deref(), own].map(Option::unwrap_or_default)
}

/// A mask cannot tell the model what a property means. The text joins the last user message, since
/// some templates refuse a system message, and others would drop their own for it.
fn describe_format(
    messages: &mut Vec<Message>,
    chat: &ChatRequest,
    constraint: Option<&Constraint>,
    ending: ChatEnding,
) {
    if description_bytes(chat, constraint) == 0 {
        return;
    }
    let parts = descriptions(chat, constraint).into_iter().filter(|text| !text.is_empty());
    let text = Vec::from_iter(["Answer in JSON."].into_iter().chain(parts)).join("\n");
    let closed = messages.len() - usize::from(ending == ChatEnding::Continued);
    match messages[..closed].iter_mut().rfind(|message| message.role == "user") {
        Some(message) => message.content.extend(["\n\n", &text]),
        None => messages.insert(closed, Message::new("user", text)),
    }
}

/// Ends the prompt inside or outside reasoning, if that is `forced`.
fn settle(
    tokenizer: &Tokenizer,
    mut tokens: Vec<TokenId>,
    is_open: bool,
    forced: Option<bool>,
) -> Encoded {
    let mut thinking = is_open;
    if let Some((reasoning, on)) = tokenizer.reasoning().zip(forced).filter(|_| !tokens.is_empty())
    {
        let part = if on { Part::Reasoning } else { Part::Text };
        reasoning.lead_to(part, &mut tokens, is_open, tokenizer);
        thinking = on;
    }
    Encoded { tokens, is_reply: false, thinking }
}
