//! Numbers exactly as they are written.

use std::cmp::Ordering;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Default)]
pub struct Decimal {
    pub negative: bool,
    /// Values from 0 to 9, with no zero at either end. Zero has none.
    pub digits: Vec<u8>,
    /// The power of ten of the first digit.
    pub exponent: i32,
}

impl Decimal {
    /// From a number in JSON's syntax.
    pub fn parse(text: &str) -> Self {
        let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.trim_start_matches('-');
        let whole = unsigned.find('.').unwrap_or(unsigned.len());
        let all = unsigned.replace('.', "");
        let leading = all.len() - all.trim_start_matches('0').len();
        let digits: Vec<_> = all.trim_matches('0').bytes().map(|digit| digit - b'0').collect();
        if digits.is_empty() {
            return Self::default();
        }
        let power = power.parse::<i32>().unwrap_or(i32::MIN);
        let exponent = power.saturating_add(whole as i32 - leading as i32 - 1);
        Self { negative: mantissa.starts_with('-'), digits, exponent }
    }

    /// The shortest number that is read as this double.
    pub fn shortest(double: f64) -> Self {
        Self::parse(&format!("{double:e}"))
    }

    /// The exact value of a double that is a whole number.
    pub fn of_whole(double: f64) -> Self {
        Self::parse(&format!("{double:.0}"))
    }

    pub fn negated(mut self) -> Self {
        self.negative = !self.negative && !self.digits.is_empty();
        self
    }

    pub fn sign(&self) -> i8 {
        if self.negative { -1 } else { i8::from(!self.digits.is_empty()) }
    }

    /// The power of ten of the last digit.
    pub fn last_exponent(&self) -> i32 {
        self.exponent + 1 - self.digits.len().max(1) as i32
    }

    /// The digits as a whole number, modulo `modulus`.
    pub fn residue(&self, modulus: u64) -> u64 {
        self.digits.iter().fold(0, |rest, &digit| (rest * 10 + u64::from(digit)) % modulus)
    }

    /// With no exponent.
    pub fn plain(&self) -> String {
        let mut text = String::from(if self.negative { "-" } else { "" });
        for power in (self.last_exponent().min(0)..=self.exponent.max(0)).rev() {
            text.extend((power == -1).then_some('.'));
            let index = usize::try_from(self.exponent - power).ok();
            text.push(char::from(b'0' + index.and_then(|at| self.digits.get(at)).unwrap_or(&0)));
        }
        text
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let sizes = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign().cmp(&other.sign()).then(if self.negative { sizes.reverse() } else { sizes })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A `multipleOf`: `factor` times ten to the `exponent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Step {
    pub factor: u64,
    pub exponent: i32,
}

impl Step {
    /// `residue` with this many zeros appended, modulo the factor.
    pub fn shift(self, residue: u64, zeros: i32) -> u64 {
        (0..zeros).fold(residue, |rest, _| rest * 10 % self.factor)
    }

    pub fn divides(self, number: &Decimal) -> bool {
        let zeros = number.last_exponent() - self.exponent;
        number.sign() == 0 || zeros >= 0 && self.shift(number.residue(self.factor), zeros) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_ordered_by_value_and_spelled_plainly() {
        let written = ["-1.2e3", "-0.050", "-0", "1e-3", "0.5", "10.0", "1234567890123456789"];
        let plain = ["-1200", "-0.05", "0", "0.001", "0.5", "10", "1234567890123456789"];
        let numbers = written.map(Decimal::parse);
        assert!(numbers.is_sorted_by(|a, b| a < b));
        assert_eq!(numbers.map(|number| number.plain()), plain);
    }
}
