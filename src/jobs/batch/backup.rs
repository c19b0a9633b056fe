//! A private copy of the output, from which the output is restored if another program changes it.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::storage::{Part, folder_of, is_same_file, open_locked};
use queuellm_base::disk::{self, Stamp, sync_folder};
use queuellm_openai::Json;

/// A changed output is left alone until it has been still for this long, since its writer may not
/// have finished.
const SETTLE: Duration = Duration::from_secs(1);
/// How long the end of a run waits for that.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// An output file and its copy, which hold the same bytes unless `disturbed` is set.
pub struct BackedFile {
    /// As the user gave it. A link is followed anew at each check, since `sed -i` replaces it.
    path: PathBuf,
    file: File,
    copy: File,
    /// The copy up to the end of its last whole record.
    length: u64,
    /// What was last seen at the path, and since when. Meanwhile records go to the copy alone.
    disturbed: Option<(Option<Stamp>, Instant)>,
}

impl BackedFile {
    /// `copy` is an empty scratch file.
    pub fn new(path: PathBuf, file: File, copy: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        append_part(&file, 0..length, &copy)?;
        Ok(Self { path, file, copy, length, disturbed: None })
    }

    pub fn append(&mut self, record: Json<'_>) -> io::Result<()> {
        let (start, is_intact) = (self.length, self.disturbed.is_none() && self.is_in_place());
        self.length += write_record(record, &self.copy)?;
        match is_intact {
            true => append_part(&self.copy, start..self.length, &self.file),
            false => self.watch(),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        disk::sync(&self.file)
    }

    /// Notices a change of the file's identity or length, and restores the file once it has settled.
    pub fn watch(&mut self) -> io::Result<()> {
        if self.disturbed.is_none() && self.is_in_place() {
            return Ok(());
        }
        let seen = fs::metadata(&self.path).ok().as_ref().map(Stamp::of);
        match self.disturbed {
            Some((before, since)) if before == seen && since.elapsed() >= SETTLE => self.restore(),
            Some((before, _)) if before == seen => Ok(()),
            _ => {
                self.disturbed = Some((seen, Instant::now()));
                Ok(())
            }
        }
    }

    /// Succeeds only if the path holds every record, byte for byte.
    pub fn finish(&mut self) -> io::Result<()> {
        let start = Instant::now();
        self.watch()?;
        while self.disturbed.is_some() && start.elapsed() < LAST_WAIT {
            std::thread::sleep(SETTLE / 20);
            self.watch()?;
        }
        if !self.is_whole() {
            self.restore()?;
            if !self.is_whole() {
                return Err(io::Error::other("another program keeps changing it"));
            }
        }
        self.sync()
    }

    /// Saves the records under a new name, beside the output or else among the temporary files.
    pub fn rescue(&self) -> io::Result<PathBuf> {
        let save_in = |folder: &Path| {
            let saved = new_file_in(folder, &self.path, "saved-")?;
            append_part(&self.copy, 0..self.length, saved.as_file())?;
            disk::sync_all(saved.as_file())?;
            Ok(saved.keep()?.1)
        };
        save_in(folder_of(&self.path)).or_else(|_: io::Error| save_in(&std::env::temp_dir()))
    }

    fn is_whole(&self) -> bool {
        self.is_in_place()
            && have_same_start(&self.file, &self.copy, self.length).is_ok_and(|same| same)
    }

    fn is_in_place(&self) -> bool {
        let (Ok(found), Ok(own)) = (fs::metadata(&self.path), self.file.metadata()) else {
            return false;
        };
        is_same_file(&found, &own) && own.len() == self.length
    }

    /// Completes a file that holds the start of the records. Any other file is renamed, and kept.
    fn restore(&mut self) -> io::Result<()> {
        self.reopen()?;
        let mut valid_bytes = self.file.metadata()?.len();
        let mut moved = String::new();
        if valid_bytes > self.length || !have_same_start(&self.file, &self.copy, valid_bytes)? {
            moved = format!(", and the changed file is now {:?}", move_aside(&self.path)?);
            self.reopen()?;
            valid_bytes = 0;
        }
        append_part(&self.copy, valid_bytes..self.length, &self.file)?;
        self.sync()?;
        sync_folder(folder_of(&self.path))?;
        self.disturbed = None;
        let path = &self.path;
        tracing::warn!("another program changed {path:?}: its records were written again{moved}");
        Ok(())
    }

    /// Takes the file that is now at the path, or makes one that is as private as the last.
    fn reopen(&mut self) -> io::Result<()> {
        let own = self.file.metadata()?;
        match fs::metadata(&self.path) {
            Ok(found) if is_same_file(&found, &own) => {}
            Ok(found) if found.is_file() => self.file = open_locked(&self.path, false)?,
            Ok(_) => return Err(io::Error::other("it is no longer a file")),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(folder_of(&self.path))?;
                self.file = open_locked(&self.path, true)?;
                // Some file systems have no permissions.
                let _ = self.file.set_permissions(own.permissions());
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Renames an output that another program has changed, and returns its new path.
pub fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let changed = path.canonicalize()?;
    let aside = new_file_in(folder_of(&changed), &changed, "changed-")?.into_temp_path();
    fs::rename(&changed, &aside)?;
    Ok(aside.keep()?)
}

/// Returns the record's length.
pub fn write_record(record: Json<'_>, file: &File) -> io::Result<u64> {
    let (mut writer, mut length) = (BufWriter::new(file), 0);
    for block in record.blocks() {
        writer.write_all(block.as_bytes())?;
        length += block.len() as u64;
    }
    writer.flush().map(|()| length)
}

fn append_part(from: &File, bytes: Range<u64>, to: &File) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(32 << 10, to);
    io::copy(&mut Part(from, bytes), &mut writer)?;
    writer.flush()
}

fn have_same_start(a: &File, b: &File, length: u64) -> io::Result<bool> {
    Ok(Part(a, 0..length).digest()? == Part(b, 0..length).digest()?)
}

/// A file named after `output`, as in `out.jsonl.saved-Ab12Cd`.
fn new_file_in(folder: &Path, output: &Path, tag: &str) -> io::Result<tempfile::NamedTempFile> {
    let name = output.with_added_extension(tag);
    tempfile::Builder::new().prefix(name.file_name().unwrap_or_default()).tempfile_in(folder)
}
