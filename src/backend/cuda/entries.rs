//! The operations on entries, which kernels find through tables of their addresses.

use std::ops::Range;

use super::buffer::{Buffer, HostMemory};
use super::driver::{Address, Grid};
use super::heads::{DOT_ROWS, DOT_STEP};
use super::kernels::{
    EntryCopies, EntryGathers, EntryPools, EntryScores, EntryWrites, PageLayout, WARP,
};
use super::staging::address_words;
use super::{Cuda, Page, Rows};
use crate::{EntryRef, EntryShape, Gather, KvType, PAGE_SLOTS, PoolShape};
use queuellm_base::error::Result;

/// The most entries in one launch, which bounds its table.
const MOST_GATHERED: usize = 16_384;

fn address_of(shape: EntryShape, pages: &[Page], place: usize) -> [u32; 2] {
    let (page, bytes) = shape.locate(place);
    address_words(pages[page].address() + bytes.start as u64)
}

fn scales_start(shape: EntryShape) -> u32 {
    if shape.kv_type == KvType::Q8 { shape.scales_start() as u32 } else { 0 }
}

impl Cuda {
    /// Sends the entries that are on the host to the device. `work` gets a table that begins with the
    /// address of each entry, and where `rest` follows in it.
    fn with_entries(
        &self,
        shape: EntryShape,
        entries: &[EntryRef<'_, Self>],
        rest: &[u32],
        work: impl FnOnce([Address; 2]) -> Result<()>,
    ) -> Result<()> {
        // Each buffer crosses the bus in one copy, from the first of its entries to the last.
        let mut sent: Vec<(&HostMemory, Range<usize>)> = Vec::new();
        for entry in entries {
            let EntryRef::Read { buffer, start } = *entry else { continue };
            let Buffer::Host(host) = buffer else { unreachable!("only weights are resident") };
            let end = start + shape.entry_bytes();
            match sent.iter_mut().find(|(known, _)| std::ptr::eq(*known, host)) {
                Some((_, bytes)) => *bytes = bytes.start.min(start)..bytes.end.max(end),
                None => sent.push((host, start..end)),
            }
        }
        // What follows in the ring must stay aligned.
        let padded = |bytes: &Range<usize>| bytes.len().next_multiple_of(256);
        let send = |mut next: Address| {
            let mut origins = Vec::new();
            for (host, bytes) in &sent {
                host.send([(bytes.clone(), next)])?;
                origins.push((*host, next.wrapping_sub(bytes.start as u64)));
                next += padded(bytes) as u64;
            }
            let address = |entry: &EntryRef<'_, Self>| match *entry {
                EntryRef::Held { page, start } => page.address() + start as u64,
                EntryRef::Read { buffer, start } => {
                    let is_own =
                        |host| matches!(buffer, Buffer::Host(own) if std::ptr::eq(own, host));
                    let origin = origins.iter().find(|&&(host, _)| is_own(host));
                    origin.expect("its buffer was sent").1.wrapping_add(start as u64)
                }
            };
            let words = entries.iter().map(address).flat_map(address_words);
            Ok(Vec::from_iter(words.chain(rest.iter().copied())))
        };
        let len = sent.iter().map(|(_, bytes)| padded(bytes)).sum();
        self.ring.borrow_mut().receive(len, send, |words| {
            let table = self.table(&words)?;
            work([table, table + 8 * entries.len() as u64])
        })
    }

    pub(super) fn encode_entries(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &[Page],
    ) -> Result<()> {
        assert!(
            parts.len() <= 2 && parts.iter().map(|part| part.cols).sum::<usize>() == shape.width
        );
        let slots = writes.iter().flat_map(|&(row, place)| {
            assert!(parts.iter().all(|part| row < part.rows));
            let [low, high] = address_of(shape, pages, place);
            [low, high, 0, row as u32]
        });
        let arguments = EntryWrites {
            parts: [parts[0], parts[parts.len() - 1]].map(Rows::address),
            slots: self.table(&Vec::from_iter(slots))?,
            first_cols: parts[0].cols as u32,
            width: shape.width as u32,
            scales_start: scales_start(shape),
        };
        self.kernels.write_entries.launch(
            &self.device,
            Grid::each_value(writes.len(), shape.width),
            arguments,
        )
    }

