//! What goes into the layer of Qwen4's draft head: each stream of the state before a token, projected
//! together with that token's embedding.

use crate::layers::StreamNorm;
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, INTERMEDIATE, KEYS, Layer, RESIDUAL, VALUES};
use queuellm_backend::HeadPart;
use queuellm_base::error::Result;

pub const EMBEDDING_NORM: Name = ["pre_fc_norm_embedding.weight", "nextn.enorm.weight"];
const STATE_NORM: Name = ["pre_fc_norm_hidden.weight", "nextn.hnorm.weight"];
/// A GGUF has the two side by side, in the second.
const EMBEDDING_PROJECTION: Name = ["fc_embedding.weight", ""];
const STREAM_PROJECTION: Name = ["fc_hidden.weight", "nextn.eh_proj.weight"];

/// Replaces the embedding in [`RESIDUAL`], given the state in [`HIDDEN`].
pub fn load(loader: &mut Loader, streams: usize) -> Result<Layer> {
    let hidden = loader.config.hidden;
    let (whole, [first, second]) = (HeadPart::whole(hidden), HeadPart::split(hidden, hidden));
    let embedding_norm = loader.norm(EMBEDDING_NORM, hidden)?;
    let state_norm = StreamNorm::load(loader, STATE_NORM, streams, 1.0)?;
    let (embedding_projection, place) = match loader.is_named(EMBEDDING_PROJECTION) {
        true => (Some(loader.matrix(EMBEDDING_PROJECTION, &[hidden, hidden])?), whole),
        false => (None, second),
    };
    let tensor = loader.tensor(STREAM_PROJECTION, &[hidden, place.stride])?;
    let projections = Vec::from_iter((0..streams).map(|_| loader.weight(tensor)));
    let stream = move |index| HeadPart { stride: streams * hidden, start: index * hidden, ..whole };
    Ok(Box::new(move |pass| {
        let ([state, out], input, embedding) = (INTERMEDIATE, KEYS, VALUES);
        state_norm.forward(pass, HIDDEN, state);
        pass.copy_heads(RESIDUAL, stream(0), whole, input);
        pass.norm(input, embedding_norm, out);
        match embedding_projection {
            Some(projection) => pass.project(out, &[(projection, embedding)])?,
            None => pass.copy_heads(out, whole, first, input),
        }
        for (index, &projection) in projections.iter().enumerate() {
            pass.copy_heads(state, stream(index), place, input);
            pass.project(input, &[(projection, out)])?;
            if embedding_projection.is_some() {
                pass.add(out, embedding);
            }
            pass.copy_heads(out, whole, stream(index), RESIDUAL);
        }
        Ok(())
    }))
}
