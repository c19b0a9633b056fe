//! What a hub model must pass before its weights are downloaded.

use queuellm_hub::Checks;
use queuellm_models::{HeadFile, ModelSpec, check_settings};
use queuellm_text::check_tokenizer;

pub const TARGET_CHECKS: Checks =
    Checks { settings: check_settings, model: |path| check_tokenizer(&ModelSpec::open(path)?.1) };
/// A draft's tokenizer is only compared with the target's.
pub const DRAFT_CHECKS: Checks = Checks {
    settings: check_settings,
    model: |path| HeadFile::open(path).map_or_else(|| ModelSpec::open(path).map(drop), |_| Ok(())),
};
/// For what may turn out to be a target, or a draft head in a file of its own.
pub const PULL_CHECKS: Checks = Checks {
    settings: check_settings,
    model: |path| HeadFile::open(path).map_or_else(|| (TARGET_CHECKS.model)(path), |_| Ok(())),
};
