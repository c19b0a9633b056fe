//! A pattern as a nondeterministic automaton, with its repeats unrolled.

use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::dfa::LAST;
use super::ecma::{AHEAD, NOT_AHEAD};
use crate::schema::meter::{List, Meter, Numbering, Result, Shared, refuse};

/// The node at which the pattern has matched, whatever follows.
pub const MATCH: u32 = 0;

#[derive(Clone, Copy)]
pub enum Node {
    Match,
    Read {
        class: u32,
        next: u32,
    },
    Either(u32, u32),
    /// Goes on only at the start of the text.
    AtStart(u32),
    /// Goes on only if the rest of the text does, or does not, begin with a match from `entry`.
    Ahead {
        entry: u32,
        wanted: bool,
        next: u32,
    },
}

pub struct Nfa {
    pub start: u32,
    pub nodes: List<Node>,
    /// Nodes at one place in the optional runs of a repeat have one family. The highest of them has
    /// the most runs left, and so matches all that the others do. Later nodes may have no entry.
    families: List<u32>,
    /// Sorted ranges of code points.
    pub classes: Numbering<Shared<(u32, u32)>>,
    meter: Meter,
    at: u32,
}

impl Nfa {
    /// It finds the pattern anywhere in a text. `at` is the pattern's place in the source.
    pub fn new(hir: &Hir, at: u32, meter: &Meter) -> Result<Self> {
        let (nodes, classes) = (meter.collect([Node::Match])?, Numbering::new(meter));
        let mut nfa =
            Self { start: MATCH, nodes, families: meter.list(), classes, meter: meter.clone(), at };
        let here = nfa.add(hir, MATCH)?;
        nfa.start = nfa.repeat(here, |nfa, again| nfa.read([(0, LAST)], again))?;
        Ok(nfa)
    }

    fn read(&mut self, ranges: impl IntoIterator<Item = (u32, u32)>, next: u32) -> Result<u32> {
        let class = self.classes.number(self.meter.collect(ranges)?.share()?)?;
        self.nodes.push(Node::Read { class, next })
    }

    /// Any number of runs of `body`, which is given the node to go on at.
    fn repeat(
        &mut self,
        next: u32,
        body: impl FnOnce(&mut Self, u32) -> Result<u32>,
    ) -> Result<u32> {
        let again = self.nodes.push(Node::Match)?;
        self.nodes[again as usize] = Node::Either(body(self, again)?, next);
        Ok(again)
    }

    pub fn family(&self, node: u32) -> u32 {
        self.families.get(node as usize).copied().unwrap_or(node)
    }

    /// Up to `runs` runs of `body`.
    fn optional(&mut self, body: &Hir, runs: u32, next: u32) -> Result<u32> {
        let first = self.nodes.len() as u32;
        let entry = (0..runs).try_fold(next, |later, _| {
            let entry = self.add(body, later)?;
            self.nodes.push(Node::Either(entry, next))
        })?;
        let end = self.nodes.len() as u32;
        self.families.extend(self.families.len() as u32..end)?;
        // The families of a repeat inside the body stay as they are.
        if runs > 1 && (first..end).all(|node| self.family(node) == node) {
            for node in first..end {
                self.families[node as usize] = first + (node - first) % ((end - first) / runs);
            }
        }
        Ok(entry)
    }

    /// The entry of `hir`, which goes on at `next`.
    fn add(&mut self, hir: &Hir, next: u32) -> Result<u32> {
        self.meter.work(1)?;
        match hir.kind() {
            HirKind::Empty => Ok(next),
            HirKind::Literal(literal) => {
                let text = str::from_utf8(&literal.0).unwrap_or_default();
                text.chars()
                    .rev()
                    .try_fold(next, |next, it| self.read([(it.into(), it.into())], next))
            }
            HirKind::Class(Class::Unicode(class)) => {
                self.read(class.iter().map(|it| (it.start().into(), it.end().into())), next)
            }
            HirKind::Class(Class::Bytes(class)) => {
                self.read(class.iter().map(|it| (it.start().into(), it.end().into())), next)
            }
            HirKind::Look(Look::Start) => self.nodes.push(Node::AtStart(next)),
            HirKind::Look(Look::End) => {
                let entry = self.read([(0, LAST)], MATCH)?;
                self.nodes.push(Node::Ahead { entry, wanted: false, next })
            }
            HirKind::Look(_) => {
                refuse(self.at, "the pattern is refused: the flag m is not supported")
            }
            HirKind::Capture(group) => match group.name.as_deref() {
                Some(name) if name.starts_with(AHEAD) || name.starts_with(NOT_AHEAD) => {
                    let entry = self.add(&group.sub, MATCH)?;
                    self.nodes.push(Node::Ahead { entry, wanted: name.starts_with(AHEAD), next })
                }
                _ => self.add(&group.sub, next),
            },
            HirKind::Concat(parts) => {
                parts.iter().rev().try_fold(next, |next, it| self.add(it, next))
            }
            HirKind::Alternation(options) => {
                let first = self.add(&options[0], next)?;
                options[1..].iter().try_fold(first, |others, option| {
                    let entry = self.add(option, next)?;
                    self.nodes.push(Node::Either(entry, others))
                })
            }
            HirKind::Repetition(repeat) => {
                let optional = match repeat.max {
                    None => self.repeat(next, |nfa, again| nfa.add(&repeat.sub, again))?,
                    Some(max) => self.optional(&repeat.sub, max - repeat.min, next)?,
                };
                (0..repeat.min).try_fold(optional, |later, _| self.add(&repeat.sub, later))
            }
        }
    }
}
