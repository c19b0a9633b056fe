//! Models, written once for every backend. The engine drives a pass through them a layer at a time.

mod attention;
mod batch;
mod experts;
mod feed_forward;
mod foresight;
mod latent;
mod load;
mod network;
mod routing;
mod workspace;

use std::rc::Rc;

pub use batch::Batch;
pub use load::{Blueprint, Role};
pub use workspace::{Capacity, Widths, Workspace};

use network::Network;
use queuellm_backend::{Backend, Band, HeadProduct, blocks};
use queuellm_base::error::Result;
use queuellm_cache::{Attending, KvLayout};
use queuellm_formats::ModelConfig;
use queuellm_io::{BandSource, Matrix};

pub struct Model<B: Backend> {
    pub config: ModelConfig,
    pub kv: KvLayout,
    pub widths: Widths,
    device: Device<B>,
    network: Network<B::Rows>,
}

impl<B: Backend> Model<B> {
    pub fn backend(&self) -> &Rc<B> {
        &self.device.backend
    }

    /// Starts a pass: looks up the tokens, and works out the rotation of each row's position.
    pub fn begin(&self, batch: &Batch, work: &mut Workspace<B>) -> Result<()> {
        let (table, width) = (self.network.embedding, self.config.hidden);
        let staging = &mut work.staging;
        staging.resize(batch.tokens.len() * width, 0.0);
        // In token order, so that a token that repeats is read once.
        let mut order: Vec<_> = (0..batch.tokens.len()).collect();
        order.sort_unstable_by_key(|&row| batch.tokens[row]);
        for rows in order.chunk_by(|&a, &b| batch.tokens[a] == batch.tokens[b]) {
            table.read_row(&*self.device.weights, batch.tokens[rows[0]] as usize, |parts| {
                for row in rows {
                    blocks::dequantize_parts(table.ty, parts, &mut staging[row * width..][..width]);
                }
            })?;
        }
        self.backend().upload(staging, width, &mut work.hidden);
        self.set_angles(&batch.positions, work);
        Ok(())
    }

    pub fn layer(
        &self,
        layer: usize,
        caches: &mut Attending<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let layers = &self.network.layers;
        layers[layer].forward(layers.get(layer + 1), &self.config, &self.device, caches, work)
    }

    /// Goes on with only these rows of the pass, which `batch` now describes.
    pub fn keep_rows(&self, rows: &[usize], batch: &Batch, work: &mut Workspace<B>) {
        self.backend().gather(&work.hidden, rows, &mut work.narrow);
        std::mem::swap(&mut work.hidden, &mut work.narrow);
        self.set_angles(&batch.positions, work);
    }

    /// Ends a pass: the logits of the rows that want them, one row after another.
    pub fn logits<'w>(&self, batch: &Batch, work: &'w mut Workspace<B>) -> Result<&'w [f32]> {
        if batch.logit_rows.is_empty() {
            return Ok(&[]);
        }
        self.network.head(&self.config, &self.device, &batch.logit_rows, work)?;
        self.backend().download(&mut work.logits)
    }

    fn set_angles(&self, positions: &[usize], work: &mut Workspace<B>) {
        let ModelConfig { ref rope_frequencies, rope_magnitude, .. } = self.config;
        work.staging.clear();
        for &position in positions {
            // The product is rounded to f32, as it was in training.
            let frequencies = rope_frequencies.iter();
            let angles = frequencies.map(|frequency| f64::from(position as f32 * frequency));
            work.staging.extend(angles.clone().map(|angle| angle.cos() as f32 * rope_magnitude));
            work.staging.extend(angles.map(|angle| angle.sin() as f32 * rope_magnitude));
        }
        self.backend().upload(&work.staging, 2 * rope_frequencies.len(), &mut work.angles);
    }
}

/// A backend, with the weights that it multiplies by.
struct Device<B: Backend> {
    backend: Rc<B>,
    weights: Box<dyn BandSource<B::Buffer>>,
}

impl<B: Backend> Device<B> {
    /// Multiplies `x` by each matrix in turn, a band at a time.
    fn project<const N: usize>(
        &self,
        x: &B::Rows,
        operand: &mut B::Operand,
        products: [(Matrix, &mut B::Rows); N],
    ) -> Result<()> {
        let mut prepared_for = None;
        for (matrix, out) in products {
            let ty = matrix.ty;
            if prepared_for.replace(ty) != Some(ty) {
                self.backend.prepare(x, ty, operand);
            }
            self.each_band(matrix, |band| self.backend.product(operand, band, matrix.rows, out))?;
        }
        Ok(())
    }

    /// Multiplies `x` by a matrix ahead of its turn. False if that would take a read.
    fn project_if_at_hand(
        &self,
        x: &B::Rows,
        operand: &mut B::Operand,
        matrix: Matrix,
        out: &mut B::Rows,
    ) -> Result<bool> {
        self.backend.prepare(x, matrix.ty, operand);
        for (band, rows) in matrix.bands() {
            let mut multiply = |buffer: &B::Buffer, start| {
                let band = Band::of(matrix, rows.clone(), buffer, start);
                self.backend.product(operand, band, matrix.rows, out);
                self.backend.fence(buffer)
            };
            if !self.weights.glance(band, &mut multiply)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Multiplies each head of `x` by its own part of the matrix.
    fn project_heads(
        &self,
        x: &B::Rows,
        matrix: Matrix,
        map: HeadProduct,
        out: &mut B::Rows,
    ) -> Result<()> {
        self.each_band(matrix, |band| self.backend.head_product(x, band, map, out))
    }

    fn each_band(&self, matrix: Matrix, mut work: impl FnMut(Band<'_, B::Buffer>)) -> Result<()> {
        matrix.bands().try_for_each(|(band, rows)| {
            self.weights.visit(band, &mut |buffer, start| {
                work(Band::of(matrix, rows.clone(), buffer, start));
                self.backend.fence(buffer)
            })
        })
    }
}

#[cfg(test)]
mod tests;
