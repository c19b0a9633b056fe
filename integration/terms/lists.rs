//! Plain lists of terms.

use std::collections::BTreeSet;
use std::fs;

use super::*;
use crate::support::{arg, queuellm, refusal, run_command, run_json, temp_dir};

const TERMS: [&str; 4] = ["asthma", "Lyme disease", "peat", "peat \"β\""];

#[test]
fn a_list_gives_one_term_or_else_each_at_most_once() {
    let folder = temp_dir();
    let [list, named, text] =
        ["a.txt", "a.distinct.txt", "text"].map(|name| folder.path().join(name));
    // As Notepad saves it.
    let saved = format!("\u{feff}{}\r\n\r\n", TERMS.join(" \r\n"));
    fs::write(&list, Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    fs::write(&named, TERMS.join("\n")).unwrap();
    let answer = |args: &[&str]| {
        let answer = run_json(&model("llama"), &[args, &["--ignore-eos", "Which?"]].concat());
        assert_eq!(answer["finish_reason"], "stop");
        answer["text"].as_str().unwrap().to_owned()
    };
    assert!(TERMS.contains(&&*answer(&["--grammar", arg(&list)])));
    let all = answer(&["--grammar", arg(&list), "--distinct-terms"]);
    assert_eq!(answer(&["--grammar", arg(&named)]), all);
    for all in [all, answer(&["--grammar", arg(&named), "--plain-masking"])] {
        assert_eq!(
            (BTreeSet::from_iter(all.split(", ")), all.split(", ").count()),
            (TERMS.into(), 4)
        );
    }

    let check = |args: &[&str]| {
        let output = queuellm().args(["grammar", "check", arg(&list)]).args(args).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(check(&[]), (0, "ok: a list of 4 terms\n".into()));
    fs::write(&text, "peat, asthma, peat").unwrap();
    let repeated = "no match: a term is repeated, at \"peat\"\n".into();
    assert_eq!(check(&["--distinct-terms", "--text-file", arg(&text)]), (1, repeated));

    fs::write(&list, "root ::= \"a\"").unwrap();
    let args = ["--grammar", arg(&list), "--distinct-terms", "Hi"];
    assert!(refusal(&mut run_command(&model("llama"), &args)).contains("needs a list of terms"));
}

#[tokio::test]
async fn a_loaded_list_and_a_journal_under_it_survive_a_restart() {
    let state = temp_dir();
    let start = || Server::start(&model("llama"), &["--state-dir", arg(state.path())]);
    let durable =
        proto::GenerateRequest { durable: true, request_id: "a".into(), ..chat("Hi", 90) };
    let mut server = start();
    let mut client = server.client().await;
    let source = Some(Source::Terms(TERMS.join("\n")));
    let list = proto::LoadGrammarRequest { source, distinct: true, ..Default::default() };
    client.load_grammar(list.clone()).await.unwrap();
    let source = Some(Source::Gbnf("root ::= \"a\"".into()));
    let status =
        client.load_grammar(proto::LoadGrammarRequest { source, ..list }).await.unwrap_err();
    assert!(status.message().contains("distinct applies only to terms"), "{status}");
    let whole = answer(&client, durable.clone()).await;
    assert_eq!(whole.text.split(", ").count(), 4, "{}", whole.text);
    server.stop().await;

    // The journal loses all that follows its first record of tokens, and is unfinished again.
    let requests = state.path().join("requests");
    let path = fs::read_dir(requests.join("ended")).unwrap().next().unwrap().unwrap().path();
    let journal = fs::read_to_string(&path).unwrap();
    let first = journal.find("\"term\":\"last\"").unwrap();
    let cut = &journal[..=first + journal[first..].find('\n').unwrap()];
    fs::write(requests.join(path.file_name().unwrap()), cut).unwrap();
    fs::remove_file(path).unwrap();

    let server = start();
    let mut client = server.client().await;
    let listed = client.list_grammars(proto::ListGrammarsRequest {}).await.unwrap().into_inner();
    assert_eq!(listed.grammars[0].format(), proto::GrammarFormat::DistinctTerms);
    let resumed = answer(&client, durable.clone()).await;
    assert!(resumed.accepted.attached && resumed.bits() == whole.bits());

    let masked = proto::ConstrainRequest {
        request: Some(durable),
        plain_masking: true,
        ..Default::default()
    };
    assert_eq!(constrain(&client, masked).await.unwrap_err().code(), tonic::Code::AlreadyExists);
}
