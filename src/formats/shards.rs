//! The names of a model's shards: `NAME-00002-of-00005.EXTENSION`.

use std::path::{Path, PathBuf};

use super::file::problem;
use queuellm_base::error::Result;

pub struct ShardName<'a> {
    path: &'a Path,
    stem: &'a str,
    extension: &'a str,
    /// How many digits the shard's own number is padded to.
    digits: usize,
    /// The total, as it is spelled.
    total: &'a str,
    /// From 1.
    pub number: u16,
    pub count: u16,
}

impl<'a> ShardName<'a> {
    pub fn parse(path: &'a Path) -> Option<Self> {
        let (name, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
        let (name, total) = name.rsplit_once("-of-")?;
        let (stem, own) = name.rsplit_once('-')?;
        let (number, count) = (own.parse().ok()?, total.parse().ok()?);
        let shard = Self { path, stem, extension, digits: own.len(), total, number, count };
        (1..=count).contains(&number).then_some(shard)
    }

    pub fn sibling(&self, number: u16) -> PathBuf {
        let Self { stem, digits, total, extension, .. } = *self;
        self.path.with_file_name(format!("{stem}-{number:0digits$}-of-{total}.{extension}"))
    }

    /// Every shard, in order. All must be there.
    pub fn all(&self) -> Result<Vec<PathBuf>> {
        require_all((1..=self.count).map(|number| self.sibling(number)).collect())
    }
}

pub fn require_all(shards: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let mut missing = shards.iter().filter(|shard| !shard.exists());
    let Some(first) = missing.next() else { return Ok(shards) };
    let (present, count) = (shards.len() - 1 - missing.count(), shards.len());
    Err(problem!(first, "this shard is missing ({present} of the model's {count} are here)"))
}
