//! The account of one translation, and the containers that charge it before they grow.
//!
//! Whatever a schema can make grow lives in a [`List`] or a [`Table`], or holds a [`Charge`]. So the
//! translation stops before it allocates beyond its reservation, whatever the schema multiplies out to.

use std::borrow::Borrow;
use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use queuellm_base::memory::{Bytes, KIB, MIB, Reservation, Shortfall};

pub const MAX_BYTES: u64 = 128 * MIB;
const MAX_STEPS: u64 = 100_000_000;
/// For what has a fixed bound: the stack, a message, the digits of a number.
const FIXED_BYTES: u64 = 256 * KIB;
/// The allocator's header, and the box of a list that is shared.
const BLOCK_BYTES: usize = 80;

/// Why a translation ended early.
#[derive(Debug)]
pub enum Stop {
    /// What is wrong, and at which byte of the source.
    Fault(u32, String),
    Memory(Shortfall),
}

pub type Result<T> = std::result::Result<T, Stop>;

pub fn refuse<T>(at: u32, cause: impl Into<String>) -> Result<T> {
    Err(Stop::Fault(at, cause.into()))
}

struct Account {
    reservation: RefCell<Reservation>,
    used: Cell<u64>,
    steps: Cell<u64>,
    /// What is being translated, to be named if a limit is met.
    subject: Cell<(u32, &'static str)>,
}

#[derive(Clone)]
pub struct Meter(Rc<Account>);

impl Meter {
    pub fn new(reservation: Reservation) -> Self {
        Self(Rc::new(Account {
            reservation: RefCell::new(reservation),
            used: Cell::new(FIXED_BYTES),
            steps: Cell::new(0),
            subject: Cell::new((0, "the schema")),
        }))
    }

    /// Moves the reservation, which has only ever grown, into `other`.
    pub fn hand_over(&self, other: &mut Reservation) {
        std::mem::swap(&mut *self.0.reservation.borrow_mut(), other);
    }

    pub fn turn_to(&self, at: u32, subject: &'static str) {
        self.0.subject.set((at, subject));
    }

    pub fn beyond<T>(&self, limit: impl std::fmt::Display) -> Result<T> {
        let (at, subject) = self.0.subject.get();
        refuse(at, format!("{subject} is too complex: compiling passes the limit of {limit}"))
    }

    pub fn work(&self, steps: usize) -> Result<()> {
        self.0.steps.set(self.0.steps.get() + steps as u64);
        if self.0.steps.get() > MAX_STEPS {
            return self.beyond(format_args!("{} million steps", MAX_STEPS / 1_000_000));
        }
        Ok(())
    }

    /// Charges for memory that stays until the translation ends.
    pub fn keep(&self, bytes: usize) -> Result<()> {
        let used = self.0.used.get().saturating_add(bytes as u64);
        if used > MAX_BYTES {
            return self.beyond(Bytes(MAX_BYTES));
        }
        let mut reservation = self.0.reservation.borrow_mut();
        if used > reservation.bytes() {
            // In steps, since a caller that finds too little free starts again for each.
            let step = (used.next_power_of_two() / 4).max(MIB);
            reservation.resize(used.next_multiple_of(step)).map_err(Stop::Memory)?;
        }
        self.0.used.set(used);
        Ok(())
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        self.keep(bytes)?;
        Ok(Charge { meter: self.clone(), bytes })
    }

    fn nothing(&self) -> Charge {
        Charge { meter: self.clone(), bytes: 0 }
    }

    pub fn list<T>(&self) -> List<T> {
        List { items: Vec::new(), charge: self.nothing() }
    }

    pub fn collect<T>(&self, items: impl IntoIterator<Item = T>) -> Result<List<T>> {
        let mut list = self.list();
        list.extend(items)?;
        Ok(list)
    }

    pub fn filled<T: Clone>(&self, item: T, count: usize) -> Result<List<T>> {
        self.collect(std::iter::repeat_n(item, count))
    }

