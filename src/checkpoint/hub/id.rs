//! `owner/name[:QUANT]`.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelId {
    /// `owner/name`, which is safe in a URL and in a path.
    pub(super) repository: String,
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
        let (owner, name) = repository.split_once('/')?;
        let is_quant =
            |quant: &str| (1..=255).contains(&quant.len()) && !quant.contains(char::is_control);
        (is_name(owner) && is_name(name) && quant.is_none_or(is_quant))
            .then(|| Self { repository: repository.into(), quant: quant.map(Into::into) })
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

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

#[test]
fn ids_are_told_from_paths() {
    for (text, id) in [
        ("a/b-1.7B", "a/b-1.7B"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("https://huggingface.co/a/b/", "a/b"),
    ] {
        assert_eq!(ModelId::parse(text).unwrap().to_string(), id);
    }
    for path in ["a", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "a/..", "a/b:", "a--b/c", "a/b c"]
    {
        assert_eq!(ModelId::parse(path), None, "{path}");
    }
}
