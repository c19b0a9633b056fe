//! Divides a reply into reasoning, text and calls. It reads a byte at a time, so the result is the
//! same however the reply is split into tokens. It checks nothing, since the grammar has.

use std::sync::Arc;

use super::arguments::{JsonReader, TaggedReader};
use super::reply::{Body, Exit, Place, Reply, Stage};
use super::{ArgumentSyntax, ID_BYTE, INDEX_BYTE, MARKER_BYTES, is_name_byte};
use crate::{Part, TokenId, Tokenizer};

/// White space is held back in case markup follows it, up to this many bytes.
const MOST_HELD_SPACE: usize = 16;

/// What a token adds to a reply, in this order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Parsed {
    pub reasoning: Vec<u8>,
    pub text: Vec<u8>,
    /// Pieces of JSON. One with a name begins a call, and one without goes on with the last.
    pub calls: Vec<(Option<String>, Vec<u8>)>,
    /// The token is reasoning, or markup outside a call.
    pub is_reasoning: bool,
}

pub struct ReplyParser {
    reply: Arc<Reply>,
    place: Place,
    /// What may yet turn out to be markup.
    held: Vec<u8>,
    /// The stage has had nothing but white space.
    is_blank: bool,
    /// Set once calls have opened. Nothing else follows them.
    call: Option<CallState>,
}

enum CallState {
    /// In markup, which ends with any of these. A name follows.
    BeforeName(Vec<Vec<u8>>),
    Name,
    /// The same, before the arguments of the call with this name.
    AfterName(Vec<Vec<u8>>, String),
    Json(JsonReader),
    Tagged(Box<TaggedReader>),
}

impl ReplyParser {
    pub fn new(reply: Arc<Reply>) -> Self {
        let place = reply.place(reply.first_stage());
        Self { reply, place, held: Vec::new(), is_blank: true, call: None }
    }

    pub fn read(&mut self, token: TokenId, tokenizer: &Tokenizer) -> Parsed {
        let (mut parsed, was_reasoning) = (Parsed::default(), self.is_reasoning());
        let marker = self.reply.format.markers().find(|&(marker, _)| marker == token);
        match marker {
            Some((_, byte)) => self.push(byte, &mut parsed),
            None if tokenizer.is_control(token) => {}
            None => {
                // Under a thinking budget any token can come, and no byte of one may pass for a marker.
                for &byte in tokenizer.token_bytes(token) {
                    self.push(if MARKER_BYTES.contains(&byte) { 0xFF } else { byte }, &mut parsed);
                }
            }
        }
        parsed.is_reasoning = was_reasoning || self.is_reasoning();
        parsed
    }

    /// The text that was held back. That of an unfinished call is dropped.
    pub fn finish(&mut self) -> Parsed {
        let mut parsed = Parsed::default();
        if self.call.is_none() {
            self.release(self.held.len(), &mut parsed);
        }
        parsed
    }

    fn is_reasoning(&self) -> bool {
        self.call.is_none() && matches!(self.place.body, Body::Markup | Body::Free(Part::Reasoning))
    }

    fn push(&mut self, byte: u8, parsed: &mut Parsed) {
        if let Some(state) = self.call.take() {
            self.call = Some(self.in_call(state, byte, parsed));
            return;
        }
        self.held.push(byte);
        let (held, exits) = (&self.held, &self.place.exits);
        let may_begin = |exit: &Exit, at: usize| {
            !exit.is_first_only || self.is_blank && held[..at].trim_ascii().is_empty()
        };
        let taken = exits.iter().find_map(|exit| {
            let at = held.strip_suffix(&exit.bytes[..])?.len();
            may_begin(exit, at).then_some((at, exit.to))
        });
        let is_doubtful = |&at: &usize| {
            exits.iter().any(|it| it.bytes.starts_with(&held[at..]) && may_begin(it, at))
        };
        let markup = taken.map(|it| it.0).or_else(|| (0..held.len()).find(is_doubtful));
        let markup = markup.unwrap_or(held.len());
        // Templates write white space of their own around the text, but give reasoning back as it is.
        let certain = match self.place.body {
            Body::Free(Part::Reasoning) => markup,
            _ => held[..markup].trim_ascii_end().len().max(markup.saturating_sub(MOST_HELD_SPACE)),
        };
        self.release(certain, parsed);
        if let Some((_, stage)) = taken {
            self.held.clear();
            (self.place, self.is_blank) = (self.reply.place(stage), true);
            self.call = (stage == Stage::Calls).then(|| self.before_name(""));
        }
    }

