//! Automata over characters, as nodes that read their bytes.

use regex_syntax::utf8::Utf8Sequences;

use super::assembler::{Assembler, DEAD};
use crate::gbnf::automaton::{Edge, NodeId, RETURN};
use crate::schema::meter::{List, Result};
use crate::schema::regular::{self, Dfa};

/// The one way in which a character of a key, a constant or a patterned string is written.
pub fn escape(character: char) -> Option<String> {
    Some(match character {
        '"' | '\\' => format!("\\{character}"),
        '\u{8}' => r"\b".into(),
        '\u{c}' => r"\f".into(),
        '\n' => r"\n".into(),
        '\r' => r"\r".into(),
        '\t' => r"\t".into(),
        ..' ' => format!("\\u{:04x}", u32::from(character)),
        _ => return None,
    })
}

/// Ranges of bytes, one after another, and where they lead.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    ranges: [(u8, u8); 6],
    len: usize,
    next: NodeId,
}

impl Path {
    fn new(bytes: impl Iterator<Item = (u8, u8)>, next: NodeId) -> Self {
        let mut path = Self { ranges: [(0, 0); 6], len: 0, next };
        for range in bytes {
            path.ranges[path.len] = range;
            path.len += 1;
        }
        path
    }

    fn of(text: &str, next: NodeId) -> Self {
        Self::new(text.bytes().map(|byte| (byte, byte)), next)
    }
}

fn add_plain(paths: &mut List<Path>, low: u32, high: u32, next: NodeId) -> Result<()> {
    let Some((low, high)) = char::from_u32(low).zip(char::from_u32(high)) else { return Ok(()) };
    let sequences = (low <= high).then(|| Utf8Sequences::new(low, high)).into_iter().flatten();
    paths.extend(sequences.map(|it| Path::new(it.into_iter().map(|it| (it.start, it.end)), next)))
}

fn add_escaped(paths: &mut List<Path>, edge: &regular::Edge, next: NodeId) -> Result<()> {
    let mut low = edge.low;
    for code in edge.low..=edge.high.min('\\'.into()) {
        if let Some(escape) = escape(char::from(code as u8)) {
            if low < code {
                add_plain(paths, low, code - 1, next)?;
            }
            paths.push(Path::of(&escape, next))?;
            low = code + 1;
        }
    }
    add_plain(paths, low, edge.high, next)
}

/// Adds the paths that spell an edge's characters.
type Adder = fn(&mut List<Path>, &regular::Edge, NodeId) -> Result<()>;

impl Assembler {
    /// The edges that sorted paths begin with, from `depth` on. Two ranges are equal or apart.
    fn first_edges(&mut self, paths: &[Path], depth: usize) -> Result<List<Edge>> {
        let mut edges: List<Edge> = self.meter.list();
        for group in paths.chunk_by(|a, b| a.ranges[depth] == b.ranges[depth]) {
            let (low, high) = group[0].ranges[depth];
            let next = if group[0].len == depth + 1 {
                group[0].next
            } else {
                let later = self.first_edges(group, depth + 1)?;
                self.branch(&later)?
            };
            match edges.last_mut() {
                Some(last) if last.next == next && last.high + 1 == low => last.high = high,
                _ => _ = edges.push(Edge { low, high, next })?,
            }
        }
        Ok(edges)
    }

    fn set_paths(&mut self, id: NodeId, mut paths: List<Path>) -> Result<()> {
        paths.sort_unstable();
        let edges = self.first_edges(&paths, 0)?;
        self.set_branch(id, &edges)
    }

    /// The node of the first state. The others follow it.
    fn allot_states(&mut self, dfa: &Dfa) -> Result<NodeId> {
        let first = self.allot()?;
        (1..dfa.len()).try_for_each(|_| self.allot().map(drop)).map(|()| first)
    }

    fn note_free_text(&mut self, dfa: &Dfa, first: NodeId) -> Result<()> {
        let free = dfa.free_states()?;
        self.free_text.extend((first..).zip(free.iter()).filter(|it| *it.1).map(|it| it.0))
    }

