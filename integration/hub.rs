//! `pull` and hub ids, against a mock hub on loopback.

mod headers;
mod mock;
mod network;
mod revisions;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use mock::{COMMIT, Fault, HEADER_BYTES, MockHub};
use serde_json::json;

use crate::support::{self, stderr_of};

const ID: &str = "owner/model";
const WEIGHTS: &str = "model.safetensors";

/// A cache of its own, and no settings from the developer's environment.
struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        Self(support::temp_dir())
    }

    fn command(&self, hub: &MockHub) -> Command {
        let mut command = support::queuellm();
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            let is_the_hubs =
                ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|it| upper.starts_with(it));
            if is_the_hubs || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.0.path()).env("HF_ENDPOINT", hub.url());
        command
    }

    fn pull(&self, hub: &MockHub, id: &str) -> Output {
        self.pull_with(hub, id, &[])
    }

    fn pull_with(&self, hub: &MockHub, id: &str, variables: &[(&str, &str)]) -> Output {
        self.command(hub).envs(variables.iter().copied()).args(["pull", id]).output().unwrap()
    }

    fn repository(&self) -> PathBuf {
        self.0.path().join("hub/models--owner--model")
    }

    fn leave_partial(&self, hub: &MockHub, content: &[u8]) {
        let blobs = self.repository().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(hub.hash(WEIGHTS) + ".incomplete"), content).unwrap();
    }
}

fn read_model(path: &str) -> Vec<u8> {
    fs::read(support::model(path)).unwrap()
}

