//! Copies entries into the slots of pages, where attention takes them for a context of their own.

use std::ops::Range;

use super::page::Layout;
use super::reader::transpose;
use crate::cpu::Cpu;
use crate::cpu::entries::bytes_of;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::storage::as_bytes;
use crate::{EntryShape, Gather, KvType, PAGE_SLOTS, Q8_GROUP};

pub fn gather<S: Simd>(s: S, pool: &Pool, shape: EntryShape, gathers: &mut [Gather<'_, Cpu>]) {
    let attention = shape.attention().expect("only entries for attention are gathered");
    let (layout, head_dim, kv_heads) =
        (Layout::of(attention), attention.head_dim, attention.kv_heads);
    // A unit fills some slots of one page.
    let (mut units, mut count) = (Vec::new(), 0);
    for Gather { entries, first_slot, pages } in &*gathers {
        let (mut rest, mut slot) = (*entries, *first_slot);
        while !rest.is_empty() {
            let own;
            (own, rest) = rest.split_at(rest.len().min(PAGE_SLOTS - slot % PAGE_SLOTS));
            units.push((own, slot % PAGE_SLOTS, &pages[slot / PAGE_SLOTS]));
            slot += own.len();
        }
        count += entries.len();
    }
    pool.run(units.len(), count * shape.width / 2, &|unit, scratch| {
        let (entries, first_slot, page) = units[unit];
        let row_bytes = 2 * layout.rows.width;
        let widened_len = if shape.kv_type == KvType::Q8 { head_dim + 2 * Q8_GROUP } else { 0 };
        let (keys, widened) = scratch.split_at::<u8, u16>(PAGE_SLOTS * row_bytes, widened_len);
        let mut copy = |entry, head: usize, row: &mut [u8]| {
            let (bytes, dims) = (bytes_of(shape, entry), head * head_dim..(head + 1) * head_dim);
            let halves = match shape.kv_type {
                KvType::F16 => &bytes[2 * dims.start..2 * dims.end],
                KvType::Q8 => {
                    widen(
                        s,
                        shape,
                        bytes,
                        dims.start / Q8_GROUP..dims.end.div_ceil(Q8_GROUP),
                        widened,
                    );
                    as_bytes(&widened[dims.start % Q8_GROUP..][..head_dim])
                }
            };
            row[..halves.len()].copy_from_slice(halves);
        };
        for head in 0..kv_heads {
            let of_head = |bytes: Range<usize>| {
                layout.head(head).start + bytes.start..layout.head(head).start + bytes.end
            };
            // SAFETY: the pages are borrowed exclusively, and each unit has a page of its own.
            let rows = unsafe { page.part::<u8>(of_head(layout.rows.numbers())) };
            let value_head = if layout.keys.is_some() { kv_heads + head } else { head };
            for (&entry, row) in entries.iter().zip(rows.chunks_mut(row_bytes).skip(first_slot)) {
                copy(entry, value_head, row);
            }
            let Some(part) = layout.keys else { continue };
            for (&entry, row) in entries.iter().zip(keys.chunks_mut(row_bytes)) {
                copy(entry, head, row);
            }
            let bytes = of_head(part.numbers());
            // SAFETY: as above, and the keys lie apart from the rows.
            let by_dimension = unsafe { page.part::<u16>(bytes.start / 2..bytes.end / 2) };
            if entries.len() == PAGE_SLOTS && head_dim.is_multiple_of(MAX_LANES) {
                transpose(s, keys, by_dimension);
                continue;
            }
            for (slot, key) in (first_slot..).zip(keys.chunks(row_bytes).take(entries.len())) {
                for (slots, half) in by_dimension.chunks_mut(PAGE_SLOTS).zip(key.as_chunks().0) {
                    slots[slot] = u16::from_le_bytes(*half);
                }
            }
        }
    });
}

/// Some groups of an 8-bit entry, as f16.
fn widen<S: Simd>(s: S, shape: EntryShape, entry: &[u8], groups: Range<usize>, out: &mut [u16]) {
    let scales = entry[shape.scales_start()..].as_chunks::<2>().0;
    s.enter(
        #[inline(always)]
        || {
            for (group, out) in groups.zip(out.chunks_mut(Q8_GROUP)) {
                let scale = s.load_f16(as_bytes(&[u16::from_le_bytes(scales[group]); MAX_LANES]));
                for at in (0..Q8_GROUP).step_by(S::LANES) {
                    let codes = s.load_i8(&entry[group * Q8_GROUP + at..]);
                    s.store_f16(s.mul(codes, scale), &mut out[at..]);
                }
            }
        },
    );
}
