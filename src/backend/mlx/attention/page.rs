//! A page of the KV cache: each head's keys for all its slots, and then each head's values.

use crate::mlx::Mlx;
use crate::mlx::copy::Order;
use crate::mlx::kernel::Function;
use crate::mlx::launch::{Access, Bindings, LANES, word};
use crate::mlx::memory::View;
use crate::mlx::pool::Page;
use crate::mlx::rows::Rows;
use crate::{AttentionShape, KvType, PAGE_SLOTS, Q8_GROUP, Segment};

#[derive(Clone, Copy)]
pub struct Layout {
    shape: AttentionShape,
    /// The keys, and the values unless those are latent.
    parts: usize,
    /// Of one head in one slot. Kernels load four dimensions at a time.
    pub head_bytes: usize,
    /// Where its scales follow its codes, or zero for f16.
    pub scales_start: usize,
}

/// What a slot is filled from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Row(usize),
    Entry(View<'a>),
}

impl<'a> Origin<'a> {
    fn entry(self) -> Option<View<'a>> {
        match self {
            Self::Entry(entry) => Some(entry),
            Self::Row(_) => None,
        }
    }
}

impl Layout {
    pub fn new(shape: AttentionShape) -> Self {
        let dim = shape.head_dim.next_multiple_of(4);
        let (head_bytes, scales_start) = match shape.kv_type {
            KvType::F16 => (2 * dim, 0),
            KvType::Q8 => ((dim + 2 * dim.div_ceil(Q8_GROUP)).next_multiple_of(4), dim),
        };
        Self { shape, parts: if shape.latent.is_some() { 1 } else { 2 }, head_bytes, scales_start }
    }

    pub fn page_bytes(self) -> usize {
        self.parts * self.shape.kv_heads * PAGE_SLOTS * self.head_bytes
    }

    /// Every head of a slot, given its page.
    pub fn slot(self, page: View<'_>, slot: usize) -> View<'_> {
        let (start, heads) =
            (slot % PAGE_SLOTS * self.head_bytes, self.parts * self.shape.kv_heads);
        page.repeated(start..start + self.head_bytes, PAGE_SLOTS * self.head_bytes, heads)
    }
}

impl Mlx {
    pub(in crate::mlx) fn store_rows(
        &self,
        shape: AttentionShape,
        kv: [&Rows; 2],
        sequences: &[(&Segment, usize, &mut [Page])],
    ) {
        let (layout, pool, mut fillings) = (Layout::new(shape), self.pool.lock(), Vec::new());
        for (segment, first_page, pages) in sequences {
            for (row, slot) in segment.rows.clone().zip(segment.first_slot..) {
                let page = pool.view(&pages[slot / PAGE_SLOTS - first_page]);
                fillings.push((Origin::Row(row), layout.slot(page, slot)));
            }
        }
        let kv = &kv[..layout.parts];
        assert!(kv.iter().all(|part| part.cols == shape.kv_heads * shape.head_dim));
        self.fill_slots(layout, kv, 0, &fillings);
    }

    /// The origins are rows of `kv`, or entries whose scales begin where it says.
    pub(in crate::mlx) fn fill_slots(
        &self,
        layout: Layout,
        kv: &[&Rows],
        entry_scales_start: usize,
        fillings: &[(Origin<'_>, View<'_>)],
    ) {
        let Layout { shape, parts, head_bytes, scales_start } = layout;
        for run in Bindings::runs(kv.len(), fillings, |it| it.0.entry().into_iter().chain([it.1])) {
            let mut launch = self.launch(Function::FillSlots);
            let list = launch.list(run, |launch, &(origin, slot)| {
                let row = if let Origin::Row(row) = origin { row } else { 0 };
                launch.touch(kv.iter().map(|part| part.row(row)), Access::Read);
                let [a, b] = launch.address(origin.entry(), Access::Read);
                let [c, d] = launch.address(slot, Access::Write);
                [a, b, word(row), c, d]
            });
            for part in 0..2 {
                launch.pass(kv.get(part).map(|part| part.all()), Access::Address);
            }
            launch.numbers([list, shape.kv_heads, shape.head_dim, parts, entry_scales_start]);
            launch.numbers([head_bytes, scales_start]);
            self.submit(launch, [shape.kv_heads, run.len(), 1], LANES);
        }
    }

    pub(in crate::mlx) fn copy_slots(
        &self,
        shape: AttentionShape,
        pages: &[Page],
        moves: &[(usize, usize)],
    ) {
        let (layout, pool) = (Layout::new(shape), self.pool.lock());
        let slot = |slot: usize| layout.slot(pool.view(&pages[slot / PAGE_SLOTS]), slot);
        let moves = moves.iter().filter(|(from, to)| from != to);
        let moves = Vec::from_iter(moves.map(|&(from, to)| [slot(from), slot(to)]));
        self.copy_scattered(&moves, Order::AsGiven);
    }
}
