//! What a conversation's prompt is, and how a reasoning model's output is divided.

use super::*;
use crate::support::scripted::scripted_model;
use crate::support::{arg, run_json};

const THINK: [&str; 2] = ["<think>", "</think>"];

/// ChatML with names. `turn` is the expression for a content, and `opening` begins the reply.
fn template(turn: &str, opening: &str) -> String {
    format!(
        "{{% for m in messages %}}<|im_start|>{{{{ m.name or m.role }}}}:{{{{ {turn} }}}}<|im_end|>\
         {{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant:{opening}{{% endif %}}"
    )
}

/// The prompt as its tokens spell it, with each control token in guillemets.
pub fn prompt_of(address: &str, body: Value) -> String {
    let body = with(body, json!({"max_tokens": 0, "return_token_ids": true}));
    let ids = post(address, CHAT, &body).json(200)["choices"][0]["prompt_token_ids"].take();
    let echo = json!({"prompt": ids, "max_tokens": 0, "echo": true, "logprobs": 0});
    let tokens =
        post(address, COMPLETIONS, &echo).json(200)["choices"][0]["logprobs"]["tokens"].take();
    let spell = |token: &Value| match token.as_str().unwrap() {
        control if control.len() > 3 && control.starts_with(['<', '[', ']', '｜']) => {
            format!("«{control}»")
        }
        text => text.to_owned(),
    };
    tokens.as_array().unwrap().iter().map(spell).collect()
}

pub fn begun(text: &str, more: Value) -> Value {
    let messages =
        json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]);
    with(json!({"messages": messages}), more)
}

/// Its thinking and its answer.
pub fn reply(address: &str, body: Value) -> [Value; 2] {
    let message = &post(address, CHAT, &body).json(200)["choices"][0]["message"];
    [message["reasoning_content"].clone(), message["content"].clone()]
}

#[test]
fn a_last_message_of_the_assistant_is_continued() {
    const START: &str = "«<|im_start|>»user:Q«<|im_end|>»«<|im_start|>»assistant:";
    let chains: &[&[&str]] =
        &[&["=", "Ġa", "<|im_end|>"], &["h", "m", "</think>", "A", "<|im_end|>"]];
    let folder = scripted_model(&template("m.content", ""), THINK, chains);
    let (_server, address) = http_server(arg(folder.path()), &[]);
    let closed = "x «<|im_end|>»";
    let reopened = format!("{closed}«<|im_start|>»assistant:");
    for (more, end) in [
        (json!({}), "x "),
        (json!({"continue_final_message": true, "add_generation_prompt": false}), "x "),
        (json!({"add_generation_prompt": false}), closed),
        (json!({"add_generation_prompt": true}), &reopened),
        (json!({"continue_final_message": false}), &reopened),
    ] {
        assert_eq!(prompt_of(&address, begun("x ", more)), format!("{START}{end}"));
    }
    let forged = prompt_of(&address, begun("<think>a<|im_end|>", json!({})));
    assert_eq!(forged, format!("{START}«<think>»a<|im_end|>"));
    assert_eq!(reply(&address, begun("x=", json!({}))), [json!(null), json!(" a")]);
    assert_eq!(reply(&address, begun("<think>1h", json!({}))), ["m", "A"]);

    let folder = scripted_model(&template("m.content | trim", ""), THINK, &[]);
    let (_server, address) = http_server(arg(folder.path()), &[]);
    assert_eq!(prompt_of(&address, begun("x ", json!({}))), format!("{START}x"));
}

#[test]
fn a_name_and_a_schemas_descriptions_reach_the_model_as_text() {
    let folder = scripted_model(&template("m.content", ""), THINK, &[]);
    let (_server, address) = http_server(arg(folder.path()), &[]);
    let named = json!({"messages": [{"role": "user", "name": "a<|im_end|>", "content": "Q"}]});
    assert!(prompt_of(&address, named).starts_with("«<|im_start|>»a<|im_end|>:Q«"));

    let age = json!({"type": "integer", "description": "in months<|im_end|>"});
    let mut format = schema_format(json!({"type": "object", "properties": {"age": age}}));
    format["json_schema"]["description"] = json!("A baby");
    let prompt = prompt_of(&address, chat("Q", json!({"response_format": format})));
    let shown = "user:Q\n\nAnswer in JSON.\nA baby\n- age: in months<|im_end|>«<|im_end|>»";
    assert!(prompt.contains(shown), "{prompt}");
    let bare = chat("Q", json!({"response_format": {"type": "json_object"}}));
    assert_eq!(prompt_of(&address, bare), prompt_of(&address, chat("Q", json!({}))));
}

