//! Gumbel-max sampling, with noise that is a function of the seed, the output index and the token.
//!
//! Nothing here has state that depends on scheduling, so a token can be drawn in any pass, and a
//! draft can use the very noise that the target will.

use rustc_hash::FxHashMap;

use super::scoring::{LANES, largest, log_sum_exp};
use queuellm_text::TokenId;

const BANNED: f32 = f32::NEG_INFINITY;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampler {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: u64,
}

/// The tokens that penalties apply to, each with the number of times that it was generated.
pub type Occurrences = FxHashMap<TokenId, u32>;

/// A token in the running, and its logit with the noise added.
#[derive(Debug, Clone, Copy)]
pub struct Contender {
    pub token: TokenId,
    pub score: f64,
}

impl Sampler {
    pub fn penalizes(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
    }

    /// Applies the penalties as if `tentative` had been generated too.
    pub fn penalize(&self, logits: &mut [f32], seen: &Occurrences, tentative: &[TokenId]) {
        if !self.penalizes() {
            return;
        }
        let mut extra = Occurrences::default();
        tentative.iter().for_each(|&token| *extra.entry(token).or_default() += 1);
        let old =
            seen.iter().map(|(token, count)| (*token, count + extra.get(token).unwrap_or(&0)));
        let new = extra.iter().filter(|(token, _)| !seen.contains_key(token));
        for (token, count) in old.chain(new.map(|(&token, &count)| (token, count))) {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            let penalty = self.repetition_penalty;
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            if count > 0 {
                *logit -= self.presence_penalty + self.frequency_penalty * count as f32;
            }
        }
    }

    /// Draws the token at an output index. `None` if every token is banned.
    pub fn draw(&self, logits: &mut [f32], index: usize) -> Option<TokenId> {
        self.contenders(logits, index, 0.0).first().map(|winner| winner.token)
    }

    /// The tokens that come within `margin` of winning the draw, the winner first.
    pub fn contenders(&self, logits: &mut [f32], index: usize, margin: f64) -> Vec<Contender> {
        let peak = largest(logits);
        if peak == BANNED {
            return Vec::new();
        }
        let temperature = f64::from(self.temperature);
        if temperature > 0.0 {
            self.truncate(logits, peak);
        }
        let noise = Noise::new(self.seed, index);
        // The likeliest token scores at least this much, whatever its noise.
        let mut best = f64::from(peak) + temperature * Noise::LOWEST;
        let mut found = Vec::new();
        for (first, chunk) in (0..).step_by(LANES).zip(logits.chunks(LANES)) {
            let floor = ((best - margin - temperature * Noise::HIGHEST) as f32).next_down();
            if !chunk.iter().fold(false, |any, &logit| any | (logit > floor)) {
                continue;
            }
            for (token, &logit) in (first..).zip(chunk) {
                let mut score = f64::from(logit);
                if temperature > 0.0 {
                    let bits = noise.bits(token);
                    if score + temperature * Noise::at_most(bits) < best - margin {
                        continue;
                    }
                    score += temperature * Noise::gumbel(bits);
                }
                if score >= best - margin {
                    best = best.max(score);
                    found.push(Contender { token, score });
                }
            }
        }
        found.retain(|contender| contender.score >= best - margin);
        // The sort is stable, so ties go to the lowest id.
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        found
    }

    /// Bans what top-k, then top-p, then min-p cut from the distribution at this temperature.
    fn truncate(&self, logits: &mut [f32], peak: f32) {
        let cuts_by_rank = (1..logits.len()).contains(&self.top_k);
        // The lowest logit that stays, and the highest id that stays with it.
        let mut last = (peak + self.temperature * self.min_p.ln(), TokenId::MAX);
        if cuts_by_rank || self.top_p < 1.0 {
            let by_rank = self.last_kept(logits, peak, cuts_by_rank);
            last = if by_rank.0 >= last.0 { by_rank } else { last };
        }
        if last.0 > BANNED {
            for (token, logit) in (0..).zip(logits) {
                let kept = (*logit > last.0) | (*logit == last.0) & (token <= last.1);
                *logit = if kept { *logit } else { BANNED };
            }
        }
    }

    fn last_kept(&self, logits: &[f32], peak: f32, cuts_by_rank: bool) -> (f32, TokenId) {
        let scaled = |logit: f32| (logit - peak) / self.temperature;
        let weight = |&(logit, _): &(f32, TokenId)| f64::from(scaled(logit)).exp();
        let order =
            |a: &(f32, TokenId), b: &(f32, TokenId)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let above = |floor: f32| -> Vec<_> {
            logits.iter().copied().zip(0..).filter(|&(logit, _)| logit >= floor).collect()
        };
        let (mut ranked, total) = if cuts_by_rank {
            let mut ranked = above(BANNED);
            ranked.select_nth_unstable_by(self.top_k - 1, order);
            ranked.truncate(self.top_k);
            ranked.sort_unstable_by(order);
            let total = ranked.iter().map(weight).sum::<f64>();
            (ranked, total)
        } else {
            let total = log_sum_exp(&logits.iter().map(|&logit| scaled(logit)).collect::<Vec<_>>());
            // All the tokens below this together weigh less than the tail that is cut.
            let negligible = ((1.0 - self.top_p) / logits.len() as f32).ln();
            (above(peak + self.temperature * negligible), total.exp())
        };
        ranked.sort_unstable_by(order);
        let mut missing = f64::from(self.top_p) * total;
        let enough = ranked.iter().position(|entry| {
            missing -= weight(entry);
            missing <= 0.0 && self.top_p < 1.0
        });
        ranked[enough.unwrap_or(ranked.len() - 1)]
    }
}

