//! Calls have the same bits however they are scheduled, and their grammars stay within the budget.

use std::fs;
use std::process::Stdio;

use super::syntaxes::Syntax;
use super::*;
use crate::support::server::{Answer, chat, eventually, generate, next_event, proto};
use crate::support::{json_of, output_and_peak_rss, queuellm, refusal, temp_dir};

/// Its calls are long, and have both forced text and free.
fn notes() -> Value {
    let text = json!({"type": "string", "minLength": 150, "maxLength": 150});
    let properties = json!({"a_long_name_for_the_first": text, "and_one_for_the_second": {"items": text, "type": "array", "minItems": 2, "maxItems": 2}});
    let required = Vec::from_iter(properties.as_object().unwrap().keys());
    json!({"type": "object", "properties": properties, "required": required})
}

fn calling(seed: u64) -> proto::GenerateRequest {
    let tool =
        proto::Tool { name: "note".into(), parameters: notes().to_string(), ..Default::default() };
    proto::GenerateRequest {
        tools: vec![tool],
        tool_name: "note".into(),
        reasoning_effort: "none".into(),
        ignore_eos: false,
        sampling: Some(proto::Sampling {
            temperature: Some(1.0),
            seed: Some(seed),
            ..Default::default()
        }),
        ..chat("Q", 2000)
    }
}

#[tokio::test]
async fn calls_are_the_same_with_drafts_neighbours_and_a_restart() {
    let (folder, state) = (Syntax::named("deepseek-v4").model(), temp_dir());
    let start =
        |args: &[&str]| Server::start(arg(folder.path()), &[&["--threads=1"], args].concat());
    let whole =
        |answer: &Answer| (answer.bits(), answer.tool_calls.clone(), answer.finished.reason());
    let plain = start(&["--no-speculation"]);
    let expected = generate(&plain.client().await, calling(1)).await.unwrap();
    assert_eq!(expected.finished.reason(), proto::FinishReason::ToolCalls);

    let drafting = start(&["--draft", arg(folder.path()), "--draft-nodes=4", "--prefill-chunk=7"]);
    let client = drafting.client().await;
    let (_, drafted) = tokio::join!(generate(&client, calling(2)), generate(&client, calling(1)));
    let drafted = drafted.unwrap();
    assert!(drafted.finished.stats.unwrap().accepted_tokens > 0);
    assert!(whole(&drafted) == whole(&expected));

    // Each server is killed once it has sent some more of the call.
    let mut answer = Answer::default();
    while answer.finished.output_tokens == 0 {
        let server = start(&["--state-dir", arg(state.path())]);
        let resume_from = answer.token_ids.len() as u32;
        let request = proto::GenerateRequest {
            durable: true,
            request_id: "a".into(),
            resume_from,
            ..calling(1)
        };
        let mut stream = server.client().await.generate(request).await.unwrap().into_inner();
        while answer.token_ids.len() < resume_from as usize + 100
            && answer.finished.output_tokens == 0
        {
            match next_event(&mut stream).await.unwrap().unwrap() {
                proto::generate_response::Event::Delta(delta) => answer.add(delta),
                proto::generate_response::Event::Finished(finished) => answer.finished = finished,
                _ => {}
            }
        }
    }
    assert!(whole(&answer) == whole(&expected));
}

#[tokio::test]
async fn forced_markup_is_drafted() {
    let folder = caller();
    let server = Server::start(arg(folder.path()), &["--threads=1", "--draft-nodes=8"]);
    let parameters =
        json!({"properties": {"k": {"const": "0123456789".repeat(4)}}, "required": ["k"]});
    let tool = proto::Tool {
        name: "note".into(),
        parameters: parameters.to_string(),
        ..Default::default()
    };
    let request = proto::GenerateRequest { tools: vec![tool], ..calling(1) };
    let finished = generate(&server.client().await, request).await.unwrap().finished;
    let passes = finished.stats.unwrap().decode_passes;
    assert!(2 * passes < u64::from(finished.output_tokens), "{finished:?}");
}

