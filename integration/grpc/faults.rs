//! Files that change under a server, weights that are no numbers, and names that mean harm.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use super::*;
use crate::support::server::{Answer, constrain, generate};
use crate::support::{arg, copy_model, http, temp_dir};
use crate::weights::Safetensors;

const WEIGHTS: &str = "model.safetensors";

fn open_to_write(path: &Path) -> File {
    File::options().write(true).create(true).truncate(false).open(path).unwrap()
}

/// As `cp -p` does.
fn write_dated(path: &Path, bytes: &[u8], date: SystemTime) {
    let file = open_to_write(path);
    file.write_all_at(bytes, 0).and_then(|()| file.set_modified(date)).unwrap();
}

async fn until_state(client: &Client, state: proto::State) -> proto::HealthResponse {
    let ask = async || Some(health(client).await).filter(|now| now.state() == state);
    eventually(state.as_str_name(), ask).await
}

#[tokio::test]
async fn a_model_that_changes_yields_no_token_until_the_original_is_back() {
    let folder = copy_model("qwen3_moe");
    let (path, beside) = (folder.path().join(WEIGHTS), folder.path().join("beside"));
    let (bytes, date) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let tuned: Vec<_> = bytes.iter().map(|byte| byte ^ 1).collect();
    let put_in_place = |bytes: &[u8], date| {
        write_dated(&beside, bytes, date);
        fs::rename(&beside, &path).unwrap();
    };
    let server = Server::start(arg(folder.path()), &["--threads=1"]);
    let client = server.client().await;
    let expected = generate(&client, request("Hello", 8)).await.unwrap().bits();

    let changes: [(&str, &dyn Fn()); 4] = [
        ("truncated", &|| open_to_write(&path).set_len(9000).unwrap()),
        ("changed", &|| open_to_write(&path).write_all_at(&tuned[9000..], 9000).unwrap()),
        ("replaced", &|| put_in_place(&tuned, SystemTime::now())),
        ("replaced", &|| put_in_place(&tuned, date)),
    ];
    for (index, (word, change)) in changes.into_iter().enumerate() {
        change();
        // These need experts that have not been read, or none at all.
        for prompt in ["Once upon 7 times", "Hello"] {
            let mut stream = open(&client, request(prompt, 8)).await;
            assert!(matches!(next_event(&mut stream).await, Ok(Some(Event::Accepted(_)))));
            let mut next = next_event(&mut stream).await;
            while matches!(next, Ok(Some(Event::Progress(_)))) {
                next = next_event(&mut stream).await;
            }
            assert_refused(next, Code::Unavailable, &[WEIGHTS, word]);
        }
        assert!(until_state(&client, proto::State::Unhealthy).await.fault.contains(word));

        if index == 1 {
            write_dated(&path, &bytes, date)
        } else {
            put_in_place(&bytes, date)
        }
        until_state(&client, proto::State::Ready).await;
        assert_eq!(generate(&client, request("Hello", 8)).await.unwrap().bits(), expected);
    }
    let fresh = Server::start(&model("qwen3_moe"), &["--threads=1"]);
    let later = async |client| generate(&client, request("Once upon 7 times", 8)).await.unwrap();
    assert_eq!(later(client.clone()).await.bits(), later(fresh.client().await).await.bits());

    // An open file needs no name, and an idle server notices the next one that takes it.
    fs::remove_file(&path).unwrap();
    assert_eq!(generate(&client, request("Hello", 8)).await.unwrap().bits(), expected);
    put_in_place(&tuned, date);
    until_state(&client, proto::State::Unhealthy).await;
}

#[tokio::test]
async fn a_draft_that_changes_is_set_aside_and_fails_nothing() {
    let draft = copy_model("llama");
    let path = draft.path().join(WEIGHTS);
    let (bytes, date) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let server = llama_server(&["--draft", arg(draft.path()), "--draft-nodes=8"]);
    let client = server.client().await;
    let ask = async || generate(&client, request("Hello", 12)).await.unwrap();
    let passes = |answer: &Answer| answer.finished.stats.unwrap().decode_passes;
    let logged =
        async |text| eventually(text, async || server.log().contains(text).then_some(())).await;
    let drafted = ask().await;

    open_to_write(&path).set_len(9000).unwrap();
    logged("was truncated while in use").await;
    let alone = ask().await;
    assert_eq!(health(&client).await.state(), proto::State::Ready);
    write_dated(&path, &bytes, date);
    logged("can be read again").await;
    let again = ask().await;
    assert_eq!([alone.bits(), again.bits()], [drafted.bits(), drafted.bits()]);
    assert!(passes(&alone) > passes(&drafted).max(passes(&again)));
}

