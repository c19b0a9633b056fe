//! Random grammars, and a recogniser for them that shares nothing with the engine.
//!
//! It works from the definition: which ends can each expression reach from each start.

use std::collections::{BTreeSet, HashMap};

use super::Random;

/// One character of each length. Two share their first byte.
pub const ALPHABET: [char; 6] = ['a', 'b', 'é', 'ê', '東', '🦩'];
const RULES: usize = 3;

pub enum Expr {
    Literal(String),
    Class(Vec<char>),
    Rule(usize),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat(Box<Expr>, usize, Option<usize>),
}

impl Expr {
    fn random(random: &mut Random, depth: usize) -> Self {
        let characters = |random: &mut Random, count| -> Vec<char> {
            let pool = &ALPHABET[..random.pick(&[2, 2, ALPHABET.len()])];
            (0..count).map(|_| random.pick(pool)).collect()
        };
        let parts = |random: &mut Random| {
            (0..2 + random.below(2)).map(|_| Self::random(random, depth - 1)).collect()
        };
        match if depth == 0 { random.below(4) } else { random.below(12) } {
            0 | 1 => {
                let count = random.pick(&[0, 1, 1, 2, 3]);
                Self::Literal(characters(random, count).into_iter().collect())
            }
            2 => Self::Class(characters(random, 2)),
            3 => Self::Rule(random.below(RULES)),
            4..=6 => Self::Sequence(parts(random)),
            7..=9 => Self::Choice(parts(random)),
            _ => {
                let min = random.pick(&[0, 0, 1, 1, 2, 7]);
                let max = random.pick(&[None, None, Some(0), Some(1), Some(2), Some(8)]);
                Self::Repeat(Box::new(Self::random(random, depth - 1)), min, max.map(|n| min + n))
            }
        }
    }

    fn source(&self) -> String {
        let joined = |parts: &[Self], glue| {
            format!("({})", parts.iter().map(Self::source).collect::<Vec<_>>().join(glue))
        };
        match self {
            Self::Literal(text) => format!("\"{text}\""),
            Self::Class(members) => format!("[{}]", String::from_iter(members)),
            Self::Rule(rule) => name(*rule),
            Self::Sequence(parts) => joined(parts, " "),
            Self::Choice(parts) => joined(parts, " | "),
            Self::Repeat(body, min, None) => format!("{}{{{min},}}", body.source()),
            Self::Repeat(body, min, Some(max)) => format!("{}{{{min},{max}}}", body.source()),
        }
    }
}

fn name(rule: usize) -> String {
    if rule == 0 { "root".into() } else { format!("r{rule}") }
}

pub struct Oracle(Vec<Expr>);

impl Oracle {
    pub fn random(random: &mut Random) -> Self {
        let mut rules: Vec<_> = (0..RULES).map(|_| Expr::random(random, 3)).collect();
        // Left to chance, most roots would match a few short texts and use no other rule.
        if random.below(4) > 0 {
            let parts = vec![rules.remove(0), Expr::Rule(1), Expr::random(random, 1)];
            let max = random.pick(&[Some(1), Some(9), None]);
            rules.insert(0, Expr::Repeat(Box::new(Expr::Sequence(parts)), 1, max));
        }
        Self(rules)
    }

    pub fn source(&self) -> String {
        let rule = |(rule, body): (_, &Expr)| format!("{} ::= {}\n", name(rule), body.source());
        self.0.iter().enumerate().map(rule).collect()
    }

    /// Whether the text begins a match, and whether it is one.
    pub fn judge(&self, text: &[u8]) -> (bool, bool) {
        let mut search = Search { text, reach: HashMap::from([((0, 0), Ends::new())]) };
        loop {
            let before = search.reach.clone();
            for &(rule, start) in before.keys() {
                let ends = search.ends(&self.0[rule], start);
                search.reach.insert((rule, start), ends);
            }
            if search.reach == before {
                let ends = &before[&(0, 0)];
                return (ends.last() >= Some(&text.len()), ends.contains(&text.len()));
            }
        }
    }
}

type Ends = BTreeSet<usize>;

/// One past the text's length stands for every place beyond it, where any byte matches.
struct Search<'a> {
    text: &'a [u8],
    /// The ends found so far for each rule and start.
    reach: HashMap<(usize, usize), Ends>,
}

impl Search<'_> {
    fn ends(&mut self, expression: &Expr, start: usize) -> Ends {
        match expression {
            Expr::Literal(text) => self.read(text, start).into_iter().collect(),
            Expr::Class(members) => {
                members.iter().filter_map(|member| self.read(&member.to_string(), start)).collect()
            }
            Expr::Rule(rule) => self.reach.entry((*rule, start)).or_default().clone(),
            Expr::Sequence(parts) => {
                parts.iter().fold(Ends::from([start]), |starts, part| self.after(part, &starts))
            }
            Expr::Choice(parts) => parts.iter().flat_map(|part| self.ends(part, start)).collect(),
            Expr::Repeat(body, min, max) => {
                let mut ends =
                    (0..*min).fold(Ends::from([start]), |ends, _| self.after(body, &ends));
                let mut newest = ends.clone();
                for _ in *min..max.unwrap_or(min + self.text.len() + 1) {
                    newest = &self.after(body, &newest) - &ends;
                    ends.extend(&newest);
                }
                ends
            }
        }
    }

    fn after(&mut self, expression: &Expr, starts: &Ends) -> Ends {
        starts.iter().flat_map(|&start| self.ends(expression, start)).collect()
    }

    fn read(&self, literal: &str, start: usize) -> Option<usize> {
        let agrees = self.text.iter().skip(start).zip(literal.bytes()).all(|(&a, b)| a == b);
        agrees.then_some((start + literal.len()).min(self.text.len() + 1))
    }
}
