//! Finds a `$ref` that requires itself, which llguidance compiles although no value satisfies it.

use llguidance::earley::{CGrammar, CSymIdx};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Debug, PartialEq, Eq)]
pub enum Endless {
    Nowhere,
    InPart,
    Wholly,
}

pub fn endless(grammar: &CGrammar) -> Endless {
    // Each production's symbol and how many of its parts are not yet known to end.
    let mut productions = Vec::new();
    let mut used_in: FxHashMap<CSymIdx, Vec<usize>> = FxHashMap::default();
    let mut found = Vec::new();
    let mut waiting = vec![grammar.start()];
    used_in.insert(grammar.start(), Vec::new());
    while let Some(symbol) = waiting.pop() {
        let data = grammar.sym_data(symbol);
        if data.is_terminal || data.is_nullable {
            found.push(symbol);
        }
        for &rule in &data.rules {
            let parts = grammar.rule_rhs(rule).0;
            for &part in parts {
                let users = used_in.entry(part).or_insert_with(|| {
                    waiting.push(part);
                    Vec::new()
                });
                users.push(productions.len());
            }
            productions.push((symbol, parts.len()));
        }
    }

    let mut ending = FxHashSet::default();
    while let Some(symbol) = found.pop() {
        if ending.insert(symbol) {
            for &production in &used_in[&symbol] {
                let (whole, missing) = &mut productions[production];
                *missing -= 1;
                found.extend((*missing == 0).then_some(*whole));
            }
        }
    }
    match ending.contains(&grammar.start()) {
        false => Endless::Wholly,
        true if ending.len() < used_in.len() => Endless::InPart,
        true => Endless::Nowhere,
    }
}
