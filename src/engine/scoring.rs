//! Log-probabilities from logits, reduced in an order that depends on the vocabulary alone.

use super::Scored;
use queuellm_text::TokenId;

/// Independent accumulators, which the compiler turns into vector instructions.
pub const LANES: usize = 16;

/// The largest logit. NaNs are passed over.
pub fn largest(logits: &[f32]) -> f32 {
    let (chunks, tail) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for (lane, &logit) in lanes.iter_mut().zip(chunk) {
            *lane = if logit > *lane { logit } else { *lane };
        }
    }
    lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max)
}

pub fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}

/// `ln(sum(exp(logit)))`. Logits of minus infinity count for nothing.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let peak = largest(logits);
    let block_sum = |block: &[f32]| {
        let (chunks, tail) = block.as_chunks::<LANES>();
        let mut lanes = [0.0; LANES];
        for chunk in chunks {
            for (lane, logit) in lanes.iter_mut().zip(chunk) {
                *lane += exp_below_one(logit - peak);
            }
        }
        let tail = tail.iter().map(|logit| exp_below_one(logit - peak));
        lanes.into_iter().chain(tail).map(f64::from).sum::<f64>()
    };
    f64::from(peak) + logits.chunks(32 * LANES).map(block_sum).sum::<f64>().ln()
}

/// `exp(x)` for `x <= 0`, to a few parts in ten million, with no branch and no library call.
#[inline(always)]
fn exp_below_one(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = if x > -87.0 { x } else { -87.0 };
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let twos = shifted - ROUND;
    let rest = x - twos * LN_2_HIGH - twos * LN_2_LOW;
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .into_iter()
        .fold(1.0 / 720.0, |sum, factorial: f32| sum * rest + 1.0 / factorial);
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The model's own log-probability of a token, and of the `top` likeliest.
pub fn score(logits: &[f32], token: TokenId, top: usize) -> Scored {
    let total = log_sum_exp(logits);
    let logprob = |logit: f32| (f64::from(logit) - total).min(0.0) as f32;
    let top = best(logits, top).into_iter().map(|(token, logit)| (token, logprob(logit)));
    Scored { token, logprob: logprob(logits[token as usize]), top: top.collect() }
}

/// The `count` largest logits with their tokens, best first. Ties go to the lowest id.
fn best(logits: &[f32], count: usize) -> Vec<(TokenId, f32)> {
    let mut best: Vec<(TokenId, f32)> = Vec::with_capacity(count);
    for (token, &logit) in (0..).zip(logits).take_while(|_| count > 0) {
        if best.len() < count || logit > best[count - 1].1 {
            best.truncate(count - 1);
            best.insert(best.partition_point(|&(_, other)| other >= logit), (token, logit));
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_probabilities_match_f64() {
        for len in [1, 15, 17, 1000, 49_153] {
            let logits: Vec<f32> = (0..len).map(|i| (i as f32 * 0.77).sin() * 60.0).collect();
            let exact = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            assert!((log_sum_exp(&logits) - exact).abs() < 1e-6, "{len}");
        }
    }

    #[test]
    fn the_likeliest_come_first_and_ties_go_to_the_lowest_id() {
        let scored = score(&[0.0, 2f32.ln(), 4f32.ln(), 0.0], 3, 3);
        assert_eq!(scored.top.iter().map(|top| top.0).collect::<Vec<_>>(), [2, 1, 0]);
        assert!((scored.logprob - 0.125f32.ln()).abs() < 1e-6);
        assert!((scored.top[0].1 - 0.5f32.ln()).abs() < 1e-6);
    }
}
