//! What comes before a model's layers and after them: the embedding, the last norm and the head.

use crate::config::ModelConfig;
use crate::loader::{Loader, Name};
use crate::pass::{
    Buffer, COLLAPSED, HIDDEN, INTERMEDIATE, LOGITS, Layer, Network, Norm, Pass, Weight,
};
use queuellm_backend::Activation;
use queuellm_base::error::Result;

pub struct EndNames {
    pub embedding: Name<'static>,
    pub norm: Name<'static>,
    pub head: Name<'static>,
}

pub struct Ends {
    embedding: Weight,
    pub norm: Option<Norm>,
    head: Weight,
    /// Logits approach this, and its negative, through a tanh.
    pub soft_cap: Option<f32>,
}

impl Ends {
    pub fn load(loader: &mut Loader, names: &EndNames) -> Result<Self> {
        let ends = Self::load_without_norm(loader, names)?;
        Ok(Self { norm: Some(loader.norm(names.norm, loader.config.hidden)?), ..ends })
    }

    pub fn load_without_norm(loader: &mut Loader, names: &EndNames) -> Result<Self> {
        let ModelConfig { vocab, hidden, may_tie_head, .. } = *loader.config;
        // When both are stored, transformers uses both. When one is, it may have either name.
        let has_head = loader.has(names.head);
        let is_tied = may_tie_head && !(has_head && loader.has(names.embedding));
        let name = if is_tied && has_head { names.head } else { names.embedding };
        let embedding = loader.matrix(name, &[vocab, hidden])?;
        let head = if is_tied { embedding } else { loader.matrix(names.head, &[vocab, hidden])? };
        Ok(Self { embedding, norm: None, head, soft_cap: None })
    }

    /// The embedding and the output matrix, which a draft head shares.
    pub fn shared(&self) -> [Weight; 2] {
        [self.embedding, self.head]
    }

    /// The ends of a draft head, from its handles for those.
    pub fn of_draft_head([embedding, head]: [Weight; 2], norm: impl Into<Option<Norm>>) -> Self {
        Self { embedding, norm: norm.into(), head, soft_cap: None }
    }

    pub fn around(self, layers: Vec<Layer>) -> Network {
        let norm = self.norm;
        Network {
            embedding: self.embedding,
            embedding_scale: 1.0,
            streams: 1,
            stream_weights: Vec::new(),
            layers,
            head: self.head_from(HIDDEN),
            state: Box::new(move |pass| Ok(normalised(pass, HIDDEN, norm))),
        }
    }

    /// For a residual of several streams, which `collapse` takes from [`HIDDEN`] to [`COLLAPSED`].
    /// A draft head takes in the streams as they are.
    pub fn around_streams(self, layers: Vec<Layer>, streams: usize, collapse: Layer) -> Network {
        let rest = self.head_from(COLLAPSED);
        let head: Layer = Box::new(move |pass| collapse(pass).and_then(|()| rest(pass)));
        Network { streams, head, state: Box::new(|_| Ok(HIDDEN)), ..self.around(layers) }
    }

    fn head_from(&self, x: Buffer) -> Layer {
        let Self { norm, head, soft_cap, .. } = *self;
        Box::new(move |pass| {
            let x = normalised(pass, x, norm);
            pass.project(x, &[(head, LOGITS)])?;
            if let Some(cap) = soft_cap {
                pass.gate(LOGITS, Activation::SoftCap(cap), None);
            }
            Ok(())
        })
    }
}

/// The buffer that holds `x` after the last norm, if there is one.
pub fn normalised(pass: &mut dyn Pass, x: Buffer, norm: Option<Norm>) -> Buffer {
    let Some(norm) = norm else { return x };
    pass.norm(x, norm, INTERMEDIATE[0]);
    INTERMEDIATE[0]
}
