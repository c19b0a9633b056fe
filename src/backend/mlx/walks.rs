//! Packs the walks of recurrent states into rounds, each of which fits one launch.

use std::cell::OnceCell;
use std::ops::Range;

use super::Mlx;
use super::launch::{Access, Bindings, Launch, NONE, word};
use super::memory::{Memory, View};
use super::pool::Chunks;
use crate::{Recurrence, Step};
use queuellm_base::error::Result;

/// The parameters, the output and scratch.
const OPERANDS: usize = 3;

/// A walk, or a part of one that was too long for a launch.
struct Leg<'a> {
    sequence: usize,
    /// Unset for zeros, and for a state that is not kept.
    from: Option<View<'a>>,
    to: Option<View<'a>>,
    steps: &'a [Step<'a, Mlx>],
}

#[derive(Default)]
pub struct Round<'a> {
    legs: Vec<Leg<'a>>,
    pub tokens: usize,
}

impl Mlx {
    /// `spare` gets a page if a walk that leaves the state as it was must be cut.
    pub(super) fn rounds<'a>(
        &self,
        (pool, spare): (&'a Chunks, &'a OnceCell<Memory>),
        sequences: &'a [Recurrence<'_, Self>],
        most_tokens: usize,
    ) -> Result<Vec<Round<'a>>> {
        let (mut rounds, mut bindings) = (Vec::<Round>::new(), Bindings::beside(OPERANDS));
        for (sequence, Recurrence { state, walks }) in sequences.iter().enumerate() {
            let state = pool.view(state);
            for walk in walks {
                let runs = Bindings::runs(OPERANDS + 2, &walk.steps, |step| [step.input.all()]);
                let mut parts = Vec::from_iter(runs.flat_map(|run| run.chunks(most_tokens)));
                parts.resize(parts.len().max(1), &[]);
                let mut from = (!walk.is_first).then_some(state);
                for (index, &steps) in parts.iter().enumerate() {
                    let takes_spare = !walk.is_committed && index + 1 < parts.len();
                    if takes_spare && spare.get().is_none() {
                        let _ = spare.set(Memory::new(state.len, &self.progress)?);
                    }
                    let to = match takes_spare {
                        true => spare.get().map(Memory::all),
                        false => walk.is_committed.then_some(state),
                    };
                    let views = || steps.iter().map(|it| it.input.all()).chain(from).chain(to);
                    // Another sequence of the round may still be reading the spare page.
                    let has_room = |round: &Round| round.tokens + steps.len() <= most_tokens;
                    if takes_spare
                        || !rounds.last().is_some_and(has_room)
                        || !bindings.admit(views())
                    {
                        bindings = Bindings::beside(OPERANDS);
                        assert!(bindings.admit(views()));
                        rounds.push(Round::default());
                    }
                    let round = rounds.last_mut().expect("one was pushed");
                    round.tokens += steps.len();
                    round.legs.push(Leg { sequence, from, to, steps });
                    from = to;
                }
            }
        }
        Ok(rounds)
    }
}

impl Round<'_> {
    /// How many sequences it has. The walks of each are taken one after another.
    pub fn sequences(&self) -> usize {
        self.legs.chunk_by(|a, b| a.sequence == b.sequence).count()
    }

    pub fn outputs(&self) -> impl Iterator<Item = usize> {
        self.legs.iter().flat_map(|leg| leg.steps).filter_map(|step| step.output)
    }

    /// Passes the lists, to a kernel that uses these floats of each state and of each row of input.
    pub fn pass(&self, launch: &mut Launch, state: Range<usize>, inputs: Range<usize>) {
        let (mut legs, mut tokens) = (0, 0);
        let sequences =
            launch.list(self.legs.chunk_by(|a, b| a.sequence == b.sequence), |_, own| {
                legs += own.len();
                [legs - own.len(), legs].map(word)
            });
        let walks = launch.list(&self.legs, |launch, leg| {
            launch.touch(leg.from.map(|page| page.floats(state.clone())), Access::Read);
            launch.touch(leg.to.map(|page| page.floats(state.clone())), Access::Write);
            let [[a, b], [c, d]] =
                [leg.from, leg.to].map(|page| launch.address(page, Access::Address));
            tokens += leg.steps.len();
            [a, b, c, d, word(tokens - leg.steps.len()), word(tokens)]
        });
        let steps = launch.list(self.legs.iter().flat_map(|leg| leg.steps), |launch, step| {
            let row = step.input.row(step.row);
            launch.touch([row.floats(inputs.clone())], Access::Read);
            let [low, high] = launch.address(row, Access::Address);
            [low, high, word(step.output.unwrap_or(NONE))]
        });
        launch.numbers([sequences, walks, steps]);
    }
}
