//! Guesses a layer's experts one layer early, and learns how far to trust the guesses.
//!
//! A layer changes the residual only a little, so its router gives much the same choices on the
//! residual of the layer before. A guess decides what is read early, and nothing else.

use super::layers::Pick;

/// An expert is worth a read if it has this chance of being chosen.
const LEAST_CHANCE: f32 = 0.6;
/// The wrong guesses to expect, for each expert that a layer will need.
const WASTE: f32 = 0.08;
/// A rank's record is an average over about this many rows.
const MEMORY_ROWS: f32 = 64.0;

pub struct Predictor {
    /// How often a row's first guess has come true, and its second, and so on.
    accuracy: Vec<f32>,
    rows_seen: f32,
    /// The guesses of a few rows, best first, until the truth is known.
    guesses: Vec<Vec<usize>>,
}

impl Predictor {
    /// Trusts nothing until it has been right.
    pub fn new(used: usize) -> Self {
        Self { accuracy: vec![0.0; used], rows_seen: 1.0, guesses: Vec::new() }
    }

    /// Takes each row's guess, and returns the experts that are worth reading, likeliest first.
    pub fn guess(&mut self, experts: usize, rows: impl Iterator<Item = Vec<Pick>>) -> Vec<usize> {
        let mut misses = vec![1.0; experts];
        let mut guessed = vec![false; experts];
        self.guesses.clear();
        for picks in rows {
            for (pick, accuracy) in picks.iter().zip(&self.accuracy) {
                misses[pick.expert] *= 1.0 - accuracy;
                guessed[pick.expert] = true;
            }
            if (self.guesses.len() as f32) < MEMORY_ROWS {
                self.guesses.push(picks.iter().map(|pick| pick.expert).collect());
            }
        }
        let mut likely: Vec<_> = (0..experts).filter(|&expert| guessed[expert]).collect();
        let mut allowance = WASTE * likely.len() as f32;
        // Among the nearly certain, the lowest id goes first, since it is computed first.
        likely.sort_by_key(|&expert| (misses[expert] * 32.0) as u32);
        let is_worthwhile = |&expert: &usize| {
            allowance -= misses[expert];
            misses[expert] <= 1.0 - LEAST_CHANCE && allowance >= 0.0
        };
        likely.into_iter().take_while(is_worthwhile).collect()
    }

    /// Compares the guesses with the truth: whether a row chose an expert.
    pub fn learn(&mut self, chose: impl Fn(usize, usize) -> bool) {
        for (row, guesses) in self.guesses.drain(..).enumerate() {
            self.rows_seen = (self.rows_seen + 1.0).min(MEMORY_ROWS);
            for (accuracy, expert) in self.accuracy.iter_mut().zip(guesses) {
                *accuracy += (f32::from(chose(row, expert)) - *accuracy) / self.rows_seen;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picks(experts: [usize; 4]) -> Vec<Pick> {
        experts.map(|expert| Pick { expert, weight: 1.0 }).into()
    }

    /// After 200 rows in which the guess of each rank was wrong once in so many.
    fn trained(periods: [usize; 4]) -> Predictor {
        let mut predictor = Predictor::new(4);
        for step in 0..200 {
            predictor.guess(4, [picks([0, 1, 2, 3])].into_iter());
            predictor.learn(|_, rank| step % periods[rank] > 0);
        }
        predictor
    }

    #[test]
    fn only_ranks_that_have_been_right_are_read() {
        let guess =
            |mut predictor: Predictor| predictor.guess(9, [picks([7, 2, 8, 0])].into_iter());
        assert_eq!(guess(Predictor::new(4)), [0; 0]);
        assert_eq!(guess(trained([999, 10, 2, 1])), [7, 2]);
        assert_eq!(guess(trained([999; 4])), [0, 2, 7, 8]);
        assert_eq!(
            guess(trained([4; 4])).len(),
            1,
            "each is likely, but together they waste too much"
        );
    }

    #[test]
    fn rows_that_agree_make_a_doubtful_guess_likely() {
        let rows = [[1, 2, 5, 6], [1, 2, 5, 7], [1, 2, 5, 8]].map(picks);
        assert_eq!(trained([999, 999, 2, 1]).guess(9, rows.into_iter()), [1, 2, 5]);
    }
}
