//! LoadGrammar, Constrain and the stored grammars.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::support::server::{Answer, chat, constrain, generate};
use crate::support::{arg, run_json, temp_dir};

const COLOURS: &str =
    "root ::= colour \", \" colour \".\"\ncolour ::= \"red\" | \"grün\" | \"青\"\n";

fn only(text: &str) -> String {
    format!("root ::= \"{text}\"")
}

fn under(grammar: &str, request: proto::GenerateRequest) -> proto::ConstrainRequest {
    let request = Some(proto::GenerateRequest { ignore_eos: false, ..request });
    proto::ConstrainRequest { grammar: grammar.to_owned(), request, ..Default::default() }
}

async fn text_under(client: &Client, grammar: &str) -> Result<String, Status> {
    Ok(constrain(client, under(grammar, chat("Hello", 64))).await?.text)
}

async fn list(client: &Client) -> proto::ListGrammarsResponse {
    client.clone().list_grammars(proto::ListGrammarsRequest {}).await.unwrap().into_inner()
}

async fn remove(client: &Client, name: &str) -> Result<(), Status> {
    let request = proto::RemoveGrammarRequest { name: name.to_owned() };
    client.clone().remove_grammar(request).await.map(drop)
}

fn stored_files(state_dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(state_dir.join("grammars")).unwrap().map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "grammar")).collect()
}

#[tokio::test]
async fn constrain_fails_closed_and_then_stays_in_the_grammar() {
    let server = llama_server(&[]);
    let client = server.client().await;
    assert_refused(text_under(&client, "").await, Code::FailedPrecondition, &["\"terms\""]);
    let loaded = load_gbnf(&client, "", COLOURS).await.unwrap();
    assert_eq!((&*loaded.name, loaded.source_bytes), ("terms", COLOURS.len() as u64));
    assert_refused(text_under(&client, "other").await, Code::FailedPrecondition, &["\"other\""]);

    for seed in 0..12 {
        let hot =
            proto::Sampling { temperature: Some(2.0), seed: Some(seed), ..Default::default() };
        let request = proto::GenerateRequest { sampling: Some(hot), ..chat("Hello", 64) };
        let answer = constrain(&client, under("terms", request)).await.unwrap();
        let colours: Vec<_> = answer.text.strip_suffix('.').unwrap().split(", ").collect();
        assert!(colours.iter().all(|colour| ["red", "grün", "青"].contains(colour)), "{colours:?}");
        assert_eq!((colours.len(), &answer.accepted.grammar_id), (2, &loaded.grammar_id));
        let finished = answer.finished;
        assert_eq!(finished.reason(), proto::FinishReason::Stop);
        assert_eq!(finished.grammar_complete, Some(true));
        assert!((0.5..=finished.grammar_max_removed()).contains(&finished.grammar_mean_removed()));
    }

    let cut = constrain(&client, under("", chat("Hello", 2))).await.unwrap().finished;
    assert_eq!((cut.reason(), cut.grammar_complete), (proto::FinishReason::Length, Some(false)));

    let file = server.state_dir().join("colours.gbnf");
    fs::write(&file, COLOURS).unwrap();
    let run = run_json(&model("llama"), &["--temperature", "0", "--grammar", arg(&file), "Hello"]);
    assert_eq!(text_under(&client, "").await.unwrap(), run["text"]);
}

#[tokio::test]
async fn a_json_schema_constrains_too() {
    let server = llama_server(&[]);
    let mut client = server.client().await;
    let schema = |text: String| proto::LoadGrammarRequest {
        distinct: false,
        name: "verdict".into(),
        source: Some(Source::JsonSchema(text)),
    };
    let refusal = client.load_grammar(schema("{".into())).await;
    assert_refused(refusal, Code::InvalidArgument, &["json_schema", "line 1"]);
    client.load_grammar(schema(json!({"enum": ["yes", "no"]}).to_string())).await.unwrap();
    let verdict: String =
        serde_json::from_str(&text_under(&client, "verdict").await.unwrap()).unwrap();
    assert!(["yes", "no"].contains(&&*verdict));
    assert_eq!(list(&client).await.grammars[0].format(), proto::GrammarFormat::JsonSchema);
}

