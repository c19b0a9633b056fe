//! What Jinja gets from Python, where minijinja and its `pycompat` lack it or differ.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::pycompat;

use super::invalid;
use super::weight::{Weight, afford};

/// The filter that `guard.rs` puts in the place of each `%`.
pub const PERCENT: &str = "_percent";

pub fn add_to(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(method);
    environment.add_filter(PERCENT, percent);
    // Templates ask this of `tools`, and Python's None is not iterable.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    // To Jinja, that is whatever has a length and can be indexed.
    environment.add_test("sequence", |value: Value| {
        use ValueKind::{Bytes, Iterable, Map, Seq, String, Undefined};
        match value.kind() {
            Undefined | String | Bytes | Seq | Map => true,
            // A slice of a list, or a range.
            Iterable => value.len().is_some(),
            _ => false,
        }
    });
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let own = match value.as_str() {
        Some(text) => string_method(state, text, name, args)?,
        None if value.kind() == ValueKind::Seq && name == "index" => {
            let (wanted,): (&Value,) = from_args(args)?;
            let at = value.try_iter()?.position(|item| item == *wanted);
            Some(at.ok_or_else(|| invalid("the value is not in the list"))?.into())
        }
        None => None,
    };
    own.map_or_else(|| pycompat::unknown_method_callback(state, value, name, args), Ok)
}

/// `None` leaves the method to `pycompat`.
fn string_method(
    state: &State,
    text: &str,
    name: &str,
    args: &[Value],
) -> Result<Option<Value>, Error> {
    let argument = || from_args(args).map(|(only,): (&str,)| only);
    let separator = || match argument()? {
        "" => Err(invalid("the separator is empty")),
        separator => Ok(separator),
    };
    let position = |at: Option<usize>| {
        at.map(|at| text[..at].chars().count()).ok_or_else(|| invalid("the substring is not found"))
    };
    let tuple = |parts: [&str; 3]| Tuple::from(Vec::from(parts.map(Value::from))).into();
    Ok(Some(match name {
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => {
            let at = separator()?;
            tuple(text.split_once(at).map_or([text, "", ""], |(left, right)| [left, at, right]))
        }
        "rpartition" => {
            let at = separator()?;
            tuple(text.rsplit_once(at).map_or(["", "", text], |(left, right)| [left, at, right]))
        }
        "index" => position(text.find(argument()?))?.into(),
        "rindex" => position(text.rfind(argument()?))?.into(),
        "rsplit" => rsplit(state, text, from_args(args)?)?,
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, name, from_args(args)?)?.into(),
        // It would make its result before it has paid for it.
        "format" => return afford_format(state, text, '{', args).map(|()| None),
        _ => return Ok(None),
    }))
}

fn rsplit(
    state: &State,
    text: &str,
    (separator, most): (Option<&str>, Option<i64>),
) -> Result<Value, Error> {
    let most = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX);
    let mut rest = if separator.is_none() { text.trim_end() } else { text };
    let mut parts = Vec::new();
    while parts.len() < most {
        let split = match separator {
            Some("") => return Err(invalid("the separator is empty")),
            Some(separator) => rest.rsplit_once(separator),
            None => rest.rsplit_once(char::is_whitespace).map(|(a, b)| (a.trim_end(), b)),
        };
        let Some((left, right)) = split else { break };
        parts.push(Value::from(right));
        afford(state, size_of_val(&parts[..]) as u64)?;
        rest = left;
    }
    parts.extend((separator.is_some() || !rest.is_empty()).then(|| rest.into()));
    Ok(parts.into_iter().rev().collect())
}

fn pad(
    state: &State,
    text: &str,
    method: &str,
    (width, fill): (i64, Option<char>),
) -> Result<String, Error> {
    let lacking = usize::try_from(width).unwrap_or(0).saturating_sub(text.chars().count());
    afford(state, (lacking as u64).saturating_mul(4))?;
    let before = match method {
        "ljust" => 0,
        "center" => lacking / 2 + (lacking & width as usize & 1),
        _ => lacking,
    };
    let is_number = method == "zfill";
    let fill = if is_number { '0' } else { fill.unwrap_or(' ') }.to_string();
    let (sign, rest) = text.split_at(usize::from(is_number && text.starts_with(['+', '-'])));
    Ok([sign, &fill.repeat(before), rest, &fill.repeat(lacking - before)].concat())
}

/// Formats a string, or gives a remainder with the sign of the divisor.
fn percent(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    if let Some(text) = left.as_str() {
        let args = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
        afford_format(state, text, '%', &args)?;
        return format(FormatStyle::Printf, text, &args).map(Value::from);
    }
    let remainder = if left.is_integer() && right.is_integer() {
        let (left, right) = (i128::from(i64::try_from(left)?), i128::from(i64::try_from(right)?));
        left.checked_rem(right).map(|rest| Value::from((rest + right) % right))
    } else {
        let (left, right) = (f64::try_from(left)?, f64::try_from(right)?);
        let rest = left % right;
        (right != 0.0).then(|| Value::from(if rest * right < 0.0 { rest + right } else { rest }))
    };
    remainder.ok_or_else(|| invalid("modulo by zero"))
}

/// Fails if the fuel could not pay for every field being as wide as any number in the format, and
/// holding all of the arguments.
fn afford_format(state: &State, format: &str, opener: char, args: &[Value]) -> Result<(), Error> {
    let numbers = format.split(|letter: char| !letter.is_ascii_digit()).filter(|it| !it.is_empty());
    let widest = numbers.map(|digits| digits.parse().unwrap_or(u32::MAX)).max().unwrap_or(0);
    let Weight { items, bytes, .. } = Weight::of(state, &args.iter().cloned().collect())?;
    let field = u64::from(widest) + bytes + items * size_of::<Value>() as u64;
    afford(state, field.saturating_mul(format.matches(opener).count() as u64))
}
