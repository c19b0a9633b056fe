//! Values as people write them. Each reads the same from a flag, a variable and a TOML file.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};

use queuellm_base::show::quoted;
use queuellm_text::date::{self, A_DATE, Date};

/// Accepts any scalar as its text, and names no value in its errors, since one may be a secret.
struct AnyScalar;

impl<'de> Visitor<'de> for AnyScalar {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }
    fn visit_str<E>(self, value: &str) -> Result<String, E> {
        Ok(value.to_owned())
    }
    fn visit_bool<E>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }
    fn visit_i64<E>(self, value: i64) -> Result<String, E> {
        Ok(value.to_string())
    }
    fn visit_u64<E>(self, value: u64) -> Result<String, E> {
        Ok(value.to_string())
    }
    fn visit_f64<E>(self, value: f64) -> Result<String, E> {
        Ok(value.to_string())
    }
    /// The TOML parser hands a bare date over as a table with one private key.
    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<String, A::Error> {
        match table.next_key::<String>()? {
            Some(key) if key.starts_with("$__toml") => table.next_value(),
            _ => Err(de::Error::invalid_type(de::Unexpected::Map, &self)),
        }
    }
}

/// Accepts a list of texts, or one text with separators in it.
struct AnyList {
    separator: char,
    of: &'static str,
}

impl<'de> Visitor<'de> for AnyList {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of {}", self.of)
    }
    fn visit_str<E>(self, value: &str) -> Result<Vec<String>, E> {
        Ok(value.split(self.separator).map(str::to_owned).collect())
    }
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<String>, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect()
    }
}

/// Reads a scalar with `parse`, whose error says what was expected.
/// `Field` is the value's type or an `Option` of it.
pub fn parsed<'de, D: Deserializer<'de>, T, Field: From<T>>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Field, D::Error> {
    let text = input.deserialize_any(AnyScalar)?;
    parse(text.trim())
        .map(Field::from)
        .map_err(|expected| de::Error::custom(format!("must be {expected}, not {}", quoted(&text))))
}

/// Text that is not empty, such as a name or a path.
pub fn text<'de, D: Deserializer<'de>, T: From<String>>(input: D) -> Result<Option<T>, D::Error> {
    match input.deserialize_any(AnyScalar)? {
        text if text.trim().is_empty() => Err(de::Error::custom("must not be empty")),
        text => Ok(Some(text.into())),
    }
}

/// A list of paths, or one text in which they are joined as in `PATH`.
pub fn paths<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    let paths = input.deserialize_any(AnyList { separator: ':', of: "paths" })?;
    match paths.iter().any(|path| path.trim().is_empty()) {
        true => Err(de::Error::custom("must not have an empty path")),
        false => Ok(paths.into_iter().map(PathBuf::from).collect()),
    }
}

pub fn switch<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    parsed(input, |text| match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("true or false".into()),
    })
}

pub fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(input: D) -> Result<T, D::Error> {
    parsed(input, parse_choice::<T>)
}

pub fn optional_choice<'de, D: Deserializer<'de>, T: ValueEnum>(
    input: D,
) -> Result<Option<T>, D::Error> {
    choice(input).map(Some)
}

pub fn choices<'de, D: Deserializer<'de>, T: ValueEnum>(input: D) -> Result<Vec<T>, D::Error> {
    let one = |name: String| choice(de::value::StringDeserializer::new(name));
    input.deserialize_any(AnyList { separator: ',', of: "names" })?.into_iter().map(one).collect()
}

pub fn day<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Date>, D::Error> {
    parsed(input, |text| date::parse(text).ok_or_else(|| A_DATE.into()))
}

fn parse_choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text, true).map_err(|_| {
        let choices = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = choices.map(|choice| choice.get_name().to_owned()).collect();
        format!("one of {}", names.join(", "))
    })
}

