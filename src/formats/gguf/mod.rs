//! A GGUF model, in one file or split into shards.

mod header;
mod settings;

use std::path::Path;

use self::header::Header;
pub use self::header::MAX_HEADER_BYTES;
use super::fields::Fields;
use super::file::{ModelFile, problem};
use super::fingerprint::Fingerprint;
use super::metadata::Metadata;
use super::shards::ShardName;
use super::stored::{Inventory, StoredTensor};
use super::{Checkpoint, Contents, SettingsCheck, Tensors, TextSource, WeightType};
use queuellm_base::error::Result;

pub const MAGIC: &[u8; 4] = b"GGUF";
/// The tensor that holds a divisor for each RoPE frequency.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// `path` is the model's one file, or any of its shards.
pub fn open(path: &Path, check: SettingsCheck) -> Result<(Checkpoint, Contents)> {
    let given = Shard::read(path)?;
    let (first, others) = if given.split.count == 1 {
        (given, Vec::new())
    } else {
        let mut paths = given.name()?.all()?;
        let first = paths.remove(0);
        (if given.split.number == 1 { given } else { Shard::read(&first)? }, paths)
    };
    let (path, split) = (first.file.path.clone(), first.split);
    first.require_place(1, others.len() + 1)?;
    let settings = settings::read(&path, &first.header.metadata)?;
    check(&settings)?;

    let mut fingerprint = Fingerprint::default();
    let mut inventory = Inventory::default();
    let metadata = first.add_to(&mut inventory, &mut fingerprint)?;
    for (index, other) in others.iter().enumerate() {
        let shard = Shard::read(other)?;
        shard.require_place(index + 2, split.count)?;
        shard.add_to(&mut inventory, &mut fingerprint)?;
    }

    join_multipliers(&mut inventory)?;

    let checkpoint = inventory.checkpoint(settings::read_sampling(&path, &metadata)?, fingerprint);
    let (tensors, text) = (Tensors::new(&path, inventory), TextSource::Gguf(metadata));
    Ok((checkpoint, Contents { settings, tensors, text }))
}

/// An NVFP4 matrix may have a `.scale` beside it, and an `.input_scale` for GPUs that round
/// activations to 4 bits, which we do not.
fn join_multipliers(inventory: &mut Inventory) -> Result<()> {
    let is_nvfp4 = |tensor: &StoredTensor| tensor.ty == Ok(WeightType::NVFP4);
    let matrices = inventory.tensors.extract_if(.., |_, (_, tensor)| is_nvfp4(tensor));
    for (name, (file, tensor)) in matrices.collect::<Vec<_>>() {
        let module = name.strip_suffix(".weight").unwrap_or(&name);
        inventory.take_multipliers(&format!("{module}.scale"), |scale| scale, file, &tensor)?;
        inventory.tensors.remove(&format!("{module}.input_scale"));
        inventory.insert(name, file, tensor)?;
    }
    inventory.multipliers.read(&inventory.files)
}

/// The few bytes of values that opening a file reads, if its header ends within `present` bytes.
pub fn needed_to_open(path: &Path, present: u64) -> Option<std::ops::Range<u64>> {
    const MOST_BYTES: u64 = 1 << 20;
    let header = header::read(&ModelFile::open(path).ok()?).ok()?;
    let divisors = header.tensors.into_iter().find(|tensor| tensor.name == ROPE_DIVISORS);
    let bytes = divisors.map_or(0..0, |tensor| tensor.bytes);
    (header.bytes <= present).then(|| bytes.start..bytes.end.min(bytes.start + MOST_BYTES))
}

/// A file's place among its model's shards, by its own header. Both count from 1.
#[derive(Clone, Copy)]
struct Split {
    number: usize,
    count: usize,
}

impl Split {
    fn read(path: &Path, metadata: &Metadata) -> Result<Self> {
        let split = settings::section(metadata, "split.");
        let fields = Fields::new(path, "split.", &split);
        // A merged file keeps these keys, set to 0.
        let read = |key| fields.whole(key, u16::MAX.into()).map(Option::unwrap_or_default);
        Ok(Self { number: read("no")? + 1, count: read("count")?.max(1) })
    }
}

struct Shard {
    file: ModelFile,
    header: Header,
    split: Split,
}

impl Shard {
    fn read(path: &Path) -> Result<Self> {
        let file = ModelFile::open(path)?;
        let header = header::read(&file)?;
        let split = Split::read(path, &header.metadata)?;
        let after = header.end..header.end + MAGIC.len() as u64;
        if split.count > 1 && after.end <= file.len && file.read(after)? == MAGIC {
            return Err(problem!(
                path,
                "is several GGUF shards joined with `cat`; keep the shards separate, and name any \
                 one of them"
            ));
        }
        Ok(Self { file, header, split })
    }

    fn name(&self) -> Result<ShardName<'_>> {
        let Split { number, count } = self.split;
        let name = ShardName::parse(&self.file.path).ok_or_else(|| {
            problem!(
                &self.file.path,
                "is shard {number} of {count}, and the others are found by name; call it \
                 NAME-{number:05}-of-{count:05}.gguf, and likewise the rest"
            )
        })?;
        self.require_place(name.number.into(), name.count.into())?;
        Ok(name)
    }

    fn require_place(&self, number: usize, count: usize) -> Result<()> {
        let Split { number: own_number, count: own_count } = self.split;
        if (own_number, own_count) == (number, count) {
            return Ok(());
        }
        Err(problem!(
            &self.file.path,
            "should be shard {number} of {count}, but its header says {own_number} of {own_count}"
        ))
    }

    fn add_to(self, inventory: &mut Inventory, fingerprint: &mut Fingerprint) -> Result<Metadata> {
        fingerprint.add_weights(&self.file, self.header.bytes, &self.header.tensors)?;
        inventory.add_file(&self.file, self.header.tensors)?;
        Ok(self.header.metadata)
    }
}
