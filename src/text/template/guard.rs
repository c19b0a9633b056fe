//! Rewrites a template's tags so that every container that it makes passes a filter of `weight.rs`.
//!
//! Fuel counts what a template makes, but a list can hold another twice, or itself, for almost
//! none. Comparing or printing that would take for ever, or overflow the stack.
//!
//! Each `%` becomes a filter too, since minijinja's is only for numbers.

use super::python::PERCENT;
use super::weight::{COPIED, FACTOR, WEIGHED};

/// The parser recurses along a chain of operators, and of `elif`s. A table of strings is no chain.
const MOST_LEXEMES: usize = 1024;
const MOST_ELIFS: usize = 256;

const KEYWORDS: [&str; 8] = ["and", "or", "not", "in", "is", "if", "elif", "else"];
/// Their results hold no other value, and weighing a long text would only cost fuel.
const FLAT_FILTERS: [&str; 8] =
    ["trim", "string", "length", "tojson", "replace", "lower", "upper", "join"];

/// Keeps every line where it was. What is not well formed is left for the parser to refuse.
pub fn guarded(source: &str) -> Result<String, String> {
    let (mut result, mut rest, mut elifs) = (String::new(), source, 0);
    while let Some(at) =
        rest.as_bytes().windows(2).position(|two| matches!(two, b"{{" | b"{%" | b"{#"))
    {
        let (opener, after) = (&rest[at..at + 2], &rest[at + 2..]);
        let mut end = at + 2;
        if opener == "{#" {
            end += after.find("#}").unwrap_or(after.len());
        } else if opener == "{%" && is_bare_tag(after, "raw") {
            let mut tags = after.match_indices("{%").map(|(at, _)| at);
            end += tags.find(|at| is_bare_tag(&after[at + 2..], "endraw")).unwrap_or(after.len());
        } else {
            end += usize::from(after.starts_with(['-', '+']));
            let lexemes = lex(&rest[end..], if opener == "{%" { "%}" } else { "}}" })?;
            let statement = lexemes.first().filter(|_| opener == "{%").map_or("", |it| it.trim());
            elifs += usize::from(statement == "elif");
            if elifs > MOST_ELIFS {
                return Err(format!("it has over {MOST_ELIFS} `elif`s"));
            }
            result += &rest[..end];
            rewrite(statement, &lexemes, &mut result);
            rest = &rest[end + lexemes.iter().map(|lexeme| lexeme.len()).sum::<usize>()..];
            continue;
        }
        result += &rest[..end];
        rest = &rest[end..];
    }
    Ok(result + rest)
}

/// Whether the text after a `{%` is `name` and the tag's end.
fn is_bare_tag(text: &str, name: &str) -> bool {
    let rest = without_dash(text).trim_ascii_start().strip_prefix(name);
    rest.is_some_and(|rest| without_dash(rest.trim_ascii_start()).starts_with("%}"))
}

