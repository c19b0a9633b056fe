//! The spellings of the numbers in a range.
//!
//! A number is written plainly, or as one digit, perhaps a fraction, and an exponent. Either way
//! its digits can be compared with a bound's as they come.

use std::cmp::Ordering;

use super::dfa::{Dfa, Edge};
use crate::schema::decimal::{Decimal, Step};
use crate::schema::json::EXACT_INTEGERS;
use crate::schema::keywords::Bound;
use crate::schema::meter::{Meter, Result, Shared};

/// Before the point, or zeros after it. A number that needs more is written with an exponent.
const MAX_PLACES: i32 = 40;
const ALPHABET: &[u8] = b"+-.0123456789Ee";

/// Every spelling that cannot overflow a double.
const ANY_NUMBER: &str = concat!(
    r"-?((0|[1-9]\d{0,39})(\.\d+)?([eE](-\d{1,3}|\+?[01]?\d\d?))?",
    r"|[1-9](\.\d+)?[eE]\+?(2\d\d|30[0-7])",
    r"|1(\.[0-6]\d*|\.7([0-8]\d*)?)?[eE]\+?308)"
);
/// No two of these are the same number, nor the same double.
const ONE_SPELLING: &str = r"-?(\d{1,15}|\d{1,9}\.\d{0,5}[1-9])";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Numbers {
    /// The least and the greatest.
    range: [Decimal; 2],
    integer: bool,
    steps: Shared<Step>,
    /// Whether each has one spelling, as an item of a set must.
    one_spelling: bool,
}

/// The least number that a lower bound allows, to readers that are exact, that parse doubles, or
/// that keep only integers exact. An upper bound is mirrored into a lower one.
fn least(bound: &Bound, integer: bool) -> Decimal {
    let (number, sign) = (bound.number, if bound.upper { -1.0 } else { 1.0 });
    let exact = if bound.upper { number.exact.clone().negated() } else { number.exact.clone() };
    let double = sign * number.double;
    let next = || {
        if double == f64::MAX {
            Decimal::parse("1e309")
        } else {
            Decimal::shortest(double.next_up())
        }
    };
    if bound.exclusive {
        return next();
    }
    if double.abs() < EXACT_INTEGERS {
        return exact;
    }
    let rounded = Decimal::of_whole(double);
    match number.is_written_as_integer() {
        true if !integer && rounded < exact => next(),
        false if integer || exact.exponent <= MAX_PLACES => exact.max(rounded),
        _ => exact,
    }
}

fn within(limit: f64) -> [Decimal; 2] {
    [-limit, limit].map(Decimal::shortest)
}

impl Numbers {
    /// What one holds besides itself.
    pub const BYTES: usize = 1024;

    pub fn new<'a>(
        bounds: impl Iterator<Item = &'a Bound<'a>>,
        integer: bool,
        steps: Shared<Step>,
        one_spelling: bool,
    ) -> Self {
        let [mut low, mut high] = within(f64::MAX);
        for bound in bounds {
            match bound.upper {
                false => low = low.max(least(bound, integer)),
                true => high = high.min(least(bound, integer).negated()),
            }
        }
        // Where a double skips integers, it may land on one that is no multiple.
        let [floor, ceiling] = within(EXACT_INTEGERS);
        if !steps.is_empty() && low < ceiling && high > floor {
            (low, high) = (low.max(floor), high.min(ceiling));
        }
        Self { range: [low, high], integer, steps, one_spelling }
    }

    pub fn spellings(&self, meter: &Meter) -> Result<Dfa> {
        let is_plain = self.integer || !self.steps.is_empty() || self.one_spelling;
        if !is_plain && self.range == within(f64::MAX) {
            return super::whole(ANY_NUMBER, meter);
        }
        let [low, high] = &self.range;
        let nearest = if low.sign() > 0 {
            low.exponent
        } else if high.negative {
            high.exponent
        } else {
            0
        };
        let places = if is_plain { MAX_PLACES.max(nearest + 2) } else { MAX_PLACES };
        let reader = Reader {
            numbers: self,
            is_plain,
            places: places.min(low.exponent.max(high.exponent).max(0) + 1),
        };
        let mut dfa = explore(
            meter,
            State::Start,
            |it, byte| reader.read(it, byte),
            |it| reader.accepts(it),
        )?;
        for &step in self.steps.iter() {
            dfa = dfa.and(&multiples(step, meter)?)?;
        }
        if self.one_spelling { dfa.and(&super::whole(ONE_SPELLING, meter)?) } else { Ok(dfa) }
    }
}

