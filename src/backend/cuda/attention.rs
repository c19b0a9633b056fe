//! KV pages on the device, and the tables that tell attention where they are.

use std::ops::Range;

use super::buffer::{Buffer, HostMemory};
use super::driver::{Address, Grid};
use super::kernels::{Attention, Moves, PageLayout, Store, WARP};
use super::staging::address_words;
use super::{Cuda, Page, Rows};
use crate::{AttentionShape, KvType, PAGE_SLOTS, PageRef, Q8_GROUP, SOFTMAX_STATE, Segment, Span};
use queuellm_base::error::Result;

/// A wider query would not fit in shared memory.
pub const MAX_HEAD_DIM: usize = 2048;
/// What a block may have on any GPU without asking for more.
const SHARED_BYTES: usize = 48 << 10;
/// The dimensions of a value that a warp sums at once.
const VALUE_STEP: usize = 128;

impl PageLayout {
    pub(super) fn of(AttentionShape { head_dim, latent, kv_type, .. }: AttentionShape) -> Self {
        let (number_bytes, scales) = match kv_type {
            KvType::F16 => (2, 0),
            KvType::Q8 => (1, head_dim.div_ceil(Q8_GROUP)),
        };
        let units = head_dim.div_ceil(8);
        Self {
            head_dim: head_dim as u32,
            units: units as u32,
            parts: if latent.is_some() { 1 } else { 2 },
            part_bytes: (PAGE_SLOTS * (8 * units * number_bytes + 2 * scales)) as u32,
            number_bytes: number_bytes as u32,
        }
    }

    pub(super) fn dims(self) -> usize {
        8 * self.units as usize
    }
}

/// The size of a page, on the device and saved: a multiple of 64.
pub fn page_len(shape: AttentionShape) -> usize {
    let layout = PageLayout::of(shape);
    shape.kv_heads * (layout.parts * layout.part_bytes) as usize
}

/// A `Slot` in a table.
pub(super) fn slot_words(pages: &[Page], slot: usize, row: usize) -> [u32; 4] {
    let [low, high] = address_words(pages[slot / PAGE_SLOTS].address());
    [low, high, (slot % PAGE_SLOTS) as u32, row as u32]
}

/// The position of each row of a segment.
fn positions(segment: &Segment) -> impl Iterator<Item = usize> {
    let Segment { ref rows, first_slot, committed, ref parents } = *segment;
    let mut of_nodes: Vec<usize> = Vec::with_capacity(parents.len());
    for &parent in parents {
        // A tree with no committed prefix has a root whose parent wraps around.
        let above = (parent as usize).checked_sub(committed).and_then(|node| of_nodes.get(node));
        of_nodes.push(above.map_or(committed, |position| position + 1));
    }
    let slots = first_slot..first_slot + rows.len();
    slots.map(move |slot| slot.checked_sub(committed).map_or(slot, |node| of_nodes[node]))
}

/// Saved pages that follow each other in a buffer, and so cross the bus in one copy.
struct Saved<'a> {
    host: &'a HostMemory,
    bytes: Range<usize>,
}

fn saved_runs<'a>(spans: &[Span<'a, Cuda>], page_len: usize) -> Vec<Saved<'a>> {
    let mut runs: Vec<Saved<'a>> = Vec::new();
    for page in spans.iter().flat_map(|span| span.pages) {
        let PageRef::Read { buffer, start } = *page else { continue };
        let Buffer::Host(host) = buffer else { unreachable!("only weights are resident") };
        match runs.last_mut() {
            Some(run) if std::ptr::eq(run.host, host) && run.bytes.end == start => {
                run.bytes.end += page_len
            }
            _ => runs.push(Saved { host, bytes: start..start + page_len }),
        }
    }
    runs
}

/// The spans' page addresses, parents and queries, as one table.
struct Table {
    words: Vec<u32>,
    parents_start: usize,
    queries_start: usize,
    rows: usize,
    /// The most positions that a row goes through.
    longest: usize,
}

