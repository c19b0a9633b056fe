//! A grammar as a file that a user names.

use std::path::Path;

use super::{Format, MAX_SOURCE_BYTES};
use queuellm_base::disk::text::read_text;
use queuellm_base::error::Result;

/// The largest grammar, saved as UTF-16.
pub const MAX_BYTES: usize = 2 * MAX_SOURCE_BYTES as usize + 2;

pub fn read(path: &Path) -> Result<(Format, String)> {
    let source = read_text(path, MAX_BYTES)?;
    Ok((format(path, &source), source))
}

/// No GBNF begins with a brace. The extension decides for the schema `true`, and for a broken one.
pub fn format(path: &Path, source: &str) -> Format {
    let named_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    if source.trim_start().starts_with('{') || named_json {
        Format::JsonSchema
    } else {
        Format::Gbnf
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_is_known_by_content_or_extension() {
        assert_eq!(format(Path::new("-"), "\n {}"), Format::JsonSchema);
        assert_eq!(format(Path::new("any.JSON"), "true"), Format::JsonSchema);
        assert_eq!(format(Path::new("json.gbnf"), "root ::= \"{\""), Format::Gbnf);
    }
}
