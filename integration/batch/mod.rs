//! `queuellm batch`, as its users see it.

mod answers;
mod budget;
mod defaults;
mod drafts;
mod meddling;
mod options;
mod resume;
mod tables;
mod wide;
mod width;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{arg, data, model, queuellm, stderr_of, temp_dir};

/// An input and an output in a folder of their own.
struct Batch {
    folder: TempDir,
    model: String,
    input: PathBuf,
    output: PathBuf,
}

impl Batch {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let folder = temp_dir();
        let [path, output] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name));
        fs::write(&path, input).unwrap();
        Self { folder, model: model("llama"), input: path, output }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = queuellm();
        command.args(["batch", "--json", "--threads=1", "--model", &self.model]).args(args);
        command.args(["--input", arg(&self.input), "--output", arg(&self.output)]);
        command
    }

    /// The summary of a run that must end with this status.
    #[track_caller]
    fn run(&self, args: &[&str], status: i32) -> Value {
        let output = self.command(args).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{}", stderr_of(&output));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn log(&self) -> PathBuf {
        self.output.with_added_extension("queuellm-journals").join("lines.log")
    }

    /// How many tokens each of the log's journals holds, as `docs/batch.md` says to read them.
    fn journalled(&self) -> Vec<usize> {
        let (text, mut by_last_entry) = (fs::read(self.log()).unwrap_or_default(), BTreeMap::new());
        let mut offset = 0;
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            let json = line.get(17..).unwrap_or_default();
            let entry: Value = serde_json::from_slice(json).unwrap_or_default();
            let previous = entry["add"][0].as_u64().or(entry["remove"].as_u64());
            let before = previous.and_then(|previous| by_last_entry.remove(&previous));
            if entry["begin"].is_array() || entry["add"].is_array() {
                let tokens = entry["add"][1]["tokens"].as_array().map_or(0, Vec::len);
                by_last_entry.insert(offset, before.unwrap_or(0) + tokens);
            }
            offset += line.len() as u64;
        }
        by_last_entry.into_values().collect()
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    fn records(&self) -> Vec<Value> {
        let text = self.text();
        assert!(text.is_empty() || text.ends_with('\n'));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// By custom_id, all that must be the same from run to run.
    fn results(&self) -> BTreeMap<String, Value> {
        let mut results = BTreeMap::new();
        for record in self.records() {
            let (body, stamp) = (&record["response"]["body"], &record["queuellm"]);
            let result = json!({
                "choices": body["choices"], "tokens": body["usage"]["total_tokens"],
                "error": record["error"]["code"], "seed": stamp["seed"], "hash": stamp["request_hash"],
            });
            let id = record["custom_id"].as_str().unwrap_or_default();
            assert_eq!(results.insert(id.to_owned(), result), None, "{id} is there twice");
        }
        results
    }
}

fn sample() -> String {
    fs::read_to_string(data("batch.jsonl")).unwrap()
}

fn line(id: &str, body: Value) -> String {
    let url = if body["messages"].is_null() { "/v1/completions" } else { "/v1/chat/completions" };
    format!("{}\n", json!({"custom_id": id, "method": "POST", "url": url, "body": body}))
}

fn short(id: &str) -> String {
    line(id, json!({"prompt": id, "max_tokens": 2}))
}
