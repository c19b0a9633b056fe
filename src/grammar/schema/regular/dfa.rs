//! Deterministic automata over code points, in which every state can reach an accepting one.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use crate::schema::meter::{List, Meter, Numbering, Result};

pub const LAST: u32 = char::MAX as u32;
const SURROGATES: std::ops::RangeInclusive<u32> = 0xD800..=0xDFFF;
const UNREACHABLE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Edge<T = u32> {
    pub low: u32,
    pub high: u32,
    pub next: T,
}

impl<T> Edge<T> {
    pub fn on(character: impl Into<u32>, next: T) -> Self {
        let code = character.into();
        Self { low: code, high: code, next }
    }

    fn to<U>(&self, next: U) -> Edge<U> {
        Edge { low: self.low, high: self.high, next }
    }
}

/// It starts in state 0.
pub struct Dfa {
    /// Whether each state accepts, and where its edges end.
    states: List<(bool, u32)>,
    edges: List<Edge>,
    meter: Meter,
}

/// Appends an edge, as part of the last one if that lies beyond `first` and joins it.
fn append(edges: &mut List<Edge>, first: usize, edge: Edge) -> Result<()> {
    match edges[first..].last_mut() {
        Some(last) if last.next == edge.next && last.high + 1 == edge.low => last.high = edge.high,
        _ => _ = edges.push(edge)?,
    }
    Ok(())
}

impl Dfa {
    /// The states that `start` leads to. `step` lists one's edges in order, and says if it accepts.
    pub fn explore<K: Copy + Hash + Eq>(
        meter: &Meter,
        start: K,
        step: impl FnMut(K, &mut List<Edge<K>>) -> Result<bool>,
    ) -> Result<Self> {
        Self::unreduced(meter, start, step)?.reduced()
    }

    fn unreduced<K: Copy + Hash + Eq>(
        meter: &Meter,
        start: K,
        mut step: impl FnMut(K, &mut List<Edge<K>>) -> Result<bool>,
    ) -> Result<Self> {
        let mut dfa = Self { states: meter.list(), edges: meter.list(), meter: meter.clone() };
        let (mut numbering, mut found) = (Numbering::new(meter), meter.list());
        numbering.number(start)?;
        while let Some(&key) = numbering.keys.get(dfa.len()) {
            found.truncate(0);
            let (accepts, first) = (step(key, &mut found)?, dfa.edges.len());
            for edge in found.iter() {
                let low =
                    if SURROGATES.contains(&edge.low) { SURROGATES.end() + 1 } else { edge.low };
                let high = if SURROGATES.contains(&edge.high) {
                    SURROGATES.start() - 1
                } else {
                    edge.high
                };
                if low <= high {
                    append(
                        &mut dfa.edges,
                        first,
                        Edge { low, high, next: numbering.number(edge.next)? },
                    )?;
                }
            }
            dfa.states.push((accepts, dfa.edges.len() as u32))?;
        }
        Ok(dfa)
    }

