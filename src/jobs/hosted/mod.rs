//! The files and batches that a server keeps for its clients, as OpenAI's API has them.
//!
//! All that is known about them is on the disk, in a `catalog` for the `files` and one for the
//! `batches`. So a restart has nothing to rebuild, and memory does not grow with their number. Each
//! batch that runs has a `worker` thread, which steps a [`crate::batch::Runner`].

mod batches;
mod catalog;
mod files;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout};

pub use self::batches::BatchObject;
use self::catalog::Catalog;
pub use self::catalog::{LISTING_BYTES, Listing};
pub use self::files::{Draft, FileObject, NewFile};
use crate::Workers;
use crate::batch::Admit;
use queuellm_base::api_error::ApiError;
use queuellm_engine::{Engine, Limits};

/// More than one, so that a short batch need not wait for a long one, and a batch's last lines share
/// their passes with the next one's first.
const RUNNING_BATCHES: u32 = 4;
/// How often batches are looked for that another server has left.
const LOOK_EVERY: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);

type Result<T> = std::result::Result<T, ApiError>;

pub struct HostedSettings {
    pub max_file_bytes: u64,
    /// For all files together.
    pub quota_bytes: u64,
    /// How long a batch that has ended is listed, at least.
    pub retention: Duration,
    /// `queue_depth` is the part of the queue that batches may fill.
    pub limits: Limits,
}

pub struct Hosted {
    engine: Arc<Engine>,
    pub settings: HostedSettings,
    files: Catalog<FileObject>,
    batches: Catalog<BatchObject>,
    disk: Workers,
    slots: Arc<Semaphore>,
    /// A batch has been created, or one has given up its slot.
    changed: Notify,
    is_pausing: AtomicBool,
}

impl Hosted {
    /// Touches nothing: a server that gets no file needs no state directory.
    pub fn new(engine: Arc<Engine>, state_dir: &Path, settings: HostedSettings) -> Arc<Self> {
        Arc::new(Self {
            engine,
            settings,
            files: Catalog::new(state_dir.join("files")),
            batches: Catalog::new(state_dir.join("batches")),
            disk: Workers::new(4),
            slots: Arc::new(Semaphore::new(RUNNING_BATCHES as usize)),
            changed: Notify::new(),
            is_pausing: AtomicBool::new(false),
        })
    }

    /// Runs a job off the async threads. The methods that are not async all wait for the disk.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let hosted = Arc::clone(self);
        self.disk.run(move || job(&hosted)).await?
    }

    /// Runs unfinished batches, oldest first, and removes what has expired, for as long as it is polled.
    pub async fn maintain(self: &Arc<Self>, admit: Arc<Admit>) -> ! {
        let mut sweep_due = Instant::now();
        loop {
            if Instant::now() >= sweep_due {
                let sweep = |it: &Self| it.sweep_files().and_then(|()| it.sweep_batches());
                if let Err(error) = self.with(sweep).await {
                    tracing::warn!("cannot remove expired files: {error}");
                }
                sweep_due = Instant::now() + SWEEP_EVERY.min(self.settings.retention);
            }
            while self.engine.status().fault.is_none()
                && let Ok(slot) = Arc::clone(&self.slots).try_acquire_owned()
                && let Ok(Some(claim)) = self.with(|it| Ok(it.claim_next())).await
            {
                let (hosted, admit) = (Arc::clone(self), Arc::clone(&admit));
                let work = move || {
                    hosted.work_on(claim, admit);
                    drop(slot);
                    hosted.changed.notify_one();
                };
                if let Err(error) = std::thread::Builder::new().name("batch".into()).spawn(work) {
                    tracing::warn!("cannot start a thread for a batch: {error}");
                    break;
                }
            }
            let _ = timeout(LOOK_EVERY, self.changed.notified()).await;
        }
    }

    /// Has the running batches sync what they have, and leave the rest to the next start.
    pub async fn pause_all(&self) {
        self.is_pausing.store(true, Relaxed);
        let _ = self.slots.acquire_many(RUNNING_BATCHES).await;
    }
}
