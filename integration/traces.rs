//! Traces and metrics as a real OTLP receiver gets them, and logs.

#[cfg(feature = "hub")]
mod transport;

use std::net::TcpListener;
use std::process::Command;

use opentelemetry_proto::tonic::common::v1::any_value::Value::{IntValue, StringValue};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;

use crate::support::collector::{Collector, Received, attribute};
use crate::support::server::{Server, chat, eventually, generate, request};
use crate::support::{fixture, http, json_of, model, queuellm, read_json, run_command, stderr_of};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const GENERATE: &str = "queuellm.v1.InferenceService/Generate";
const TRACEPARENT: &str = "00-11111111111111111111111111111111-2222222222222222-01";
const TRACE_ID: [u8; 16] = [0x11; 16];
const PARENT_ID: [u8; 8] = [0x22; 8];

/// A run of four passes that exports to `endpoint`.
fn four_passes(endpoint: &str) -> Command {
    let args = ["--no-speculation", "--ignore-eos", "-n", "4", "Hello"];
    let mut command = run_command(&model("llama"), &args);
    command.env(ENDPOINT, endpoint);
    command
}

fn traced_server(collector: &Collector, args: &[&str]) -> Server {
    let mut command = Server::command(&model("llama"), args);
    command.env(ENDPOINT, &collector.endpoint).env("OTEL_METRIC_EXPORT_INTERVAL", "50");
    Server::start_command(command)
}

fn children<'a>(received: &'a Received, parent: &Span, name: &str) -> Vec<&'a Span> {
    received.named(name).into_iter().filter(|span| span.parent_span_id == parent.span_id).collect()
}

fn links_to(pass: &Span, request: &Span) -> bool {
    pass.links.iter().any(|link| link.span_id == request.span_id)
}

#[tokio::test]
async fn an_http_request_is_one_tree_under_the_callers_traceparent() {
    let collector = Collector::grpc();
    let mut server = traced_server(&collector, &["--http=127.0.0.1:0"]);
    let body = br#"{"prompt": [1, 2, 3], "n": 2, "max_tokens": 4, "ignore_eos": true}"#;
    let (start, parent) = ("POST /v1/completions", format!("traceparent: {TRACEPARENT}"));
    http::request(&server.http_address(), start, &[&parent], body).json(200);
    server.stop().await;

    let received = collector.received();
    let [call] = received.named(start)[..] else { panic!("not one call in {received:#?}") };
    assert_eq!((&call.trace_id[..], &call.parent_span_id[..]), (&TRACE_ID[..], &PARENT_ID[..]));
    let keys =
        ["http.response.status_code", "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"];
    assert_eq!(
        keys.map(|key| attribute(&call.attributes, key)),
        [200, 3, 8].map(IntValue).map(Some)
    );
    assert!(!children(&received, call, "pass").is_empty());
}

#[tokio::test]
async fn a_call_is_one_tree_under_the_callers_traceparent() {
    let collector = Collector::grpc();
    let mut server = traced_server(&collector, &["--draft", &model("draft"), "--draft-nodes", "4"]);
    let mut call = tonic::Request::new(chat("Hello", 12));
    call.metadata_mut().insert("traceparent", TRACEPARENT.parse().unwrap());
    let answer = generate(&server.client().await, call).await.unwrap();
    server.stop().await;

    let received = collector.received();
    let [rpc] = received.named(GENERATE)[..] else { panic!("not one call in {received:#?}") };
    assert_eq!((&rpc.trace_id[..], &rpc.parent_span_id[..]), (&TRACE_ID[..], &PARENT_ID[..]));
    assert_eq!(rpc.kind(), SpanKind::Server);
    assert_eq!(attribute(&rpc.attributes, "gen_ai.usage.output_tokens"), Some(IntValue(12)));

    let passes = children(&received, rpc, "pass");
    assert_eq!(passes.len() as u64, answer.finished.stats.unwrap().passes);
    let config = read_json(&fixture("models/llama/config.json"));
    let layers = config["num_hidden_layers"].as_u64().unwrap() as usize;
    for pass in &passes {
        assert!(pass.trace_id == TRACE_ID && links_to(pass, rpc));
        for name in ["layer.load", "layer.compute"] {
            assert!(children(&received, pass, name).len() >= layers, "{name}");
        }
    }
    for (name, key) in [("layer.load", "bytes"), ("draft", "nodes"), ("verify", "accepted_tokens")]
    {
        let value = attribute(&received.named(name)[0].attributes, key);
        assert!(matches!(value, Some(IntValue(_))), "{name} has {key} = {value:?}");
    }
    for name in ["layer.load", "layer.compute", "draft", "verify"] {
        let spans = received.named(name);
        assert!(!spans.is_empty(), "no {name}");
        for span in spans {
            assert!(passes.iter().any(|pass| pass.span_id == span.parent_span_id), "{name}");
        }
    }
}

