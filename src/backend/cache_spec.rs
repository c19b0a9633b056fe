//! What a layer remembers of a sequence.

use super::{AttentionShape, DeltaShape, EntryShape};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CacheSpec {
    /// Keys and values, in a page for every [`PAGE_SLOTS`](super::PAGE_SLOTS) tokens: all of them, or
    /// those of a window.
    Attention(AttentionShape),
    /// A page for as many tokens, of vectors that a pass picks from.
    Entries(EntryShape),
    /// One page, which every token rewrites.
    Recurrent(DeltaShape),
}

impl CacheSpec {
    pub fn attention(self) -> Option<AttentionShape> {
        match self {
            Self::Attention(shape) => Some(shape),
            _ => None,
        }
    }

    pub fn entries(self) -> Option<EntryShape> {
        match self {
            Self::Entries(shape) => Some(shape),
            _ => None,
        }
    }
}
