//! The server's share of the memory budget.
//!
//! Connections and calls draw on a small pool of the server's own, and on the engine's ledger when
//! that runs low. A reserve beside the pool serves Health when both are full.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::state::starting;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::{KIB, Ledger, MIB, Reservation};
use queuellm_jobs::Workers;

/// Taken from the budget at start: the pool, the reserve for Health, 3 MiB for connections that
/// have no memory of their own, and the runtime's threads and tables.
pub const FIXED_BYTES: u64 = 18 * MIB;
/// Enough for 160 clients with a call each, however full the engine is.
pub const POOL_BYTES: u64 = 12 * MIB + 512 * KIB;
const HEALTH_BYTES: u64 = 512 * KIB;
/// Larger reservations never come from the pool.
pub const SMALL_BYTES: u64 = 256 * KIB;
/// How long a reservation waits for memory to be released.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// However long it has queued, it still waits for memory that the end of this pass will free.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// A waiter keeps new requests out, so one that wants more than a quarter of the budget never waits.
const MOST_AWAITED_SHARE: u64 = 4;

pub struct ServerMemory {
    pool: Arc<Ledger>,
    health: Arc<Ledger>,
    engine: OnceLock<Arc<Ledger>>,
    /// Three queues, so that a reservation never waits behind a larger one, or one that may wait longer.
    immediate: Workers,
    small: Workers,
    large: Workers,
}

impl ServerMemory {
    pub fn new() -> Self {
        Self {
            pool: Ledger::new(POOL_BYTES),
            health: Ledger::new(HEALTH_BYTES),
            engine: OnceLock::new(),
            immediate: Workers::new(1),
            small: Workers::new(1),
            large: Workers::new(2),
        }
    }

    pub fn extend_into(&self, ledger: &Arc<Ledger>) {
        self.engine.get_or_init(|| Arc::clone(ledger));
    }

    /// Waits for memory if it must. `what` names the thing that needs the memory, for the refusal.
    pub async fn reserve(&self, bytes: u64, what: &str) -> Result<Reservation, ApiError> {
        if bytes > SMALL_BYTES {
            return self.borrow(bytes, LONGEST_WAIT, &self.large).await.map_err(lacking(what));
        }
        if let Ok(reservation) = self.reserve_now(bytes, what).await {
            return Ok(reservation);
        }
        let borrowed = self.borrow(bytes, LONGEST_WAIT, &self.small).await;
        borrowed.or_else(|refusal| self.pool.reserve(bytes).map_err(|_| lacking(what)(refusal)))
    }

    /// For something small whose waiting would itself take memory that nothing has reserved.
    pub async fn reserve_now(&self, bytes: u64, what: &str) -> Result<Reservation, ApiError> {
        match self.pool.reserve(bytes) {
            Ok(reservation) => Ok(reservation),
            Err(_) => {
                self.borrow(bytes, Duration::ZERO, &self.immediate).await.map_err(lacking(what))
            }
        }
    }

    pub fn reserve_for_health(&self, bytes: u64) -> Option<Reservation> {
        self.health.reserve(bytes).ok()
    }

    /// Reserves on another thread, since the engine may have to evict resident weights first.
    async fn borrow(
        &self,
        bytes: u64,
        max_wait: Duration,
        workers: &Workers,
    ) -> Result<Reservation, ApiError> {
        let ledger = self.engine.get().cloned().ok_or_else(starting)?;
        let is_modest = bytes <= ledger.limit() / MOST_AWAITED_SHARE;
        let deadline = (is_modest && !max_wait.is_zero()).then(|| Instant::now() + max_wait);
        let reserve = move || {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            ledger
                .reserve_within(bytes, left.map_or(Duration::ZERO, |left| left.max(SHORTEST_WAIT)))
        };
        let reserved = workers.run(reserve).await?;
        reserved.map_err(|shortfall| Kind::Busy.error(shortfall.to_string()))
    }
}

fn lacking(what: &str) -> impl Fn(ApiError) -> ApiError {
    move |refusal| refusal.kind.error(format_args!("no memory for {what}: {refusal}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reserve_is_left_for_health_when_the_pool_and_the_engine_are_full() {
        let (server_memory, engine) = (ServerMemory::new(), Ledger::new(MIB));
        server_memory.extend_into(&engine);
        let mut held = Vec::new();
        let refusal = loop {
            match server_memory.reserve_now(SMALL_BYTES, "a call").await {
                Ok(reservation) => held.push(reservation),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(held.len() as u64 * SMALL_BYTES, POOL_BYTES + MIB);
        assert_eq!(refusal.kind, Kind::Busy);
        assert!(refusal.message.starts_with("no memory for a call: it needs 256KiB"));
        assert!(server_memory.reserve_for_health(SMALL_BYTES).is_some());
        held.clear();
        assert_eq!((server_memory.pool.available(), engine.available()), (POOL_BYTES, MIB));
    }

    #[tokio::test]
    async fn a_small_reservation_waits_for_what_the_engine_gives_up() {
        let (server_memory, engine) = (ServerMemory::new(), Ledger::new(MIB));
        server_memory.extend_into(&engine);
        let (_pool, cache) = (server_memory.pool.reserve(POOL_BYTES), engine.reserve(MIB).unwrap());
        engine.set_yielding(MIB);
        assert!(server_memory.reserve_now(KIB, "a call").await.is_err());
        let (alarm, mut waiting) = tokio::sync::mpsc::unbounded_channel();
        engine.announce_waiters(move || _ = alarm.send(()));
        let end_pass = async {
            // The first to ask does not wait.
            waiting.recv().await;
            waiting.recv().await;
            drop(cache);
        };
        let (reserved, ()) = tokio::join!(server_memory.reserve(KIB, "a call"), end_pass);
        assert_eq!(reserved.unwrap().bytes(), KIB);
    }
}
