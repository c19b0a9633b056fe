//! What attention is asked to do: its shape, the rows of a sequence, and the pages that they see.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Backend;

/// Slots in a page of the KV cache.
pub const PAGE_SLOTS: usize = 32;
/// A context is cut into spans at multiples of this many pages.
pub const SPAN_PAGES: usize = 2;
/// The values of softmax state that one head of one row keeps between spans.
pub const SOFTMAX_STATE: usize = 17;
/// The dimensions of a head that share a scale in [`KvType::Q8`].
pub const Q8_GROUP: usize = 32;

/// How keys and values are rounded when they are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    /// 16-bit floats.
    #[default]
    F16,
    // For each `Q8_GROUP` dimensions, `scale = f16(max |x| / 127)`. A code is `x / scale`, rounded
    // to even and held within 127, and it is read back as `f16(code * scale)`.
    /// 8-bit integers, with a scale for every 32.
    Q8,
}

impl KvType {
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8 => "q8",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of a query and of a key.
    pub head_dim: usize,
    /// With latent attention, a value is this many of its key's first dimensions, and is not stored.
    pub latent: Option<usize>,
    /// How many positions a row sees, its own included.
    pub window: Option<usize>,
    /// What a query times a key is multiplied by.
    pub scale: f32,
    pub kv_type: KvType,
}

impl AttentionShape {
    /// Grouped queries over the whole context, at 16 bits and the usual scale.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let (scale, kv_type) = ((head_dim as f32).sqrt().recip(), KvType::F16);
        Self { heads, kv_heads, head_dim, latent: None, window: None, scale, kv_type }
    }

    /// The width of a value, and so of one head's output.
    pub fn value_dim(self) -> usize {
        self.latent.unwrap_or(self.head_dim)
    }
}

/// One sequence's rows in a pass, and what each of them attends to.
///
/// Row `i` is stored in slot `first_slot + i`. Slots below `committed` hold the positions of the same
/// number. Slots from `committed` on hold a tree: slot `committed + j` follows slot `parents[j]`, which is
/// `committed - 1` or an earlier slot of the tree. A row sees its own slot and that slot's ancestors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    /// Which rows of the activations belong to the sequence.
    pub rows: Range<usize>,
    pub first_slot: usize,
    pub committed: usize,
    pub parents: Vec<u32>,
}

impl Segment {
    /// Its rows that lie in a tile of the pass, counted from the tile's first.
    pub fn within(&self, tile: &Range<usize>) -> Self {
        let rows = self.rows.start.max(tile.start)..self.rows.end.min(tile.end);
        let first_slot = self.first_slot + rows.start - self.rows.start;
        let end = first_slot + rows.len();
        Self {
            rows: rows.start - tile.start..rows.end - tile.start,
            first_slot,
            committed: self.committed.min(end),
            parents: self.parents[..end.saturating_sub(self.committed)].to_vec(),
        }
    }

    /// The pages that the rows need, from the latest one at which their first span may begin.
    pub fn pages_seen(&self, window: Option<usize>) -> Range<usize> {
        let earliest_row = self.first_slot.min(self.committed);
        let position = window.map_or(0, |window| (earliest_row + 1).saturating_sub(window));
        let first = position / (SPAN_PAGES * PAGE_SLOTS) * SPAN_PAGES;
        first..(self.first_slot + self.rows.len()).div_ceil(PAGE_SLOTS)
    }
}

/// A page that attention reads.
pub enum PageRef<'a, B: Backend> {
    Held(&'a B::Page),
    /// What [`Backend::save_page`] wrote, at a multiple of 64 bytes. It is used where it lies, so
    /// the buffer needs a [`Backend::fence`] before it is refilled.
    Read {
        buffer: &'a B::Buffer,
        start: usize,
    },
}

impl<B: Backend> Clone for PageRef<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for PageRef<'_, B> {}

/// A run of one sequence's pages. A context is attended in one span, or in several in order.
pub struct Span<'a, B: Backend> {
    pub segment: &'a Segment,
    /// Which of the sequence's pages is `pages[0]`: a multiple of [`SPAN_PAGES`].
    pub first_page: usize,
    pub pages: &'a [PageRef<'a, B>],
    /// The first span, which begins no later than [`Segment::pages_seen`].
    pub opens: bool,
    /// The last span, which holds every slot from the committed prefix's end to the last row's. Any other
    /// has a multiple of [`SPAN_PAGES`] pages.
    pub closes: bool,
}

impl<B: Backend> Span<'_, B> {
    /// Panics unless the span keeps the rules above.
    pub fn check(&self, shape: AttentionShape) {
        let (seen, end) =
            (self.segment.pages_seen(shape.window), self.first_page + self.pages.len());
        let in_committed = |page: usize| page * PAGE_SLOTS <= self.segment.committed;
        assert!(self.first_page.is_multiple_of(SPAN_PAGES), "a span begins inside a block");
        assert!(!self.opens || self.first_page <= seen.start, "the first span begins too late");
        if self.closes {
            assert!(in_committed(self.first_page) && end >= seen.end, "the last span lacks a slot");
        } else {
            assert!(end.is_multiple_of(SPAN_PAGES), "a span ends inside a block");
            assert!(in_committed(end), "a span ends inside the tree");
        }
    }
}
