//! `--prompt`: text with the names of columns in braces.

use queuellm_base::error::{Result, bad_input};

#[derive(Debug, PartialEq, Eq)]
pub struct Template {
    /// Each name, with the text before it.
    pub parts: Vec<(String, String)>,
    pub ending: String,
}

impl Template {
    /// Doubled braces are single ones, as in Python. Braces that hold a quote, a line break or nothing
    /// are text too, so that a prompt can show JSON as it is.
    pub fn parse(template: &str) -> Result<Self> {
        let (mut parts, mut text, mut rest) = (Vec::new(), String::new(), template);
        // For each brace that is open: whether it was doubled.
        let mut open = Vec::new();
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            text += &rest[..at];
            let name = after.split_once('}').filter(|(name, _)| {
                brace == "{" && !name.trim().is_empty() && !name.contains(['{', '"', '\n'])
            });
            if let Some((name, after)) = name {
                parts.push((std::mem::take(&mut text), name.to_owned()));
                rest = after;
                continue;
            }
            let is_doubled = match brace {
                "{" => {
                    open.push(after.starts_with(brace));
                    after.starts_with(brace)
                }
                _ => open.pop().unwrap_or(true) && after.starts_with(brace),
            };
            text += brace;
            rest = &after[usize::from(is_doubled)..];
        }
        if parts.is_empty() {
            return Err(bad_input!(
                "--prompt names no column; put one in single braces, as in \"Summarise: {{text}}\""
            ));
        }
        Ok(Self { parts, ending: text + rest })
    }

    /// Each once.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let is_first = |&(at, (_, name)): &(usize, &(String, String))| {
            self.parts[..at].iter().all(|(_, earlier)| earlier != name)
        };
        self.parts.iter().enumerate().filter(is_first).map(|(_, (_, name))| name.as_str())
    }
}

#[test]
fn braces_that_name_no_column_are_text() {
    for (template, expected) in [
        ("{a}é{b c}{a}", "<a>é<b c><a>"),
        ("{{a}} {{{a}}} }} {}", "{a} {<a>} } {}"),
        (r#"{"x": {"y": {a}}} {a"#, r#"{"x": {"y": <a>}} {a"#),
        (r#"{{"x": {{"y": 1}}}} {a}"#, r#"{"x": {"y": 1}} <a>"#),
    ] {
        let Template { parts, ending } = Template::parse(template).unwrap();
        let shown = parts.iter().map(|(text, name)| format!("{text}<{name}>"));
        assert_eq!(String::from_iter(shown) + &ending, expected);
    }
    assert!(Template::parse("{{text}}").unwrap_err().to_string().contains("names no column"));
}
