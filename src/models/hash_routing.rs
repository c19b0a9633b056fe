//! Hash routing: a table names each token's experts, so they can be read before their layer begins.

use super::Model;
use super::layers::ExpertsConfig;
use queuellm_backend::Backend;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Region;
use queuellm_formats::file::shown;
use queuellm_formats::{Checkpoint, Integers};
use queuellm_io::{Extent, Guess, WeightFiles};

/// How many entries are read at once. The file's are wider than those that are kept.
const READ_ENTRIES: usize = 1 << 14;

pub struct ExpertTable {
    /// Token after token.
    experts: Vec<u16>,
    config: ExpertsConfig,
}

impl ExpertTable {
    pub fn bytes(stored: Integers) -> u64 {
        Region::footprint(size_of::<u16>() * stored.count)
    }

    pub fn read(
        checkpoint: &Checkpoint,
        files: &WeightFiles,
        Integers { file, offset, count, bytes }: Integers,
        config: ExpertsConfig,
    ) -> Result<Self> {
        // A negative number becomes one that is too large.
        let number =
            |entry: &[u8]| entry.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
        let mut experts = Vec::with_capacity(count);
        while experts.len() < count {
            let (start, len) = (experts.len(), READ_ENTRIES.min(count - experts.len()));
            let extent = Extent { file, offset: offset + (start * bytes) as u64, len: len * bytes };
            files.read_now(extent, |entries| {
                let valid = entries.chunks(bytes).map(number).take_while(|&it| it < config.count);
                experts.extend(valid.map(|expert| expert as u16));
            })?;
            if experts.len() < start + len {
                return Err(bad_input!(
                    "{}: a table for hash routing sends token {} to an expert that is not among the \
                     model's {}",
                    shown(&checkpoint.files[file]),
                    experts.len() / config.used,
                    config.count
                ));
            }
        }
        Ok(Self { experts, config })
    }

    pub fn of(&self, token: u32) -> &[u16] {
        &self.experts[token as usize * self.config.used..][..self.config.used]
    }

    /// The experts of any of these tokens, in the order in which they are computed.
    fn of_all(&self, tokens: &[u32]) -> Vec<usize> {
        let mut is_chosen = vec![false; self.config.count];
        for &expert in tokens.iter().flat_map(|&token| self.of(token)) {
            is_chosen[usize::from(expert)] = true;
        }
        (0..self.config.count).filter(|&expert| is_chosen[expert]).collect()
    }
}

impl<B: Backend> Model<B> {
    /// Has the disk start on a mixture's experts for these tokens. False unless a table chooses them.
    pub(crate) fn expect_hashed_experts(&self, mixture: usize, tokens: &[u32]) -> bool {
        let table = self.mixtures.get(mixture).and_then(|state| state.table.as_ref());
        if let Some(table) = table.filter(|_| self.bands.lacks_experts(mixture)) {
            let certain = |expert| Guess { mixture, expert, chance: 1.0 };
            self.bands
                .expect_experts(&Vec::from_iter(table.of_all(tokens).into_iter().map(certain)));
        }
        table.is_some()
    }
}
