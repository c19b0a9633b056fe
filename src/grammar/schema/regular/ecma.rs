//! Reads an ECMA-262 pattern, by writing it again in regex-syntax's dialect.

use regex_syntax::ParserBuilder;
use regex_syntax::hir::Hir;

use crate::schema::meter::{Charge, Meter, Result, refuse};

/// regex-syntax has no lookahead, so each becomes a group whose name starts with one of these.
pub const AHEAD: &str = "ahead";
pub const NOT_AHEAD: &str = "not_ahead";

const MAX_NESTING: u32 = 100;
/// The most that regex-syntax allocates: for a byte of the pattern, and for a class from its tables.
const BYTES_PER_BYTE: usize = 640;
const BYTES_PER_TABLE: usize = 48 << 10;

const SPACE: &str = r"\t-\r \xA0\u1680\u2000-\u200A\u2028\u2029\u202F\u205F\u3000\uFEFF";

pub fn parse(pattern: &str, at: u32, meter: &Meter) -> Result<(Hir, Charge)> {
    let fail =
        |cause: &dyn std::fmt::Display| refuse(at, format!("the pattern is refused: {cause}"));
    // Every byte can become a class of some sixty.
    let _text = meter.charge(192 * pattern.len())?;
    let text = match rewrite(pattern) {
        Ok(text) => text,
        Err(cause) => return fail(&cause),
    };
    let mut tables = text.matches(r"\p").count() + text.matches(r"\P").count();
    if has_flag(pattern, 'i') {
        let classes = text.matches('[').count();
        // Folding the case of a class visits each of its characters.
        meter.work(classes * 200_000)?;
        tables += classes;
    }
    let charge = meter.charge(text.len() * BYTES_PER_BYTE + tables * BYTES_PER_TABLE)?;
    match ParserBuilder::new().nest_limit(MAX_NESTING).build().parse(&text) {
        Ok(hir) => Ok((hir, charge)),
        Err(regex_syntax::Error::Parse(error)) => fail(error.kind()),
        Err(regex_syntax::Error::Translate(error)) => fail(error.kind()),
        Err(_) => fail(&"it is not valid"),
    }
}

fn has_flag(pattern: &str, flag: char) -> bool {
    let mut groups = pattern.split("(?").skip(1);
    groups.any(|group| group.chars().take_while(char::is_ascii_alphabetic).any(|it| it == flag))
}

type Rewritten<T> = std::result::Result<T, &'static str>;

struct Rewriter<'a> {
    rest: &'a str,
    text: String,
}

fn rewrite(pattern: &str) -> Rewritten<String> {
    let mut rewriter = Rewriter { rest: pattern, text: String::new() };
    let dot = if has_flag(pattern, 's') { "." } else { r"[^\n\r\u2028\u2029]" };
    while let Some(character) = rewriter.take() {
        match character {
            '\\' => rewriter.escape(false)?,
            '[' => rewriter.class()?,
            '(' => rewriter.group()?,
            '.' => rewriter.text += dot,
            '{' if !rewriter.rest.starts_with(|it: char| it.is_ascii_digit() || it == ',') => {
                rewriter.literal('{');
            }
            _ => rewriter.text.push(character),
        }
    }
    Ok(rewriter.text)
}

