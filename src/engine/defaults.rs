//! The sampling of a request that leaves it open.

use std::hash::{BuildHasher, RandomState};

use super::SamplingOptions;
use super::sampling::Sampler;
use queuellm_formats::SamplingDefaults;
use queuellm_text::SamplingAdvice;

/// Takes each setting from the request, or else from the model. One that ships no temperature gets
/// its chat format's `advice` if it reasons, and is otherwise greedy unless the request asks for variety.
pub fn sampling(
    options: &SamplingOptions,
    shipped: &SamplingDefaults,
    advice: Option<SamplingAdvice>,
) -> SamplingOptions {
    let advised =
        advice.filter(|_| shipped.temperature.is_none()).map(defaults).unwrap_or_default();
    let sampled = shipped.temperature.or(advised.temperature).filter(|&it| it > 0.0);
    let fallback = if asks_for_variety(options) { 1.0 } else { 0.0 };
    // Fifty-three bits survive any JSON reader.
    let random_seed = || RandomState::new().hash_one(()) >> 11;
    let repetition_penalty = options.repetition_penalty.or(shipped.repetition_penalty);
    SamplingOptions {
        temperature: options.temperature.or(sampled).or(Some(fallback)),
        top_k: options.top_k.or(shipped.top_k).or(advised.top_k).or(Some(0)),
        top_p: options.top_p.or(shipped.top_p).or(advised.top_p).or(Some(1.0)),
        min_p: options.min_p.or(shipped.min_p).or(Some(0.0)),
        repetition_penalty: repetition_penalty.or(Some(1.0)),
        presence_penalty: options.presence_penalty.or(Some(0.0)),
        frequency_penalty: options.frequency_penalty.or(Some(0.0)),
        seed: Some(options.seed.unwrap_or_else(random_seed)),
        has_siblings: false,
    }
}

/// The sampler for options that [`sampling`] has filled in.
pub fn sampler(resolved: &SamplingOptions) -> Sampler {
    Sampler {
        temperature: resolved.temperature.unwrap_or_default(),
        top_k: resolved.top_k.unwrap_or_default() as usize,
        top_p: resolved.top_p.unwrap_or_default(),
        min_p: resolved.min_p.unwrap_or_default(),
        repetition_penalty: resolved.repetition_penalty.unwrap_or_default(),
        presence_penalty: resolved.presence_penalty.unwrap_or_default(),
        frequency_penalty: resolved.frequency_penalty.unwrap_or_default(),
        seed: resolved.seed.unwrap_or_default(),
    }
}

/// Clients send values such as `top_p: 1` unasked, so only those that greedy decoding would defeat count.
fn asks_for_variety(options: &SamplingOptions) -> bool {
    options.has_siblings
        || options.top_k.is_some_and(|k| k > 1)
        || options.top_p.is_some_and(|p| p < 1.0)
        || options.min_p.is_some_and(|p| p > 0.0)
}

fn defaults(SamplingAdvice { temperature, top_p, top_k }: SamplingAdvice) -> SamplingDefaults {
    let (temperature, top_p) = (Some(temperature), Some(top_p));
    SamplingDefaults { temperature, top_p, top_k, ..SamplingDefaults::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_beats_the_model_which_beats_its_family() {
        let none = SamplingOptions::default;
        let top_p = |p| SamplingOptions { top_p: Some(p), ..none() };
        let several = || SamplingOptions { has_siblings: true, ..none() };
        let r1 = Some(SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: None });
        let qwen = Some(SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: Some(20) });
        for (options, temperature, advice, expected) in [
            (none(), None, None, (0.0, 1.0, 0)),
            (top_p(1.0), None, None, (0.0, 1.0, 0)),
            (top_p(0.9), None, None, (1.0, 0.9, 0)),
            (SamplingOptions { top_k: Some(40), ..none() }, None, None, (1.0, 1.0, 40)),
            (SamplingOptions { min_p: Some(0.1), ..none() }, None, None, (1.0, 1.0, 0)),
            (several(), Some(0.0), None, (1.0, 1.0, 0)),
            (several(), Some(0.3), None, (0.3, 1.0, 0)),
            (SamplingOptions { temperature: Some(0.0), ..several() }, None, r1, (0.0, 0.95, 0)),
            (several(), None, r1, (0.6, 0.95, 0)),
            (none(), Some(0.0), r1, (0.0, 1.0, 0)),
            (top_p(0.5), None, qwen, (0.6, 0.5, 20)),
        ] {
            let shipped = SamplingDefaults { temperature, ..SamplingDefaults::default() };
            let got = sampler(&sampling(&options, &shipped, advice));
            assert_eq!((got.temperature, got.top_p, got.top_k), expected, "{options:?} {advice:?}");
        }
    }
}
