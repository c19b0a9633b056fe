//! Across processes: kills, changed settings, and the stored files.

use std::time::Duration;

use tokio::task::JoinSet;

use super::*;
use crate::support::data;
use crate::support::server::chat;

const KILLS: usize = 50;

fn mixed_caller(number: usize) -> Caller {
    let (id, prompt) = (number.to_string(), format!("{number} {}", "once upon a time ".repeat(20)));
    let plain = request(&prompt, 300);
    match number % 4 {
        0 => Caller::new(&id, plain),
        1 => Caller::new(&id, sampled(None, chat(&prompt, 300))),
        2 => Caller::new(&id, sampled(Some(7), plain)).constrained(),
        _ => {
            let stop = vec!["e\u{1}".into()];
            let scored =
                proto::GenerateRequest { top_logprobs: 2, prompt_logprobs: true, stop, ..plain };
            Caller::new(&id, sampled(Some(number as u64), scored))
        }
    }
}

#[tokio::test]
async fn fifty_kills_lose_and_double_nothing() {
    let (folder, state, draft) = (long_model(), temp_dir(), model("draft"));
    let (mut callers, mut finished) = (Vec::from_iter((0..4).map(mixed_caller)), Vec::new());
    let (mut kills, mut dice, mut drafted, mut restored) = (0, 1u64, 0, 0);
    let mut roll = |sides: u64| {
        dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (dice >> 33) % sides
    };
    let mut server = None;
    while kills < KILLS || finished.len() < 4 {
        let speculation = [&["--draft", &draft, "--draft-nodes=6"][..], &["--no-speculation"], &[]];
        let checkpoints =
            ["--checkpoint-seconds=0", "--checkpoint-seconds=60"][roll(4) as usize / 3];
        let args = [speculation[roll(3) as usize], &[checkpoints, "--prefill-chunk=48"]].concat();
        let client =
            server.insert(server_in(state.path(), arg(folder.path()), &args)).client().await;
        if kills == 0 {
            load_gbnf(&client, "", WORDS).await.unwrap();
        }
        // A run of deaths with no progress would rightly have a request set aside.
        let waits_for_tokens = kills % 3 == 2;
        let mut calls = JoinSet::new();
        for mut caller in callers.drain(..) {
            let client = client.clone();
            if waits_for_tokens {
                let step = async || caller.step(&client).await;
                eventually("it makes progress", step).await;
            }
            calls.spawn(async move {
                if !caller.is_done {
                    let _killed = caller.call(&client, usize::MAX).await;
                }
                caller
            });
        }
        tokio::time::sleep(Duration::from_micros(roll(30_000))).await;
        server = None;
        kills += usize::from(!files(state.path(), "requests", "journal").is_empty());
        for caller in calls.join_all().await {
            if !caller.is_done {
                callers.push(caller);
                continue;
            }
            let stats = caller.answer.finished.stats.unwrap();
            (drafted, restored) =
                (drafted + stats.drafted_tokens, restored + stats.restored_tokens);
            callers.push(mixed_caller(4 + finished.len()));
            finished.push(caller);
        }
    }

    let server =
        server_in(state.path(), arg(folder.path()), &["--draft", &draft, "--draft-nodes=6"]);
    let client = server.client().await;
    for caller in &mut callers {
        caller.finish(&client).await;
        let stats = caller.answer.finished.stats.unwrap();
        (drafted, restored) = (drafted + stats.drafted_tokens, restored + stats.restored_tokens);
    }
    assert!(drafted > 0 && restored > 0, "{drafted} drafted, {restored} restored");
    let reference = Server::start(arg(folder.path()), &["--threads=1", "--no-speculation"]);
    let client = reference.client().await;
    load_gbnf(&client, "", WORDS).await.unwrap();
    for caller in finished.iter().chain(&callers) {
        caller.check(&client).await;
    }
}

impl Caller {
    /// Reads a token that the journal did not have. `None` while the server puts the request off.
    async fn step(&mut self, client: &Client) -> Option<()> {
        let stepped = async {
            self.call(client, 0).await?;
            self.call(client, self.answer.accepted.output_tokens as usize + 1).await
        };
        match stepped.await {
            Err(status) if status.code() == Code::Unavailable => None,
            outcome => outcome.map(Some).unwrap(),
        }
    }
}

