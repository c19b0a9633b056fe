//! A model's Jinja chat template, in the environment that transformers gives it.

mod guard;
mod tojson;
mod weight;

use std::ffi::CString;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, State, Value, context};

use self::tojson::to_json;
use self::weight::Weight;
use super::Message;
use crate::error::{Error, Result, bad_input};

const NAME: &str = "chat_template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// A unit of fuel is one instruction, or 64 bytes made or read, so it bounds time and output both.
const BASE_FUEL: u64 = 20_000;
const FUEL_PER_MESSAGE: u64 = 1_000;
const MESSAGE_BYTES_PER_FUEL: u64 = 2;
const MAX_CAUSE_BYTES: usize = 300;

pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    /// `tokens` are variables such as `bos_token`, with their spellings.
    pub fn compile(source: &str, tokens: Vec<(&'static str, String)>) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(bad_input!("the model's chat template is over {MAX_SOURCE_BYTES} bytes"));
        }
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(broken)?);
        weight::add_filters(&mut environment);
        environment.set_debug(false);
        environment.set_recursion_limit(100);
        environment.set_unknown_method_callback(python_method);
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
        let source = guard::guarded(&source).map_err(broken)?;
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
                fuel +=
                    FUEL_PER_MESSAGE + (role.len() + content.len()) as u64 / MESSAGE_BYTES_PER_FUEL;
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
            let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)];
            bad_input!("the model's chat template refused the messages: {cause:?}")
        })
    }
}

fn broken(cause: impl ToString) -> Error {
    // The cause may quote the template.
    let cause = cause.to_string().replace(char::is_control, " ");
    let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)];
    bad_input!("the model's chat template is broken: {cause}; {}", Template::RAW_MODE_HINT)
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

/// Python's methods. Of those, only `format` makes its result before it has paid for it.
fn python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, minijinja::Error> {
    if let Some(format) = value.as_str().filter(|_| method == "format") {
        let numbers =
            format.split(|letter: char| !letter.is_ascii_digit()).filter(|it| !it.is_empty());
        let widest = numbers.map(|digits| digits.parse().unwrap_or(u32::MAX)).max().unwrap_or(0);
        let Weight { items, bytes, .. } = Weight::of(state, &args.iter().cloned().collect())?;
        let field = u64::from(widest) + bytes + items * size_of::<Value>() as u64;
        weight::afford(state, field.saturating_mul(format.matches('{').count() as u64))?;
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args)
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
            ("{% raw %}{{ [1] }}{% endraw %}{# {{ #}{{ '}}[\\']' }}", "{{ [1] }}}}[']"),
            (
                "{% set a, b = 2, '-' -%} {{ a * b ~ b * -(1 - a) ** 2 | int }}{{ (a, [b]) }}",
                "---(2, ['-'])",
            ),
            ("{% for (a, b) in {'x': {'y': 1}} | items %}{{ a }}{{ b.y }}{% endfor %}", "x1"),
            (
                "{% macro f(a=[1]) %}{{ a }}{{ caller() }}{% endmacro %}{% call f() %}!{% endcall %}",
                "[1]!",
            ),
            (
                "{% set n = namespace(a=[]) %}{% set n.a = n.a + [(1,)] %}{% set b | upper %}b{% endset %}{{ n.a }}{{ b }}",
                "[(1,)]B",
            ),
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

    #[test]
    fn no_template_runs_for_ever_or_fills_the_memory_or_the_stack() {
        let looped = |step: &str, end: &str| {
            let start = "{% set n = namespace(a=[1], b=[1]) %}{% for _ in range(1500) %}";
            format!("{start}{step}{{% endfor %}}{end}")
        };
        let unrolled =
            |step: &str, end: &str| format!("{{% set a, b = [1], [1] %}}{}{end}", step.repeat(99));
        let long = "{% set s = 'x' * 100000 %}{% set many = range(3000) | list %}";
        let (work, deep) = ("too much work", "nested over 32");
        for (source, cause) in [
            (looped("{% set n.a = n.a + n.a %}", ""), work),
            (looped("{% set n.a = n.a ~ n.a %}", ""), work),
            (looped("{% set n.a = [n.a, n.a] %}", "{{ n.a | tojson }}"), work),
            (looped("{% set n.a = [n.a] %}", "{{ n.a }}"), deep),
            (looped("{% set n.a = n %}", "{{ n }}"), deep),
            (looped("{% set n.a | default(n, true) %}{% endset %}", "{{ n }}"), deep),
            (unrolled("{% set a = a, a %}{% set b = b, b %}", "{{ a == b }}"), work),
            (unrolled("{% set a = dict(x=a, y=a) %}", "{{ {a: 1} }}"), work),
            (unrolled("{% set a = a | zip %}", "{{ a }}"), deep),
            ("{% macro f(a, b, n) %}{{ f([a,a,a,a,a,a], [b,b,b,b,b,b], n - 1) if n else a == b }}{% endmacro %}{{ f(1, 1, 14) }}".into(), work),
            ("{{ [[[1] * 999] * 999] * 999 }}".into(), "multiplied"),
            ("{{ 999 * 'abc' | list }}".into(), "multiplied"),
            (format!("{long}{{{{ many | map('default', s) | batch(9999, s) ~ '' }}}}"), work),
            (format!("{long}{{{{ many | tojson(separators=(s, s)) }}}}"), work),
            (format!("{long}{{{{ many | join(s) }}}}"), work),
            (format!("{long}{{{{ s.replace('x', s) }}}}"), work),
            ("{{ '{:>999999999999}'.format(1) }}".into(), work),
            ("{{ '{:>{}}'.format(1, 999999999999) }}".into(), ""),
            (format!("{long}{{{{ ('{{0}}' * 99999).format(s) }}}}"), work),
            ("{{ '%999999999999s' | format(1) }}".into(), ""),
            ("{{ 'a\nb' | indent(999999999999) }}".into(), work),
            (format!("{{{{ {}1 }}}}", "a+".repeat(100_000)), "over 1024 words"),
            (format!("{{{{ {}1 }}}}", "not ".repeat(50_000)), "over 1024 words"),
            (format!("{{% if a %}}{}{{% endif %}}", "{%elif a%}".repeat(20_000)), "256 `elif`s"),
            ("{% if a %}".repeat(20_000), "recursion"),
            ("{{ raise_exception('a\nb' * 9999) }}".into(), r"a\nb"),
            ("{% include 'chat_template' %}".into(), ""),
            ("{% include '../config.json' %}".into(), "config.json"),
        ] {
            let error = render(&source).expect_err(&source).to_string();
            assert!(error.contains(cause), "{source:.200}: {error}");
            assert!(error.len() < 1000 && !error.contains(char::is_control), "{error}");
        }
        // The longest chains that are allowed.
        for link in ["not ", "- ", "1 + ", "1 if a else ", "a ~ "] {
            let words = link.matches(' ').count();
            render(&format!("{{{{ {}1 }}}}", link.repeat(1023 / words))).unwrap();
        }
        render(&format!("{{% if a %}}{}{{% endif %}}", "{%elif a%}".repeat(256))).unwrap();
    }
}