impl Rewriter<'_> {
    fn take(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn copy(&mut self, bytes: usize) {
        let (copied, rest) = self.rest.split_at(self.rest.floor_char_boundary(bytes));
        self.text += copied;
        self.rest = rest;
    }

    fn literal(&mut self, character: char) {
        regex_syntax::escape_into(character.encode_utf8(&mut [0; 4]), &mut self.text);
    }

    fn group(&mut self) -> Rewritten<()> {
        let number = self.text.len();
        if self.eat("?=") {
            self.text += &format!("(?<{AHEAD}{number}>");
        } else if self.eat("?!") {
            self.text += &format!("(?<{NOT_AHEAD}{number}>");
        } else if self.eat("?<=") || self.eat("?<!") {
            return Err("lookbehind is not supported");
        } else if self.eat("?<") || self.eat("?P<") {
            self.rest = self.rest.split_once('>').ok_or("unclosed group name")?.1;
            self.text += "(?:";
        } else {
            self.text += "(";
        }
        Ok(())
    }

    fn escape(&mut self, in_class: bool) -> Rewritten<()> {
        let letter = self.take().ok_or("it ends in a backslash")?;
        let not = if letter.is_ascii_uppercase() { "^" } else { "" };
        match letter {
            'd' | 'D' => self.text += &format!("[{not}0-9]"),
            'w' | 'W' => self.text += &format!("[{not}0-9A-Z_a-z]"),
            's' | 'S' => self.text += &format!("[{not}{SPACE}]"),
            'b' if in_class => self.literal('\u{8}'),
            'b' | 'B' => return Err("word boundaries are not supported"),
            '0' if !self.rest.starts_with(|it: char| it.is_ascii_digit()) => self.literal('\0'),
            '0'..='9' | 'k' => return Err("backreferences and octal escapes are not supported"),
            'c' => {
                let name =
                    self.take().filter(char::is_ascii_alphabetic).ok_or("a bad \\c escape")?;
                self.literal(char::from(name as u8 % 32));
            }
            'u' if !self.rest.starts_with('{') => {
                let mut units = vec![self.code_unit()?];
                if (0xD800..0xDC00).contains(&units[0]) && self.eat("\\u") {
                    units.push(self.code_unit()?);
                }
                let character = char::decode_utf16(units).next().and_then(|it| it.ok());
                self.literal(character.ok_or("half of a surrogate pair matches nothing")?);
            }
            _ if letter.is_ascii_alphabetic() => {
                self.text.extend(['\\', letter]);
                match letter {
                    'p' | 'P' | 'u' | 'x' if self.rest.starts_with('{') => {
                        self.copy(self.rest.find('}').map_or(0, |end| end + 1));
                    }
                    'x' => self.copy(2),
                    _ => {}
                }
            }
            _ => self.literal(letter),
        }
        Ok(())
    }

    fn code_unit(&mut self) -> Rewritten<u16> {
        let (digits, rest) = self.rest.split_at_checked(4).ok_or("a bad \\u escape")?;
        self.rest = rest;
        u16::from_str_radix(digits, 16).map_err(|_| "a bad \\u escape")
    }

    /// `[`, `&&`, `--` and `~~` are operators in regex-syntax's classes, and plain text here.
    fn class(&mut self) -> Rewritten<()> {
        let negated = self.eat("^");
        if self.eat("]") {
            self.text += if negated { r"[\x00-\x{10FFFF}]" } else { r"[^\x00-\x{10FFFF}]" };
            return Ok(());
        }
        self.text += if negated { "[^" } else { "[" };
        while !self.eat("]") {
            if self.class_item()? && !self.rest.starts_with("-]") && self.eat("-") {
                self.text += if self.is_at_a_set() { r"\-" } else { "-" };
                self.class_item()?;
            }
        }
        self.text += "]";
        Ok(())
    }

    fn is_at_a_set(&self) -> bool {
        self.rest.strip_prefix('\\').is_some_and(|it| it.starts_with(|it| "dDwWsSpP".contains(it)))
    }

    /// Whether the item is one character, and so can begin a range.
    fn class_item(&mut self) -> Rewritten<bool> {
        // pydantic's patterns may have POSIX classes, such as `[:alpha:]`.
        if let Some((name, _)) = self.rest.strip_prefix("[:").and_then(|it| it.split_once(":]"))
            && regex_syntax::ast::ClassAsciiKind::from_name(name).is_some()
        {
            self.copy(name.len() + 4);
            return Ok(false);
        }
        let is_set = self.is_at_a_set();
        match self.take().ok_or("unclosed character class")? {
            '\\' => self.escape(true)?,
            character => self.literal(character),
        }
        Ok(!is_set)
    }
}
