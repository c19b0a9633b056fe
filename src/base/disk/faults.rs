//! A disk that fails to order. It exists only in the tests' build.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::ALIGNMENT;
pub use super::file::Operation;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// EIO.
    Io,
    /// ENOSPC.
    NoSpace,
    /// Half of the bytes are transferred. If it lasts, later reads find the end of the file, and
    /// later writes ENOSPC, which tears the write.
    Short,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    pub operation: Operation,
    pub symptom: Symptom,
    /// So many such operations succeed first.
    pub after: usize,
    /// Every later one fails too, until the disk is healed.
    pub lasts: bool,
}

impl Fault {
    pub const UNREADABLE: Self =
        Self { operation: Operation::Read, symptom: Symptom::Io, after: 0, lasts: true };

    /// Whether the storage interface must hide it from its callers.
    pub fn is_harmless(self) -> bool {
        !self.lasts && (self.operation == Operation::Read || self.symptom == Symptom::Short)
    }
}

/// Runs `trial` with each kind of fault at the first operation, at the second, and so on until it
/// returns false, as [`FaultyDisk::heal`] does if the fault was never reached. Returns how many
/// reads, writes and syncs were faulted.
pub fn sweep(mut trial: impl FnMut(Fault) -> bool) -> [usize; 3] {
    use {Operation::*, Symptom::*};
    let kinds = [
        (Read, Io, false),
        (Read, Io, true),
        (Read, Short, false),
        (Read, Short, true),
        (Write, Io, false),
        (Write, NoSpace, true),
        (Write, Short, false),
        (Write, Short, true),
        (Sync, Io, false),
        (Sync, NoSpace, true),
    ];
    let mut counts = [0; 3];
    for (operation, symptom, lasts) in kinds {
        let faults = (0..).map(|after| Fault { operation, symptom, after, lasts });
        counts[operation as usize] += faults.take_while(|&fault| trial(fault)).count();
    }
    println!("faulted [reads, writes, syncs]: {counts:?}");
    counts
}

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    /// Operations of the fault's kind since it was armed.
    seen: usize,
    bad_bytes: Range<u64>,
}

/// Stands between the program and every file under one folder, until it is dropped.
pub struct FaultyDisk {
    folder: PathBuf,
    state: Arc<Mutex<State>>,
}

static DISKS: Mutex<Vec<(PathBuf, Arc<Mutex<State>>)>> = Mutex::new(Vec::new());

pub(super) fn is_in_use() -> bool {
    !DISKS.lock().is_empty()
}

impl FaultyDisk {
    pub fn under(folder: &Path) -> Self {
        let disk = Self { folder: folder.to_owned(), state: Arc::default() };
        DISKS.lock().push((disk.folder.clone(), Arc::clone(&disk.state)));
        disk
    }

    pub fn arm(&self, fault: Fault) {
        *self.state.lock() = State { fault: Some(fault), ..State::default() };
    }

    /// Fails every read that touches these bytes of a file.
    pub fn spoil(&self, bytes: Range<u64>) {
        self.state.lock().bad_bytes = bytes;
    }

    /// Makes every operation wait until the result is dropped.
    pub fn hang(&self) -> impl Sized {
        self.state.lock()
    }

    /// Ends the fault, and says whether it struck.
    pub fn heal(&self) -> bool {
        let State { fault, seen, .. } = std::mem::take(&mut *self.state.lock());
        fault.is_some_and(|fault| seen > fault.after)
    }
}

impl Drop for FaultyDisk {
    fn drop(&mut self) {
        DISKS.lock().retain(|(_, state)| !Arc::ptr_eq(state, &self.state));
        if let Some(fault) = self.state.lock().fault.filter(|_| std::thread::panicking()) {
            eprintln!("under {:?}: {fault:?}", self.folder);
        }
    }
}

/// How many of an operation's `len` bytes get through.
pub(super) fn intercept(
    path: &Path,
    operation: Operation,
    offset: u64,
    len: usize,
) -> io::Result<usize> {
    let own = DISKS.lock().iter().find(|(folder, _)| path.starts_with(folder)).cloned();
    let Some((_, state)) = own else { return Ok(len) };
    let mut state = state.lock();
    let Range { start, end } = state.bad_bytes;
    if operation == Operation::Read && offset < end && start < offset + len as u64 {
        return Err(io::Error::from_raw_os_error(libc::EIO));
    }
    let Some(fault) = state.fault.filter(|fault| fault.operation == operation) else {
        return Ok(len);
    };
    let is_first = state.seen == fault.after;
    state.seen += 1;
    if !(is_first || fault.lasts && state.seen > fault.after) {
        return Ok(len);
    }
    match fault.symptom {
        Symptom::Short if is_first => Ok(half(len)),
        Symptom::Short if operation == Operation::Read => Ok(0),
        Symptom::Short | Symptom::NoSpace => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
        Symptom::Io => Err(io::Error::from_raw_os_error(libc::EIO)),
    }
}

/// What may be a direct transfer is cut between blocks, as a device would cut it.
fn half(len: usize) -> usize {
    let unit = if len.is_multiple_of(ALIGNMENT) { ALIGNMENT } else { 1 };
    (len / unit).div_ceil(2) * unit
}
