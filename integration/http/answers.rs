//! Answers are those of `run`, in OpenAI's shapes.

use super::*;
use crate::support::{fixture, read_json, run_json};

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn each(entries: &Value, key: &str) -> Value {
    list(entries).iter().map(|entry| entry[key].clone()).collect()
}

#[test]
fn each_choice_of_a_chat_is_what_run_gives_for_its_seed() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let more = json!({
        "model": "llama", "n": 3, "seed": 7, "temperature": 0.9, "top_k": 50, "ignore_eos": true,
        "logprobs": true, "top_logprobs": 2, "return_token_ids": true,
    });
    let answer = post(&address, CHAT, &chat("Hello", more)).json(200);
    assert_eq!((&answer["object"], &answer["seed"]), (&json!("chat.completion"), &json!(7)));
    for (index, choice) in list(&answer["choices"]).iter().enumerate() {
        let flags =
            format!("-n8 --seed={} --temperature=0.9 --top-k=50 --top-logprobs=2", 7 + index);
        let flags = Vec::from_iter(flags.split(' ').chain(["--ignore-eos", "Hello"]));
        let (run, scores) = (run_json(&model("llama"), &flags), &choice["logprobs"]["content"]);
        assert_eq!(choice["message"], json!({"role": "assistant", "content": run["text"]}));
        assert_eq!((&choice["index"], &choice["finish_reason"]), (&json!(index), &json!("length")));
        assert_eq!(choice["token_ids"], run["token_ids"]);
        assert_eq!(each(scores, "logprob"), run["logprobs"]);
        let top = each(&scores[5]["top_logprobs"], "logprob");
        assert_eq!(top, each(&run["top_logprobs"][5], "logprob"));
        assert_eq!(answer["usage"]["prompt_tokens"], list(&run["prompt_token_ids"]).len());
    }
    assert_eq!(answer["usage"]["completion_tokens"], 24);
}

#[test]
fn a_prompt_of_tokens_is_scored_as_transformers_scores_it() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let tokens = read_json(&fixture("reference/llama.json"))["tokens"].clone();
    let logits = std::fs::read(fixture("reference/llama.logits")).unwrap();
    let logits =
        Vec::from_iter(logits.as_chunks().0.iter().map(|&b| f64::from(f32::from_le_bytes(b))));
    let body = json!({"prompt": [[5, 6], tokens], "max_tokens": 0, "echo": true, "logprobs": 1});
    let answer = post(&address, COMPLETIONS, &body).json(200);
    let (scores, tokens) = (&answer["choices"][1]["logprobs"], list(&tokens));
    assert_eq!(answer["usage"]["total_tokens"], 2 + tokens.len());
    assert_eq!(list(&scores["tokens"]).len(), tokens.len());
    assert!(scores["token_logprobs"][0].is_null() && scores["top_logprobs"][0].is_null());
    for (at, row) in (1..tokens.len()).zip(logits.chunks(logits.len() / tokens.len())) {
        let total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        let own = scores["token_logprobs"][at].as_f64().unwrap();
        assert!((own - (row[tokens[at].as_u64().unwrap() as usize] - total)).abs() < 0.02, "{at}");
        let top = scores["top_logprobs"][at].as_object().unwrap();
        assert_eq!(top[scores["tokens"][at].as_str().unwrap()], own);
        let best = top.values().filter_map(Value::as_f64).fold(f64::MIN, f64::max);
        assert!(
            (best - (row.iter().copied().fold(f64::MIN, f64::max) - total)).abs() < 0.02,
            "{at}"
        );
    }
}

