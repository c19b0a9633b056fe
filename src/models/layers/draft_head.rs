//! A multi-token prediction head as DeepSeek-V3 has it. It projects a token's embedding together with
//! the model's last state before that token, and runs one layer and the model's output matrix.

use super::Ends;
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, INTERMEDIATE, Layer, RESIDUAL};
use queuellm_backend::HeadPart;
use queuellm_base::error::Result;

pub struct DraftHeadNames {
    /// Where a folder keeps the tensors below, and those of the layer. Unset, all are within the
    /// layer after the model's last, as in a GGUF.
    pub folder_prefixes: Option<[&'static str; 2]>,
    pub embedding_norm: Name<'static>,
    pub state_norm: Name<'static>,
    pub projection: Name<'static>,
    pub last_norm: Name<'static>,
}

impl Ends {
    /// Loads the checkpoint's draft head, if it has one. `layer` loads the layer inside it.
    pub fn load_draft_head(
        &self,
        loader: &mut Loader,
        names: &DraftHeadNames,
        layer: impl FnOnce(&mut Loader) -> Result<Layer>,
    ) {
        let [outer, inner] = [0, 1].map(|at| names.folder_prefixes.map(|prefixes| prefixes[at]));
        loader.draft_head((outer, names.embedding_norm), self.shared(), |loader, shared| {
            let hidden = loader.config.hidden;
            let embedding_norm = loader.norm(names.embedding_norm, hidden)?;
            let state_norm = loader.norm(names.state_norm, hidden)?;
            let projection = loader.matrix(names.projection, &[hidden, 2 * hidden])?;
            let layer = loader.within(inner, layer)?;
            let ends = Self::of_draft_head(shared, loader.norm(names.last_norm, hidden)?);
            Ok(ends.around(vec![Box::new(move |pass| {
                let ([normed, joined], whole) = (INTERMEDIATE, HeadPart::whole(hidden));
                let [first, second] = HeadPart::split(hidden, hidden);
                pass.norm(RESIDUAL, embedding_norm, normed);
                pass.copy_heads(normed, whole, first, joined);
                pass.norm(HIDDEN, state_norm, normed);
                pass.copy_heads(normed, whole, second, joined);
                pass.project(joined, &[(projection, RESIDUAL)])?;
                layer(pass)
            })]))
        });
    }
}
