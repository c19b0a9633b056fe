//! Linux, where whether a machine sleeps is left to whoever runs it.
#![allow(unsafe_code, reason = "std cannot set a thread's priority")]

pub struct Awake;

impl Awake {
    pub fn keep(_reason: &str) -> Self {
        Self
    }
}

/// Arm's Linux gives no name.
pub fn processor() -> Option<String> {
    let facts = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = facts.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// None are told apart.
pub fn efficiency_cores() -> usize {
    0
}

/// Leaves this thread only the time that no other wants, if the system allows that.
pub fn run_only_when_idle() {
    // SAFETY: the parameters are plain integers, for which zero is valid, and the call only reads them.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}
