//! The parts that families are made of. A part knows its shapes and its arithmetic; the family
//! tells it the names of its tensors.

mod attention;
mod compressed;
mod convolution;
mod delta_net;
mod draft_head;
mod ends;
mod experts;
mod feed_forward;
mod gated_connection;
mod hyper_connection;
mod indexer;
mod latent;
mod ngram_memory;
mod residual_attention;
mod routed;
mod routing;
mod shared_entries;
mod stream_norm;

pub use attention::{Attention, AttentionConfig, Values};
pub use compressed::{
    CompressedAttention, CompressedConfig, CompressedNames, Compression, CompressorNames,
    OwnEntries,
};
pub use convolution::Convolution;
pub use delta_net::{
    DeltaNet, DeltaNetNames, Field, Projection, StoredRecurrence, check_delta_shape,
};
pub use draft_head::DraftHeadNames;
pub use ends::{EndNames, Ends, normalised};
pub use experts::{Experts, ROUTER_LOGITS, SHARED_LOGIT};
pub use feed_forward::{FeedForward, Mlp};
pub use gated_connection::{GatedConnection, GatedNames, GatedShape, WEIGHTED_ADDITION};
pub use hyper_connection::HyperConnection;
pub use indexer::{Indexer, IndexerConfig, IndexerNames};
pub use latent::{LatentAttention, LatentConfig, LatentNames};
pub use ngram_memory::{NgramMemory, NgramNames};
pub use residual_attention::{ResidualAttention, ResidualBlocks};
pub use routed::{ExpertNames, RoutedExperts};
pub use routing::{ExpertsConfig, Scoring, margins, route, route_to, sigmoid};
pub use shared_entries::{SharedEntries, Sharing};
pub use stream_norm::StreamNorm;
