//! Launches `kernels/attention.metal` on tiles whose pages fit one launch.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::page::Layout;
use super::tile::Tile;
use crate::mlx::Mlx;
use crate::mlx::kernel::Function;
use crate::mlx::launch::{Access, LANES, Launch, threads_for, word};
use crate::mlx::memory::View;
use crate::mlx::rows::Rows;
use crate::{AttentionShape, SPAN_PAGES};
use queuellm_base::error::Result;

/// The queries, the sinks, the state, the output and the partial sums.
pub const OPERANDS: usize = 5;
/// A head's greatest score so far, and its sum of weights.
pub const STATE_VALUES: usize = 2;
const THREADS: usize = 4 * LANES;
const MATRIX_QUERIES: usize = 8;
/// A threadgroup's queries have at most so many values in all, which bounds its memory and registers.
const TILE_VALUES: usize = 4096;
const MOST_MATRICES: usize = 4;
/// Eight queries of a wider head do not fit Metal's 32 KiB of threadgroup memory.
const WIDEST_HELD: usize = 896;
/// Shorter contexts are not worth a second launch.
const LEAST_SPLIT_BLOCKS: usize = 4;

/// A tile, and where the pages of its blocks are in a list. Its last block may lack its second.
#[derive(Clone)]
pub struct Work {
    pub tile: Tile,
    pub pages: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub mlx: &'a Mlx,
    pub shape: AttentionShape,
    pub q: &'a Rows,
    pub sinks: Option<&'a Rows>,
    pub state: &'a Rows,
    pub out: &'a Rows,
    /// How many matrices of queries a threadgroup has. That decides no bit.
    pub matrices: usize,
}

