//! Where a new connection waits until it has memory, or until it can be told why it has none.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::capacity::CONNECTION_BYTES;
use super::state::State;
use super::wire::Wire;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Reservation;

/// Connections in the lobby, at about 1.5 KiB each. The server's fixed memory covers them.
const LOBBY_SLOTS: usize = 1024;
/// Those of them that may wait for a pass to end. The others leave the way open for health checks.
const PATIENT_SLOTS: usize = 896;
/// Connections that are being refused. The server's fixed memory covers their buffers.
pub const REFUSAL_SLOTS: usize = 32;
const FIRST_BYTE_WITHIN: Duration = Duration::from_secs(5);

pub enum Admission {
    Served { _slot: OwnedSemaphorePermit, _memory: Reservation },
    Refused { _slot: Option<OwnedSemaphorePermit>, refusal: ApiError },
}

pub struct Lobby {
    state: Arc<State>,
    present: Arc<Semaphore>,
    patient: Semaphore,
    refusing: Arc<Semaphore>,
}

impl Lobby {
    pub fn new(state: &Arc<State>) -> Self {
        Self {
            state: Arc::clone(state),
            present: Arc::new(Semaphore::new(LOBBY_SLOTS)),
            patient: Semaphore::new(PATIENT_SLOTS),
            refusing: Arc::new(Semaphore::new(REFUSAL_SLOTS)),
        }
    }

    /// Waits until there is room for one more.
    pub async fn enter(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.present).acquire_owned().await.ok()
    }

    pub async fn admit(&self, wire: &mut Wire, is_http: bool) -> Admission {
        match self.reserve(wire, is_http).await {
            Ok((_slot, _memory)) => Admission::Served { _slot, _memory },
            Err(refusal) => {
                let _slot = Arc::clone(&self.refusing).acquire_owned().await.ok();
                Admission::Refused { _slot, refusal }
            }
        }
    }

    async fn reserve(
        &self,
        wire: &mut Wire,
        is_http: bool,
    ) -> Result<(OwnedSemaphorePermit, Reservation), ApiError> {
        const WHAT: &str = "the connection";
        let State { connections, allowance, settings, .. } = &*self.state;
        let slot = connections.take().map_err(|most| {
            Kind::Busy.error(match settings.max_connections == Some(most) {
                true => format!("server.max_connections is {most}, and that many are open"),
                false => format!(
                    "{most} connections are open, which is all that --memory and the limit on \
                     open files allow"
                ),
            })
        })?;
        let refusal = match allowance.reserve_now(CONNECTION_BYTES, WHAT).await {
            Ok(memory) => return Ok((slot, memory)),
            Err(refusal) => refusal,
        };
        // Only a POST is known not to be a health check, which must not wait for a pass to end.
        let Some(_patient) = self.patient.try_acquire().ok().filter(|_| is_http) else {
            return Err(refusal);
        };
        match timeout(FIRST_BYTE_WITHIN, wire.peek()).await {
            Ok(Some(b'P')) => Ok((slot, allowance.reserve(CONNECTION_BYTES, WHAT).await?)),
            _ => Err(refusal),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;
    use crate::access::Access;
    use crate::capacity::Capacity;
    use queuellm_base::memory::{Ledger, MIB};
    use queuellm_config::Settings;

    #[tokio::test]
    async fn a_post_waits_for_the_pass_that_frees_memory_and_a_health_check_does_not() {
        let (settings, engine) = (Settings::default(), Ledger::new(MIB));
        let (access, capacity) = (Access::new(&settings.server), Capacity::of(&settings, 0, 1024));
        let state = Arc::new(State::new(settings.server, access.unwrap(), capacity));
        let (lobby, cache) = (Lobby::new(&state), engine.reserve(MIB).unwrap());
        state.allowance.extend_into(&engine);
        engine.set_yielding(MIB);
        let mut pool = Vec::new();
        while let Ok(part) = state.allowance.reserve_now(CONNECTION_BYTES, "a test").await {
            pool.push(part);
        }
        let admit = async |method: &str| {
            let (mut client, socket) = UnixStream::pair().unwrap();
            client.write_all(method.as_bytes()).await.unwrap();
            client.shutdown().await.unwrap();
            let (mut wire, mut read) = (Wire::new(Box::new(socket)), String::new());
            let admitting = lobby.admit(&mut wire, true);
            assert!(size_of_val(&admitting) < 768, "{}", size_of_val(&admitting));
            let admission = admitting.await;
            wire.read_to_string(&mut read).await.unwrap();
            assert_eq!(read, method);
            matches!(admission, Admission::Served { .. })
        };
        let check_health_and_end_pass = async {
            assert!(!admit("GET").await);
            while !engine.has_waiters() {
                tokio::task::yield_now().await;
            }
            drop(cache);
        };
        assert!(tokio::join!(admit("POST"), check_health_and_end_pass).0);
    }
}
