//! KV pages on the device, and the tables that tell attention where they are.

use std::ops::Range;

use super::buffer::{Buffer, HostMemory};
use super::device::Scratch;
use super::driver::{Address, Context, Grid};
use super::kernels::{Attention, AttentionResults, Moves, Operation, PageLayout, RowOp};
use super::launches::Access;
use super::staging::address_words;
use super::tiling::{self, Limits, STAGE_DIMS, SpanOutline, Tiling};
use super::{Cuda, Page, Rows};
use crate::{AttentionShape, KvType, PAGE_SLOTS, PageRef, Q8_GROUP, SOFTMAX_STATE, Segment, Span};
use queuellm_base::error::Result;

/// What attention keeps between calls.
pub struct Workspace {
    pub limits: Limits,
    partials: Scratch,
}

impl Workspace {
    pub fn new(&Context { multiprocessors, shared_bytes, .. }: &Context) -> Self {
        Self { limits: Limits::new(multiprocessors, shared_bytes), partials: Scratch::default() }
    }
}

impl PageLayout {
    pub(super) fn of(AttentionShape { head_dim, latent, kv_type, .. }: AttentionShape) -> Self {
        let (number_bytes, scales) = match kv_type {
            KvType::F16 => (2, 0),
            KvType::Q8 => (1, head_dim.div_ceil(Q8_GROUP).next_multiple_of(2)),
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

    fn dims(self) -> usize {
        8 * self.units as usize
    }
}

/// The size of a page, on the device and saved: a multiple of 64.
pub fn page_len(shape: AttentionShape) -> usize {
    let layout = PageLayout::of(shape);
    shape.kv_heads * (layout.parts * layout.part_bytes) as usize
}

/// The address of a slot's page, and its place there.
fn slot_words(pages: &[Page], slot: usize) -> [u32; 3] {
    let [low, high] = address_words(pages[slot / PAGE_SLOTS].address());
    [low, high, (slot % PAGE_SLOTS) as u32]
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

/// The addresses of all the spans' pages. Saved pages lie one after another from `ring_start` on.
fn page_table(spans: &[Span<'_, Cuda>], page_len: usize, ring_start: Address) -> Vec<u32> {
    let mut in_ring = (ring_start..).step_by(page_len);
    let words = spans.iter().flat_map(|span| span.pages).flat_map(|page| match page {
        PageRef::Held(page) => address_words(page.address()),
        PageRef::Read { .. } => address_words(in_ring.next().unwrap_or_default()),
    });
    words.collect()
}

fn outlines<'a>(spans: &[Span<'a, Cuda>]) -> Vec<SpanOutline<'a>> {
    let mut next = 0;
    let outline = |&Span { segment, first_page, pages, opens, closes }: &Span<'a, Cuda>| {
        let (first_address, pages) = (next, first_page..first_page + pages.len());
        next += pages.len();
        SpanOutline { segment, pages, first_address, opens, closes }
    };
    spans.iter().map(outline).collect()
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
            table.resize(table.len().max(segment.rows.end), [0; 3]);
            let slots = segment.first_slot - first_page * PAGE_SLOTS..;
            for (words, slot) in table[segment.rows.clone()].iter_mut().zip(slots) {
                *words = slot_words(pages, slot);
            }
        }
        let values = if shape.latent.is_some() { keys } else { values };
        let op = RowOp {
            x: keys.address(),
            rows: table.len() as u32,
            sizes: [layout.head_dim, layout.parts, layout.part_bytes, layout.number_bytes],
            ..values.op(Operation::Store)
        };
        // Two stores may fill the same slot, so one byte that no rows have stands for all pages.
        let pages = Access::anywhere(0, 1).written();
        self.queue_with_table(op, table.as_flattened(), &[keys.by_row(), values.by_row(), pages])
    }

    pub(super) fn copy_slots(
        &self,
        shape: AttentionShape,
        pages: &[Page],
        moves: &[(usize, usize)],
    ) -> Result<()> {
        let (layout, count) = (PageLayout::of(shape), moves.len() as u32);
        let slots = moves.iter().flat_map(|&(from, to)| [from, to]);
        let slots = slots.map(|slot| slot_words(pages, slot));
        let slots =
            self.table(&Vec::from_iter(slots.flat_map(|[low, high, slot]| [low, high, slot, 0])))?;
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
            Ok(page_table(spans, page_len(shape), start))
        };
        let len = runs.iter().map(|run| run.bytes.len()).sum();
        let sinks = sinks.map_or(0, Rows::address);
        let work = |pages: Vec<u32>| {
            self.attend_pages(shape, spans, &pages, [q.address(), sinks, state, out])
        };
        self.ring.borrow_mut().receive(len, send, work)
    }

    fn attend_pages(
        &self,
        shape: AttentionShape,
        spans: &[Span<'_, Self>],
        pages: &[u32],
        [q, sinks, state, out]: [Address; 4],
    ) -> Result<()> {
        let (device, kernels, mut own) = (&self.device, &self.kernels, self.attention.borrow_mut());
        let tiling = Tiling::new(shape, &outlines(spans), own.limits);
        let Tiling { shape: tile, shared_bytes, .. } = tiling;
        let partials = own.partials.at_least(device, tiling.partial_bytes)?;
        let [pages, paths, rows, ranges, tiles] = self.tables([
            pages,
            &tiling.paths,
            tiling.rows.as_flattened(),
            tiling.ranges.as_flattened(),
            tiling.tiles.as_flattened(),
        ])?;
        let results = AttentionResults {
            rows,
            sinks,
            state,
            out,
            partials,
            heads: shape.heads as u32,
            value_dim: shape.value_dim() as u32,
            state_cols: SOFTMAX_STATE as u32,
            partial_cols: tile.partial_cols as u32,
        };
        let (kernel, threads) = match shape.value_dim() <= STAGE_DIMS {
            true => (&kernels.attend_128, 128),
            false => (&kernels.attend_512, 256),
        };
        for round in &tiling.rounds {
            let blocks = [round.tiles.len(), shape.kv_heads * tile.head_sets, tile.slices];
            let arguments = Attention {
                results,
                q,
                tiles: tiles + size_of_val(&tiling.tiles[..round.tiles.start]) as u64,
                ranges,
                pages,
                paths,
                layout: PageLayout::of(shape),
                group: (shape.heads / shape.kv_heads) as u32,
                head_sets: tile.head_sets as u32,
                tile_heads: tile.heads as u32,
                query_bytes: tile.query_bytes as u32,
                scale: shape.scale,
            };
            kernel.launch(device, Grid { blocks, threads, shared_bytes }, arguments)?;
            let blocks = [round.split_rows.len(), shape.heads, tile.slices];
            let grid = Grid { blocks, threads: tiling::joining_threads(shape), shared_bytes: 0 };
            let rows = rows + size_of_val(&tiling.rows[..round.split_rows.start]) as u64;
            kernels.join_blocks.launch(device, grid, AttentionResults { rows, ..results })?;
        }
        Ok(())
    }
}
