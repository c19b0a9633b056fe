//! The waiting line: callers take turns, and priority orders each caller's own requests.
//!
//! This is self-clocked fair queueing. A turn costs its caller virtual time, less at a high priority
//! but never nothing, so no flood at any priority shuts another caller out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub const PRIORITIES: std::ops::RangeInclusive<i32> = -100..=100;
/// The virtual time of a turn at the default priority.
const TURN_TICKS: f64 = 65_536.0;
/// Places are counted anew once this share of the entries has come or gone. Every waiting request
/// asks for its place every few seconds, and counting for each would take quadratic time.
const RECOUNT_SHARE: usize = 64;

pub struct Claim {
    pub caller: String,
    pub priority: i32,
}

/// The queue is full once it has reached any limit.
#[derive(Debug, Clone, Copy)]
pub struct QueueLimits {
    pub depth: usize,
    /// Requests that wait and run, together. It never makes the queue shorter than `least_depth`.
    pub requests: usize,
    pub least_depth: usize,
    pub bytes: u64,
    /// What a front end holds for each entry, beyond `bytes`.
    pub client_bytes: u64,
}

/// Entries are served in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    end: u64,
    priority: Reverse<i32>,
    id: u64,
}

/// The highest priority gets four turns to the default's one.
fn ticks(Reverse(priority): Reverse<i32>) -> u64 {
    (TURN_TICKS * 4f64.powf(-f64::from(priority) / f64::from(*PRIORITIES.end()))).round() as u64
}

/// One caller's entries.
struct Line {
    /// The virtual time at which this caller's last turn ended.
    clock: u64,
    len: usize,
    /// Oldest first at each priority.
    ids: BTreeMap<Reverse<i32>, VecDeque<u64>>,
}

impl Line {
    fn turns(&self) -> impl Iterator<Item = Turn> {
        let entries = self.ids.iter().flat_map(|(&priority, ids)| {
            let ticks = ticks(priority);
            ids.iter().map(move |&id| (priority, id, ticks))
        });
        entries.scan(self.clock, |end, (priority, id, ticks)| {
            *end += ticks;
            Some(Turn { end: *end, priority, id })
        })
    }

    fn turn_of(&self, priority: Reverse<i32>, id: u64) -> Turn {
        let turns = self.ids.range(..=priority).map(|(&priority_of_ids, ids)| {
            let is_own = priority_of_ids == priority;
            let count = if is_own { ids.partition_point(|&other| other <= id) } else { ids.len() };
            count as u64 * ticks(priority_of_ids)
        });
        Turn { end: self.clock + turns.sum::<u64>(), priority, id }
    }

    fn remove(&mut self, priority: Reverse<i32>, id: u64) {
        let Some(ids) = self.ids.get_mut(&priority) else { return };
        ids.remove(ids.partition_point(|&other| other < id));
        if ids.is_empty() {
            self.ids.remove(&priority);
        }
        self.len -= 1;
    }
}

struct Queued<T> {
    caller: Arc<str>,
    priority: Reverse<i32>,
    bytes: u64,
    /// Boxed, since a B-tree's nodes may be half empty.
    entry: Box<T>,
}

pub struct Queue<T> {
    pub limits: QueueLimits,
    /// The requests that have left the queue and not ended.
    pub running: usize,
    /// A caller is still queueing a burst, which an idle engine waits for.
    pub is_held: bool,
    entries: BTreeMap<u64, Queued<T>>,
    bytes: u64,
    lines: BTreeMap<Arc<str>, Line>,
    /// Each line's first turn, and each line by its length.
    heads: BTreeSet<Turn>,
    lengths: BTreeSet<(usize, Arc<str>)>,
    /// Every turn in order, as it was `changes` ago.
    order: Vec<Turn>,
    changes: usize,
    clock: u64,
    pushed: u64,
}

