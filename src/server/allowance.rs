//! The server's share of the memory budget.
//!
//! Connections and calls draw on a small pool of the server's own, and on the engine's ledger when
//! that runs low. The pool serves Health before there is an engine, and when the engine is full.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tonic::Status;

use super::state::starting;
use super::workers::Workers;
use crate::memory::{KIB, Ledger, MIB, Reservation};

/// Taken from the budget at start: the pool, and the runtime's threads and tables.
pub const FIXED_BYTES: u64 = 18 * MIB;
/// Enough for 200 clients with a call each, however full the engine is.
const POOL_BYTES: u64 = 16 * MIB;
/// The end of the pool is used only when the engine has nothing to give.
const LAST_RESORT_BYTES: u64 = 2 * MIB;
/// Larger reservations never come from the pool.
pub const SMALL_BYTES: u64 = 256 * KIB;
/// How long a large reservation waits for memory to be released.
const PATIENCE: Duration = Duration::from_secs(5);
/// A waiter keeps new requests out, so one that wants more than a quarter of the budget never waits.
const MOST_AWAITED_SHARE: u64 = 4;

pub struct Allowance {
    pool: Arc<Ledger>,
    engine: OnceLock<Arc<Ledger>>,
    /// Kept apart, so that a small reservation never waits behind a large one.
    small: Workers,
    large: Workers,
}

impl Allowance {
    pub fn new() -> Self {
        Self {
            pool: Ledger::new(POOL_BYTES),
            engine: OnceLock::new(),
            small: Workers::new(1),
            large: Workers::new(2),
        }
    }

    pub fn extend_into(&self, ledger: &Arc<Ledger>) {
        self.engine.get_or_init(|| Arc::clone(ledger));
    }

    /// `what` names the thing that needs the memory, for the refusal.
    pub async fn reserve(&self, bytes: u64, what: &str) -> Result<Reservation, Status> {
        let reservation = if bytes == 0 {
            Ok(self.pool.empty())
        } else if bytes > SMALL_BYTES {
            self.borrow(bytes, PATIENCE, &self.large).await
        } else if self.pool.available() >= bytes + LAST_RESORT_BYTES
            && let Ok(reservation) = self.pool.reserve(bytes)
        {
            Ok(reservation)
        } else {
            let borrowed = self.borrow(bytes, Duration::ZERO, &self.small).await;
            borrowed.or_else(|refusal| self.pool.reserve(bytes).map_err(|_| refusal))
        };
        reservation.map_err(|refusal| {
            Status::new(refusal.code(), format!("no memory for {what}: {}", refusal.message()))
        })
    }

    /// Reserves on another thread, since the engine may have to unpin weights first.
    async fn borrow(
        &self,
        bytes: u64,
        patience: Duration,
        workers: &Workers,
    ) -> Result<Reservation, Status> {
        let ledger = self.engine.get().cloned().ok_or_else(starting)?;
        let is_modest = bytes <= ledger.limit() / MOST_AWAITED_SHARE;
        let deadline = Instant::now() + if is_modest { patience } else { Duration::ZERO };
        let reserve = move || {
            ledger.reserve_within(bytes, deadline.saturating_duration_since(Instant::now()))
        };
        let reserved = workers.run(reserve).await?;
        reserved.map_err(|shortfall| Status::resource_exhausted(shortfall.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn the_end_of_the_pool_is_kept_for_when_the_engine_is_full() {
        let (allowance, engine) = (Allowance::new(), Ledger::new(MIB));
        allowance.extend_into(&engine);
        let mut held = Vec::new();
        let refusal = loop {
            match allowance.reserve(SMALL_BYTES, "a call").await {
                Ok(reservation) => held.push(reservation),
                Err(refusal) => break refusal,
            }
            assert!(allowance.pool.available() >= LAST_RESORT_BYTES || engine.available() == 0);
        };
        assert_eq!(held.len() as u64 * SMALL_BYTES, POOL_BYTES + MIB);
        assert_eq!(refusal.code(), Code::ResourceExhausted);
        assert!(refusal.message().starts_with("no memory for a call: it needs 256KiB"));
        held.clear();
        assert_eq!((allowance.pool.available(), engine.available()), (POOL_BYTES, MIB));
    }
}