    fn release(&mut self, count: usize, parsed: &mut Parsed) {
        self.is_blank &= self.held[..count].trim_ascii().is_empty();
        let bytes = self.held.drain(..count).filter(|byte| !MARKER_BYTES.contains(byte));
        match self.place.body {
            Body::Markup | Body::Blank => {}
            Body::Free(Part::Reasoning) => parsed.reasoning.extend(bytes),
            Body::Free(Part::Text) | Body::Json => parsed.text.extend(bytes),
        }
    }

    /// The state in which `markup` and then the syntax's `before_name` come next.
    fn before_name(&self, markup: &str) -> CallState {
        match self.reply.format.bytes(&[markup, self.reply.format.syntax.before_name].concat()) {
            nothing if nothing.is_empty() => CallState::Name,
            markup => CallState::BeforeName(vec![markup]),
        }
    }

    /// Holds a byte of markup. True, with nothing held, if that completes one of `ends`.
    fn completes(&mut self, ends: &[Vec<u8>], byte: u8) -> bool {
        self.held.push(byte);
        let is_complete = ends.iter().any(|end| self.held.ends_with(end));
        self.held.retain(|_| !is_complete);
        is_complete
    }

    fn in_call(&mut self, mut state: CallState, byte: u8, parsed: &mut Parsed) -> CallState {
        let has_ended = match &mut state {
            CallState::BeforeName(ends) => {
                return if self.completes(ends, byte) { CallState::Name } else { state };
            }
            CallState::Name if is_name_byte(byte) => {
                self.held.push(byte);
                false
            }
            CallState::Name => {
                let name = String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned();
                parsed.calls.push((Some(name.clone()), Vec::new()));
                let state = self.after_name(name);
                return self.in_call(state, byte, parsed);
            }
            CallState::AfterName(ends, name) => {
                return if self.completes(ends, byte) { self.arguments(name) } else { state };
            }
            CallState::Json(reader) => reader.push(byte, last_arguments(parsed)),
            CallState::Tagged(reader) => reader.push(byte, last_arguments(parsed)),
        };
        match self.reply.format.syntax.separator {
            _ if !has_ended => state,
            Some(separator) => self.before_name(separator),
            None => CallState::BeforeName(Vec::new()),
        }
    }

    fn after_name(&self, name: String) -> CallState {
        let format = &self.reply.format;
        let end = |markup: &&str| {
            let bytes = format.bytes(markup);
            let mut parts = bytes.split(|byte| [INDEX_BYTE, ID_BYTE].contains(byte));
            parts.next_back().unwrap_or_default().to_vec()
        };
        match format.syntax.after_name {
            [""] => self.arguments(&name),
            spellings => CallState::AfterName(spellings.iter().map(end).collect(), name),
        }
    }

    fn arguments(&self, name: &str) -> CallState {
        match self.reply.format.syntax.arguments {
            ArgumentSyntax::Json | ArgumentSyntax::FlexibleJson => {
                CallState::Json(JsonReader::new(false))
            }
            ArgumentSyntax::Bare(_) => CallState::Json(JsonReader::new(true)),
            ArgumentSyntax::Tagged(tagged) => {
                CallState::Tagged(Box::new(TaggedReader::new(&self.reply, name, tagged)))
            }
        }
    }
}

fn last_arguments(parsed: &mut Parsed) -> &mut Vec<u8> {
    if parsed.calls.is_empty() {
        parsed.calls.push((None, Vec::new()));
    }
    let last = parsed.calls.len() - 1;
    &mut parsed.calls[last].1
}