#[test]
fn offsets_point_at_the_tokens_in_an_echoed_text() {
    // Its tokenizer adds a BOS and a space, which are not in the text.
    let (_server, address) = http_server(&model("mistral"), &[]);
    let (prompt, grammar) = ("the é🦀 sky is", r#"root ::= " blue and wide""#);
    let body = json!({"prompt": prompt, "echo": true, "logprobs": 0, "grammar": grammar});
    let choice = &post(&address, COMPLETIONS, &body).json(200)["choices"][0];
    assert_eq!(choice["text"], "the é🦀 sky is blue and wide");
    let (scores, text) = (&choice["logprobs"], choice["text"].as_str().unwrap());
    let tokens =
        Vec::from_iter(list(&scores["tokens"]).iter().map(|token| token.as_str().unwrap()));
    assert!(tokens.contains(&r"bytes:\xf0"), "{tokens:?}");
    for at in (2..tokens.len() - 1).filter(|&at| !tokens[at].starts_with("bytes:")) {
        let offset = scores["text_offset"][at].as_u64().unwrap() as usize;
        assert!(String::from_iter(text.chars().skip(offset)).starts_with(tokens[at]), "{scores}");
    }
}

/// Adds a chunk's part of a choice to what came before it.
fn merge(sum: &mut Value, part: &Value) {
    match (sum, part) {
        (Value::String(sum), Value::String(part)) => *sum += part,
        (Value::Array(sum), Value::Array(part)) => sum.extend(part.iter().cloned()),
        (Value::Object(sum), Value::Object(part)) => {
            for (key, part) in part {
                merge(sum.entry(key).or_insert(Value::Null), part);
            }
        }
        (sum, part) => *sum = part.clone(),
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_answer() {
    let (_server, address) = http_server(&model("thinker"), &["--no-speculation"]);
    let shared = json!({"n": 2, "seed": 1, "max_tokens": 30, "return_token_ids": true});
    let echoing = json!({"prompt": ["a b", [9, 8]], "echo": true, "logprobs": 2, "temperature": 1});
    let thinking = chat("Hello", json!({"logprobs": true, "top_logprobs": 1}));
    for (path, body) in [(COMPLETIONS, echoing), (CHAT, thinking)] {
        let body = with(body, shared.clone());
        let whole = post(&address, path, &body).json(200);
        let streamed =
            with(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
        let mut chunks = post(&address, path, &streamed).events();
        let last = chunks.pop().unwrap();
        assert_eq!(last["choices"], json!([]));
        assert_eq!(last["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
        let mut sums = vec![json!({}); list(&whole["choices"]).len()];
        for part in chunks.iter().map(|chunk| &chunk["choices"][0]) {
            merge(&mut sums[part["index"].as_u64().unwrap() as usize], part);
        }
        let sums = Value::from(sums).to_string().replace(r#""delta":"#, r#""message":"#);
        assert_eq!(serde_json::from_str::<Value>(&sums).unwrap(), whole["choices"]);
        if path == CHAT {
            let run = run_json(&model("thinker"), &["-n30", "--seed=1", "Hello"]);
            assert_eq!(whole["choices"][0]["message"]["reasoning_content"], run["reasoning"]);
            assert_eq!(chunks[0]["object"], "chat.completion.chunk");
        }
    }
}

#[test]
fn the_thinking_switch_gives_the_prompt_that_run_gives() {
    let (_server, address) = http_server(&model("thinker"), &[]);
    let prompt_of = |more| {
        let body = with(chat("Hello", more), json!({"return_token_ids": true}));
        post(&address, CHAT, &body).json(200)["choices"][0]["prompt_token_ids"].clone()
    };
    let run = run_json(&model("thinker"), &["-n1", "--thinking=off", "Hello"]);
    let off = prompt_of(json!({"chat_template_kwargs": {"enable_thinking": false}}));
    assert!(off == run["prompt_token_ids"] && off != prompt_of(json!({})));
    assert_eq!(prompt_of(json!({"reasoning_effort": "none"})), off);
}

#[test]
fn an_answer_names_the_seed_that_repeats_it() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let body = chat("Hello", json!({"temperature": 2, "n": 2, "ignore_eos": true}));
    let first = post(&address, CHAT, &body).json(200);
    assert_ne!(first["choices"][0]["message"], first["choices"][1]["message"]);
    let again = post(&address, CHAT, &with(body, json!({"seed": first["seed"]}))).json(200);
    assert_eq!(again["choices"], first["choices"]);
}