#[tokio::test]
async fn a_failed_load_changes_nothing_and_a_caller_can_insist_on_an_id() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let old = load_gbnf(&client, "", &only("old")).await.unwrap().grammar_id;
    assert_eq!(load_gbnf(&client, "copy", &only("old")).await.unwrap().grammar_id, old);
    let refusal = load_gbnf(&client, "", "root ::= a\na ::= missing").await;
    assert_refused(refusal, Code::InvalidArgument, &["gbnf", "line 2", "column 7", "missing"]);
    assert_refused(load_gbnf(&client, "", "root ::= root").await, Code::InvalidArgument, &[]);

    let insisting =
        proto::ConstrainRequest { grammar_id: old.clone(), ..under("", chat("Hello", 9)) };
    assert_eq!(constrain(&client, insisting.clone()).await.unwrap().text, "old");
    let new = load_gbnf(&client, "", &format!("{}\nspare ::= \"x\"", only("new"))).await.unwrap();
    assert!(new.warnings[0].contains("spare"), "{:?}", new.warnings);
    let refusal = constrain(&client, insisting).await;
    assert_refused(refusal, Code::FailedPrecondition, &[&old, &new.grammar_id]);
}

#[tokio::test]
async fn an_accepted_request_keeps_the_grammar_that_it_began_with() {
    let folder = long_model();
    let server = Server::start(arg(folder.path()), &["--threads", "1", "--max-batch", "1"]);
    let mut client = server.client().await;
    let mut holder = open(&client, endless()).await;
    first_delta(&mut holder).await;
    let mut waiting = Vec::new();
    for text in ["old", "new"] {
        load_gbnf(&client, "", &only(text)).await.unwrap();
        waiting.push((text, client.constrain(under("", chat("Hello", 9))).await.unwrap()));
    }
    remove(&client, "").await.unwrap();
    drop(holder);
    for (text, stream) in waiting {
        assert_eq!(Answer::read(stream.into_inner()).await.unwrap().text, text);
    }
}

#[tokio::test]
async fn grammars_survive_a_kill_and_names_never_become_paths() {
    let state = temp_dir();
    let args = ["--state-dir", arg(state.path())];
    let names = ["../../outside", "Terms", "a/b", "gone", "terms", "用語"];
    let server = llama_server(&args);
    let client = server.client().await;
    for name in names {
        load_gbnf(&client, name, &only(name)).await.unwrap();
    }
    remove(&client, "gone").await.unwrap();
    assert_refused(remove(&client, "gone").await, Code::NotFound, &["gone"]);
    let identify = |info: proto::GrammarInfo| (info.name, info.grammar_id);
    let before: Vec<_> = list(&client).await.grammars.into_iter().map(identify).collect();
    drop(server);

    let server = llama_server(&args);
    let client = server.client().await;
    let after: Vec<_> = list(&client).await.grammars.into_iter().map(identify).collect();
    assert_eq!((after.len(), stored_files(state.path()).len()), (5, 5));
    assert_eq!(after, before);
    for (name, _) in after {
        assert_eq!(text_under(&client, &name).await.unwrap(), name);
    }
}

