//! Where a grammar meets a vocabulary: its token literals, and text that no token spells.

use super::lexer::{Ranges, TokenName, complement, merged};
use super::syntax::{Expr, Syntax, TokenLiteral};
use super::{Fault, Warnings, quote};
use crate::{TokenMask, Vocabulary};
use queuellm_text::TokenId;

/// The tokens that one token literal matches.
pub struct TokenSet {
    /// Already complemented, if negated.
    ids: Ranges,
    negated: bool,
}

impl TokenSet {
    fn candidates<'v>(&self, vocabulary: &'v Vocabulary) -> &'v TokenMask {
        if self.negated { &vocabulary.whole_text } else { &vocabulary.nameable }
    }

    pub fn contains(&self, token: TokenId, vocabulary: &Vocabulary) -> bool {
        contains(&self.ids, token) && self.candidates(vocabulary).allows(token)
    }

    pub fn add_to(&self, mask: &mut TokenMask, vocabulary: &Vocabulary) {
        self.ids.iter().for_each(|ids| mask.allow_range(ids, self.candidates(vocabulary)));
    }

    /// The work of [`TokenSet::add_to`], in steps of about the cost of following one item.
    pub fn work(&self, vocabulary: &Vocabulary) -> usize {
        let span = |ids: &std::ops::RangeInclusive<u32>| (ids.end() - ids.start()) as usize;
        self.ids.len() + self.ids.iter().map(span).sum::<usize>().min(vocabulary.size()) / 256
    }
}

/// A grammar's token literals, resolved.
#[derive(Default)]
pub struct TokenSets {
    /// One for each literal, in the order of the source.
    pub sets: Vec<TokenSet>,
    /// Tokens that the grammar names anywhere. They no longer match characters.
    named: Ranges,
}

impl TokenSets {
    pub fn resolve(syntax: &Syntax, vocabulary: &Vocabulary) -> Result<Self, Fault> {
        let (mut sets, mut named) = (Vec::new(), Ranges::new());
        for literal in &syntax.token_literals {
            let ids = ids_of(literal, vocabulary)?;
            named.extend(ids.iter().cloned());
            let negated = literal.negated;
            let set = TokenSet { ids: if negated { complement(&ids) } else { ids }, negated };
            if !set.ids.iter().any(|ids| set.candidates(vocabulary).allows_any(ids)) {
                let cause = "this matches no token that can be part of a text; \
                    an end token needs no naming, and is allowed once the text is complete";
                return Err(Fault::new(literal.at, cause));
            }
            sets.push(set);
        }
        Ok(Self { sets, named: merged(named) })
    }

    pub fn is_named(&self, token: TokenId) -> bool {
        contains(&self.named, token)
    }

    pub fn forbid_named(&self, mask: &mut TokenMask) {
        self.named.iter().for_each(|ids| mask.forbid_range(ids));
    }

    pub fn bytes(&self) -> usize {
        let own = |ids: &Ranges| size_of::<TokenSet>() + 16 + size_of_val(&ids[..]);
        own(&self.named) + self.sets.iter().map(|set| own(&set.ids)).sum::<usize>()
    }
}

fn contains(ranges: &Ranges, id: u32) -> bool {
    let index = ranges.partition_point(|range| *range.end() < id);
    ranges.get(index).is_some_and(|range| range.contains(&id))
}

fn ids_of(literal: &TokenLiteral, vocabulary: &Vocabulary) -> Result<Ranges, Fault> {
    let size = vocabulary.size();
    let cause = match &literal.name {
        TokenName::Spelling(spelling) => match vocabulary.find(spelling.as_bytes()) {
            Some(token) => return Ok(vec![token..=token]),
            None => format!("{} is not one token of this model", quote(spelling)),
        },
        TokenName::Ids(ids) => match ids.last() {
            Some(last) if *last.end() as usize >= size => {
                format!("token id {} is beyond this model's {size} tokens", last.end())
            }
            _ => return Ok(ids.clone()),
        },
    };
    Err(Fault::new(literal.at, cause))
}

/// Warns of literals and classes that need a byte which is no token by itself.
pub fn warn_of_unspellable(syntax: &Syntax, vocabulary: &Vocabulary, warnings: &mut Warnings) {
    let spellable: [bool; 256] =
        std::array::from_fn(|byte| vocabulary.trie.find(&[byte as u8]).is_some());
    let missing = |bytes: &[u8]| bytes.iter().copied().find(|&byte| !spellable[usize::from(byte)]);
    let missing_in = |character: char| missing(character.encode_utf8(&mut [0; 4]).as_bytes());
    for id in syntax.ids() {
        let byte = match syntax.get(id) {
            Expr::Literal(span) => missing(&syntax.literal_bytes[span.range()]),
            // A class is in trouble only if none of it can be written. A sample decides.
            Expr::Class(class) => {
                let codes = syntax.classes[class as usize].iter().cloned().flatten();
                let mut sample = codes.filter_map(char::from_u32).take(64).map(missing_in);
                sample.next().flatten().filter(|_| sample.all(|missing| missing.is_some()))
            }
            _ => None,
        };
        if let Some(byte) = byte {
            warnings.add(syntax.offset(id), || {
                format!(
                    "this model has no token for the byte 0x{byte:02X}, \
                    so a request that gets here may reach a dead end"
                )
            });
        }
    }
}
