//! What a hub model must pass before its weights are downloaded.

use queuellm_hub::Checks;
use queuellm_models::{ModelSpec, check_settings};
use queuellm_text::check_tokenizer;

pub const TARGET_CHECKS: Checks =
    Checks { settings: check_settings, model: |path| check_tokenizer(&ModelSpec::open(path)?.1) };
/// A draft's tokenizer is only compared with the target's.
pub const DRAFT_CHECKS: Checks =
    Checks { settings: check_settings, model: |path| ModelSpec::open(path).map(drop) };
