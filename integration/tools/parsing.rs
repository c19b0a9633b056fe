//! Given replies through the grammar and the parser, in several splits into tokens.

use std::sync::Arc;

use queuellm_base::memory::{GIB, Ledger};
use queuellm_grammar::{CallRules, Format, Grammar, Vocabulary};
use queuellm_models::ModelSpec;
use queuellm_text::calls::{Parsed, ReplyParser, Start};
use queuellm_text::{TokenId, Tokenizer, Tool};

use super::syntaxes::Syntax;
use super::*;

struct Reader {
    tokenizer: Tokenizer,
    grammar: Arc<Grammar>,
}

impl Reader {
    /// For one tool, `f`, which the reply may call.
    fn new(syntax: &str, start: Start, schema: Value, answer: Option<&str>) -> Self {
        let folder = Syntax::named(syntax).model();
        let (spec, text) = ModelSpec::open_with(folder.path(), None).unwrap();
        let tokenizer = Tokenizer::load_within(text, &spec.chat_formats(), u64::MAX).unwrap();
        let tool = Tool { name: "f".into(), parameters: schema.to_string(), ..Tool::default() };
        let rules = CallRules {
            start,
            tools: vec![&tool],
            must_call: false,
            is_parallel: true,
            schema: answer,
        };
        let ledger = Ledger::new(GIB);
        let vocabulary = Vocabulary::new(&tokenizer, &ledger).unwrap();
        let grammar =
            Grammar::compile(Format::Tools, &rules.source(), &vocabulary, &ledger).unwrap();
        Self { tokenizer, grammar }
    }

    /// Reasoning, text and each call's arguments, or null if the grammar does not allow the reply.
    /// That must be the same in the usual tokens, and with a token for each byte of text.
    #[track_caller]
    fn read(&self, reply: &str) -> Value {
        let (tokenizer, usual) = (&self.tokenizer, self.tokenizer.encode_raw(reply).unwrap());
        let byte_token =
            |byte: &u8| (0..).find(|&id| tokenizer.token_bytes(id) == [*byte]).unwrap();
        let bytewise = usual.iter().flat_map(|&token| match tokenizer.is_control(token) {
            true => vec![token],
            false => tokenizer.token_bytes(token).iter().map(byte_token).collect(),
        });
        let outcome = self.read_tokens(&usual);
        assert_eq!(self.read_tokens(&Vec::from_iter(bytewise)), outcome, "{reply}");
        outcome
    }

    fn read_tokens(&self, tokens: &[TokenId]) -> Value {
        let mut matcher = self.grammar.matcher();
        let mut parser = ReplyParser::new(Arc::clone(self.grammar.reply().unwrap()));
        let mut parts = Vec::new();
        for &token in tokens {
            let is_allowed = matcher.mask(matcher.committed()).unwrap().allows(token);
            assert_eq!(matcher.commit(token).is_ok(), is_allowed);
            if !is_allowed {
                return Value::Null;
            }
            parts.push(parser.read(token, &self.tokenizer));
        }
        if !matcher.is_complete(matcher.committed()) {
            return Value::Null;
        }
        let mut texts = vec![Vec::new(); 2];
        for Parsed { reasoning, text, calls, .. } in parts.into_iter().chain([parser.finish()]) {
            texts[0].extend(reasoning);
            texts[1].extend(text);
            for (name, json) in calls {
                texts.extend(name.inspect(|name| assert_eq!(name, "f")).map(|_| Vec::new()));
                texts.last_mut().unwrap().extend(json);
            }
        }
        let mut texts = texts.into_iter().map(|bytes| String::from_utf8(bytes).unwrap());
        let prose = Vec::from_iter(texts.by_ref().take(2).map(Value::from));
        prose
            .into_iter()
            .chain(texts.map(|json| serde_json::from_str(&json).expect(&json)))
            .collect()
    }
}

fn with_value(schema: Value) -> Value {
    json!({"type": "object", "properties": {"v": schema}})
}

