//! How a page holds keys and values, and how they get there.
//!
//! Each KV head has its keys and then its values. Keys are transposed, a slot to a lane, so that a
//! score is the same sum over the head whichever slot its key is in. Values are a slot to a row.
//! A latent page has only the rows, as wide as a key.

use std::ops::Range;

use half::f16;

use crate::cpu::pool::Pool;
use crate::cpu::simd::{LINE, MAX_LANES, Simd};
use crate::cpu::slab::Page;
use crate::cpu::storage::Rows;
use crate::{AttentionShape, KvType, PAGE_SLOTS, Q8_GROUP, Segment};

/// Larger heads would not fit a thread's scratch memory.
pub const MAX_HEAD_DIM: usize = 2048;

pub fn page_bytes(shape: AttentionShape) -> usize {
    shape.kv_heads * Layout::of(shape).head_bytes()
}

/// One KV head's share of a page.
#[derive(Clone, Copy)]
pub struct Layout {
    pub keys: Option<Part>,
    pub rows: Part,
}

/// A head's keys or its values: a number for each slot and dimension, and then any scales.
#[derive(Clone, Copy)]
pub struct Part {
    pub kv_type: KvType,
    transposed: bool,
    /// Where the part begins among its head's bytes.
    start: usize,
    /// Dimensions. Zeros fill a row up to whole vectors.
    pub width: usize,
}

impl Layout {
    pub fn of(AttentionShape { head_dim, latent, kv_type, .. }: AttentionShape) -> Self {
        let keys = Part { kv_type, transposed: true, start: 0, width: head_dim };
        let keys = latent.is_none().then_some(keys);
        let (start, width) = (keys.map_or(0, Part::end), head_dim.next_multiple_of(MAX_LANES));
        Self { keys, rows: Part { kv_type, transposed: false, start, width } }
    }

    #[inline(always)]
    pub fn head_bytes(self) -> usize {
        self.rows.end()
    }

    #[inline(always)]
    pub fn head(self, head: usize) -> Range<usize> {
        head * self.head_bytes()..(head + 1) * self.head_bytes()
    }
}

impl Part {
    /// Scales for each slot.
    #[inline(always)]
    pub fn groups(self) -> usize {
        match self.kv_type {
            KvType::F16 => 0,
            KvType::Q8 => self.width.div_ceil(Q8_GROUP),
        }
    }

    #[inline(always)]
    fn number_bytes(self) -> usize {
        match self.kv_type {
            KvType::F16 => 2,
            KvType::Q8 => 1,
        }
    }

    #[inline(always)]
    pub fn numbers(self) -> Range<usize> {
        self.start..self.start + PAGE_SLOTS * self.width * self.number_bytes()
    }

    #[inline(always)]
    pub fn scales(self) -> Range<usize> {
        self.numbers().end..self.numbers().end + PAGE_SLOTS * self.groups() * size_of::<f16>()
    }

    #[inline(always)]
    fn end(self) -> usize {
        self.scales().end.next_multiple_of(LINE)
    }

    /// The index of a slot's first item, of `count` that every slot has, and the step to its next.
    #[inline(always)]
    fn items(self, slot: usize, count: usize) -> (usize, usize) {
        if self.transposed { (slot, PAGE_SLOTS) } else { (slot * count, 1) }
    }

    /// The runs of bytes that belong to a slot.
    fn runs(self, slot: usize) -> impl Iterator<Item = Range<usize>> {
        let numbers = (self.numbers().start, self.width, self.number_bytes());
        let scales = (self.scales().start, self.groups(), size_of::<f16>());
        [numbers, scales].into_iter().flat_map(move |(start, count, size)| {
            let (runs, len) = if self.transposed { (count, size) } else { (1, count * size) };
            let starts = (0..runs).map(move |run| start + (run * PAGE_SLOTS + slot) * len);
            starts.map(move |start| start..start + len)
        })
    }