fn without_dash(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The words, strings and signs of a tag, each with the space before it.
fn lex<'a>(mut text: &'a str, closer: &str) -> Result<Vec<&'a str>, String> {
    let (mut lexemes, mut depth, mut counted) = (Vec::new(), 0, 0);
    loop {
        let rest = text.trim_ascii_start();
        let is_over = depth == 0 && without_dash(rest).starts_with(closer);
        let Some(first) = rest.chars().next().filter(|_| !is_over) else { return Ok(lexemes) };
        let len = match first {
            '"' | '\'' => {
                let mut is_escaped = false;
                let ends = |letter| {
                    let was_escaped = is_escaped;
                    is_escaped = letter == '\\' && !was_escaped;
                    letter == first && !was_escaped
                };
                rest[1..].find(ends).map_or(rest.len(), |at| at + 2)
            }
            '=' | '!' | '<' | '>' if rest[1..].starts_with('=') => 2,
            '*' if rest.starts_with("**") => 2,
            _ if is_word(first) => rest.find(|letter| !is_word(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        depth += i32::from("([{".contains(first)) - i32::from(")]}".contains(first));
        counted += usize::from(!",:'\"".contains(first));
        if counted > MOST_LEXEMES {
            return Err(format!("one of its tags has over {MOST_LEXEMES} words and signs"));
        }
        let (lexeme, after) = text.split_at(text.len() - rest.len() + len);
        lexemes.push(lexeme);
        text = after;
    }
}

/// What is known of the text inside a pair of brackets, or outside all of them.
#[derive(Default)]
struct Level {
    /// The brackets make a value, and do not just group or index.
    makes_value: bool,
    /// The right operand of a `*` has yet to end.
    awaits_factor: bool,
    /// The same for a `%` that has become a filter.
    awaits_argument: bool,
    /// The operand is bound to the one before it, as the second of `a * b` is.
    is_bound: bool,
    /// Where in the output the current run of bound operands begins.
    term_start: usize,
}

fn rewrite(statement: &str, lexemes: &[&str], out: &mut String) {
    let word = |index: usize| lexemes.get(index).map_or("", |lexeme| lexeme.trim_ascii_start());
    // Names that are being bound are no expression.
    let ends_names = |index: &usize| match statement {
        "set" => matches!(word(*index), "=" | "|"),
        "for" => word(*index) == "in",
        _ => true,
    };
    let start = (0..lexemes.len()).find(ends_names).unwrap_or(lexemes.len());
    let start = if statement.is_empty() { 0 } else { lexemes.len().min(start + 1) };
    out.extend(lexemes[..start].iter().copied());
    let is_assignment = statement == "set" && word(start - 1) == "=";
    out.extend(is_assignment.then_some('('));

    let (mut outer, mut level, mut after_operand) = (Vec::new(), Level::default(), false);
    for (index, lexeme) in lexemes.iter().enumerate().skip(start) {
        let (before, this, next) = (word(index.wrapping_sub(1)), word(index), word(index + 1));
        if !after_operand && !level.is_bound && !matches!(before, "." | "|") {
            level.term_start = out.len();
        }
        if this == "%" && after_operand {
            // A filter binds tighter than any operator, so a left side that has one needs brackets.
            if level.is_bound {
                out.insert(level.term_start, '(');
                out.push(')');
            }
            out.extend(["|", PERCENT, "("]);
            level.awaits_argument = true;
        } else {
            *out += lexeme;
        }
        match this {
            "*" | "/" | "%" | "**" => level.is_bound = true,
            "+" | "-" => level.is_bound = !after_operand,
            "~" | "," | ":" | "=" | "==" | "!=" | "<" | ">" | "<=" | ">=" => level.is_bound = false,
            _ => level.is_bound &= !KEYWORDS.contains(&this),
        }
        let mut weighs = before == "|" && !FLAT_FILTERS.contains(&this);
        match this {
            "(" | "[" | "{" => {
                let makes_value = this == "{" || after_operand == (this == "(");
                outer
                    .push(std::mem::replace(&mut level, Level { makes_value, ..Level::default() }));
            }
            ")" | "]" | "}" => {
                let closed = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                let must_stay_a_call =
                    outer.is_empty() && ["macro", "call", "do"].contains(&statement);
                weighs = closed.makes_value && !must_stay_a_call;
            }
            "," | ":" => level.makes_value = true,
            "*" => level.awaits_factor = after_operand,
            _ => {}
        }
        let is_name = this.starts_with(is_word) && (before == "." || !KEYWORDS.contains(&this));
        after_operand = is_name || this.starts_with(['"', '\'', ')', ']', '}']);
        if after_operand && !matches!(next, "." | "(" | "[" | "=") {
            let is_factor = next == "*" || next != "|" && std::mem::take(&mut level.awaits_factor);
            out.extend(weighs.then_some(["|", WEIGHED]).into_iter().flatten());
            let goes_on = matches!(next, "|" | "**" | "is") || next.starts_with(['"', '\'']);
            out.extend((!goes_on && std::mem::take(&mut level.awaits_argument)).then_some(')'));
            out.extend(is_factor.then_some(["|", FACTOR]).into_iter().flatten());
        }
    }

    out.extend(is_assignment.then_some(')'));
    if is_assignment || statement == "set" && word(start - 1) == "|" {
        // A namespace is the one value that changes, so the one that could come to hold itself.
        let is_attribute = (0..start).any(|index| word(index) == ".");
        out.extend(["|", if is_attribute { COPIED } else { WEIGHED }]);
    }
}
