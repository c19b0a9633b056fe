//! Storage: the interface that stored bytes pass through, and the system calls that std lacks.
#![allow(unsafe_code, reason = "system calls that std lacks")]

#[cfg(any(test, feature = "testing"))]
pub mod faults;
mod file;
pub mod in_use;
#[cfg(test)]
mod tests;
pub mod text;
mod watch;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

pub use file::{
    DiskFile, DiskId, Stamp, create_folder, rename, sync_folder, sync_together, write_atomically,
};
pub use watch::Watch;

/// Direct I/O needs its offset, length and buffer aligned to this.
pub const ALIGNMENT: usize = 4096;

/// The room left on the disk that holds `folder`, if its file system says.
#[allow(clippy::unnecessary_cast, reason = "the fields' widths differ between systems")]
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let folder = File::open(folder).ok()?;
    // Not statvfs, whose counts have only 32 bits on macOS.
    // SAFETY: statfs is plain integers, for which zero is valid, and fstatfs only fills it.
    let (status, disk) = unsafe {
        let mut disk: libc::statfs = std::mem::zeroed();
        (libc::fstatfs(folder.as_raw_fd(), &mut disk), disk)
    };
    #[cfg(target_os = "linux")]
    let block_bytes = disk.f_frsize;
    #[cfg(target_os = "macos")]
    let block_bytes = disk.f_bsize;
    (status == 0 && disk.f_blocks > 0)
        .then(|| (disk.f_bavail as u64).saturating_mul(block_bytes as u64))
}

/// Returns once what was written would survive a power cut, as far as the volume can promise that.
#[allow(clippy::disallowed_methods)]
pub fn sync(file: &File) -> io::Result<()> {
    or_fsync(file, file.sync_data())
}

/// As [`sync`], with the file's metadata or a folder's names.
#[allow(clippy::disallowed_methods)]
pub fn sync_all(file: &File) -> io::Result<()> {
    or_fsync(file, file.sync_all())
}

/// On macOS std syncs by `F_FULLFSYNC`, which SMB, NTFS, WebDAV and ZFS volumes refuse. Any other
/// failure stands, since a second try could report lost bytes as stored.
fn or_fsync(file: &File, synced: io::Result<()>) -> io::Result<()> {
    match synced.as_ref().err().and_then(io::Error::raw_os_error) {
        Some(libc::ENOTSUP | libc::EINVAL | libc::ENOTTY) => {
            // SAFETY: the descriptor is open.
            check(unsafe { libc::fsync(file.as_raw_fd()) })
        }
        _ => synced,
    }
}

/// Writes the file out and keeps it from the page cache, which it would otherwise flood. It must
/// have been through [`keep_uncached`] before it was written.
pub fn settle(file: &File) -> io::Result<()> {
    sync(file)?;
    forget(file, 0, 0);
    Ok(())
}

/// Makes a write beyond the process's limit on file sizes an error, where it would be fatal.
pub fn survive_size_limit() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Raises the limit on open files, which macOS starts at 256: too few for connections and KV files.
/// Returns the limit that is then in force.
pub fn allow_many_files() -> usize {
    // 10,240 is the most that every macOS accepts.
    const WANTED: [libc::rlim_t; 3] = [1 << 20, 65_536, 10_240];
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls only fill and read the limit.
    let files = unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            for wanted in WANTED.into_iter().filter(|&wanted| wanted > limit.rlim_cur) {
                let raised = libc::rlimit { rlim_cur: wanted.min(limit.rlim_max), ..limit };
                if libc::setrlimit(libc::RLIMIT_NOFILE, &raised) == 0 {
                    break;
                }
            }
        }
        // This also counts the cap that macOS puts on a process, whatever its limit is.
        libc::getdtablesize()
    };
    files.try_into().unwrap_or(usize::MAX)
}

fn fcntl(file: &File, command: libc::c_int, value: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the descriptor is open, and the commands used here take an integer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, value) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub use system::{forget, keep_uncached, prefetch, punch_hole, set_direct};

#[cfg(target_os = "linux")]
mod system {
    use super::{AsRawFd, File, check, fcntl, io};

