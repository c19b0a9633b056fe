//! What each token id stands for, in one buffer, with an index from bytes back to ids.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::TokenId;
use queuellm_base::error::{Result, bad_input};

/// How a tokenizer's files spell the bytes of a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// `▁` for a space, and `<0xHH>` for a byte of a character that has no token.
    SentencePiece,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Missing,
    /// Text that merging can produce.
    Piece,
    /// SentencePiece's fallback for one byte.
    Byte,
    /// Text that merging never produces.
    Literal,
    Control,
}

const NO_TOKEN: TokenId = TokenId::MAX;

pub struct Vocabulary {
    alphabet: Alphabet,
    id_limit: usize,
    bytes: Vec<u8>,
    /// Start and end in `bytes`, by id.
    spans: Vec<(u32, u32)>,
    kinds: Vec<Kind>,
    /// Pieces, by open addressing. A map with keys of its own would be six times the size.
    slots: Vec<TokenId>,
    byte_tokens: [Option<TokenId>; 256],
}

impl Vocabulary {
    /// `id_limit` keeps one wild id in a small file from allocating a large table.
    pub fn new(alphabet: Alphabet, id_limit: usize) -> Self {
        Self {
            alphabet,
            id_limit: id_limit.min(NO_TOKEN as usize),
            bytes: Vec::new(),
            spans: Vec::new(),
            kinds: Vec::new(),
            slots: vec![NO_TOKEN],
            byte_tokens: [None; 256],
        }
    }

    pub fn alphabet(&self) -> Alphabet {
        self.alphabet
    }

