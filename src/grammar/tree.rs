//! The tentative continuations of a committed text.

use super::GrammarError;
use queuellm_text::TokenId;

const MAX_STATES: usize = 16_384;

/// A place in the grammar, valid for its matcher until the next commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct State(u32);

impl State {
    pub(crate) const COMMITTED: Self = Self(0);
}

struct Branch<T> {
    parent: State,
    token: TokenId,
    note: T,
}

/// A state is its path of tokens, which no eviction can take away. The note is a shortcut.
pub struct Tree<T> {
    branches: Vec<Branch<T>>,
}

impl<T> Tree<T> {
    pub const MAX_BYTES: u64 = (MAX_STATES * size_of::<Branch<T>>()) as u64;

    pub fn new(note: T) -> Self {
        Self { branches: vec![Branch { parent: State::COMMITTED, token: 0, note }] }
    }

    pub fn add(&mut self, parent: State, token: TokenId, note: T) -> Result<State, GrammarError> {
        if self.branches.len() == MAX_STATES {
            return Err(GrammarError::Stuck(format!("more than {MAX_STATES} tentative states")));
        }
        self.branches.push(Branch { parent, token, note });
        Ok(State(self.branches.len() as u32 - 1))
    }

    pub fn check(&self, state: State) -> Result<(), GrammarError> {
        if state.0 as usize >= self.branches.len() {
            return Err(GrammarError::Stuck("the tentative state was discarded".into()));
        }
        Ok(())
    }

    pub fn note(&mut self, state: State) -> &mut T {
        &mut self.branches[state.0 as usize].note
    }

    /// The parent and the token that led from it; nothing for the committed state.
    pub fn origin(&self, state: State) -> Option<(State, TokenId)> {
        let branch = &self.branches[state.0 as usize];
        (state != State::COMMITTED).then_some((branch.parent, branch.token))
    }

    pub fn discard_tentative(&mut self) {
        self.branches.truncate(1);
    }
}
