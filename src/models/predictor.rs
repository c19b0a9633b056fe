//! Guesses a layer's experts some layers early, and learns how far to trust the guesses.
//!
//! A layer changes the residual only a little, so its router gives much the same choices on the
//! residual of an earlier layer. A guess decides what is read early, and nothing else.

/// How many layers early the guesses begin, in a pass of up to so many rows. A larger pass gives the
/// disk enough to do with one. In replays of real routing, more than two gained nothing.
pub const LOOKAHEAD: usize = 2;
pub const LOOKAHEAD_ROWS: usize = 8;
/// The experts that a row's guess just misses, which are considered too.
pub const RUNNERS_UP: usize = 2;
/// A guess is the safer the wider its margin. These are the edges of the classes whose record is kept,
/// in usual margins.
const MARGINS: [f32; 9] = [-0.2, 0.0, 0.15, 0.3, 0.5, 0.75, 1.1, 1.6, 2.4];
/// A class's record is an average over about this many guesses.
const MEMORY: f32 = 128.0;
/// The most rows of a pass that are learnt from.
const LEARNT_ROWS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Record {
    accuracy: f32,
    guesses: f32,
}

/// For one layer, from one distance. It trusts nothing until it has been right.
#[derive(Default)]
pub struct Predictor {
    records: [Record; MARGINS.len() + 1],
    usual_margin: Option<f32>,
    /// The row, expert and class of each guess, until the truth is known.
    guesses: Vec<[usize; 3]>,
}

impl Predictor {
    /// Takes each row's [margins](super::layers::margins), and returns each expert's chance of being
    /// chosen by any row.
    pub fn guess(
        &mut self,
        experts: usize,
        rows: impl Iterator<Item = Vec<(usize, f32)>>,
    ) -> Vec<f32> {
        let mut chances = vec![0.0; experts];
        self.guesses.clear();
        for (row, margins) in rows.enumerate() {
            let mean = margins.iter().map(|it| it.1.abs()).sum::<f32>() / margins.len() as f32;
            if !mean.is_finite() {
                continue;
            }
            let usual = self.usual_margin.get_or_insert(mean);
            *usual += (mean - *usual) / 16.0;
            for (expert, margin) in margins {
                let class = MARGINS.partition_point(|edge| edge * *usual < margin);
                chances[expert] += (1.0 - chances[expert]) * self.records[class].accuracy;
                self.guesses.extend((row < LEARNT_ROWS).then_some([row, expert, class]));
            }
        }
        chances
    }

    /// Compares the guesses with the truth: whether a row chose an expert.
    pub fn learn(&mut self, chose: impl Fn(usize, usize) -> bool) {
        for [row, expert, class] in self.guesses.drain(..) {
            let Record { accuracy, guesses } = &mut self.records[class];
            *guesses = MEMORY.min(*guesses + 1.0);
            *accuracy += (f32::from(chose(row, expert)) - *accuracy) / (*guesses + 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(experts: [usize; 4]) -> Vec<(usize, f32)> {
        experts.into_iter().zip([3.0, 1.0, 0.1, -0.1]).collect()
    }

    /// After rows in which the guess of each margin was wrong once in so many.
    fn trained(periods: [usize; 4]) -> Predictor {
        let mut predictor = Predictor::default();
        for step in 1..400 {
            predictor.guess(4, [row([0, 1, 2, 3])].into_iter());
            predictor.learn(|_, expert| step % periods[expert] > 0);
        }
        predictor
    }

    fn tenths(chances: Vec<f32>) -> Vec<u32> {
        chances.iter().map(|chance| (10.0 * chance).round() as u32).collect()
    }

    #[test]
    fn a_guess_has_the_chance_that_its_margin_has_earned() {
        let guess = |mut it: Predictor| tenths(it.guess(5, [row([4, 2, 0, 1])].into_iter()));
        assert_eq!(guess(Predictor::default()), [0; 5]);
        assert_eq!(guess(trained([999, 10, 2, 1])), [5, 0, 9, 0, 10]);
    }

    #[test]
    fn rows_that_agree_make_a_doubtful_guess_likely_and_a_broken_row_harms_nothing() {
        let broken = vec![(0, f32::NAN), (3, f32::INFINITY)];
        let rows = [broken, row([0, 1, 2, 3]), row([0, 1, 2, 4]), row([0, 1, 2, 4])];
        assert_eq!(tenths(trained([999, 999, 2, 1]).guess(5, rows.into_iter())), [10, 10, 9, 0, 0]);
    }
}
