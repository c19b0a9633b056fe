//! `owner/name[@REVISION][:QUANT]`.

use std::fmt;

use super::cache::is_plain_path;

pub const MAIN: &str = "main";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelId {
    /// `owner/name`, which is safe in a URL and in a path.
    pub(crate) repository: String,
    /// A branch, a tag or a commit, which is safe in a path.
    pub(crate) revision: String,
    pub quant: Option<String>,
}

impl ModelId {
    /// Also takes the address of a model's page.
    pub fn parse(text: &str) -> Option<Self> {
        let address = text.strip_prefix("https://").unwrap_or(text);
        let page = ["huggingface.co/", "hf.co/"].iter().find_map(|host| address.strip_prefix(host));
        let text = page.map_or(text, |page| page.trim_end_matches('/'));
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        // The revision may also come last, unless the `@` is in the name of a file.
        let trailing =
            quant.filter(|quant| !quant.ends_with(".gguf")).and_then(|it| it.rsplit_once('@'));
        let (repository, revision, quant) = match (repository.split_once('@'), trailing) {
            (Some((repository, revision)), _) => (repository, revision, quant),
            (None, Some((quant, revision))) => (repository, revision, Some(quant)),
            (None, None) => (repository, MAIN, quant),
        };
        let (owner, name) = repository.split_once('/')?;
        let is_quant =
            |quant: &str| (1..=255).contains(&quant.len()) && !quant.contains(char::is_control);
        (is_name(owner) && is_name(name) && is_revision(revision) && quant.is_none_or(is_quant))
            .then(|| Self {
                repository: repository.into(),
                revision: revision.into(),
                quant: quant.map(Into::into),
            })
    }
}

/// The hub's own rules. The cache joins names with `--`, so none may contain it.
fn is_name(name: &str) -> bool {
    (1..=96).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && name.trim_matches(['-', '.']) == name
        && !name.contains("--")
        && !name.contains("..")
}

fn is_revision(revision: &str) -> bool {
    revision.len() <= 255 && is_plain_path(revision) && !revision.contains(char::is_whitespace)
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        if self.revision != MAIN {
            write!(f, "@{}", self.revision)?;
        }
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

#[test]
fn ids_are_told_from_paths() {
    for (text, id) in [
        ("a/b-1.7B", "a/b-1.7B"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("a/b@main", "a/b"),
        ("a/b@refs/pr/1:Q8_0", "a/b@refs/pr/1:Q8_0"),
        ("a/b:Q8_0@v1.0", "a/b@v1.0:Q8_0"),
        ("a/b:x@y.gguf", "a/b:x@y.gguf"),
    ] {
        assert_eq!(ModelId::parse(text).unwrap().to_string(), id);
    }
    for path in ["a", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "a/..", "a/b:", "a--b/c", "a/b c"]
    {
        assert_eq!(ModelId::parse(path), None, "{path}");
    }
    for revision in ["", "..", "../../x", "/x", "x/", "x y", "x\0"] {
        assert_eq!(ModelId::parse(&format!("a/b@{revision}")), None, "{revision}");
    }
}