/// The journal of a request that has ended, cut after the first record with this name.
fn interrupt_after(state: &Path, record: &str) -> PathBuf {
    let ended = files(state, "requests/ended", "journal").pop().unwrap();
    let text = fs::read_to_string(&ended).unwrap();
    let start = text.find(record).unwrap();
    let path = state.join("requests").join(ended.file_name().unwrap());
    fs::write(&path, &text[..=start + text[start..].find('\n').unwrap()]).unwrap();
    fs::remove_file(ended).unwrap();
    path
}

#[tokio::test]
async fn a_restart_resumes_it_unasked_with_all_that_it_began_with() {
    let (state, llama) = (temp_dir(), model("llama"));
    let mut command = Server::command(&llama, &["--state-dir", arg(state.path())]);
    command.env("QUEUELLM_DEFAULT_MAX_TOKENS", "90");
    let server = Server::start_command(command);
    let client = server.client().await;
    load_gbnf(&client, "", WORDS).await.unwrap();
    let open = proto::GenerateRequest { max_tokens: None, ..sampled(None, chat("Hello", 0)) };
    let [mut whole, mut again] = [(); 2].map(|()| Caller::new("job", open.clone()).constrained());
    whole.finish(&client).await;
    load_gbnf(&client, "", "root ::= \"other\"").await.unwrap();
    drop(server);
    let path = interrupt_after(state.path(), "\"started\"");
    // What a crash in mid-write leaves.
    fs::write(&path, fs::read_to_string(&path).unwrap() + "0123456789abcdef {\"tok").unwrap();

    let server = server_in(state.path(), &llama, &[]);
    eventually("it finishes", async || files(state.path(), "requests/ended", "journal").pop())
        .await;
    again.finish(&server.client().await).await;
    assert_eq!((again.answer.bits(), again.answer.token_ids.len()), (whole.answer.bits(), 90));
    assert_eq!(again.answer.accepted.grammar_id, whole.answer.accepted.grammar_id);
}

#[tokio::test]
async fn resuming_computes_only_the_tail_of_a_prompt_or_an_answer() {
    let folder = long_model();
    let long_prompt =
        proto::GenerateRequest { logprobs: false, ..request(&"once more ".repeat(900), 2) };
    let long_answer = proto::GenerateRequest { logprobs: false, ..request("Once", 1200) };
    for request in [long_prompt, long_answer] {
        let state = temp_dir();
        let args = ["--checkpoint-seconds=0", "--prefill-chunk=32", "--no-speculation"];
        let server = server_in(state.path(), arg(folder.path()), &args);
        let mut caller = Caller::new("job", request);
        caller.call(&server.client().await, 0).await.unwrap();
        let saved = || files(state.path(), "kv", "checkpoint").len() as u64;
        eventually("there are checkpoints", async || (saved() >= 3).then_some(())).await;
        drop(server);
        let pages = saved();

        let server = server_in(state.path(), arg(folder.path()), &args);
        let client = server.client().await;
        caller.finish(&client).await;
        let proto::Finished { stats, prompt_tokens, output_tokens, .. } = caller.answer.finished;
        let proto::Stats { restored_tokens, passes, .. } = stats.unwrap();
        // The journal may be a few tokens behind the last checkpoint.
        assert!(
            pages >= 3 && restored_tokens >= 32 * (pages - 2),
            "{restored_tokens} of {pages} pages"
        );
        let tail = u64::from(prompt_tokens).saturating_sub(restored_tokens).div_ceil(32);
        assert!(passes <= tail + u64::from(output_tokens), "{passes}");
        assert_eq!((saved(), files(state.path(), "kv", "prefix").len()), (0, 0));
        caller.check(&client).await;
    }
}

