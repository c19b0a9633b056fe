//! Each family's syntax, on a model with random weights that only the grammar holds to it.

use std::fs;
use std::process::Command;

use super::*;
use crate::support::succeeds;

pub struct Syntax {
    pub name: &'static str,
    tokens: &'static [&'static str],
    /// How a template writes a call. The words in capitals stand for pieces of Jinja.
    call: &'static str,
}

const TAGS: &[&str] = &["<tool_call>", "</tool_call>"];
const GLM: &[&str] =
    &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"];
const DEEPSEEK: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
];
const MISTRAL: &[&str] = &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"];

#[rustfmt::skip]
pub const SYNTAXES: [Syntax; 20] = [
    Syntax { name: "hermes", tokens: TAGS, call: "<tool_call>\n{\"name\": \"NAME\", \"arguments\": JSON}\n</tool_call>" },
    Syntax { name: "none of its own", tokens: &[], call: "" },
    Syntax { name: "qwen3.5", tokens: TAGS, call: "<tool_call>\n<function=NAME>\nEACH<parameter=KEY>\nVALUE\n</parameter>\nDONE</function>\n</tool_call>" },
    Syntax { name: "mimo", tokens: TAGS, call: "<tool_call>\n<function=NAME>\nEACH<parameter=KEY>VALUE</parameter>\nDONE</function>\n</tool_call>" },
    Syntax { name: "mimo, unspaced", tokens: TAGS, call: "<tool_call><function=NAME>EACH<parameter=KEY>VALUE</parameter>DONE</function></tool_call>" },
    Syntax { name: "glm-4.5", tokens: GLM, call: "<tool_call>NAME\nEACH<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\nDONE</tool_call>" },
    Syntax { name: "glm-4.7", tokens: GLM, call: "<tool_call>NAMEEACH<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>DONE</tool_call>" },
    Syntax { name: "deepseek-v3", tokens: DEEPSEEK, call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{{ args }}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>" },
    Syntax { name: "deepseek-v3.1", tokens: DEEPSEEK, call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜><｜tool▁calls▁end｜>" },
    Syntax { name: "deepseek-v3.2", tokens: &["｜DSML｜"], call: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"NAME\">\nEACH<｜DSML｜parameter name=\"KEY\" string=\"true\">VALUE</｜DSML｜parameter>\nDONE</｜DSML｜invoke>\n</｜DSML｜function_calls>" },
    Syntax { name: "deepseek-v4", tokens: &["｜DSML｜"], call: "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"NAME\">\nEACH<｜DSML｜parameter name=\"KEY\" string=\"true\">VALUE</｜DSML｜parameter>\nDONE</｜DSML｜invoke>\n</｜DSML｜tool_calls>" },
    Syntax { name: "deepseek-v4.1", tokens: &["｜DSML｜"], call: "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"NAME\">\nEACH<｜DSML｜ parameter name=\"KEY\" string=\"true\">VALUE</｜DSML｜ parameter>\nDONE</｜DSML｜ invoke>\n</｜DSML｜ calls>" },
    Syntax { name: "kimi-k2", tokens: &["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"], call: "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>JSON<|tool_call_end|><|tool_calls_section_end|>" },
    Syntax { name: "kimi-k3", tokens: &["<|open|>", "<|sep|>", "<|close|>", "<|end_of_msg|>"], call: "<|open|>tools<|sep|><|open|>call tool=\"NAME\" index=\"1\"<|sep|>EACH<|open|>argument key=\"KEY\" type=\"string\"<|sep|>VALUE<|close|>argument<|sep|>DONE<|close|>call<|sep|><|close|>tools<|sep|><|end_of_msg|>" },
    Syntax { name: "minimax-m2", tokens: &["<minimax:tool_call>", "</minimax:tool_call>"], call: "<minimax:tool_call>\n<invoke name=\"NAME\">\nEACH<parameter name=\"KEY\">VALUE</parameter>\nDONE</invoke>\n</minimax:tool_call>" },
    Syntax { name: "gpt-oss", tokens: &["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"], call: "<|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>JSON<|call|>" },
    Syntax { name: "gemma-4", tokens: &["<|tool_call>", "<tool_call|>", "<|\"|>"], call: "<|tool_call>call:NAME{{ '{' }}EACHKEY:<|\"|>VALUE<|\"|>DONE}<tool_call|>" },
    Syntax { name: "llama-3", tokens: &[], call: "{\"name\": \"NAME\", \"parameters\": JSON}" },
    Syntax { name: "mistral", tokens: MISTRAL, call: "[TOOL_CALLS]NAME[ARGS]JSON" },
    Syntax { name: "mistral, listed", tokens: MISTRAL, call: "[TOOL_CALLS][{\"name\": \"NAME\", \"arguments\": JSON, \"id\": \"{{ c.id }}\"}]" },
];
/// Its template asks for calls, and does not write them.
const GRANITE: Syntax = Syntax { name: "granite-3", tokens: &["<|tool_call|>"], call: "" };

impl Syntax {
    pub fn named(name: &str) -> &'static Self {
        SYNTAXES.iter().chain([&GRANITE]).find(|syntax| syntax.name == name).expect(name)
    }

    pub fn model(&self) -> TempDir {
        let parts = [
            ("NAME", "{{ c.function.name }}"),
            ("JSON", "{{ args | tojson }}"),
            ("EACH", "{% for k, v in args.items() %}"),
            ("KEY", "{{ k }}"),
            ("VALUE", "{{ v }}"),
            ("DONE", "{% endfor %}"),
        ];
        let call =
            parts.iter().fold(self.call.to_owned(), |text, (from, to)| text.replace(from, to));
        let opening = match self.name {
            "gpt-oss" => "<|start|>assistant",
            "kimi-k3" => "<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>",
            "granite-3" => "{{ '<|tool_call|>'[:0] }}",
            _ => "",
        };
        let template = format!(
            "{{% for t in tools or [] %}}{{{{ t.function.description }}}}{{% endfor %}}\
             {{% for m in messages %}}<|im_start|>{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}\
             {{% set args = c.function.arguments %}}{call}{{% endfor %}}{{% endfor %}}<|im_start|>{opening}"
        );
        model_with("thinker", Some(&template), self.tokens)
    }
}

/// As pydantic, LangChain and inspect write them. Strings are short, or a random model would not end one.
fn tools() -> Value {
    let text = |most: u32| json!({"type": "string", "maxLength": most});
    let point = json!({
        "type": "object", "title": "Point", "required": ["y"],
        "properties": {"y": {"type": "number", "minimum": -1, "maximum": 1}, "x": text(2)},
    });
    let mixed = json!({
        "type": ["string", "integer", "boolean", "array"], "maxLength": 2, "maxItems": 1,
        "items": text(2), "minimum": 0, "maximum": 99,
    });
    let flags = json!({
        "type": "object", "additionalProperties": {"type": "boolean"},
        "propertyNames": {"pattern": "^[ab]$"},
    });
    json!([
        function("get", json!({
            "type": "object", "required": ["city", "unit"],
            "properties": {
                "city": text(5),
                "unit": {"enum": ["C", "F", "1", null]},
                "note": {"anyOf": [text(4), {"type": "null"}], "default": null},
            },
        })),
        function("get.all", json!({
            "$defs": {"Point": point}, "type": "object", "additionalProperties": false,
            "required": ["at"],
            "properties": {
                "at": {"$ref": "#/$defs/Point"},
                "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true},
            },
        })),
        function("set-1", json!({
            "type": "object", "required": ["value"],
            "properties": {"value": mixed, "flags": flags, "id": {"type": "string", "pattern": "^[\"<]\\d$"}},
        })),
        {"type": "function", "function": {"name": "ping"}},
    ])
}

/// Two hundred seeded answers, some of them streamed, and a few after reasoning.
fn answers(syntax: &Syntax) -> Vec<Value> {
    let folder = syntax.model();
    let (_server, address) = serve(folder.path(), &["--no-speculation"]);
    // So hot that every allowed token is about as likely, or a model could go on calling for ever.
    let body = |more| {
        let options =
            json!({"tool_choice": "required", "temperature": 50, "reasoning_effort": "none"});
        question(tools(), with(options, more))
    };
    let whole = |more| post(&address, CHAT, &body(more)).json(200)["choices"].take();
    let single = json!({"n": 128, "seed": 0, "parallel_tool_calls": false, "stream": true});
    let mut choices = gathered(&post(&address, CHAT, &body(single)).events());
    assert!(
        choices.iter().all(|choice| calls_of(&choice["message"]).len() == 1),
        "{}",
        syntax.name
    );
    for more in
        [json!({"n": 68, "seed": 1000}), json!({"n": 4, "seed": 2000, "reasoning_effort": "low"})]
    {
        choices.extend(whole(more).as_array().unwrap().iter().cloned());
    }
    for choice in &choices {
        assert_eq!(choice["finish_reason"], "tool_calls", "{}: {choice}", syntax.name);
        assert_eq!(choice["message"]["content"], Value::Null, "{}: {choice}", syntax.name);
    }
    choices
}

#[test]
#[ignore = "needs python3 with jsonschema"]
fn two_hundred_calls_in_each_syntax_parse_and_satisfy_their_schemas() {
    let scratch = crate::support::temp_dir();
    let of_syntax = |syntax: &Syntax| (syntax.name.to_owned(), json!(answers(syntax)));
    let choices = Value::Object(SYNTAXES.iter().chain([&GRANITE]).map(of_syntax).collect());
    let path = scratch.path().join("calls.json");
    fs::write(&path, json!({"tools": tools(), "choices": choices}).to_string()).unwrap();
    succeeds(Command::new("python3").args(["integration/tools/validate.py", arg(&path)]));
}

#[test]
fn built_in_templates_show_tools_calls_results_and_reasoning() {
    const DSML: [&str; 7] = [
        "<｜System｜>",
        "<think>",
        "</think>",
        "<｜User｜>",
        "<｜Assistant｜>",
        "<｜end▁of▁sentence｜>",
        "｜DSML｜",
    ];
    let dsml = |space: &str, block: &str| {
        format!(
            "«<｜User｜>»Q«<｜Assistant｜>»«<think>»T«</think>»\n\n<«｜DSML｜»{space}{block}>\n\
             <«｜DSML｜»{space}invoke name=\"weather\">\n\
             <«｜DSML｜»{space}parameter name=\"city\" string=\"true\">Rome</«｜DSML｜»{space}parameter>\n\
             <«｜DSML｜»{space}parameter name=\"days\" string=\"false\">[1, 2]</«｜DSML｜»{space}parameter>\n\
             </«｜DSML｜»{space}invoke>\n</«｜DSML｜»{space}{block}>«<｜end▁of▁sentence｜>»"
        )
    };
    let result = "«<｜User｜>»<tool_result>R</tool_result>«<｜Assistant｜>»«<think>»";
    let kimi = "assistant\"<|sep|><|open|>think<|sep|>T<|close|>think<|sep|><|open|>response<|sep|>\
        <|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"weather\" index=\"1\"<|sep|>\
        <|open|>argument key=\"city\" type=\"string\"<|sep|>Rome<|close|>argument<|sep|>\
        <|open|>argument key=\"days\" type=\"array\"<|sep|>[1, 2]<|close|>argument<|sep|>\
        <|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>\
        <|open|>message role=\"tool\" tool=\"weather\" index=\"1\"<|sep|>R<|close|>message<|sep|>\
        <|end_of_msg|><|open|>message role=\"assistant\"<|sep|><|open|>think<|sep|>";
    let harmony = "Q<|end|><|start|>assistant<|channel|>analysis<|message|>T<|end|><|start|>assistant \
        to=functions.weather<|channel|>commentary json<|message|>{\"city\":\"Rome\",\"days\":[1,2]}<|call|>\
        <|start|>functions.weather to=assistant<|channel|>commentary<|message|>R<|end|><|start|>assistant";
    let marked = |text: &str| text.replace("<|", "«<|").replace("|>", "|>»");
    for (fixture, tokens, effort, ending) in [
        (
            "deepseek_v32",
            &DSML[1..],
            "<functions>\n{\"name\": \"weather\"",
            dsml("", "function_calls")
                + "\n\n<function_results>\n<result>R</result>\n</function_results>\n\n«<think>»",
        ),
        (
            "deepseek_v4",
            &DSML[1..],
            "Schemas\n\n{\"name\": \"weather\"",
            dsml("", "tool_calls") + result,
        ),
        ("deepseek_v41", &DSML, "Reasoning Effort: 50 (range", dsml(" ", "calls") + result),
        ("kimi_k3", Syntax::named("kimi-k3").tokens, "`thinking_effort=low`", marked(kimi)),
        ("gpt_oss", Syntax::named("gpt-oss").tokens, "Reasoning: low\n", marked(harmony)),
    ] {
        let folder = model_with(fixture, None, tokens);
        let (_server, address) = serve(folder.path(), &[]);
        let arguments = json!({"city": "Rome", "days": [1, 2]}).to_string();
        let call = json!({"id": "a", "function": {"name": "weather", "arguments": arguments}});
        let messages = json!([
            {"role": "user", "content": "Q"},
            {"role": "assistant", "reasoning_content": "T", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "R"},
        ]);
        let body =
            json!({"messages": messages, "tools": [weather()], "reasoning_effort": "minimal"});
        let prompt = prompt_of(&address, body);
        assert!(prompt.contains("Does it.") && prompt.contains(effort), "{fixture}: {prompt}");
        assert!(prompt.ends_with(&ending), "{fixture}: {prompt}\nlacks {ending}");
    }
}
