//! Which models and state directories running processes use, so that `rm` can leave them alone.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

/// [`Users::of`] holds a lock for an instant. Another program may hold one for good, so this gives up.
const TRIES: usize = 5;
const PAUSE: Duration = Duration::from_millis(5);

/// Marks a file or a folder as in use until the process ends, by a shared lock. That shows across users
/// and containers. Nothing happens if it is missing, or its file system has no locks.
pub fn hold(path: &Path) {
    static HELD: Mutex<Vec<(PathBuf, File)>> = Mutex::new(Vec::new());
    let mut held = HELD.lock();
    let is_new = held.iter().all(|(other, _)| other != path);
    let Some(file) = open(path).filter(|_| is_new) else { return };
    for _ in 0..TRIES {
        match file.try_lock_shared() {
            Ok(()) => return held.push((path.to_owned(), file)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
            Err(TryLockError::Error(_)) => return,
        }
    }
}

/// Opening a pipe would wait for its writer.
fn open(path: &Path) -> Option<File> {
    (path.is_file() || path.is_dir()).then(|| File::open(path).ok())?
}

/// The files that other processes have open or mapped, with one such process for each.
pub struct Users(HashMap<PathBuf, u32>);

impl Users {
    /// Only Linux lists them, and only for the processes that this user may inspect.
    pub fn now() -> Self {
        let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
        let mut files = HashMap::new();
        for process in entries(Path::new("/proc")) {
            let pid = process.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(pid) = pid.filter(|&pid| pid != std::process::id()) else { continue };
            // The links are only read, since following one to a dead mount would hang.
            let open = entries(&process.path().join("fd")).flat_map(|it| it.path().read_link());
            let maps = std::fs::read(process.path().join("maps")).unwrap_or_default();
            let maps = String::from_utf8_lossy(&maps);
            let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].into()));
            files.extend(open.chain(mapped).map(|path| (path, pid)));
        }
        Self(files)
    }

    /// Who has a file open or locked, or a folder locked. A shell that sits in a folder does not use it.
    pub fn of(&self, path: &Path) -> Option<String> {
        let is_locked =
            || matches!(open(path).map(|it| it.try_lock()), Some(Err(TryLockError::WouldBlock)));
        let pid = path.canonicalize().ok().and_then(|path| self.0.get(&path));
        match pid {
            Some(pid) if path.is_file() || is_locked() => Some(format!("process {pid}")),
            _ => is_locked().then(|| "a running process".to_owned()),
        }
    }
}