#[tokio::test]
async fn recurrent_state_and_windows_are_restored_from_a_checkpoint() {
    for name in ["qwen3_5", "gemma3", "glm5_next", "qwen4_exp", "kimi_k3"] {
        let (model, state) = (crate::support::model(name), temp_dir());
        let args = ["--checkpoint-seconds=0", "--draft", &model, "--draft-nodes=6"];
        let server = server_in(state.path(), &model, &args);
        let request = proto::GenerateRequest { max_tokens: Some(1200), ..endless() };
        let mut caller = Caller::new("job", sampled(Some(5), request));
        caller.call(&server.client().await, 150).await.unwrap();
        // Files are written in order, so a fourth of the first group means three whole checkpoints.
        let is_of_first_group = |path: &&PathBuf| path.file_stem().unwrap().len() == 32;
        let saved =
            || files(state.path(), "kv", "checkpoint").iter().filter(is_of_first_group).count();
        eventually("they are written", async || (saved() >= 4).then_some(())).await;
        drop(server);

        let server = server_in(state.path(), &model, &args[..1]);
        let client = server.client().await;
        caller.finish(&client).await;
        let restored = caller.answer.finished.stats.unwrap().restored_tokens;
        assert!(restored >= 96, "{name}: {restored}");
        assert_eq!(files(state.path(), "kv", "checkpoint").len(), 0);
        caller.check(&client).await;
    }
}

#[tokio::test]
async fn under_other_numerics_it_keeps_what_was_sent_and_says_so() {
    let (folder, state) = (long_model(), temp_dir());
    let mut server = server_in(state.path(), arg(folder.path()), &["--drain-seconds=0"]);
    let mut caller = Caller::new("job", proto::GenerateRequest { logprobs: true, ..endless() });
    caller.call(&server.client().await, 20).await.unwrap();
    server.stop().await;

    let server = server_in(state.path(), arg(folder.path()), &["--kv-type=q8"]);
    let (client, mut again) = (server.client().await, Caller::new("job", caller.request.clone()));
    again.step(&client).await.unwrap();
    let (before, after) = (&caller.answer, &again.answer);
    assert_eq!(after.logprobs[..before.logprobs.len()], before.logprobs);
    let [earlier] = &after.accepted.earlier_numerics[..] else { panic!("{:?}", after.accepted) };
    assert_eq!(earlier.numerics_id, before.accepted.numerics_id);
    assert!(earlier.until_token as usize >= before.token_ids.len());
    assert_eq!(after.accepted.numerics_id, health(&client).await.numerics_id);
    assert!(server.log().contains("and it goes on as"));
}

#[tokio::test]
async fn another_model_or_server_leaves_it_alone() {
    let (folder, state) = (long_model(), temp_dir());
    let first = server_in(state.path(), arg(folder.path()), &[]);
    let mut caller = Caller::new("job", endless());
    caller.call(&first.client().await, 1).await.unwrap();
    let twin = server_in(state.path(), arg(folder.path()), &[]);
    let taken = caller.call(&twin.client().await, usize::MAX).await;
    assert_refused(taken, Code::Unavailable, &["another process"]);
    drop((twin, first));

    let path = files(state.path(), "requests", "journal").pop().unwrap();
    let stored = fs::read_to_string(&path).unwrap();
    let other = server_in(state.path(), &model("mistral"), &["--retention-seconds=1"]);
    let refused = caller.call(&other.client().await, usize::MAX).await;
    assert_refused(refused, Code::FailedPrecondition, &[&caller.answer.accepted.model_fingerprint]);
    assert_eq!(fs::read_to_string(&path).unwrap(), stored);
    drop(other);

    let newer = stored.replace("queuellm-journal 1", "queuellm-journal 2") + "torn";
    fs::write(&path, &newer).unwrap();
    let server = server_in(state.path(), arg(folder.path()), &[]);
    let client = server.client().await;
    assert_refused(caller.call(&client, 1).await, Code::FailedPrecondition, &["version 2"]);
    assert_refused(cancel(&client, "job", true).await, Code::FailedPrecondition, &["version 2"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), newer);
}