#[test]
fn a_tagged_value_has_the_type_that_its_schema_gives_it() {
    let (text, any) = (json!({"type": "string"}), json!({}));
    let optional = json!({"anyOf": [text, {"type": "null"}]});
    for (schema, cases) in [
        (
            &text,
            vec![
                ("12", Some(json!("12"))),
                ("null", Some(json!("null"))),
                ("", Some(json!(""))),
                (
                    "[\"a\\\"\n\t\u{1}é}\n</param\n\n</",
                    Some(json!("[\"a\\\"\n\t\u{1}é}\n</param\n\n</")),
                ),
                ("a\n</parameter>b", None),
            ],
        ),
        (
            &optional,
            vec![
                ("null", Some(Value::Null)),
                ("None", Some(Value::Null)),
                ("nullable", Some(json!("nullable"))),
                ("12", Some(json!("12"))),
                ("[1", Some(json!("[1"))),
            ],
        ),
        (
            &any,
            vec![
                ("-1.5e3", Some(json!(-1500.0))),
                ("007", Some(json!("007"))),
                ("1234567-89", Some(json!("1234567-89"))),
                ("True", Some(json!(true))),
                (
                    "{\"a\": [\"\\n</parameter>\", \"}\"]}",
                    Some(json!({"a": ["\n</parameter>", "}"]})),
                ),
                ("{\"a\": 1, \"a\": 2}", None),
                ("[1", None),
            ],
        ),
        (&json!({"type": "integer"}), vec![("12", Some(json!(12))), ("1.5", None), ("a", None)]),
    ] {
        let reader = Reader::new("qwen3.5", Start::Answer, with_value(schema.clone()), None);
        for (value, expected) in cases {
            let reply = format!(
                "<tool_call>\n<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>\n</tool_call>"
            );
            let expected = expected.map(|value| json!(["", "", {"v": value}]));
            assert_eq!(reader.read(&reply), json!(expected), "{value:?} under {schema}");
        }
    }
}

#[test]
fn arguments_that_are_not_declared_come_only_if_the_schema_asks_for_them() {
    let reply = "<tool_call>f<arg_key>a</arg_key><arg_value>\"{</arg_value>\
        <arg_key>b</arg_key><arg_value>2</arg_value><arg_key>a</arg_key><arg_value>[]</arg_value></tool_call>";
    let read = |schema| Reader::new("glm-4.7", Start::Answer, schema, None).read(reply);
    assert_eq!(read(json!({"type": "object"})), json!(["", "", {"a": "\"{", "b": 2}]));
    let strings = json!({"properties": {}, "additionalProperties": {"type": "string"}});
    assert_eq!(read(strings), json!(["", "", {"a": "\"{", "b": "2"}]));
    assert_eq!(read(json!({"type": "object", "properties": {}})), Value::Null);
}

