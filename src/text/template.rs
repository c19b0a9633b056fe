//! A model's Jinja chat template, in the environment that transformers gives it.

use std::ffi::CString;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::Message;
use crate::error::{Result, bad_input};

const NAME: &str = "chat_template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// A unit of fuel is one instruction, or 64 bytes made or read, so it bounds time and output both.
const BASE_FUEL: u64 = 20_000;
const FUEL_PER_MESSAGE: u64 = 1_000;
const BYTES_PER_FUEL: u64 = 2;

pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    /// `tokens` are variables such as `bos_token`, with their spellings.
    pub fn compile(source: &str, tokens: Vec<(&'static str, String)>) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(bad_input!("the model's chat template is over {MAX_SOURCE_BYTES} bytes"));
        }
        let broken = |error| {
            bad_input!("the model's chat template is broken: {error}; {}", Self::RAW_MODE_HINT)
        };
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(broken)?);
        environment.set_debug(false);
        environment.set_recursion_limit(100);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |text: String| Err::<(), _>(invalid(text)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", to_json);
        // Templates ask this of `tools`, and Python's None is not iterable.
        environment
            .add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
        for (name, spelling) in tokens {
            environment.add_global(name, spelling);
        }
        // Jinja reads every kind of line ending as a newline.
        let source = without_generation_blocks(&source.replace("\r\n", "\n"));
        environment.add_template_owned(NAME, source).map_err(broken)?;
        Ok(Self { environment })
    }

    pub const RAW_MODE_HINT: &str = "send plain text instead (--raw, or a request's `prompt`)";

    /// The conversation, and the opening of the assistant's reply.
    pub fn render(
        &self,
        messages: impl Iterator<Item = Message>,
        thinking: Option<bool>,
    ) -> Result<String> {
        let mut fuel = BASE_FUEL;
        let messages: Vec<_> = messages
            .map(|Message { role, content }| {
                fuel += FUEL_PER_MESSAGE + (role.len() + content.len()) as u64 / BYTES_PER_FUEL;
                Value::from_pairs([("role", role), ("content", content)])
            })
            .collect();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        // Qwen's name for the switch, and DeepSeek's. Templates ask whether it is defined at all.
        for (name, on) in
            ["enable_thinking", "thinking"].into_iter().filter_map(|name| Some((name, thinking?)))
        {
            environment.add_global(name, on);
        }
        let variables = context! {
            messages => messages, add_generation_prompt => true, tools => (), documents => (),
        };
        let rendered = environment.get_template(NAME).and_then(|body| body.render(variables));
        rendered.map_err(|error| {
            if error.kind() == ErrorKind::OutOfFuel {
                return bad_input!(
                    "the model's chat template does too much work on these messages"
                );
            }
            // The cause may quote a message.
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            bad_input!("the model's chat template refused the messages: {cause:.300?}")
        })
    }
}

fn invalid(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `{% generation %}` only marks text for training, so it becomes a condition that always holds.
fn without_generation_blocks(source: &str) -> String {
    let mut result = String::with_capacity(source.len());
    let is_padding = |letter: char| letter.is_whitespace() || matches!(letter, '-' | '+');
    for part in source.split_inclusive("{%") {
        let statement = part.split_once("%}").filter(|_| result.ends_with("{%"));
        result.push_str(&match statement.map(|(inside, _)| inside.trim_matches(is_padding)) {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        });
    }
    result
}

/// The local time, as Python's `datetime.now().strftime` writes it.
#[allow(unsafe_code)]
fn strftime_now(format: String) -> Result<String, minijinja::Error> {
    let format = CString::new(format).map_err(invalid)?;
    let mut buffer = [0u8; 256];
    // SAFETY: zero is valid for every field of `tm`, each pointer is to a live local or allowed to
    // be null, and strftime writes no more than the length that it is given.
    let length = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut parts);
        libc::strftime(buffer.as_mut_ptr().cast(), buffer.len(), format.as_ptr(), &parts)
    };
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

/// Python's `json.dumps`. Jinja's own filter would escape HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = serde_json::to_value(&value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let mut bytes = Vec::new();
    if let Some(indent) = options.get::<Option<u8>>("indent")? {
        let indent = vec![b' '; indent.into()];
        let style = PrettyFormatter::with_indent(&indent);
        json.serialize(&mut Serializer::with_formatter(&mut bytes, style))
    } else {
        let [item, key] = match options.get::<Option<Value>>("separators")? {
            Some(pair) => {
                [0, 1].map(|at| pair.get_item_by_index(at).unwrap_or_default().to_string())
            }
            None => [", ", ": "].map(str::to_owned),
        };
        json.serialize(&mut Serializer::with_formatter(&mut bytes, Separators { item, key }))
    }
    .map_err(invalid)?;
    let text = String::from_utf8(bytes).map_err(invalid)?;
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7F) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

struct Separators {
    item: String,
    key: String,
}

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        if first { Ok(()) } else { to.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(self.key.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let message = Message { role: "user".into(), content: " <é> ".into() };
        Template::compile(source, vec![("bos_token", "<s>".into())])?
            .render([message].into_iter(), None)
    }

    #[test]
    fn renders_as_python_does() {
        for (source, expected) in [
            ("  {% if true %}\r\n{{ bos_token }}{{ pad_token }}\r\n  {% endif %}\n", "<s>\n"),
            ("{{ messages[0].content.strip().split('é')[-1] }}", ">"),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": " <é> "}]"#),
            (
                "{{ {'b': [1], 'a': 2} | tojson(indent=1, sort_keys=true) }}",
                "{\n \"a\": 2,\n \"b\": [\n  1\n ]\n}",
            ),
            (
                "{{ ['é', 1] | tojson(separators=(',', ':'), ensure_ascii=true) }}",
                r#"["\u00e9",1]"#,
            ),
            ("a {%- generation -%} generation {% endgeneration %}b", "ageneration b"),
            ("{{ strftime_now('%Y') | length }}{{ strftime_now('%%') }}", "4%"),
            ("{{ tools is none }} {{ tools }} {{ tools is iterable }}", "True None False"),
            ("{% for m in messages[::-1] %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ] {
            assert_eq!(render(source).as_deref(), Ok(expected), "{source}");
        }
    }

    #[test]
    fn failures_name_their_cause() {
        for (source, cause) in [
            ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
            ("{% if %}", "--raw"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}x{% endfor %}{% endfor %}",
                "too much work",
            ),
            ("{{ 'x' * 90000000 }}", "too much work"),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ] {
            let error = render(source).unwrap_err().to_string();
            assert!(error.contains(cause), "{source}: {error}");
        }
    }
}