    pub fn size(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: TokenId) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Missing)
    }

    pub fn is_control(&self, id: TokenId) -> bool {
        matches!(self.kind(id), Kind::Control | Kind::Missing)
    }

    pub fn bytes(&self, id: TokenId) -> &[u8] {
        let (start, end) = self.spans.get(id as usize).copied().unwrap_or_default();
        &self.bytes[start as usize..end as usize]
    }

    /// Defines a token of the merge model, spelled in the alphabet.
    pub fn define(&mut self, id: TokenId, spelling: &str) -> Result<()> {
        let start = self.bytes.len();
        let kind = self.alphabet.decode(spelling, &mut self.bytes);
        self.record(id, start, kind)
    }

    /// Defines a token of the merge model by its bytes.
    pub fn define_bytes(&mut self, id: TokenId, bytes: &[u8]) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.record(id, start, Kind::Piece)
    }

    /// Defines a token by what a decoder made of it. A part of a character came out as U+FFFD, and
    /// then the spelling tells the bytes.
    pub fn define_decoded(&mut self, id: TokenId, spelling: &str, text: &str) -> Result<()> {
        let start = self.bytes.len();
        let is_partial = text.contains('\u{fffd}') && !spelling.contains('\u{fffd}');
        let kind = match fallback_byte(spelling) {
            Some(byte) if is_partial || text.as_bytes() == [byte] => {
                self.bytes.push(byte);
                Kind::Byte
            }
            _ if is_partial => Alphabet::ByteLevel.decode(spelling, &mut self.bytes),
            _ => {
                self.bytes.extend_from_slice(text.as_bytes());
                Kind::Piece
            }
        };
        self.record(id, start, kind)
    }

    /// Defines an added token, spelled as it appears in a text.
    pub fn define_added(&mut self, id: TokenId, text: &str, control: bool) -> Result<()> {
        let start = self.bytes.len();
        if control {
            self.bytes.extend_from_slice(text.as_bytes());
            return self.record(id, start, Kind::Control);
        }
        let text = match self.alphabet {
            Alphabet::ByteLevel => text.to_owned(),
            Alphabet::SentencePiece => text.replace('▁', " "),
        };
        if self.bytes(id) == text.as_bytes() {
            return Ok(());
        }
        self.bytes.extend_from_slice(text.as_bytes());
        self.record(id, start, Kind::Literal)
    }

    /// Gives `id` the bytes from `start` on.
    fn record(&mut self, id: TokenId, start: usize, kind: Kind) -> Result<()> {
        let index = id as usize;
        if index >= self.id_limit {
            return Err(bad_input!("token id {id} lies far beyond the vocabulary"));
        }
        let end = u32::try_from(self.bytes.len())
            .map_err(|_| bad_input!("the vocabulary has more than 4 GiB of text"))?;
        if index >= self.size() {
            self.spans.resize(index + 1, (0, 0));
            self.kinds.resize(index + 1, Kind::Missing);
        }
        self.spans[index] = (start as u32, end);
        self.kinds[index] = if start == end as usize { Kind::Missing } else { kind };
        Ok(())
    }

    /// Makes the tokens defined so far findable.
    pub fn index(&mut self) {
        self.slots = vec![NO_TOKEN; (self.size() * 2).next_power_of_two()];
        for id in 0..self.size() as TokenId {
            let kind = self.kind(id);
            if kind == Kind::Piece {
                let slot = self.slot(self.bytes(id));
                self.slots[slot] = self.slots[slot].min(id);
            }
            let stands_for_byte = match self.alphabet {
                Alphabet::ByteLevel => kind == Kind::Piece,
                Alphabet::SentencePiece => kind == Kind::Byte,
            };
            if let (true, &[byte]) = (stands_for_byte, self.bytes(id)) {
                self.byte_tokens[usize::from(byte)].get_or_insert(id);
            }
        }
    }

    /// The slot that holds the piece, or the empty one where it would go.
    fn slot(&self, bytes: &[u8]) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = FxBuildHasher.hash_one(bytes) as usize & mask;
        while self.slots[slot] != NO_TOKEN && self.bytes(self.slots[slot]) != bytes {
            slot = (slot + 1) & mask;
        }
        slot
    }

    pub fn piece(&self, bytes: &[u8]) -> Option<TokenId> {
        Some(self.slots[self.slot(bytes)]).filter(|&id| self.kind(id) == Kind::Piece)
    }

    pub fn byte_token(&self, byte: u8) -> Option<TokenId> {
        self.byte_tokens[usize::from(byte)].filter(|&id| !self.is_control(id))
    }

    /// The token of the merge model that has this spelling.
    pub fn spelled(&self, spelling: &str, scratch: &mut Vec<u8>) -> Option<TokenId> {
        scratch.clear();
        match self.alphabet.decode(spelling, scratch) {
            Kind::Piece => self.piece(scratch),
            Kind::Byte => self.byte_token(scratch[0]),
            _ => None,
        }
    }
}

impl Alphabet {
    /// Appends the bytes that a spelling stands for.
    fn decode(self, spelling: &str, bytes: &mut Vec<u8>) -> Kind {
        let start = bytes.len();
        match self {
            Self::ByteLevel => {
                for letter in spelling.chars() {
                    let Some(byte) = byte_of_letter(letter) else {
                        bytes.truncate(start);
                        bytes.extend_from_slice(spelling.as_bytes());
                        return Kind::Literal;
                    };
                    bytes.push(byte);
                }
                Kind::Piece
            }
            Self::SentencePiece => {
                if let Some(byte) = fallback_byte(spelling) {
                    bytes.push(byte);
                    return Kind::Byte;
                }
                for (index, part) in spelling.split('▁').enumerate() {
                    bytes.extend((index > 0).then_some(b' '));
                    bytes.extend_from_slice(part.as_bytes());
                }
                if spelling.contains(' ') { Kind::Literal } else { Kind::Piece }
            }
        }
    }
}

/// Printable Latin-1 bytes spell themselves. The other 68 take the letters from U+0100 in order.
fn byte_of_letter(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}

pub fn letter_of_byte(byte: u8) -> char {
    let mut letters = [char::from(byte)].into_iter().chain('\u{100}'..='\u{143}');
    letters.find(|&letter| byte_of_letter(letter) == Some(byte)).expect("every byte has a letter")
}

fn fallback_byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}