impl Grid<'_> {
    fn sharing(self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// The one that suits tiles of up to so many rows.
    pub fn for_rows(self, rows: usize) -> Self {
        let most = TILE_VALUES / (MATRIX_QUERIES * self.shape.head_dim.next_multiple_of(LANES));
        let wanted = (rows * self.sharing()).div_ceil(MATRIX_QUERIES).next_power_of_two();
        Self { matrices: wanted.min(most.clamp(1, MOST_MATRICES)), ..self }
    }

    fn queries(self) -> usize {
        self.matrices * MATRIX_QUERIES
    }

    pub fn tile_rows(self) -> usize {
        (self.queries() / self.sharing()).max(1)
    }

    /// The threadgroups of a tile for one head of keys.
    fn shares(self) -> usize {
        self.sharing().div_ceil(self.queries())
    }

    /// What one block of one tile leaves for `fold_blocks`.
    fn partial_bytes(self) -> usize {
        let queries = self.shape.kv_heads * self.shares() * self.queries();
        queries * 16 * (self.shape.value_dim().div_ceil(4) + 1)
    }

    /// Each threadgroup takes all the blocks of its tile.
    pub fn attend_whole(self, work: &[Work], pages: &[View<'_>]) {
        let mut launch = self.launch(Function::Attend, work, pages, None, 0);
        self.touch_results(&mut launch, work);
        self.mlx.submit(launch, [work.len(), self.shape.kv_heads * self.shares(), 1], THREADS);
    }

    /// As [`Grid::attend_whole`], but few tiles share out their blocks, so that the whole GPU works.
    pub fn attend(self, work: &[Work], pages: &[View<'_>]) -> Result<()> {
        let (busy_groups, across) =
            (self.mlx.busy_groups.get(), self.shape.kv_heads * self.shares());
        let longest = work.iter().map(|it| it.tile.blocks.len()).fold(0, usize::max);
        let at_once = self.mlx.tuning.scratch_bytes / (work.len() * self.partial_bytes()).max(1);
        if work.len() * across >= busy_groups || longest.min(at_once) < LEAST_SPLIT_BLOCKS {
            self.attend_whole(work, pages);
            return Ok(());
        }
        let scratch = self.mlx.scratch(0)?;
        for done in (0..longest).step_by(at_once) {
            let parts = work.iter().filter_map(|Work { tile, pages }| {
                let (first, start) = (tile.blocks.start + done, pages.start + SPAN_PAGES * done);
                let part = tile.within(first..first + at_once);
                let part = part.or_else(|| (done == 0).then(|| tile.clone()))?;
                let pages = start..pages.end.min(start + SPAN_PAGES * part.blocks.len());
                Some(Work { tile: part, pages })
            });
            let parts = Vec::from_iter(parts);
            let blocks: usize = parts.iter().map(|it| it.tile.blocks.len()).sum();
            let partials = scratch.all().part(0..blocks * self.partial_bytes());
            let run = (blocks * across).div_ceil(8 * busy_groups);

            let mut launch = self.launch(Function::Attend, &parts, pages, Some(partials), run);
            launch.touch([partials], Access::Write);
            let runs = at_once.min(longest - done).div_ceil(run);
            self.mlx.submit(launch, [parts.len(), across, runs], THREADS);

            let mut launch = self.launch(Function::FoldBlocks, &parts, &[], Some(partials), 0);
            launch.touch([partials], Access::Read);
            self.touch_results(&mut launch, &parts);
            let threads = threads_for(self.shape.value_dim().div_ceil(4));
            self.mlx.submit(launch, [parts.len(), across, self.queries()], threads);
        }
        Ok(())
    }

    fn touch_results(self, launch: &mut Launch, work: &[Work]) {
        for Work { tile, .. } in work {
            let rows =
                tile.rows.iter().flat_map(|&(row, _)| [self.state.row(row), self.out.row(row)]);
            launch.touch(rows, if tile.opens { Access::Write } else { Access::Update });
        }
    }

    fn launch(
        self,
        function: Function,
        work: &[Work],
        pages: &[View<'_>],
        partials: Option<View<'_>>,
        run: usize,
    ) -> Launch {
        let (shape, layout) = (self.shape, Layout::new(self.shape));
        let mut launch = self.mlx.launch(function.with([
            ("HEAD_DIM", shape.head_dim),
            ("VALUE_DIM", shape.value_dim()),
            ("IS_LATENT", shape.latent.is_some().into()),
            ("HEAD_BYTES", layout.head_bytes),
            ("SCALES_START", layout.scales_start),
            ("QUERY_MATRICES", self.matrices),
            ("HOLDS_QUERIES", (shape.head_dim <= WIDEST_HELD).into()),
        ]));
        let (mut rows, mut blocks) = (0, 0);
        let tiles = launch.list(work, |_, Work { tile, pages }| {
            let flags = usize::from(tile.opens) | usize::from(tile.closes) << 1;
            let (own, len) = (tile.rows.len(), tile.blocks.len());
            let last_page = pages.end.saturating_sub(1);
            let words = [rows, own, tile.blocks.start, len, pages.start, last_page, flags, blocks];
            (rows, blocks) = (rows + own, blocks + len);
            words.map(word)
        });
        let rows = || work.iter().flat_map(|it| it.tile.rows.iter());
        let row_list = launch.list(rows(), |_, (row, seen)| [*row, seen.start, seen.end].map(word));
        let page_list = launch.list(pages, |launch, &page| launch.address(page, Access::Address));
        if function == Function::Attend {
            let mut is_read = vec![false; pages.len()];
            work.iter().for_each(|it| is_read[it.pages.clone()].fill(true));
            let read =
                pages.iter().zip(is_read).filter_map(|(&page, is_read)| is_read.then_some(page));
            launch.touch(read.chain(rows().map(|&(row, _)| self.q.row(row))), Access::Read);
        }

        launch.pass(self.q.all(), Access::Address);
        launch.pass(self.sinks.map(|sinks| sinks.all().floats(0..shape.heads)), Access::Read);
        launch.pass(self.state.all(), Access::Address).pass(self.out.all(), Access::Address);
        launch.pass(partials, Access::Address).numbers([tiles, row_list, page_list]);
        launch.numbers([shape.heads, shape.kv_heads, self.shares(), run]);
        launch.floats([shape.scale * LOG2_E]);
        launch
    }
}
