//! The waiting line: callers take turns, and priority orders each caller's own requests.
//!
//! This is self-clocked fair queueing. A turn costs its caller virtual time, less at a high priority
//! but never nothing, so no flood at any priority shuts another caller out.

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub const PRIORITIES: std::ops::RangeInclusive<i32> = -100..=100;

pub struct Claim {
    pub caller: String,
    pub priority: i32,
}

/// Highest priority first, and then oldest first.
type Rank = (Reverse<i32>, u64);

struct Line<T> {
    /// The virtual time at which this caller's last turn ended.
    clock: f64,
    entries: BTreeMap<Rank, T>,
}

impl<T> Line<T> {
    /// When each entry's turn would end, with its rank.
    fn turns(&self) -> impl Iterator<Item = (f64, Rank)> {
        self.entries.keys().scan(self.clock, |clock, &rank @ (Reverse(priority), _)| {
            // The highest priority gets four turns to the default's one.
            *clock += 4f64.powf(-f64::from(priority) / f64::from(*PRIORITIES.end()));
            Some((*clock, rank))
        })
    }
}

pub struct Queue<T> {
    depth: usize,
    lines: BTreeMap<String, Line<T>>,
    clock: f64,
    pushed: u64,
}

impl<T> Queue<T> {
    pub fn new(depth: usize) -> Self {
        Self { depth, lines: BTreeMap::new(), clock: 0.0, pushed: 0 }
    }

    pub fn len(&self) -> usize {
        self.lines.values().map(|line| line.entries.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// The id that the next entry will have.
    pub fn next_id(&self) -> u64 {
        self.pushed
    }

    /// Adds an entry. A full queue makes room at the cost of a caller with clearly more entries,
    /// and returns the one displaced; if there is none, it hands the new entry back.
    pub fn push(&mut self, claim: Claim, entry: T) -> Result<Option<T>, T> {
        let rank = (Reverse(claim.priority), self.pushed);
        self.pushed += 1;
        let mut displaced = None;
        if self.len() >= self.depth {
            let own = self.lines.get(&claim.caller).map_or(0, |line| line.entries.len());
            match self.lines.values_mut().max_by_key(|line| line.entries.len()) {
                Some(line) if line.entries.len() > own + 1 => displaced = line.entries.pop_last(),
                _ => return Err(entry),
            }
        }
        let new_line = Line { clock: self.clock, entries: BTreeMap::new() };
        self.lines.entry(claim.caller).or_insert(new_line).entries.insert(rank, entry);
        Ok(displaced.map(|(_, entry)| entry))
    }

    /// The id of the entry whose turn it is, and the entry.
    pub fn front(&self) -> Option<(u64, &T)> {
        let turns = self.lines.values().filter_map(|line| Some((line.turns().next()?, line)));
        let ((_, rank), line) =
            turns.min_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        Some((rank.1, &line.entries[&rank]))
    }

    /// Removes an entry, and charges its caller for the turn.
    pub fn serve(&mut self, id: u64) -> Option<T> {
        let (line, (end, _)) = self.find(id)?;
        line.clock = end;
        self.clock = self.clock.max(end);
        self.remove(id)
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        let (line, (_, rank)) = self.find(id)?;
        let entry = line.entries.remove(&rank);
        self.lines.retain(|_, line| !line.entries.is_empty());
        entry
    }

    /// How many entries come before this one, as things stand.
    pub fn place(&mut self, id: u64) -> Option<usize> {
        let (_, own) = self.find(id)?;
        Some(self.lines.values().flat_map(Line::turns).filter(|turn| *turn < own).count())
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.lines).into_values().flat_map(|line| line.entries.into_values())
    }

    fn find(&mut self, id: u64) -> Option<(&mut Line<T>, (f64, Rank))> {
        self.lines.values_mut().find_map(|line| {
            let turn = line.turns().find(|(_, rank)| rank.1 == id)?;
            Some((line, turn))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(
        queue: &mut Queue<&'static str>,
        name: &'static str,
        priority: i32,
    ) -> Result<Option<&'static str>, &'static str> {
        queue.push(Claim { caller: name[..1].to_owned(), priority }, name)
    }

    fn order(queue: &mut Queue<&'static str>) -> Vec<&'static str> {
        std::iter::from_fn(|| queue.serve(queue.front()?.0)).collect()
    }

    #[test]
    fn callers_take_turns_and_priority_orders_their_own() {
        let mut queue = Queue::new(9);
        for (name, priority) in [("a1", 0), ("a2", 0), ("a3", 0), ("b1", 0), ("b2", 0), ("c1", 5)] {
            push(&mut queue, name, priority).unwrap();
        }
        push(&mut queue, "a4", 1).unwrap();
        assert_eq!(queue.place(3), Some(2));
        assert_eq!(order(&mut queue), ["c1", "a4", "b1", "a1", "b2", "a2", "a3"]);
    }

    #[test]
    fn a_flood_at_the_highest_priority_lets_others_through() {
        let mut queue = Queue::new(99);
        assert!((0..50).all(|_| push(&mut queue, "a", 100) == Ok(None)));
        push(&mut queue, "b", 0).unwrap();
        assert_eq!(order(&mut queue).iter().position(|name| *name == "b"), Some(4));
    }

    #[test]
    fn a_full_queue_displaces_only_a_caller_that_hogs_it() {
        let mut queue = Queue::new(3);
        assert_eq!(["a1", "a2", "a3"].map(|name| push(&mut queue, name, 0)), [Ok(None); 3]);
        assert_eq!(push(&mut queue, "a4", 0), Err("a4"));
        assert_eq!(push(&mut queue, "b1", 0), Ok(Some("a3")));
        assert_eq!(push(&mut queue, "b2", 0), Err("b2"));
        assert_eq!(order(&mut queue), ["a1", "b1", "a2"]);
    }
}
