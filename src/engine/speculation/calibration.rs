//! Turns a proposer's confidence into the chance that the target accepts a token, learnt from the
//! target's earlier choices.
//!
//! This is what makes speculation shrink to nothing for a draft that is sure of itself and wrong.

/// Why a token is proposed, apart from a draft model's opinion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hint {
    /// It followed the last so many tokens before; `rank` orders it among such followers.
    Repeats { length: usize, rank: usize },
    /// It begins the text that the grammar forces. The last token of that text may merge with what
    /// comes after it.
    Forced { is_last: bool },
}

const HINT_PRIORS: [f32; 9] = [0.0, 0.08, 0.25, 0.4, 0.55, 0.7, 0.85, 0.5, 0.9];
const CONFIDENCE_EDGES: [f32; 6] = [0.01, 0.05, 0.2, 0.5, 0.8, 0.95];
/// One more for tokens that no draft model was asked about.
const CONFIDENCE_BINS: usize = CONFIDENCE_EDGES.len() + 2;
/// The prior weighs as much as this many expected hits.
const PRIOR_WEIGHT: f32 = 2.0;
/// Old evidence fades, with a memory of about this many expected hits.
const MEMORY: f32 = 48.0;
/// The verdicts of more requests than this in one pass weigh as much as so many. Otherwise the last
/// few requests of a wide pass would decide for all of the next.
const FULLY_WEIGHED_REQUESTS: f32 = 16.0;

/// A proposal's kind, and its chance before any learning.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Guess {
    hint: usize,
    confidence: usize,
    prior: f32,
    /// The draft model proposed it, with or without a hint.
    from_model: bool,
}

impl Guess {
    /// `confidence` is the draft model's probability for the token, if it was asked.
    pub fn new(confidence: Option<f32>, hint: Option<Hint>) -> Self {
        let hint = match hint {
            None => 0,
            Some(Hint::Repeats { rank: 1.., .. }) => 1,
            Some(Hint::Repeats { length, .. }) => {
                2 + [3, 4, 6, 12].partition_point(|&n| n <= length)
            }
            Some(Hint::Forced { is_last }) => 8 - usize::from(is_last),
        };
        let bin = |confidence| 1 + CONFIDENCE_EDGES.partition_point(|&edge| edge <= confidence);
        // A draft model has read the same context, so a hint adds only part of its weight.
        let prior =
            confidence.map_or(HINT_PRIORS[hint], |p| p + (1.0 - p) * HINT_PRIORS[hint] / 2.0);
        let from_model = confidence.is_some_and(|p| p > 0.0);
        Self { hint, confidence: confidence.map_or(0, bin), prior, from_model }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct HitRate {
    expected: f32,
    hits: f32,
}

impl HitRate {
    /// Hits for each expected hit, starting from `prior`.
    fn ratio(self, prior: f32) -> f32 {
        (self.hits + PRIOR_WEIGHT * prior) / (self.expected + PRIOR_WEIGHT)
    }

    fn add(&mut self, expected: f32, hit: bool, weight: f32) {
        let fade = 1.0 - weight * expected / MEMORY;
        self.expected = self.expected * fade + weight * expected;
        self.hits = self.hits * fade + weight * f32::from(hit);
    }
}

pub struct Calibration {
    kinds: [[HitRate; CONFIDENCE_BINS]; HINT_PRIORS.len()],
    /// All of the draft model's proposals together, which informs the kinds that are rare.
    draft_model: HitRate,
    /// The odds that the draft model is following the text at all. They move within a few tokens,
    /// where the hit rates take dozens.
    following: f32,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { kinds: Default::default(), draft_model: HitRate::default(), following: 50.0 }
    }
}

impl Calibration {
    pub fn chance(&self, guess: Guess) -> f32 {
        let learnt = |guess: Guess, general| {
            (guess.prior * self.kinds[guess.hint][guess.confidence].ratio(general)).min(0.98)
        };
        let by_hint = learnt(Guess { confidence: 0, prior: HINT_PRIORS[guess.hint], ..guess }, 1.0);
        if guess.confidence == 0 {
            return by_hint;
        }
        by_hint + self.trust() * (learnt(guess, self.draft_model.ratio(1.0)) - by_hint)
    }

    fn trust(&self) -> f32 {
        self.following / (1.0 + self.following)
    }

    /// The share of the target's tokens that the draft model proposes at all.
    pub fn draft_coverage(&self) -> f32 {
        self.trust() * self.draft_model.ratio(1.0).min(1.0)
    }

    /// Learns from the guesses at one token, and whether each was right. `requests` had such
    /// guesses in the same pass.
    pub fn observe(&mut self, verdicts: impl Iterator<Item = (Guess, bool)>, requests: usize) {
        let weight = (FULLY_WEIGHED_REQUESTS / requests as f32).min(1.0);
        let (mut asked, mut proposed) = (false, false);
        for (guess, hit) in verdicts {
            self.kinds[guess.hint][guess.confidence].add(guess.prior, hit, weight);
            if guess.confidence > 0 && guess.hint == 0 {
                self.draft_model.add(guess.prior, hit, weight);
            }
            asked |= guess.confidence > 0;
            proposed |= hit && guess.from_model;
        }
        if asked {
            let factor: f32 = if proposed { 30.0 } else { 0.08 };
            self.following = (self.following * factor.powf(weight)).clamp(2e-3, 500.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chances_converge_on_what_happens() {
        let mut calibration = Calibration::default();
        let sure = Guess::new(Some(0.99), None);
        let repeat = Guess::new(None, Some(Hint::Repeats { length: 2, rank: 0 }));
        for trial in 0..400 {
            calibration.observe([(sure, false), (repeat, trial % 4 > 0)].into_iter(), 1);
            assert!(trial < 2 || calibration.chance(sure) < 0.02, "three misses are enough");
        }
        assert!(calibration.chance(sure) < 0.01);
        assert!(calibration.chance(Guess::new(Some(0.3), None)) < 0.02);
        assert!((calibration.chance(repeat) - 0.75).abs() < 0.05);
        (0..200).for_each(|_| calibration.observe([(sure, true)].into_iter(), 1));
        assert!(calibration.chance(sure) > 0.9);
    }

    #[test]
    fn the_last_requests_of_a_wide_pass_count_no_more_than_the_others() {
        let (mut calibration, sure) = (Calibration::default(), Guess::new(Some(0.9), None));
        for request in 0..4000 {
            calibration.observe([(sure, request < 3900)].into_iter(), 4000);
        }
        assert!(calibration.chance(sure) > 0.85);
    }
}