#[tokio::test]
async fn one_that_keeps_killing_the_server_is_set_aside_and_its_neighbour_is_not() {
    let (folder, state) = (long_model(), temp_dir());
    let (llama, stuck) = (arg(folder.path()), ["--max-read-rate=50kB/s", "--drain-seconds=0"]);
    let mut callers = ["culprit", "neighbour"].map(|id| Caller::new(id, request(id, 8)));
    // At this rate a pass outlasts each server. Stops that are asked for do not count.
    for round in 0..8 {
        let mut server = server_in(state.path(), llama, &stuck);
        let client = server.client().await;
        let riders = if round < 5 { &mut callers[..] } else { &mut callers[..1] };
        for caller in riders {
            caller.call(&client, 0).await.unwrap();
        }
        if round < 3 {
            server.stop().await;
        } else if round == 4 {
            drop(server);
            // Which of two suspects is tried first is open, so the neighbour sits the rest out.
            let is_neighbour =
                |path: &PathBuf| fs::read_to_string(path).unwrap().contains("neighbour");
            let path = files(state.path(), "requests", "journal").into_iter().find(is_neighbour);
            fs::rename(path.as_ref().unwrap(), path.as_ref().unwrap().with_extension("away"))
                .unwrap();
        }
    }
    let away = files(state.path(), "requests", "away").pop().unwrap();
    fs::rename(&away, away.with_extension("journal")).unwrap();

    let server = server_in(state.path(), llama, &[]);
    let (client, [culprit, neighbour]) = (server.client().await, &mut callers);
    assert_refused(culprit.call(&client, 1).await, Code::Aborted, &["set aside", "5 times"]);
    neighbour.finish(&client).await;
    neighbour.check(&client).await;
    cancel(&client, "culprit", true).await.unwrap();
    culprit.finish(&client).await;
}

#[tokio::test]
async fn suspects_are_resumed_one_at_a_time() {
    let state = temp_dir();
    let mut callers = ["a", "b"].map(|id| Caller::new(id, request(id, 8)));
    for running in [2, 2, 1] {
        let server = server_in(state.path(), &model("llama"), &["--max-read-rate=50kB/s"]);
        let client = server.client().await;
        for caller in &mut callers {
            caller.call(&client, 0).await.unwrap();
        }
        let now = health(&client).await;
        assert_eq!(now.queue_depth + now.running_requests, running);
    }
    let server = server_in(state.path(), &model("llama"), &[]);
    let ended =
        async || (files(state.path(), "requests/ended", "journal").len() == 2).then_some(());
    eventually("both finish unasked", ended).await;
    drop(server);
}

#[tokio::test]
async fn more_than_the_queue_holds_all_finish() {
    let state = temp_dir();
    let server = server_in(state.path(), &model("llama"), &["--max-read-rate=50kB/s"]);
    for id in 0..5 {
        let mut caller = Caller::new(&id.to_string(), request("Hello", 40));
        caller.call(&server.client().await, 0).await.unwrap();
    }
    drop(server);
    let _server = server_in(state.path(), &model("llama"), &["--queue-depth=1", "--max-batch=1"]);
    let ended =
        async || (files(state.path(), "requests/ended", "journal").len() == 5).then_some(());
    eventually("all finish unasked", ended).await;
}

#[tokio::test]
async fn a_chat_with_no_limit_resumes_with_its_date_in_a_small_budget() {
    let (folder, state) = (long_model(), temp_dir());
    crate::support::edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        config["chat_template"] = "{{ strftime_now('%F') }}".into();
    });
    let budget = crate::budget::smallest_budget(arg(folder.path()), &["hi"]) + 32;
    let memory = format!("--memory={budget}MiB");
    let start = |date: &str| server_in(state.path(), arg(folder.path()), &[&memory, date]);
    let open = proto::GenerateRequest { max_tokens: None, ..crate::support::server::chat("", 0) };
    let mut caller = Caller::new("open", sampled(Some(1), open));
    caller.call(&start("--date=1999-12-31").client().await, 600).await.unwrap();
    let server = start("--date=2000-01-01");
    let client = server.client().await;
    caller.call(&client, caller.answer.token_ids.len() + 600).await.unwrap();
    assert_eq!(caller.answer.accepted.date, "1999-12-31");

    let limited = |date: &str| proto::GenerateRequest {
        durable: false,
        max_tokens: Some(1200),
        date: date.into(),
        ..caller.request.clone()
    };
    cancel(&client, "open", true).await.unwrap();
    let expected = generate(&client, limited("1999-12-31")).await.unwrap();
    assert_eq!(caller.answer.logprobs[..1200], expected.logprobs);
    let private = proto::GenerateRequest { store: Some(false), ..caller.request.clone() };
    for wrong in [limited("31/12/1999"), private] {
        assert_eq!(generate(&client, wrong).await.unwrap_err().code(), Code::InvalidArgument);
    }
}