#[tokio::test]
async fn a_damaged_or_newer_file_is_reported_and_left_untouched() {
    let state = temp_dir();
    let args = ["--state-dir", arg(state.path())];
    let server = llama_server(&args);
    for name in ["damaged", "newer", "sound"] {
        load_gbnf(&server.client().await, name, &only(name)).await.unwrap();
    }
    drop(server);
    let mut contents = Vec::new();
    for path in stored_files(state.path()) {
        let mut text = fs::read_to_string(&path).unwrap().replace("\"damaged\"", "\"changed\"");
        if text.contains("newer") {
            text = text.replace("queuellm-grammar 1", "queuellm-grammar 2");
        }
        fs::write(&path, &text).unwrap();
        contents.push((path, text));
    }

    let server = llama_server(&args);
    let client = server.client().await;
    let problems = list(&client).await.problems.join("\n");
    for report in [problems, server.log()] {
        assert!(report.contains("checksum") && report.contains("version 2"), "{report}");
    }
    assert_eq!(text_under(&client, "sound").await.unwrap(), "sound");
    for name in ["damaged", "newer"] {
        assert_refused(text_under(&client, name).await, Code::FailedPrecondition, &[name]);
    }
    let refusal = load_gbnf(&client, "newer", &only("x")).await;
    assert_refused(refusal, Code::FailedPrecondition, &["version 2"]);
    for (path, text) in contents {
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
    load_gbnf(&client, "damaged", &only("mended")).await.unwrap();
    assert_eq!(list(&client).await.problems.len(), 1);
}

#[tokio::test]
async fn a_grammar_that_cannot_be_stored_is_not_used() {
    let server = llama_server(&[]);
    fs::create_dir_all(server.state_dir()).unwrap();
    fs::write(server.state_dir().join("grammars"), "a file where the folder should be").unwrap();
    let client = server.client().await;
    assert_refused(load_gbnf(&client, "", COLOURS).await, Code::Internal, &["grammars"]);
    assert_refused(text_under(&client, "").await, Code::FailedPrecondition, &[]);
}

#[tokio::test]
async fn the_configuration_preloads_limits_and_requires_grammars() {
    let folder = temp_dir();
    let utf16: Vec<_> =
        "\u{feff}root ::= \"set\"\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.path().join("terms.gbnf"), utf16).unwrap();
    let config = folder.path().join("queuellm.toml");
    let table = "[server]\nrequire_grammar = true\nmax_grammars = 2\ngrammars.terms = 'terms.gbnf'";
    fs::write(&config, table).unwrap();
    let server = llama_server(&["--config", arg(&config)]);
    let client = server.client().await;

    assert_eq!(text_under(&client, "").await.unwrap(), "set");
    let refusal = generate(&client, request("Hello", 1)).await;
    assert_refused(refusal, Code::FailedPrecondition, &["require_grammar"]);
    assert!(list(&client).await.grammars[0].preloaded);
    let refusal = load_gbnf(&client, "", COLOURS).await;
    assert_refused(refusal, Code::FailedPrecondition, &["configuration"]);
    assert_refused(remove(&client, "").await, Code::FailedPrecondition, &["configuration"]);

    load_gbnf(&client, "second", COLOURS).await.unwrap();
    let refusal = load_gbnf(&client, "third", COLOURS).await;
    assert_refused(refusal, Code::ResourceExhausted, &["max_grammars"]);
    load_gbnf(&client, "second", &only("replaced")).await.unwrap();
}

#[tokio::test]
async fn a_hundred_thousand_terms_fit_the_message_limit_and_count_against_the_budget() {
    let server = llama_server(&["--memory", "256MiB"]);
    let client = server.client().await;
    let before = health(&client).await.memory_reserved_bytes;
    let terms = term_list(100_000);
    let loaded = load_gbnf(&client, "", &terms).await.unwrap();
    assert!(loaded.memory_bytes > MIB);
    assert!(health(&client).await.memory_reserved_bytes >= before + loaded.memory_bytes);
    let text = text_under(&client, "").await.unwrap();
    let (first, _) = text.split_once([',', '.']).unwrap();
    assert!(terms.contains(&format!("\"{first}\"")), "{text}");
}

#[tokio::test]
async fn thinking_has_its_own_channel_and_is_locked_unless_given_a_budget() {
    let server = Server::start(&model("thinker"), &["--threads", "1"]);
    let client = server.client().await;
    // The fixture thinks for five tokens, and closes the block with its sixth.
    let free = generate(&client, chat("Hello", 12)).await.unwrap();
    assert!(!free.reasoning.is_empty() && !free.text.is_empty() && !free.text.contains("</think>"));
    let stop = vec![free.reasoning.clone()];
    let stopping = proto::GenerateRequest { stop, ..chat("Hello", 12) };
    assert_eq!(generate(&client, stopping).await.unwrap().bits(), free.bits());

    load_gbnf(&client, "", &only("yes")).await.unwrap();
    let thinking_for = async |thinking_budget| {
        let request = proto::ConstrainRequest { thinking_budget, ..under("", chat("Hello", 32)) };
        let answer = constrain(&client, request).await.unwrap();
        assert_eq!((&*answer.text, answer.finished.grammar_complete), ("yes", Some(true)));
        answer
    };
    assert_eq!(thinking_for(0).await.reasoning, "");
    assert_eq!(thinking_for(20).await.reasoning, free.reasoning);
    let cut = thinking_for(2).await;
    assert!(!cut.reasoning.is_empty() && cut.reasoning.len() < free.reasoning.len());
    assert_eq!(cut.token_ids[..2], free.token_ids[..2]);
}
