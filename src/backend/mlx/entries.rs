//! The operations on entries. Each kernel takes a list of their addresses.

use std::ops::Range;

use super::Mlx;
use super::attention::page::{Layout, Origin};
use super::copy::Order;
use super::kernel::Function;
use super::launch::{Access, Bindings, LANES, threads_for, word};
use super::memory::View;
use super::pool::{Chunks, Page};
use super::rows::Rows;
use crate::{EntryRef, EntryShape, Gather, KvType, PAGE_SLOTS, PoolShape};
use queuellm_base::error::Result;

/// As `kernels/scores.metal` has it.
const SIMDGROUP_KEYS: usize = 16;
/// The most rows that share one load of the keys.
const SCORED_ROWS: usize = 16;
/// In one launch, which bounds the host's list.
const MOST_GATHERED: usize = 4096;

fn scales_start(shape: EntryShape) -> usize {
    if shape.kv_type == KvType::Q8 { shape.scales_start() } else { 0 }
}

fn view_of<'a>(pool: &'a Chunks, shape: EntryShape, entry: EntryRef<'a, Mlx>) -> View<'a> {
    let (all, start) = match entry {
        EntryRef::Held { page, start } => (pool.view(page), start),
        EntryRef::Read { buffer, start } => (buffer.0.all(), start),
    };
    all.part(start..start + shape.entry_bytes())
}

fn view_at<'a>(pool: &'a Chunks, shape: EntryShape, pages: &[Page], place: usize) -> View<'a> {
    let (page, bytes) = shape.locate(place);
    pool.view(&pages[page]).part(bytes)
}

impl Mlx {
    pub(super) fn write(
        &self,
        shape: EntryShape,
        parts: &[&Rows],
        writes: &[(usize, usize)],
        pages: &[Page],
    ) {
        assert!(parts.len() <= 2 && parts.iter().map(|it| it.cols).sum::<usize>() == shape.width);
        let (pool, threads) = (self.pool.lock(), threads_for(shape.width));
        let entry = |place| view_at(&pool, shape, pages, place);
        for run in Bindings::runs(parts.len(), writes, |&(_, place)| [entry(place)]) {
            let mut launch = self.launch(Function::WriteEntries);
            let list = launch.list(run, |launch, &(row, place)| {
                launch.touch(parts.iter().map(|part| part.row(row)), Access::Read);
                let [low, high] = launch.address(entry(place), Access::Write);
                [word(row), low, high]
            });
            for part in 0..2 {
                launch.pass(parts.get(part).map(|part| part.all()), Access::Address);
            }
            launch.numbers([list, parts[0].cols, shape.width, scales_start(shape)]);
            self.submit(launch, [shape.width.div_ceil(threads), run.len(), 1], threads);
        }
    }

    pub(super) fn move_entries(
        &self,
        shape: EntryShape,
        from: Option<&[Page]>,
        moves: &[(usize, usize)],
        pages: &[Page],
    ) {
        let pool = self.pool.lock();
        let source = if from.is_some() { EntryShape { pool: 1, ..shape } } else { shape };
        let moves = moves.iter().map(|&(old, new)| {
            [view_at(&pool, source, from.unwrap_or(pages), old), view_at(&pool, shape, pages, new)]
        });
        self.copy_scattered(&Vec::from_iter(moves), Order::AsGiven);
    }

