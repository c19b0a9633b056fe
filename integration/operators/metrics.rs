//! `/metrics`, as Prometheus's own parser reads it.

use std::fs::{self, File};

use super::*;
use crate::support::collector::Collector;

fn scrape(address: &str) -> Vec<Value> {
    let reply = http::request(address, "GET /metrics", &[TOKEN], b"");
    assert_has(&reply.head, &["200 ok", "content-type: text/plain; version=0.0.4"]);
    let folder = temp_dir();
    let path = folder.path().join("metrics");
    fs::write(&path, reply.text()).unwrap();
    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/integration/operators/metrics.py"));
    let parsed = json_of(&python.stdin(File::open(path).unwrap()).output().unwrap());
    serde_json::from_value(parsed).unwrap()
}

/// The samples with this name, and with the label if one is given.
fn values(samples: &[Value], name: &str, label: Option<(&str, &str)>) -> Vec<f64> {
    let has_label =
        |sample: &&Value| label.is_none_or(|(key, value)| sample["labels"][key] == value);
    let named = samples.iter().filter(|sample| sample["name"] == name).filter(has_label);
    named.map(|sample| sample["value"].as_f64().unwrap()).collect()
}

#[test]
#[ignore = "needs python3 with prometheus-client"]
fn prometheus_reads_the_instruments_behind_the_token() {
    let name = r#"a "quoted\n" model"#;
    let (_server, address) =
        start_with_token(&model("llama"), &["--memory=300MiB", "--model-name", name]);
    assert_eq!(http::request(&address, "GET /metrics", &[], b"").status, 401);
    for tokens in [3, 20] {
        let body =
            json!({"prompt": [tokens, 6], "max_tokens": tokens, "ignore_eos": true}).to_string();
        http::request(&address, "POST /v1/completions", &[TOKEN], body.as_bytes()).json(200);
    }

    let samples = scrape(&address);
    for (name, value) in [
        ("queuellm_ready", 1),
        ("queuellm_memory_budget_bytes", 300 << 20),
        ("queuellm_requests_queued", 0),
        ("queuellm_queue_wait_seconds", 0),
        ("queuellm_passes_total", 23),
        ("queuellm_tokens_prompt_total", 4),
        ("queuellm_tokens_output_total", 23),
    ] {
        assert_eq!(values(&samples, name, None), [f64::from(value)], "{name}");
    }
    assert_eq!(
        values(&samples, "queuellm_refusals_total", Some(("error_type", "UNAUTHENTICATED"))),
        [1.0]
    );
    let duration = "gen_ai_server_request_duration_seconds_count";
    assert_eq!(values(&samples, duration, Some(("gen_ai_request_model", name))), [2.0]);
    let output = |part: &str| {
        values(
            &samples,
            &format!("gen_ai_client_token_usage_{part}"),
            Some(("gen_ai_token_type", "output")),
        )
    };
    // The bounds are 1, 4, 16, 64 and so on.
    assert_eq!(output("bucket"), [&[0.0, 1.0, 1.0][..], &[2.0; 9]].concat());
    assert_eq!(output("sum"), [23.0]);
    assert_eq!(
        values(&samples, "gen_ai_client_token_usage_bucket", Some(("le", "+Inf"))),
        [2.0; 2]
    );
}

#[tokio::test]
#[ignore = "needs python3 with prometheus-client"]
async fn scraping_and_export_each_get_every_count() {
    let collector = Collector::grpc();
    let mut command = Server::command(&model("llama"), &[]);
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.endpoint);
    let (mut server, address) = start(command);
    assert_eq!(http::request(&address, "GET /nothing", &[], b"").status, 404);
    for _ in 0..2 {
        assert_eq!(values(&scrape(&address), "queuellm_refusals_total", None), [1.0]);
    }
    server.stop().await;
    assert_has(&format!("{:?}", collector.received().metric("queuellm.refusals")), &["AsInt(1)"]);
}