/// The noise of one output index.
struct Noise(u64);

impl Noise {
    const BITS: u32 = 40;
    const LOWEST: f64 = -3.4;
    const HIGHEST: f64 = (Self::BITS + 1) as f64 * std::f64::consts::LN_2;

    fn new(seed: u64, index: usize) -> Self {
        Self(mix(mix(seed, 0), index as u64))
    }

    fn bits(&self, token: TokenId) -> u64 {
        mix(self.0, u64::from(token)) >> (64 - Self::BITS)
    }

    fn gumbel(bits: u64) -> f64 {
        let uniform = (bits as f64 + 0.5) / (1u64 << Self::BITS) as f64;
        -(-(-uniform).ln_1p()).ln()
    }

    /// A bound on [`Noise::gumbel`] that needs no logarithm, and rules out nearly every token.
    fn at_most(bits: u64) -> f64 {
        f64::from(bits.leading_zeros() - (64 - Self::BITS) + 1) * std::f64::consts::LN_2
    }
}

/// Output number `counter` of SplitMix64, started at `key`.
fn mix(key: u64, counter: u64) -> u64 {
    let mut x = key.wrapping_add((counter + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampler = Sampler {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        seed: 7,
    };

    #[test]
    fn draws_follow_the_truncated_distribution() {
        let weights = [0.15f32, 0.4, 0.05, 0.15, 0.25];
        let cases = [
            (PLAIN, weights),
            (Sampler { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampler { temperature: 0.5, ..PLAIN }, weights.map(|weight| weight * weight)),
            (Sampler { top_k: 3, ..PLAIN }, [0.15, 0.4, 0.0, 0.0, 0.25]),
            (Sampler { top_p: 0.6, ..PLAIN }, [0.0, 0.4, 0.0, 0.0, 0.25]),
            (Sampler { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampler { top_k: 2, top_p: 0.6, ..PLAIN }, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampler { min_p: 0.3, ..PLAIN }, [0.15, 0.4, 0.0, 0.15, 0.25]),
        ];
        for (sampler, expected) in cases {
            const DRAWS: usize = 20_000;
            let mut shares = [0.0; 5];
            for index in 0..DRAWS {
                let token = sampler.draw(&mut weights.map(f32::ln), index).unwrap();
                shares[token as usize] += 1.0 / DRAWS as f32;
            }
            let total: f32 = expected.iter().sum();
            for (share, weight) in shares.into_iter().zip(expected) {
                let tolerance = if weight == 0.0 { 0.0 } else { 0.012 };
                assert!((share - weight / total).abs() <= tolerance, "{sampler:?}: {shares:?}");
            }
        }
    }

    #[test]
    fn the_shortcuts_never_change_the_winner() {
        assert!(Noise::gumbel((1 << Noise::BITS) - 1) >= Noise::LOWEST);
        assert!(Noise::gumbel(0) <= Noise::HIGHEST + 1e-9);
        for (index, temperature) in (0..200).zip([0.01, 0.7, 5.0].into_iter().cycle()) {
            let mut logits: Vec<f32> = (0..999).map(|i| ((i * index) as f32).sin() * 9.0).collect();
            let noise = Noise::new(PLAIN.seed, index);
            let score = |token: &TokenId| {
                let gumbel = Noise::gumbel(noise.bits(*token));
                f64::from(logits[*token as usize]) + f64::from(temperature) * gumbel
            };
            let expected = (0..999).max_by(|a, b| score(a).total_cmp(&score(b)));
            assert_eq!(Sampler { temperature, ..PLAIN }.draw(&mut logits, index), expected);
        }
    }

    #[test]
    fn greedy_ties_go_to_the_lowest_id_and_banned_tokens_never_win() {
        let greedy = Sampler { temperature: 0.0, ..PLAIN };
        assert_eq!(greedy.draw(&mut [BANNED, 3.0, 3.0], 0), Some(1));
        assert_eq!(greedy.draw(&mut [BANNED; 3], 0), None);
        let hot = Sampler { temperature: 100.0, top_k: 2, ..PLAIN };
        assert!((0..100).all(|index| hot.draw(&mut [BANNED, -1e30, BANNED], index) == Some(1)));
    }

    #[test]
    fn penalties_count_tentative_tokens_as_generated() {
        let sampler = Sampler {
            repetition_penalty: 2.0,
            presence_penalty: 1.0,
            frequency_penalty: 0.5,
            ..PLAIN
        };
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
        sampler.penalize(&mut logits, &[(0, 0), (1, 0), (2, 1)].into_iter().collect(), &[2, 3]);
        assert_eq!(logits, [2.0, -8.0, 0.0, 0.5, 4.0]);
    }
}