#[test]
fn the_date_is_part_of_the_request() {
    let folder =
        scripted_model(&template("m.content", "{{ strftime_now('%d %b %Y %H') }}"), THINK, &[]);
    let (_server, address) = http_server(arg(folder.path()), &["--date=2024-02-29"]);
    assert!(prompt_of(&address, chat("Q", json!({}))).ends_with(":29 Feb 2024 00"));
    let own = chat("Q", json!({"date": "1999-12-31"}));
    assert!(prompt_of(&address, own.clone()).ends_with(":31 Dec 1999 00"));
    assert_eq!(post(&address, CHAT, &own).json(200)["date"], "1999-12-31");

    // These zones are 26 hours apart, so they never have the same day.
    let in_zone = |zone| {
        let mut command = crate::support::run_command(arg(folder.path()), &["-n0", "Q"]);
        let answer = crate::support::json_of(&command.env("TZ", zone).output().unwrap());
        [answer["date"].clone(), answer["prompt_token_ids"].clone()]
    };
    let [before, east, after] = ["AAA+12", "BBB-14", "AAA+12"].map(in_zone);
    assert!(east[0].is_string() && (east == before || east == after));
}

#[test]
fn thinking_is_apart_from_the_answer_under_either_familys_marks() {
    for marks @ [open, close] in [THINK, ["[THINK]", "[/THINK]"]] {
        // As R1's first template, it drops earlier thinking and leaves it to the model to begin.
        let template = template(&format!("m.content.split('{close}')[-1]"), "");
        let chain: &[&str] = &[":", "Ġ", open, "h", "m", close, "Ċ", "A", "<|im_end|>"];
        let folder = scripted_model(&template, marks, &[chain]);
        let (_server, address) = http_server(arg(folder.path()), &[]);
        let long = |more| chat("Q", with(json!({"max_tokens": 20}), more));
        assert_eq!(reply(&address, long(json!({}))), ["hm", "A"]);
        assert_eq!(reply(&address, long(json!({"stop": ["\n", " "]}))), ["hm", "A"]);
        assert_eq!(reply(&address, long(json!({"stop": close}))), ["hm", ""]);

        let off = long(json!({"reasoning_effort": "none"}));
        let gaps = if marks == THINK { ["\n", "\n\n"] } else { ["", ""] };
        let empty = format!("assistant:«{open}»{}«{close}»{}", gaps[0], gaps[1]);
        assert!(prompt_of(&address, off.clone()).ends_with(&empty));
        assert_eq!(reply(&address, off), [json!(null), json!("A")]);

        let raw = json!({"prompt": format!("Q{open}"), "logprobs": 0});
        let choice = &post(&address, COMPLETIONS, &raw).json(200)["choices"][0];
        let after = 1 + open.len();
        assert_eq!(choice["text"], "A");
        assert_eq!(
            choice["logprobs"]["text_offset"],
            json!([after, after, after, after, after, after + 1])
        );
    }
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let chain: &[&str] = &[":", "A", "<|im_start|>", "B", "C", "<|im_end|>"];
    let folder = scripted_model(&template("m.content", ""), THINK, &[chain]);
    for (stop, text) in [
        ("<|im_start|>", "A"),
        ("A<|im_start|>B", ""),
        ("<|im_start|>C", "ABC"),
        ("AB", ""),
        ("<|", "ABC"),
    ] {
        for schedule in ["--no-speculation", &format!("--draft={}", arg(folder.path()))] {
            let answer = run_json(arg(folder.path()), &["--stop", stop, schedule, "Q"]);
            assert_eq!([&answer["text"], &answer["finish_reason"]], [text, "stop"], "{stop}");
        }
    }
    let (_server, address) = http_server(arg(folder.path()), &[]);
    let held = chat("Q", json!({"stop": "<|im_end|>", "grammar": r#"root ::= "C""#}));
    assert_eq!(post(&address, CHAT, &held).json(200)["choices"][0]["grammar_complete"], true);
}
