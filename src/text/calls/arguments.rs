//! Turns a call's arguments into JSON as their bytes come.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::reply::{Kinds, Reply};
use super::{MARKER_BYTES, TaggedArguments};

/// No number that a grammar allows is nearly this long, unless its digits go on for their own sake.
const MOST_WORD_BYTES: usize = 4096;

/// The most that [`escape`] writes for a byte.
pub fn escaped_length(byte: u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => 6,
        _ => 1,
    }
}

fn escape(bytes: &[u8], json: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => json.extend([b'\\', byte]),
            b'\n' => json.extend(br"\n"),
            b'\r' => json.extend(br"\r"),
            b'\t' => json.extend(br"\t"),
            ..b' ' => json.extend(format!("\\u{byte:04x}").bytes()),
            _ => json.push(byte),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lexeme {
    Outside,
    String,
    Escape,
    /// Between two quoting markers.
    RawString,
    BareKey,
}

/// Reads one array or object, of JSON or of its bare form.
pub struct JsonReader {
    is_bare: bool,
    lexeme: Lexeme,
    /// For each open bracket, whether it is an object's.
    open: Vec<bool>,
    awaits_key: bool,
}

impl JsonReader {
    pub fn new(is_bare: bool) -> Self {
        Self { is_bare, lexeme: Lexeme::Outside, open: Vec::new(), awaits_key: false }
    }

    /// True if the byte ends the value.
    pub fn push(&mut self, byte: u8, json: &mut Vec<u8>) -> bool {
        let (is_marker, awaits_key) =
            (MARKER_BYTES.contains(&byte), std::mem::take(&mut self.awaits_key));
        match (self.lexeme, byte) {
            (Lexeme::String, b'"') => self.lexeme = Lexeme::Outside,
            (Lexeme::String, b'\\') => self.lexeme = Lexeme::Escape,
            (Lexeme::String | Lexeme::Escape, _) => self.lexeme = Lexeme::String,
            (Lexeme::RawString | Lexeme::Outside, _) if is_marker => {
                let opens = self.lexeme == Lexeme::Outside;
                self.lexeme = if opens { Lexeme::RawString } else { Lexeme::Outside };
                json.push(b'"');
                return false;
            }
            (Lexeme::RawString, _) => {
                escape(&[byte], json);
                return false;
            }
            (Lexeme::BareKey, b':') => {
                json.push(b'"');
                self.lexeme = Lexeme::Outside;
            }
            (Lexeme::BareKey, _) => {}
            (Lexeme::Outside, b']' | b'}') => _ = self.open.pop(),
            (Lexeme::Outside, _) if awaits_key => {
                json.push(b'"');
                self.lexeme = Lexeme::BareKey;
            }
            (Lexeme::Outside, b'"') => self.lexeme = Lexeme::String,
            (Lexeme::Outside, b'[' | b'{' | b',') => {
                self.open.extend((byte != b',').then_some(byte == b'{'));
                self.awaits_key = self.is_bare && self.open.last() == Some(&true);
            }
            (Lexeme::Outside, _) => {}
        }
        json.push(byte);
        self.open.is_empty()
    }
}

/// Reads arguments that each have tags of their own.
pub struct TaggedReader {
    reply: Arc<Reply>,
    tool: String,
    syntax: TaggedArguments,
    /// These four are the syntax's, as bytes.
    before_key: Vec<u8>,
    after_key: Vec<u8>,
    after_value: Vec<u8>,
    after_arguments: Vec<Vec<u8>>,
    state: State,
    held: Vec<u8>,
    keys: BTreeSet<Vec<u8>>,
    /// The key has come before, which a grammar cannot prevent if it is not declared.
    is_repeat: bool,
}

enum State {
    Between,
    Key,
    /// In the name of the value's type, which ends with this.
    Type(Vec<u8>),
    /// In a value that is a string, unless it turns out to be one of these.
    Undecided(Kinds),
    String,
    /// In a value that is not a string.
    Word,
    Container(JsonReader),
}

impl TaggedReader {
    pub fn new(reply: &Arc<Reply>, tool: &str, syntax: TaggedArguments) -> Self {
        let format = &reply.format;
        Self {
            reply: Arc::clone(reply),
            tool: tool.to_owned(),
            syntax,
            before_key: format.bytes(syntax.before_key),
            after_key: format.bytes(syntax.after_key),
            after_value: format.bytes(syntax.after_value),
            after_arguments: format
                .syntax
                .after_arguments
                .iter()
                .map(|it| format.bytes(it))
                .collect(),
            state: State::Between,
            held: Vec::new(),
            keys: BTreeSet::new(),
            is_repeat: false,
        }
    }

    /// True if the byte ends the call.
    pub fn push(&mut self, byte: u8, json: &mut Vec<u8>) -> bool {
        self.held.push(byte);
        match &self.state {
            State::Between if self.held.ends_with(&self.before_key) => self.enter(State::Key),
            State::Between if self.after_arguments.iter().any(|end| self.held.ends_with(end)) => {
                json.extend(if self.keys.is_empty() { "{}" } else { "}" }.bytes());
                return true;
            }
            State::Between => {}
            State::Key => self.in_key(json),
            _ if self.is_repeat => self.in_value(&mut Vec::new()),
            _ => self.in_value(json),
        }
        false
    }

    fn enter(&mut self, state: State) {
        self.held.clear();
        self.state = state;
    }

    fn in_key(&mut self, json: &mut Vec<u8>) {
        let Some(key) = self.held.strip_suffix(&self.after_key[..]).map(<[u8]>::to_vec) else {
            return;
        };
        self.is_repeat = self.keys.contains(&key);
        if !self.is_repeat {
            json.extend(if self.keys.is_empty() { "{\"" } else { ", \"" }.bytes());
            escape(&key, json);
            json.extend(b"\": ");
        }
        let of_tool = self.reply.arguments.iter().filter(|it| it.tool == self.tool);
        let declared =
            of_tool.clone().find(|it| it.key.as_ref().map(String::as_bytes) == Some(&key));
        let kinds = declared.or_else(|| of_tool.clone().find(|it| it.key.is_none()));
        let state = match (self.syntax.types, kinds) {
            (Some(types), _) => State::Type(self.reply.format.bytes(types.end)),
            (None, Some(kinds)) if kinds.may_be_string => State::Undecided(kinds.others),
            _ => State::Word,
        };
        self.keys.insert(key);
        self.enter(state);
    }

    fn in_value(&mut self, json: &mut Vec<u8>) {
        let has_ended = self.held.ends_with(&self.after_value);
        // Where the markup that ends the value begins, or may be beginning.
        let mut places = self.held.len().saturating_sub(self.after_value.len())..self.held.len();
        let ending = places.find(|&at| self.after_value.starts_with(&self.held[at..]));
        let text = &self.held[..ending.unwrap_or(self.held.len())];
        let (opens_array, opens_object) = (self.held == b"[", self.held == b"{");
        match &mut self.state {
            State::Between | State::Key => {}
            State::Type(end) => {
                let Some(name) = self.held.strip_suffix(&end[..]) else { return };
                let is_string = self.syntax.types.is_some_and(|it| it.string.as_bytes() == name);
                json.extend(is_string.then_some(b'"'));
                self.enter(if is_string { State::String } else { State::Word });
            }
            State::Word if opens_array || opens_object => self.begin_container(json),
            State::Undecided(kinds)
                if opens_array && kinds.array || opens_object && kinds.object =>
            {
                self.begin_container(json)
            }
            State::Undecided(_) if !has_ended && may_become_word(text) => {}
            State::Word if !has_ended => {}
            State::Word => {
                json.extend(json_word(text));
                self.enter(State::Between);
            }
            State::Undecided(kinds) => {
                let is_word = has_ended && is_word(text, *kinds, self.syntax.has_python_words);
                json.extend((!is_word).then_some(b'"'));
                self.state = if is_word { State::Word } else { State::String };
                self.in_value(json);
            }
            State::String => {
                let length = text.len();
                escape(text, json);
                self.held.drain(..length);
                if has_ended {
                    json.push(b'"');
                    self.enter(State::Between);
                }
            }
            State::Container(reader) => {
                if self.held.drain(..).any(|byte| reader.push(byte, json)) {
                    self.state = State::Between;
                }
            }
        }
    }

    fn begin_container(&mut self, json: &mut Vec<u8>) {
        self.state = State::Container(JsonReader::new(false));
        self.in_value(json);
    }
}

fn may_become_word(text: &[u8]) -> bool {
    let is_numeric = |byte: &u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
    text.len() <= "false".len() || text.len() <= MOST_WORD_BYTES && text.iter().all(is_numeric)
}

/// Whether a text is a null, a boolean or a number, of those that are allowed.
fn is_word(text: &[u8], kinds: Kinds, has_python_words: bool) -> bool {
    match if has_python_words { json_word(text) } else { text } {
        b"null" => kinds.null,
        b"true" | b"false" => kinds.boolean,
        [b'-' | b'0'..=b'9', ..] if text.last().is_some_and(u8::is_ascii_digit) => {
            kinds.number && serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok()
        }
        _ => false,
    }
}

fn json_word(text: &[u8]) -> &[u8] {
    match text {
        b"None" => b"null",
        b"True" => b"true",
        b"False" => b"false",
        _ => text,
    }
}
