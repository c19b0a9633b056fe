//! GBNF source as a stream of lexemes.

use std::ops::RangeInclusive;

use super::Fault;
use queuellm_base::show::one_line;

pub const MAX_REPEAT: u32 = 100_000;
/// Of one character class or token set.
const MAX_RANGES: usize = 16_384;
const LAST_CODE_POINT: u32 = char::MAX as u32;

/// Sorted and disjoint, of code points or token ids.
pub type Ranges = Vec<RangeInclusive<u32>>;

#[derive(Debug, PartialEq, Eq)]
pub enum Lexeme<'a> {
    Name(&'a str),
    Defines,
    /// Its text is in [`Lexer::literal`].
    Literal,
    Class(Ranges),
    Tokens {
        negated: bool,
        name: TokenName<'a>,
    },
    Repeat {
        min: u32,
        max: Option<u32>,
    },
    Open,
    Close,
    Bar,
    /// One or more line ends, with the blanks and comments between them.
    Newline,
    End,
}

#[derive(Debug, PartialEq, Eq)]
pub enum TokenName<'a> {
    Ids(Ranges),
    Spelling(&'a str),
}

pub struct Lexer<'a> {
    source: &'a str,
    offset: usize,
    /// The last literal, with its escapes decoded.
    pub literal: String,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, offset: 0, literal: String::new() }
    }

    /// The next lexeme and its offset.
    pub fn next(&mut self) -> Result<(usize, Lexeme<'a>), Fault> {
        // A line that starts with a bar continues the rule.
        if let Some(line_end) = self.skip_space()
            && self.peek() != Some('|')
        {
            return Ok((line_end, Lexeme::Newline));
        }
        let at = self.offset;
        let Some(first) = self.take() else { return Ok((at, Lexeme::End)) };
        let lexeme = match first {
            '"' => self.quoted(at)?,
            '[' => self.class(at)?,
            '.' => Lexeme::Class(vec![0..=LAST_CODE_POINT]),
            '<' => self.tokens(at, false)?,
            '!' if self.eat("<") => self.tokens(at + 1, true)?,
            '!' => return Err(Fault::new(at, "! negates a token only, as in !<[7]>")),
            '(' => Lexeme::Open,
            ')' => Lexeme::Close,
            '|' => Lexeme::Bar,
            '*' => Lexeme::Repeat { min: 0, max: None },
            '+' => Lexeme::Repeat { min: 1, max: None },
            '?' => Lexeme::Repeat { min: 0, max: Some(1) },
            '{' => self.bounds(at)?,
            ':' if self.eat(":=") => Lexeme::Defines,
            _ if is_name_character(first) => {
                self.take_while(is_name_character);
                Lexeme::Name(&self.source[at..self.offset])
            }
            _ => return Err(unexpected(at, first)),
        };
        Ok((at, lexeme))
    }

    fn rest(&self) -> &'a str {
        &self.source[self.offset..]
    }

    fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    fn take(&mut self) -> Option<char> {
        self.peek().inspect(|character| self.offset += character.len_utf8())
    }

    fn eat(&mut self, expected: &str) -> bool {
        let found = self.rest().starts_with(expected);
        if found {
            self.offset += expected.len();
        }
        found
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest.find(|character| !wanted(character)).unwrap_or(rest.len());
        self.offset += len;
        &rest[..len]
    }

    /// Skips blanks, comments and line ends, and returns the offset of the first line end.
    fn skip_space(&mut self) -> Option<usize> {
        let mut line_end = None;
        loop {
            match self.peek() {
                Some(' ' | '\t') => self.offset += 1,
                Some('\n' | '\r') => {
                    line_end.get_or_insert(self.offset);
                    self.offset += 1;
                }
                Some('#') => {
                    self.take_while(|character| !matches!(character, '\n' | '\r'));
                }
                _ => return line_end,
            }
        }
    }

    fn quoted(&mut self, open: usize) -> Result<Lexeme<'a>, Fault> {
        self.literal.clear();
        loop {
            let plain = self.take_while(|character| !matches!(character, '"' | '\\'));
            self.literal.push_str(plain);
            if self.eat("\"") {
                return Ok(Lexeme::Literal);
            }
            let at = self.offset;
            let code = self.code_point(open, "quote")?;
            let character = char::from_u32(code)
                .ok_or_else(|| Fault::new(at, format!("U+{code:04X} is not a character")))?;
            self.literal.push(character);
        }
    }

    /// One character or escape inside the quote or bracket that opened at `open`.
    fn code_point(&mut self, open: usize, opener: &str) -> Result<u32, Fault> {
        let at = self.offset;
        let mut take = || self.take().ok_or_else(|| Fault::new(open, format!("unclosed {opener}")));
        let first = take()?;
        if first != '\\' {
            return Ok(first.into());
        }
        let digits = match take()? {
            't' => return Ok('\t'.into()),
            'r' => return Ok('\r'.into()),
            'n' => return Ok('\n'.into()),
            itself @ ('\\' | '"' | '[' | ']' | '-') => return Ok(itself.into()),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => {
                let escape = one_line(&self.source[at..self.offset], 2);
                return Err(Fault::new(at, format!("unknown escape {escape}")));
            }
        };
        let escape = &self.source[at..self.offset];
        (0..digits)
            .try_fold(0, |code, _| Some(code << 4 | self.take()?.to_digit(16)?))
            .ok_or_else(|| Fault::new(at, format!("{escape} needs {digits} hexadecimal digits")))
    }

    fn class(&mut self, open: usize) -> Result<Lexeme<'a>, Fault> {
        let negated = self.eat("^");
        let mut ranges = Ranges::new();
        while !self.eat("]") {
            let at = self.offset;
            let first = self.code_point(open, "[")?;
            let is_range = !self.rest().starts_with("-]") && self.eat("-");
            let last = if is_range { self.code_point(open, "[")? } else { first };
            if last < first {
                let range = one_line(&self.source[at..self.offset], 24);
                return Err(Fault::new(at, format!("the character range {range} is reversed")));
            }
            push_range(&mut ranges, first..=last, open)?;
        }
        if ranges.is_empty() {
            return Err(Fault::new(open, "empty character class; a ] inside one is written \\]"));
        }
        let listed = merged(ranges);
        let mut excluded = if negated { listed } else { complement(&listed) };
        excluded.extend([0xD800..=0xDFFF, LAST_CODE_POINT + 1..=u32::MAX]);
        Ok(Lexeme::Class(complement(&merged(excluded))))
    }

    fn tokens(&mut self, open: usize, negated: bool) -> Result<Lexeme<'a>, Fault> {
        if !self.eat("[") {
            self.take_while(|character| !matches!(character, '>' | '\n' | '\r'));
            if !self.eat(">") {
                return Err(Fault::new(open, "unclosed <"));
            }
            let name = TokenName::Spelling(&self.source[open..self.offset]);
            return Ok(Lexeme::Tokens { negated, name });
        }
        let mut ids = Ranges::new();
        loop {
            let at = self.offset;
            let first = self.number("a token id", u32::MAX)?;
            let last = if self.eat("-") { self.number("a token id", u32::MAX)? } else { first };
            if last < first {
                return Err(Fault::new(at, format!("the token range {first}-{last} is reversed")));
            }
            push_range(&mut ids, first..=last, open)?;
            if self.eat("]>") {
                return Ok(Lexeme::Tokens { negated, name: TokenName::Ids(merged(ids)) });
            }
            if !self.eat(",") {
                return Err(Fault::new(self.offset, "expected , or ]> after a token id"));
            }
        }
    }

    fn bounds(&mut self, open: usize) -> Result<Lexeme<'a>, Fault> {
        let min = self.count()?;
        let mut max = Some(min);
        if self.eat(",") {
            self.skip_space();
            let bounded = self.peek().is_some_and(|next| next.is_ascii_digit());
            max = if bounded { Some(self.count()?) } else { None };
        }
        if !self.eat("}") {
            return Err(Fault::new(open, "unclosed {; a repeat is {m}, {m,} or {m,n}"));
        }
        match max {
            Some(max) if max < min => {
                Err(Fault::new(open, format!("the bounds {{{min},{max}}} are reversed")))
            }
            _ => Ok(Lexeme::Repeat { min, max }),
        }
    }

    fn count(&mut self) -> Result<u32, Fault> {
        self.skip_space();
        let count = self.number("a repeat count", MAX_REPEAT)?;
        self.skip_space();
        Ok(count)
    }

    fn number(&mut self, what: &str, limit: u32) -> Result<u32, Fault> {
        let at = self.offset;
        let digits = self.take_while(|character| character.is_ascii_digit());
        if digits.is_empty() {
            return Err(Fault::new(at, format!("expected a number, {what}")));
        }
        digits.parse().ok().filter(|&number| number <= limit).ok_or_else(|| {
            let digits = one_line(digits, 24);
            Fault::new(at, format!("{what} of {digits} is beyond the limit of {limit}"))
        })
    }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}

