//! Requests that are listed, fetched and cancelled.

use tonic::Code;

use super::*;
use crate::support::server::proto::get_request_response::Part;
use crate::support::server::{Answer, generate, health};

fn listed(server: &Server, args: &[&str]) -> Vec<Value> {
    let lines = text(server, &[&["requests", "--json"], args].concat());
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn states(requests: &[Value]) -> Vec<&str> {
    let names = requests.iter().map(|request| request["state"].as_str().unwrap());
    names.map(|name| name.trim_start_matches("REQUEST_STATE_")).collect()
}

async fn until_listed(server: &Server, args: &[&str], expected: &[&str]) -> Vec<Value> {
    let look = async || Some(listed(server, args)).filter(|now| states(now) == expected);
    eventually(&format!("the requests are {expected:?}"), look).await
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value["output"]["token_ids"].clone()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_of_every_front_end_are_listed_read_and_cancelled() {
    let model = long_model();
    let (server, address) = start(Server::command(arg(model.path()), &["--max-batch=1"]));
    let mut client = server.client().await;
    let expected = generate(&client, request("Once", 8)).await.unwrap();
    let idle = health(&client).await.memory_reserved_bytes;

    let plain = client.generate(endless("plain")).await.unwrap().into_inner();
    until_listed(&server, &[], &["DECODE"]).await;
    let web = send_endless(&address, &["x-request-id: trace-7"], 2);
    until_listed(&server, &[], &["DECODE", "QUEUED"]).await;
    let unnamed = proto::GenerateRequest { durable: true, priority: -100, ..endless("") };
    drop(client.generate(unnamed).await.unwrap());
    let now = until_listed(&server, &[], &["DECODE", "QUEUED", "QUEUED"]).await;
    let column = |key: &str| json!(Vec::from_iter(now.iter().map(|it| &it[key])));
    assert_eq!(column("route"), json!(["Generate", "POST /v1/completions", "Generate"]));
    assert_eq!(column("durable"), json!([false, false, true]));
    assert_eq!(column("queue_position"), json!([0, 1, 3]));
    assert_eq!(column("max_tokens"), json!([200_000, 400_000, 200_000]));
    let [web_id, lost_id] = [1, 2].map(|at| now[at]["request_id"].as_str().unwrap());
    assert_eq!(text(&server, &["requests", "list", "-q", "--caller=web"]), format!("{web_id}\n"));
    assert_has(
        &text(&server, &["requests"]),
        &["plain", "queued (place 3)", "x-request-id trace-7"],
    );

    let read = async || {
        Some(object(&server, &["requests", "get", "plain"])).filter(|it| ids(it).len() >= 8)
    };
    let so_far = eventually("it has 8 tokens", read).await;
    assert_eq!(ids(&so_far)[..8], expected.token_ids);
    assert_eq!(so_far["output_tokens"], ids(&so_far).len());
    assert_has(&refusal(&mut command(&server, &["requests", "get", "-f", "plain"])), &["durable"]);
    let filtered = ["requests", "--caller=web", "cancel", "plain"];
    assert_has(&refusal(&mut command(&server, &filtered)), &["go after `list`"]);
    let beyond = ["requests", "get", "trace-7", "--choice=2"];
    assert_has(&refusal(&mut command(&server, &beyond)), &["choice must be below 2"]);

    assert_eq!(object(&server, &["requests", "cancel", "trace-7"])["cancelled_requests"], 1);
    let mut reply = http::Reply::read(web);
    while reply.status == 100 {
        reply = reply.next();
    }
    assert_eq!(reply.json(400)["error"]["code"], "cancelled");
    let said = text(&server, &["requests", "cancel", lost_id, "plain"]);
    assert_has(&said, &[&format!("{lost_id}: cancelled after 0 tokens"), "plain: cancelled after"]);
    assert_eq!(Answer::read(plain).await.unwrap_err().code(), Code::Cancelled);

    let freed =
        async || (health(&client).await.memory_reserved_bytes < idle + (1 << 20)).then_some(());
    eventually("their memory is back", freed).await;
    assert!(listed(&server, &[]).is_empty());
    until_listed(&server, &["--all"], &["CANCELLED", "CANCELLED", "CANCELLED", "FINISHED"]).await;
    assert_has(&text(&server, &["requests", "cancel", "plain"]), &["had already ended"]);
    assert_has(
        &refusal(&mut command(&server, &["requests", "cancel", "nobody"])),
        &["no request \"nobody\""],
    );
    assert_eq!(generate(&client, request("Once", 8)).await.unwrap().bits(), expected.bits());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_keyed_request_and_a_line_of_a_hosted_batch_are_cancelled_too() {
    let model = long_model();
    let (server, address) = start(Server::command(arg(model.path()), &[]));
    let abandoned = send_endless(&address, &["idempotency-key: key-1", "x-request-id: trace-8"], 1);
    assert_eq!(until_listed(&server, &[], &["DECODE"]).await[0]["request_id"], "key-1");
    drop(abandoned);
    assert_has(&text(&server, &["requests", "cancel", "trace-8"]), &["cancelled after"]);
    assert_eq!(object(&server, &["requests", "get", "key-1"])["state"], "REQUEST_STATE_CANCELLED");

    let body = json!({"prompt": "Once", "max_tokens": 200_000, "ignore_eos": true});
    let line = json!({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": body});
    let part = |name: &str| format!("--b\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
    let (purpose, file) = (part("\"purpose\""), part("\"file\"; filename=\"in.jsonl\""));
    let form = format!("{purpose}batch\r\n{file}{line}\n\r\n--b--\r\n");
    let kind = "content-type: multipart/form-data; boundary=b";
    let file = http::request(&address, "POST /v1/files", &[kind], form.as_bytes()).json(200);
    let job =
        json!({"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": "24h"});
    let batch = http::post(&address, "/v1/batches", &job).json(200);
    let running = &until_listed(&server, &[], &["DECODE"]).await[0];
    assert_eq!(running["route"], "batch.line");
    text(&server, &["requests", "cancel", running["request_id"].as_str().unwrap()]);
    let poll = format!("GET /v1/batches/{}", batch["id"].as_str().unwrap());
    let ended = async || {
        Some(http::request(&address, &poll, &[], b"").json(200))
            .filter(|it| it["status"] == "completed")
    };
    assert_eq!(eventually("the batch ends", ended).await["request_counts"]["failed"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelling_one_request_of_a_pass_leaves_the_others_bits() {
    let model = long_model();
    let (server, _) = start(Server::command(arg(model.path()), &[]));
    let mut client = server.client().await;
    let expected = generate(&client, request("Twice", 60)).await.unwrap();
    let mut twins = Vec::new();
    for _ in 0..2 {
        twins.push(client.generate(endless("twin")).await.unwrap().into_inner());
    }
    let other = client.generate(request("Twice", 60)).await.unwrap().into_inner();
    let cancel = proto::CancelRequest { request_id: "twin".into(), forget: false };
    assert_eq!(client.cancel(cancel).await.unwrap().into_inner().cancelled_requests, 2);
    assert_eq!(Answer::read(other).await.unwrap().bits(), expected.bits());
    for twin in twins {
        assert_eq!(Answer::read(twin).await.unwrap_err().code(), Code::Cancelled);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_durable_request_is_fetched_by_its_id_alone_after_a_restart() {
    let (long, state) = (long_model(), temp_dir());
    let restart =
        |model: &str| start(Server::command(model, &["--state-dir", arg(state.path())])).0;
    let server = restart(arg(long.path()));
    let mut client = server.client().await;
    let durable = |id: &str, request| proto::GenerateRequest {
        request_id: id.into(),
        durable: true,
        ..request
    };
    let expected = generate(&client, request("Once", 40)).await.unwrap();
    drop(client.generate(durable("short", request("Once", 40))).await.unwrap());
    let followed = object(&server, &["requests", "get", "--follow", "short"]);
    assert_eq!(
        (ids(&followed), &followed["detail"]),
        (expected.token_ids.clone(), &json!("length"))
    );
    drop(client.generate(durable("long", endless(""))).await.unwrap());
    let read = async || {
        Some(object(&server, &["requests", "get", "long"])).filter(|it| ids(it).len() >= 40)
    };
    let running = eventually("it has 40 tokens", read).await;
    assert_eq!(running["state"], "REQUEST_STATE_DECODE");
    drop(server);

    // Another model's server shows both, and resumes neither.
    let server = restart(&model("mistral"));
    let now = listed(&server, &["--all"]);
    assert_eq!(
        (states(&now), &now[0]["detail"]),
        (vec!["HALTED", "FINISHED"], &json!("it is another model's"))
    );
    assert_eq!(ids(&object(&server, &["requests", "get", "long"]))[..40], expected.token_ids);
    assert_eq!(text(&server, &["requests", "get", "short"]), expected.text);
    assert_has(
        &refusal(&mut command(&server, &["requests", "get", "-f", "long"])),
        &["fingerprint"],
    );
    drop(server);

    let server = restart(arg(long.path()));
    let mut client = server.client().await;
    let asked = proto::GetRequestRequest {
        request_id: "short".into(),
        resume_from: 30,
        ..Default::default()
    };
    let mut parts = client.get_request(asked).await.unwrap().into_inner();
    let mut scores = Vec::new();
    while let Some(message) = parts.message().await.unwrap() {
        if let Some(Part::Output(output)) = message.part
            && let Some(proto::generate_response::Event::Delta(delta)) = output.event
        {
            scores.extend(delta.logprobs);
        }
    }
    assert_eq!(scores, expected.logprobs[30..]);
    assert_eq!(until_listed(&server, &[], &["DECODE"]).await[0]["request_id"], "long");
    text(&server, &["requests", "cancel", "long"]);
    let cancelled = object(&server, &["requests", "get", "long"]);
    assert_eq!(cancelled["state"], "REQUEST_STATE_CANCELLED");
    assert_eq!(cancelled["output_tokens"], ids(&cancelled).len());
    text(&server, &["requests", "cancel", "--forget", "long", "short"]);
    assert!(listed(&server, &["--all"]).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_private_request_shows_no_output_and_few_ended_ones_are_remembered() {
    let model = long_model();
    let (server, _) = start(Server::command(arg(model.path()), &[]));
    let mut client = server.client().await;
    let private = proto::GenerateRequest { store: Some(false), ..endless("private") };
    let stream = client.generate(private).await.unwrap();
    let read = async || {
        Some(object(&server, &["requests", "get", "private"])).filter(|it| it["output_tokens"] != 0)
    };
    assert!(ids(&eventually("it has output", read).await).is_empty());
    drop(stream);
    until_listed(&server, &["--all"], &[]).await;

    let mut calls = tokio::task::JoinSet::new();
    for number in 0..300 {
        let (client, durable) = (client.clone(), number < 20);
        let request = proto::GenerateRequest { durable, ..request("a", 1) };
        calls.spawn(async move { generate(&client, request).await.map(drop).unwrap() });
        if calls.len() == 100 {
            calls.join_next().await.unwrap().unwrap();
        }
    }
    calls.join_all().await;
    until_listed(&server, &["--all"], &["FINISHED"; 20 + 256]).await;
}

#[tokio::test]
async fn the_new_calls_need_the_token_and_keep_to_the_limits() {
    let (server, _) = start_with_token(&model("llama"), &[]);
    let mut client = server.client().await;
    let named = |id: String| proto::GetRequestRequest { request_id: id, ..Default::default() };
    let unlisted = client.list_requests(proto::ListRequestsRequest::default()).await.unwrap_err();
    let unread = client.get_request(named("a".into())).await.unwrap_err();
    assert_eq!([unlisted.code(), unread.code()], [Code::Unauthenticated; 2]);
    for (bytes, code) in [
        (0, Code::InvalidArgument),
        (1, Code::NotFound),
        (129, Code::InvalidArgument),
        (17 << 20, Code::ResourceExhausted),
    ] {
        let mut call = tonic::Request::new(named("a".repeat(bytes)));
        call.metadata_mut().insert("authorization", "Bearer sesame".parse().unwrap());
        assert_eq!(client.get_request(call).await.unwrap_err().code(), code, "{bytes}");
    }
}