impl<T> Queue<T> {
    pub fn new(depth: usize) -> Self {
        Self {
            limits: QueueLimits {
                depth,
                requests: usize::MAX,
                least_depth: 0,
                bytes: u64::MAX,
                client_bytes: 0,
            },
            running: 0,
            is_held: false,
            entries: BTreeMap::new(),
            bytes: 0,
            lines: BTreeMap::new(),
            heads: BTreeSet::new(),
            lengths: BTreeSet::new(),
            order: Vec::new(),
            changes: 0,
            clock: 0,
            pushed: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        let QueueLimits { depth, requests, least_depth, bytes, .. } = self.limits;
        let beside_running = requests.saturating_sub(self.running).max(least_depth);
        self.len() >= depth.min(beside_running) || self.bytes >= bytes
    }

    /// The id that the next entry will have.
    pub fn next_id(&self) -> u64 {
        self.pushed
    }

    /// Adds an entry that holds `bytes` of memory. A full queue makes room at the cost of a caller
    /// with clearly more entries, and returns the one displaced; if there is none, it hands the new
    /// entry back.
    pub fn push(&mut self, claim: Claim, bytes: u64, entry: T) -> Result<Option<T>, T> {
        let (id, priority, caller) = (self.pushed, Reverse(claim.priority), claim.caller.into());
        self.pushed += 1;
        let mut displaced = None;
        if self.is_full() {
            let own = self.lines.get(&caller).map_or(0, |line| line.len);
            let longest = self.lengths.last().filter(|(len, _)| *len > own + 1);
            match longest.and_then(|(_, name)| self.lines[name].ids.values().next_back()?.back()) {
                Some(&last) => displaced = self.remove(last),
                None => return Err(entry),
            }
        }
        self.change_line(&caller, |line| {
            line.ids.entry(priority).or_default().push_back(id);
            line.len += 1;
        });
        self.bytes += bytes;
        self.entries.insert(id, Queued { caller, priority, bytes, entry: Box::new(entry) });
        Ok(displaced)
    }

    /// The id of the entry whose turn it is, and the entry.
    pub fn front(&self) -> Option<(u64, &T)> {
        self.heads.first().map(|turn| (turn.id, &*self.entries[&turn.id].entry))
    }

    /// Removes an entry, and charges its caller for the turn.
    pub fn serve(&mut self, id: u64) -> Option<T> {
        let end = self.turn_of(id)?.end;
        self.clock = self.clock.max(end);
        self.take(id, Some(end))
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.take(id, None)
    }

    /// Removes the newest entries but for the first in line, until that has freed `bytes`. If all
    /// of them together hold less, it removes none.
    pub fn shed(&mut self, bytes: u64) -> Vec<T> {
        let first = self.front().map(|(id, _)| id);
        let others = self.entries.iter().rev().filter(|(id, _)| Some(**id) != first);
        let (mut ids, mut freed) = (Vec::new(), 0);
        for (&id, queued) in others {
            if freed < bytes {
                freed += queued.bytes + self.limits.client_bytes;
                ids.push(id);
            }
        }
        ids.into_iter().filter(|_| freed >= bytes).filter_map(|id| self.remove(id)).collect()
    }

    /// How many entries come before this one: exactly in a short queue, and nearly in a long one.
    pub fn place(&mut self, id: u64) -> Option<usize> {
        let (own, first) = (self.turn_of(id)?, *self.heads.first()?);
        if self.order.is_empty() {
            self.order.reserve_exact(self.len());
            self.order.extend(self.lines.values().flat_map(Line::turns));
            self.order.sort_unstable();
            self.changes = 0;
        }
        let before = |turn| self.order.partition_point(|other| *other < turn);
        Some(before(own) - before(first))
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        let emptied = Self { limits: self.limits, pushed: self.pushed, ..Self::new(0) };
        std::mem::replace(self, emptied).entries.into_values().map(|queued| *queued.entry)
    }

    fn turn_of(&self, id: u64) -> Option<Turn> {
        let Queued { caller, priority, .. } = self.entries.get(&id)?;
        Some(self.lines[caller].turn_of(*priority, id))
    }

    fn take(&mut self, id: u64, clock: Option<u64>) -> Option<T> {
        let Queued { caller, priority, bytes, entry } = self.entries.remove(&id)?;
        self.bytes -= bytes;
        self.change_line(&caller, |line| {
            line.clock = clock.unwrap_or(line.clock);
            line.remove(priority, id);
        });
        Some(*entry)
    }

    /// Keeps `heads`, `lengths` and `order` in step with a change to a caller's line.
    fn change_line(&mut self, caller: &Arc<str>, change: impl FnOnce(&mut Line)) {
        let new_line = Line { clock: self.clock, len: 0, ids: BTreeMap::new() };
        let mut line = self.lines.remove(caller).unwrap_or(new_line);
        if let Some(head) = line.turns().next() {
            self.heads.remove(&head);
            self.lengths.remove(&(line.len, Arc::clone(caller)));
        }
        change(&mut line);
        let head = line.turns().next();
        if let Some(head) = head {
            self.heads.insert(head);
            self.lengths.insert((line.len, Arc::clone(caller)));
            self.lines.insert(Arc::clone(caller), line);
        }
        self.changes += 1;
        if self.changes > self.len() / RECOUNT_SHARE {
            self.order = Vec::new();
        }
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
        queue.push(Claim { caller: name[..1].to_owned(), priority }, 1, name)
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

    #[test]
    fn a_queue_is_full_once_its_entries_hold_its_memory() {
        let mut queue = Queue::new(99);
        queue.limits.bytes = 2;
        assert_eq!(["a1", "a2"].map(|name| push(&mut queue, name, 0)), [Ok(None); 2]);
        assert_eq!(push(&mut queue, "a3", 0), Err("a3"));
        assert_eq!(push(&mut queue, "b1", 0), Ok(Some("a2")));
        queue.remove(0);
        assert_eq!(push(&mut queue, "a4", 0), Ok(None));
    }

    #[test]
    fn running_requests_shorten_the_queue_down_to_its_least_depth() {
        let mut queue = Queue::new(99);
        (queue.limits.requests, queue.limits.least_depth) = (10, 2);
        for (running, depth) in [(50, 2), (7, 3), (0, 10)] {
            queue.running = running;
            while push(&mut queue, "a", 0).is_ok() {}
            assert_eq!(queue.len(), depth);
        }
    }

    #[test]
    fn the_newest_entries_make_room_for_the_first_only_if_they_can() {
        let mut queue = Queue::new(99);
        queue.limits.client_bytes = 2;
        for (name, priority) in [("a1", 0), ("a2", 0), ("b1", 0), ("c1", 9)] {
            push(&mut queue, name, priority).unwrap();
        }
        assert_eq!((queue.shed(10), queue.shed(0)), (vec![], vec![]));
        assert_eq!(queue.shed(4), ["b1", "a2"]);
        assert_eq!(order(&mut queue), ["c1", "a1"]);
    }

    /// Quadratic work on so many entries would take hours.
    #[test]
    fn places_foretell_the_order_of_service_among_many_entries_and_callers() {
        for (count, callers) in [(60, 7), (30_000, 1), (30_000, 20_000)] {
            let random = |id: u64, salt: u64| (id + salt).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
            let mut queue = Queue::new(usize::MAX);
            for id in 0..count {
                let caller = (random(id, 1) % callers).to_string();
                let priority = (random(id * id, 2) % 5) as i32 * 50 - 100;
                queue.push(Claim { caller, priority }, 0, id).unwrap();
                assert!(queue.place(id).unwrap() <= queue.len());
            }
            (0..count).step_by(7).for_each(|id| assert_eq!(queue.remove(id), Some(id)));
            let places = Vec::from_iter((0..count).map(|id| queue.place(id)));
            let slack = queue.len() / RECOUNT_SHARE;
            for place in 0..queue.len() {
                let id = queue.front().unwrap().0;
                assert_eq!((queue.place(id), queue.serve(id)), (Some(0), Some(id)));
                assert!(places[id as usize].unwrap().abs_diff(place) <= 2 * slack);
            }
            assert!(queue.lines.is_empty() && queue.heads.is_empty() && queue.lengths.is_empty());
        }
    }
}
