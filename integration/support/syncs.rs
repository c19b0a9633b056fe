//! Counts a program's syncs from outside, with strace.

use std::process::Command;

use tempfile::NamedTempFile;

const CALLS: [&str; 3] = ["fsync", "fdatasync", "syncfs"];

pub struct Syncs(NamedTempFile);

/// The same command, traced. The program itself is still the child that is started.
pub fn counted(command: &Command) -> (Command, Syncs) {
    let (mut traced, trace) = (Command::new("strace"), NamedTempFile::new().unwrap());
    traced.args(["-D", "-f", "-qq", "-e", &format!("trace={}", CALLS.join(","))]);
    traced.arg("-o").arg(trace.path()).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => traced.env(name, value),
            None => traced.env_remove(name),
        };
    }
    (traced, Syncs(trace))
}

impl Syncs {
    /// Those that have begun so far.
    pub fn count(&self) -> usize {
        CALLS.iter().map(|call| self.count_of(call)).sum()
    }

    pub fn count_of(&self, call: &str) -> usize {
        std::fs::read_to_string(self.0.path()).unwrap().matches(&format!(" {call}(")).count()
    }
}
