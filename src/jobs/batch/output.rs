//! The output file: locked, repaired, and then only appended to.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::backup::{BackedFile, write_record};
use super::record::{self, Content, StoredLine, StoredRecord};
use super::resume::{self, ExistingOutput};
use super::scan::ScannedInput;
use super::storage::{Part, folder_of, is_same_file, open_locked, scratch_file};
use queuellm_base::disk::{self, sync_folder, write_atomically};
use queuellm_base::error::{Error, Result, bad_input, failed};
use queuellm_engine::ModelInfo;
use queuellm_openai::Json;

/// An output that nothing has been written to yet.
pub struct Destination {
    name: String,
    /// With its links not followed.
    given: PathBuf,
    target: Target,
}

enum Target {
    /// A pipe or a terminal, which cannot be resumed.
    Stream(File),
    Absent(PathBuf),
    Present(PathBuf, File),
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

impl Destination {
    pub fn open(path: &Path, input: Option<&Path>) -> Result<Self> {
        let input = input.and_then(|input| fs::metadata(input).ok());
        let is_stdout = is_stdout(path);
        let name = if is_stdout { "standard output".to_owned() } else { format!("{path:?}") };
        let open = || match fs::metadata(path) {
            _ if is_stdout => Ok(Target::Stream(io::stdout().as_fd().try_clone_to_owned()?.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(Target::Absent(std::path::absolute(path)?))
            }
            Ok(found) if !found.is_file() => Ok(Target::Stream(File::create(path)?)),
            Ok(found) if input.as_ref().is_some_and(|input| is_same_file(input, &found)) => {
                Err(io::Error::other("it is the input"))
            }
            _ => Ok(Target::Present(path.canonicalize()?, open_locked(path, false)?)),
        };
        let refuse = |error| bad_input!("cannot write to {name}: {error}");
        let target = open().map_err(refuse)?;
        let given = std::path::absolute(path).map_err(refuse)?;
        Ok(Self { name, given, target })
    }

    /// Set if it can be resumed.
    pub fn path(&self) -> Option<&Path> {
        match &self.target {
            Target::Absent(path) | Target::Present(path, _) => Some(path),
            Target::Stream(_) => None,
        }
    }

    /// Where `--redo` puts the answers that it replaces.
    pub fn replaced_path(&self) -> Option<PathBuf> {
        self.path().map(replaced_beside)
    }

    /// The pipe or the terminal, or else the file's path.
    pub(super) fn into_stream(self) -> Result<File, PathBuf> {
        match self.target {
            Target::Stream(file) => Ok(file),
            Target::Absent(path) | Target::Present(path, _) => Err(path),
        }
    }

    /// Where scratch files go. The system's own folder for them is often memory.
    pub fn folder(&self) -> PathBuf {
        self.path().map_or_else(std::env::temp_dir, |path| folder_of(path).to_owned())
    }

    pub fn examine(&self, scanned: &ScannedInput) -> Result<ExistingOutput> {
        match &self.target {
            Target::Present(_, file) => ExistingOutput::examine(file, &self.name, scanned),
            Target::Absent(_) | Target::Stream(_) => Ok(ExistingOutput::default()),
        }
    }

    pub fn check_model(
        &self,
        existing: &ExistingOutput,
        model: &ModelInfo,
        mix_numerics: bool,
    ) -> Result<()> {
        existing.check_model(&self.name, model, mix_numerics)
    }

    /// Leaves the file with just the records that stay, and ready for more.
    pub fn begin(self, scanned: &ScannedInput, existing: &ExistingOutput) -> Result<Output> {
        let copy = self.path().map(|path| scratch_file(folder_of(path))).transpose()?;
        let prepare = || match self.target {
            Target::Stream(file) => Ok(file),
            Target::Absent(path) => {
                let file = open_locked(&path, true)?;
                if file.metadata()?.len() > 0 {
                    return Err(io::Error::other("another program has just written it"));
                }
                sync_folder(folder_of(&path)).map(|()| file)
            }
            Target::Present(path, old) if existing.stale_errors + existing.stale_answers > 0 => {
                rewrite(&path, &old, scanned, existing)
            }
            Target::Present(_, mut file) => {
                if file.metadata()?.len() > existing.whole_bytes {
                    file.set_len(existing.whole_bytes)?;
                }
                file.write_all(if existing.lacks_newline { b"\n" } else { b"" }).map(|()| file)
            }
        };
        let sink = prepare().and_then(|file| match copy {
            Some(copy) => BackedFile::new(self.given, file, copy).map(Sink::File),
            None => Ok(Sink::Stream(file)),
        });
        let sink = sink.map_err(unwritable(&self.name))?;
        Ok(Output { name: self.name, sink, is_synced: true })
    }
}

fn unwritable(name: &str) -> impl Fn(io::Error) -> Error {
    move |error| failed!("cannot write to {name}: {error}")
}

/// Replaces the file in one step, so that a crash leaves either the old one or the new.
fn rewrite(
    path: &Path,
    old: &File,
    scanned: &ScannedInput,
    existing: &ExistingOutput,
) -> io::Result<File> {
    let draft = path.with_added_extension("queuellm-tmp");
    if existing.stale_answers > 0 {
        set_answers_aside(&replaced_beside(path), old, scanned, existing)?;
    }
    let fill = |_: &_| {
        // It is filled through the locked handle that the run goes on appending to.
        let file = open_locked(&draft, false)?;
        copy_records(old, &file, existing, |line| resume::stays(line, scanned)).map(|()| file)
    };
    write_atomically(path, &draft, fill).map(|(_, file)| file)
}

fn replaced_beside(output: &Path) -> PathBuf {
    output.with_added_extension("replaced")
}

/// A `--redo` with a mistyped option would otherwise cost the whole run.
fn set_answers_aside(
    path: &Path,
    old: &File,
    scanned: &ScannedInput,
    existing: &ExistingOutput,
) -> io::Result<()> {
    let file = open_locked(path, true)?;
    // A kill may have left a part of a record.
    let lines = record::read_all(&file, file.metadata()?.len());
    if let Some(torn) = lines.last().transpose()?.filter(|line| !line.is_ended) {
        file.set_len(torn.bytes.start)?;
    }
    copy_records(old, &file, existing, |line| {
        let is_answer = matches!(line.content, Content::Record(StoredRecord { error: None, .. }));
        Ok(is_answer && !resume::stays(line, scanned)?)
    })?;
    disk::sync(&file)
}

fn copy_records(
    old: &File,
    file: &File,
    existing: &ExistingOutput,
    is_wanted: impl Fn(&StoredLine) -> Result<bool>,
) -> io::Result<()> {
    file.set_permissions(old.metadata()?.permissions())?;
    let mut copy = BufWriter::new(file);
    for line in record::read_all(old, existing.whole_bytes) {
        let line = line?;
        if is_wanted(&line).map_err(io::Error::other)? {
            io::copy(&mut Part(old, line.bytes), &mut copy)?;
            copy.write_all(if line.is_ended { b"" } else { b"\n" })?;
        }
    }
    copy.flush()
}

pub struct Output {
    name: String,
    sink: Sink,
    is_synced: bool,
}

enum Sink {
    Stream(File),
    File(BackedFile),
}

impl Output {
    /// False if the reader of a pipe has gone, as `head` does, which is no failure.
    pub fn append(&mut self, record: Json<'_>) -> Result<bool> {
        let written = match &mut self.sink {
            Sink::Stream(stream) => write_record(record, stream).map(drop),
            Sink::File(file) => file.append(record),
        };
        self.is_synced = false;
        match written {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            Err(error) => Err(unwritable(&self.name)(error)),
        }
    }

    /// Restores a file that another program has changed.
    pub fn watch(&mut self) -> Result<()> {
        let Sink::File(file) = &mut self.sink else { return Ok(()) };
        file.watch().map_err(unwritable(&self.name))
    }

    pub fn sync(&mut self) -> Result<()> {
        match (std::mem::replace(&mut self.is_synced, true), &self.sink) {
            (false, Sink::File(file)) => file.sync().map_err(unwritable(&self.name)),
            _ => Ok(()),
        }
    }

    /// Leaves every record at the output's path, or else says where they are.
    pub fn finish(self) -> Result<()> {
        let Sink::File(mut file) = self.sink else { return Ok(()) };
        let Err(error) = file.finish() else { return Ok(()) };
        let error = unwritable(&self.name)(error);
        Err(match file.rescue() {
            Ok(path) => failed!(
                "{error}. The records so far are saved in {path:?}: give that as --output to go on"
            ),
            Err(cause) => failed!("{error}. The records could not be saved elsewhere: {cause}"),
        })
    }
}
