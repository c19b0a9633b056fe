//! Good lines, bad lines, and files as people save them.

use std::process::Stdio;

use super::*;
use crate::budget::smallest_budget;
use crate::support::{json_of, random_model, refusal, run_json};

#[test]
fn a_record_has_what_run_needs_to_repeat_it() {
    let batch = Batch::new(sample());
    assert_eq!(batch.run(&[], 0)["answered"], 4);
    let records = batch.records();
    let record = records.iter().find(|record| record["custom_id"] == "café 🦀").unwrap();
    let (stamp, response) = (&record["queuellm"], &record["response"]);
    assert_eq!((&response["status_code"], &record["error"]), (&json!(200), &Value::Null));
    let seed = format!("--seed={}", stamp["seed"].as_u64().unwrap() + 1);
    let prompt = "Qu’est-ce qu’un \"café\" ?\r\n🦀";
    let run = run_json(&batch.model, &["-n6", "--temperature=0.8", &seed, prompt]);
    assert_eq!(response["body"]["choices"][1]["message"]["content"], run["text"]);
    for key in ["fingerprint", "numerics_id"] {
        assert_eq!(stamp[key], run[key]);
    }

    let results = batch.results();
    let scored = run_json(&batch.model, &["-n0", "--raw", "--prompt-logprobs", "The sea is blue."]);
    let scores = results["score"]["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    assert_eq!(scores[1..], scored["prompt_logprobs"].as_array().unwrap()[..]);
    let colour = results["colour"]["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(["blue", "red"].contains(&serde_json::from_str::<String>(colour).unwrap().as_str()));

    let other = Batch::new(sample());
    other.run(&["--seed=1"], 0);
    assert_ne!(other.results()["café 🦀"]["choices"], results["café 🦀"]["choices"]);
    assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 2, "scratch files are left");
}

#[test]
fn sixteen_lines_share_their_reads_and_keep_their_answers() {
    let folder = random_model(40 << 20);
    let body =
        |n| json!({"prompt": format!("{n}."), "max_tokens": 16, "ignore_eos": true, "logprobs": 0});
    let budget = smallest_budget(arg(folder.path()), &["-n16", "--raw", "0."]) + 12;
    let read_for = |lines: usize| {
        let input = String::from_iter((0..lines).map(|n| line(&n.to_string(), body(n))));
        let batch = Batch { model: arg(folder.path()).into(), ..Batch::new(input) };
        let summary = batch.run(&[&format!("--memory={budget}MiB"), "--no-speculation"], 0);
        assert!(summary["peak_memory_bytes"].as_u64().unwrap() <= budget << 20);
        (summary["bytes_read"].as_u64().unwrap(), batch.results())
    };
    let ((alone, _), (together, results)) = (read_for(1), read_for(16));
    assert!(alone > 16 * (10 << 20) && together <= 2 * alone, "{alone} and {together}");
    for id in ["3", "15"] {
        let run =
            run_json(arg(folder.path()), &["-n16", "--ignore-eos", "--raw", &format!("{id}.")]);
        let choice = &results[id]["choices"][0];
        assert_eq!(choice["text"], run["text"]);
        assert_eq!(choice["logprobs"]["token_logprobs"], run["logprobs"]);
    }
}

#[test]
fn the_schedule_changes_no_result() {
    let (plain, cramped) = (Batch::new(sample()), Batch::new(sample()));
    plain.run(&["--no-speculation"], 0);
    cramped.run(&["--max-batch=1", "--queue-depth=1", "--draft", &model("draft")], 0);
    assert_eq!(cramped.results(), plain.results());
}

#[test]
fn lines_that_begin_alike_run_together() {
    let ids = ["b 2", "a 1", "c", "b 1", "a 2"];
    let urgent = line("z", json!({"prompt": "z", "max_tokens": 2, "priority": 1}));
    let batch = Batch::new(String::from_iter(ids.map(short)) + &urgent);
    batch.run(&["--max-batch=1"], 0);
    let order = Value::from_iter(batch.records().iter().map(|record| record["custom_id"].clone()));
    assert_eq!(order, json!(["z", "a 1", "a 2", "b 1", "b 2", "c"]));
}

#[test]
fn a_shared_prefix_is_computed_once_and_changes_no_result() {
    let body = |n: u32| {
        let prompt = [vec![n % 2 + 7; 96], vec![n + 20]].concat();
        json!({"prompt": prompt, "max_tokens": 2, "n": 2, "echo": true, "logprobs": 1})
    };
    let input = String::from_iter((0..6).map(|n| line(&n.to_string(), body(n))));
    let (sharing, apart) = (Batch::new(&input), Batch::new(&input));
    assert_eq!(apart.run(&["--no-prefix-reuse"], 0)["cached_tokens"], 0);
    let cached = sharing.run(&["--max-batch=1", "--prefix-quota=0"], 0)["cached_tokens"].clone();
    let usages =
        sharing.records().into_iter().map(|record| record["response"]["body"]["usage"].clone());
    let each =
        usages.map(|usage| usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap());
    assert_eq!(cached, each.sum::<u64>());
    assert!(cached.as_u64().unwrap() >= 4 * 64, "{cached}");
    assert_eq!(sharing.results(), apart.results());
}

#[test]
fn the_files_grammar_is_for_lines_that_have_none() {
    let own = line("own", json!({"prompt": "a", "grammar": "root ::= \"mine\""}));
    let batch = Batch::new(own + &line("plain", json!({"prompt": "a"})));
    let grammar = batch.folder.path().join("all.gbnf");
    fs::write(&grammar, "root ::= \"ours\"").unwrap();
    batch.run(&["--grammar", arg(&grammar)], 0);
    let results = batch.results();
    assert_eq!(["own", "plain"].map(|id| &results[id]["choices"][0]["text"]), ["mine", "ours"]);
}

#[test]
fn each_bad_line_gets_its_own_record_and_the_rest_go_on() {
    let with = |id: &str, key: &str, value: Value| line(id, json!({"prompt": "a", key: value}));
    let cases = [
        (with("first", "model", json!("gpt-4o")), Some("first"), ""),
        (short("first"), Some("first"), "duplicate_custom_id"),
        ("{\"custom_id\": \"cut\", \"body\": {\n".into(), Some("cut"), "invalid_json"),
        ("custom_id,prompt\n".into(), None, "invalid_json"),
        ("{\"custom_id\": 7.5}\n".into(), None, "invalid_value"),
        ("{\"url\": \"/v1/completions\"}\n".into(), None, "missing_required_parameter"),
        (short("url").replace("/completions", "/embeddings"), Some("url"), "unsupported_parameter"),
        (with("beams", "beam_width", json!(2)), Some("beams"), "unsupported_parameter"),
        (with("stream", "stream", json!(true)), Some("stream"), "unsupported_parameter"),
        (with("model", "model", json!("other")), Some("model"), "model_not_found"),
        (with("long", "max_tokens", json!(9999)), Some("long"), "context_length_exceeded"),
        (with("gbnf", "grammar", json!("root ::= (")), Some("gbnf"), "invalid_grammar"),
        (with("huge", "stop", json!("x".repeat(2 << 20))), Some("huge"), "request_too_large"),
        (short("last"), Some("last"), ""),
    ];
    let latin = b"{\"custom_id\": \"latin\", \"body\": \"caf\xe9\"}";
    let lines = String::from_iter(cases.iter().map(|case| case.0.as_str()));
    let batch = Batch::new([lines.as_bytes(), latin].concat());
    let output = batch.command(&["--memory=100MiB"]).output().unwrap();
    let said = stderr_of(&output);
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert!(said.contains("line 2 (\"first\"): custom_id repeats that of line 1"), "{said}");
    assert!(said.contains("line 11 (\"long\")") && said.contains("\"gpt-4o\""), "{said}");

    let expected =
        cases.iter().map(|case| (case.1, case.2)).chain([(Some("latin"), "invalid_encoding")]);
    for _ in 0..2 {
        let mut records = batch.records();
        records.sort_by_key(|record| record["queuellm"]["line"].as_u64());
        let found = records.iter().map(|record| {
            assert_ne!(record["response"].is_null(), record["error"].is_null());
            (record["custom_id"].as_str(), record["error"]["code"].as_str().unwrap_or_default())
        });
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected.clone()));
        // A rerun adds no second record for any of them.
        assert_eq!(batch.run(&["--memory=100MiB"], 1)["errors"], 13);
    }
}