    /// Drops dead states, and merges those with the same edges. One pass from the end backwards
    /// finds all that are alike, other than on longer cycles.
    fn reduced(self) -> Result<Self> {
        const ITSELF: u32 = u32::MAX;
        let (meter, distances) = (&self.meter, self.distances()?);
        let live = |state| {
            self.edges(state).iter().filter(|edge| distances[edge.next as usize] != UNREACHABLE)
        };
        let describe = |state: u32, merged: &[u32], edges: &mut List<Edge>| {
            edges.truncate(0);
            live(state).try_for_each(|edge| {
                let next = merged[edge.next as usize];
                append(edges, 0, edge.to(if next == state { ITSELF } else { next }))
            })
        };
        let mut merged = meter.collect(0..self.len() as u32)?;
        let (mut by_hash, mut ours, mut theirs) = (meter.table(), meter.list(), meter.list());
        let mut seen = meter.filled(false, self.len())?;
        let mut path = meter.collect([(0, 0)])?;
        seen[0] = true;
        while let Some((state, index)) = path.pop() {
            if let Some(edge) = self.edges(state).get(index) {
                path.push((state, index + 1))?;
                if !std::mem::replace(&mut seen[edge.next as usize], true) {
                    path.push((edge.next, 0))?;
                }
                continue;
            }
            describe(state, &merged, &mut ours)?;
            let key = (self.accepts(state), FxBuildHasher.hash_one(&ours[..]));
            if let Some(&other) = by_hash.get(&key) {
                describe(other, &merged, &mut theirs)?;
                if ours[..] == theirs[..] {
                    merged[state as usize] = other;
                }
            } else {
                by_hash.insert(key, state)?;
            }
        }
        drop(by_hash);
        Self::unreduced(meter, merged[0], |state, edges| {
            edges.extend(live(state).map(|edge| edge.to(merged[edge.next as usize])))?;
            Ok(self.accepts(state))
        })
    }

    pub fn everything(meter: &Meter) -> Result<Self> {
        Self::unreduced(meter, (), |(), edges| {
            edges.push(Edge { low: 0, high: LAST, next: () }).map(|_| true)
        })
    }

    /// `words` are sorted.
    pub fn of_words(words: &[&str], meter: &Meter) -> Result<Self> {
        Self::explore(meter, (0, words.len(), 0), |(first, end, depth), edges| {
            meter.work(end - first)?;
            let next = |word: &str| word[depth..].chars().next();
            let mut start = first;
            for group in words[first..end].chunk_by(|a, b| next(a) == next(b)) {
                if let Some(character) = next(group[0]) {
                    let key = (start, start + group.len(), depth + character.len_utf8());
                    edges.push(Edge::on(character, key))?;
                }
                start += group.len();
            }
            Ok(first < end && words[first].len() == depth)
        })
    }

    pub fn len(&self) -> usize {
        self.states.len()
    }

    /// Whether it matches no string.
    pub fn is_empty(&self) -> bool {
        !self.accepts(0) && self.edges(0).is_empty()
    }

    pub fn accepts(&self, state: u32) -> bool {
        self.states[state as usize].0
    }

    pub fn edges(&self, state: u32) -> &[Edge] {
        let start = state.checked_sub(1).map_or(0, |before| self.states[before as usize].1);
        &self.edges[start as usize..self.states[state as usize].1 as usize]
    }

    pub fn matches(&self, text: &str) -> bool {
        let end = text.chars().map(u32::from).try_fold(0, |state, code| {
            let edges = self.edges(state);
            let edge = edges.get(edges.partition_point(|edge| edge.high < code))?;
            (edge.low <= code).then_some(edge.next)
        });
        end.is_some_and(|state| self.accepts(state))
    }

    /// The fewest characters that lead from each state to an accepting one.
    pub fn distances(&self) -> Result<List<u32>> {
        let states = 0..self.len() as u32;
        let mut backwards = self.meter.filled((0, 0), self.edges.len())?;
        let pairs =
            states.clone().flat_map(|from| self.edges(from).iter().map(move |it| (it.next, from)));
        backwards.iter_mut().zip(pairs).for_each(|(slot, pair)| *slot = pair);
        backwards.sort_unstable();
        let mut distances = self.meter.filled(UNREACHABLE, self.len())?;
        let mut queue = self.meter.collect(states.filter(|&state| self.accepts(state)))?;
        queue.iter().for_each(|&state| distances[state as usize] = 0);
        let mut done = 0;
        while let Some(&state) = queue.get(done) {
            let into = &backwards[backwards.partition_point(|&(to, _)| to < state)..];
            for &(_, from) in into.iter().take_while(|&&(to, _)| to == state) {
                if distances[from as usize] == UNREACHABLE {
                    distances[from as usize] = distances[state as usize] + 1;
                    queue.push(from)?;
                }
            }
            done += 1;
        }
        Ok(distances)
    }

