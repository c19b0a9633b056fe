//! The hashes of a model's files, and the record of them in the state directory.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use queuellm_base::disk;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{MIB, Region};
use queuellm_base::show::hex;
use queuellm_io::{Extent, IoChoice, WeightFiles};

const READ_BYTES: u64 = 8 * MIB;
const GIT_HASH_DIGITS: usize = 40;

#[derive(Clone, Serialize, Deserialize)]
pub struct Hashed {
    /// The same in every copy of the model.
    pub name: String,
    path: String,
    pub bytes: u64,
    pub sha256: String,
    /// Git's hash, if that is the kind that the file was published with.
    #[serde(skip)]
    git: Option<String>,
}

impl Hashed {
    /// Reads the disk itself, and not the page cache.
    pub fn of(name: &str, path: &Path, published: Option<&str>) -> Result<Self> {
        let unreadable = |cause| failed!("cannot read {path:?}: {cause}");
        let file = WeightFiles::open(&[path.to_owned()], IoChoice::Auto, None)?;
        let metadata = fs::metadata(path).map_err(unreadable)?;
        let (bytes, mut sha256) = (metadata.len(), Sha256::new());
        let git = published.filter(|hash| hash.len() == GIT_HASH_DIGITS);
        let mut git = git.map(|_| Sha1::new_with_prefix(format!("blob {bytes}\0")));
        let mut buffer = Region::new(READ_BYTES as usize)?;
        for offset in (0..bytes).step_by(buffer.len()) {
            let len = READ_BYTES.min(bytes - offset) as usize;
            file.read(Extent { file: 0, offset, len }, &mut buffer, false)?;
            sha256.update(&buffer[..len]);
            git.iter_mut().for_each(|git| git.update(&buffer[..len]));
        }
        Ok(Self {
            name: name.to_owned(),
            path: fs::canonicalize(path).map_err(unreadable)?.display().to_string(),
            bytes,
            sha256: hex(&sha256.finalize()),
            git: git.map(|git| hex(&git.finalize())),
        })
    }

    pub fn is(&self, hash: &str) -> bool {
        self.sha256 == hash || self.git.as_deref() == Some(hash)
    }
}

/// A file for each model, named by its fingerprint, that lists the model's files.
pub struct Records {
    folder: PathBuf,
    all: Vec<(PathBuf, Vec<Hashed>)>,
}

impl Records {
    pub fn read(state_dir: &Path) -> Result<Self> {
        let (folder, mut all) = (state_dir.join("hashes"), Vec::new());
        let paths = fs::read_dir(&folder).into_iter().flatten().flatten().map(|it| it.path());
        // One with an extension is a record that was being written.
        for path in paths.filter(|path| path.extension().is_none()) {
            let read = || Ok::<_, std::io::Error>(serde_json::from_slice(&fs::read(&path)?)?);
            let files = read().map_err(|cause| failed!("cannot read {path:?}: {cause}; remove it"));
            all.push((path, files?));
        }
        Ok(Self { folder, all })
    }

    pub fn has(&self, fingerprint: &str) -> bool {
        self.all.iter().any(|(path, _)| path.ends_with(fingerprint))
    }

    /// The record of a model's file, and the hash that it had. Damage can change the fingerprint too,
    /// so the file is also looked for by its path.
    pub fn earlier(&self, fingerprint: &str, file: &Hashed) -> Option<(&Path, &str)> {
        let entries =
            || self.all.iter().flat_map(|(path, files)| files.iter().map(move |it| (path, it)));
        let own = entries().find(|(path, it)| path.ends_with(fingerprint) && it.name == file.name);
        let (path, found) = own.or_else(|| entries().find(|(_, it)| it.path == file.path))?;
        Some((path, &found.sha256))
    }

    pub fn write(&self, fingerprint: &str, files: &[Hashed]) -> Result<String> {
        let path = self.folder.join(fingerprint);
        let write = || {
            disk::create_folder(&self.folder)?;
            let (text, draft) = (serde_json::to_vec_pretty(files)?, path.with_extension("new"));
            disk::write_atomically(&path, &draft, |file| file.write(0, &text))
        };
        write().map_err(|cause| failed!("cannot write {path:?}: {cause}"))?;
        Ok(format!("later checks compare with {}", path.display()))
    }
}
