//! What a request gets for the settings that it leaves open.

use std::collections::BTreeSet;

use super::*;
use crate::support::{arg, copy_model, edit_json, run_json};

fn texts(address: &str, more: Value) -> BTreeSet<String> {
    let choices = post(address, CHAT, &chat("Hello", more)).json(200)["choices"].take();
    choices.as_array().unwrap().iter().map(|choice| choice["message"].to_string()).collect()
}

#[test]
fn a_request_that_asks_for_variety_is_sampled_at_one() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let greedy = texts(&address, json!({"temperature": 0}));
    assert_eq!(texts(&address, json!({"seed": 1, "top_p": 1})), greedy);
    assert_eq!(texts(&address, json!({"n": 3, "temperature": 0})), greedy);
    assert_eq!(texts(&address, json!({"n": 3, "seed": 1})).len(), 3);
    for more in [json!({"n": 3, "seed": 1}), json!({"top_p": 0.99, "seed": 1})] {
        let at_one = texts(&address, with(more.clone(), json!({"temperature": 1})));
        assert!(texts(&address, more) == at_one && at_one != greedy);
    }
    let drawn =
        || post(&address, CHAT, &chat("Hello", json!({"seed": -1}))).json(200)["seed"].take();
    assert_ne!(drawn(), drawn());
}

#[test]
fn a_reasoning_model_that_ships_no_settings_gets_its_familys() {
    let tokens = |more: &[&str]| {
        let args = [&["--seed=3", "-n40", "--ignore-eos", "Hello"], more].concat();
        run_json(&model("thinker"), &args)["token_ids"].take()
    };
    assert_eq!(tokens(&[]), tokens(&["--temperature=0.6", "--top-p=0.95", "--top-k=20"]));
    assert_ne!(tokens(&[]), tokens(&["--temperature=0"]));
}

#[test]
fn only_a_chat_has_no_limit_by_default() {
    let folder = copy_model("llama");
    edit_json(&folder.path().join("config.json"), |it| it["max_position_embeddings"] = json!(1200));
    let usage = |address: &str, path, body: Value| {
        let body = with(body, json!({"max_tokens": null, "ignore_eos": true}));
        post(address, path, &body).json(200)["usage"].take()
    };
    let (_server, address) = http_server(arg(folder.path()), &[]);
    assert_eq!(usage(&address, CHAT, chat("Hello", json!({})))["total_tokens"], 1200);
    assert_eq!(usage(&address, COMPLETIONS, json!({"prompt": "a"}))["completion_tokens"], 512);

    let mut command = Server::command(arg(folder.path()), &["--http=127.0.0.1:0"]);
    command.env("QUEUELLM_DEFAULT_MAX_TOKENS", "9");
    let mut server = Server::start_command(command);
    assert_eq!(
        usage(&server.http_address(), CHAT, chat("Hello", json!({})))["completion_tokens"],
        9
    );
}

#[test]
fn offsets_count_from_the_start_of_the_prompt() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let offsets = |echo: bool| {
        let body = json!({"prompt": "né 1", "max_tokens": 3, "logprobs": 0, "echo": echo});
        let choice = &post(&address, COMPLETIONS, &body).json(200)["choices"][0];
        choice["logprobs"]["text_offset"].as_array().unwrap().clone()
    };
    assert!(offsets(false)[0] == 4 && offsets(true).ends_with(&offsets(false)));
}
