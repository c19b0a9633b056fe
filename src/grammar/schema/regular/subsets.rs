//! The subset construction, with lookahead.
//!
//! A state is a set of threads. A thread is a node, and the lookaheads that it has passed and that
//! are not yet decided. Each of those is a state too, which reads the same text beside it.

use super::dfa::{Dfa, Edge, LAST};
use super::nfa::{MATCH, Nfa, Node};
use crate::schema::meter::{List, Meter, Numbering, Result, Shared, Table};

/// The states that accept no text, and every text.
const NEVER: u32 = 0;
const ALWAYS: u32 = 1;
/// The empty list of conditions.
const FREE: u32 = 0;

/// A node, and the number of its list of conditions.
type Thread = (u32, u32);
/// A state, and whether it must accept the rest of the text.
type Condition = (u32, bool);

struct Subsets<'a> {
    nfa: &'a Nfa,
    meter: &'a Meter,
    states: Numbering<Shared<Thread>>,
    conditions: Numbering<Shared<Condition>>,
    /// The state of a lookahead after a character.
    steps: Table<(u32, u32), u32>,
    /// The state that a lookahead begins in, by its entry and whether that is the text's start.
    entries: Table<(u32, bool), u32>,
}

pub fn determinise(nfa: &Nfa, meter: &Meter) -> Result<Dfa> {
    let mut subsets = Subsets {
        nfa,
        meter,
        states: Numbering::new(meter),
        conditions: Numbering::new(meter),
        steps: meter.table(),
        entries: meter.table(),
    };
    subsets.conditions.number(meter.list().share()?)?;
    subsets.states.number(meter.list().share()?)?;
    subsets.states.number(meter.collect([(MATCH, FREE)])?.share()?)?;
    let alphabet = alphabet(&nfa.classes.keys, meter)?;
    let mut targets = meter.filled(NEVER, alphabet.len())?;
    Dfa::explore(meter, subsets.enter(nfa.start, true)?, |state, edges| {
        for (index, range) in alphabet.iter().enumerate() {
            targets[index] = match range.next as usize {
                first if first == index => subsets.step(state, range.low)?,
                first => targets[first],
            };
            edges.push(Edge { next: targets[index], ..*range })?;
        }
        subsets.accepts(state)
    })
}

fn contains(class: &[(u32, u32)], code: u32) -> bool {
    class.get(class.partition_point(|it| it.1 < code)).is_some_and(|it| it.0 <= code)
}

/// Cuts the code points into ranges. Each names the first that no class tells from it.
fn alphabet(classes: &[Shared<(u32, u32)>], meter: &Meter) -> Result<List<Edge>> {
    let cuts = classes.iter().flat_map(|class| class.iter()).flat_map(|it| [it.0, it.1 + 1]);
    let cuts = meter.collect(cuts.chain([0, LAST + 1]))?.into_set();
    let mut ranges =
        meter.collect(cuts.windows(2).map(|it| Edge { low: it[0], high: it[1] - 1, next: 0 }))?;
    for class in classes {
        let mut firsts = meter.filled([None; 2], ranges.len())?;
        for (index, range) in (0..).zip(ranges.iter_mut()) {
            let side = usize::from(contains(class, range.low));
            range.next = *firsts[range.next as usize][side].get_or_insert(index);
        }
    }
    Ok(ranges)
}

impl Subsets<'_> {
    fn enter(&mut self, entry: u32, at_start: bool) -> Result<u32> {
        if let Some(&state) = self.entries.get(&(entry, at_start)) {
            return Ok(state);
        }
        let state = self.close(self.meter.collect([(entry, FREE)])?, at_start)?;
        self.entries.insert((entry, at_start), state)?;
        Ok(state)
    }

    /// The number of a list without its decided conditions. Nothing if one has failed.
    fn undecided(&mut self, all: &[Condition]) -> Result<Option<u32>> {
        if all.contains(&(NEVER, true)) || all.contains(&(ALWAYS, false)) {
            return Ok(None);
        }
        let open = self.meter.collect(all.iter().copied().filter(|it| it.0 > ALWAYS))?;
        self.conditions.number(open.into_set().share()?).map(Some)
    }

    /// The state of these threads, and of all that follow from them unread.
    fn close(&mut self, mut waiting: List<Thread>, at_start: bool) -> Result<u32> {
        let (mut seen, mut threads) = (self.meter.table(), self.meter.list());
        while let Some((node, conditions)) = waiting.pop() {
            if !seen.insert((node, conditions), ())? {
                continue;
            }
            match self.nfa.nodes[node as usize] {
                Node::Match if conditions == FREE => return Ok(ALWAYS),
                Node::Match | Node::Read { .. } => threads.extend([(node, conditions)])?,
                Node::Either(one, other) => {
                    waiting.extend([(one, conditions), (other, conditions)])?
                }
                Node::AtStart(next) => waiting.extend(at_start.then_some((next, conditions)))?,
                Node::Ahead { entry, wanted, next } => {
                    let new = (self.enter(entry, at_start)?, wanted);
                    let earlier = self.conditions.keys[conditions as usize].iter().copied();
                    let all = self.meter.collect(earlier.chain([new]))?;
                    waiting.extend(self.undecided(&all)?.map(|conditions| (next, conditions)))?;
                }
            }
        }
        let kind = |thread: &Thread| (self.nfa.family(thread.0), thread.1);
        threads.sort_unstable_by_key(|thread| (kind(thread), std::cmp::Reverse(thread.0)));
        threads.dedup_by(|later, kept| kind(later) == kind(kept));
        self.states.number(threads.share()?)
    }

    fn step(&mut self, state: u32, code: u32) -> Result<u32> {
        let (threads, mut moved) = (self.states.keys[state as usize].clone(), self.meter.list());
        self.meter.work(threads.len())?;
        for &(node, conditions) in threads.iter() {
            let next = match self.nfa.nodes[node as usize] {
                Node::Read { class, next }
                    if contains(&self.nfa.classes.keys[class as usize], code) =>
                {
                    next
                }
                Node::Match => MATCH,
                _ => continue,
            };
            moved.extend(self.step_conditions(conditions, code)?.map(|later| (next, later)))?;
        }
        self.close(moved, false)
    }

    fn step_conditions(&mut self, conditions: u32, code: u32) -> Result<Option<u32>> {
        if conditions == FREE {
            return Ok(Some(FREE));
        }
        let mut later = self.meter.list();
        for &(state, wanted) in self.conditions.keys[conditions as usize].clone().iter() {
            if !self.steps.contains_key(&(state, code)) {
                let next = self.step(state, code)?;
                self.steps.insert((state, code), next)?;
            }
            later.push((self.steps[&(state, code)], wanted))?;
        }
        self.undecided(&later)
    }

    /// Whether the text may end here.
    fn accepts(&self, state: u32) -> Result<bool> {
        let threads = &self.states.keys[state as usize];
        'threads: for &(_, conditions) in threads.iter().take_while(|it| it.0 == MATCH) {
            for &(state, wanted) in self.conditions.keys[conditions as usize].iter() {
                self.meter.work(1)?;
                if self.accepts(state)? != wanted {
                    continue 'threads;
                }
            }
            return Ok(true);
        }
        Ok(false)
    }
}
