//! Linux, by `/proc` and the control groups.

use super::guess_available_bytes;

/// What the mapping of one page adds to the resident set, beside the page.
pub const PAGE_ENTRY_BYTES: usize = 0;

/// Makes freed memory leave the resident set. Call it first in `main`.
pub fn configure_allocator() {
    // glibc otherwise raises its mmap threshold to 32 MiB and keeps an arena for each thread, and
    // what is freed into those stays resident.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers and only sets allocator parameters.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, crate::memory::LARGE_BLOCK_BYTES as _);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Returns the allocator's free pages to the system, after work that made many small allocations.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes an integer and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The process's resident set now. Where the system does not say, its peak.
pub fn resident_bytes() -> u64 {
    proc_field("/proc/self/status", "VmRSS:").unwrap_or_else(peak_resident_bytes)
}

pub fn peak_resident_bytes() -> u64 {
    // Linux's getrusage also counts the parent's peak from before exec.
    proc_field("/proc/self/status", "VmHWM:").unwrap_or_else(|| {
        // SAFETY: rusage is plain integers, for which zero is valid, and getrusage only fills it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_SELF, &mut usage);
            usage
        };
        usage.ru_maxrss as u64 * 1024
    })
}

/// An upper bound on what the process holds apart from the ledger: its heap and stacks as they are
/// now, and all of its code, since any page of that may be touched later.
pub fn baseline_bytes() -> u64 {
    release_free_pages();
    match (proc_field("/proc/self/status", "RssAnon:"), mapped_file_bytes()) {
        (Some(heap), Some(code)) => heap + code,
        _ => {
            let program = std::env::current_exe().and_then(std::fs::metadata);
            resident_bytes() + program.map_or(0, |file| file.len())
        }
    }
}

fn mapped_file_bytes() -> Option<u64> {
    charged_bytes(&std::fs::read_to_string("/proc/self/smaps").ok()?)
}

/// Readable mappings of files count in full. Those of a device, and of the GPU driver's compilers,
/// are large and have done their work, so they count as far as they are resident.
fn charged_bytes(smaps: &str) -> Option<u64> {
    let (mut total, mut counted) = (0, None);
    for line in smaps.lines() {
        let mut fields = line.split_whitespace();
        let (first, second) = (fields.next()?, fields.next().unwrap_or_default());
        if !first.ends_with(':') {
            let path = line.find('/').filter(|_| second.starts_with('r')).map(|at| &line[at..]);
            let is_spent = |path: &str| path.starts_with("/dev/") || path.contains("/libnvidia-");
            counted = path.map(|path| if is_spent(path) { "Rss:" } else { "Size:" });
        } else if counted == Some(first) {
            total += 1024 * second.parse::<u64>().ok()?;
        }
    }
    Some(total)
}

pub fn available_bytes() -> u64 {
    let machine =
        proc_field("/proc/meminfo", "MemAvailable:").unwrap_or_else(guess_available_bytes);
    machine.min(cgroup_limit().unwrap_or(u64::MAX))
}

/// The tightest limit of this process's control group and those above it.
fn cgroup_limit() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    std::path::Path::new(own)
        .ancestors()
        .map(|group| format!("/sys/fs/cgroup{}/memory.max", group.display()))
        .chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".to_owned()])
        .filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok())
        .min()
}

fn proc_field(path: &str, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

#[test]
fn a_drivers_mappings_count_only_where_they_are_resident() {
    let mapping = |mode: &str, path: &str, size: u64| {
        format!("1000-2000 {mode} 0 00:05 7   {path}\nSize: {size} kB\nRss: 1 kB\nVmFlags: rd\n")
    };
    let mappings = [
        mapping("r-xp", "/usr/lib/libcuda.so.1", 10),
        mapping("r-xp", "/usr/lib/libnvidia-ptxjitcompiler.so.1", 200),
        mapping("rw-s", "/dev/nvidiactl", 3000),
        mapping("---p", "/usr/lib/libc.so.6", 40_000),
        mapping("rw-p", "[heap]", 500_000),
    ];
    assert_eq!(charged_bytes(&mappings.concat()), Some(12 << 10));
}
