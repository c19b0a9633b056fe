//! Finding what a `$ref` points to, within the schema.

use super::json::{Json, Kind};
use super::meter::{List, Meter, Result, refuse};
use queuellm_base::show::one_line;

const MAX_URI_BYTES: usize = 2048;
/// Keywords whose values are data, and those whose members' names are not keywords.
const DATA: [&str; 4] = ["const", "default", "enum", "examples"];
const BY_NAME: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// The root, or a schema with an `$id`. References inside it start from it.
struct Resource<'a> {
    uri: String,
    json: &'a Json,
}

pub struct References<'a> {
    resources: List<Resource<'a>>,
    /// A resource, a name in it, and the schema of that name.
    anchors: List<(u32, &'a str, &'a Json)>,
    /// The place of each reference, and its resource.
    bases: List<(u32, u32)>,
    meter: Meter,
}

impl<'a> References<'a> {
    /// Each root is a schema of its own, to which the references in it are relative.
    pub fn new(roots: impl Iterator<Item = &'a Json>, meter: &Meter) -> Result<Self> {
        let (resources, anchors, bases) = (meter.list(), meter.list(), meter.list());
        let mut found = Self { resources, anchors, bases, meter: meter.clone() };
        for json in roots {
            let base = found.resources.push(Resource { uri: String::new(), json })?;
            found.scan(json, base)?;
        }
        found.bases.sort_unstable();
        Ok(found)
    }

    fn scan(&mut self, json: &'a Json, mut base: u32) -> Result<()> {
        let text = |name| json.get(name).and_then(Json::as_str);
        let id = text("$id").or(text("id")).unwrap_or_default();
        let (path, fragment) = id.split_once('#').unwrap_or((id, ""));
        if !path.is_empty() {
            let uri = self.absolute(base, path, json.at)?;
            self.meter.keep(uri.capacity() + 32)?;
            base = self.resources.push(Resource { uri, json })?;
        }
        let names = [fragment, text("$anchor").unwrap_or_default()];
        self.anchors
            .extend(names.iter().filter(|it| !it.is_empty()).map(|&it| (base, it, json)))?;
        self.bases.extend(json.get("$ref").map(|reference| (reference.at, base)))?;
        for member in json.members().iter().filter(|member| !DATA.contains(&&*member.name)) {
            if BY_NAME.contains(&&*member.name) {
                member.value.members().iter().try_for_each(|it| self.scan(&it.value, base))?;
            } else {
                self.scan(&member.value, base)?;
            }
        }
        json.items().iter().try_for_each(|item| self.scan(item, base))
    }

    fn absolute(&self, base: u32, path: &str, at: u32) -> Result<String> {
        let base = &self.resources[base as usize].uri;
        if base.len() + path.len() > MAX_URI_BYTES {
            return refuse(at, format!("a URI is beyond the limit of {MAX_URI_BYTES} bytes"));
        }
        let kept = if path.contains(':') {
            0
        } else if path.starts_with('/') {
            base.match_indices('/').nth(2).map_or(base.len(), |(slash, _)| slash)
        } else {
            base.rfind('/').map_or(0, |slash| slash + 1)
        };
        Ok([&base[..kept], path.trim_start_matches("./")].concat())
    }

    /// `reference` is the value of a `$ref`.
    pub fn resolve(&self, reference: &Json) -> Result<&'a Json> {
        let Some(text) = reference.as_str() else {
            return refuse(reference.at, "\"$ref\" must be a string");
        };
        self.meter.work(self.resources.len() + self.anchors.len())?;
        let _copies = self.meter.charge(8 * text.len())?;
        let place = self.bases.binary_search_by_key(&reference.at, |&(at, _)| at);
        let base = place.map_or(0, |index| self.bases[index].1);
        let (path, fragment) = text.split_once('#').unwrap_or((text, ""));
        let resource = if path.is_empty() {
            Some(base as usize)
        } else {
            let uri = self.absolute(base, path, reference.at)?;
            self.resources.iter().position(|resource| resource.uri == uri)
        };
        match resource.and_then(|resource| self.find(resource, &percent_decoded(fragment))) {
            Some(target) => Ok(target),
            None => {
                let cause = format!("\"$ref\" {} is not in this schema", one_line(text, 100));
                refuse(reference.at, cause)
            }
        }
    }

    fn find(&self, resource: usize, fragment: &str) -> Option<&'a Json> {
        if !fragment.is_empty() && !fragment.starts_with('/') {
            let anchor =
                self.anchors.iter().find(|it| (it.0 as usize, it.1) == (resource, fragment));
            return Some(anchor?.2);
        }
        fragment.split('/').skip(1).try_fold(
            self.resources[resource].json,
            |json, step| match &json.kind {
                Kind::Array(items) => items.get(step.parse::<usize>().ok()?),
                _ => json.get(&step.replace("~1", "/").replace("~0", "~")),
            },
        )
    }
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::with_capacity(text.len());
    bytes.extend(pieces.next().unwrap_or_default().bytes());
    for piece in pieces {
        match piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].iter().chain(&piece.as_bytes()[2..])),
            None => bytes.extend(b"%".iter().chain(piece.as_bytes())),
        }
    }
    String::from_utf8(bytes).unwrap_or_else(|_| text.into())
}