fn unexpected(at: usize, character: char) -> Fault {
    let advice = match character {
        '\'' | '‘' | '’' | '“' | '”' => "; a literal goes in straight double quotes",
        '=' | ':' => "; a rule is defined with ::=",
        '/' | ';' => "; a comment starts with #",
        _ => "",
    };
    let shown = one_line(character.encode_utf8(&mut [0; 4]), 1);
    Fault::new(at, format!("unexpected character {shown}{advice}"))
}

fn push_range(ranges: &mut Ranges, range: RangeInclusive<u32>, open: usize) -> Result<(), Fault> {
    if ranges.len() == MAX_RANGES {
        let cause = format!("a class or token set has more than the limit of {MAX_RANGES} entries");
        return Err(Fault::new(open, cause));
    }
    ranges.push(range);
    Ok(())
}

pub fn merged(mut ranges: Ranges) -> Ranges {
    ranges.sort_unstable_by_key(|range| *range.start());
    ranges.dedup_by(|next, kept| {
        let touches = *next.start() <= kept.end().saturating_add(1);
        if touches {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        touches
    });
    ranges
}

pub fn complement(ranges: &Ranges) -> Ranges {
    let starts = ranges.iter().map(|range| range.end().checked_add(1));
    let ends = ranges.iter().map(|range| range.start().checked_sub(1));
    let gaps = [Some(0)].into_iter().chain(starts).zip(ends.chain([Some(u32::MAX)]));
    gaps.filter_map(|(start, end)| Some(start?..=end?)).collect()
}
