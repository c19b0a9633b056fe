//! A folder of objects, each a small JSON file that is named by its id.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Result;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::disk::{create_folder, write_atomically};
use queuellm_base::memory::KIB;
use queuellm_base::show::quoted;

pub const VERSION: u64 = 1;
pub const MAX_OBJECTS: usize = 10_000;
/// An object with the most metadata, all escaped, is about this large.
const MAX_OBJECT_BYTES: u64 = 64 * KIB;
/// A page ends with the object that takes it beyond this size.
const PAGE_BYTES: usize = 64 << 10;
/// What listing takes: every id, a page, and the object that is being read.
pub const LISTING_BYTES: u64 = 1024 * KIB;

/// The time of creation and then 64 other bits, so that ids sort by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub u128);

impl Id {
    /// With no `tag`, the low half is random.
    pub fn new(tag: Option<u64>) -> Self {
        let micros = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros());
        Self(micros << 64 | u128::from(tag.unwrap_or_else(|| RandomState::new().hash_one(()))))
    }
}

pub trait Object: Serialize + DeserializeOwned {
    const NOUN: &str;
    const PREFIX: &str;

    fn name_of(id: Id) -> String {
        format!("{}{:032x}", Self::PREFIX, id.0)
    }

    /// Only the spelling that we give is an id, so one is never a path.
    fn id_of(name: &str) -> Result<Id> {
        let digits = name.strip_prefix(Self::PREFIX).unwrap_or_default();
        let id = u128::from_str_radix(digits, 16).ok().map(Id);
        id.filter(|&id| Self::name_of(id) == name).ok_or_else(|| Self::not_found(name))
    }

    fn not_found(name: &str) -> ApiError {
        Kind::NotFound.error(format_args!("there is no {} {}", Self::NOUN, quoted(name)))
    }
}

/// Which objects a page has.
pub struct Listing {
    /// The last of the page before.
    pub after: Option<String>,
    pub limit: usize,
    pub is_oldest_first: bool,
}

pub struct Catalog<T> {
    pub root: PathBuf,
    objects: PhantomData<fn() -> T>,
}

/// Shuts out every other writer, in this process or another.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl<T: Object> Catalog<T> {
    pub fn new(root: PathBuf) -> Self {
        Self { root, objects: PhantomData }
    }

    /// With no extension, it is the object's folder.
    pub fn path(&self, id: Id, extension: &str) -> PathBuf {
        self.root.join(T::name_of(id)).with_extension(extension)
    }

    pub fn lock(&self) -> Result<Lock> {
        let file = create_folder(&self.root).and_then(|()| File::create(self.root.join("lock")));
        at(&self.root, file.and_then(|file| file.lock().map(|()| Lock(file))))
    }

    /// The ids that have a file with this extension, oldest first.
    pub fn ids(&self, extension: &str) -> Vec<Id> {
        let paths = fs::read_dir(&self.root).into_iter().flatten().flatten().map(|it| it.path());
        let paths = paths.filter(|path| path.extension().unwrap_or_default() == extension);
        let mut ids =
            Vec::from_iter(paths.filter_map(|path| T::id_of(path.file_stem()?.to_str()?).ok()));
        ids.sort_unstable();
        ids
    }

    pub fn read(&self, id: Id) -> Result<T> {
        let (path, name, mut bytes) = (self.path(id, "json"), T::name_of(id), Vec::new());
        match File::open(&path).and_then(|it| it.take(MAX_OBJECT_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(T::not_found(&name)),
            read => at(&path, read)?,
        };
        let damaged = |error| Kind::DataLoss.error(format_args!("{name} is damaged: {error}"));
        let object: Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if let Some(version) = object["queuellm"]["version"].as_u64().filter(|&it| it > VERSION) {
            let message =
                format!("{name} has version {version}, and this QueueLLM reads {VERSION}");
            return Err(Kind::Precondition.error(message));
        }
        serde_json::from_value(object).map_err(damaged)
    }

    pub fn write(&self, id: Id, object: &T, _: &Lock) -> Result<()> {
        let (path, draft) = (self.path(id, "json"), self.root.join("draft"));
        let written =
            write_atomically(&path, &draft, |it| it.write(0, &serde_json::to_vec(object)?));
        at(&path, written).map(drop)
    }

    /// OpenAI's list object, as text. What cannot be read is left out.
    pub fn page(&self, listing: &Listing, is_wanted: impl Fn(&T) -> bool) -> Result<String> {
        let after = listing.after.as_deref().map(T::id_of).transpose();
        let after = after.map_err(|error| error.about("after"))?;
        let mut ids = self.ids("json");
        if listing.is_oldest_first {
            ids.retain(|&id| after.is_none_or(|after| id > after));
        } else {
            ids.retain(|&id| after.is_none_or(|after| id < after));
            ids.reverse();
        }
        let objects = ids.into_iter().filter_map(|id| Some((id, self.read(id).ok()?)));
        let mut objects = objects.filter(|(_, object)| is_wanted(object));
        let (mut data, mut names) = (String::new(), Vec::new());
        while names.len() < listing.limit
            && data.len() < PAGE_BYTES
            && let Some((id, object)) = objects.next()
        {
            data += if names.is_empty() { "" } else { "," };
            data += &serde_json::json!(object).to_string();
            names.push(T::name_of(id));
        }
        let [first, last] = [names.first(), names.last()].map(|name| serde_json::json!(name));
        let more = objects.next().is_some();
        Ok(format!(
            r#"{{"object":"list","data":[{data}],"first_id":{first},"last_id":{last},"has_more":{more}}}"#
        ))
    }
}

pub fn at<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|error| Kind::Storage.error(format_args!("cannot use {path:?}: {error}")))
}