    /// For each state, whether it can read any text that JSON does not escape.
    pub fn free_states(&self) -> Result<List<bool>> {
        let mut free = self.meter.filled(true, self.len())?;
        let mut changed = true;
        while std::mem::take(&mut changed) {
            self.meter.work(self.edges.len())?;
            for state in (0..self.len()).rev() {
                // The first character for which no edge to a free state has been seen.
                let mut wanted = 0x20;
                for edge in self.edges(state as u32).iter().filter(|it| free[it.next as usize]) {
                    if (edge.low..=edge.high).contains(&wanted) {
                        wanted = match edge.high + 1 {
                            escaped @ (0x22 | 0x5C) => escaped + 1,
                            0xD800 => 0xE000,
                            next => next,
                        };
                    }
                }
                changed |= wanted <= LAST && std::mem::take(&mut free[state]);
            }
        }
        Ok(free)
    }

    pub fn and(&self, other: &Self) -> Result<Self> {
        self.product(other, true)
    }

    pub fn without(&self, other: &Self) -> Result<Self> {
        self.product(other, false)
    }

    /// Our strings for which `other` answers `wanted`.
    fn product(&self, other: &Self, wanted: bool) -> Result<Self> {
        Self::explore(&self.meter, (0, Some(0)), |(our, their), edges| {
            let mut theirs = their.map_or(&[][..], |state| other.edges(state));
            self.meter.work(self.edges(our).len())?;
            for edge in self.edges(our) {
                let mut low = edge.low;
                while low <= edge.high {
                    theirs = &theirs[theirs.partition_point(|it| it.high < low)..];
                    let (high, next) = match theirs.first() {
                        Some(it) if it.low <= low => (it.high, Some(it.next)),
                        later => (later.map_or(LAST, |it| it.low - 1), None),
                    };
                    if next.is_some() || !wanted {
                        edges.push(Edge {
                            low,
                            high: high.min(edge.high),
                            next: (edge.next, next),
                        })?;
                    }
                    low = high + 1;
                }
            }
            Ok(self.accepts(our) && their.is_some_and(|state| other.accepts(state)) == wanted)
        })
    }

    /// Its strings of at least `min` characters.
    pub fn at_least(&self, min: u32) -> Result<Self> {
        Self::explore(&self.meter, (0, min), |(state, missing), edges| {
            let later = missing.saturating_sub(1);
            edges.extend(self.edges(state).iter().map(|edge| edge.to((edge.next, later))))?;
            Ok(self.accepts(state) && missing == 0)
        })
    }

    /// How many strings of at most `max` characters it has, counting no further than `enough`.
    pub fn count(&self, max: Option<u32>, enough: u32) -> Result<u32> {
        let (mut total, mut ways) = (0u64, self.meter.collect([(0, 1u64)])?);
        for _ in 0..=max.unwrap_or(u32::MAX) {
            total += ways.iter().filter(|it| self.accepts(it.0)).map(|it| it.1).sum::<u64>();
            if total >= enough.into() || ways.is_empty() {
                break;
            }
            let mut longer = self.meter.list();
            for &(state, count) in ways.iter() {
                longer.extend(self.edges(state).iter().map(|edge| {
                    let gap = if edge.low < *SURROGATES.start() && edge.high > *SURROGATES.end() {
                        0x800
                    } else {
                        0
                    };
                    (
                        edge.next,
                        (count * u64::from(edge.high - edge.low + 1 - gap)).min(enough.into()),
                    )
                }))?;
            }
            longer.sort_unstable();
            longer.dedup_by(|later, kept| {
                kept.1 += if later.0 == kept.0 { later.1 } else { 0 };
                later.0 == kept.0
            });
            ways = longer;
        }
        Ok(total.min(enough.into()) as u32)
    }
}
