//! SIGTERM and SIGINT: the first asks for a drain, and the second ends the process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Resolves at the first signal. The watcher has its own thread, so that a second signal also works
/// after the server's runtime has gone, while the engine stops and traces are flushed.
pub fn watch() -> io::Result<oneshot::Receiver<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut terminate, mut interrupt) = {
        let _context = runtime.enter();
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
    };
    let mut next = async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let (first, signalled) = oneshot::channel();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(next());
        let _ = first.send(());
        runtime.block_on(next());
        tracing::warn!("stopping at once on a second signal");
        std::process::exit(1);
    })?;
    Ok(signalled)
}