fn hub_with(model: &str) -> MockHub {
    let hub = MockHub::start();
    for entry in fs::read_dir(support::model(model)).unwrap().map(Result::unwrap) {
        hub.put(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    hub
}

fn gguf_hub() -> MockHub {
    let hub = MockHub::start();
    hub.put("tiny #1.F16.gguf", read_model("mistral.gguf"));
    for shard in 1..=3 {
        let suffix = format!("0000{shard}-of-00003.gguf");
        hub.put(&format!("Q8_0/tiny-Q8_0-{suffix}"), read_model(&format!("split/llama3-{suffix}")));
    }
    hub
}

#[track_caller]
fn pulled(output: &Output) -> PathBuf {
    assert!(output.status.success(), "{}", stderr_of(output));
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

#[track_caller]
fn assert_has_weights(output: &Output) {
    assert!(
        fs::read(pulled(output).join(WEIGHTS)).unwrap() == read_model("llama/model.safetensors")
    );
}

#[track_caller]
fn assert_refused(output: &Output, status: i32, cause: &str) {
    let message = stderr_of(output);
    assert!(
        output.status.code() == Some(status) && message.contains(cause),
        "{}: {message}",
        output.status
    );
    assert!(output.stdout.is_empty());
}

#[test]
fn pull_fills_the_standard_cache_with_only_what_is_needed() {
    let (hub, home) = (hub_with("llama3"), Home::new());
    let unneeded = ["README.md", "consolidated.safetensors", "onnx/model.onnx", "../escape.gguf"];
    unneeded.iter().for_each(|path| hub.put(path, vec![1]));

    let output = home.pull(&hub, ID);
    let snapshot = pulled(&output);
    assert_eq!(snapshot, home.repository().join("snapshots").join(COMMIT));
    let message = stderr_of(&output);
    let first_line = message.lines().next().unwrap();
    assert!(first_line.contains("KiB") && first_line.contains(support::arg(&home.repository())));
    assert_eq!(fs::read_to_string(home.repository().join("refs/main")).unwrap(), COMMIT);
    for entry in fs::read_dir(support::model("llama3")).unwrap().map(Result::unwrap) {
        let link = snapshot.join(entry.file_name());
        let hash = hub.hash(entry.file_name().to_str().unwrap());
        assert_eq!(fs::read_link(&link).unwrap(), Path::new("../../blobs").join(hash));
        assert!(fs::read(link).unwrap() == fs::read(entry.path()).unwrap());
    }
    assert!(unneeded.iter().all(|path| hub.starts(path).is_empty()));
}

#[test]
fn an_id_runs_like_its_folder_and_then_needs_no_network() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let args = ["--max-tokens", "4", "Hello"];
    let expected = &support::run_json(&support::model("llama"), &args)["token_ids"];
    let run =
        || home.command(&hub).args(["run", "--json", "--model", ID]).args(args).output().unwrap();
    assert_eq!(&support::json_of(&run())["token_ids"], expected);

    let requests = hub.requests().len();
    assert_eq!(&support::json_of(&run())["token_ids"], expected);
    assert_has_weights(&home.pull(&hub, ID));
    assert_eq!(hub.requests().len(), requests);
}

#[test]
fn a_missing_shard_is_fetched_again_alone() {
    let (hub, home) = (hub_with("llama3"), Home::new());
    let shard = "model-00002-of-00003.safetensors";
    pulled(&home.pull(&hub, ID));
    fs::remove_file(home.repository().join("blobs").join(hub.hash(shard))).unwrap();
    assert!(pulled(&home.pull(&hub, ID)).join(shard).is_file());
    // The request for a header gets all of so small a shard.
    let files = [shard, "model-00001-of-00003.safetensors", "tokenizer.json"];
    assert_eq!(files.map(|file| hub.ranges(file).len()), [4, 2, 1]);
}

#[test]
fn an_update_fetches_only_what_changed() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let old = pulled(&home.pull(&hub, ID));
    hub.put("generation_config.json", b"{}".to_vec());
    hub.set_commit(&"b".repeat(40));
    assert_eq!(pulled(&home.pull(&hub, ID)), old);

    let new = pulled(&home.command(&hub).args(["pull", ID, "--update"]).output().unwrap());
    assert_eq!(fs::read(new.join("generation_config.json")).unwrap(), b"{}");
    assert_eq!((pulled(&home.pull(&hub, ID)), hub.ranges(WEIGHTS).len()), (new, 1));
}

#[test]
fn a_broken_transfer_is_resumed() {
    let (hub, home) = (hub_with("llama"), Home::new());
    home.leave_partial(&hub, &read_model("llama/model.safetensors")[..1000]);
    hub.inject(WEIGHTS, &[Fault::CutAfter(500), Fault::Status(503)]);
    assert_has_weights(&home.pull(&hub, ID));
    assert_eq!(hub.ranges(WEIGHTS), [1000, 1500, 1500]);
}

#[test]
fn a_useless_partial_file_is_started_again() {
    for (faults, ranges) in [(&[][..], &[7, 0][..]), (&[Fault::IgnoreRange], &[7])] {
        let (hub, home) = (hub_with("llama"), Home::new());
        home.leave_partial(&hub, b"damaged");
        hub.inject(WEIGHTS, faults);
        assert_has_weights(&home.pull(&hub, ID));
        assert_eq!(hub.ranges(WEIGHTS), ranges);
    }
}

#[test]
fn a_damaged_download_never_enters_the_cache() {
    for path in [WEIGHTS, "tokenizer.json"] {
        let (hub, home) = (hub_with("llama"), Home::new());
        hub.inject(path, &[Fault::FlipBit]);
        assert_refused(&home.pull(&hub, ID), 1, &format!("{path} arrived damaged"));
        assert!(!home.repository().join("blobs").join(hub.hash(path)).exists());
        assert_has_weights(&home.pull(&hub, ID));
    }
}

#[test]
fn processes_share_one_download() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let pulls = [(); 3].map(|()| {
        let mut command = home.command(&hub);
        command.args(["pull", ID]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    pulls.into_iter().for_each(|pull| assert_has_weights(&pull.wait_with_output().unwrap()));
    assert_eq!(hub.ranges(WEIGHTS), [0]);
}

#[test]
fn the_token_goes_only_to_the_hub() {
    let (hub, storage, home) = (hub_with("llama"), hub_with("llama"), Home::new());
    hub.require_token("secret");
    hub.inject(WEIGHTS, &[Fault::Redirect(String::new()), Fault::Redirect(storage.url())]);
    assert_refused(&home.pull(&hub, ID), 2, "set HF_TOKEN");

    fs::write(home.0.path().join("token"), "secret\n").unwrap();
    let wrong = home.command(&hub).env("HF_TOKEN", "expired").args(["pull", ID]).output().unwrap();
    assert_refused(&wrong, 2, "check that the token");
    assert!(!stderr_of(&wrong).contains("expired"));

    assert_has_weights(&home.pull(&hub, ID));
    let tokens: Vec<_> = storage.requests().into_iter().map(|request| request.token).collect();
    assert_eq!(tokens, [None]);
}

#[test]
fn quantisations_are_listed_and_chosen() {
    let (hub, home) = (gguf_hub(), Home::new());
    for id in [ID, "owner/model:Q2_K"] {
        let output = home.pull(&hub, id);
        assert_refused(&output, 2, "KiB  owner/model:F16");
        assert_refused(&output, 2, "KiB  owner/model:Q8_0");
    }
    let first = pulled(&home.pull(&hub, "owner/model:q8_0"));
    assert!(first.ends_with("Q8_0/tiny-Q8_0-00001-of-00003.gguf"));
    assert!(first.with_file_name("tiny-Q8_0-00003-of-00003.gguf").is_file());
    assert!(hub.starts("tiny #1.F16.gguf").is_empty());
    assert_refused(&home.pull(&hub, ID), 2, "several quantisations");

    hub.set_commit(&"b".repeat(40));
    assert!(
        fs::read(pulled(&home.pull(&hub, "owner/model:F16"))).unwrap()
            == read_model("mistral.gguf")
    );
    let offline =
        |id| home.command(&hub).env("HF_HUB_OFFLINE", "1").args(["pull", id]).output().unwrap();
    assert!(pulled(&offline("owner/model:Q8_0")).is_file());
    assert_refused(&offline("owner/model:Q2_K"), 2, "HF_HUB_OFFLINE is set; the cache has these");
}

#[test]
fn the_only_quantisation_needs_no_name() {
    let (hub, home) = (MockHub::start(), Home::new());
    hub.put("tiny.gguf", read_model("mistral.gguf"));
    let path = pulled(&home.pull(&hub, ID));
    assert!(path.ends_with("tiny.gguf"));
    let requests = hub.requests().len();
    assert_eq!((pulled(&home.pull(&hub, ID)), hub.requests().len()), (path, requests));
}

#[test]
fn a_stalled_transfer_is_resumed() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.inject(WEIGHTS, &[Fault::StallAfter(500)]);
    let mut command = home.command(&hub);
    assert_has_weights(
        &command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1").args(["pull", ID]).output().unwrap(),
    );
    assert!(hub.ranges(WEIGHTS).contains(&500));
}

#[test]
fn an_unsupported_architecture_is_refused_before_its_weights() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let config = json!({"model_type": "mamba", "architectures": ["MambaForCausalLM"]});
    hub.put("config.json", config.to_string().into());
    assert_refused(&home.pull(&hub, ID), 2, "amba");
    assert!(hub.starts(WEIGHTS).is_empty());

    let mut gguf = read_model("mistral.gguf");
    let name = gguf.windows(5).position(|bytes| bytes == b"llama").unwrap();
    gguf[name..][..5].copy_from_slice(b"mamba");
    hub.put("tiny-F16.gguf", gguf);
    assert_refused(&home.pull(&hub, "owner/model:F16"), 2, "mamba");
    assert!(!home.repository().join("blobs").join(hub.hash("tiny-F16.gguf")).exists());
}

#[test]
fn a_model_larger_than_the_disk_is_refused_before_its_weights() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.claim_size(WEIGHTS, 1 << 60);
    assert_refused(&home.pull(&hub, ID), 1, "not enough disk space");
    assert!(hub.starts(WEIGHTS).is_empty());
}