    pub(super) fn gather_into_slots(&self, shape: EntryShape, gathers: &[Gather<'_, Self>]) {
        let layout =
            Layout::new(shape.attention().expect("only entries for attention are gathered"));
        let pool = &*self.pool.lock();
        let mut fillings = gathers.iter().flat_map(|Gather { entries, first_slot, pages }| {
            entries.iter().zip(*first_slot..).map(move |(&entry, slot)| {
                let page = pool.view(&pages[slot / PAGE_SLOTS]);
                (Origin::Entry(view_of(pool, shape, entry)), layout.slot(page, slot))
            })
        });
        while let some @ [_, ..] = &Vec::from_iter(fillings.by_ref().take(MOST_GATHERED))[..] {
            self.fill_slots(layout, &[], scales_start(shape), some);
        }
    }

    pub(super) fn score(
        &self,
        shape: EntryShape,
        (q, weights): (&Rows, Option<&Rows>),
        rows: Range<usize>,
        keys: &[EntryRef<'_, Self>],
        out: &mut Rows,
    ) {
        let (pool, heads) = (self.pool.lock(), q.cols / shape.width);
        assert!(shape.kv_type == KvType::F16 && weights.is_none_or(|it| it.cols == heads));
        out.reshape(rows.len(), keys.len());
        let mut first = 0;
        for run in Bindings::runs(3, keys, |&key| [view_of(&pool, shape, key)]) {
            let mut launch = self.launch(Function::ScoreEntries.with([("WIDTH", shape.width)]));
            let list = launch
                .list(run, |launch, &key| launch.address(view_of(&pool, shape, key), Access::Read));
            launch.pass(q.range(rows.clone()), Access::Read);
            launch.pass(weights.map(|weights| weights.range(rows.clone())), Access::Read);
            launch.pass(out.columns(first..first + run.len()), Access::Write);
            first += run.len();

            let simdgroups = run.len().div_ceil(SIMDGROUP_KEYS);
            let threads = simdgroups.min(4) * LANES;
            let across = simdgroups.div_ceil(threads / LANES);
            let together = (across * rows.len() / self.busy_groups.get()).clamp(1, SCORED_ROWS);
            launch.numbers([list, run.len(), heads, rows.len(), out.cols, together]);
            self.submit(launch, [across, rows.len().div_ceil(together), 1], threads);
        }
    }

    pub(super) fn pool_all(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, &[EntryRef<'_, Self>])],
        (rows, out): (usize, &mut Rows),
    ) -> Result<()> {
        const OPERANDS: usize = 2;
        out.reshape(rows, shape.width);
        let (chunks, len) = (self.pool.lock(), shape.inputs().entry_bytes());
        let pools = pools.iter().map(|&(row, inputs)| {
            (row, Vec::from_iter(inputs.iter().map(|&it| view_of(&chunks, shape.inputs(), it))))
        });
        let (near, scattered): (Vec<_>, Vec<_>) =
            pools.partition(|(_, inputs)| Bindings::beside(OPERANDS).admit(inputs.iter().copied()));
        for run in Bindings::runs(OPERANDS, &near, |(_, inputs)| inputs.iter().copied()) {
            self.pool_together(shape, bias, run, out);
        }
        // Only a pool of hundreds of tokens can lie in too many buffers.
        for (row, inputs) in scattered {
            let scratch = self.scratch(inputs.len() * len)?;
            let copies = Vec::from_iter(
                (0..inputs.len()).map(|at| scratch.all().part(at * len..(at + 1) * len)),
            );
            let moves = inputs.into_iter().zip(&copies).map(|(from, &to)| [from, to]);
            self.copy_scattered(&Vec::from_iter(moves), Order::Any);
            self.pool_together(shape, bias, &[(row, copies)], out);
        }
        Ok(())
    }

    fn pool_together(
        &self,
        shape: PoolShape,
        bias: Option<&Rows>,
        pools: &[(usize, Vec<View<'_>>)],
        out: &Rows,
    ) {
        let (mut launch, mut end) = (self.launch(Function::PoolEntries), 0);
        let list = launch.list(pools, |launch, (row, inputs)| {
            launch.touch([out.row(*row)], Access::Write);
            end += inputs.len();
            [*row, end - inputs.len(), inputs.len()].map(word)
        });
        let inputs = pools.iter().flat_map(|(_, inputs)| inputs);
        let entries = launch.list(inputs, |launch, &entry| launch.address(entry, Access::Read));
        let bias = bias.map(|bias| bias.all().floats(0..shape.tokens * shape.input_width()));
        launch.pass(bias, Access::Read).pass(out.all(), Access::Address).numbers([list, entries]);
        launch.numbers([shape.width, shape.input_width(), shape.tokens, shape.is_gated.into()]);
        let threads = threads_for(shape.width);
        self.submit(launch, [shape.width.div_ceil(threads), pools.len(), 1], threads);
    }
}
