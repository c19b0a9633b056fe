//! The options and the output of `queuellm run`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{
    arg, copy_model, fixture, json_of, model, queuellm, refusal, run_command, run_json, stderr_of,
    temp_dir,
};

/// `queuellm run --model MODEL ARGS`, which streams text.
fn streaming(name: &str, args: &[&str]) -> Command {
    let mut command = queuellm();
    command.args(["run", "--model", &model(name)]).args(args);
    command
}

/// Twelve tokens from `llama`.
fn twelve(args: &[&str]) -> Value {
    run_json(&model("llama"), &[&["-n", "12", "--ignore-eos"], args].concat())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn json_has_the_fields_of_the_contract() {
    let answer = twelve(&["--no-speculation", "--seed", "7", "Hello"]);
    assert_eq!((list(&answer["token_ids"]).len(), list(&answer["logprobs"]).len()), (12, 12));
    for logprob in list(&answer["logprobs"]).iter().map(|value| value.as_f64().unwrap()) {
        assert!(logprob <= 0.0 && f64::from(logprob as f32) == logprob);
    }
    assert_eq!((&answer["finish_reason"], &answer["seed"]), (&json!("length"), &json!(7)));
    let stats = &answer["stats"];
    assert_eq!((&stats["passes"], &stats["decode_passes"]), (&json!(12), &json!(11)));
    for name in ["bytes_read", "decode_bytes_read", "prefill_seconds", "decode_seconds"] {
        assert!(stats[name].is_number(), "{name}");
    }
}

#[test]
fn a_pipe_gets_the_text_alone_and_stderr_gets_the_summary() {
    let args = ["-n", "12", "--ignore-eos", "Hello"];
    let output = streaming("llama", &args).output().unwrap();
    assert_eq!(str::from_utf8(&output.stdout).unwrap(), twelve(&["Hello"])["text"]);
    let summary = stderr_of(&output);
    for part in ["12 tokens, ", "tokens a pass", " read in ", " I/O", " peak of ", "--max-tokens"] {
        assert!(summary.contains(part), "{part:?} is not in {summary}");
    }
    assert!(!summary.contains('\x1b'));
    assert_eq!(stderr_of(&streaming("llama", &args).arg("--quiet").output().unwrap()), "");
}

#[test]
fn the_prompt_may_come_from_stdin_in_any_usual_encoding() {
    let text = "Grüße,\nworld";
    let expected = twelve(&[text]);
    let folder = temp_dir();
    let file = folder.path().join("prompt");
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, args) in [(format!("\u{feff}{text}").into_bytes(), &["-"][..]), (utf16, &[])] {
        fs::write(&file, bytes).unwrap();
        let mut command = run_command(&model("llama"), args);
        command.args(["-n", "1"]).stdin(File::open(&file).unwrap());
        let answer = json_of(&command.output().unwrap());
        assert_eq!(answer["prompt_token_ids"], expected["prompt_token_ids"]);
    }
}

#[test]
fn a_system_message_is_a_turn_of_its_own() {
    let spelled_out = "<|im_start|>system\nBe brief.<|im_end|>\n\
                       <|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        twelve(&["--system", "Be brief.", "Hello"])["prompt_token_ids"],
        twelve(&["--raw", spelled_out])["prompt_token_ids"]
    );
}

#[test]
fn each_sampling_option_reaches_the_sampler() {
    let tokens = |args: &[&str]| twelve(&[args, &["Hello"]].concat())["token_ids"].clone();
    let hot = |args: &[&str]| tokens(&[&["--temperature", "2", "--seed", "1"], args].concat());
    let greedy = tokens(&["--temperature", "0"]);
    assert_ne!(hot(&[]), greedy);
    for only_the_best in [["--top-k", "1"], ["--top-p", "0.0001"], ["--min-p", "1"]] {
        assert_eq!(hot(&only_the_best), greedy, "{only_the_best:?}");
    }
    for rewards_repeats in [
        ["--presence-penalty", "-2"],
        ["--frequency-penalty", "-2"],
        ["--repetition-penalty", "0.1"],
    ] {
        assert_ne!(tokens(&rewards_repeats), greedy, "{rewards_repeats:?}");
    }
}

#[test]
fn the_reported_seed_repeats_a_random_answer() {
    let first = twelve(&["--temperature", "2", "Hello"]);
    let again = twelve(&["--temperature", "2", "--seed", &first["seed"].to_string(), "Hello"]);
    assert_eq!(first["token_ids"], again["token_ids"]);
}

#[test]
fn a_stop_string_ends_the_text_before_it() {
    let whole = twelve(&["Hello"])["text"].as_str().unwrap().to_owned();
    let stop = whole.chars().rfind(char::is_ascii_alphabetic).unwrap().to_string();
    let answer = twelve(&["--stop", "--never", "--stop", &stop, "Hello"]);
    assert_eq!(answer["text"], whole.split_once(&stop).unwrap().0);
    assert_eq!(answer["finish_reason"], "stop");
}

#[test]
fn zero_tokens_only_scores_the_prompt() {
    let args = ["--raw", "-n", "0", "--prompt-logprobs", "--top-logprobs", "2", "One two three"];
    let answer = run_json(&model("llama"), &args);
    let (prompt, scores) = (list(&answer["prompt_token_ids"]), list(&answer["prompt_logprobs"]));
    assert_eq!((scores.len() + 1, &answer["token_ids"]), (prompt.len(), &json!([])));
    for (score, top) in scores.iter().zip(list(&answer["prompt_top_logprobs"])) {
        assert_eq!(list(top).len(), 2);
        assert!(top[0]["logprob"].as_f64() >= score.as_f64());
    }

    let table = String::from_utf8(streaming("llama", &args).output().unwrap().stdout).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split('\t').collect()).collect();
    assert_eq!(rows.len(), scores.len());
    assert_eq!((rows[0][0], rows[0][1], rows[0].len()), ("prompt", &*prompt[1].to_string(), 10));
    assert_eq!(rows[0][3].parse::<f32>().ok().map(f64::from), scores[0].as_f64());
}

