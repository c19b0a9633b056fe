//! Lexemes to rules. Open groups wait on a list, not on the call stack.

use rustc_hash::FxHashMap;

use super::lexer::{Lexeme, Lexer};
use super::syntax::{Expr, ExprId, Rule, Span, Syntax, TokenLiteral};
use super::{Fault, Warnings, quote};

const MAX_NESTING: usize = 1000;

/// A rule's body or a parenthesis whose end has not come yet.
struct Group {
    at: usize,
    /// Where its finished alternatives start in [`Parser::pending`].
    alternatives: usize,
    /// Where the items of its unfinished alternative start there.
    items: usize,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    syntax: Syntax<'a>,
    rule_ids: FxHashMap<&'a str, u32>,
    pending: Vec<ExprId>,
}

pub fn parse<'a>(source: &'a str, warnings: &mut Warnings) -> Result<Syntax<'a>, Fault> {
    let mut parser = Parser {
        lexer: Lexer::new(source),
        syntax: Syntax::default(),
        rule_ids: FxHashMap::default(),
        pending: Vec::new(),
    };
    loop {
        match parser.lexer.next()? {
            (_, Lexeme::End) => return Ok(parser.syntax),
            (_, Lexeme::Newline) => {}
            (at, Lexeme::Name(name)) => parser.rule(at, name, warnings)?,
            (at, _) => {
                let cause = "expected a rule name; \
                    a rule goes on past a line end only at a | or inside parentheses";
                return Err(Fault::new(at, cause));
            }
        }
    }
}

impl<'a> Parser<'a> {
    fn rule(&mut self, at: usize, name: &'a str, warnings: &mut Warnings) -> Result<(), Fault> {
        let (operator_at, operator) = self.lexer.next()?;
        if operator != Lexeme::Defines {
            return Err(Fault::new(operator_at, format!("expected ::= after {}", quote(name))));
        }
        let id = self.rule_id(name);
        let body = self.body(at)?;
        let rule = &mut self.syntax.rules[id as usize];
        if rule.body.replace(body).is_some() {
            warnings.add(at, || {
                format!(
                    "rule {} is defined again; this replaces the earlier definition",
                    quote(name)
                )
            });
        }
        rule.at = at;
        Ok(())
    }

    fn rule_id(&mut self, name: &'a str) -> u32 {
        *self.rule_ids.entry(name).or_insert_with(|| {
            self.syntax.rules.push(Rule { name, at: 0, body: None });
            self.syntax.rules.len() as u32 - 1
        })
    }

    fn body(&mut self, rule_at: usize) -> Result<ExprId, Fault> {
        let mut group = self.open(rule_at);
        let mut enclosing = Vec::new();
        loop {
            let (at, lexeme) = self.lexer.next()?;
            let has_item = self.pending.len() > group.items;
            match lexeme {
                Lexeme::Newline if !has_item || !enclosing.is_empty() => {}
                Lexeme::Newline | Lexeme::End if enclosing.is_empty() => {
                    return Ok(self.close(group));
                }
                Lexeme::Defines if enclosing.is_empty() => {
                    let cause = "unexpected ::=; a rule starts on a line of its own, \
                        and the rule before it cannot end in ::= or |";
                    return Err(Fault::new(at, cause));
                }
                Lexeme::Newline | Lexeme::End | Lexeme::Defines => {
                    return Err(Fault::new(group.at, "unclosed ("));
                }
                Lexeme::Bar => self.end_alternative(&mut group),
                Lexeme::Open if enclosing.len() == MAX_NESTING => {
                    let cause = format!("parentheses nest beyond the limit of {MAX_NESTING}");
                    return Err(Fault::new(at, cause));
                }
                Lexeme::Open => enclosing.push(std::mem::replace(&mut group, self.open(at))),
                Lexeme::Close => {
                    let outer = enclosing.pop().ok_or_else(|| Fault::new(at, ") without a ("))?;
                    let inner = self.close(std::mem::replace(&mut group, outer));
                    self.pending.push(inner);
                }
                Lexeme::Repeat { min, max } => {
                    let body = self.pending.pop_if(|_| has_item).ok_or_else(|| {
                        Fault::new(at, "a repeat (*, +, ? or {}) with nothing before it")
                    })?;
                    self.push(at, Expr::Repeat { body, min, max });
                }
                Lexeme::Name(name) => {
                    let rule = self.rule_id(name);
                    self.push(at, Expr::Rule(rule));
                }
                Lexeme::Literal => {
                    let span = append(&mut self.syntax.literal_bytes, self.lexer.literal.bytes());
                    self.push(at, Expr::Literal(span));
                }
                Lexeme::Class(ranges) => {
                    self.push(at, Expr::Class(self.syntax.classes.len() as u32));
                    self.syntax.classes.push(ranges);
                }
                Lexeme::Tokens { negated, name } => {
                    self.push(at, Expr::Tokens(self.syntax.token_literals.len() as u32));
                    self.syntax.token_literals.push(TokenLiteral { at, negated, name });
                }
            }
        }
    }

    fn push(&mut self, at: usize, expression: Expr) {
        self.pending.push(self.syntax.expressions.len() as ExprId);
        self.syntax.expressions.push(expression);
        self.syntax.offsets.push(at as u32);
    }

    fn open(&self, at: usize) -> Group {
        Group { at, alternatives: self.pending.len(), items: self.pending.len() }
    }

    fn end_alternative(&mut self, group: &mut Group) {
        self.combine(group.at, group.items, Expr::Sequence);
        group.items = self.pending.len();
    }

    fn close(&mut self, mut group: Group) -> ExprId {
        self.end_alternative(&mut group);
        self.combine(group.at, group.alternatives, Expr::Choice);
        self.pending.swap_remove(group.alternatives)
    }

    /// Leaves one expression in place of those pending from `start` on.
    fn combine(&mut self, at: usize, start: usize, make: fn(Span) -> Expr) {
        if self.pending.len() - start != 1 {
            let span = append(&mut self.syntax.children, self.pending.drain(start..));
            self.push(at, make(span));
        }
    }
}

fn append<T>(list: &mut Vec<T>, items: impl Iterator<Item = T>) -> Span {
    let start = list.len() as u32;
    list.extend(items);
    Span { start, end: list.len() as u32 }
}
