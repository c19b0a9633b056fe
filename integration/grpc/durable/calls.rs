//! Within one process: leaving, attaching, cancelling and expiring.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use tokio::task::JoinSet;

use super::*;
use crate::support::peak_rss;
use crate::support::server::chat;

#[tokio::test]
async fn a_finished_request_is_read_again_from_every_token() {
    let server = Server::start(&model("thinker"), &["--threads", "1"]);
    let client = server.client().await;
    let scored = proto::GenerateRequest {
        top_logprobs: 3,
        prompt_logprobs: true,
        // Text is held back wherever one of these may be beginning.
        stop: ["e\u{1}", " \u{1}", "t\u{1}"].map(String::from).into(),
        ..sampled(None, chat("Hello", 40))
    };
    let mut first = Caller::new("../../a b", scored);
    first.finish(&client).await;
    first.check(&client).await;
    assert!(!first.answer.accepted.attached && !first.answer.reasoning.is_empty());
    let passes = health(&client).await.passes;

    let mut texts = Vec::new();
    for from in 0..=40 {
        let mut again = Caller::new("../../a b", first.request.clone());
        again.answer.token_ids = first.answer.token_ids[..from].to_vec();
        again.finish(&client).await;
        let Answer { accepted, token_ids, logprobs, finished, .. } = &again.answer;
        assert_eq!((accepted.attached, accepted.output_tokens), (true, 40));
        assert_eq!(
            (token_ids, &logprobs[..]),
            (&first.answer.token_ids, &first.answer.logprobs[from..])
        );
        assert_eq!(*finished, first.answer.finished);
        assert_eq!(again.answer.prompt_logprobs.is_empty(), from > 0);
        texts.push(again.answer.reasoning + &again.answer.text);
    }
    assert!(
        texts.is_sorted_by(|longer, shorter| longer.ends_with(shorter)) && texts[40].is_empty()
    );
    assert_eq!(health(&client).await.passes, passes);

    let [journal] = &files(&server.state_dir(), "requests/ended", "journal")[..] else { panic!() };
    assert_eq!(journal.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn it_goes_on_when_its_caller_leaves_or_its_deadline_passes() {
    let folder = long_model();
    let server = Server::start(arg(folder.path()), &["--threads", "1"]);
    let client = server.client().await;
    let mut hurried = tonic::Request::new(durable("endless", endless()));
    hurried.set_timeout(Duration::from_millis(500));
    let late = generate(&client, hurried).await.unwrap_err().code();
    assert!(matches!(late, Code::DeadlineExceeded | Code::Cancelled), "{late:?}");

    let mut left = Caller::new("", request("Hello", 200));
    left.call(&server.client().await, 0).await.unwrap();
    left.request.request_id = left.answer.accepted.request_id.clone();
    let ended = async || files(&server.state_dir(), "requests/ended", "journal").pop();
    eventually("it has finished with nobody attached", ended).await;
    left.finish(&client).await;
    left.check(&client).await;

    let mut back = Caller::new("endless", endless());
    back.call(&client, 201).await.unwrap();
    assert_eq!(health(&client).await.durable_requests, 1);
}

#[tokio::test]
async fn calls_that_race_for_an_id_share_one_request_within_the_budget() {
    let server = llama_server(&["--memory", "128MiB"]);
    let client = server.client().await;
    let call = |index: usize| {
        let (client, id) = (client.clone(), (index % 20).to_string());
        let wide = proto::GenerateRequest { top_logprobs: 64, ..request(&id, 30) };
        async move { generate(&client, durable(&id, sampled(None, wide))).await.unwrap() }
    };
    let answers = (0..100).map(call).collect::<JoinSet<_>>().join_all().await;
    let firsts: Vec<_> = answers.iter().filter(|answer| !answer.accepted.attached).collect();
    assert_eq!(firsts.len(), 20);
    for answer in &answers {
        let id = &answer.accepted.request_id;
        let first = firsts.iter().find(|first| first.accepted.request_id == *id).unwrap();
        assert!(answer.logprobs == first.logprobs, "{id}");
    }
    assert!(peak_rss(server.pid()).is_none_or(|peak| peak <= 128 * MIB));
}

#[tokio::test]
async fn only_the_same_request_attaches() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let first = durable("job", request("Hello", 8));
    generate(&client, first.clone()).await.unwrap();
    let changed = |change: fn(&mut proto::GenerateRequest)| {
        let mut request = first.clone();
        change(&mut request);
        generate(&client, request)
    };
    changed(|it| (it.priority, it.caller) = (5, "other".into())).await.unwrap();
    for change in [
        |it: &mut proto::GenerateRequest| it.prompt = Some("Hello!".into()),
        |it: &mut proto::GenerateRequest| it.max_tokens = Some(9),
        |it: &mut proto::GenerateRequest| it.stop = vec!["x".into()],
        |it: &mut proto::GenerateRequest| it.sampling = None,
        |it: &mut proto::GenerateRequest| it.logprobs = false,
    ] {
        assert_refused(changed(change).await, Code::AlreadyExists, &["\"job\""]);
    }
    load_gbnf(&client, "", WORDS).await.unwrap();
    let locked = Caller::new("job", first.clone()).constrained().call(&client, 1).await;
    assert_refused(locked, Code::AlreadyExists, &["\"job\""]);

    assert_refused(changed(|it| it.resume_from = 9).await, Code::OutOfRange, &["8", "9"]);
    let unknown = changed(|it| (it.resume_from, it.request_id) = (1, "other".into())).await;
    assert_refused(unknown, Code::NotFound, &["\"other\"", "604800 s"]);
    let fleeting = changed(|it| (it.resume_from, it.durable) = (2, false)).await;
    assert_refused(fleeting, Code::InvalidArgument, &["resume_from", "durable", "2"]);
    let invalid = changed(|it| (it.top_logprobs, it.request_id) = (65, "bad".into())).await;
    assert_refused(invalid, Code::InvalidArgument, &["top_logprobs"]);
    assert_refused(cancel(&client, "bad", false).await, Code::NotFound, &["\"bad\""]);
}

#[tokio::test]
async fn cancel_ends_it_and_forget_frees_its_id() {
    let folder = long_model();
    let server = Server::start(arg(folder.path()), &["--threads=1", "--checkpoint-seconds=0"]);
    let (client, state) = (server.client().await, server.state_dir());
    let mut stream = open(&client, durable("job", endless())).await;
    eventually("it has a checkpoint", async || files(&state, "kv", "checkpoint").pop()).await;
    let ended = cancel(&client, "job", false).await.unwrap();
    assert!(ended.was_unfinished);
    assert_eq!(failure_of(&mut stream).await.code(), Code::Cancelled);
    assert_eq!(until_idle(&client).await.durable_requests, 0);
    assert_eq!(files(&state, "kv", "checkpoint"), [""; 0].map(PathBuf::from));

    let mut later = Caller::new("job", endless());
    assert_refused(later.call(&client, usize::MAX).await, Code::Cancelled, &["Cancel"]);
    assert_eq!(later.answer.token_ids.len(), ended.output_tokens as usize);
    assert!(!cancel(&client, "job", true).await.unwrap().was_unfinished);
    assert!(!generate(&client, durable("job", request("Hi", 1))).await.unwrap().accepted.attached);
    assert_refused(cancel(&client, "", false).await, Code::InvalidArgument, &["request_id"]);
}

#[tokio::test]
async fn what_has_ended_expires_with_its_grammar_and_what_runs_does_not() {
    let folder = long_model();
    let server = Server::start(arg(folder.path()), &["--threads=1", "--retention-seconds=1"]);
    let (client, state) = (server.client().await, server.state_dir());
    let stored = || files(&state, "requests/grammars", "grammar").len();
    load_gbnf(&client, "", WORDS).await.unwrap();
    Caller::new("long", endless()).constrained().call(&client, 1).await.unwrap();
    load_gbnf(&client, "", "root ::= \"yes\"").await.unwrap();
    Caller::new("short", request("Hello", 8)).constrained().finish(&client).await;
    let left = async || (files(&state, "requests/ended", "journal").len(), stored());
    eventually("the short one expires", async || (left().await == (0, 1)).then_some(())).await;
    assert_refused(cancel(&client, "short", false).await, Code::NotFound, &["1 s"]);
    assert!(cancel(&client, "long", false).await.unwrap().was_unfinished);
    eventually("the long one expires", async || (left().await == (0, 0)).then_some(())).await;
}

#[tokio::test]
async fn one_that_cannot_be_journalled_is_not_accepted() {
    let state = temp_dir();
    fs::write(state.path().join("requests"), "").unwrap();
    let server = server_in(state.path(), &model("llama"), &[]);
    let client = server.client().await;
    let refused = client.clone().generate(durable("job", request("Hello", 400))).await;
    assert_refused(refused, Code::Internal, &["journal", "requests"]);
    until_idle(&client).await;
    generate(&client, request("Hello", 4)).await.unwrap();
}
