//! What to call a model that was given by its path, in front of those who need not know the path.

use std::path::Path;

/// The file's or the folder's name, without `.gguf` and a shard's number. A snapshot in the Hugging Face
/// cache is named by its repository, since its own name is a commit.
pub fn name_of_path(path: &Path) -> String {
    let mut names = path.iter().rev().map(|name| name.to_string_lossy());
    let own = names.next().unwrap_or_default();
    let repository = names.next().filter(|parent| parent == "snapshots").and_then(|_| names.next());
    if let Some((owner, name)) =
        repository.as_ref().and_then(|it| it.strip_prefix("models--")?.split_once("--"))
    {
        return format!("{owner}/{name}");
    }
    own.strip_suffix(".gguf")
        .map_or(&*own, |stem| without_shard(stem).map_or(stem, |it| it.0))
        .into()
}

/// `name-00002-of-00003` is one of three shards of `name`.
pub fn without_shard(stem: &str) -> Option<(&str, usize)> {
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (name, number) = rest.rsplit_once('-')?;
    number.parse::<usize>().ok().and(Some((name, count.parse().ok()?)))
}

#[test]
fn a_name_shows_no_folder_above_the_model() {
    for (path, name) in [
        ("/home/a/models/Tiny-1.7B/", "Tiny-1.7B"),
        ("tiny.Q4_K.gguf", "tiny.Q4_K"),
        ("a/big-Q8_0-00002-of-00003.gguf", "big-Q8_0"),
        ("a/best-of-3.gguf", "best-of-3"),
        ("/hub/models--owner--name/snapshots/12fd25f", "owner/name"),
        ("/hub/models--owner--name/snapshots/12fd25f/name-Q4_0.gguf", "name-Q4_0"),
        ("/runs/snapshots/step-100", "step-100"),
    ] {
        assert_eq!(name_of_path(Path::new(path)), name);
    }
}
