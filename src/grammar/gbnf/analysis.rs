//! What must be known of a grammar before it is built, each fact found in linear time.

use super::syntax::{Expr, ExprId, Syntax};
use super::{Fault, Warnings, quote};

/// Facts about each expression, by its id.
pub struct Analysis {
    pub root: ExprId,
    /// It matches the empty text.
    pub nullable: Vec<bool>,
    /// It matches some text. The others are left out, so that every prefix can be completed.
    pub productive: Vec<bool>,
    /// Higher than the rank of everything that it can begin with.
    pub ranks: Vec<u32>,
    /// How many expressions that the root reaches have it as a part; the root has one more.
    pub uses: Vec<u32>,
}

pub fn analyse(syntax: &Syntax, warnings: &mut Warnings) -> Result<Analysis, Fault> {
    let root_rule = syntax.rules.iter().find(|rule| rule.name == "root");
    let Some((root, root_at)) = root_rule.and_then(|rule| Some((rule.body?, rule.at))) else {
        return Err(Fault::new(0, "there is no rule named root, where a grammar starts"));
    };
    let bodies = || syntax.rules.iter().filter_map(|rule| rule.body);
    check_references(syntax, &count_uses(syntax, bodies()))?;

    let wholes = Wholes::new(syntax);
    let nullable =
        wholes.spread(syntax, |leaf| matches!(leaf, Expr::Literal(span) if span.start == span.end));
    let productive = wholes.spread(syntax, |leaf| match leaf {
        Expr::Class(class) => !syntax.classes[class as usize].is_empty(),
        _ => true,
    });
    let ranks = rank(syntax, &nullable, bodies())?;
    if !productive[root as usize] {
        let cause = "the grammar matches nothing: \
            every alternative of root recurses for ever or needs a class with no characters";
        return Err(Fault::new(root_at, cause));
    }

    let uses = count_uses(syntax, [root].into_iter());
    for rule in &syntax.rules {
        let problem = match rule.body {
            Some(body) if uses[body as usize] == 0 => "is never used",
            Some(body) if !productive[body as usize] => "matches nothing",
            _ => continue,
        };
        warnings.add(rule.at, || format!("rule {} {problem}", quote(rule.name)));
    }
    Ok(Analysis { root, nullable, productive, ranks, uses })
}

fn count_uses(syntax: &Syntax, starts: impl Iterator<Item = ExprId>) -> Vec<u32> {
    let mut uses = vec![0; syntax.expressions.len()];
    let mut waiting: Vec<_> = starts.collect();
    while let Some(id) = waiting.pop() {
        uses[id as usize] += 1;
        if uses[id as usize] == 1 {
            waiting.extend(syntax.parts(id));
        }
    }
    uses
}

/// A definition that was replaced has no uses, and may refer to anything.
fn check_references(syntax: &Syntax, uses: &[u32]) -> Result<(), Fault> {
    for id in syntax.ids().filter(|&id| uses[id as usize] > 0) {
        if let Expr::Rule(rule) = syntax.get(id)
            && syntax.parts(id).is_empty()
        {
            let name = quote(syntax.rules[rule as usize].name);
            return Err(Fault::new(syntax.offset(id), format!("undefined rule {name}")));
        }
    }
    Ok(())
}

/// Pairs of a part and an expression that it is part of, sorted.
struct Wholes(Vec<(ExprId, ExprId)>);

impl Wholes {
    fn new(syntax: &Syntax) -> Self {
        let pairs_of = |whole| syntax.parts(whole).iter().map(move |&part| (part, whole));
        let mut pairs: Vec<_> = syntax.ids().flat_map(pairs_of).collect();
        pairs.sort_unstable();
        Self(pairs)
    }

    /// Which expressions can match using only leaves that pass the test.
    fn spread(&self, syntax: &Syntax, test: impl Fn(Expr) -> bool) -> Vec<bool> {
        let parts_needed = |id| match syntax.get(id) {
            Expr::Sequence(span) => span.end - span.start,
            Expr::Repeat { min, .. } => min.min(1),
            Expr::Choice(_) | Expr::Rule(_) => 1,
            leaf => u32::from(!test(leaf)),
        };
        let mut missing: Vec<u32> = syntax.ids().map(parts_needed).collect();
        let mut found: Vec<_> = syntax.ids().filter(|&id| missing[id as usize] == 0).collect();
        while let Some(id) = found.pop() {
            let pairs = &self.0[self.0.partition_point(|&(part, _)| part < id)..];
            for &(_, whole) in pairs.iter().take_while(|&&(part, _)| part == id) {
                let missing = &mut missing[whole as usize];
                if *missing == 1 {
                    found.push(whole);
                }
                *missing = missing.saturating_sub(1);
            }
        }
        missing.into_iter().map(|missing| missing == 0).collect()
    }
}

/// Numbers expressions after those that they can begin with. A cycle is left recursion.
fn rank(
    syntax: &Syntax,
    nullable: &[bool],
    bodies: impl Iterator<Item = ExprId>,
) -> Result<Vec<u32>, Fault> {
    const UNSEEN: u32 = 0;
    const OPEN: u32 = u32::MAX;
    let beginnings = |id| {
        let parts = syntax.parts(id);
        let count = match syntax.get(id) {
            Expr::Sequence(_) => {
                parts.iter().position(|&part| !nullable[part as usize]).map(|solid| solid + 1)
            }
            Expr::Repeat { max: Some(0), .. } => Some(0),
            _ => None,
        };
        parts[..count.unwrap_or(parts.len())].iter()
    };
    let mut ranks = vec![UNSEEN; syntax.expressions.len()];
    let mut ranked = 0;
    let mut path = Vec::new();
    for start in bodies.chain(syntax.ids()) {
        if ranks[start as usize] == UNSEEN {
            ranks[start as usize] = OPEN;
            path.push((start, beginnings(start)));
        }
        while let Some((id, parts)) = path.last_mut() {
            let Some(&part) = parts.next() else {
                ranked += 1;
                ranks[*id as usize] = ranked;
                path.pop();
                continue;
            };
            match (ranks[part as usize], syntax.get(*id)) {
                (UNSEEN, _) => {
                    ranks[part as usize] = OPEN;
                    path.push((part, beginnings(part)));
                }
                // Bodies are started from first, so a cycle closes at a reference.
                (OPEN, Expr::Rule(rule)) => {
                    let name = quote(syntax.rules[rule as usize].name);
                    let cause = format!(
                        "left recursion: rule {name} can begin with itself; use a repeat instead"
                    );
                    return Err(Fault::new(syntax.offset(*id), cause));
                }
                _ => {}
            }
        }
    }
    Ok(ranks)
}
