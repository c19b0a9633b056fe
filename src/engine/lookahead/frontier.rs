//! The queue of a best-first search.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// Added to a priority for each level of depth, once a search only wants to reach any end.
pub const DIVE: f64 = 1e6;

struct Entry<T> {
    priority: f64,
    number: u32,
    item: T,
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.priority.total_cmp(&other.priority).then(other.number.cmp(&self.number))
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<T> Eq for Entry<T> {}

/// Ties go to what came first. The numbers of nodes cannot break them, since those follow the schedule.
pub struct Frontier<T> {
    heap: BinaryHeap<Entry<T>>,
    pushed: u32,
}

impl<T: Copy> Frontier<T> {
    pub const ENTRY_BYTES: usize = size_of::<Entry<T>>();

    pub fn with_capacity(entries: usize) -> Self {
        Self { heap: BinaryHeap::with_capacity(entries), pushed: 0 }
    }

    pub fn push(&mut self, priority: f64, item: T) {
        self.heap.push(Entry { priority, number: self.pushed, item });
        self.pushed += 1;
    }

    pub fn peek(&self) -> Option<T> {
        self.heap.peek().map(|entry| entry.item)
    }

    pub fn pop(&mut self) -> Option<(f64, T)> {
        self.heap.pop().map(|entry| (entry.priority, entry.item))
    }

    /// In an order that follows from the pushes and the pops.
    pub fn items(&self) -> impl Iterator<Item = T> {
        self.heap.iter().map(|entry| entry.item)
    }
}
