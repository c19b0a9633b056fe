//! A hub with one repository, `owner/model`, that records requests and misbehaves on demand.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// What the first request for a header asks for.
pub const HEADER_BYTES: usize = 256 << 10;
const PAGE: usize = 4;

/// What to do with one request for a file.
#[derive(Clone)]
pub enum Fault {
    Status(u16),
    /// 429, with this many seconds until the limit is reset.
    RateLimit(u32),
    /// A sound reply with only this many bytes.
    Shorten(usize),
    CutAfter(usize),
    /// Like `CutAfter`, but the connection stays open.
    StallAfter(usize),
    IgnoreRange,
    FlipBit,
    /// To the same path at this origin. An empty one makes the redirect relative.
    Redirect(String),
}

#[derive(Clone)]
pub struct Request {
    target: String,
    from: usize,
    last: Option<usize>,
    pub token: Option<String>,
}

#[derive(Clone)]
struct File {
    content: Vec<u8>,
    hash: String,
    size: u64,
    /// For requests that reach the end of the file.
    faults: VecDeque<Fault>,
    header_faults: VecDeque<Fault>,
}

#[derive(Default)]
struct State {
    commit: String,
    token: Option<String>,
    files: BTreeMap<String, File>,
    /// The files of earlier commits.
    history: BTreeMap<String, BTreeMap<String, File>>,
    tags: BTreeMap<String, String>,
    requests: Vec<Request>,
}