fn explore<K: Copy + std::hash::Hash + Eq>(
    meter: &Meter,
    start: K,
    read: impl Fn(K, u8) -> Option<K>,
    accepts: impl Fn(K) -> bool,
) -> Result<Dfa> {
    Dfa::explore(meter, start, |state, edges| {
        edges
            .extend(ALPHABET.iter().filter_map(|&byte| Some(Edge::on(byte, read(state, byte)?))))?;
        Ok(accepts(state))
    })
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Whole,
    Point,
    Fraction,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mantissa {
    part: Part,
    negative: bool,
    /// The power of ten of the first digit that is not zero, or of the last zero until one comes.
    exponent: i32,
    is_zero: bool,
    /// For each bound: how many of its digits came, or how the first that differed compared.
    digits: [std::result::Result<u16, Ordering>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum State {
    Start,
    Minus,
    Mantissa(Mantissa),
    /// After the `e`, with the exponents that keep the number in range.
    Mark(i32, i32),
    /// The sizes that the exponent may have, and what has come of it.
    Exponent(i32, i32, Option<i32>),
    /// In range, whatever digits follow.
    Settled,
    End,
}

struct Reader<'a> {
    numbers: &'a Numbers,
    is_plain: bool,
    /// The most digits before the point.
    places: i32,
}

impl Reader<'_> {
    fn is_in_range(&self, number: Mantissa) -> bool {
        let sign = if number.is_zero {
            0
        } else if number.negative {
            -1
        } else {
            1
        };
        let [from_low, from_high] = [0, 1].map(|side| {
            let bound = &self.numbers.range[side];
            let digits = number.digits[side]
                .map_or_else(|order| order, |count| usize::from(count).cmp(&bound.digits.len()));
            let size = number.exponent.cmp(&bound.exponent).then(digits);
            sign.cmp(&bound.sign()).then(match sign {
                0 => Ordering::Equal,
                1 => size,
                _ => size.reverse(),
            })
        });
        from_low.is_ge() && from_high.is_le() && !(number.is_zero && number.negative)
    }

    fn accepts(&self, state: State) -> bool {
        match state {
            State::Mantissa(number) => number.part != Part::Point && self.is_in_range(number),
            State::Exponent(low, _, Some(size)) => size >= low,
            State::Settled | State::End => true,
            _ => false,
        }
    }

    fn read(&self, state: State, byte: u8) -> Option<State> {
        let digit = byte.is_ascii_digit().then(|| byte - b'0');
        Some(match (state, byte) {
            (State::Start, b'-') => State::Minus,
            (State::Start | State::Minus, _) => {
                let (negative, digits) = (state == State::Minus, [Ok(0); 2]);
                let zero =
                    Mantissa { part: Part::Whole, negative, exponent: 0, is_zero: true, digits };
                State::Mantissa(self.append(zero, digit?))
            }
            (State::Mantissa(number), _) => return self.read_mantissa(number, byte, digit),
            (State::Mark(low, high), b'-') => State::Exponent(-high, -low, None),
            (State::Mark(low, high), b'+') => State::Exponent(low, high, None),
            (State::Mark(low, high), _) => {
                return self.read(State::Exponent(low, high, None), byte);
            }
            (State::Exponent(low, high, size), _) => {
                match 10 * size.unwrap_or(0) + i32::from(digit?) {
                    size if 10 * size <= high => State::Exponent(low, high, Some(size)),
                    size => (low..=high).contains(&size).then_some(State::End)?,
                }
            }
            (State::Settled, _) => digit.map(|_| State::Settled)?,
            (State::End, _) => return None,
        })
    }

    fn read_mantissa(&self, mut number: Mantissa, byte: u8, digit: Option<u8>) -> Option<State> {
        match (number.part, byte) {
            (Part::Whole, b'.') if !self.numbers.integer => number.part = Part::Point,
            (Part::Whole | Part::Fraction, b'e' | b'E')
                if !self.is_plain && !number.is_zero && number.exponent == 0 =>
            {
                let mut allowed = (-324..=308)
                    .filter(|&exponent| self.is_in_range(Mantissa { exponent, ..number }));
                let low = allowed.next()?;
                return Some(State::Mark(low, allowed.next_back().unwrap_or(low)));
            }
            (Part::Whole, _) if number.is_zero || number.exponent + 1 >= self.places => {
                return None;
            }
            (Part::Whole, _) => {
                number = self.append(Mantissa { exponent: number.exponent + 1, ..number }, digit?)
            }
            _ => {
                let exponent = number.exponent - i32::from(number.is_zero);
                number = self.append(Mantissa { part: Part::Fraction, exponent, ..number }, digit?);
                let near = |bound: &Decimal| bound.exponent == exponent;
                if exponent < -MAX_PLACES {
                    return None;
                }
                if !number.is_zero && exponent != 0 && !self.numbers.range.iter().any(near) {
                    return self.is_in_range(number).then_some(State::Settled);
                }
            }
        }
        Some(State::Mantissa(number))
    }

    fn append(&self, mut number: Mantissa, digit: u8) -> Mantissa {
        number.is_zero &= digit == 0;
        for (compared, bound) in number.digits.iter_mut().zip(&self.numbers.range) {
            if let (Ok(count), false) = (*compared, number.is_zero) {
                let next = bound.digits.get(usize::from(count));
                *compared = match digit.cmp(next.unwrap_or(&0)) {
                    Ordering::Equal => Ok(count + u16::from(next.is_some())),
                    order => Err(order),
                };
            }
        }
        number
    }
}

/// Among plain numbers, the multiples of a step.
fn multiples(step: Step, meter: &Meter) -> Result<Dfa> {
    // A state is the residue of the digits, the zeros at their end that are not yet in it, and the
    // number of digits after the point.
    let (zeros_wanted, places) = (step.exponent.max(0), (-step.exponent).max(0));
    let shifts =
        meter.collect((0..=zeros_wanted.max(places) + 1).map(|zeros| step.shift(1, zeros)))?;
    let shift = |residue: u64, zeros: i32| residue * shifts[zeros as usize] % step.factor;
    let read = |(residue, zeros, fraction): (u64, i32, Option<i32>), byte: u8| match byte {
        b'-' => Some((residue, zeros, fraction)),
        b'.' => Some((residue, zeros, Some(0))),
        b'0'..=b'9' if fraction == Some(places) => {
            (byte == b'0').then_some((residue, zeros, fraction))
        }
        b'0' if zeros < zeros_wanted => Some((residue, zeros + 1, None)),
        b'0' => Some((shift(residue, 1), zeros, fraction.map(|it| it + 1))),
        b'1'..=b'9' => {
            let residue = (shift(residue, zeros + 1) + u64::from(byte - b'0')) % step.factor;
            Some((residue, 0, fraction.map(|it| it + 1)))
        }
        _ => None,
    };
    explore(meter, (0, zeros_wanted, None), read, |(residue, zeros, fraction)| {
        zeros == zeros_wanted && shift(residue, places - fraction.unwrap_or(0)) == 0
    })
}