    #[inline(always)]
    fn store<S: Simd>(self, s: S, slot: usize, values: &[f32], head: &mut [u8]) {
        let (first, step) = self.items(slot, self.width);
        match self.kv_type {
            KvType::F16 => {
                let numbers = head[self.numbers()].as_chunks_mut().0;
                for (vector, values) in values.chunks(S::LANES).enumerate() {
                    let mut rounded = [0; MAX_LANES];
                    s.store_f16(s.load_some(values), &mut rounded);
                    for i in 0..values.len() {
                        numbers[first + (vector * S::LANES + i) * step] = rounded[i].to_le_bytes();
                    }
                }
            }
            KvType::Q8 => {
                let (first_scale, _) = self.items(slot, self.groups());
                for (group, values) in values.chunks(Q8_GROUP).enumerate() {
                    let (scale, codes) = quantize(values);
                    head[self.scales()].as_chunks_mut().0[first_scale + group * step] =
                        scale.to_le_bytes();
                    let numbers = &mut head[self.numbers()];
                    for i in 0..values.len() {
                        numbers[first + (group * Q8_GROUP + i) * step] = codes[i];
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn quantize(values: &[f32]) -> (f16, [u8; Q8_GROUP]) {
    // Magnitudes are ordered as their bits are, and that way a NaN is the greatest and survives.
    let mut greatest = 0;
    for value in values {
        greatest = greatest.max(value.abs().to_bits());
    }
    let scale = f16::from_f32(f32::from_bits(greatest) / 127.0);
    let (mut codes, divisor) = ([0; Q8_GROUP], scale.to_f32());
    for i in 0..values.len() {
        // Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits.
        codes[i] = ((values[i] / divisor).clamp(-127.0, 127.0) + 12_582_912.0).to_bits() as u8;
    }
    (scale, codes)
}

pub fn store<S: Simd>(
    s: S,
    pool: &Pool,
    shape: AttentionShape,
    [k, v]: [&Rows; 2],
    sequences: &mut [(&Segment, usize, &mut [Page])],
) {
    assert_eq!(k.cols, shape.kv_heads * shape.head_dim);
    let (sequences, layout) = (&*sequences, Layout::of(shape));
    pool.run(shape.kv_heads, 8 * k.rows * k.cols, &|head, _| {
        let cols = head * shape.head_dim..(head + 1) * shape.head_dim;
        s.enter(
            #[inline(always)]
            || {
                for (segment, first_page, pages) in sequences {
                    for (row, slot) in segment.rows.clone().zip(segment.first_slot..) {
                        let page = &pages[slot / PAGE_SLOTS - first_page];
                        // SAFETY: the pages are borrowed exclusively, and each unit has its own head.
                        let bytes = unsafe { page.part(layout.head(head)) };
                        let (slot, mut row_source) = (slot % PAGE_SLOTS, k);
                        if let Some(keys) = layout.keys {
                            keys.store(s, slot, &k.row(row)[cols.clone()], bytes);
                            row_source = v;
                        }
                        layout.rows.store(s, slot, &row_source.row(row)[cols.clone()], bytes);
                    }
                }
            },
        );
    });
}

pub fn move_slots(
    pool: &Pool,
    shape: AttentionShape,
    pages: &mut [Page],
    moves: &[(usize, usize)],
) {
    let (pages, layout) = (&*pages, Layout::of(shape));
    pool.run(shape.kv_heads, 8 * moves.len() * shape.kv_heads * shape.head_dim, &|head, _| {
        let start = layout.head(head).start;
        let in_page = |run: Range<usize>| start + run.start..start + run.end;
        for &(from, to) in moves.iter().filter(|(from, to)| from != to) {
            let (source, target) = (&pages[from / PAGE_SLOTS], &pages[to / PAGE_SLOTS]);
            for part in layout.keys.into_iter().chain([layout.rows]) {
                for (from, to) in part.runs(from % PAGE_SLOTS).zip(part.runs(to % PAGE_SLOTS)) {
                    // SAFETY: the pages are borrowed exclusively, each unit has a head of its own,
                    // and different slots do not overlap.
                    unsafe { target.part::<u8>(in_page(to)) }
                        .copy_from_slice(source.get(in_page(from)));
                }
            }
        }
    });
}