pub fn count<'de, D: Deserializer<'de>, Field: From<usize>, const MIN: usize, const MAX: usize>(
    input: D,
) -> Result<Field, D::Error> {
    parsed(input, |text| {
        let number = text.replace('_', "").parse::<usize>().ok();
        number
            .filter(|number| (MIN..=MAX).contains(number))
            .ok_or_else(|| format!("a whole number from {MIN} to {MAX}"))
    })
}

pub fn count_u32<'de, D: Deserializer<'de>, const MAX: usize>(input: D) -> Result<u32, D::Error> {
    count::<D, usize, 0, MAX>(input).map(|number| number as u32)
}

pub fn nonzero<'de, D: Deserializer<'de>, const MAX: usize>(
    input: D,
) -> Result<NonZeroU32, D::Error> {
    count::<D, usize, 1, MAX>(input)
        .map(|number| NonZeroU32::new(number as u32).unwrap_or(NonZeroU32::MIN))
}

pub fn size<'de, D: Deserializer<'de>, Field: From<u64>>(input: D) -> Result<Field, D::Error> {
    parsed(input, |text| {
        parse_size(text).ok_or_else(|| "a size above zero, such as 512MiB or 12GB".into())
    })
}

/// A size that may be zero.
pub fn quota<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| {
        let zeros = text.bytes().take_while(|&digit| digit == b'0').count();
        let is_zero = zeros > 0 && !text[zeros..].contains(char::is_numeric);
        let size =
            if is_zero { parse_size(&text.replace('0', "1")).map(|_| 0) } else { parse_size(text) };
        size.ok_or_else(|| "a size such as 20GB, or 0".into())
    })
}

/// Bytes a second.
pub fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| {
        parse_rate(text).ok_or_else(|| "a rate of at least 1kB/s, such as 300MB/s".into())
    })
}

fn split_unit(text: &str) -> Option<(f64, String)> {
    let digits = text.find(|c: char| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    Some((number.replace('_', "").parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// `GB` is decimal. `GiB` is binary, and so is a bare `G`, as it is to Docker and systemd.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text)?;
    let scale = match unit.as_bytes() {
        b"" | b"b" => 1.0,
        [prefix, rest @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix)? as i32 + 1;
            match rest {
                b"b" => 1000f64.powi(power),
                b"" | b"i" | b"ib" => 1024f64.powi(power),
                _ => return None,
            }
        }
    };
    // Beyond 2^53 a float no longer counts single bytes, and no machine has so many.
    let bytes = (number * scale).round();
    (1.0..=(1u64 << 53) as f64).contains(&bytes).then_some(bytes as u64)
}

fn parse_rate(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let size = match text.split_once('/') {
        Some((size, per)) => matches!(per.trim(), "s" | "sec" | "second").then_some(size)?,
        None => &text,
    };
    // A smaller number has almost surely lost its unit, and would look like a hang.
    parse_size(size).filter(|&rate| rate >= 1000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_base::memory::{Bytes, GIB, MIB};

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("512MiB", 512 * MIB),
            ("512 mib", 512 * MIB),
            ("512Mi", 512 * MIB),
            ("12GB", 12_000_000_000),
            ("1.5G", 3 * GIB / 2),
            ("4.1GB", 4_100_000_000),
            ("1_000_000", 1_000_000),
            ("64B", 64),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        assert_eq!(parse_size(&Bytes(300 * MIB).to_string()), Some(300 * MIB));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in
            ["", "0", "-1G", "1,5G", "1.2.3M", "G", "12GBs", "1e9", "NaN", "99999999T", "5é"]
        {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn rates_are_bytes_a_second() {
        assert_eq!(parse_rate("300MB/s"), Some(300_000_000));
        assert_eq!(parse_rate("1 GiB / sec"), Some(GIB));
        assert_eq!(parse_rate("300MB"), Some(300_000_000));
        for text in ["0MB/s", "300", "300Mbps", "300Mbit/s", "1GB/min"] {
            assert_eq!(parse_rate(text), None, "{text}");
        }
    }
}
