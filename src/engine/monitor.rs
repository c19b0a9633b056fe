//! Keeps Health true while no request would show a fault, or its end.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use parking_lot::Mutex;

use queuellm_base::disk::Watch;
use queuellm_base::error::{Result, failed};
use queuellm_io::WeightFiles;

/// Longer than a sleeping drive takes to wake, or the system to give up on a command.
pub const STALL_SECONDS: u32 = 45;
const STACK_BYTES: usize = 128 << 10;

/// Its threads end when it is dropped. Nobody waits for them, since the disk may hold one for ever.
pub struct Monitor {
    files: Arc<WeightFiles>,
    watch: Arc<Mutex<Watch>>,
    _threads: [Sender<()>; 2],
}

impl Monitor {
    pub fn start(files: &Arc<WeightFiles>, draft: Option<&Arc<WeightFiles>>) -> Result<Self> {
        let watch = Arc::<Mutex<Watch>>::default();
        let (beaten, mut was_stalled) = (Arc::clone(&watch), false);
        let beat = move || {
            let mut watch = beaten.lock();
            watch.beat();
            let stalls = watch.stalls(STALL_SECONDS);
            drop(watch);
            match (stalls.first(), std::mem::replace(&mut was_stalled, !stalls.is_empty())) {
                (Some(stall), false) => tracing::warn!("{stall}"),
                (None, true) => tracing::info!("the disk answers again"),
                _ => {}
            }
        };
        let probed: Vec<_> = [files].into_iter().chain(draft).cloned().collect();
        let probe = move || probed.iter().for_each(|files| files.probe());
        // A probe can itself stall, so it has a thread of its own.
        let threads = [every_second("stall watch", beat)?, every_second("disk probe", probe)?];
        Ok(Self { files: Arc::clone(files), watch, _threads: threads })
    }

    /// Why the model cannot be read now. A draft's files do not count: answers need none of them.
    pub fn fault(&self) -> Option<String> {
        let stall = || self.watch.lock().stalls(STALL_SECONDS).into_iter().next();
        self.files.fault().map(|fault| fault.to_string()).or_else(stall)
    }

    #[cfg(test)]
    pub fn beat(&self) {
        self.watch.lock().beat();
    }
}

fn every_second(name: &str, mut work: impl FnMut() + Send + 'static) -> Result<Sender<()>> {
    let (leash, dropped) = mpsc::channel();
    let repeat = move || {
        while dropped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            work();
        }
    };
    let thread = std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES);
    thread.spawn(repeat).map_err(|cause| failed!("cannot start the {name} thread: {cause}"))?;
    Ok(leash)
}
