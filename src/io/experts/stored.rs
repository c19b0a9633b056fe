//! A model's expert popularity, kept in the state directory for its next start and for `plan`.
//!
//! It only guides the cache, so a file that is damaged or cannot be written is passed over.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use crate::ReadPlan;

/// Then each expert's share as a little-endian f32, and the XXH3 of all before it.
const HEADING: &[u8] = b"queuellm expert popularity 1\n";

pub struct PopularityFile(PathBuf);

impl PopularityFile {
    pub fn new(state_dir: &Path, fingerprint: &str) -> Self {
        Self(state_dir.join("experts").join(fingerprint))
    }

    /// A share for each of the plan's experts.
    pub fn read(&self, plan: &ReadPlan) -> Option<Vec<f32>> {
        let experts: usize = plan.mixtures.iter().map(|mixture| mixture.experts.len()).sum();
        let mut bytes = vec![0; HEADING.len() + 4 * experts + 8];
        File::open(&self.0).ok()?.read_exact(&mut bytes).ok()?;
        let (body, checksum) = bytes.split_last_chunk()?;
        let (shares, _) = body.strip_prefix(HEADING)?.as_chunks();
        let shares = Vec::from_iter(shares.iter().copied().map(f32::from_le_bytes));
        let is_sound = XxHash3_64::oneshot(body) == u64::from_le_bytes(*checksum)
            && shares.iter().all(|share| (0.0..=1.0).contains(share));
        is_sound.then_some(shares)
    }

    pub fn write(&self, shares: &[f32]) {
        let mut bytes = HEADING.to_vec();
        bytes.extend(shares.iter().flat_map(|share| share.min(1.0).to_le_bytes()));
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        if let Err(cause) = self.replace(&bytes) {
            tracing::debug!("cannot write {:?}: {cause}", self.0);
        }
    }

    fn replace(&self, bytes: &[u8]) -> io::Result<()> {
        use std::os::unix::fs::DirBuilderExt;
        let folder = self.0.parent().expect("the path has a folder");
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(bytes)?;
        draft.persist(&self.0).map(drop).map_err(|failure| failure.error)
    }
}

/// The experts in groups of like popularity, the least popular first: each group's bytes, and the share
/// of rows that choose one of its experts.
pub struct Routing(Vec<(f64, f64)>);

impl Routing {
    pub fn new(plan: &ReadPlan, shares: &[f32]) -> Self {
        const GROUPS: usize = 256;
        let experts = plan.mixtures.iter().flat_map(|mixture| &mixture.experts);
        let bytes = experts.map(|bands| plan.bytes_of(bands.clone()) as f64);
        let mut experts = Vec::from_iter(bytes.zip(shares.iter().copied().map(f64::from)));
        experts.sort_by(|a, b| a.1.total_cmp(&b.1));
        let groups = experts.chunks(experts.len().div_ceil(GROUPS).max(1)).map(|group| {
            let bytes: f64 = group.iter().map(|(bytes, _)| bytes).sum();
            (bytes, group.iter().map(|(bytes, share)| bytes * share).sum::<f64>() / bytes)
        });
        Self(groups.collect())
    }

    /// What so many rows read, if the cache lacks the least popular `absent` share of the experts.
    pub fn bytes(&self, absent: f64, rows: usize) -> f64 {
        let mut left = absent * self.0.iter().map(|(bytes, _)| bytes).sum::<f64>();
        let read = self.0.iter().map(|&(bytes, share)| {
            let lacking = bytes.min(left);
            left -= lacking;
            lacking * (1.0 - (1.0 - share).powf(rows as f64))
        });
        read.sum()
    }
}
