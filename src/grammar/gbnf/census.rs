//! A first reading of the source that keeps nothing, to learn what compiling it will take.

use super::Fault;
use super::builder::utf8_sequences;
use super::lexer::{Lexeme, Lexer, TokenName};
use queuellm_base::memory::{Bytes, GIB, KIB};

const MAX_PEAK_BYTES: u64 = GIB;

/// An expression with its analysis, and its entries in the builder's lists.
const EXPRESSION_BYTES: usize = 112;
/// A rule with its entry in the table of names, or a call with its procedure.
const NAME_BYTES: usize = 112;
/// A node, and the edge or the literal's byte that leads to it.
const NODE_BYTES: usize = 11;
/// A range of a class or token set, in each of the lists that copy it.
const RANGE_BYTES: usize = 64;

/// Upper bounds.
pub struct Census {
    pub nodes: usize,
    /// No more alternatives than this are open at once.
    pub bars: usize,
    pub peak_bytes: u64,
}

pub fn take(source: &str) -> Result<Census, Fault> {
    let mut census = Census { nodes: 2, bars: 0, peak_bytes: 64 * KIB };
    let mut lexer = Lexer::new(source);
    let mut items_in_alternative = 0;
    loop {
        // The parser reports the fault, after any that come before it.
        let Ok((at, lexeme)) = lexer.next() else { return Ok(census) };
        let (nodes, bytes) = match &lexeme {
            Lexeme::End => return Ok(census),
            Lexeme::Newline => continue,
            // An alternative of one item needs no sequence around it.
            Lexeme::Bar if items_in_alternative == 1 => (0, 0),
            Lexeme::Literal => (lexer.literal.len() + 2, EXPRESSION_BYTES),
            Lexeme::Class(ranges) => {
                let nodes = utf8_sequences(ranges).map(|sequence| 2 * sequence.len()).sum();
                (nodes, EXPRESSION_BYTES + (ranges.len() + 2) * RANGE_BYTES)
            }
            Lexeme::Tokens { name: TokenName::Ids(ids), .. } => {
                (1, EXPRESSION_BYTES + (ids.len() + 3) * RANGE_BYTES)
            }
            Lexeme::Tokens { .. } => (1, EXPRESSION_BYTES + 4 * RANGE_BYTES),
            Lexeme::Name(_) | Lexeme::Repeat { .. } => (2, EXPRESSION_BYTES + NAME_BYTES),
            Lexeme::Defines | Lexeme::Bar | Lexeme::Open | Lexeme::Close => (1, EXPRESSION_BYTES),
        };
        items_in_alternative = match lexeme {
            Lexeme::Defines | Lexeme::Bar | Lexeme::Open => 0,
            _ => items_in_alternative + 1,
        };
        census.nodes += nodes;
        census.bars += usize::from(lexeme == Lexeme::Bar);
        census.peak_bytes += (nodes * NODE_BYTES + bytes) as u64;
        if census.peak_bytes > MAX_PEAK_BYTES {
            let limit = Bytes(MAX_PEAK_BYTES);
            let cause =
                format!("the grammar is too large: compiling it passes the limit of {limit}");
            return Err(Fault::new(at, cause));
        }
    }
}