#[test]
fn a_mistyped_path_is_not_taken_for_an_id() {
    let (hub, home) = (MockHub::start(), Home::new());
    fs::create_dir(home.0.path().join("models")).unwrap();
    for path in ["lama", "./lama", "/no/such/lama", "models/lama", "modles/lama.gguf"] {
        let mut command = home.command(&hub);
        command.current_dir(home.0.path()).args(["run", "--model", path, "Hello"]);
        assert_refused(&command.output().unwrap(), 2, "no such file or folder");
    }
    assert!(hub.requests().is_empty());
    assert_refused(&home.pull(&hub, "owner/other"), 2, "HTTP 404");
}

#[test]
fn the_cache_follows_the_standard_variables() {
    let (hub, home) = (hub_with("llama"), Home::new());
    for (variable, inside) in [("HF_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub")] {
        let folder = home.0.path().join(variable);
        let mut command = home.command(&hub);
        command.env_remove("HF_HOME").env("HF_TOKEN", "unused").env(variable, &folder);
        let snapshot = pulled(&command.args(["pull", ID]).output().unwrap());
        assert!(snapshot.starts_with(folder.join(inside).join("models--owner--model")));
    }
}

#[test]
fn a_plan_needs_only_the_headers() {
    let plan = |home: &Home, hub: &MockHub, model: &str| {
        let mut command = home.command(hub);
        support::json_of(
            &command.args(["plan", "--json", "--memory=1GiB", "-m", model]).output().unwrap(),
        )
    };
    // This header is longer than the first range that is asked for.
    let padded = support::copy_model("llama");
    crate::weights::Safetensors::edit(padded.path(), |file| {
        file.header.insert("__metadata__".into(), json!({"note": " ".repeat(300_000)}));
    });
    let hub = hub_with("llama");
    hub.put(WEIGHTS, fs::read(padded.path().join(WEIGHTS)).unwrap());
    hub.inject_in_header(WEIGHTS, &[Fault::Status(503), Fault::CutAfter(9)]);
    let ignoring = hub_with("llama");
    ignoring.put(WEIGHTS, fs::read(padded.path().join(WEIGHTS)).unwrap());
    ignoring.inject_in_header(WEIGHTS, &[Fault::IgnoreRange, Fault::IgnoreRange]);
    let split = support::model("split/llama3-00001-of-00003.gguf");
    for (hub, id, local) in [
        (&hub, ID, support::arg(padded.path())),
        (&ignoring, ID, support::arg(padded.path())),
        (&gguf_hub(), "owner/model:Q8_0", &split),
    ] {
        let home = Home::new();
        let (remote, local) = (plan(&home, hub, id), plan(&home, hub, local));
        for key in ["/weight_bytes", "/kv_bytes_per_token", "/alone/memory/pinned_weights"] {
            assert_eq!(remote.pointer(key).unwrap(), local.pointer(key).unwrap(), "{key}");
        }
        assert_eq!(remote["download"]["lacking_bytes"], local["weight_bytes"]);
        assert!(local["download"].is_null());
        // The cache must not take the outline for the model.
        assert!(!plan(&home, hub, id)["download"].is_null());
    }
    let ranges = hub.starts(WEIGHTS).len();
    assert!(hub.bytes_asked(WEIGHTS) <= ranges << 18, "a range goes past the header");
    let home = Home::new();
    let plain = hub_with("llama");
    plan(&home, &plain, ID);
    assert_has_weights(&home.pull(&plain, ID));
}
