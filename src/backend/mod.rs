//! The operations that a model is written in, on activations that stay on the device.
//!
//! Every output element is a function of its own row's inputs alone. Its reduction order never
//! depends on the number of rows, the band, the thread or where a key is stored.

pub mod blocks;
#[cfg(test)]
mod conformance;
pub mod cpu;

use std::ops::{DerefMut, Range};

use crate::checkpoint::{RopePairing, WeightType};
use crate::error::Result;

/// Slots in a page of the KV cache.
pub const PAGE_SLOTS: usize = 32;

/// Whole rows of a weight matrix, inside a buffer.
pub struct Band<'a, Buffer> {
    pub buffer: &'a Buffer,
    /// Where the rows begin in the buffer, with no promise of alignment.
    pub start: usize,
    pub ty: WeightType,
    /// Which rows of the matrix these are.
    pub rows: Range<usize>,
    pub cols: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many positions a row sees, its own included.
    pub window: Option<usize>,
}

/// One sequence's rows in a pass, and what each of them attends to.
///
/// Row `i` is stored in slot `first_slot + i`. Slots below `trunk` hold the positions of the same
/// number. Slots from `trunk` on hold a tree: slot `trunk + j` follows slot `parents[j]`, which is
/// `trunk - 1` or an earlier slot of the tree. A row sees its own slot and that slot's ancestors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    /// Which rows of the activations belong to the sequence.
    pub rows: Range<usize>,
    pub first_slot: usize,
    pub trunk: usize,
    pub parents: Vec<u32>,
}

/// A device. Work may be queued; [`Backend::fence`] and [`Backend::download`] wait for it.
pub trait Backend: Send + 'static {
    /// Page-aligned host memory that the streamer fills with weights.
    type Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static;
    /// A matrix of f32 with a fixed capacity. An operation sets the shape of its output.
    type Rows: Send;
    /// Activations in the form that products with one weight type consume.
    type Operand: Send;
    /// Keys and values of one layer for [`PAGE_SLOTS`] slots, at 16 bits.
    type Page: Send;

    /// As `--backend` spells it.
    const NAME: &str;
    /// The most bytes of weights in one band.
    const BAND_BYTES: usize;

    /// Names everything that decides the bits: backend, instruction set, KV type, kernel version.
    fn numerics_id(&self) -> String;

    /// Says what share of its speed the work ahead needs, from zero to one, so that a backend may
    /// leave the rest of the machine to the disk. Returns the share that it will use.
    fn set_effort(&self, _share: f64) -> f64 {
        1.0
    }

    /// Makes buffers for the streamer's threads.
    fn buffer_allocator(&self) -> Box<dyn Fn(usize) -> Result<Self::Buffer> + Send + Sync>;
    /// Takes `4 * capacity` bytes, rounded up to pages.
    fn new_rows(&self, capacity: usize) -> Result<Self::Rows>;
    fn new_operand(&self, max_rows: usize, max_cols: usize) -> Result<Self::Operand>;
    fn new_page(&self, shape: AttentionShape) -> Result<Self::Page>;
    fn operand_bytes(&self, max_rows: usize, max_cols: usize) -> u64;
    fn page_bytes(&self, shape: AttentionShape) -> u64;
    /// An upper bound on the backend's own memory (stacks, scratch) for such a model.
    fn overhead_bytes(&self, shape: AttentionShape, max_cols: usize) -> u64;

    fn upload(&self, values: &[f32], cols: usize, out: &mut Self::Rows);
    /// The values in row-major order, once all queued work is done.
    fn download<'a>(&self, rows: &'a mut Self::Rows) -> Result<&'a [f32]>;
    /// Returns once the device has finished with the buffer, so that it may be refilled.
    fn fence(&self, buffer: &Self::Buffer) -> Result<()>;

    /// `out[r] = x[r] / rms(x[r]) * weight`, where `weight` has one row.
    fn rms_norm(&self, x: &Self::Rows, weight: &Self::Rows, eps: f32, out: &mut Self::Rows);
    /// Readies `x` for products with weights of type `ty`.
    fn prepare(&self, x: &Self::Rows, ty: WeightType, out: &mut Self::Operand);
    /// Fills columns `band.rows` of `out`, which is `out_cols` wide, with `x` times the band's transpose.
    fn product(
        &self,
        x: &Self::Operand,
        band: Band<'_, Self::Buffer>,
        out_cols: usize,
        out: &mut Self::Rows,
    );
    /// Rotates every head of `x`. A row of `angles` holds a head's cosines, then its sines.
    fn rope(&self, x: &mut Self::Rows, angles: &Self::Rows, pairing: RopePairing);
    /// Stores each sequence's keys and values in its pages, then attends over what the pages hold.
    fn attend(
        &self,
        shape: AttentionShape,
        qkv: [&Self::Rows; 3],
        sequences: &mut [(&Segment, &mut [Self::Page])],
        out: &mut Self::Rows,
    );
    /// Copies slots as `(from, to)`, in order, to put an accepted path where its positions belong.
    fn move_slots(&self, shape: AttentionShape, pages: &mut [Self::Page], moves: &[(usize, usize)]);
    /// `gate = silu(gate) * up`.
    fn swiglu(&self, gate: &mut Self::Rows, up: &Self::Rows);
    /// `x += y`.
    fn add(&self, x: &mut Self::Rows, y: &Self::Rows);
    /// `out[i] = x[rows[i]]`.
    fn gather(&self, x: &Self::Rows, rows: &[usize], out: &mut Self::Rows);
}
