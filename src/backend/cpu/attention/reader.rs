//! One KV head of a span's pages, in the one form that tiles read: f16, with the keys transposed.
//!
//! A plain f16 page is read where it lies. Any other is unpacked into scratch memory, where a
//! block's pages stay while every tile of a unit uses them.

use std::ops::Range;

use super::page::{Layout, Part};
use crate::cpu::Cpu;
use crate::cpu::simd::Simd;
use crate::cpu::storage::as_bytes;
use crate::{AttentionShape, KvType, PAGE_SLOTS, PageRef, Q8_GROUP, SPAN_PAGES, Span};

pub struct Reader<'a, S> {
    s: S,
    source: PageSource<'a>,
    keys: Unpacked<'a>,
    values: Unpacked<'a>,
}

struct PageSource<'a> {
    head_dim: usize,
    layout: Layout,
    span: &'a Span<'a, Cpu>,
    /// The bytes of a page that belong to the head.
    head: Range<usize>,
}

/// Room for the pages of one block.
struct Unpacked<'a> {
    pages: [Option<usize>; SPAN_PAGES],
    halves: &'a mut [u16],
}

/// The f16 of scratch memory that a reader needs for its keys, and for its values.
pub fn scratch_halves(shape: AttentionShape) -> [usize; 2] {
    let (block, packed) =
        (SPAN_PAGES * PAGE_SLOTS * Layout::of(shape).rows.width, shape.kv_type != KvType::F16);
    [packed || shape.latent.is_some(), packed].map(|unpacks| if unpacks { block } else { 0 })
}

impl<'a, S: Simd> Reader<'a, S> {
    pub fn new(
        s: S,
        shape: AttentionShape,
        span: &'a Span<'a, Cpu>,
        head: usize,
        scratch: &'a mut [u16],
    ) -> Self {
        let (keys, values) = scratch.split_at_mut(scratch_halves(shape)[0]);
        let [keys, values] = [keys, values].map(|halves| Unpacked { pages: [None; _], halves });
        let layout = Layout::of(shape);
        let head = layout.head(head);
        Self {
            s,
            source: PageSource { head_dim: shape.head_dim, layout, span, head },
            keys,
            values,
        }
    }

    /// The bytes of a page as it is stored, or none if it is past the span's end.
    #[inline(always)]
    pub fn stored(&self, page: usize) -> &'a [u8] {
        self.source.stored(page)
    }

    /// The f16 from one slot's values to the next one's.
    #[inline(always)]
    pub fn row_width(&self) -> usize {
        self.source.layout.rows.width
    }

    /// For each dimension, every slot's key.
    #[inline(always)]
    pub fn keys(&mut self, page: usize) -> &[[u8; 2 * PAGE_SLOTS]] {
        let (s, source) = (self.s, &self.source);
        let bytes = match source.layout.keys {
            Some(part) if part.kv_type == KvType::F16 => &source.stored(page)[part.numbers()],
            Some(part) => self.keys.get(page, |out| widen_keys(s, part, source.stored(page), out)),
            None => self.keys.get(page, |out| transpose(s, self.values.rows(s, source, page), out)),
        };
        &bytes.as_chunks().0[..source.head_dim]
    }

    /// A row for each slot.
    #[inline(always)]
    pub fn values(&mut self, page: usize) -> &[u8] {
        self.values.rows(self.s, &self.source, page)
    }
}

impl<'a> PageSource<'a> {
    #[inline(always)]
    fn stored(&self, page: usize) -> &'a [u8] {
        let head = self.head.clone();
        match self.span.pages.get(page - self.span.first_page) {
            Some(PageRef::Held(page)) => page.get(head),
            Some(PageRef::Read { buffer, start }) => &buffer[*start..][head],
            None => &[],
        }
    }
}

impl<'a> Unpacked<'a> {
    #[inline(always)]
    fn get(&mut self, page: usize, unpack: impl FnOnce(&mut [u16])) -> &[u8] {
        let (place, len) = (page % SPAN_PAGES, self.halves.len() / SPAN_PAGES);
        let halves = &mut self.halves[place * len..][..len];
        if self.pages[place].replace(page) != Some(page) {
            unpack(halves);
        }
        as_bytes(halves)
    }

