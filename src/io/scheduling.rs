//! Asks the system to run a reader thread as soon as it wakes.
#![cfg_attr(target_os = "linux", allow(unsafe_code, reason = "std cannot set a time slice"))]

/// A reader needs microseconds, and would wait milliseconds for a compute thread's time slice to end.
/// From Linux 6.12, a thread that asks for a short slice goes first. Earlier versions ignore it.
#[cfg(target_os = "linux")]
pub fn wake_promptly() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: the attributes are plain integers, for which zero is valid, and the calls are told their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub fn wake_promptly() {}