#[test]
fn reasoning_stays_out_of_the_answer() {
    let args = ["-n", "40", "--temperature", "0", "Hello"];
    let answer = run_json(&model("thinker"), &args);
    let output = streaming("thinker", &args).output().unwrap();
    assert_eq!(str::from_utf8(&output.stdout).unwrap(), answer["text"]);
    let word =
        answer["reasoning"].as_str().unwrap().split(char::is_control).max_by_key(|w| w.len());
    assert!(word.is_some_and(|word| !word.is_empty() && stderr_of(&output).contains(word)));
}

#[test]
fn a_grammar_locks_the_answer_and_a_cut_is_reported() {
    let folder = temp_dir();
    let (gbnf, schema) = (folder.path().join("g.gbnf"), folder.path().join("schema"));
    fs::write(&gbnf, "\u{feff}root ::= \"quite right\" | \"quite wrong\"\r\n").unwrap();
    fs::write(&schema, r#"{"enum": ["yes", "no"]}"#).unwrap();

    let answer = run_json(&model("llama"), &["--grammar", arg(&gbnf), "Hello"]);
    assert!(["quite right", "quite wrong"].contains(&answer["text"].as_str().unwrap()));
    assert_eq!(answer["grammar"]["complete"], true);
    let answer = run_json(&model("llama"), &["--grammar", arg(&schema), "Hello"]);
    assert!(["\"yes\"", "\"no\""].contains(&answer["text"].as_str().unwrap().trim()));

    let cut = streaming("llama", &["-n", "1", "--grammar", arg(&gbnf), "Hello"]).output().unwrap();
    assert!(cut.status.success() && stderr_of(&cut).contains("not a complete match"));

    let thinking = |budget| {
        let args = ["--grammar", arg(&gbnf), "--thinking-budget", budget, "Hello"];
        let answer = run_json(&model("thinker"), &args);
        assert_eq!(answer["grammar"]["complete"], true);
        answer["reasoning"].as_str().unwrap().trim().to_owned()
    };
    assert!(thinking("0").is_empty() && !thinking("3").is_empty());
}

#[test]
fn bad_options_are_refused_before_the_model_is_looked_for() {
    let folder = temp_dir();
    let grammar = folder.path().join("bad.gbnf");
    fs::write(&grammar, "root ::= missing").unwrap();
    for (args, part) in [
        (&["--temperature", "-1", "Hi"][..], "--temperature"),
        (&["--temperature", "NaN", "Hi"], "--temperature"),
        (&["--top-p", "1.5", "Hi"], "--top-p"),
        (&["--min-p", "2", "Hi"], "--min-p"),
        (&["--repetition-penalty", "0", "Hi"], "--repetition-penalty"),
        (&["--top-logprobs", "100000", "Hi"], "--top-logprobs"),
        (&["--stop", "", "Hi"], "--stop"),
        (&["--max-tokens", "-1", "Hi"], "--max-tokens"),
        (&["--raw", "--system", "Be brief.", "Hi"], "--system"),
        (&["--thinking-budget", "5", "Hi"], "--grammar"),
        (&["--grammar", "absent.gbnf", "Hi"], "absent.gbnf"),
        (&["--grammar", arg(&grammar), "Hi"], "missing"),
        (&["--grammar", "-", "-"], "both come from stdin"),
        (&[""], "the prompt is empty"),
    ] {
        let message = refusal(&mut streaming("absent", args));
        assert!(message.contains(part), "{args:?}: {message}");
    }
}

#[test]
fn a_prompt_beyond_a_limit_is_bad_input() {
    let long = "one two ".repeat(5000);
    let message = refusal(&mut streaming("llama", &[&long]));
    assert!(message.starts_with("error: the prompt") && message.contains("context"), "{message}");
    let message = refusal(streaming("llama", &[&long]).env("QUEUELLM_MAX_PROMPT_BYTES", "1KiB"));
    assert!(message.starts_with("error: the prompt") && message.contains("1024"), "{message}");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for format in [&[][..], &["--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = streaming("llama", &["-n", "12", "--ignore-eos", "Hello"]);
        let output = command.args(format).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), stderr_of(&output)), (Some(0), String::new()));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_fails_the_run() {
    let mut command = streaming("llama", &["-n", "1", "--json", "Hello"]);
    let output = command.stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr_of(&output).contains("cannot write to standard output"));
}

#[test]
fn a_signal_ends_the_run_as_that_signal() {
    // The scores are more than a pipe holds, so the run cannot end before they are read.
    let args = ["-n", "200", "--ignore-eos", "--top-logprobs", "20", "Hello"];
    let mut command = streaming("llama", &args);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().is_ok());
    assert_eq!(child.wait_with_output().unwrap().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn a_grammar_holds_with_a_unigram_tokenizer() {
    let folder = copy_model("llama");
    let (tokenizer, grammar) = (folder.path().join("tokenizer.json"), folder.path().join("a.gbnf"));
    std::fs::copy(fixture("tokenizers/unigram-bytes/tokenizer.json"), tokenizer).unwrap();
    std::fs::write(&grammar, "root ::= \"the 🦀 weights\\n\"").unwrap();
    let args = ["--max-tokens=40", "--raw", "--grammar", arg(&grammar), "hello"];
    assert_eq!(run_json(arg(folder.path()), &args)["text"], "the 🦀 weights\n");
}
