//! Models, written once for every backend. The engine drives a pass through them a layer at a time.
//!
//! Each family is one file in `families/`, over the shared parts in `layers/`.
//! `docs/adding-a-family.md` explains how they fit together.

mod batch;
mod builder;
mod config;
mod draft_head;
mod dry_run;
mod families;
mod hash_routing;
mod head_file;
mod layers;
mod loader;
mod mixture;
mod ngram;
mod pass;
mod predictor;
pub mod random;
mod run;
mod spec;
#[cfg(test)]
mod tests;
mod tiles;
mod workspace;

use std::ops::Range;
use std::rc::Rc;

pub use batch::Batch;
pub use builder::ModelBuilder;
pub use config::ModelConfig;
pub use draft_head::{DraftHead, DraftHeadBuilder, STATE_ROWS};
pub use dry_run::Role;
pub use head_file::HeadFile;
pub use spec::{ModelSpec, check_settings};
pub use workspace::{Capacity, Widths, Workspace};

use self::mixture::MixtureState;
use self::pass::{HIDDEN, LOGITS, Network, RESIDUAL, STREAM_WEIGHTS};
use self::run::Run;
use queuellm_backend::{Backend, KvType, Rule, blocks};
use queuellm_base::error::Result;
use queuellm_cache::{KvLayout, LayerCaches, Tile};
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
    recurrences: Vec<(Rule, Rc<B::Rows>)>,
    tables: Vec<ngram::NgramTable>,
}

impl<B: Backend> Model<B> {
    pub fn backend(&self) -> &Rc<B> {
        &self.backend
    }

    /// Starts a pass: looks up the tokens, and works out the rotation of each row's position.
    pub fn begin(&self, batch: &Batch, work: &mut Workspace<B>) -> Result<()> {
        work.lookups.clear();
        work.lookups =
            self.tables.iter().map(|table| table.request(batch)).collect::<Result<_>>()?;
        self.expect_hashed_experts(0, &batch.tokens);
        for tile in Tile::runs(batch.tokens.len(), work.tile_capacity.rows) {
            self.embed(&batch.tokens[tile.clone()], work)?;
            self.begin_tile(batch, tile, work);
        }
        Ok(())
    }

    fn embed(&self, tokens: &[u32], work: &mut Workspace<B>) -> Result<()> {
        let (table, scale) =
            (self.matrices[self.network.embedding.0], self.network.embedding_scale);
        let (staging, width) = (&mut work.staging, self.network.streams * table.cols);
        staging.resize(tokens.len() * width, 0.0);
        // In token order, so that a token that repeats is read once.
        let mut order: Vec<_> = (0..tokens.len()).collect();
        order.sort_unstable_by_key(|&row| tokens[row]);
        for rows in order.chunk_by(|&a, &b| tokens[a] == tokens[b]) {
            table.read_row(&*self.bands, tokens[rows[0]] as usize, |parts| {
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
        if let weights @ [_, ..] = &self.network.stream_weights[..] {
            let rows = weights.repeat(tokens.len());
            self.backend.upload(&rows, weights.len(), work.buffers[STREAM_WEIGHTS.0].get_mut());
        }
        Ok(())
    }

    /// If the workspace has [tiles](Workspace::tile_rows), the caches must be in those.
    pub fn layer(
        &self,
        layer: usize,
        caches: &mut LayerCaches<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let tile_rows = work.tile_rows();
        assert_eq!(caches.has_tiles(), tile_rows.is_some());
        let mut run = Run { model: self, caches: Some(caches), work };
        let Some(tile_rows) = tile_rows else { return self.network.layers[layer](&mut run) };
        (run.work.layer, run.work.routes) = (layer, Vec::new());
        run.work.held.restart(run.work.pass_rows.div_ceil(tile_rows));
        let outcome = run.run_later_tiles();
        work.held.restart(1);
        outcome
    }

    /// Goes on with only these rows of the pass, which ascend, and which `batch` now describes.
    pub fn keep_rows(&self, rows: &[usize], batch: &Batch, work: &mut Workspace<B>) {
        work.lookups.iter_mut().for_each(|lookup| lookup.keep_rows(rows));
        for tile in Tile::runs(rows.len(), work.tile_capacity.rows) {
            let (residual, weights) = (work.residual(), work.between_layers(STREAM_WEIGHTS));
            let mut run = Run { model: self, caches: None, work };
            if !self.network.stream_weights.is_empty() {
                run.gather(weights, &rows[tile.clone()], HIDDEN);
                run.gather(HIDDEN, &Vec::from_iter(0..tile.len()), STREAM_WEIGHTS);
            }
            run.gather(residual, &rows[tile.clone()], HIDDEN);
            work.buffers.swap(RESIDUAL.0, HIDDEN.0);
            self.begin_tile(batch, tile, work);
        }
    }

    /// Ends a pass whose logits the workspace [holds at once](Workspace::logit_rows): those of the rows
    /// that want them, one row after another.
    pub fn logits<'w>(&self, batch: &Batch, work: &'w mut Workspace<B>) -> Result<&'w [f32]> {
        if batch.logit_rows.is_empty() {
            return Ok(&[]);
        }
        self.logits_of(&batch.logit_rows, work)
    }

    /// Ends any pass. Gives `take` the logits a tile at a time, with their places in [`Batch::logit_rows`].
    pub fn each_logits(
        &self,
        batch: &Batch,
        work: &mut Workspace<B>,
        mut take: impl FnMut(Range<usize>, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let (rows, most_rows) = (&batch.logit_rows, work.logit_rows().max(1));
        work.held.restart(rows.len().div_ceil(most_rows));
        let outcome = Tile::runs(rows.len(), most_rows)
            .try_for_each(|tile| take(tile.clone(), self.logits_of(&rows[tile], work)?));
        work.held.restart(1);
        outcome
    }

    fn logits_of<'w>(&self, rows: &[usize], work: &'w mut Workspace<B>) -> Result<&'w [f32]> {
        let residual = work.residual();
        let mut run = Run { model: self, caches: None, work };
        run.gather(residual, rows, HIDDEN);
        (self.network.head)(&mut run)?;
        self.backend.download(work.buffers[LOGITS.0].get_mut())
    }

    /// Gives the rows whose residual is in its named buffer their place in the pass, and their angles.
    fn begin_tile(&self, batch: &Batch, tile: Range<usize>, work: &mut Workspace<B>) {
        work.tokens.truncate(tile.start);
        work.tokens.extend(&batch.tokens[tile.clone()]);
        (work.pass_rows, work.rows, work.tile) = (batch.tokens.len(), tile.len(), tile.clone());
        for (table, angles) in self.ropes.iter().zip(&mut work.angles) {
            work.staging.clear();
            let positions = batch.positions[tile.clone()].iter();
            positions.for_each(|&position| table.push_angles(position, &mut work.staging));
            self.backend.upload(&work.staging, 2 * table.frequencies.len(), angles);
        }
        if work.tile_rows().is_some() {
            for (angles, all) in work.angles.iter().zip(&mut work.angles_of_all_rows) {
                self.backend.copy_rows(angles, tile.start, (work.capacity.rows, all));
            }
            Run { model: self, caches: None, work }.save_tile(&[]);
        }
    }
}
