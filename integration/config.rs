//! Settings reach the engine from a file, variables and flags, and mistakes name their source.

use std::fs;

use crate::support::{arg, json_of, model, queuellm, refusal, stderr_of, temp_dir};

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let folder = temp_dir();
    let file = folder.path().join("q.toml");
    fs::write(&file, format!("model = {:?}\ndefault_max_tokens = 2", model("llama"))).unwrap();
    let fingerprint = |variable: &str, flags: &[&str]| {
        let mut command = queuellm();
        command.args(["run", "--json", "--ignore-eos", "Hi"]).args(flags);
        command.env("QUEUELLM_CONFIG", &file).env("QUEUELLM_MODEL", variable);
        let answer = json_of(&command.output().unwrap());
        assert_eq!(answer["token_ids"].as_array().unwrap().len(), 2);
        answer["fingerprint"].clone()
    };
    let (llama, mistral) = (fingerprint("", &[]), fingerprint(&model("mistral"), &[]));
    assert_ne!(llama, mistral);
    assert_eq!(fingerprint(&model("mistral"), &["--model", &model("llama")]), llama);
}

#[test]
fn a_file_from_windows_finds_a_model_beside_it() {
    let folder = temp_dir();
    std::os::unix::fs::symlink(model("llama"), folder.path().join("tiny")).unwrap();
    let text = "\u{feff}model = 'tiny'\r\nmemory = '1.5 G'\r\nio = 'Buffered'\r\n";
    let file = folder.path().join("q.toml");
    fs::write(&file, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    let output =
        queuellm().args(["run", "-n", "1", "--config", arg(&file), "Hi"]).output().unwrap();
    let summary = stderr_of(&output);
    assert!(summary.contains("buffered I/O") && summary.contains("of 1.5GiB"), "{summary}");
}

#[test]
fn a_mistake_names_the_key_and_its_source_in_every_command() {
    let folder = temp_dir();
    let file = folder.path().join("q.toml");
    fs::write(&file, "[server]\ndrain_second = 1").unwrap();
    for words in [&["run", "Hi"][..], &["serve"]] {
        let command = || {
            let mut command = queuellm();
            command.args(words).args(["--model", "./absent"]);
            command
        };
        assert_eq!(
            refusal(command().args(["--config", arg(&file)])),
            format!(
                "error: unknown key \"server.drain_second\" in {file:?}; \
                 did you mean server.drain_seconds?\n"
            )
        );
        assert_eq!(
            refusal(command().env("QUEUELLM_MEMORY", "lots")),
            "error: memory (from the variable QUEUELLM_MEMORY) must be a size above zero, \
             such as 512MiB or 12GB, not \"lots\"\n"
        );
        for (flag, value) in [("--threads", "0"), ("--max-read-rate", "0"), ("--memory", "-1G")] {
            let message = refusal(command().args([flag, value]));
            assert!(message.contains(&format!("(from {flag}) must be")), "{message}");
        }
        assert!(refusal(command().args(["--config", "absent.toml"])).contains("absent.toml"));
    }
}

#[test]
fn a_missing_model_says_how_to_name_one() {
    assert!(refusal(queuellm().args(["run", "Hi"])).contains("--model"));
}

#[test]
fn the_draft_is_not_looked_for_when_speculation_is_off() {
    let mut command = queuellm();
    command.args(["run", "-n", "1", "--model", &model("llama"), "--draft", "./absent", "Hi"]);
    assert!(refusal(&mut command).contains("absent"));
    assert!(command.env("QUEUELLM_NO_SPECULATION", "1").output().unwrap().status.success());
}
