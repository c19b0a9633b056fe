//! What a server with `require_grammar` refuses: any way of getting text that no loaded grammar holds.

use clap::ValueEnum;

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_config::{FreeText, ServerSettings};
use queuellm_engine::Request;

/// Refuses a request with no loaded grammar. `remedy` says how to name one.
pub fn check_unconstrained(settings: &ServerSettings, remedy: &str) -> Result<(), ApiError> {
    if settings.require_grammar {
        return Err(Kind::Precondition.error(format!(
            "this server answers only under a loaded grammar (server.require_grammar): {remedy}"
        )));
    }
    Ok(())
}

/// Refuses what would come beside a constrained answer, unless the operator allows it.
pub fn check_extras(
    settings: &ServerSettings,
    request: &Request,
    (echo, thinking_budget): (bool, u32),
) -> Result<(), ApiError> {
    if settings.require_grammar && request.params.chat.may_call() {
        let message = "tools would return text outside the grammar, which this server refuses \
                       (server.require_grammar)";
        return Err(Kind::Precondition.error(message).about("tools"));
    }
    let asked = [
        (echo, "echo", FreeText::Echo),
        (request.params.prompt_logprobs, "prompt_logprobs", FreeText::Echo),
        (thinking_budget > 0, "thinking_budget", FreeText::ThinkingBudget),
        (request.params.chat.asks_for_effort(), "reasoning_effort", FreeText::ThinkingBudget),
        (request.params.top_logprobs > 0, "top_logprobs", FreeText::TopLogprobs),
    ];
    let is_refused = |kind| settings.require_grammar && !settings.allow_free_text.contains(&kind);
    let Some((_, field, kind)) = asked.into_iter().find(|&(is, _, kind)| is && is_refused(kind))
    else {
        return Ok(());
    };
    let name = kind.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
    let message = format!(
        "{field} would return text outside the grammar, which this server refuses \
         (server.require_grammar) unless it is started with --allow-free-text {name}"
    );
    Err(Kind::Precondition.error(message).about(field))
}