#[test]
fn files_as_people_save_them_give_the_same_results() {
    let (clean, text) = (Batch::new(sample()), sample());
    clean.run(&[], 0);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.trim_end().encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("\n \n{}", text.replace('\n', " \n\n")).into_bytes(),
        text.trim_end().replace('é', "\\u00e9").replace("\": ", "\":").into_bytes(),
    ] {
        let batch = Batch::new(bytes);
        batch.run(&[], 0);
        assert_eq!(batch.results(), clean.results());
    }
}

#[test]
fn plan_counts_what_the_batch_then_does() {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "ignore_eos": true});
    let plain = json!({"prompt": ["a b", [1, 2, 3]], "max_tokens": 3, "ignore_eos": true});
    let too_long = line("long", json!({"prompt": "a", "max_tokens": 9999}));
    let twice = line("twice", json!({"prompt": [1, 2], "max_tokens": 0, "n": 2}));
    let batch = Batch::new([line("chat", chat), line("plain", plain), too_long, twice].concat());
    let mut command = queuellm();
    command.args(["plan", "--json", "--model", &batch.model, "--input", arg(&batch.input)]);
    let output = command.output().unwrap();
    assert!(stderr_of(&output).contains("line 3 (\"long\"): max_tokens"), "{}", stderr_of(&output));
    let (job, summary) = (&json_of(&output)["job"], batch.run(&[], 1));
    assert_eq!(
        [&job["requests"], &job["output_tokens"], &summary["completion_tokens"]],
        [5, 11, 11]
    );
    // A second choice is a request with a prompt of its own, which usage does not count.
    assert_eq!(job["prompt_tokens"], summary["prompt_tokens"].as_u64().unwrap() + 2);
    fs::write(&batch.input, "\n").unwrap();
    assert!(refusal(&mut command).contains("no line that could be answered"));
}

