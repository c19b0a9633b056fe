//! Models, written once for every backend. The engine drives a pass through them a layer at a time.
//!
//! Each family is one file in `families/`, over the shared parts in `layers/`.
//! `docs/adding-a-family.md` explains how they fit together.

mod batch;
mod builder;
mod config;
mod dry_run;
mod families;
mod layers;
mod loader;
mod mixture;
mod pass;
mod predictor;
pub mod random;
mod run;
mod spec;
#[cfg(test)]
mod tests;
mod workspace;

use std::rc::Rc;

pub use batch::Batch;
pub use builder::ModelBuilder;
pub use config::ModelConfig;
pub use dry_run::Role;
pub use spec::{ModelSpec, check_settings};
pub use workspace::{Capacity, Widths, Workspace};

use self::mixture::MixtureState;
use self::pass::{HIDDEN, LOGITS, Network, RESIDUAL};
use self::run::Run;
use queuellm_backend::{Backend, DeltaShape, KvType, blocks};
use queuellm_base::error::Result;
use queuellm_cache::{KvLayout, LayerCaches};
use queuellm_io::{BandSource, Matrix};

pub struct Model<B: Backend> {
    pub config: ModelConfig,
    pub kv: KvLayout,
    kv_type: KvType,
    pub widths: Widths,
    backend: Rc<B>,
    bands: Box<dyn BandSource<B::Buffer>>,
    network: Rc<Network>,
    /// What the network's handles stand for.
    matrices: Rc<[Matrix]>,
    vectors: Vec<B::Rows>,
    ropes: Vec<config::RopeTable>,
    mixtures: Vec<MixtureState>,
    recurrences: Vec<(DeltaShape, Rc<B::Rows>)>,
}

impl<B: Backend> Model<B> {
    pub fn backend(&self) -> &Rc<B> {
        &self.backend
    }

    /// Starts a pass: looks up the tokens, and works out the rotation of each row's position.
    pub fn begin(&self, batch: &Batch, work: &mut Workspace<B>) -> Result<()> {
        let (table, scale) =
            (self.matrices[self.network.embedding.0], self.network.embedding_scale);
        let (staging, width) = (&mut work.staging, self.network.streams * table.cols);
        staging.resize(batch.tokens.len() * width, 0.0);
        // In token order, so that a token that repeats is read once.
        let mut order: Vec<_> = (0..batch.tokens.len()).collect();
        order.sort_unstable_by_key(|&row| batch.tokens[row]);
        for rows in order.chunk_by(|&a, &b| batch.tokens[a] == batch.tokens[b]) {
            table.read_row(&*self.bands, batch.tokens[rows[0]] as usize, |parts| {
                for row in rows {
                    let (out, copies) = staging[row * width..][..width].split_at_mut(table.cols);
                    blocks::dequantize_parts(table.ty, parts, table.tensor.factors.multiplier, out);
                    copies.chunks_mut(table.cols).for_each(|stream| stream.copy_from_slice(out));
                }
            })?;
        }
        if scale != 1.0 {
            staging.iter_mut().for_each(|value| *value *= scale);
        }
        self.backend.upload(staging, width, work.buffers[RESIDUAL.0].get_mut());
        self.set_positions(&batch.positions, work);
        Ok(())
    }

    pub fn layer(
        &self,
        layer: usize,
        caches: &mut LayerCaches<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        self.network.layers[layer](&mut Run { model: self, caches: Some(caches), work })
    }

    /// Goes on with only these rows of the pass, which `batch` now describes.
    pub fn keep_rows(&self, rows: &[usize], batch: &Batch, work: &mut Workspace<B>) {
        Run { model: self, caches: None, work }.gather(RESIDUAL, rows, HIDDEN);
        work.buffers.swap(RESIDUAL.0, HIDDEN.0);
        self.set_positions(&batch.positions, work);
    }

    /// Ends a pass: the logits of the rows that want them, one row after another.
    pub fn logits<'w>(&self, batch: &Batch, work: &'w mut Workspace<B>) -> Result<&'w [f32]> {
        if batch.logit_rows.is_empty() {
            return Ok(&[]);
        }
        let mut run = Run { model: self, caches: None, work };
        run.gather(RESIDUAL, &batch.logit_rows, HIDDEN);
        (self.network.head)(&mut run)?;
        self.backend.download(work.buffers[LOGITS.0].get_mut())
    }

    fn set_positions(&self, positions: &[usize], work: &mut Workspace<B>) {
        work.rows = positions.len();
        for (table, angles) in self.ropes.iter().zip(&mut work.angles) {
            work.staging.clear();
            positions.iter().for_each(|&position| table.push_angles(position, &mut work.staging));
            self.backend.upload(&work.staging, 2 * table.frequencies.len(), angles);
        }
    }
}
