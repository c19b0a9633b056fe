//! A download from start to end: list, choose, announce, check, transfer, pin.

use std::path::PathBuf;

use tracing::subscriber::{NoSubscriber, with_default};

use super::cache::Repository;
use super::client::{Client, RemoteFile};
use super::files::OPTIONAL;
use super::needed::{Needed, add_description, needed, refusal, sum};
use super::outline::sparse_copy;
use super::pins::{self, Pin};
use super::progress::Progress;
use super::store::Store;
use super::{Checks, Download, ModelId, Outline, say};
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::machine::Awake;
use queuellm_base::memory::Bytes;
use queuellm_formats::SettingsCheck;

pub fn fetch(
    id: &ModelId,
    repository: &Repository,
    is_update: bool,
    checks: Checks,
) -> Result<PathBuf> {
    let (client, pin) = (Client::new(id)?, repository.pin(id)?);
    let (commit, files) = list(id, &client, pin.as_ref().filter(|_| !is_update))?;
    let store = Store { repository, client: &client, commit: &commit };
    let needed = needed(id, pin.as_ref().map(|pin| &*pin.model), &files, &store, checks.settings)?;
    let Download { bytes, lacking_bytes, folder, .. } = measure(&needed, &store);
    say(format_args!(
        "{id} is {}: downloading {} to {}",
        Bytes(bytes),
        Bytes(lacking_bytes),
        folder.display()
    ));
    store.check_free_space(lacking_bytes)?;
    let _awake = Awake::keep("QueueLLM is downloading a model");
    let mut progress = Progress::new(bytes);
    let (weights, others) = needed.split();
    others.iter().try_for_each(|file| store.add(file, &mut progress))?;
    match check_headers(id, &needed, &store, checks) {
        Err(error @ Error::Input(_)) => return Err(error),
        Err(trouble) => progress.note(format_args!("the headers go unchecked: {trouble}")),
        Ok(()) => {}
    }
    // Another process that finds the weights must also find these notes.
    store.note_absences(&files)?;
    weights.iter().try_for_each(|file| store.add(file, &mut progress))?;
    pins::save(repository, id, &Pin::new(id, &commit, needed.model), is_update)?;
    if is_update || pin.is_none() {
        store.publish(&id.revision, &files)?;
    }
    Ok(if needed.model.is_empty() { store.snapshot() } else { store.snapshot().join(needed.model) })
}

/// The same as far as the headers.
pub fn outline(id: &ModelId, repository: &Repository, check: SettingsCheck) -> Result<Outline> {
    let (client, pin) = (Client::new(id)?, repository.pin(id)?);
    let (commit, files) = list(id, &client, pin.as_ref())?;
    let store = Store { repository, client: &client, commit: &commit };
    let needed = needed(id, pin.as_ref().map(|pin| &*pin.model), &files, &store, check)?;
    needed.split().1.iter().try_for_each(|file| add_description(id, &store, file))?;
    say(format_args!("{id} is not downloaded; reading its headers"));
    let folder = sparse_copy(&needed.files, &store)?;
    let download = measure(&needed, &store);
    Ok(Outline { path: folder.path().join(needed.model), download, _folder: folder })
}

/// Whether a commit has an optional file that its snapshot lacks. The cache keeps the answer, if it
/// can be written.
pub fn has_gaps(id: &ModelId, repository: &Repository, commit: &str) -> Result<bool> {
    let client = Client::impatient(id)?;
    let (files, store) = (client.files(commit)?, Store { repository, client: &client, commit });
    let _ = store.note_absences(&files);
    let mut optional = files.iter().filter(|file| OPTIONAL.contains(&&*file.path));
    Ok(optional.any(|file| !store.snapshot().join(&file.path).is_file()))
}

/// The pinned commit, or else the one that the id's revision names now, and its files.
fn list(id: &ModelId, client: &Client, pin: Option<&Pin>) -> Result<(String, Vec<RemoteFile>)> {
    let Some(Pin { commit, .. }) = pin else {
        let commit = client.commit(&id.revision)?;
        return client.files(&commit).map(|files| (commit, files));
    };
    match client.files(commit) {
        Err(Error::Input(cause)) => Err(bad_input!(
            "the cache lacks part of {id}, which is pinned to the commit {commit}: {cause}; \
             `queuellm pull {id} --update` takes the newest instead"
        )),
        listed => listed.map(|files| (commit.clone(), files)),
    }
}

fn measure(needed: &Needed, store: &Store) -> Download {
    Download {
        bytes: sum(needed.files.iter().map(|file| file.size)),
        lacking_bytes: sum(needed.files.iter().map(|file| store.lacks(file))),
        free_bytes: store.free_bytes(),
        folder: store.repository.folder.clone(),
    }
}

/// Refuses a model that would be refused once it was downloaded.
fn check_headers(id: &ModelId, needed: &Needed, store: &Store, checks: Checks) -> Result<()> {
    let folder = sparse_copy(&needed.files, store)?;
    let open = || (checks.model)(&folder.path().join(needed.model));
    // Its warnings come when the model itself is opened.
    with_default(NoSubscriber::default(), open).map_err(|error| refusal(id, folder.path(), error))
}
