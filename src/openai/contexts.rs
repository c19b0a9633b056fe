//! Finds the prompts of a request that share a context, as an evaluation's choices do, and has the
//! engine score them in one tree.

use std::collections::BTreeMap;
use std::task::Context;

use super::CompletionRequest;
use queuellm_engine::{Engine, Prompt, RequestHandle, SharedContext};
use queuellm_text::TokenId;

/// A prompt joins others if at least one in so many of its tokens is shared.
const LEAST_SHARE: usize = 3;

#[derive(Default)]
pub struct Contexts {
    running: Vec<SharedContext>,
    /// By choice, the handles of those that went in with an earlier one.
    ahead: BTreeMap<usize, RequestHandle>,
    /// They did not fit in memory together.
    are_apart: bool,
}

impl Contexts {
    /// The handle of a choice, unless it is to be submitted by itself.
    pub fn submit(
        &mut self,
        completion: &CompletionRequest,
        choice: usize,
        engine: &Engine,
    ) -> Option<RequestHandle> {
        let may_share =
            !self.are_apart && completion.n == 1 && completion.request.can_share_a_context();
        if may_share && !self.ahead.contains_key(&choice) {
            let later = completion.prompts.iter().enumerate().skip(choice);
            let waiting = later.filter(|(index, _)| !self.ahead.contains_key(index));
            let (choices, prompts): (Vec<_>, Vec<_>) = group(waiting).into_iter().unzip();
            if choices.len() > 1 && choices[0] == choice {
                let submitted =
                    engine.submit_sharing_a_context(completion.request.clone(), &prompts);
                self.are_apart = submitted.is_none();
                let (context, handles) = submitted?;
                self.running.push(context);
                self.ahead.extend(choices.into_iter().zip(handles));
            }
        }
        self.ahead.remove(&choice)
    }

    /// Gives the handles their events.
    pub fn poll(&mut self, context: &mut Context<'_>) {
        self.running.retain_mut(|shared| shared.poll(context).is_pending());
    }

    /// Cancels them all, and shares no context again.
    pub fn give_up(&mut self) {
        *self = Self { are_apart: true, ..Self::default() };
    }
}

/// The first prompt that is given as tokens, and those that can share its context.
fn group<'a>(prompts: impl Iterator<Item = (usize, &'a Prompt)>) -> Vec<(usize, &'a [TokenId])> {
    let (mut members, mut common, mut longest) = (Vec::<(usize, &[TokenId])>::new(), usize::MAX, 0);
    for (choice, prompt) in prompts {
        let Prompt::Tokens(tokens) = prompt else { continue };
        let first = members.first().map_or(&tokens[..], |first| first.1);
        let shared = first.iter().zip(tokens).take_while(|(a, b)| a == b).count().min(common);
        let length = tokens.len().max(longest);
        if LEAST_SHARE * shared >= length && length - shared <= SharedContext::MOST_TAIL_TOKENS {
            members.push((choice, tokens));
            (common, longest) = (shared, length);
        }
    }
    members
}
