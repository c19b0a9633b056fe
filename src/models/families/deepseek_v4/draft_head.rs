//! DeepSeek-V4's multi-token prediction head. It projects each stream of the model's last residual
//! together with the next token's embedding, and has its own weights for collapsing the streams.

use super::LAST_CONNECTION;
use crate::layers::{Ends, HyperConnection};
use crate::loader::{Loader, Name, PREDICTION_NORM};
use crate::pass::{COLLAPSED, HIDDEN, INTERMEDIATE, KEYS, Layer, RESIDUAL, VALUES};
use queuellm_backend::{HeadPart, Sinkhorn};
use queuellm_base::error::Result;
use queuellm_formats::Format;

const FOLDER_PREFIX: &str = "mtp.0.";
const STATE_NORM: Name = ["hnorm.weight", "nextn.hnorm.weight"];
const LAST_NORM: Name = ["norm.weight", "nextn.shared_head_norm.weight"];
/// A GGUF has both projections as one matrix, with the embedding's columns first.
const EMBEDDING_PROJECTION: Name = ["e_proj.weight", ""];
const STATE_PROJECTION: Name = ["h_proj.weight", "nextn.eh_proj.weight"];
const FOLDER_CONNECTION: [Name; 3] =
    [["hc_head_fn", ""], ["hc_head_base", ""], ["hc_head_scale", ""]];

/// `layer` loads the layer inside the head.
pub fn load(
    loader: &mut Loader,
    ends: &Ends,
    shape: Sinkhorn,
    layer: impl FnOnce(&mut Loader) -> Result<Layer>,
) {
    loader.draft_head((Some(FOLDER_PREFIX), PREDICTION_NORM), ends.shared(), |loader, shared| {
        let (join, layer) = (join(loader, shape.streams)?, layer(loader)?);
        let collapse = match loader.format {
            Format::Transformers => HyperConnection::load_last(loader, FOLDER_CONNECTION, shape),
            // The head's own file has it where a model's has the model's.
            Format::Gguf => {
                loader.outside_layers(|it| HyperConnection::load_last(it, LAST_CONNECTION, shape))
            }
        };
        let ends = Ends::of_draft_head(shared, loader.norm(LAST_NORM, loader.config.hidden)?);
        let both: Layer = Box::new(move |pass| join(pass).and_then(|()| layer(pass)));
        Ok(ends.around_streams(vec![both], shape.streams, collapse?))
    });
}

/// Replaces the embeddings in [`RESIDUAL`] with what they and the states in [`HIDDEN`] project to.
fn join(loader: &mut Loader, streams: usize) -> Result<Layer> {
    let (hidden, is_apart) = (loader.config.hidden, loader.is_named(EMBEDDING_PROJECTION));
    let embedding_norm = loader.norm(PREDICTION_NORM, hidden)?;
    let state_norm = loader.norm(STATE_NORM, hidden)?;
    let apart = is_apart.then(|| loader.matrix(EMBEDDING_PROJECTION, &[hidden; 2])).transpose()?;
    let width = if is_apart { hidden } else { 2 * hidden };
    let tensor = loader.tensor(STATE_PROJECTION, &[hidden, width])?;
    // A pass multiplies by a matrix once, so each stream has a handle of its own.
    let projections = Vec::from_iter((0..streams).map(|_| loader.weight(tensor)));
    Ok(Box::new(move |pass| {
        let ([embeddings, states], whole) = (INTERMEDIATE, HeadPart::whole(hidden));
        let stream =
            |at: usize| HeadPart { stride: streams * hidden, start: at * hidden, len: hidden };
        let input = |start| HeadPart { stride: width, start, len: hidden };
        pass.norm(RESIDUAL, embedding_norm, embeddings);
        pass.norm(HIDDEN, state_norm, states);
        pass.copy_heads(embeddings, stream(0), input(0), KEYS);
        if let Some(projection) = apart {
            pass.project(KEYS, &[(projection, COLLAPSED)])?;
        }
        for (at, &projection) in projections.iter().enumerate() {
            pass.copy_heads(states, stream(at), input(width - hidden), KEYS);
            pass.project(KEYS, &[(projection, VALUES)])?;
            if is_apart {
                pass.add(VALUES, COLLAPSED);
            }
            pass.copy_heads(VALUES, whole, stream(at), RESIDUAL);
        }
        Ok(())
    }))
}