    pub fn table<K, V>(&self) -> Table<K, V> {
        Table { map: FxHashMap::default(), charge: self.nothing() }
    }
}

/// Bytes that are given back on drop.
pub struct Charge {
    meter: Meter,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let used = &self.meter.0.used;
        used.set(used.get() - self.bytes as u64);
    }
}

pub struct List<T> {
    items: Vec<T>,
    charge: Charge,
}

impl<T> List<T> {
    /// The old block stays charged until the new one is filled from it.
    fn make_room(&mut self, more: usize) -> Result<()> {
        let (len, capacity) = (self.items.len(), self.items.capacity());
        if len + more > capacity {
            let capacity = (len + more).max(capacity + capacity / 2 + 2);
            let charge = self.charge.meter.charge(capacity * size_of::<T>() + BLOCK_BYTES)?;
            self.items.reserve_exact(capacity - len);
            self.charge = charge;
        }
        Ok(())
    }

    /// Returns the item's index.
    pub fn push(&mut self, item: T) -> Result<u32> {
        self.charge.meter.work(1)?;
        self.make_room(1)?;
        self.items.push(item);
        Ok(self.items.len() as u32 - 1)
    }

    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) -> Result<()> {
        let mut items = items.into_iter();
        self.make_room(items.size_hint().0)?;
        items.try_for_each(|item| self.push(item).map(drop))
    }

    pub fn pop(&mut self) -> Option<T> {
        self.items.pop()
    }

    pub fn truncate(&mut self, len: usize) {
        self.items.truncate(len);
    }

    pub fn dedup_by(&mut self, same: impl FnMut(&mut T, &mut T) -> bool) {
        self.items.dedup_by(same);
    }

    pub fn into_set(mut self) -> Self
    where
        T: Ord,
    {
        self.items.sort_unstable();
        self.items.dedup();
        self
    }

    pub fn share(mut self) -> Result<Shared<T>> {
        self.make_room(usize::from(self.items.is_empty()))?;
        Ok(Shared(Rc::new(self)))
    }

    /// A vector of exactly this size, which stays charged.
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        self.charge.meter.keep(size_of_val(&self.items[..]) + BLOCK_BYTES)?;
        self.items.shrink_to_fit();
        Ok(self.items)
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T> DerefMut for List<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items
    }
}

/// A finished list that is cheap to clone, and can be a key.
pub struct Shared<T>(Rc<List<T>>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}

impl<T> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> Borrow<[T]> for Shared<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T: Hash> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self[..].hash(state);
    }
}

impl<T: PartialEq> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl<T: Eq> Eq for Shared<T> {}

pub struct Table<K, V> {
    map: FxHashMap<K, V>,
    charge: Charge,
}

impl<K: Hash + Eq, V> Table<K, V> {
    /// Whether the key is new.
    pub fn insert(&mut self, key: K, value: V) -> Result<bool> {
        self.charge.meter.work(1)?;
        if self.map.len() == self.map.capacity() {
            // The buckets are a power of two, at most seven eighths full, with a byte of control each.
            let buckets = (2 * self.map.len()).next_power_of_two().max(8);
            let bytes = buckets * (size_of::<(K, V)>() + 1) + BLOCK_BYTES;
            let charge = self.charge.meter.charge(bytes)?;
            self.map.reserve(buckets / 8 * 7 - self.map.len());
            self.charge = charge;
        }
        Ok(self.map.insert(key, value).is_none())
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = FxHashMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

/// Numbers keys in the order that they first come.
pub struct Numbering<K> {
    pub keys: List<K>,
    numbers: Table<K, u32>,
}

impl<K: Clone + Hash + Eq> Numbering<K> {
    pub fn new(meter: &Meter) -> Self {
        Self { keys: meter.list(), numbers: meter.table() }
    }

    pub fn number(&mut self, key: K) -> Result<u32> {
        if let Some(&number) = self.numbers.get(&key) {
            return Ok(number);
        }
        self.numbers.insert(key.clone(), self.keys.len() as u32)?;
        self.keys.push(key)
    }
}
