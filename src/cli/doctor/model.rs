//! `doctor --model`: reads every byte of a model and its mirrors, measures their disks, and tries the GPU
//! on its operations.

use std::path::{Path, PathBuf};

use super::describe_disk;
use super::hashes::{Hashed, Records};
use super::table::Table;
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::machine;
use queuellm_base::memory::Bytes;
use queuellm_config::Settings;
use queuellm_formats::{Checkpoint, TextSource, safetensors};
use queuellm_hub::published_hash;
use queuellm_io::{IoChoice, measure_disks};

/// The model, or one of its mirrors.
struct ModelCopy {
    part: &'static str,
    checkpoint: Checkpoint,
    /// The weights, and then the settings and the tokenizer, each under a name that all copies share.
    files: Vec<(String, PathBuf)>,
}

impl ModelCopy {
    fn open(part: &'static str, path: &Path) -> Result<Self> {
        let (checkpoint, text) = Checkpoint::open(path)?;
        let shards = checkpoint.files.iter().zip(1..);
        let mut files = Vec::from_iter(shards.map(|(it, n)| (format!("shard {n}"), it.clone())));
        if let TextSource::Folder(folder) = text {
            let texts = safetensors::text_files(&folder).map(|it| (it.into(), folder.join(it)));
            files.extend(texts.filter(|(_, path)| path.is_file()));
        }
        Ok(Self { part, checkpoint, files })
    }

    fn published(&self, name: &str) -> Option<String> {
        published_hash(&self.files.iter().find(|(own, _)| own == name)?.1)
    }
}

/// Returns how many checks failed.
pub fn examine(settings: &Settings, is_json: bool) -> Result<usize> {
    let model = queuellm_hub::resolve_local(settings.model()?)?;
    let (records, mut table) = (Records::read(&settings.state_dir()?)?, Table::begin(is_json)?);
    let mirrors = settings.mirror.iter().map(|path| ("mirror", path));
    let mut copies = Vec::<ModelCopy>::new();
    for (part, path) in [("model", &model)].into_iter().chain(mirrors) {
        let copy = ModelCopy::open(part, path);
        let fingerprint = copy.as_ref().map_err(Clone::clone).and_then(|copy| {
            let own = &copy.checkpoint.fingerprint;
            match copies.first().is_none_or(|first| first.checkpoint.fingerprint == *own) {
                true => Ok(own.clone()),
                false => Err(failed!("{path:?} differs from the first copy: it has {own}")),
            }
        });
        table.add(part, "fingerprint", fingerprint)?;
        copies.extend(copy);
    }

    let mut checker = Checker { table, records, copies: &copies, first: Vec::new() };
    for (index, copy) in copies.iter().enumerate() {
        checker.measure(copy)?;
        let hashes = checker.check(copy)?;
        if index == 0 {
            checker.first = hashes;
        }
    }
    let Checker { mut table, records, first, .. } = checker;
    if table.failures == 0 && !records.has(&copies[0].checkpoint.fingerprint) {
        table.add("model", "record", records.write(&copies[0].checkpoint.fingerprint, &first))?;
    }
    let engine = settings.engine_with(|_| Ok(model.clone()), queuellm_hub::resolve_local);
    match engine.ok().and_then(|engine| queuellm_engine::examine_gpu(&engine)) {
        Some(Err(Error::Input(cause))) => table.note("gpu", "this model", cause)?,
        Some(outcome) => table.add("gpu", "this model", outcome)?,
        None => {}
    }
    table.end()
}

struct Checker<'a> {
    table: Table,
    records: Records,
    copies: &'a [ModelCopy],
    /// The hashes of the first copy, once it has been read.
    first: Vec<Hashed>,
}

impl Checker<'_> {
    fn measure(&mut self, ModelCopy { part, checkpoint, .. }: &ModelCopy) -> Result<()> {
        match measure_disks(&checkpoint.files, IoChoice::Auto) {
            Ok(disks) => disks.iter().try_for_each(|disk| {
                let detail = format!("{}, with {}", describe_disk(disk), disk.path);
                self.table.add(part, "read rate", Ok(detail))
            }),
            Err(error) => self.table.add(part, "read rate", Err(error)),
        }
    }

    /// Returns the hashes of the files that could be read.
    fn check(&mut self, copy: &ModelCopy) -> Result<Vec<Hashed>> {
        let (mut hashes, fingerprint) = (Vec::new(), &copy.checkpoint.fingerprint);
        let twins = self.copies.iter().filter(|it| it.checkpoint.fingerprint == *fingerprint);
        let hash = |(name, path): &(String, PathBuf)| {
            let published =
                [copy].into_iter().chain(twins.clone()).find_map(|it| it.published(name));
            Ok((Hashed::of(name, path, published.as_deref())?, published))
        };
        for files in copy.files.chunks(machine::compute_cores()) {
            let outcomes: Vec<Result<_>> = std::thread::scope(|scope| {
                let threads = Vec::from_iter(files.iter().map(|file| scope.spawn(|| hash(file))));
                let died = |_| Err(failed!("a thread that hashes has died"));
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(died)).collect()
            });
            for ((_, path), outcome) in files.iter().zip(outcomes) {
                let (file, published) = match outcome {
                    Ok(both) => both,
                    Err(error) => {
                        self.table.add(copy.part, "hash", Err(error))?;
                        continue;
                    }
                };
                let name = format!("{} ({})", path.display(), Bytes(file.bytes));
                match self.compare(&name, &file, published, fingerprint) {
                    Some(verdict) => self.table.add(copy.part, "hash", verdict)?,
                    None => {
                        let own = &file.sha256;
                        let detail =
                            format!("{name} has no hash to compare with; its own is {own}");
                        self.table.note(copy.part, "hash", detail)?;
                    }
                }
                hashes.push(file);
            }
        }
        Ok(hashes)
    }

    /// None if nothing says what the file's hash should be.
    fn compare(
        &self,
        name: &str,
        file: &Hashed,
        published: Option<String>,
        fingerprint: &str,
    ) -> Option<Result<String>> {
        let (whose, hash, remedy) = if let Some(hash) = &published {
            ("published", &**hash, "it is damaged; download it again".to_owned())
        } else if let Some((record, hash)) = self.records.earlier(fingerprint, file) {
            (
                "recorded",
                hash,
                format!("it is damaged, unless you changed it: then remove {record:?}"),
            )
        } else {
            let is_twin = self.copies[0].checkpoint.fingerprint == fingerprint;
            let first = self.first.iter().find(|it| is_twin && it.name == file.name)?;
            ("first copy's", &*first.sha256, "nothing says which of the two is right".to_owned())
        };
        Some(match file.is(hash) {
            true => Ok(format!("{name} has the {whose} hash")),
            false => Err(failed!("{name} does not have the {whose} hash, {hash}: {remedy}")),
        })
    }
}