#[test]
fn it_works_in_a_pipeline() {
    let batch = Batch::new(sample());
    let mut command = queuellm();
    command.args(["batch", "-q", "-i", "-", "-o", "-", "--model", &batch.model]);
    let output =
        command.stdin(Stdio::from(fs::File::open(&batch.input).unwrap())).output().unwrap();
    assert_eq!((output.status.code(), stderr_of(&output).as_str()), (Some(0), ""));
    fs::write(&batch.output, output.stdout).unwrap();
    assert_eq!(batch.run(&[], 0)["answered_before"], 4);
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_written() {
    let refused = |batch: Batch, words: &str| {
        let message = refusal(&mut batch.command(&[]));
        assert!(message.contains(words), "{message}");
        assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 1);
    };
    refused(Batch::new(b"\x1f\x8b\x08\x00"), "is compressed");
    refused(Batch { input: "missing.jsonl".into(), ..Batch::new("") }, "cannot read");
    refused(Batch { output: "missing/out".into(), ..Batch::new(sample()) }, "cannot write in");
    refused(Batch { model: "./missing".into(), ..Batch::new(sample()) }, "missing");
    let batch = Batch::new(sample());
    refused(Batch { output: batch.input.clone(), ..batch }, "it is the input");
}

#[test]
fn records_and_the_summary_cannot_share_stdout() {
    for output in ["-", "/dev/stdout"] {
        let batch = Batch { output: output.into(), ..Batch::new(sample()) };
        let refused = batch.command(&[]).output().unwrap();
        assert!(stderr_of(&refused).contains("cannot both go to stdout"), "{output}");
    }
}
