//! Tool calls: every family's syntax, conversations with tools, and the clients that people use.

mod clients;
mod conversations;
mod parsing;
mod promises;
mod syntaxes;

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::conversations::prompt_of;
use crate::support::http::{CHAT, post};
use crate::support::scripted::{add_tokens, scripted_model};
use crate::support::server::Server;
use crate::support::{arg, copy_model, edit_json};

/// A server, and its HTTP address.
fn serve(model: &Path, args: &[&str]) -> (Server, String) {
    let args = [&["--threads=1", "--http=127.0.0.1:0"], args].concat();
    let mut server = Server::start(arg(model), &args);
    let address = server.http_address();
    (server, address)
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn function(name: &str, parameters: Value) -> Value {
    let function = json!({"name": name, "description": "Does it.", "parameters": parameters});
    json!({"type": "function", "function": function})
}

fn weather() -> Value {
    let city = json!({"type": "string", "maxLength": 8});
    function(
        "weather",
        json!({"type": "object", "properties": {"city": city}, "required": ["city"]}),
    )
}

fn question(tools: Value, more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Q"}], "tools": tools}), more)
}

/// A fixture with this chat template, or none, and these tokens.
fn model_with(fixture: &str, template: Option<&str>, tokens: &[&str]) -> TempDir {
    let folder = copy_model(fixture);
    edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        config["chat_template"] = json!(template);
    });
    add_tokens(folder.path(), tokens);
    folder
}

/// Like Qwen3's. A turn's header ends in `=` after a result, and otherwise in `@`.
const TEMPLATE: &str = "{% if tools %}<|im_start|>system@{{ tools | tojson }}<|im_end|>{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\
    {{ '=' if not loop.first and loop.previtem.role == 'tool' else '@' }}\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
    {{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}\
    {% for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}\
    <tool_call>\n{\"name\": \"{{ c.function.name }}\", \"arguments\": {{ c.function.arguments | tojson }}\
    }\n</tool_call>{% endfor %}<|im_end|>{% endfor %}\
    <|im_start|>assistant{{ '=' if messages[-1].role == 'tool' else '@' }}\
    {% if enable_thinking is false %}<think></think>{{ '=' if messages[-1].role == 'tool' }}{% endif %}";
const MARKUP: [&str; 4] = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

/// It thinks `Hm`, says `Sure`, and calls the first tool with `Paris`. After a result it says `17`.
fn caller() -> TempDir {
    let [open, close, result, end] = MARKUP;
    let added = ["<think>", "</think>", open, close, result, end, "Hm", "Sure", "Paris"];
    let chains: &[&[&str]] = &[
        &["@", "<think>", "Hm", "</think>", "Sure", "Ċ", open],
        &["Ċ", "<|im_end|>"],
        &["\"", "Paris", "\"", "}"],
        &[close, "<|im_end|>"],
        &["=", "1", "7", "<|im_end|>"],
    ];
    let folder = scripted_model(TEMPLATE, added, chains);
    // Clients send no temperature, and a reasoning model would be sampled.
    edit_json(&folder.path().join("generation_config.json"), |it| it["do_sample"] = json!(false));
    // As in Qwen's and SmolLM3's files.
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap().iter_mut();
        added
            .filter(|it| MARKUP.contains(&it["content"].as_str().unwrap()))
            .for_each(|it| it["special"] = json!(false));
    });
    folder
}

/// Each call's name and arguments.
fn calls_of(message: &Value) -> Vec<(String, Value)> {
    let call = |call: &Value| {
        let text = |key| call["function"][key].as_str().unwrap();
        let (name, arguments) = (text("name"), text("arguments"));
        (name.to_owned(), serde_json::from_str(arguments).expect(arguments))
    };
    message["tool_calls"].as_array().into_iter().flatten().map(call).collect()
}

/// The choices that a stream's chunks add up to, as a whole response would have them.
fn gathered(chunks: &[Value]) -> Vec<Value> {
    let append = |to: &mut Value, piece: &Value| {
        if let Some(text) = piece.as_str().filter(|text| !text.is_empty()) {
            *to = json!(to.as_str().unwrap_or_default().to_owned() + text);
        }
    };
    let mut choices = Vec::new();
    for piece in chunks.iter().map(|chunk| &chunk["choices"][0]) {
        let index = piece["index"].as_u64().unwrap() as usize;
        choices.resize(choices.len().max(index + 1), json!({"message": {"tool_calls": []}}));
        append(&mut choices[index]["finish_reason"], &piece["finish_reason"]);
        let (message, delta) = (&mut choices[index]["message"], &piece["delta"]);
        for key in ["role", "content", "reasoning_content"]
            .into_iter()
            .filter(|it| delta.get(it).is_some())
        {
            append(&mut message[key], &delta[key]);
        }
        let calls = message["tool_calls"].as_array_mut().unwrap();
        for mut call in delta["tool_calls"].as_array().cloned().unwrap_or_default() {
            let at =
                call.as_object_mut().unwrap().remove("index").unwrap().as_u64().unwrap() as usize;
            assert_eq!(call.get("id").is_some(), at == calls.len(), "{call}");
            match calls.get_mut(at) {
                Some(own) => {
                    append(&mut own["function"]["arguments"], &call["function"]["arguments"])
                }
                None => calls.push(call),
            }
        }
    }
    choices
}
