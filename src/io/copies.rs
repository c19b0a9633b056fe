//! The copies of a model: the one that was named, and its mirrors. Any of them can serve any read.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::throttle::Throttle;
use super::weight_file::WeightFile;
use super::{DiskQueues, IoChoice};
use queuellm_base::disk::DiskId;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_formats::Checkpoint;

pub const MAX_MIRRORS: usize = 7;

/// The headers of a model's mirrors.
pub struct Mirrors(Vec<(PathBuf, Checkpoint)>);

impl Mirrors {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        if paths.len() > MAX_MIRRORS {
            return Err(bad_input!("{} mirrors are named; the most is {MAX_MIRRORS}", paths.len()));
        }
        let open = |path: &PathBuf| match Checkpoint::open(path) {
            Ok((checkpoint, _)) => Ok((path.clone(), checkpoint)),
            Err(cause) => Err(bad_input!("cannot use the mirror {path:?}: {cause}")),
        };
        paths.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// Refuses any that is not a copy of this model.
    pub fn of(self, model: &Checkpoint) -> Result<Vec<Checkpoint>> {
        let check = |(path, mirror): (PathBuf, Checkpoint)| {
            if mirror.fingerprint == model.fingerprint && mirror.files.len() == model.files.len() {
                return Ok(mirror);
            }
            Err(bad_input!(
                "the mirror {path:?} is not a copy of the model: its fingerprint is {:.12}, not {:.12}; \
                 it needs the same weights, config and tokenizer",
                mirror.fingerprint,
                model.fingerprint
            ))
        };
        self.0.into_iter().map(check).collect()
    }
}

/// Where a read goes.
#[derive(Clone, Copy)]
pub struct Route {
    pub copy: usize,
    pub disk: DiskId,
}

pub struct ModelCopy {
    pub files: Vec<WeightFile>,
    pub throttle: Option<Arc<Throttle>>,
    is_dropped: AtomicBool,
}

impl ModelCopy {
    pub fn open(paths: &[PathBuf], io: IoChoice, throttle: Option<Arc<Throttle>>) -> Result<Self> {
        let files = paths.iter().map(|path| WeightFile::open(path, io)).collect::<Result<_>>()?;
        Ok(Self { files, throttle, is_dropped: AtomicBool::new(false) })
    }

    /// The files whose headers a checkpoint was read from, if they still are those.
    pub fn of(checkpoint: &Checkpoint, io: IoChoice, cap: Option<Arc<Throttle>>) -> Result<Self> {
        let opened = Self::open(&checkpoint.files, io, cap)?;
        let mut pairs = opened.files.iter().zip(&checkpoint.stamps);
        match pairs.find(|(file, stamp)| file.stamp != **stamp) {
            Some((file, _)) => {
                Err(Error::Storage(format!("{} changed while it was opened", file.path.display())))
            }
            None => Ok(opened),
        }
    }

    /// The first file that was written to or replaced, and how.
    pub fn change(&self) -> Option<(&Path, std::io::Error)> {
        self.files.iter().find_map(|file| Some((&*file.path, file.check().err()?)))
    }

    pub fn is_dropped(&self) -> bool {
        self.is_dropped.load(Relaxed)
    }

    pub fn restore(&self) {
        self.is_dropped.store(false, Relaxed);
    }
}

/// At least one is always in use.
pub struct Copies {
    pub all: Vec<ModelCopy>,
    /// Held while one is dropped, so that two which fail at once leave one.
    dropping: Mutex<()>,
}

impl Copies {
    pub fn new(mut all: Vec<ModelCopy>) -> Self {
        // Copies that share a disk still have a cap each, so each needs a queue that measures it.
        for (index, copy) in all.iter_mut().enumerate().filter(|(_, it)| it.throttle.is_some()) {
            copy.files.iter_mut().for_each(|file| file.disk.0 ^= (index as u64) << 60);
        }
        Self { all, dropping: Mutex::new(()) }
    }

    pub fn in_use(&self) -> impl Iterator<Item = (usize, &ModelCopy)> {
        self.all.iter().enumerate().filter(|(_, copy)| !copy.is_dropped())
    }

    /// This copy, or another if it was dropped.
    pub fn or_another(&self, copy: usize) -> usize {
        let other = || self.in_use().next().map_or(copy, |(other, _)| other);
        if self.all[copy].is_dropped() { other() } else { copy }
    }

    /// The copy that would finish a read of one of its files first.
    pub fn route(&self, queues: &DiskQueues, file: usize, bytes: usize) -> Route {
        let route = |copy: usize| Route { copy, disk: self.all[copy].files[file].disk };
        let seconds = |route: &Route| queues.seconds_to_read(route.disk, bytes);
        let routes = self.in_use().map(|(copy, _)| route(copy));
        routes.min_by(|a, b| seconds(a).total_cmp(&seconds(b))).unwrap_or_else(|| route(0))
    }

    /// Stops using a copy that has failed. False if it is the last, which stays.
    pub fn drop_copy(&self, copy: usize, cause: impl Display) -> bool {
        let _dropping = self.dropping.lock();
        let others = self.in_use().filter(|&(other, _)| other != copy).count();
        if others > 0 && !self.all[copy].is_dropped.swap(true, Relaxed) {
            tracing::warn!("{cause}; this copy of the model is dropped, which leaves {others}");
        }
        others > 0
    }
}
