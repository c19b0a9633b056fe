//! Where durable requests are kept, and for how long.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::grammar_store::{GrammarStore, checksum};
use crate::journal::{self, EXTENSION, Journal, at};
use queuellm_base::disk::create_folder;

pub struct Folder {
    root: PathBuf,
    /// The sources of the grammars that unfinished requests began with, named by their ids.
    pub grammars: GrammarStore,
}

impl Folder {
    /// Touches nothing: a server that gets no durable request needs no state directory.
    pub fn new(state_dir: &Path) -> Self {
        let root = state_dir.join("requests");
        Self { grammars: GrammarStore::new(&root), root }
    }

    /// A hash names the file, so an id is never a path.
    pub fn unfinished(&self, id: &str) -> PathBuf {
        self.root.join(checksum(&[id.as_bytes()])).with_extension(EXTENSION)
    }

    /// Those that have ended lie apart, so that a start need not read them.
    pub fn ended(&self, id: &str) -> PathBuf {
        self.root.join("ended").join(checksum(&[id.as_bytes()])).with_extension(EXTENSION)
    }

    /// A journal that ends moves from the first place to the second, so it cannot slip between them.
    /// One that has lost its ending moves back, but only on the writer.
    pub fn has(&self, id: &str) -> bool {
        self.unfinished(id).exists() || self.ended(id).exists()
    }

    /// The journal of a request that is not running, moved to the folder where it belongs.
    pub fn open(&self, id: &str) -> journal::Result<Option<Journal>> {
        let found = Journal::open(&self.unfinished(id)).transpose();
        let found = found.or_else(|| Journal::open(&self.ended(id)).transpose()).transpose()?;
        let Some(mut journal) = found else { return Ok(None) };
        if journal.summary().has_ended {
            self.move_to_ended(&mut journal);
        } else if journal.path() != self.unfinished(id) {
            journal.move_to(&self.unfinished(id))?;
        }
        Ok(Some(journal))
    }

    pub fn move_to_ended(&self, journal: &mut Journal) {
        let path = self.ended(&journal.summary().opening.request_id);
        if journal.path() != path
            && let Err(error) = journal.move_to(&path)
        {
            // It is still found where it is, and the next start moves it.
            tracing::warn!(problem = ?error.to_string(), "cannot move a journal that has ended");
        }
    }

    /// Shuts out other processes from creating and sweeping.
    pub fn lock(&self) -> journal::Result<File> {
        let path = self.root.join("lock");
        let lock = at(&path, create_folder(&self.root).and_then(|()| File::create(&path)))?;
        at(&path, lock.lock()).map(|()| lock)
    }

    /// The unfinished journals, from the one that was written to longest ago.
    pub fn all_unfinished(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = journals_in(&self.root).collect();
        files.sort();
        files.into_iter().map(|(_, path)| path).collect()
    }

    /// In no order, and without holding their names.
    pub fn journals(&self, includes_ended: bool) -> impl Iterator<Item = PathBuf> + Send + use<> {
        let folders = [self.root.clone(), self.root.join("ended")];
        let wanted = folders.into_iter().take(1 + usize::from(includes_ended));
        wanted.flat_map(|folder| journals_in(&folder)).map(|(_, path)| path)
    }

    /// Removes the journals that have ended, or that `is_idle` accepts by their opening, and were last
    /// written before `retention`. Then removes the grammars that no unfinished one needs.
    pub fn sweep(&self, retention: Duration, is_idle: impl Fn(&journal::Opening) -> bool) {
        let is_old = |written: SystemTime| written.elapsed().is_ok_and(|age| age > retention);
        for (_, path) in journals_in(&self.root.join("ended")).filter(|(at, _)| is_old(*at)) {
            // What this version cannot read, it leaves.
            if journal::read_opening(&path).is_ok() {
                let _ = fs::remove_file(path);
            }
        }
        let Some(_lock) = self.root.is_dir().then(|| self.lock().ok()).flatten() else { return };
        let mut needed = Some(HashSet::new());
        for (written, path) in journals_in(&self.root) {
            let Ok(opening) = journal::read_opening(&path) else {
                needed.take_if(|_| path.exists());
                continue;
            };
            if is_old(written) && is_idle(&opening) && remove_unless_taken(&path) {
                tracing::warn!(request_id = ?opening.request_id, "an unfinished request has expired");
            } else if let (Some(needed), Some(grammar)) = (&mut needed, opening.grammar_in_force())
            {
                needed.insert(self.grammars.path_of(&grammar.id));
            }
        }
        let Some(needed) = needed else { return };
        for path in self.grammars.files().unwrap_or_default() {
            if !needed.contains(&path) {
                let _ = self.grammars.remove_file(&path);
            }
        }
    }
}

fn remove_unless_taken(path: &Path) -> bool {
    Journal::open(path).is_ok_and(|_held| fs::remove_file(path).is_ok())
}

/// Each with the time of its last write.
fn journals_in(folder: &Path) -> impl Iterator<Item = (SystemTime, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let journals = entries.filter(|entry| entry.path().extension() == Some(EXTENSION.as_ref()));
    journals.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
}