    #[inline(always)]
    fn rows<S: Simd>(&mut self, s: S, source: &PageSource<'a>, page: usize) -> &[u8] {
        let (part, stored) = (source.layout.rows, source.stored(page));
        match part.kv_type {
            KvType::F16 => &stored[part.numbers()],
            KvType::Q8 => self.get(page, |out| widen_rows(s, part, stored, out)),
        }
    }
}

#[inline(never)]
fn widen_keys<S: Simd>(s: S, part: Part, head: &[u8], out: &mut [u16]) {
    let codes = head[part.numbers()].as_chunks::<PAGE_SLOTS>().0.chunks(Q8_GROUP);
    let scales = head[part.scales()].as_chunks::<{ 2 * PAGE_SLOTS }>().0;
    let outs = out.as_chunks_mut::<PAGE_SLOTS>().0.chunks_mut(Q8_GROUP);
    s.enter(
        #[inline(always)]
        move || {
            for ((codes, &scales), out) in codes.zip(scales).zip(outs) {
                for (codes, out) in codes.iter().zip(out) {
                    widen(s, codes, &scales, out);
                }
            }
        },
    );
}

#[inline(never)]
fn widen_rows<S: Simd>(s: S, part: Part, head: &[u8], out: &mut [u16]) {
    const HALF: usize = Q8_GROUP / 2;
    let rows = head[part.numbers()].chunks_exact(part.width).zip(out.chunks_exact_mut(part.width));
    let scales = head[part.scales()].as_chunks::<2>().0.chunks_exact(part.groups());
    s.enter(
        #[inline(always)]
        move || {
            for ((codes, out), scales) in rows.zip(scales) {
                let (codes, last_codes) = codes.as_chunks::<Q8_GROUP>();
                let (out, last_out) = out.as_chunks_mut::<Q8_GROUP>();
                for ((codes, out), &scale) in codes.iter().zip(out).zip(scales) {
                    widen(s, codes, as_bytes(&[u16::from_le_bytes(scale); Q8_GROUP]), out);
                }
                if let (Some(codes), Some(out)) =
                    (last_codes.first_chunk::<HALF>(), last_out.first_chunk_mut())
                {
                    let scale = u16::from_le_bytes(scales[scales.len() - 1]);
                    widen(s, codes, as_bytes(&[scale; HALF]), out);
                }
            }
        },
    );
}

/// Multiplies each code by its f16 of `scales`.
#[inline(always)]
fn widen<S: Simd, const N: usize>(s: S, codes: &[u8; N], scales: &[u8], out: &mut [u16; N]) {
    for vector in 0..N / S::LANES {
        let at = vector * S::LANES;
        s.store_f16(s.mul(s.load_i8(&codes[at..]), s.load_f16(&scales[2 * at..])), &mut out[at..]);
    }
}

/// Turns a row for each slot into a row for each dimension.
#[inline(never)]
pub fn transpose<S: Simd>(s: S, rows: &[u8], out: &mut [u16]) {
    const DIMS: usize = 16;
    let stride = rows.len() / PAGE_SLOTS;
    let out = out.as_chunks_mut::<PAGE_SLOTS>().0.as_chunks_mut::<DIMS>().0;
    assert_eq!(stride, 2 * DIMS * out.len());
    s.enter(
        #[inline(always)]
        || {
            for (step, out) in out.iter_mut().enumerate() {
                for slot in (0..PAGE_SLOTS).step_by(S::LANES) {
                    let first = rows[slot * stride + 2 * DIMS * step..].as_ptr();
                    // SAFETY: there are `LANES` rows from `slot` on, and each has these dimensions.
                    let pairs = unsafe { s.transpose_32(first, stride) };
                    for j in 0..DIMS / 2 {
                        s.store_low_halves(pairs[j], &mut out[2 * j][slot..]);
                        s.store_low_halves(
                            s.shift_right(pairs[j], 16),
                            &mut out[2 * j + 1][slot..],
                        );
                    }
                }
            }
        },
    );
}
