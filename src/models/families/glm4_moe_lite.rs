//! GLM-4.7-Flash: DeepSeek-V3 with other defaults. GGUF calls it `deepseek2`.

use super::deepseek::{self, MlpDefaults};
use super::{Definition, Family, ModelType};
use crate::config::transformers::{self, Defaults};
use crate::layers::LatentConfig;
use queuellm_base::error::Result;
use queuellm_formats::Fields;

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "glm4_moe_lite", classes: &["Glm4MoeLite"], read }],
    architectures: &[],
    chat: &[],
};
const DEFAULTS: Defaults = Defaults { context: 202_752, norm_eps: 1e-5, ..Defaults::USUAL };
const LATENT: LatentConfig =
    LatentConfig { query_rank: Some(768), plain: 192, value: 256, ..deepseek::LATENT };
const MLPS: MlpDefaults = MlpDefaults { scale: 1.8, ..MlpDefaults::USUAL };

fn read(fields: &Fields) -> Result<Definition> {
    deepseek::read_like_v3(fields, transformers::read(fields, &DEFAULTS)?, LATENT, &MLPS)
}
