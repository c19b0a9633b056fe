//! `queuellm list` and `rm`, on a cache that is laid out as `huggingface_hub` does it.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::*;
use crate::support::server::generate;

const OLD: &str = "0123456789012345678901234567890123456789";
const NEW: &str = "abcdefabcdefabcdefabcdefabcdefabcdefabcd";

struct Home(TempDir);

impl Home {
    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn write(&self, relative: &str, content: &[u8]) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Adds a file to a snapshot of `owner/NAME`, which `main` then names. Returns its blob.
    fn add(&self, name: &str, commit: &str, file: &str, content: &[u8]) -> PathBuf {
        let repository = format!("hub/models--owner--{name}");
        let hash: String =
            Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect();
        let link = self.write(&format!("{repository}/snapshots/{commit}/{file}"), b"");
        fs::remove_file(&link).unwrap();
        symlink(format!("../../{}blobs/{hash}", "../".repeat(file.matches('/').count())), link)
            .unwrap();
        self.write(&format!("{repository}/refs/main"), commit.as_bytes());
        self.write(&format!("{repository}/blobs/{hash}"), content)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = queuellm();
        command.args(args).env("HF_HUB_CACHE", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        command.env("QUEUELLM_STATE_DIR", self.path("state"));
        command
    }

    fn run(&self, args: &[&str]) -> String {
        stdout_of(&self.command(args).output().unwrap())
    }

    /// What `rm` says as it fails with status 1.
    fn failure(&self, args: &[&str]) -> String {
        let output = self.command(args).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        stderr_of(&output)
    }

    fn listed(&self, key: &str) -> Vec<(String, u64)> {
        let report: Value = serde_json::from_str(&self.run(&["list", "--json"])).unwrap();
        let entry =
            |it: &Value| (it["name"].as_str().unwrap().into(), it["bytes"].as_u64().unwrap());
        report[key].as_array().unwrap().iter().map(entry).collect()
    }

    fn names(&self, key: &str) -> Vec<String> {
        self.listed(key).into_iter().map(|(name, _)| name).collect()
    }
}

#[test]
fn a_model_is_removed_without_what_another_has_or_what_lies_outside_the_cache() {
    let home = Home(temp_dir());
    assert_has(&home.run(&["list"]), &["Models in", "State in", ": none"]);
    let shared = home.add("gguf", OLD, "m-Q4_0.gguf", &[4; 400]);
    home.add("gguf", OLD, "README.md", b"old");
    home.add("gguf", NEW, "m-Q4_0.gguf", &[4; 400]);
    let shard = home.add("gguf", NEW, "Q8_0/m-Q8_0-00001-of-00002.gguf", &[8; 500]);
    home.add("gguf", NEW, "Q8_0/m-Q8_0-00002-of-00002.gguf", &[9; 300]);
    home.write("hub/models--owner--gguf/blobs/77.incomplete", &[0; 70]);
    home.add("folder", NEW, "model.safetensors", &[1; 100]);
    let outside = home.write("mine/blobs/config.json", b"{}");
    symlink(&outside, home.path(&format!("hub/models--owner--folder/snapshots/{NEW}/config.json")))
        .unwrap();
    symlink(home.path("mine"), home.path("hub/models--owner--folder/link")).unwrap();
    let data = home.write("hub/datasets--owner--folder/blobs/1", b"rows");
    let expected = [
        ("owner/folder", 102),
        ("owner/gguf:incomplete", 70),
        ("owner/gguf@0123456:Q4_0", 400),
        ("owner/gguf@abcdefa:Q4_0", 400),
        ("owner/gguf@abcdefa:Q8_0", 800),
    ]
    .map(|(name, bytes)| (name.to_owned(), bytes));
    assert_eq!(home.listed("models"), expected);
    assert_has(&home.run(&["list"]), &["another program's", "an interrupted download"]);

    for (names, words) in [
        (&["owner/gguf"][..], "name one of them, or give --all"),
        (&["owner/gguf:Q4_0"], "owner/gguf@0123456:Q4_0, owner/gguf@abcdefa:Q4_0"),
        (&["owner/folder", "owner/missing"], "see `queuellm list`"),
        (&["owner/gguf@fffffff"], "neither a model"),
        (&["owner/.."], "neither a model"),
        (&[arg(&outside)], "is a path"),
    ] {
        assert_has(&refusal(home.command(&["rm"]).args(names)), &[words]);
    }
    assert_has(
        &home.run(&["rm", "--dry-run", "--all", "owner/gguf"]),
        &["Q8_0: would free up to 800B"],
    );
    assert_eq!(home.listed("models"), expected);

    assert_has(&home.run(&["rm", "owner/gguf:q8_0"]), &["freed 800B"]);
    assert_has(&home.run(&["rm", "owner/gguf@abcdefa"]), &["freed 0B"]);
    assert!(
        shared.exists()
            && !shard.exists()
            && !home.path("hub/models--owner--gguf/refs/main").exists()
    );
    assert_eq!(home.names("models"), ["owner/folder", "owner/gguf:Q4_0", "owner/gguf:incomplete"]);
    symlink(home.path("mine"), home.path(&format!("hub/models--owner--folder/snapshots/{OLD}")))
        .unwrap();
    home.run(&["rm", "owner/folder@0123456"]);
    home.run(&["rm", "--all", "owner/gguf", "owner/folder"]);
    assert_eq!(fs::read_dir(home.path("hub")).unwrap().count(), 1);
    assert!(outside.exists() && data.exists());
}

#[test]
fn another_revision_and_another_programs_weights_are_not_removed() {
    let home = Home(temp_dir());
    let older = home.add("both", OLD, "m-Q8_0.gguf", &[1; 100]);
    home.add("both", NEW, "m-Q8_0.gguf", &[2; 100]);
    let onnx = home.add("both", NEW, "onnx/model.onnx", &[3; 100]);
    assert_has(&home.run(&["rm", "--all", "owner/both@main:Q8_0"]), &["freed 100B"]);
    assert!(older.exists() && onnx.exists());
}

#[test]
fn a_model_that_is_served_downloaded_or_open_is_left() {
    let home = Home(temp_dir());
    let weights = fs::read(model("mistral.gguf")).unwrap();
    let blob = home.add("m", NEW, "m-F16.gguf", &weights);
    home.add("m", NEW, "m-Q8_0.gguf", b"another");
    home.run(&["pull", "owner/m:Q8_0"]);
    let server = Server::start_command(home.command(&["serve", "--model=owner/m:F16"]));
    assert_has(&home.run(&["list"]), &["in use by"]);
    assert_has(
        &home.failure(&["rm", "--all", "owner/m"]),
        &["owner/m:F16 is in use", "nothing was removed"],
    );
    assert_has(&home.run(&["rm", "owner/m:Q8_0"]), &["freed 7B"]);
    let pins = fs::read_to_string(home.path("hub/models--owner--m/queuellm.json")).unwrap();
    assert!(pins.contains("m-F16.gguf") && !pins.contains("Q8_0"), "{pins}");
    drop(server);

    let download = File::open(home.write("hub/.locks/models--owner--m/1.lock", b"")).unwrap();
    download.lock().unwrap();
    assert_has(&home.failure(&["rm", "owner/m"]), &["is in use"]);
    download.unlock().unwrap();
    drop(download);
    if cfg!(target_os = "linux") {
        let _open = File::open(&blob).unwrap();
        assert_has(&home.failure(&["rm", "owner/m"]), &["is in use by process"]);
    }
    home.run(&["rm", "owner/m"]);
    assert!(!blob.exists());
}

fn count_files(folder: &Path) -> usize {
    let below = |path: PathBuf| if path.is_dir() { count_files(&path) } else { 1 };
    fs::read_dir(folder).unwrap().map(|entry| below(entry.unwrap().path())).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn state_is_removed_by_name_once_no_server_needs_it() {
    let (home, long) = (Home(temp_dir()), long_model());
    let (state, digits) = (home.path("state"), "0123456789abcdef".repeat(2));
    let (mut server, _) = start(Server::command(arg(long.path()), &["--state-dir", arg(&state)]));
    assert_has(&home.failure(&["rm", "grammars"]), &["stop it first"]);
    let mut client = server.client().await;
    let tokens =
        proto::GenerateRequest { prompt: None, token_ids: (10..80).collect(), ..request("", 1) };
    let kept = proto::GenerateRequest { keep_prefix: true, durable: true, ..tokens };
    let expected = generate(&client, kept.clone()).await.unwrap();
    drop(
        client.generate(proto::GenerateRequest { durable: true, ..endless("long") }).await.unwrap(),
    );
    let source = Some(proto::load_grammar_request::Source::Gbnf("root ::= \"a\"".into()));
    client
        .load_grammar(proto::LoadGrammarRequest { name: "a".into(), source, distinct: false })
        .await
        .unwrap();
    let unused = home.write(&format!("state/kv/{digits}.reused"), &[0; 10]);
    let upload = home.write(&format!("state/files/file-{digits}.data"), b"upload");
    let foreign = ["kv/notes.prefix", "hashes/mine.txt", &format!("requests/{digits}.txt")];
    let foreign = foreign.map(|name| home.write(&format!("state/{name}"), b"mine"));
    assert_eq!(home.names("state"), ["prefixes", "grammars", "requests", "answers", "files"]);

    assert_has(&home.failure(&["rm", "prefixes", "requests"]), &["requests cancel --forget"]);
    assert!(unused.exists());
    home.run(&["rm", "prefixes"]);
    assert!(!unused.exists());
    assert_eq!(generate(&client, kept).await.unwrap().bits(), expected.bits());
    assert_has(&refusal(&mut home.command(&["rm", "files"])), &["DELETE /v1/files"]);
    server.stop().await;

    let before = count_files(&state);
    home.run(&["rm", "-n", "requests"]);
    assert_eq!(count_files(&state), before);
    home.run(&["rm", "requests", "hashes", "checkpoints"]);
    assert_eq!(home.names("state"), ["prefixes", "grammars", "answers", "files"]);
    home.run(&["rm", "prefixes", "grammars", "answers"]);
    assert_eq!(home.names("state"), ["files"]);
    assert!(upload.exists() && foreign.iter().all(|path| path.exists()));
}
