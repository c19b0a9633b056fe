//! Where a new connection waits until it has memory, or until it can be told why it has none.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::capacity::CONNECTION_BYTES;
use super::socket::ServerSocket;
use super::state::State;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Reservation;

/// Connections that wait for admission, at about 1.5 KiB each. The server's fixed memory covers them.
const QUEUE_SLOTS: usize = 1024;
/// Those of them that may wait for a pass to end. The others leave the way open for health checks.
const LONG_WAIT_SLOTS: usize = 896;
/// Connections that are being refused. The server's fixed memory covers their buffers.
pub const REFUSAL_SLOTS: usize = 32;
const FIRST_BYTE_WITHIN: Duration = Duration::from_secs(5);

pub enum Admission {
    Served { _slot: OwnedSemaphorePermit, _memory: Reservation },
    Refused { _slot: Option<OwnedSemaphorePermit>, refusal: ApiError },
}

pub struct AdmissionQueue {
    state: Arc<State>,
    present: Arc<Semaphore>,
    long_waits: Semaphore,
    refusing: Arc<Semaphore>,
}

impl AdmissionQueue {
    pub fn new(state: &Arc<State>) -> Self {
        Self {
            state: Arc::clone(state),
            present: Arc::new(Semaphore::new(QUEUE_SLOTS)),
            long_waits: Semaphore::new(LONG_WAIT_SLOTS),
            refusing: Arc::new(Semaphore::new(REFUSAL_SLOTS)),
        }
    }

    /// Waits until the queue can take one more connection.
    pub async fn enter(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.present).acquire_owned().await.ok()
    }

    pub async fn admit(&self, socket: &mut ServerSocket, is_http: bool) -> Admission {
        match self.reserve(socket, is_http).await {
            Ok((_slot, _memory)) => Admission::Served { _slot, _memory },
            Err(refusal) => {
                let _slot = Arc::clone(&self.refusing).acquire_owned().await.ok();
                Admission::Refused { _slot, refusal }
            }
        }
    }

    async fn reserve(
        &self,
        socket: &mut ServerSocket,
        is_http: bool,
    ) -> Result<(OwnedSemaphorePermit, Reservation), ApiError> {
        const WHAT: &str = "the connection";
        let State { connections, server_memory, settings, .. } = &*self.state;
        let slot = connections.take().map_err(|most| {
            Kind::Busy.error(match settings.max_connections == Some(most) {
                true => format!("server.max_connections is {most}, and that many are open"),
                false => format!(
                    "{most} connections are open, which is all that --memory and the limit on \
                     open files allow"
                ),
            })
        })?;
        let refusal = match server_memory.reserve_now(CONNECTION_BYTES, WHAT).await {
            Ok(memory) => return Ok((slot, memory)),
            Err(refusal) => refusal,
        };
        // Only a POST is known not to be a health check, which must not wait for a pass to end.
        let Some(_long_wait) = self.long_waits.try_acquire().ok().filter(|_| is_http) else {
            return Err(refusal);
        };
        match timeout(FIRST_BYTE_WITHIN, socket.peek()).await {
            Ok(Some(b'P')) => Ok((slot, server_memory.reserve(CONNECTION_BYTES, WHAT).await?)),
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
        let (queue, cache) = (AdmissionQueue::new(&state), engine.reserve(MIB).unwrap());
        state.server_memory.extend_into(&engine);
        engine.set_yielding(MIB);
        let mut pool = Vec::new();
        while let Ok(part) = state.server_memory.reserve_now(CONNECTION_BYTES, "a test").await {
            pool.push(part);
        }
        let admit = async |method: &str| {
            let (mut client, socket) = UnixStream::pair().unwrap();
            client.write_all(method.as_bytes()).await.unwrap();
            client.shutdown().await.unwrap();
            let (mut socket, mut read) = (ServerSocket::new(Box::new(socket)), String::new());
            let admitting = queue.admit(&mut socket, true);
            assert!(size_of_val(&admitting) < 768, "{}", size_of_val(&admitting));
            let admission = admitting.await;
            socket.read_to_string(&mut read).await.unwrap();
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
