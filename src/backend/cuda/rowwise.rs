//! The operations that work a row at a time. `kernels/rowwise.cuh` says what their sizes mean.

use super::Cuda;
use super::driver::Address;
use super::kernels::{Operation, RowOp, TABLE_WORDS};
use super::launches::Access;
use super::rows::Rows;
use crate::{Activation, HeadPart};
use queuellm_base::error::Result;
use queuellm_formats::RopePairing;

impl Cuda {
    /// Puts words where the kernels that are queued before the next table can read them.
    pub(super) fn table(&self, words: &[u32]) -> Result<Address> {
        let mut staging = self.staging.borrow_mut();
        let out = staging.table_address(words.len())?;
        if words.len() > TABLE_WORDS {
            return staging.send(words, u32::to_ne_bytes, out).map(|()| out);
        }
        let (operation, cols) = (Operation::WriteWords, words.len() as u32);
        let op = RowOp { out, operation, rows: 1, cols, ..RowOp::default() };
        let written = Access::anywhere(out, size_of_val(words)).written();
        self.device.queue_row_op(op, words, &[written]).map(|()| out)
    }

    /// Several lists as one table. Those that hold addresses must come first, to be aligned.
    pub(super) fn tables<const N: usize>(&self, lists: [&[u32]; N]) -> Result<[Address; N]> {
        let mut next = self.table(&lists.concat())?;
        Ok(lists.map(|list| {
            next += size_of_val(list) as u64;
            next - size_of_val(list) as u64
        }))
    }

    pub(super) fn queue_with_table(&self, op: RowOp, words: &[u32], own: &[Access]) -> Result<()> {
        if words.len() <= TABLE_WORDS {
            return self.device.queue_row_op(op, words, own);
        }
        let y = self.table(words)?;
        let table = Access::anywhere(y, size_of_val(words));
        self.device.queue_row_op(RowOp { y, ..op }, &[], &[own, &[table]].concat())
    }

    /// Combines `y`, or its only row, into `x`.
    fn update(&self, mut op: RowOp, x: &Rows, y: Option<&Rows>) -> Result<()> {
        let mut read = Access::anywhere(0, 0);
        if let Some(y) = y {
            assert!(x.cols == y.cols && (x.rows == y.rows || y.rows == 1));
            op.y = y.address();
            (op.sizes[0], read) =
                if x.rows == y.rows { (op.cols, y.by_row()) } else { (0, y.anywhere()) };
        }
        self.device.queue_row_op(op, &[], &[x.by_row().written(), read])
    }

    pub(super) fn normalize(
        &self,
        x: &Rows,
        weight: &Rows,
        eps: f32,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(weight.rows == 1 && x.cols.is_multiple_of(weight.cols));
        out.reshape(x.rows, x.cols);
        let op = RowOp {
            x: x.address(),
            y: weight.address(),
            sizes: [weight.cols as u32, 0, 0, 0],
            numbers: [eps, 0.0],
            ..out.op(Operation::Norm)
        };
        self.device.queue_row_op(op, &[], &[x.by_row(), weight.anywhere(), out.by_row().written()])
    }

    pub(super) fn subtract_means(&self, x: &mut Rows) -> Result<()> {
        self.update(x.op(Operation::Center), x, None)
    }

    pub(super) fn rotate(
        &self,
        x: &mut Rows,
        angles: &Rows,
        head_dim: usize,
        pairing: RopePairing,
    ) -> Result<()> {
        assert!(
            x.rows == angles.rows && x.cols.is_multiple_of(head_dim) && angles.cols <= head_dim
        );
        let (pair_stride, partner) = match pairing {
            RopePairing::Halves => (1, angles.cols / 2),
            RopePairing::Adjacent => (2, 1),
        };
        let sizes = [head_dim, angles.cols, pair_stride, partner].map(|size| size as u32);
        let op = RowOp { y: angles.address(), sizes, ..x.op(Operation::Rope) };
        self.device.queue_row_op(op, &[], &[x.by_row().written(), angles.by_row()])
    }

    pub(super) fn add_rows(&self, x: &mut Rows, y: &Rows) -> Result<()> {
        self.update(x.op(Operation::Add), x, Some(y))
    }

    pub(super) fn activate(
        &self,
        x: &mut Rows,
        activation: Activation,
        up: Option<&Rows>,
    ) -> Result<()> {
        // Numbered as in the kernel.
        let (activation, limit, sharpness) = match activation {
            Activation::Identity => (0, 0.0, 0.0),
            Activation::Silu => (1, 0.0, 0.0),
            Activation::GeluTanh => (2, 0.0, 0.0),
            Activation::Sigmoid => (3, 0.0, 0.0),
            Activation::ClampedSwiglu { limit, sharpness } => (4, limit, sharpness),
            Activation::SoftCap(limit) => (5, limit, 0.0),
            Activation::ClampedSilu { limit } => (6, limit, 0.0),
            Activation::Situ { cap, up_cap } => (7, cap, up_cap.unwrap_or(0.0)),
        };
        let (sizes, numbers) = ([0, activation, 0, 0], [limit, sharpness]);
        self.update(RowOp { sizes, numbers, ..x.op(Operation::Gate) }, x, up)
    }

    /// To rows that begin at `out`.
    pub(super) fn copy_parts(
        &self,
        x: &Rows,
        [from, to]: [HeadPart; 2],
        out: Address,
    ) -> Result<()> {
        assert!(from.len == to.len && to.start + to.len <= to.stride);
        let heads = from.heads_in(x.cols);
        let op = RowOp {
            x: x.address() + 4 * from.start as u64,
            out: out + 4 * to.start as u64,
            cols: (heads * from.len) as u32,
            sizes: [from.len, from.stride, to.stride, 0].map(|size| size as u32),
            ..x.op(Operation::Copy)
        };
        let written = Access::by_row(out, x.rows, 4 * heads * to.stride).written();
        self.device.queue_row_op(op, &[], &[x.by_row(), written])
    }

    pub(super) fn gather_rows(&self, x: &Rows, rows: &[usize], out: &mut Rows) -> Result<()> {
        assert!(rows.iter().all(|&row| row < x.rows), "a row does not exist");
        out.reshape(rows.len(), x.cols);
        let op = RowOp { x: x.address(), ..out.op(Operation::Gather) };
        let table = Vec::from_iter(rows.iter().map(|&row| row as u32));
        self.queue_with_table(op, &table, &[x.anywhere(), out.by_row().written()])
    }

    pub(super) fn add_to_rows(
        &self,
        x: &mut Rows,
        y: &Rows,
        rows: &[usize],
        weights: &[f32],
    ) -> Result<()> {
        assert!(rows.len() == y.rows && x.cols == y.cols && rows.iter().all(|&row| row < x.rows));
        let mut terms = Vec::from_iter(0..rows.len());
        terms.sort_by_key(|&term| rows[term]);
        let sums = Vec::from_iter(terms.chunk_by(|&a, &b| rows[a] == rows[b]));
        let (mut table, mut next) = (Vec::new(), 3 * sums.len());
        for terms in &sums {
            table.extend([rows[terms[0]], next, next + 2 * terms.len()].map(|word| word as u32));
            next += 2 * terms.len();
        }
        table.extend(terms.iter().flat_map(|&term| [term as u32, weights[term].to_bits()]));
        let op = RowOp { x: y.address(), rows: sums.len() as u32, ..x.op(Operation::ScatterAdd) };
        let written = if sums.len() == x.rows { x.by_row() } else { x.anywhere() };
        self.queue_with_table(op, &table, &[y.anywhere(), written.written()])
    }
}
