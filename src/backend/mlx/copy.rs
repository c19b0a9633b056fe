//! Copies within the GPU's memory.

use super::Mlx;
use super::kernel::Function;
use super::launch::{Access, Bindings, NONE, word};
use super::memory::View;
use super::rows::Rows;
use crate::HeadPart;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// No move touches what another writes.
    Any,
    AsGiven,
}

impl Mlx {
    /// The views have as many runs, of one length.
    pub(super) fn copy(&self, from: View<'_>, to: View<'_>) {
        assert_eq!((from.len, from.count), (to.len, to.count));
        let mut launch = self.launch(Function::CopyRows);
        launch.pass(from, Access::Read).pass(to, Access::Write);
        launch.numbers([from.len / 4, from.stride / 4, to.stride / 4, NONE]);
        self.submit_by_columns(launch, [from.len / 4, from.count, 1]);
    }

    /// Gives `out` so many rows, and fills those from `first` on.
    pub(super) fn copy_into(&self, x: &Rows, first: usize, rows: usize, out: &mut Rows) {
        out.reshape(rows, x.cols);
        self.copy(x.columns(0..x.cols), out.block(first..first + x.rows, 0..x.cols));
    }

    pub(super) fn copy_parts(&self, x: &Rows, [from, to]: [HeadPart; 2], out: &mut Rows) {
        let heads = from.heads_in(x.cols);
        out.reshape(x.rows, heads * to.stride);
        let [from, to] = [(x, from), (out, to)].map(|(rows, HeadPart { stride, start, len })| {
            rows.all().repeated(4 * start..4 * (start + len), 4 * stride, x.rows * heads)
        });
        self.copy(from, to);
    }

    pub(super) fn pick_rows(&self, x: &Rows, rows: &[usize], out: &mut Rows) {
        assert!(rows.iter().all(|&row| row < x.rows));
        out.reshape(rows.len(), x.cols);
        let mut launch = self.launch(Function::CopyRows);
        let picks = launch.list(rows, |_, &row| [word(row)]);
        launch.pass(x.all(), Access::Address).pass(out.all(), Access::Write);
        launch.numbers([x.cols, x.cols, x.cols, picks]);
        launch.touch(rows.iter().map(|&row| x.row(row)), Access::Read);
        self.submit_by_columns(launch, [x.cols, rows.len(), 1]);
    }

    /// Each move is from one view to another, and all the views have one shape.
    pub(super) fn copy_scattered(&self, moves: &[[View<'_>; 2]], order: Order) {
        for moves in Bindings::runs(0, moves, |&both| both) {
            let (View { len, stride, count, .. }, run) =
                (moves[0][0], if order == Order::Any { 1 } else { moves.len() });
            let mut launch = self.launch(Function::CopyScattered);
            let list = launch.list(moves, |launch, &[from, to]| {
                let [a, b] = launch.address(from, Access::Read);
                let [c, d] = launch.address(to, Access::Write);
                [a, b, c, d]
            });
            launch.numbers([list, run, len / 4, stride / 4]);
            self.submit_by_columns(launch, [len / 4, moves.len() / run, count]);
        }
    }
}
