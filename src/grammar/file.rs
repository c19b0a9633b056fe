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
/// A list of terms must be named as one, so that broken GBNF is never taken for a list.
pub fn format(path: &Path, source: &str) -> Format {
    let name = path.to_string_lossy().to_ascii_lowercase();
    if source.trim_start().starts_with('{') || name.ends_with(".json") {
        Format::JsonSchema
    } else if !name.ends_with(".txt") || source.contains("::=") {
        Format::Gbnf
    } else if name.ends_with(".distinct.txt") {
        Format::DistinctTerms
    } else {
        Format::Terms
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

    #[test]
    fn a_list_is_a_text_file_with_no_rule() {
        let names = ["a.TXT", "a.distinct.txt", "a.gbnf", "-"];
        let expected = [Format::Terms, Format::DistinctTerms, Format::Gbnf, Format::Gbnf];
        assert_eq!(names.map(|name| format(Path::new(name), "a\nb")), expected);
        assert_eq!(format(Path::new("a.txt"), "root ::= \"a\""), Format::Gbnf);
    }
}