#[tokio::test]
async fn every_front_end_describes_a_request_alike() {
    let (collector, folder) = (Collector::grpc(), tempfile::tempdir().unwrap());
    let mut server = traced_server(&collector, &["--http=127.0.0.1:0"]);
    let body =
        r#"{"prompt": "Hi", "max_tokens": 3, "temperature": 0, "seed": 7, "ignore_eos": true}"#;
    http::request(&server.http_address(), "POST /v1/completions", &[], body.as_bytes()).json(200);
    let mut call = request("Hi", 3);
    let sampling = call.sampling.insert(Default::default());
    (sampling.temperature, sampling.seed, call.ignore_eos) = (Some(0.0), Some(7), true);
    generate(&server.client().await, call).await.unwrap();
    server.stop().await;

    let args = ["--raw", "--ignore-eos", "--max-tokens=3", "--temperature=0", "--seed=7", "Hi"];
    json_of(
        &run_command(&model("llama"), &args).env(ENDPOINT, &collector.endpoint).output().unwrap(),
    );
    let input = folder.path().join("in.jsonl");
    let line =
        |id, body| format!(r#"{{"custom_id": "{id}", "url": "/v1/completions", "body": {body}}}"#);
    let too_long = r#"{"prompt": "Hi", "max_tokens": 99999999}"#;
    std::fs::write(&input, [line("good", body), line("bad", too_long)].join("\n")).unwrap();
    let mut batch = queuellm();
    batch.args(["batch", "--model", &model("llama"), "--output=-", "--input"]).arg(&input);
    assert_eq!(batch.env(ENDPOINT, &collector.endpoint).output().unwrap().status.code(), Some(1));

    let received = collector.received();
    let error = |span: &Span| attribute(&span.attributes, "error.type");
    let (bad, good): (Vec<_>, Vec<_>) =
        received.named("batch.line").into_iter().partition(|span| error(span).is_some());
    assert_eq!(error(bad[0]), Some(StringValue("INVALID_ARGUMENT".into())));
    let described = |span: &Span| {
        let keys = span.attributes.iter().map(|it| it.key.as_str());
        let shared = keys.filter(|key| key.starts_with("gen_ai.") || key.starts_with("queuellm."));
        let varies = |key| ["gen_ai.response.id", "queuellm.queue_seconds"].contains(&key);
        let mut pairs: Vec<_> = (shared.filter(|&key| key != "queuellm.caller"))
            .map(|key| (key.to_owned(), attribute(&span.attributes, key).filter(|_| !varies(key))))
            .collect();
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        pairs
    };
    let expected = described(good[0]);
    for (key, value) in [("request.seed", 7), ("request.max_tokens", 3), ("usage.output_tokens", 3)]
    {
        assert!(
            expected.contains(&(format!("gen_ai.{key}"), Some(IntValue(value)))),
            "{expected:?}"
        );
    }
    for name in [GENERATE, "POST /v1/completions", "run"] {
        assert_eq!(described(received.named(name)[0]), expected, "{name}");
    }
}

#[test]
fn a_layers_load_counts_each_routed_expert_once() {
    // Three matrices of 8 by 32 values, at 16 bits.
    const EXPERT: i64 = 1536;
    let collector = Collector::grpc();
    let args = ["--no-speculation", "--raw", "--max-tokens=1", "a"];
    let mut command = run_command(&model("deepseek_v3"), &args);
    let answer = json_of(&command.env(ENDPOINT, &collector.endpoint).output().unwrap());
    assert_eq!(answer["prompt_token_ids"].as_array().unwrap().len(), 1);

    let received = collector.received();
    let mut routed = [0; 3];
    for span in received.named("layer.load") {
        let [layer, all, experts] = ["layer", "bytes_read", "expert_bytes_read"].map(|key| {
            let Some(IntValue(value)) = attribute(&span.attributes, key) else {
                panic!("no {key}")
            };
            value
        });
        assert!(experts < all);
        routed[layer as usize] += experts;
    }
    assert_eq!(routed, [0, 3 * EXPERT, 3 * EXPERT]);
}

#[tokio::test]
async fn a_shared_pass_links_to_each_request() {
    let collector = Collector::grpc();
    let mut command = Server::command(&model("llama"), &["--no-speculation"]);
    command.env(ENDPOINT, &collector.endpoint).env("QUEUELLM_LAYER_SPAN_EVERY", "0");
    let mut server = Server::start_command(command);
    let client = server.client().await;
    let (first, second) = tokio::join!(
        generate(&client, request("One", 200)),
        generate(&client, request("Two", 200))
    );
    let ridden = [first, second].map(|answer| answer.unwrap().finished.stats.unwrap().passes);
    server.stop().await;

    let received = collector.received();
    let passes = received.named("pass");
    let linked = |rpc| passes.iter().filter(|pass| links_to(pass, rpc)).count() as u64;
    assert_eq!(received.named(GENERATE).into_iter().map(linked).collect::<Vec<_>>(), ridden);
    assert!(received.named("layer.load").is_empty() && received.named("layer.compute").is_empty());
}

#[tokio::test]
async fn metrics_follow_the_genai_conventions_and_reach_hours() {
    let collector = Collector::grpc();
    let mut server = traced_server(&collector, &["--memory", "300MiB"]);
    generate(&server.client().await, chat("Hello", 5)).await.unwrap();
    let budget = eventually("a gauge comes", async || {
        collector.received().metric("queuellm.memory.budget")?.data.clone()
    });
    assert!(format!("{:?}", budget.await).contains(&format!("AsInt({})", 300 << 20)));
    server.stop().await;

    let received = collector.received();
    let points = |name| match &received.metric(name).expect(name).data {
        Some(Data::Histogram(histogram)) => &histogram.data_points,
        other => panic!("{name} is {other:?}"),
    };
    for name in [
        "gen_ai.server.request.duration",
        "gen_ai.server.time_to_first_token",
        "gen_ai.server.time_per_output_token",
    ] {
        let point = &points(name)[0];
        assert_eq!((point.count, point.explicit_bounds.last()), (1, Some(&86400.0)), "{name}");
    }
    let output = points("gen_ai.client.token.usage").iter().find(|point| {
        attribute(&point.attributes, "gen_ai.token.type") == Some(StringValue("output".into()))
    });
    assert_eq!(output.unwrap().sum, Some(5.0));
}

#[tokio::test]
async fn no_prompt_or_token_is_exported_or_logged_at_any_level() {
    let collector = Collector::grpc();
    let args = ["--log-level", "trace", "--log-format", "json"];
    let mut command = Server::command(&model("llama"), &args);
    command.env(ENDPOINT, &collector.endpoint).env("QUEUELLM_SERVER_TOKEN", "marmalade-key");
    let mut server = Server::start_command(command);
    let mut call = chat("the marmalade plan", 3);
    call.stop.push("marmalade".into());
    let mut call = tonic::Request::new(call);
    call.metadata_mut().insert("authorization", "Bearer marmalade-key".parse().unwrap());
    generate(&server.client().await, call).await.unwrap();
    server.stop().await;

    let received = collector.received();
    assert_eq!(received.named(GENERATE).len(), 1);
    assert!(!format!("{received:?}{}", server.log()).contains("marmalade"));
    for line in server.log().lines() {
        let line: serde_json::Value = serde_json::from_str(line).expect(line);
        assert!(["timestamp", "level", "message"].iter().all(|key| line[key].is_string()));
    }
}

#[test]
fn a_run_exports_by_whichever_protocol_the_collector_speaks() {
    let http = cfg!(feature = "hub").then(Collector::http);
    for collector in [Collector::grpc()].into_iter().chain(http) {
        let mut command = four_passes(&collector.endpoint);
        command.args(["--log-level", "off"]).env("TRACEPARENT", TRACEPARENT);
        json_of(&command.env("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=k").output().unwrap());

        let received = collector.received();
        let [run] = received.named("run")[..] else { panic!("not one run in {received:#?}") };
        assert_eq!((&run.trace_id[..], &run.parent_span_id[..]), (&TRACE_ID[..], &PARENT_ID[..]));
        assert_eq!(children(&received, run, "pass").len(), 4);
        assert!(received.metric("gen_ai.server.request.duration").is_some());
        assert!(!format!("{received:?}").contains("Hello"));
        assert_eq!(received.api_key.as_deref(), Some("k"));
        let resource = &received.traces[0].resource.as_ref().unwrap().attributes;
        assert_eq!(attribute(resource, "service.name"), Some(StringValue("queuellm".into())));
    }
}

#[test]
fn layer_spans_can_be_sampled() {
    let collector = Collector::grpc();
    let mut command = four_passes(&collector.endpoint);
    json_of(&command.env("QUEUELLM_LAYER_SPAN_EVERY", "2").output().unwrap());
    let received = collector.received();
    let has_layers = |pass: &&Span| !children(&received, pass, "layer.compute").is_empty();
    assert_eq!(received.named("pass").into_iter().filter(has_layers).count(), 2);
}

#[test]
fn a_dead_or_silent_collector_changes_nothing_but_a_warning() {
    let expected = json_of(&four_passes("").output().unwrap());
    let [silent, dead] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoints = [&silent, &dead].map(|port| format!("http://{}", port.local_addr().unwrap()));
    std::thread::spawn(move || dead.incoming().for_each(drop));
    for endpoint in endpoints {
        // With an hour to wait for each export, only the bound on the flush lets this end.
        let mut command = four_passes(&endpoint);
        let output = command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000").output().unwrap();
        assert_eq!(json_of(&output)["logprobs"], expected["logprobs"]);
        assert!(stderr_of(&output).contains("WARN the collector"), "{}", stderr_of(&output));
    }
}

#[test]
fn a_value_that_is_not_supported_warns_once_and_export_goes_on() {
    let collector = Collector::grpc();
    let values = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
        ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "gzip"),
        ("OTEL_EXPORTER_OTLP_INSECURE", "yes"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=k,Bearer marmalade"),
        ("OTEL_SDK_DISABLED", "1"),
        ("OTEL_TRACES_EXPORTER", "console,otlp"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_PROPAGATORS", "b3"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "-1"),
        ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "ftp://me:marmalade@localhost"),
    ];
    let output = four_passes(&collector.endpoint).envs(values).output().unwrap();
    json_of(&output);
    let log = stderr_of(&output);
    for (name, _) in values {
        assert_eq!(log.matches(name).count(), 1, "{name}: {log}");
    }
    assert!(!log.contains("marmalade"));
    let received = collector.received();
    assert_eq!((received.named("run").len(), received.api_key.as_deref()), (1, Some("k")));
}