pub struct MockHub {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(Mutex::new(State { commit: COMMIT.into(), ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut stream in listener.incoming().flatten() {
                // A client may hang up at any point.
                let _ = read_request(&stream).and_then(|request| {
                    let mut state = shared.lock();
                    let is_stall = |file: &mut File| {
                        matches!(file.faults_for(&request).front(), Some(Fault::StallAfter(_)))
                    };
                    if state.file_for(&request).is_some_and(is_stall) {
                        stalled.push(stream.try_clone()?);
                    }
                    let reply = state.answer(request);
                    drop(state);
                    stream.write_all(&reply)
                });
            }
        });
        Self { address, state }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn put(&self, path: &str, content: Vec<u8>) {
        let (size, hash) = (content.len() as u64, hash(path, &content));
        let (faults, header_faults) = Default::default();
        let file = File { content, hash, size, faults, header_faults };
        self.state.lock().files.insert(path.into(), file);
    }

    pub fn remove(&self, path: &str) {
        self.state.lock().files.remove(path).unwrap();
    }

    pub fn claim_size(&self, path: &str, size: u64) {
        self.state.lock().files.get_mut(path).unwrap().size = size;
    }

    pub fn inject(&self, path: &str, faults: &[Fault]) {
        self.state.lock().files.get_mut(path).unwrap().faults.extend(faults.iter().cloned());
    }

    pub fn inject_in_header(&self, path: &str, faults: &[Fault]) {
        self.state.lock().files.get_mut(path).unwrap().header_faults.extend(faults.iter().cloned());
    }

    /// Moves `main` to a new commit, which later changes go into.
    pub fn set_commit(&self, commit: &str) {
        let state = &mut *self.state.lock();
        state
            .history
            .insert(std::mem::replace(&mut state.commit, commit.into()), state.files.clone());
    }

    pub fn tag(&self, name: &str) {
        let state = &mut *self.state.lock();
        state.tags.insert(name.replace('/', "%2F"), state.commit.clone());
    }

    /// Forgets the earlier commits.
    pub fn squash(&self) {
        self.state.lock().history.clear();
    }

    pub fn require_token(&self, token: &str) {
        self.state.lock().token = Some(token.into());
    }

    pub fn hash(&self, path: &str) -> String {
        self.state.lock().files[path].hash.clone()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// The bytes of a file that requests have asked for.
    pub fn bytes_asked(&self, path: &str) -> usize {
        let size = self.state.lock().files[path].content.len();
        let asked = |request: Request| request.last.map_or(size, |last| last + 1) - request.from;
        self.requests_for(path).map(asked).sum()
    }

    fn requests_for(&self, path: &str) -> impl Iterator<Item = Request> {
        let ending = format!("/{path}");
        self.requests()
            .into_iter()
            .filter(move |request| decode(&request.target).ends_with(&ending))
    }

    /// The offset of each request for a file.
    pub fn starts(&self, path: &str) -> Vec<usize> {
        self.requests_for(path).map(|request| request.from).collect()
    }

    /// The same without those that stop short of the file's end, as one for a header does.
    pub fn ranges(&self, path: &str) -> Vec<usize> {
        let size = self.state.lock().files[path].content.len();
        let requests = self.requests_for(path).filter(|request| request.reaches(size));
        requests.map(|request| request.from).collect()
    }
}

impl Request {
    fn reaches(&self, size: usize) -> bool {
        self.last.is_none_or(|last| last + 1 >= size)
    }
}

impl State {
    fn answer(&mut self, request: Request) -> Vec<u8> {
        self.requests.push(request.clone());
        if self.token.is_some() && request.token != self.token {
            return reply(401, "", b"");
        }
        let api = |kind| request.target.strip_prefix(&format!("/api/models/owner/model/{kind}/"));
        let no_revision = || reply(404, "x-error-code: RevisionNotFound\r\n", b"");
        if let Some(revision) = api("revision") {
            let found = |commit| reply(200, "", json!({"sha": commit}).to_string().as_bytes());
            self.commit_of(revision).map_or_else(no_revision, found)
        } else if let Some((commit, query)) =
            api("tree").and_then(|it| it.split_once("?recursive=true"))
        {
            let cursor = query.strip_prefix("&cursor=").map_or(0, |at| at.parse().unwrap());
            self.files_of(commit).map_or_else(no_revision, |files| page(files, commit, cursor))
        } else {
            let file = self.file_for(&request);
            file.map_or_else(|| reply(404, "", b""), |file| file.answer(&request))
        }
    }

    fn commit_of(&self, revision: &str) -> Option<&String> {
        let mut commits = self.history.keys().chain([&self.commit]);
        let named = if revision == "main" { Some(&self.commit) } else { self.tags.get(revision) };
        named.or_else(|| commits.find(|commit| commit.starts_with(revision)))
    }

    fn files_of(&mut self, commit: &str) -> Option<&mut BTreeMap<String, File>> {
        if commit == self.commit { Some(&mut self.files) } else { self.history.get_mut(commit) }
    }

    fn file_for(&mut self, request: &Request) -> Option<&mut File> {
        let (commit, path) =
            request.target.strip_prefix("/owner/model/resolve/")?.split_once('/')?;
        self.files_of(commit)?.get_mut(&decode(path))
    }
}

fn page(files: &BTreeMap<String, File>, commit: &str, cursor: usize) -> Vec<u8> {
    let entries = files.iter().skip(cursor).take(PAGE).map(|(path, File { size, hash, .. })| {
        let mut entry = json!({"type": "file", "path": path, "size": size, "oid": hash});
        if is_large(path) {
            (entry["oid"], entry["lfs"]) = (json!("0".repeat(40)), json!({"oid": hash}));
        }
        entry
    });
    let tree = format!("/api/models/owner/model/tree/{commit}?recursive=true");
    let link = format!("link: <{tree}&cursor={}>; rel=\"next\"\r\n", cursor + PAGE);
    let link = if cursor + PAGE < files.len() { &link } else { "" };
    reply(200, link, json!(entries.collect::<Vec<_>>()).to_string().as_bytes())
}

impl File {
    fn faults_for(&mut self, request: &Request) -> &mut VecDeque<Fault> {
        if request.reaches(self.content.len()) { &mut self.faults } else { &mut self.header_faults }
    }

    fn answer(&mut self, request: &Request) -> Vec<u8> {
        // The hub's CDN does this for its largest files.
        let Some(last) = request.last else { return reply(400, "", b"") };
        let fault = self.faults_for(request).pop_front();
        let (from, size) = (request.from, self.content.len());
        let end =
            if let Some(Fault::Shorten(count)) = fault { from + count } else { size.min(last + 1) };
        let range = format!("content-range: bytes {from}-{}/{size}\r\n", end - 1);
        let mut bytes = reply(206, &range, &self.content[from..end]);
        match fault {
            None | Some(Fault::Shorten(_)) => {}
            Some(Fault::RateLimit(seconds)) => {
                return reply(429, &format!("ratelimit: \"resolvers\";r=0;t={seconds}\r\n"), b"");
            }
            Some(Fault::Status(status)) => return reply(status, "", b""),
            Some(Fault::IgnoreRange) => return reply(200, "", &self.content),
            Some(Fault::Redirect(origin)) => {
                return reply(302, &format!("location: {origin}{}\r\n", request.target), b"");
            }
            Some(Fault::CutAfter(count) | Fault::StallAfter(count)) => {
                bytes.truncate(bytes.len() - (end - from) + count)
            }
            Some(Fault::FlipBit) => *bytes.last_mut().unwrap() ^= 1,
        }
        bytes
    }
}

fn read_request(stream: &TcpStream) -> io::Result<Request> {
    let mut lines = BufReader::new(stream).lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut request = Request {
        target: first.split(' ').nth(1).unwrap().into(),
        from: 0,
        last: None,
        token: None,
    };
    for line in lines {
        let line = line?;
        if let Some(range) = line.strip_prefix("range: bytes=") {
            let (from, last) = range.split_once('-').unwrap();
            (request.from, request.last) = (from.parse().unwrap(), last.parse().ok());
        } else if let Some(token) = line.strip_prefix("authorization: Bearer ") {
            request.token = Some(token.into());
        } else if line.is_empty() {
            break;
        }
    }
    Ok(request)
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} Mock\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

fn decode(path: &str) -> String {
    path.replace("%20", " ").replace("%23", "#")
}

fn is_large(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".gguf")
}

fn hash(path: &str, content: &[u8]) -> String {
    let hash = if is_large(path) {
        digest(&SHA256, content)
    } else {
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[format!("blob {}\0", content.len()).as_bytes(), content].concat(),
        )
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
