//! From a request's messages to a prompt, and whether the output then begins as thinking.

use super::{ChatRequest, Constraint};
use queuellm_base::error::Result;
use queuellm_text::date::Date;
use queuellm_text::{ChatEnding, ChatOptions, Message, ReasoningFamily, TokenId, Tokenizer};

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
    chat.thinking.or(budgeted(constraint).filter(|_| tokenizer.thinking_marks().is_some()))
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
    let mut tokens =
        tokenizer.encode_chat(&messages, ChatOptions { thinking: switch, ending, date })?;
    let is_reply = ending == ChatEnding::GenerationPrompt;
    let Some(marks) = tokenizer.thinking_marks() else {
        return Ok(Encoded { tokens, is_reply, thinking: false });
    };
    let mut last = match ending {
        ChatEnding::Continued => tokens.iter().copied().rfind(|&id| tokenizer.is_control(id)),
        _ => last_visible(tokenizer, &tokens),
    };
    // R1's first template leaves it to the model to open a thought, so only an empty one prevents that.
    let thinks_anyway = tokenizer.reasoning_family().is_some() && !tokenizer.has_thinking_switch();
    let is_marked = last == Some(marks.open) || last == Some(marks.close);
    if switch == Some(false) && is_reply && thinks_anyway && !is_marked {
        set_thinking(tokenizer, &mut tokens, true)?;
        last = Some(marks.open);
    }
    // A template with no switch may open a thought anyway, but none is forced on a model.
    let forced = budgeted(constraint).or(switch.filter(|&on| !on));
    settle(tokenizer, tokens, last, forced).map(|encoded| Encoded { is_reply, ..encoded })
}

/// For a prompt of plain text or of token ids.
pub fn plain(
    tokenizer: &Tokenizer,
    tokens: Vec<TokenId>,
    constraint: Option<&Constraint>,
) -> Result<Encoded> {
    let last = last_visible(tokenizer, &tokens);
    settle(tokenizer, tokens, last, budgeted(constraint))
}

fn ending(chat: &ChatRequest, messages: &[Message]) -> ChatEnding {
    let is_begun = messages.last().is_some_and(|last| last.role == "assistant");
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

fn last_visible(tokenizer: &Tokenizer, tokens: &[TokenId]) -> Option<TokenId> {
    tokens.iter().copied().rfind(|&token| !tokenizer.token_bytes(token).trim_ascii().is_empty())
}

/// A prompt is inside a thought if `last` opens one. If that is `forced` otherwise, it gets a mark.
fn settle(
    tokenizer: &Tokenizer,
    mut tokens: Vec<TokenId>,
    last: Option<TokenId>,
    forced: Option<bool>,
) -> Result<Encoded> {
    let marks = tokenizer.thinking_marks();
    let is_open = marks.is_some_and(|marks| last == Some(marks.open));
    let thinking = forced.filter(|_| marks.is_some() && !tokens.is_empty()).unwrap_or(is_open);
    if thinking != is_open {
        set_thinking(tokenizer, &mut tokens, thinking)?;
    }
    Ok(Encoded { tokens, is_reply: false, thinking })
}

fn set_thinking(tokenizer: &Tokenizer, tokens: &mut Vec<TokenId>, on: bool) -> Result<()> {
    let [after_open, after_close] = ReasoningFamily::gaps(tokenizer.reasoning_family());
    tokens
        .extend(tokenizer.thinking_marks().map(|marks| if on { marks.open } else { marks.close }));
    tokens.extend(tokenizer.encode_fragment(if on { after_open } else { after_close })?);
    Ok(())
}