/// Every later release must read these files: one request, whole and as it stood after four tokens.
#[tokio::test]
async fn version_1_is_read_and_resumed() {
    let mut answers = Vec::new();
    for parts in [&[("ended", "journal")][..], &[("", "journal"), ("grammars", "grammar")]] {
        let state = temp_dir();
        for (part, extension) in parts {
            let path = files(&data("requests-1"), part, extension).pop().unwrap();
            let folder = state.path().join("requests").join(part);
            fs::create_dir_all(&folder).unwrap();
            fs::copy(&path, folder.join(path.file_name().unwrap())).unwrap();
        }
        let server = server_in(state.path(), &model("llama"), &["--retention-seconds=315360000"]);
        let scored = proto::GenerateRequest {
            top_logprobs: 1,
            prompt_logprobs: true,
            ..request("Hi there", 24)
        };
        let mut caller = Caller::new("first", sampled(Some(3), scored)).constrained();
        caller.finish(&server.client().await).await;
        let Answer { accepted, token_ids, text, .. } = &caller.answer;
        assert_eq!((accepted.attached, token_ids.len(), &text[..7]), (true, 24, "FIXTURE"));
        answers.push(caller.answer);
    }
    let [whole, resumed] = &answers[..] else { panic!() };
    assert_eq!(whole.text, "FIXTUREksrou onearuldeivim assot iqu h thataf or");
    assert_eq!(
        (&whole.logprobs[..4], &whole.prompt_logprobs),
        (&resumed.logprobs[..4], &resumed.prompt_logprobs)
    );
    assert_eq!(
        (whole.prompt_logprobs[2].logprob, resumed.accepted.earlier_numerics.len()),
        (-6.560349, 2)
    );
}

#[tokio::test]
#[cfg(target_os = "linux")]
#[ignore = "needs strace"]
async fn hundreds_of_requests_share_their_syncs_and_survive_a_kill() {
    const CALLERS: usize = 200;
    let (folder, state) = (long_model(), temp_dir());
    let args = ["--threads=1", "--no-speculation", "--max-batch=256"];
    let mut command = Server::command(arg(folder.path()), &args);
    let (command, syncs) =
        crate::support::syncs::counted(command.arg("--state-dir").arg(state.path()));
    let step_all = async |server: &Server, callers: Vec<Caller>| {
        let client = server.client().await;
        let step = async |mut caller: Caller, client: Client| {
            eventually("it makes progress", async || caller.step(&client).await).await;
            caller
        };
        let (local, mut steps) = (tokio::task::LocalSet::new(), JoinSet::new());
        for caller in callers {
            steps.spawn_local_on(step(caller, client.clone()), &local);
        }
        local.run_until(steps.join_all()).await
    };
    let server = Server::start_command(command);
    let request = proto::GenerateRequest { max_tokens: Some(20_000), ..endless() };
    let callers = (0..CALLERS).map(|id| Caller::new(&id.to_string(), request.clone()));
    let callers = step_all(&server, callers.collect()).await;

    // Each gets a token that was not in its journal, and so has been synced since.
    let counts = || [syncs.count_of("fdatasync"), syncs.count_of("syncfs")];
    let (before, callers, after) = (counts(), step_all(&server, callers).await, counts());
    assert!(after[0] - before[0] < CALLERS / 2 && after[1] > before[1], "{before:?} {after:?}");
    drop(server);

    let callers = step_all(&server_in(state.path(), arg(folder.path()), &args[1..]), callers).await;
    let answers = Vec::from_iter(callers.iter().map(|caller| &caller.answer.token_ids));
    let longest = answers.iter().max_by_key(|answer| answer.len()).unwrap();
    assert!(answers.iter().all(|answer| answer.len() >= 3 && longest.starts_with(answer)));
}
