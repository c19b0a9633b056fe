//! What a layer remembers of a sequence.

use super::{AttentionShape, DeltaShape};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CacheSpec {
    /// Keys and values, in a page for every [`PAGE_SLOTS`](super::PAGE_SLOTS) tokens: all of them, or
    /// those of a window.
    Attention(AttentionShape),
    /// One page, which every token rewrites.
    Recurrent(DeltaShape),
}

impl CacheSpec {
    pub fn attention(self) -> Option<AttentionShape> {
        match self {
            Self::Attention(shape) => Some(shape),
            Self::Recurrent(_) => None,
        }
    }
}