#[test]
fn a_hybrid_model_reuses_the_earlier_turn_with_the_same_bits() {
    let folder = model_with("qwen3_5", Some(TEMPLATE), &MARKUP);
    let outcomes = [&[][..], &["--no-prefix-reuse"]].map(|args| {
        let (_server, address) = serve(folder.path(), args);
        let options = json!({"tool_choice": "required", "parallel_tool_calls": false, "seed": 1, "logprobs": true});
        let mut body = question(json!([weather()]), options);
        let first = post(&address, CHAT, &body).json(200);
        let message = first["choices"][0]["message"].clone();
        let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "R"});
        body["messages"].as_array_mut().unwrap().extend([message, result]);
        let second = post(&address, CHAT, &body).json(200);
        let cached = second["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (second["choices"].clone(), cached, first["usage"]["prompt_tokens"].as_u64().unwrap())
    });
    let [(reused, cached, earlier), (alone, none, _)] = outcomes;
    // A state is kept at a page's boundary, and a random model's spelling of its call is not the usual one.
    assert!(cached + 40 >= earlier && earlier > 100 && none == 0, "{cached} of {earlier}");
    assert_eq!(reused, alone);
}

fn batch(model: &Path, folder: &Path, args: &[&str]) -> std::process::Command {
    let mut command = queuellm();
    command.args(["batch", "--json", "--threads=1", "--model", arg(model)]).args(args);
    command.args([
        "--input",
        arg(&folder.join("in.jsonl")),
        "--output",
        arg(&folder.join("out.jsonl")),
    ]);
    command
}

/// Two folders with the same input.
fn inputs(bodies: impl Iterator<Item = Value>) -> [TempDir; 2] {
    let line = |(id, body): (usize, Value)| {
        format!(
            "{}\n",
            json!({"custom_id": id.to_string(), "method": "POST", "url": CHAT, "body": body})
        )
    };
    let text = String::from_iter(bodies.enumerate().map(line));
    [temp_dir(), temp_dir()].map(|folder| {
        fs::write(folder.path().join("in.jsonl"), &text).unwrap();
        folder
    })
}

fn choices(folder: &Path) -> Vec<Value> {
    let text = fs::read_to_string(folder.join("out.jsonl")).unwrap();
    let mut records =
        Vec::from_iter(text.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    records.sort_by_key(|record| record["custom_id"].to_string());
    let choice = |record: &Value| record["response"]["body"]["choices"][0].clone();
    records
        .iter()
        .map(choice)
        .inspect(|it| assert_eq!(it["finish_reason"], "tool_calls", "{it}"))
        .collect()
}

#[tokio::test]
async fn a_batch_that_is_killed_within_a_call_goes_on_to_the_same_call() {
    let model = Syntax::named("qwen3.5").model();
    let options = json!({"tool_choice": "required", "reasoning_effort": "none", "min_tokens": 1500, "seed": 1});
    let [clean, killed] =
        inputs([question(json!([function("note", notes())]), options)].into_iter());
    let passes = |folder: &TempDir| {
        let output = batch(model.path(), folder.path(), &["--no-speculation"]).output().unwrap();
        json_of(&output)["passes"].as_u64().unwrap()
    };
    let whole = passes(&clean);
    let mut command = batch(model.path(), killed.path(), &["--no-speculation"]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let log = killed.path().join("out.jsonl.queuellm-journals/lines.log");
    let journalled = || fs::read_to_string(&log).unwrap_or_default().matches("{\"id\":").count();
    eventually("a part is journalled", async || (journalled() > 100).then_some(())).await;
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(passes(&killed) < whole - 90);
    assert_eq!(choices(killed.path()), choices(clean.path()));
}

#[test]
fn many_large_sets_of_tools_stay_within_a_tight_budget() {
    let model = Syntax::named("glm-4.7").model();
    let bodies = (0..24).map(|line| {
        let tool = |n| {
            let key = |k| (format!("k{line}_{k}"), json!({"type": "integer", "minimum": k, "maximum": n + 20}));
            function(&format!("f{n}"), json!({"properties": Value::Object((0..8).map(key).collect())}))
        };
        let options = json!({"tool_choice": "required", "parallel_tool_calls": false, "reasoning_effort": "none"});
        question((0..40).map(tool).collect(), with(options, json!({"seed": line})))
    });
    let [roomy, tight] = inputs(bodies);
    json_of(&batch(model.path(), roomy.path(), &["--memory=1GiB"]).output().unwrap());
    // Enough for a few of the grammars at once, beside whatever the binary takes.
    let message = refusal(&mut batch(model.path(), tight.path(), &["--memory=8MiB"]));
    let (_, least) = message.split_once("the smallest that works is ").expect(&message);
    let budget = least.split_once("MiB").unwrap().0.parse::<u64>().unwrap() + 24;
    let memory = format!("--memory={budget}MiB");
    let (output, peak) = output_and_peak_rss(&mut batch(model.path(), tight.path(), &[&memory]));
    let summary = json_of(&output);
    assert!(peak <= budget << 20, "{summary}");
    assert_eq!(choices(tight.path()), choices(roomy.path()));
}
