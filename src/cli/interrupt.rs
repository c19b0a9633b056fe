//! Ctrl-C, delayed long enough to tidy the screen and flush traces.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};

static CAUGHT: AtomicI32 = AtomicI32::new(0);

/// From now on, the first SIGINT or SIGTERM is only noted. A second one ends the process.
pub fn defer() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores an integer and calls `signal`, which a handler may do.
        unsafe {
            // A shell starts background jobs with SIGINT ignored, and that should hold.
            if libc::signal(signal, note as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

extern "C" fn note(signal: libc::c_int) {
    CAUGHT.store(signal, Ordering::Relaxed);
    // SAFETY: this takes two integers, and is safe in a signal handler.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn is_pending() -> bool {
    CAUGHT.load(Ordering::Relaxed) != 0
}

/// Dies of the noted signal, if any, so that a calling shell stops its loop too.
pub fn deliver() {
    if is_pending() {
        // SAFETY: raise takes an integer.
        unsafe { libc::raise(CAUGHT.load(Ordering::Relaxed)) };
    }
}