    /// The entry of a procedure that reads the characters as they are.
    pub fn verbatim(&mut self, dfa: &Dfa) -> Result<NodeId> {
        if dfa.is_empty() {
            return Ok(DEAD);
        }
        let first = self.allot_states(dfa)?;
        self.note_free_text(dfa, first)?;
        let node = |state| if dfa.edges(state).is_empty() { RETURN } else { first + state };
        for state in 0..dfa.len() as u32 {
            let mut paths = self.meter.list();
            for edge in dfa.edges(state) {
                add_plain(&mut paths, edge.low, edge.high, node(edge.next))?;
            }
            let mut reading = first + state;
            if dfa.accepts(state) {
                reading = self.allot()?;
                self.set_fork(first + state, &[reading, RETURN])?;
            }
            self.set_paths(reading, paths)?;
        }
        Ok(first)
    }

    /// The entry of a procedure that reads them as a JSON string of at most `max` characters.
    pub fn quoted(&mut self, dfa: &Dfa, max: Option<u32>) -> Result<NodeId> {
        let distances = dfa.distances()?;
        if dfa.is_empty() || max.is_some_and(|max| distances[0] > max) {
            return Ok(DEAD);
        }
        let first = self.allot_states(dfa)?;
        if max.is_none() {
            self.note_free_text(dfa, first)?;
        }
        for state in 0..dfa.len() as u32 {
            if max.is_none() {
                let close = dfa.accepts(state).then(|| Path::of("\"", RETURN));
                let mut paths = self.meter.collect(close)?;
                for edge in dfa.edges(state) {
                    add_escaped(&mut paths, edge, first + edge.next)?;
                }
                self.set_paths(first + state, paths)?;
                continue;
            }
            let close = Edge { low: b'"', high: b'"', next: RETURN };
            let close = dfa.accepts(state).then(|| self.branch(&[close])).transpose()?;
            self.set_counted((dfa, &distances), (first, state), close, add_escaped)?;
        }
        let inside = self.within(first, max, &distances)?;
        self.literal(b"\"", inside)
    }

    /// Reads at most `max` characters as they are, and goes on to `next`. With a `max`, `next` must
    /// end its procedure, and read a byte first if the text may be empty.
    pub fn raw(&mut self, dfa: &Dfa, max: Option<u32>, next: NodeId) -> Result<NodeId> {
        let distances = dfa.distances()?;
        if next == DEAD || dfa.is_empty() || max.is_some_and(|max| distances[0] > max) {
            return Ok(DEAD);
        }
        let add: Adder = |paths, edge, next| add_plain(paths, edge.low, edge.high, next);
        let first = self.allot_states(dfa)?;
        let states = (0..dfa.len() as u32).map(|state| (state, dfa.accepts(state).then_some(next)));
        if max.is_some() {
            for (state, close) in states {
                self.set_counted((dfa, &distances), (first, state), close, add)?;
            }
            return self.within(first, max, &distances);
        }
        let reading = self.allot_states(dfa)?;
        self.note_free_text(dfa, reading)?;
        for (state, close) in states {
            let mut paths = self.meter.list();
            dfa.edges(state)
                .iter()
                .try_for_each(|edge| add(&mut paths, edge, first + edge.next))?;
            self.set_paths(reading + state, paths)?;
            self.set_fork(first + state, &[reading + state, close.unwrap_or(DEAD)])?;
        }
        Ok(first)
    }

    /// A character may come only if there is room for it and for the shortest ending after it.
    fn set_counted(
        &mut self,
        (dfa, distances): (&Dfa, &[u32]),
        (first, state): (NodeId, u32),
        close: Option<NodeId>,
        add: Adder,
    ) -> Result<()> {
        let needs = |edge: &regular::Edge| distances[edge.next as usize] + 1;
        let mut edges = self.meter.collect(dfa.edges(state).iter().copied())?;
        edges.sort_unstable_by_key(needs);
        let mut ways = self.meter.collect(close)?;
        for group in edges.chunk_by(|a, b| needs(a) == needs(b)) {
            let (reading, mut paths) = (self.allot()?, self.meter.list());
            group.iter().try_for_each(|edge| add(&mut paths, edge, first + edge.next))?;
            self.set_paths(reading, paths)?;
            ways.push(self.gate(needs(&group[0]), reading)?)?;
        }
        self.set_fork(first + state, &ways)
    }

    /// Runs the states from `first` under a counter, if there is a `max`.
    fn within(&mut self, first: NodeId, max: Option<u32>, distances: &[u32]) -> Result<NodeId> {
        let slack = distances.iter().max().map_or(0, |longest| longest + 1);
        max.map_or(Ok(first), |max| self.counted(first, max, slack, RETURN))
    }
}
