//! A model's Jinja chat template, in the environment that transformers gives it.

mod guard;
mod python;
mod tojson;
mod weight;

use std::collections::BTreeMap;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, State, Value};

pub(crate) use self::tojson::spaced_json;
use self::tojson::to_json;
use super::calls::history::plain_inputs;
use super::date::Date;
use super::{ChatEnding, ChatOptions, Message, Tool};
use queuellm_base::error::{Error, Result, bad_input};

const NAME: &str = "chat_template";
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// A unit of fuel is one instruction, or 64 bytes made or read, so it bounds time and output both.
const BASE_FUEL: u64 = 20_000;
const FUEL_PER_MESSAGE: u64 = 1_000;
/// For each pair of messages: Gemma 4's template goes through all the earlier ones for each message.
const FUEL_PER_PAIR: u64 = 10;
const MAX_PAIR_FUEL: u64 = 5_000_000;
const MESSAGE_BYTES_PER_FUEL: u64 = 2;
/// For each value in a tool, a call or a variable: some templates write a schema out key by key.
const FUEL_PER_VALUE: u64 = 200;
/// A message's own members lie this deep in the list of messages.
const MESSAGE_DEPTH: usize = 2;
const TOOL_BYTES_PER_FUEL: u64 = 8;
const MAX_CAUSE_BYTES: usize = 300;
/// Qwen's name for the thinking switch, and DeepSeek's.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// gpt-oss's and DeepSeek's name for the effort, and Kimi's.
const EFFORT_NAMES: [&str; 2] = ["reasoning_effort", "thinking_effort"];
const CLOCK: &str = "strftime_now";

/// What a template is given of a request.
#[derive(Default)]
pub struct Inputs {
    pub messages: Vec<serde_json::Value>,
    pub variables: BTreeMap<String, serde_json::Value>,
}

