//! What a token recalls from an n-gram table: a key for each stream of the residual, and one value. A
//! stream gets as much of the value as it agrees with its key.

use super::{StreamNorm, WEIGHTED_ADDITION};
use crate::loader::{Loader, Name};
use crate::ngram::StoredTable;
use crate::pass::{
    Buffer, INTERMEDIATE, KEYS, Ngrams, Pass, RESIDUAL, STREAM_WEIGHTS, VALUES, Vector, Weight,
};
use queuellm_backend::{Activation, Weighing};
use queuellm_base::error::Result;

pub struct NgramNames {
    pub keys: Name<'static>,
    pub value: Name<'static>,
    pub key_norm: Name<'static>,
    pub query_norm: Name<'static>,
}

#[derive(Clone, Copy)]
pub struct NgramMemory {
    streams: usize,
    table: Ngrams,
    keys: Weight,
    value: Weight,
    key_norm: StreamNorm,
    query_norm: StreamNorm,
    zeros: Vector,
}

impl NgramMemory {
    pub fn load(
        loader: &mut Loader,
        names: &NgramNames,
        table: StoredTable,
        streams: usize,
    ) -> Result<Self> {
        let (hidden, width) = (loader.config.hidden, table.width());
        let scale = (hidden as f32).sqrt().recip();
        Ok(Self {
            streams,
            table: loader.ngrams(table),
            keys: loader.matrix(names.keys, &[streams * hidden, width])?,
            value: loader.matrix(names.value, &[hidden, width])?,
            key_norm: StreamNorm::load(loader, names.key_norm, streams, 1.0)?,
            query_norm: StreamNorm::load(loader, names.query_norm, streams, scale)?,
            zeros: loader.constant(streams * hidden, 0.0),
        })
    }

    /// Returns the buffer that holds each stream's share of the value: the first of [`INTERMEDIATE`].
    pub fn forward(self, pass: &mut dyn Pass) -> Result<Buffer> {
        let [out, keys] = INTERMEDIATE;
        pass.look_up(self.table, KEYS)?;
        pass.project(KEYS, &[(self.keys, out), (self.value, VALUES)])?;
        self.key_norm.forward(pass, out, keys);
        self.query_norm.forward(pass, RESIDUAL, out);
        pass.gate(out, Activation::Identity, Some(keys));
        pass.weigh_streams(out, self.streams, Weighing::SigmoidOfRoot, STREAM_WEIGHTS);
        pass.multiply(out, self.zeros);
        pass.add_to_streams(out, VALUES, STREAM_WEIGHTS, WEIGHTED_ADDITION);
        Ok(out)
    }
}
