//! Tool calls: a model's syntax for them, how they go into a prompt, and how they are read back.
//!
//! One [`CallSyntax`] serves the writer of earlier calls, the grammar that holds new ones, and the
//! parser. The last two work on bytes, in which each *marker* (markup that is one token) stands as a
//! byte that UTF-8 never has. So no text can pass for a marker, however it is split into tokens.

mod arguments;
pub(crate) mod history;
mod parser;
mod probe;
mod reply;
mod syntax;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use self::parser::{Parsed, ReplyParser};
use self::probe::Abilities;
pub(crate) use self::probe::Candidates;
pub use self::reply::{Answer, ArgumentKinds, Body, Exit, Kinds, Place, Reply, Stage, Start};
pub use self::syntax::{
    ArgumentSyntax, CallIds, CallPosition, CallSyntax, Instructions, TaggedArguments, TypeNames,
};
use crate::added::AddedTokens;
use crate::template::Template;
use crate::{ReasoningSyntax, TokenId, Tokenizer};

/// The bytes that stand for markers.
pub const MARKER_BYTES: RangeInclusive<u8> = 0xF5..=0xFE;
/// Stand for `{index}` and `{id}` in a syntax's text.
pub const INDEX_BYTE: u8 = 0xC0;
pub const ID_BYTE: u8 = 0xC1;
/// Of an id in letters and digits. Mistral's templates refuse any other length.
pub const ID_LENGTH: usize = 9;

/// A function that the model may call.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// The JSON Schema of its arguments, as text. Empty if it takes none.
    pub parameters: String,
    /// A keyword that cannot be enforced is refused. Otherwise it is ignored.
    pub strict: bool,
}

impl Tool {
    pub fn schema(&self) -> &str {
        match self.parameters.as_str() {
            "" => r#"{"type":"object","properties":{}}"#,
            given => given,
        }
    }

    pub fn texts(&self) -> [&String; 3] {
        [&self.name, &self.description, &self.parameters]
    }
}

/// A call that the assistant made in an earlier turn.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object, as text. Empty counts as `{}`.
    pub arguments: String,
}

/// Whether a tool's name may have this byte. Every syntax ends a name with another.
pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

/// How one model calls tools.
pub struct CallFormat {
    pub syntax: &'static CallSyntax,
    pub reasoning: Option<ReasoningSyntax>,
    /// The most bytes that one token adds to a call's arguments, once it is escaped for JSON.
    pub longest_token_bytes: usize,
    /// Each token with its spelling and its byte.
    markers: Vec<(TokenId, &'static str, u8)>,
    pub(crate) abilities: Abilities,
    /// The added tokens, with those of calls and results as control tokens.
    pub(crate) added: AddedTokens,
}

impl CallFormat {
    pub(crate) fn new(
        tokenizer: &Tokenizer,
        template: &Template,
        added: &AddedTokens,
        candidates: &Candidates,
    ) -> Self {
        let (syntax, abilities) = probe::identify(template, candidates);
        let reasoning = tokenizer.reasoning().map(|it| it.syntax);
        let mut spellings = reasoning.map(|it| it.tokens()).unwrap_or_default();
        spellings.extend(syntax.tokens);
        spellings.sort_unstable();
        spellings.dedup();
        let known = spellings.into_iter().filter_map(|it| Some((added.get(it)?.id, it)));
        let markers = known.zip(MARKER_BYTES).map(|((id, it), byte)| (id, it, byte)).collect();
        let escaped = |token| -> usize {
            tokenizer.token_bytes(token).iter().map(|&byte| arguments::escaped_length(byte)).sum()
        };
        let tokens = 0..tokenizer.vocab_size() as TokenId;
        Self {
            syntax,
            reasoning,
            longest_token_bytes: tokens.map(escaped).max().unwrap_or(0),
            markers,
            abilities,
            added: added.with_controls(&[syntax.tokens, syntax.other_tokens].concat()),
        }
    }

    /// Each marker's token, with the byte that stands for it.
    pub fn markers(&self) -> impl Iterator<Item = (TokenId, u8)> {
        self.markers.iter().map(|&(token, _, byte)| (token, byte))
    }

    /// A text of the syntax, with one byte for each marker and placeholder.
    pub fn bytes(&self, mut text: &str) -> Vec<u8> {
        let markers = self.markers.iter().map(|&(_, spelling, byte)| (spelling, byte));
        let symbols = markers.chain([("{index}", INDEX_BYTE), ("{id}", ID_BYTE)]);
        let mut bytes = Vec::with_capacity(text.len());
        while let Some(letter) = text.chars().next() {
            let symbol = symbols.clone().find(|(spelling, _)| text.starts_with(spelling));
            let length = symbol.map_or(letter.len_utf8(), |(spelling, _)| spelling.len());
            match symbol {
                Some((_, byte)) => bytes.push(byte),
                None => bytes.extend(&text.as_bytes()[..length]),
            }
            text = &text[length..];
        }
        bytes
    }

    /// The tokens that bytes with markers would normally be spelled with, up to a broken character.
    pub fn encode(&self, bytes: &[u8], tokenizer: &Tokenizer) -> Vec<TokenId> {
        let mut tokens = Vec::new();
        for chunk in bytes.utf8_chunks() {
            let Ok(text) = tokenizer.encode_fragment(chunk.valid()) else { break };
            tokens.extend(text);
            match self.markers().find(|&(_, byte)| chunk.invalid() == [byte]) {
                Some((token, _)) => tokens.push(token),
                None => break,
            }
        }
        tokens
    }
}