    /// Turns transfers past the page cache on or off.
    pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
        let flags = fcntl(file, libc::F_GETFL, 0)? & !libc::O_DIRECT;
        fcntl(file, libc::F_SETFL, flags | if direct { libc::O_DIRECT } else { 0 }).map(drop)
    }

    /// Readies a file to leave nothing in the page cache. The kernel's own read-ahead would put
    /// pages there that we never drop.
    pub fn keep_uncached(file: &File) {
        advise(file, 0, 0, libc::POSIX_FADV_RANDOM);
    }

    /// Begins to read a range into the page cache.
    pub fn prefetch(file: &File, offset: u64, len: usize) {
        advise(file, offset, len, libc::POSIX_FADV_WILLNEED);
    }

    /// Drops a range from the page cache. A length of zero reaches to the end.
    pub fn forget(file: &File, offset: u64, len: usize) {
        advise(file, offset, len, libc::POSIX_FADV_DONTNEED);
    }

    /// Frees a range's room on the disk, where the file system can.
    pub fn punch_hole(file: &File, offset: u64, len: u64) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the descriptor is open, and the other arguments are integers.
        unsafe { libc::fallocate(file.as_raw_fd(), mode, offset as _, len as _) };
    }

    /// FUSE does not pass a sync of the whole file system on.
    #[allow(clippy::unnecessary_cast, reason = "the field's type differs between C libraries")]
    pub fn can_sync_together(file: &File) -> bool {
        // SAFETY: statfs is plain integers, for which zero is valid, and fstatfs only fills it.
        unsafe {
            let mut disk: libc::statfs = std::mem::zeroed();
            libc::fstatfs(file.as_raw_fd(), &mut disk) == 0
                && disk.f_type as i64 != libc::FUSE_SUPER_MAGIC as i64
        }
    }

    pub fn sync_together(files: &[&File]) -> io::Result<()> {
        // SAFETY: the descriptor is open.
        check(unsafe { libc::syncfs(files[0].as_raw_fd()) })?;
        // Before Linux 5.8 that reports no failed write. This does, and has nothing left to wait for.
        files.iter().try_for_each(|file| {
            let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
            // SAFETY: the descriptor is open, and the other arguments are integers.
            check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, wait) })
        })
    }

    fn advise(file: &File, offset: u64, len: usize, advice: libc::c_int) {
        // SAFETY: the descriptor is open, and advice touches none of our memory.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), offset as _, len as _, advice) };
    }
}

#[cfg(target_os = "macos")]
mod system {
    use super::{AsRawFd, File, check, fcntl, io};

    /// There is nothing to turn off: a transfer that cannot be direct is copied through the cache,
    /// and its pages are then dropped. Reads need only the disk's alignment, not a page's.
    pub fn set_direct(file: &File, _direct: bool) -> io::Result<()> {
        fcntl(file, libc::F_NOCACHE, 1).map(drop)
    }

    /// Pages cannot be dropped afterwards, so they are kept out.
    pub fn keep_uncached(file: &File) {
        let _ = fcntl(file, libc::F_RDAHEAD, 0);
        let _ = set_direct(file, true);
    }

    pub fn prefetch(file: &File, offset: u64, len: usize) {
        let range = libc::radvisory { ra_offset: offset as _, ra_count: len as _ };
        // SAFETY: the descriptor is open, and the command only reads the range that it is given.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_RDADVISE, &range) };
    }

    pub fn can_sync_together(_: &File) -> bool {
        true
    }

    /// `fsync` only hands a file to the drive. The last call has the drive store all that it holds.
    pub fn sync_together(files: &[&File]) -> io::Result<()> {
        // SAFETY: the descriptors are open.
        files.iter().try_for_each(|file| check(unsafe { libc::fsync(file.as_raw_fd()) }))?;
        super::sync(files[0])
    }

    pub fn forget(_: &File, _: u64, _: usize) {}

    pub fn punch_hole(file: &File, offset: u64, len: u64) {
        let (fp_offset, fp_length) = (offset as _, len as _);
        let range = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset, fp_length };
        // SAFETY: the descriptor is open, and the command only reads the range that it is given.
        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &range) };
    }
}
