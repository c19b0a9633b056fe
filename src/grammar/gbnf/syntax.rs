//! A parsed grammar: one flat list of expressions, so that no walk over it needs recursion.

use std::ops::Range;

use super::lexer::{Ranges, TokenName};

/// An index into [`Syntax::expressions`]. Children come before their parents.
pub type ExprId = u32;

/// A stretch of one of the shared lists.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Expr {
    Literal(Span),
    Class(u32),
    Tokens(u32),
    Rule(u32),
    Sequence(Span),
    Choice(Span),
    Repeat { body: ExprId, min: u32, max: Option<u32> },
}

pub struct Rule<'a> {
    pub name: &'a str,
    /// The offset of its definition.
    pub at: usize,
    pub body: Option<ExprId>,
}

pub struct TokenLiteral<'a> {
    pub at: usize,
    pub negated: bool,
    pub name: TokenName<'a>,
}

#[derive(Default)]
pub struct Syntax<'a> {
    pub expressions: Vec<Expr>,
    /// Where each expression stands in the source.
    pub offsets: Vec<u32>,
    pub rules: Vec<Rule<'a>>,
    pub literal_bytes: Vec<u8>,
    pub classes: Vec<Ranges>,
    pub token_literals: Vec<TokenLiteral<'a>>,
    pub children: Vec<ExprId>,
}

impl Syntax<'_> {
    pub fn get(&self, id: ExprId) -> Expr {
        self.expressions[id as usize]
    }

    pub fn offset(&self, id: ExprId) -> usize {
        self.offsets[id as usize] as usize
    }

    /// What an expression is made of. For a reference, that is the body of its rule.
    pub fn parts(&self, id: ExprId) -> &[ExprId] {
        match &self.expressions[id as usize] {
            Expr::Literal(_) | Expr::Class(_) | Expr::Tokens(_) => &[],
            Expr::Rule(rule) => self.rules[*rule as usize].body.as_slice(),
            Expr::Sequence(span) | Expr::Choice(span) => &self.children[span.range()],
            Expr::Repeat { body, .. } => std::slice::from_ref(body),
        }
    }

    pub fn ids(&self) -> Range<ExprId> {
        0..self.expressions.len() as ExprId
    }
}