    pub(super) fn move_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &[Page],
    ) -> Result<()> {
        let source = if from.is_some() { EntryShape { pool: 1, ..shape } } else { shape };
        let addresses = moves.iter().flat_map(|&(old, new)| {
            [address_of(source, from.unwrap_or(pages), old), address_of(shape, pages, new)]
        });
        let (entries, words) =
            (self.table(&Vec::from_iter(addresses.flatten()))?, shape.entry_bytes() / 4);
        let arguments = EntryCopies { entries, count: moves.len() as u32, words: words as u32 };
        self.kernels.copy_entries.launch(&self.device, Grid::each_value(1, words), arguments)
    }

    pub(super) fn fill_slots(&self, shape: EntryShape, gathers: &[Gather<'_, Self>]) -> Result<()> {
        let attention = shape.attention().expect("only entries for attention are gathered");
        let (layout, scales_start) = (PageLayout::of(attention), scales_start(shape));
        let mut copies = gathers.iter().flat_map(|Gather { entries, first_slot, pages }| {
            entries.iter().zip(*first_slot..).map(|(&entry, slot)| {
                let start = 16 * layout.units as usize * (slot % PAGE_SLOTS);
                (entry, address_words(pages[slot / PAGE_SLOTS].address() + start as u64))
            })
        });
        loop {
            let (entries, slots): (Vec<_>, Vec<_>) = copies.by_ref().take(MOST_GATHERED).unzip();
            if entries.is_empty() {
                return Ok(());
            }
            let grid = Grid::each_item(WARP * entries.len());
            let (count, heads) = (entries.len() as u32, attention.kv_heads as u32);
            self.with_entries(shape, &entries, slots.as_flattened(), |[entries, slots]| {
                let arguments = EntryGathers { entries, slots, layout, count, heads, scales_start };
                self.kernels.gather_entries.launch(&self.device, grid, arguments)
            })?;
        }
    }

    pub(super) fn score_keys(
        &self,
        shape: EntryShape,
        (q, weights): (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) -> Result<()> {
        let (heads, count) = (q.cols / shape.width, keys.len());
        assert!(shape.kv_type == KvType::F16 && rows.end <= q.rows);
        assert!(weights.is_none_or(|weights| (weights.rows, weights.cols) == (q.rows, heads)));
        let out = out.reshape(rows.len(), count);
        // Pages, and what is copied to the ring, begin at multiples of 16 bytes.
        let is_aligned = shape.width.is_multiple_of(DOT_STEP)
            && keys.iter().all(|&(EntryRef::Held { start, .. } | EntryRef::Read { start, .. })| {
                start.is_multiple_of(16)
            });
        let grid = Grid::of_warps(count.div_ceil(DOT_ROWS), rows.len(), 1);
        self.with_entries(shape, keys, &[], |[keys, _]| {
            let arguments = EntryScores {
                q: q.address(),
                weights: weights.map_or(0, Rows::address),
                keys,
                out,
                heads: heads as u32,
                dim: shape.width as u32,
                count: count as u32,
                first_row: rows.start as u32,
                rows: rows.len() as u32,
                is_aligned: is_aligned.into(),
            };
            self.kernels.score_entries.launch(&self.device, grid, arguments)
        })
    }

    pub(super) fn pool_inputs(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        (rows, out): (usize, &mut Rows),
    ) -> Result<()> {
        assert!(
            bias.is_none_or(|bias| (bias.rows, bias.cols) == (shape.tokens, shape.input_width()))
        );
        let (out, mut entries, mut table) =
            (out.reshape(rows, shape.width), Vec::new(), Vec::new());
        for &(row, inputs) in pools {
            assert!(row < rows);
            table.extend([row, entries.len(), inputs.len()].map(|number| number as u32));
            entries.extend_from_slice(inputs);
        }
        if pools.is_empty() {
            return Ok(());
        }
        let grid = Grid::each_value(pools.len(), shape.width);
        self.with_entries(shape.inputs(), &entries, &table, |[entries, pools]| {
            let arguments = EntryPools {
                entries,
                pools,
                bias: bias.map_or(0, Rows::address),
                out,
                width: shape.width as u32,
                input_width: shape.input_width() as u32,
                tokens: shape.tokens as u32,
                is_gated: shape.is_gated.into(),
            };
            self.kernels.pool_entries.launch(&self.device, grid, arguments)
        })
    }
}