#[tokio::test]
async fn a_nan_fails_its_own_request_only() {
    const POISON: u32 = 300;
    for name in ["llama", "qwen3_moe", "deepseek_v3"] {
        let folder = copy_model(name);
        Safetensors::edit(folder.path(), |file| {
            file.row("model.embed_tokens.weight", POISON as usize).fill(0xff);
        });
        // The poison falls inside a page that the others begin, and then in a page of its own.
        let after = |tokens: &[u32]| proto::GenerateRequest {
            prompt: None,
            token_ids: (10..80).chain(tokens.iter().copied()).collect(),
            ..request("", 6)
        };
        let scored = proto::GenerateRequest { prompt_logprobs: true, ..after(&[POISON; 30]) };
        let requests = [after(&[POISON, 9]), after(&[7]), scored, after(&[]), request("Hi", 6)];
        // So slow a disk that they all ride the first pass.
        let server = Server::start(arg(folder.path()), &["--threads=1", "--max-read-rate=2MB/s"]);
        let sound = Server::start(&model(name), &["--threads=1"]);
        let (client, mut streams) = (server.client().await, Vec::new());
        for request in requests.iter().chain(&requests) {
            streams.push((request, open(&client, request.clone()).await));
        }
        for (request, stream) in streams {
            let answer = Answer::read(stream).await;
            if request.token_ids.contains(&POISON) {
                assert_refused(answer, Code::Internal, &["not a number"]);
            } else {
                let expected = generate(&sound.client().await, request.clone()).await.unwrap();
                assert_eq!(answer.unwrap().bits(), expected.bits(), "{name}");
            }
            assert_eq!(health(&client).await.state(), proto::State::Ready);
        }
    }
}

#[tokio::test]
async fn no_name_becomes_a_path_or_forges_a_log_line() {
    let outer = temp_dir();
    let state = outer.path().join("a/b/state");
    let absolute = outer.path().join("absolute");
    let paths = ["../../../x", "..", arg(&absolute), "a\u{2028}FORGED\u{202e}", "a\" FORGED=\"1"];
    let controls = ["a\nFORGED", "a\rFORGED", "a\u{85}FORGED", "a\x1b[2JFORGED", "a\0FORGED"];
    for format in ["--log-format=text", "--log-format=json"] {
        let args = ["--state-dir", arg(&state), "--log-level=trace", format, "--http=127.0.0.1:0"];
        let mut server = llama_server(&args);
        let (mut client, door) = (server.client().await, server.http_address());
        for name in paths.into_iter().chain(controls) {
            // A name that is too long for its field is refused like a control character.
            let is_fit = paths.contains(&name) && name.len() <= 128;
            let (request_id, caller) = (name.to_owned(), name.to_owned());
            let named = proto::GenerateRequest { request_id, caller, ..request("Hi", 1) };
            let locked = proto::ConstrainRequest {
                grammar: name.into(),
                request: Some(named.clone()),
                ..Default::default()
            };
            let body = json!({"prompt": "Hi", "max_tokens": 1, "user": name, "model": name});
            let accepted = [
                load_gbnf(&client, name, "root ::= \"a\"").await.is_ok(),
                constrain(&client, locked).await.is_ok(),
                generate(&client, named).await.is_ok(),
            ];
            assert_eq!(accepted, [is_fit; 3], "{name:?}");
            http::post(&door, http::COMPLETIONS, &body);
            http::request(&door, "GET /v1/models/..%2f%0aFORGED", &[], b"");
        }
        let gone = proto::RemoveGrammarRequest { name: "../../../y".into() };
        assert_refused(client.remove_grammar(gone).await, Code::NotFound, &[]);
        server.stop().await;

        let log = server.log();
        assert!(log.contains("FORGED"), "names are logged");
        for line in log.split_terminator('\n') {
            let is_odd = |letter: char| letter.is_control() || "\u{2028}\u{202e}".contains(letter);
            assert!(!line.contains(is_odd) && !line.contains("\" FORGED=\"1"), "{line:?}");
            assert!(line.starts_with("20") || line.starts_with("{\"timestamp\""), "{line:?}");
        }
    }
    let mut folders = vec![outer.path().to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let is_ours =
                stem == "lock" || stem.len() >= 32 && stem.bytes().all(|it| it.is_ascii_hexdigit());
            assert!(state.starts_with(&path) || path.starts_with(&state), "{path:?}");
            if path.is_dir() { folders.push(path) } else { assert!(is_ours, "{path:?}") }
        }
    }
}
