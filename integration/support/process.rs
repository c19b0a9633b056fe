//! What the system says of a child process, and does to it.
#![allow(unsafe_code, reason = "std has none of these calls")]

use std::io::{self, Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Output};
use std::time::Duration;

pub use native::{descriptors, peak_rss};

/// Runs a command to its end, and also gives its peak resident set in bytes.
#[allow(clippy::zombie_processes, reason = "wait4 reaps it")]
pub fn output_and_peak_rss(command: &mut Command) -> (Output, u64) {
    let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let pid = command.spawn().unwrap().id();

    let mut peak = 0;
    loop {
        // macOS still answers for a child that has ended, until it is reaped.
        let is_last = has_ended(pid);
        peak = peak.max(peak_rss(pid).unwrap_or(0));
        if is_last {
            break;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, the call only fills it and the status, and nothing else
    // waits for this child.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::wait4(pid as _, &mut status, 0, &mut usage), pid as libc::pid_t);
        usage
    };
    // Linux starts a child's figure at its parent's peak, so only a larger one is the child's own.
    let reported = usage.ru_maxrss as u64 * 1024;
    if cfg!(target_os = "linux") && reported > peak_rss(std::process::id()).unwrap() {
        peak = reported;
    }

    let [stdout, stderr] = [stdout, stderr].map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut bytes).unwrap();
        bytes
    });
    (Output { status: ExitStatus::from_raw(status), stdout, stderr }, peak)
}

/// Leaves the child to be reaped.
fn has_ended(pid: u32) -> bool {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: zero is a valid `siginfo_t`, and the call only fills it.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        assert_eq!(libc::waitid(libc::P_PID, pid, &mut info, options), 0);
        info.si_signo == libc::SIGCHLD
    }
}

pub fn terminate(pid: u32) {
    signal(pid, libc::SIGTERM);
}

/// Signals a child that has not been waited for.
pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: kill takes two integers, and the child has not been reaped, so the id is its own.
    assert_eq!(unsafe { libc::kill(pid as libc::pid_t, signal) }, 0);
}

/// Refuses the command's writes beyond so many bytes of a file, as a full disk would. Shells
/// differ in the unit of `ulimit -f`.
pub fn limit_file_size(command: &mut Command, bytes: u64) {
    set_limit(command, libc::RLIMIT_FSIZE as _, bytes);
}

/// Sets the hard limit too, so the command cannot raise it.
pub fn limit_open_files(command: &mut Command, files: u64) {
    set_limit(command, libc::RLIMIT_NOFILE as _, files);
}

fn set_limit(command: &mut Command, resource: u8, most: u64) {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    // SAFETY: the child makes one system call, which only reads the limit.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(resource.into(), &limit) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        });
    }
}

/// Lets the tests, and the programs that they start, hold thousands of connections.
pub fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls only fill and read the limit.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(10_240));
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}

#[cfg(target_os = "linux")]
mod native {
    use std::fs;

    /// The peak resident set so far of a running process, in bytes.
    pub fn peak_rss(pid: u32) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    }

    /// Open files and sockets.
    pub fn descriptors(pid: u32) -> usize {
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
    }
}

#[cfg(target_os = "macos")]
mod native {
    /// The peak physical footprint so far, in bytes.
    pub fn peak_rss(pid: u32) -> Option<u64> {
        // SAFETY: the record is plain integers, and is of the version that is asked for.
        unsafe {
            let mut usage: libc::rusage_info_v4 = std::mem::zeroed();
            let out = (&raw mut usage).cast();
            let status = libc::proc_pid_rusage(pid as _, libc::RUSAGE_INFO_V4, out);
            (status == 0).then_some(usage.ri_lifetime_max_phys_footprint)
        }
    }

    /// Open files and sockets.
    pub fn descriptors(pid: u32) -> usize {
        let mut list = vec![0u64; 1 << 14];
        let (out, room) = (list.as_mut_ptr().cast(), size_of_val(&list[..]) as _);
        // SAFETY: the call writes at most `room` bytes.
        let bytes = unsafe { libc::proc_pidinfo(pid as _, libc::PROC_PIDLISTFDS, 0, out, room) };
        assert!(bytes > 0, "{}", std::io::Error::last_os_error());
        bytes as usize / size_of::<libc::proc_fdinfo>()
    }
}
