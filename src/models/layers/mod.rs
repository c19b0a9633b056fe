//! The parts that families are made of. A part knows its shapes and its arithmetic; the family
//! tells it the names of its tensors.

mod attention;
mod ends;
mod experts;
mod feed_forward;
mod latent;
mod routing;

pub use attention::{Attention, AttentionConfig};
pub use ends::{EndNames, Ends};
pub use experts::{ExpertNames, Experts};
pub use feed_forward::{FeedForward, Mlp};
pub use latent::{LatentAttention, LatentConfig, LatentNames};
pub use routing::{ExpertsConfig, Pick, Scoring, route};
