//! Kimi K2: DeepSeek-V3 in other sizes. From K2.5 it is wrapped as `kimi_k25`, beside a vision tower.
//! GGUF calls it `deepseek2`.

use super::{Family, ModelType, deepseek};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "kimi_k2",
        classes: &["DeepseekV3", "KimiK2"],
        read: deepseek::read_v3,
    }],
    architectures: &[],
    chat: &[],
};
