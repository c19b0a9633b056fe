//! The system calls of a download that std does not have.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

/// The room left on the disk that holds `folder`, if its file system says.
#[allow(clippy::unnecessary_cast, reason = "the fields' widths differ between systems")]
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let folder = File::open(folder).ok()?;
    // SAFETY: statvfs is plain integers, for which zero is valid, and fstatvfs only fills it.
    let (status, disk) = unsafe {
        let mut disk: libc::statvfs = std::mem::zeroed();
        (libc::fstatvfs(folder.as_raw_fd(), &mut disk), disk)
    };
    (status == 0 && disk.f_blocks > 0)
        .then(|| (disk.f_bavail as u64).saturating_mul(disk.f_frsize as u64))
}

/// Writes the file out and keeps it from the page cache, which a model would otherwise flood.
pub fn settle(file: &File) -> io::Result<()> {
    file.sync_data()?;
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and the other arguments are integers.
    unsafe {
        libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED);
    }
    #[cfg(target_os = "macos")]
    // SAFETY: the descriptor is open, and F_NOCACHE takes an integer.
    unsafe {
        libc::fcntl(file.as_raw_fd(), libc::F_NOCACHE, 1);
    }
    Ok(())
}