pub struct Template {
    environment: Environment<'static>,
    pub has_thinking_switch: bool,
    pub shows_date: bool,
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
        python::add_to(&mut environment);
        environment.add_function("raise_exception", |text: String| Err::<(), _>(invalid(text)));
        environment.add_filter("tojson", to_json);
        for (name, spelling) in tokens {
            environment.add_global(name, spelling);
        }
        // Jinja reads every kind of line ending as a newline.
        let source = without_generation_blocks(&source.replace("\r\n", "\n"));
        let source = guard::guarded(&source).map_err(broken)?;
        environment.add_template_owned(NAME, source).map_err(broken)?;
        let names = environment.get_template(NAME).map_err(broken)?.undeclared_variables(false);
        let has_thinking_switch = SWITCHES.iter().any(|&name| names.contains(name));
        Ok(Self { environment, has_thinking_switch, shows_date: names.contains(CLOCK) })
    }

    pub const RAW_MODE_HINT: &str = "send plain text instead (--raw, or a request's `prompt`)";

    /// Renders a conversation without tools, and marks nothing in it as text.
    pub fn render(&self, messages: Vec<Message>, options: ChatOptions<'_>) -> Result<String> {
        self.render_inputs(plain_inputs(&messages, options, &|text, _| text.to_owned())?, options)
    }

    pub(crate) fn render_inputs(&self, inputs: Inputs, options: ChatOptions<'_>) -> Result<String> {
        let ChatOptions { thinking, ending, date, effort, tools, .. } = options;
        let count = inputs.messages.len() as u64;
        let mut fuel = BASE_FUEL + MAX_PAIR_FUEL.min(FUEL_PER_PAIR * (count.pow(2) / 2));
        fuel += FUEL_PER_MESSAGE * count;
        // Templates gather the tools in one string, which they copy for each.
        let tool_bytes: usize = tools.iter().flat_map(Tool::texts).map(String::len).sum();
        fuel += (tools.len() * tool_bytes) as u64 / TOOL_BYTES_PER_FUEL;
        let mut variables = BTreeMap::from([
            ("messages".to_owned(), convert(inputs.messages.into(), 0, &mut fuel)),
            ("add_generation_prompt".into(), (ending == ChatEnding::GenerationPrompt).into()),
            ("tools".into(), ().into()),
            ("documents".into(), ().into()),
        ]);
        variables.extend(EFFORT_NAMES.iter().filter_map(|&it| Some((it.into(), effort?.into()))));
        for (name, value) in inputs.variables {
            variables.insert(name, convert(value, MESSAGE_DEPTH, &mut fuel));
        }
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        environment
            .add_function(CLOCK, move |state: &State, format: &str| strftime(state, format, date));
        // Templates ask whether the switch is defined at all.
        for (name, on) in SWITCHES.into_iter().filter_map(|name| Some((name, thinking?))) {
            environment.add_global(name, on);
        }
        let variables = Value::from_pairs(variables);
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

/// Adds the fuel that it may take to write the value out.
fn convert(json: serde_json::Value, depth: usize, fuel: &mut u64) -> Value {
    use serde_json::Value as Json;
    *fuel += if depth > MESSAGE_DEPTH { FUEL_PER_VALUE } else { 0 };
    match json {
        Json::String(text) => {
            *fuel += (text.len() as u64).div_ceil(MESSAGE_BYTES_PER_FUEL);
            text.into()
        }
        Json::Array(items) => {
            Vec::from_iter(items.into_iter().map(|item| convert(item, depth + 1, fuel))).into()
        }
        Json::Object(members) => Value::from_pairs(
            members.into_iter().map(|(key, it)| (key, convert(it, depth + 1, fuel))),
        ),
        Json::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => whole.into(),
            (None, Some(large)) => large.into(),
            (None, None) => number.as_f64().unwrap_or_default().into(),
        },
        Json::Bool(value) => value.into(),
        Json::Null => ().into(),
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

/// The start of the day, as Python's `datetime.strftime` writes it.
fn strftime(state: &State, format: &str, date: Date) -> Result<String, minijinja::Error> {
    const WIDEST_FIELD: usize = 255;
    weight::afford(state, (format.len() + WIDEST_FIELD * format.matches('%').count()) as u64)?;
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(date.at(0, 0, 0, 0))
        .to_string_with_config(&config, format)
        .map_err(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let options = ChatOptions { date: Date::constant(2024, 2, 9), ..ChatOptions::default() };
        Template::compile(source, vec![("bos_token", "<s>".into())])?
            .render(vec![Message::new("user", " <é> ")], options)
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
            (
                "{{ strftime_now('%d %b %Y|%A, %B %-d|%F %H:%M|%x|%%') }}",
                "09 Feb 2024|Friday, February 9|2024-02-09 00:00|02/09/24|%",
            ),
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

    /// The right sides are Jinja2 3.1's.
    #[test]
    fn values_behave_as_pythons() {
        for (expression, expected) in [
            (
                "['a' is sequence, {} is sequence, [1, 2][1:] is sequence, 1 is sequence, none is sequence]",
                "[True, True, True, False, False]",
            ),
            (
                "'a/b/c'.rsplit('/', 1) + 'a//'.rsplit('/') + ''.rsplit('/')",
                "['a/b', 'c', 'a', '', '', '']",
            ),
            (
                "' a  b c '.rsplit(none, 1) + ' a b '.rsplit() + ' '.rsplit()",
                "[' a  b', 'c', 'a', 'b']",
            ),
            (
                "['a=b=c'.partition('='), 'a'.partition('='), 'a=b=c'.rpartition('='), 'a'.rpartition('=')]",
                "[('a', '=', 'b=c'), ('a', '', ''), ('a=b', '=', 'c'), ('', '', 'a')]",
            ),
            ("'aab'.removeprefix('a') ~ 'abb'.removesuffix('b') ~ 'c'.removeprefix('x')", "ababc"),
            ("['éaéa'.index('a'), 'éaéa'.rindex('a'), [5, 6].index(6)]", "[1, 3, 1]"),
            (
                "['é'.ljust(3), 'a'.rjust(2, '.'), 'a'.center(4), 'ab'.center(5), '-1'.zfill(4), 'abc'.zfill(2)]",
                "['é  ', '.a', ' a  ', '  ab ', '-001', 'abc']",
            ),
            (
                "'%s has %03d%%' % ('a', 5) ~ '|' + '%(x)s' % {'x': 1.5} + '%d' % 2",
                "a has 005%|1.52",
            ),
            ("f % 'a' | upper ~ f % [n][0] ~ f % -n ~ (f % (f % n)) * 2", "A!7!-7!7!!7!!"),
            ("'%s' % n ** 2 ~ '%s' % 'a' 'b'", "49ab"),
            (
                "[n % 4, -n % (n - 3), n % -(n - 3), 3 * n % (n - 3), n % (n - 3) * 2, 1 + n % (n / 2 - 1), 2.5 % n]",
                "[3, 1, -1, 1, 6, 3.0, 2.5]",
            ),
            ("f % 2 ~ f % 2.5 ~ '|' ~ (f * 2 % (1, n)) ~ '%s' % f % 3", "2!2.5!|1!7!3!"),
            (
                "[1 + 2 * n % 4, n ** 2 % 5, 20 // n % 2, 1 if not -n % 7 else 0, [n] | length % 2]",
                "[3, 4, 0, 1, 1]",
            ),
            ("n % (n - 2) % (n - 5) == 0 and f % n == '7!'", "True"),
        ] {
            let source = format!("{{% set f, n = '%s!', 7 %}}{{{{ {expression} }}}}");
            assert_eq!(render(&source).as_deref(), Ok(expected), "{expression}");
        }
    }

    #[test]
    fn a_template_may_look_at_every_earlier_message() {
        let source = "{% for m in messages %}{% set n = namespace(found=false) %}\
            {% for j in range(loop.index0 - 1, -1, -1) %}{% if not n.found %}\
            {% set n.found = true %}.{% endif %}{% endfor %}{% endfor %}";
        let template = Template::compile(source, Vec::new()).unwrap();
        let text = template.render(vec![Message::new("user", "a"); 600], ChatOptions::default());
        assert_eq!(text, Ok(".".repeat(599)));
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
            ("{{ '%999999999999s' % 1 }}".into(), work),
            (format!("{long}{{{{ ('%(a)s' * 9999) % {{'a': s}} }}}}"), work),
            ("{{ 'a'.ljust(999999999999) }}".into(), work),
            (format!("{long}{{{{ s.rsplit('x') }}}}"), work),
            ("{{ strftime_now('%255Y' * 99999) }}".into(), work),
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
