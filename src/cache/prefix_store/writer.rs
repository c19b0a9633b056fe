//! A thread that does the store's slow work in order, so that passes go on meanwhile.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

type Task = Box<dyn FnOnce() + Send>;

/// Dropping it waits for its tasks.
#[derive(Default)]
pub struct Writer {
    /// Started by the first task.
    thread: Option<(Sender<Task>, JoinHandle<()>)>,
    unfinished: Arc<AtomicUsize>,
}

impl Writer {
    /// If no thread can be started, the caller's does the task.
    pub fn submit(&mut self, task: impl FnOnce() + Send + 'static) {
        if self.thread.is_none() {
            let ((sender, tasks), unfinished) = (channel::<Task>(), Arc::clone(&self.unfinished));
            let work = move || {
                for task in tasks {
                    task();
                    unfinished.fetch_sub(1, Release);
                }
            };
            let thread = thread::Builder::new().name("prefix writer".into()).spawn(work);
            self.thread = thread.ok().map(|thread| (sender, thread));
        }
        let Some((sender, _)) = &self.thread else { return task() };
        self.unfinished.fetch_add(1, Release);
        let _ = sender.send(Box::new(task));
    }

    /// Does a quick task once the earlier ones are done: here and now, if they are.
    pub fn follow_with(&mut self, task: impl FnOnce() + Send + 'static) {
        if self.unfinished.load(Acquire) == 0 { task() } else { self.submit(task) }
    }

    pub fn wait(&mut self) {
        let (sender, done) = channel::<()>();
        self.follow_with(move || drop(sender));
        let _ = done.recv();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
