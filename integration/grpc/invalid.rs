//! Requests that are refused, and what the refusal says.

use tonic::Code;

use super::{MIB, assert_refused, llama_server, load_gbnf};
use crate::support::server::proto::{ChatMessage, ConstrainRequest, GenerateRequest, Sampling};
use crate::support::server::{constrain, generate, proto, request};

/// Each with the field that its refusal must name, and the limit and the value.
fn invalid_requests() -> Vec<(GenerateRequest, &'static str, [&'static str; 2])> {
    let good = || request("Hello", 4);
    let with = |edit: fn(&mut GenerateRequest)| {
        let mut request = good();
        edit(&mut request);
        request
    };
    let sampling = |edit: fn(&mut Sampling)| {
        let mut request = good();
        edit(request.sampling.as_mut().unwrap());
        request
    };
    let ids = |token_ids| GenerateRequest { prompt: None, token_ids, ..good() };
    let turns = |count, content| GenerateRequest {
        prompt: None,
        messages: vec![ChatMessage { role: "user".into(), content, ..Default::default() }; count],
        ..good()
    };
    vec![
        (with(|r| r.prompt = None), "prompt", ["exactly one", "0 are"]),
        (with(|r| r.token_ids = vec![1]), "token_ids", ["exactly one", "2 are"]),
        (with(|r| r.prompt = Some(String::new())), "prompt", ["at least 1", "empty"]),
        (with(|r| r.prompt = Some("x".repeat(3_000_000))), "prompt", ["2097152", "3000000"]),
        (with(|r| r.prompt = Some("#".repeat(5000))), "prompt", ["4096", "5000"]),
        (turns(1, "x".repeat(3_000_000)), "messages", ["2097152", "3000004"]),
        (turns(5000, String::new()), "messages", ["4096", "5000"]),
        (ids(vec![1, 999]), "token_ids", ["448", "999"]),
        (ids(vec![1; 5000]), "token_ids", ["4096", "5000"]),
        (with(|r| r.max_tokens = Some(u32::MAX)), "max_tokens", ["4096", "4294967295"]),
        (with(|r| r.stop = vec![String::new()]), "stop", ["1 to 256", "has 0"]),
        (with(|r| r.stop = vec!["x".repeat(999)]), "stop", ["1 to 256", "999"]),
        (with(|r| r.stop = vec!["x".into(); 999]), "stop", ["32", "999"]),
        (with(|r| r.top_logprobs = 999), "top_logprobs", ["64", "999"]),
        (with(|r| r.priority = -999), "priority", ["-100", "-999"]),
        (with(|r| r.request_id = "x".repeat(129)), "request_id", ["128", "129"]),
        (with(|r| r.request_id = "a\nb".into()), "request_id", ["control", r#""a\nb""#]),
        (with(|r| r.caller = "x".repeat(129)), "caller", ["128", "129"]),
        (sampling(|s| s.temperature = Some(-1.5)), "sampling.temperature", ["0 to 100", "-1.5"]),
        (sampling(|s| s.temperature = Some(f32::NAN)), "sampling.temperature", ["0 to 100", "NaN"]),
        (sampling(|s| s.top_p = Some(f32::INFINITY)), "sampling.top_p", ["0 to 1", "inf"]),
        (sampling(|s| s.min_p = Some(-0.5)), "sampling.min_p", ["0 to 1", "-0.5"]),
        (sampling(|s| s.repetition_penalty = Some(-3.0)), "sampling.repetition_", ["0.1", "-3"]),
        (sampling(|s| s.presence_penalty = Some(2.5)), "sampling.presence_", ["-2 to 2", "2.5"]),
        (sampling(|s| s.frequency_penalty = Some(-9.0)), "sampling.frequency_", ["-2 to 2", "-9"]),
    ]
}

#[tokio::test]
async fn every_invalid_field_is_named_with_its_limit_and_value() {
    let server = llama_server(&[]);
    let client = server.client().await;
    load_gbnf(&client, "", "root ::= \"yes\"").await.unwrap();
    for (request, field, [limit, value]) in invalid_requests() {
        let refusal = generate(&client, request.clone()).await;
        assert_refused(refusal, Code::InvalidArgument, &[field, limit, value]);
        let refusal =
            constrain(&client, ConstrainRequest { request: Some(request), ..Default::default() })
                .await;
        assert_refused(
            refusal,
            Code::InvalidArgument,
            &[&format!("request.{field}"), limit, value],
        );
    }

    let long = "x".repeat(129);
    let good = ConstrainRequest { request: Some(request("Hello", 4)), ..Default::default() };
    for (request, words) in [
        (ConstrainRequest { thinking_budget: 99, ..good }, ["thinking_budget must be 0", "99"]),
        (ConstrainRequest::default(), ["request.prompt", "exactly one"]),
        (ConstrainRequest { grammar: long.clone(), ..Default::default() }, ["grammar ", "129"]),
        (
            ConstrainRequest { grammar_id: long.clone(), ..Default::default() },
            ["grammar_id", "129"],
        ),
    ] {
        assert_refused(constrain(&client, request).await, Code::InvalidArgument, &words);
    }
    assert_refused(load_gbnf(&client, &long, "").await, Code::InvalidArgument, &["name", "129"]);
    let no_source = client.clone().load_grammar(proto::LoadGrammarRequest::default()).await;
    assert_refused(no_source, Code::InvalidArgument, &["gbnf", "json_schema"]);
    generate(&client, request("Hello", 4)).await.unwrap();
}

#[tokio::test]
async fn a_message_over_the_limit_is_refused_and_the_connection_lives() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let refusal = load_gbnf(&client, "", &"#".repeat(17 * MIB as usize)).await;
    assert_refused(refusal, Code::ResourceExhausted, &["16MiB", "server.max_message_mib"]);
    generate(&client, request("Hello", 4)).await.unwrap();
}
