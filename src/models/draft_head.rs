//! A checkpoint's draft head, as a model of one layer that borrows the embedding and the output matrix.
//!
//! A row of the head has a token and a *state*: what the model, or the head itself, made of the token
//! before. Its logits guess at the token after.

use std::rc::Rc;
use std::sync::Arc;

use super::pass::HIDDEN;
use super::run::Run;
use super::{Batch, Model, ModelBuilder, ModelSpec, Workspace};
use queuellm_backend::{Backend, KvType};
use queuellm_base::error::Result;
use queuellm_io::{HeadBands, HeadPlan, Streamer, WeightFiles};

/// States leave a workspace this many at a time, so that they need no buffer of their own there.
pub const STATE_ROWS: usize = 8;

pub struct DraftHeadBuilder<B: Backend> {
    pub model: ModelBuilder<B>,
    pub plan: HeadPlan,
    /// The values in a state.
    pub state_width: usize,
}

pub struct DraftHead<B: Backend> {
    pub model: Model<B>,
    pub bands: HeadBands<B::Buffer>,
    pub state_width: usize,
}

impl<B: Backend> DraftHeadBuilder<B> {
    pub fn new(target: &ModelBuilder<B>, spec: ModelSpec, kv_type: KvType) -> Self {
        let state_width = spec.trace.state_width;
        let mut model = ModelBuilder::exact(Rc::clone(&target.backend), spec, kv_type);
        // Tiles would not keep the states that a step begins with.
        (model.widths.tiling.rows, model.widths.tiling.logit_rows) = (usize::MAX, usize::MAX);
        let [embedding, output] = [0, 1].map(|end| [model.ends()[end], target.ends()[end]]);
        Self { plan: HeadPlan::new(&model.plan, output, embedding), model, state_width }
    }

    pub fn backend(&self) -> &Rc<B> {
        &self.model.backend
    }

    /// The host memory of a head, without its resident weights, its activations and its KV.
    pub fn fixed_bytes(&self) -> u64 {
        self.model.fixed_bytes() + Streamer::<B::Buffer>::reserved_bytes(&self.plan.own, 1)
    }

    /// Reads the norms, and streams the rest beside the target's weights until [`HeadBands::close`].
    pub fn build(
        &self,
        files: &Arc<WeightFiles>,
        target: &Arc<Streamer<B::Buffer>>,
    ) -> Result<DraftHead<B>> {
        let allocator = self.backend().buffer_allocator();
        let bands = target.start_head(&self.plan, Arc::clone(files), allocator)?;
        let model = self.model.build(files, bands.clone()).inspect_err(|_| bands.close())?;
        Ok(DraftHead { model, bands, state_width: self.state_width })
    }
}

impl<B: Backend> DraftHead<B> {
    /// As [`Model::begin`], with a state for each row.
    pub fn begin(&self, batch: &Batch, states: &[f32], work: &mut Workspace<B>) -> Result<()> {
        self.model.begin(batch, work)?;
        self.model.backend.upload(states, self.state_width, work.buffers[HIDDEN.0].get_mut());
        Ok(())
    }
}

impl<B: Backend> Model<B> {
    /// After the last layer, calls `visit` with the state of each of these rows, which ascend.
    pub fn read_states(
        &self,
        rows: &[usize],
        work: &mut Workspace<B>,
        visit: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        let residual = work.residual();
        let mut run = Run { model: self, caches: None, work };
        for rows in rows.chunks(STATE_ROWS) {
            run.gather(residual, rows, HIDDEN);
            let buffer = (self.network.state)(&mut run)?;
            let states = run.download(buffer)?;
            states.chunks(states.len() / rows.len()).for_each(&mut *visit);
        }
        Ok(())
    }
}
