//! Caches whose pages are lists of *entries*, which a pass picks from one by one: the keys of an indexer,
//! the keys and values of sparse attention, and the inputs of a pool.
//!
//! An entry is one vector in one run of bytes, the same on every backend. So it can be read from the
//! disk without the rest of its page.

use half::f16;

use super::{AttentionShape, Backend, KvType, PAGE_SLOTS, Q8_GROUP};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct EntryShape {
    /// The values in an entry.
    pub width: usize,
    /// How many tokens make one entry. It is in the page of the last of them.
    pub pool: usize,
    /// How many positions a row looks back over, its own included.
    pub window: Option<usize>,
    pub kv_type: KvType,
    pub purpose: EntryPurpose,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EntryPurpose {
    /// Every row scores them all, with so many heads.
    Scored { heads: usize },
    /// A row attends to them all, or to `most` that it has selected. The shape has 16 bits and no window.
    Attended { shape: AttentionShape, most: Option<usize> },
    /// They wait to go into another entry.
    Staged,
}

impl EntryShape {
    /// One entry of 16-bit floats for every token.
    pub fn new(width: usize, purpose: EntryPurpose) -> Self {
        Self { width, pool: 1, window: None, kv_type: KvType::F16, purpose }
    }

    /// Each entry is a slot of attention: the keys of all heads, and then any values.
    pub fn attended(shape: AttentionShape, most: Option<usize>) -> Self {
        let width = shape.kv_heads * shape.head_dim * if shape.latent.is_some() { 1 } else { 2 };
        let gathered = AttentionShape { window: None, kv_type: KvType::F16, ..shape };
        let entries = Self::new(width, EntryPurpose::Attended { shape: gathered, most });
        Self { window: shape.window, kv_type: shape.kv_type, ..entries }
    }

    /// The shape of the pages that these entries are gathered into.
    pub fn attention(self) -> Option<AttentionShape> {
        match self.purpose {
            EntryPurpose::Attended { shape, .. } => Some(shape),
            _ => None,
        }
    }

    /// Whether a pass reads only a few of a long sequence's entries.
    pub fn is_selected(self) -> bool {
        matches!(self.purpose, EntryPurpose::Attended { most: Some(_), .. })
    }

    pub fn per_page(self) -> usize {
        PAGE_SLOTS.div_ceil(self.pool)
    }

    /// The *place* of the entry that ends in a slot: its index, counted through a sequence's pages.
    pub fn place(self, slot: usize) -> usize {
        slot / PAGE_SLOTS * self.per_page() + slot % PAGE_SLOTS / self.pool
    }

    /// At 8 bits, an entry is the codes of whole groups, and then the groups' scales.
    pub fn entry_bytes(self) -> usize {
        let bytes = match self.kv_type {
            KvType::F16 => self.width * size_of::<f16>(),
            KvType::Q8 => self.scales_start() / Q8_GROUP * (Q8_GROUP + size_of::<f16>()),
        };
        bytes.next_multiple_of(size_of::<u32>())
    }

    pub fn scales_start(self) -> usize {
        self.width.next_multiple_of(Q8_GROUP)
    }

    pub fn page_bytes(self) -> usize {
        (self.per_page() * self.entry_bytes()).next_multiple_of(64)
    }

    /// The page that a place is in, and the bytes that it takes there.
    pub fn locate(self, place: usize) -> (usize, std::ops::Range<usize>) {
        let start = place % self.per_page() * self.entry_bytes();
        (place / self.per_page(), start..start + self.entry_bytes())
    }

    /// Rounds as [`KvType`] says.
    pub fn encode(self, values: &[f32], entry: &mut [u8]) {
        assert_eq!(values.len(), self.width);
        entry.fill(0);
        if self.kv_type == KvType::F16 {
            let halves = entry.as_chunks_mut().0.iter_mut().zip(values);
            return halves.for_each(|(half, &value)| *half = f16::from_f32(value).to_le_bytes());
        }
        let (codes, scales) = entry.split_at_mut(self.scales_start());
        let groups = codes.chunks_mut(Q8_GROUP).zip(scales.as_chunks_mut().0);
        for (values, (codes, stored_scale)) in values.chunks(Q8_GROUP).zip(groups) {
            // Magnitudes are ordered as their bits are, and that way a NaN is the greatest and survives.
            let greatest = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
            let scale = f16::from_f32(f32::from_bits(greatest) / 127.0);
            *stored_scale = scale.to_le_bytes();
            for (code, value) in codes.iter_mut().zip(values) {
                *code = (value / scale.to_f32()).round_ties_even().clamp(-127.0, 127.0) as i8 as u8;
            }
        }
    }

    pub fn decode(self, entry: &[u8]) -> impl Iterator<Item = f16> {
        let half = |at: usize| f16::from_le_bytes([entry[at], entry[at + 1]]);
        (0..self.width).map(move |i| match self.kv_type {
            KvType::F16 => half(2 * i),
            KvType::Q8 => {
                let scale = half(self.scales_start() + i / Q8_GROUP * 2);
                f16::from_f32(f32::from(entry[i] as i8) * scale.to_f32())
            }
        })
    }
}

/// An entry that an operation reads. `start` is in bytes, and a multiple of four.
pub enum EntryRef<'a, B: Backend> {
    Held {
        page: &'a B::Page,
        start: usize,
    },
    /// It is used where it lies, so the buffer needs a [`Backend::fence`] before it is refilled.
    Read {
        buffer: &'a B::Buffer,
        start: usize,
    },
}

impl<B: Backend> Clone for EntryRef<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for EntryRef<'_, B> {}

/// Entries, and the slots of attention's pages that they go to, one after another.
pub struct Gather<'a, B: Backend> {
    pub entries: &'a [EntryRef<'a, B>],
    pub first_slot: usize,
    pub pages: &'a mut [B::Page],
}

/// How the inputs of a run of tokens become one vector: channel by channel, the sum of their values
/// weighted by the softmax of their gates. With no gates, that is their mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolShape {
    /// Of the result.
    pub width: usize,
    pub tokens: usize,
    /// A token has two halves of that width. The second goes into its own pool, and the first into the next.
    pub overlaps: bool,
    pub is_gated: bool,
}

impl PoolShape {
    /// Of a token's values, of its gates, and of a row of their biases.
    pub fn input_width(self) -> usize {
        self.width << usize::from(self.overlaps)
    }

    /// The most tokens that go into a pool.
    pub fn reach(self) -> usize {
        self.tokens << usize::from(self.overlaps)
    }

    /// A token's entry is its values, and then any gates.
    pub fn inputs(self) -> EntryShape {
        let width = self.input_width() << usize::from(self.is_gated);
        EntryShape { window: Some(self.reach()), ..EntryShape::new(width, EntryPurpose::Staged) }
    }

    /// Undoes [`PoolShape::inputs`].
    pub fn of_inputs(inputs: EntryShape, tokens: usize, is_gated: bool) -> Self {
        let overlaps = inputs.window != Some(tokens);
        let width = inputs.width >> (usize::from(overlaps) + usize::from(is_gated));
        Self { width, tokens, overlaps, is_gated }
    }

    /// The first channel that a pool takes from the input at `index`, of `count`.
    pub fn first_channel(self, index: usize, count: usize) -> usize {
        if self.overlaps && index + self.tokens >= count { self.width } else { 0 }
    }
}