#[test]
fn reasoning_text_and_calls_are_told_apart() {
    let hermes = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"v\": \"}\"}}\n</tool_call>";
    let dsml = "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"v\" \
        string=\"true\">1 </</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"f\">\n\n\
        </｜DSML｜invoke>\n</｜DSML｜tool_calls>";
    let thought = "<|channel|>analysis<|message|>T to=functions.f<|end|><|start|>assistant";
    let element = "T<|close|>think<|sep|><|open|>response<|sep|>A<|close|>response<|sep|>";
    let (call, no) = (json!({"v": "}"}), Value::Null);
    for (syntax, start, cases) in [
        ("hermes", Start::Undecided, vec![
            (format!("<think>T\n</think>A b\n\n{hermes}\n{hermes}\n"), json!(["T\n", "A b", call, call])),
            (format!("<think>T{hermes}"), json!(["T", "", call])),
            ("A <tool_call \n".into(), json!(["", "A <tool_call \n"])),
            (format!("{hermes}A"), no.clone()),
            (hermes.replace("\"f\"", "\"g\""), no.clone()),
            ("A<think>".into(), no.clone()),
        ]),
        ("none of its own", Start::Direct, vec![
            (format!("<tool <{hermes}"), json!(["", "<tool <", call])),
            ("A <tool_call> B".into(), no.clone()),
            ("<think>".into(), no.clone()),
        ]),
        ("deepseek-v4", Start::Reasoning, vec![
            (format!("T <</think>A <\n\n{dsml}"), json!(["T <", "A <", {"v": "1 </"}, {}])),
        ]),
        ("llama-3", Start::Answer, vec![
            (" {\"type\": \"function\", \"name\": \"f\", \"parameters\": {}}".into(), json!(["", "", {}])),
            ("A {\"name\": \"g\"}".into(), json!(["", "A {\"name\": \"g\"}"])),
            ("{\"age\": 1}".into(), json!(["", "{\"age\": 1}"])),
            ("{\"name\": \"g\"}".into(), no.clone()),
        ]),
        ("gpt-oss", Start::Undecided, vec![
            (
                format!(
                    "{thought}<|channel|>commentary<|message|>A<|end|><|start|>assistant\
                     <|channel|>commentary to=functions.f <|constrain|>json<|message|>{{\"v\":1}}"
                ),
                json!(["T to=functions.f", "A", {"v": 1}]),
            ),
            (format!("{thought}<|channel|>final<|message|>A"), json!(["T to=functions.f", "A"])),
        ]),
        ("gpt-oss", Start::Direct, vec![(thought.into(), no.clone())]),
        ("kimi-k3", Start::Reasoning, vec![
            (format!("{element}<|close|>message<|sep|>"), json!(["T", "A"])),
            (
                format!(
                    "{element}<|open|>tools<|sep|><|open|>call tool=\"f\" index=\"1\"<|sep|><|open|>argument \
                     key=\"v\" type=\"null\"<|sep|>null<|close|>argument<|sep|><|close|>call<|sep|>\
                     <|close|>tools<|sep|><|close|>message<|sep|>"
                ),
                json!(["T", "A", {"v": null}]),
            ),
        ]),
        ("gemma-4", Start::Answer, vec![
            (
                "<|tool_call>call:f{v:{a:[<|\"|>\"x:\n}<|\"|>,{}],b:{c:null}}}<tool_call|>".into(),
                json!(["", "", {"v": {"a": ["\"x:\n}", {}], "b": {"c": null}}}]),
            ),
            ("<|tool_call>call:f{v:{a:1,a:2}}<tool_call|>".into(), no.clone()),
        ]),
        ("granite-3", Start::Answer, vec![(
            "<|tool_call|>[{\"name\": \"f\", \"arguments\": {}}, {\"name\": \"f\", \"arguments\": {}}]".into(),
            json!(["", "", {}, {}]),
        )]),
    ] {
        let reader = Reader::new(syntax, start, with_value(json!({})), None);
        for (reply, expected) in cases {
            assert_eq!(reader.read(&reply), expected, "{syntax}: {reply:?}");
        }
    }
}

#[test]
fn beside_a_schema_a_reply_is_either_its_json_or_calls() {
    let answer = r##"{"$defs": {"a": {"type": "string"}}, "items": {"$ref": "#/$defs/a"}, "type": "array"}"##;
    let schema =
        json!({"$defs": {"a": {"type": "integer"}}, "properties": {"v": {"$ref": "#/$defs/a"}}});
    let reader = Reader::new("none of its own", Start::Answer, schema, Some(answer));
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"v\": 1}}\n</tool_call>";
    assert_eq!(reader.read(call), json!(["", "", {"v": 1}]));
    assert_eq!(reader.read("[\"<tool_call>\"]"), json!(["", "[\"<tool_call>\"]"]));
    for reply in ["", "A", "[1]", &format!("[]{call}"), &call.replace('1', "\"a\"")] {
        assert_eq!(reader.read(reply), Value::Null, "{reply}");
    }
}

#[test]
fn what_cannot_be_enforced_is_left_out_in_every_kind_of_syntax() {
    let odd = json!({"type": "object", "required": ["a"], "properties": {
        "a": {"type": "string", "enum": null, "items": null, "format": null, "pattern": "(?<=a)b"},
        "b": {"type": null, "anyOf": null, "not": {"const": 1}, "if": {}, "maxLength": 1u64 << 40},
        "c": {"oneOf": [{"type": "object"}, {"type": "object", "required": ["x"]}]},
        "d": {"type": "array", "items": {"type": "object"}, "uniqueItems": true},
    }});
    for syntax in ["hermes", "qwen3.5", "kimi-k3", "gemma-4"] {
        Reader::new(syntax, Start::Answer, odd.clone(), None);
    }
}
