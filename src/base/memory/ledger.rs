//! The one account of the budget. Whatever input can make grow reserves here first.
//!
//! Two sums are kept under the limit. *Promised* bytes are spoken for, so a request that was admitted
//! can always finish. *Claimed* bytes are the part of the promises that is in use now. The rest is
//! spare: resident weights borrow it, and give it back before a claim returns.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Bytes;

/// Borrows memory that nothing has claimed.
pub trait SpareUser: Send + Sync {
    /// Returns once no more than [`Ledger::spare`] is held.
    fn fit_spare(&self);
}

/// A reservation that does not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "it needs {}, and {} of the {} memory budget is free",
    Bytes(*.wanted), Bytes(*.available), Bytes(*.limit)
)]
pub struct Shortfall {
    pub wanted: u64,
    pub available: u64,
    pub limit: u64,
}

#[derive(Default)]
struct Sums {
    promised: u64,
    claimed: u64,
    /// Wanted by callers that wait. Others leave it alone, or a busy engine would starve them.
    awaited: u64,
    /// Promised, but to be given up to waiters as soon as its holder can.
    yielding: u64,
}

pub struct Ledger {
    limit: u64,
    sums: Mutex<Sums>,
    released: Condvar,
    spare_user: Mutex<Option<Weak<dyn SpareUser>>>,
    waiter_alarm: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Ledger {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            sums: Mutex::default(),
            released: Condvar::new(),
            spare_user: Mutex::new(None),
            waiter_alarm: OnceLock::new(),
        })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn promised(&self) -> u64 {
        self.sums.lock().promised
    }

    /// What a new reservation could have now.
    pub fn available(&self) -> u64 {
        self.available_beside(0)
    }

    /// What reservations that hold `held` bytes could be resized to, leaving room for waiters.
    pub fn available_beside(&self, held: u64) -> u64 {
        let sums = self.sums.lock();
        (self.limit - sums.promised + held).saturating_sub(sums.awaited)
    }

    /// What is not in use now, promised or not.
    pub fn spare(&self) -> u64 {
        self.limit - self.sums.lock().claimed
    }

    pub fn lend_spare_to(&self, user: Weak<dyn SpareUser>) {
        *self.spare_user.lock() = Some(user);
    }

    /// Has `alarm` called whenever a caller begins to wait, to wake a holder that sleeps.
    pub fn announce_waiters(&self, alarm: impl Fn() + Send + Sync + 'static) {
        let _ = self.waiter_alarm.set(Box::new(alarm));
    }

    /// Whether callers wait for more than is free.
    pub fn has_waiters(&self) -> bool {
        let sums = self.sums.lock();
        sums.awaited > self.limit - sums.promised
    }

    /// Says how much the engine will hand to waiters when its pass ends, however long that takes.
    pub fn set_yielding(&self, bytes: u64) {
        self.sums.lock().yielding = bytes;
        self.released.notify_all();
    }

    /// A reservation of nothing, to be resized.
    pub fn empty(self: &Arc<Self>) -> Reservation {
        Reservation { ledger: Arc::clone(self), promised: 0, claimed: 0 }
    }

    /// Reserves bytes for use at once.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation, Shortfall> {
        let mut reservation = self.empty();
        reservation.resize(bytes)?;
        Ok(reservation)
    }

    /// Reserves bytes for later. They stay spare until [`Reservation::claim`].
    pub fn promise(self: &Arc<Self>, bytes: u64) -> Result<Reservation, Shortfall> {
        let mut reservation = self.empty();
        reservation.repromise(bytes)?;
        Ok(reservation)
    }

    /// As [`Ledger::reserve`], but waits briefly if there is no room at once. The engine gives up its
    /// caches only to one who waits.
    pub fn reserve_soon(self: &Arc<Self>, bytes: u64) -> Result<Reservation, Shortfall> {
        self.reserve(bytes).or_else(|_| self.reserve_within(bytes, Duration::from_secs(2)))
    }

    /// As [`Ledger::reserve`], but waits for others to release memory, ahead of those that do not wait.
    /// Any patience at all stretches to the end of a pass that will yield enough.
    pub fn reserve_within(
        self: &Arc<Self>,
        bytes: u64,
        patience: Duration,
    ) -> Result<Reservation, Shortfall> {
        let deadline = Instant::now() + patience;
        let mut sums = self.sums.lock();
        if bytes <= self.limit {
            sums.awaited += bytes;
            if let Some(alarm) = self.waiter_alarm.get()
                && sums.awaited > self.limit - sums.promised
            {
                MutexGuard::unlocked(&mut sums, alarm);
            }
            while bytes > self.limit - sums.promised
                && !self.released.wait_until(&mut sums, deadline).timed_out()
            {}
            let is_coming = |sums: &mut Sums| {
                let free = self.limit - sums.promised;
                !patience.is_zero() && bytes > free && bytes <= free + sums.yielding
            };
            self.released.wait_while(&mut sums, is_coming);
            sums.awaited -= bytes;
        }
        let available = self.limit - sums.promised;
        if bytes > available {
            return Err(Shortfall { wanted: bytes, available, limit: self.limit });
        }
        sums.promised += bytes;
        drop(sums);
        let mut reservation = Reservation { ledger: Arc::clone(self), promised: bytes, claimed: 0 };
        reservation.claim(bytes);
        Ok(reservation)
    }
}