impl Table {
    /// Saved pages lie one after another from `ring_start` on.
    fn new(shape: AttentionShape, spans: &[Span<'_, Cuda>], ring_start: Address) -> Self {
        let mut in_ring = (ring_start..).step_by(page_len(shape));
        let (mut pages, mut parents, mut queries) = (Vec::new(), Vec::new(), Vec::new());
        let (mut rows, mut longest) = (0, 0);
        for &Span { segment, first_page, pages: own_pages, opens, closes } in spans {
            let page_zero = (pages.len() / 2).wrapping_sub(first_page);
            let slot_zero = parents.len().wrapping_sub(segment.committed);
            let held = first_page * PAGE_SLOTS..(first_page + own_pages.len()) * PAGE_SLOTS;
            for (index, position) in positions(segment).enumerate() {
                let earliest =
                    shape.window.map_or(0, |window| (position + 1).saturating_sub(window));
                let seen = earliest.max(held.start)..held.end.min(position + 1);
                let seen = if seen.is_empty() { 0..0 } else { seen };
                longest = longest.max(seen.end - seen.start / WARP * WARP);
                let place = [
                    segment.rows.start + index,
                    segment.first_slot + index,
                    position,
                    segment.committed,
                ];
                let view =
                    [seen.start, seen.end, page_zero, slot_zero, opens.into(), closes.into()];
                queries.extend(place.into_iter().chain(view).map(|value| value as u32));
            }
            rows += segment.rows.len();
            parents.extend(&segment.parents);
            pages.extend(own_pages.iter().flat_map(|page| match page {
                PageRef::Held(page) => address_words(page.address()),
                PageRef::Read { .. } => address_words(in_ring.next().unwrap_or_default()),
            }));
        }
        let (parents_start, queries_start) = (pages.len(), pages.len() + parents.len());
        Self {
            words: [pages, parents, queries].concat(),
            parents_start,
            queries_start,
            rows,
            longest,
        }
    }
}

/// What `attend` lays out for a block with so many heads and warps.
fn shared_bytes(layout: PageLayout, heads: usize, warps: usize) -> usize {
    let floats = layout.dims() + warps * (VALUE_STEP + WARP) + 3 * (1 + warps);
    4 * heads * floats + 16 * WARP * warps
}

impl Cuda {
    pub(super) fn store_slots(
        &self,
        shape: AttentionShape,
        [keys, values]: [&Rows; 2],
        sequences: &[(&Segment, usize, &mut [Page])],
    ) -> Result<()> {
        let (layout, mut table) = (PageLayout::of(shape), Vec::new());
        assert_eq!(keys.cols, shape.kv_heads * shape.head_dim);
        assert!(shape.latent.is_some() || (values.rows, values.cols) == (keys.rows, keys.cols));
        for (segment, first_page, pages) in sequences {
            assert!(segment.rows.end <= keys.rows);
            let slots = segment.first_slot - first_page * PAGE_SLOTS..;
            table.extend(
                slots
                    .zip(segment.rows.clone())
                    .flat_map(|(slot, row)| slot_words(pages, slot, row)),
            );
        }
        let mut grid = Grid::each_value(table.len() / 4, layout.dims());
        grid.blocks[2] = shape.kv_heads * layout.parts as usize;
        let (keys, values, slots) = (keys.address(), values.address(), self.table(&table)?);
        self.kernels.store.launch(&self.device, grid, Store { keys, values, slots, layout })
    }

    pub(super) fn copy_slots(
        &self,
        shape: AttentionShape,
        pages: &[Page],
        moves: &[(usize, usize)],
    ) -> Result<()> {
        let (layout, count) = (PageLayout::of(shape), moves.len() as u32);
        let slots = moves.iter().flat_map(|&(from, to)| [from, to]);
        let slots =
            self.table(&slots.flat_map(|slot| slot_words(pages, slot, 0)).collect::<Vec<_>>())?;
        let grid = Grid::each_value(shape.kv_heads * layout.parts as usize, layout.dims());
        self.kernels.move_slots.launch(&self.device, grid, Moves { slots, layout, count })
    }

    pub(super) fn attend_spans(
        &self,
        shape: AttentionShape,
        q: &Rows,
        sinks: Option<&Rows>,
        spans: &[Span<'_, Self>],
        [state, out]: [&mut Rows; 2],
    ) -> Result<()> {
        assert_eq!(q.cols, shape.heads * shape.head_dim);
        assert!(sinks.is_none_or(|sinks| sinks.cols == shape.heads));
        for span in spans {
            span.check(shape);
            assert!(span.segment.rows.end <= q.rows);
        }
        let out = out.reshape(q.rows, shape.heads * shape.value_dim());
        let state = state.reshape(q.rows, shape.heads * SOFTMAX_STATE);
        let runs = saved_runs(spans, page_len(shape));
        let send = |start: Address| {
            let mut next = start;
            for Saved { host, bytes } in &runs {
                host.send([(bytes.clone(), next)])?;
                next += bytes.len() as u64;
            }
            Ok(Table::new(shape, spans, start))
        };
        let len = runs.iter().map(|run| run.bytes.len()).sum();
        let sinks = sinks.map_or(0, Rows::address);
        let work = |table| self.attend_table(shape, &table, [q.address(), sinks, state, out]);
        self.ring.borrow_mut().receive(len, send, work)
    }

    fn attend_table(
        &self,
        shape: AttentionShape,
        table: &Table,
        [q, sinks, state, out]: [Address; 4],
    ) -> Result<()> {
        let (kernels, layout) = (&self.kernels, PageLayout::of(shape));
        let group = shape.heads / shape.kv_heads;
        let sets = |heads: usize| shape.kv_heads * group.div_ceil(heads);
        // Heads share their loads where there are blocks enough without that parallelism.
        let suits = |heads: usize, warps| {
            2 * group > heads
                && table.rows * sets(heads) >= self.device.context.multiprocessors
                && shared_bytes(layout, heads, warps) <= SHARED_BYTES
        };
        let (heads, most_warps, kernel) = [(8, 4, &kernels.attend_8), (4, 8, &kernels.attend_4)]
            .into_iter()
            .find(|&(heads, warps, _)| suits(heads, warps))
            .unwrap_or((1, 16, &kernels.attend_1));
        let warps = table.longest.div_ceil(WARP).clamp(1, most_warps);
        let shared_bytes = shared_bytes(layout, heads, warps);
        let grid =
            Grid { blocks: [table.rows, sets(heads), 1], threads: warps * WARP, shared_bytes };
        let pages = self.table(&table.words)?;
        let arguments = Attention {
            q,
            sinks,
            state,
            out,
            queries: pages + 4 * table.queries_start as u64,
            pages,
            parents: pages + 4 * table.parents_start as u64,
            layout,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            value_dim: shape.value_dim() as u32,
            state_cols: SOFTMAX_STATE as u32,
            scale: shape.scale,
        };
        kernel.launch(&self.device, grid, arguments)
    }
}