/// A share of the budget, released on drop. Drop it after the memory that it stands for.
pub struct Reservation {
    ledger: Arc<Ledger>,
    promised: u64,
    claimed: u64,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.promised
    }

    /// The most that this could be resized to without keeping a waiter waiting.
    pub fn ceiling(&self) -> u64 {
        self.ledger.available_beside(self.promised)
    }

    /// Changes the size and claims all of it. Shrinking never fails.
    pub fn resize(&mut self, bytes: u64) -> Result<(), Shortfall> {
        self.repromise(bytes)?;
        self.claim(bytes);
        Ok(())
    }

    /// Takes over another reservation from the same ledger.
    pub fn absorb(&mut self, mut other: Self) {
        self.promised += std::mem::take(&mut other.promised);
        self.claimed += std::mem::take(&mut other.claimed);
    }

    /// Gives back whatever exceeds `bytes`.
    pub fn shrink(&mut self, bytes: u64) {
        let _ = self.repromise(bytes.min(self.promised));
    }

    /// Sets how much of the promise is in use. Call it before allocating.
    pub fn claim(&mut self, bytes: u64) {
        let bytes = bytes.min(self.promised);
        let grew = bytes > self.claimed;
        {
            let mut sums = self.ledger.sums.lock();
            sums.claimed = sums.claimed - self.claimed + bytes;
        }
        self.claimed = bytes;
        if grew {
            let user = self.ledger.spare_user.lock().as_ref().and_then(Weak::upgrade);
            if let Some(user) = user {
                user.fit_spare();
            }
        }
    }

    /// Changes the size, and claims no more than before. Shrinking never fails.
    pub fn repromise(&mut self, bytes: u64) -> Result<(), Shortfall> {
        self.claim(self.claimed.min(bytes));
        let ledger = &self.ledger;
        let mut sums = ledger.sums.lock();
        let others = sums.promised - self.promised;
        let available = (ledger.limit - others).saturating_sub(sums.awaited);
        if bytes > self.promised && bytes > available {
            return Err(Shortfall { wanted: bytes, available, limit: ledger.limit });
        }
        sums.promised = others + bytes;
        if bytes < self.promised {
            ledger.released.notify_all();
        }
        self.promised = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    struct Borrower(Arc<Ledger>, AtomicU64);

    impl SpareUser for Borrower {
        fn fit_spare(&self) {
            self.1.fetch_min(self.0.spare(), Relaxed);
        }
    }

    #[test]
    fn promises_stay_spare_until_claimed() {
        let ledger = Ledger::new(100);
        let borrower = Arc::new(Borrower(ledger.clone(), AtomicU64::new(100)));
        ledger.lend_spare_to(Arc::downgrade(&borrower) as _);
        let mut promise = ledger.promise(70).unwrap();
        assert_eq!(borrower.1.load(Relaxed), 100);
        assert_eq!(
            ledger.reserve(31).err(),
            Some(Shortfall { wanted: 31, available: 30, limit: 100 })
        );
        promise.claim(40);
        assert_eq!(borrower.1.load(Relaxed), 60);
        drop(promise);
        assert_eq!((ledger.available(), ledger.spare()), (100, 100));
    }

    #[test]
    fn a_waiter_goes_before_those_that_do_not_wait() {
        let ledger = Ledger::new(100);
        let mut held = ledger.reserve(80).unwrap();
        std::thread::scope(|scope| {
            ledger.set_yielding(30);
            assert!(ledger.reserve_within(51, Duration::from_nanos(1)).is_err());
            let waiter = scope.spawn(|| ledger.reserve_within(50, Duration::from_nanos(1)));
            while held.ceiling() != 50 {
                std::thread::yield_now();
            }
            assert!(ledger.reserve(10).is_err());
            held.resize(50).unwrap();
            assert_eq!(waiter.join().unwrap().unwrap().bytes(), 50);
        });
    }
}
