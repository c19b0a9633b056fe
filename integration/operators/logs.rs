//! Refusals in the log, and `x-request-id`.

use std::io::{Read, Write};

use opentelemetry_proto::tonic::common::v1::any_value::Value::{
    BoolValue, DoubleValue, IntValue, StringValue,
};

use super::*;
use crate::support::collector::{Collector, attribute};
use crate::support::http::CHAT;
use crate::support::server::proto::load_grammar_request::Source;

fn lines(server: &Server, message: &str) -> Vec<Value> {
    let log = server.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    lines.filter(|line| line["message"] == message).collect()
}

fn with_id<T>(id: &str, message: T) -> tonic::Request<T> {
    let mut call = tonic::Request::new(message);
    call.metadata_mut().insert("authorization", "Bearer sesame".parse().unwrap());
    call.metadata_mut().insert("x-request-id", id.parse().unwrap());
    call
}

#[tokio::test]
async fn every_refusal_is_logged_once_with_its_reason_and_none_of_its_text() {
    let (mut server, address) =
        start_with_token(&model("llama"), &["--log-format=json", "--log-level=trace"]);
    let (chat, plain) = (&*format!("POST {CHAT}"), &*format!("POST {COMPLETIONS}"));
    let with = |more: &str| {
        format!(r#"{{"messages": [{{"role": "user", "content": "marmalade"}}], {more}}}"#)
    };
    let cases = [
        (chat, with(r#""temperature": 500"#), "temperature must be from 0 to 100, but is 500"),
        (chat, with(r#""max_tokens": 99999"#), "context_length_exceeded"),
        (chat, with(r#""max_tokens": "marmalade""#), r#""param":"max_tokens""#),
        (chat, with(r#""stop": {"marmalade": 1}"#), r#""param":"stop""#),
        (chat, with(r#""best_guess": 1"#), "best_guess is not a supported parameter"),
        (chat, with(r#""the marmalade plan": 1"#), "unsupported_parameter"),
        (chat, with(r#""model": "marmalade""#), "model_not_found"),
        (chat, with(r#""grammar": "root ::= marmalade""#), "invalid_grammar"),
        (chat, with(r#""grammar_name": "marmalade""#), "grammar_not_found"),
        (chat, with(r#""marmalade": 1, "marmalade": 2"#), "invalid_json"),
        (
            chat,
            r#"{"messages": [{"role": "marmalade", "content": ""}]}"#.into(),
            "messages[0].role",
        ),
        (plain, r#"{"prompt": marmalade}"#.into(), "not valid JSON"),
        (plain, "marmalade".into(), "must be a JSON object"),
        ("GET /v1/models/marmalade", String::new(), "/v1/models/{model}"),
        ("POST /v1/embeddings?marmalade", String::new(), r#""route":"/v1/embeddings""#),
        ("DELETE /v1/completions", String::new(), "takes POST"),
    ];
    let mut expected = Vec::new();
    for (number, (start, body, logged)) in cases.into_iter().enumerate() {
        let id = format!("x-request-id: http-{number}");
        let reply = http::request(&address, start, &[TOKEN, &id], body.as_bytes());
        assert!(reply.status >= 400 && reply.head.contains(&id), "{body}: {}", reply.head);
        expected.push((format!("http-{number}"), logged));
    }
    // A caller that sent no id gets one, which finds its line.
    let reply = http::request(&address, chat, &["authorization: Bearer marmalade"], b"");
    let id = reply.head.lines().find_map(|line| line.strip_prefix("x-request-id: ")).unwrap();
    expected.push((id.into(), "the bearer token is wrong"));

    let mut client = server.client().await;
    let dated = proto::GenerateRequest { date: "marmalade".into(), ..request("marmalade", 1) };
    let refused = client.generate(with_id("date", dated)).await.unwrap_err();
    assert_eq!(refused.metadata().get("x-request-id").unwrap(), "date");
    client.generate(with_id("long", request("marmalade", 99_999))).await.unwrap_err();
    let source = Some(Source::Gbnf("root ::= marmalade".into()));
    client
        .load_grammar(with_id(
            "gbnf",
            proto::LoadGrammarRequest { name: "a".into(), source, distinct: false },
        ))
        .await
        .unwrap_err();
    let mut any = tonic::client::Grpc::new(server.channel().await);
    any.ready().await.unwrap();
    let (path, codec) =
        ("/marmalade.Service/Call".parse().unwrap(), tonic_prost::ProstCodec::<(), ()>::default());
    any.unary(with_id("method", ()), path, codec).await.unwrap_err();
    for (id, logged) in [
        ("date", "date must be"),
        ("long", r#""param":"max_tokens""#),
        ("gbnf", r#""route":"LoadGrammar""#),
        ("method", "no such method"),
    ] {
        expected.push((id.into(), logged));
    }
    assert_eq!(
        http::request(&address, plain, &[TOKEN], br#"{"prompt": "a", "max_tokens": 1}"#).status,
        200
    );
    server.stop().await;

    let refusals = lines(&server, "refused a call");
    assert_eq!(refusals.len(), expected.len());
    for (id, logged) in expected {
        let line = refusals.iter().find(|line| line["x_request_id"] == id).expect(&id);
        assert_has(&line.to_string(), &[logged, "WARN", "127.0.0.1"]);
    }
    assert!(!server.log().contains("marmalade"));
}

#[tokio::test]
async fn a_flood_of_refusals_takes_few_lines_hides_no_other_and_is_counted() {
    let (mut server, address) = start_with_token(&model("llama"), &["--log-format=json"]);
    let began = std::time::Instant::now();
    (0..300)
        .for_each(|_| assert_eq!(http::request(&address, "GET /v1/models", &[], b"").status, 401));
    let periods = 2 + began.elapsed().as_secs() as usize / 10;
    // Each address is sent what the other takes.
    for (to, bytes) in [
        (&server.address, &b"GET / HTTP/1.1\r\nhost: a-long-name\r\n\r\n"[..]),
        (&address, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    ] {
        let mut socket = TcpStream::connect(to).unwrap();
        socket.write_all(bytes).unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    }
    drop(TcpStream::connect(&server.address).unwrap());
    let both = async || (server.log().matches("invalid_protocol").count() >= 2).then_some(());
    eventually("both are logged", both).await;
    server.stop().await;

    let shown = lines(&server, "refused a call").len();
    let counted = lines(&server, "refused more calls")
        .into_iter()
        .map(|line| line["count"].as_u64().unwrap());
    assert!(shown <= 20 * periods + 2, "{shown}");
    assert_eq!(shown as u64 + counted.sum::<u64>(), 302);
    assert_has(&server.log(), &["takes gRPC", "takes HTTP/1.1"]);
}

#[tokio::test]
async fn a_callers_id_is_on_its_reply_and_its_span_beside_the_conventions_attributes() {
    let collector = Collector::grpc();
    let mut command = Server::command(&model("llama"), &[]);
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.endpoint);
    let (mut server, address) = start(command);
    let body = json!({
        "messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "n": 2, "stream": true,
        "temperature": 0.7, "top_k": 5, "response_format": {"type": "json_object"},
    });
    let reply = http::request(
        &address,
        &format!("POST {CHAT}"),
        &["x-request-id: mine-1"],
        body.to_string().as_bytes(),
    );
    assert_has(&reply.head, &["x-request-id: mine-1\r\n"]);
    reply.events();
    let unfit = format!("x-request-id: {}", "a".repeat(129));
    for headers in [&[][..], &[&*unfit]] {
        let reply = http::request(
            &address,
            "POST /v1/completions",
            headers,
            br#"{"prompt": "a", "max_tokens": 1}"#,
        );
        let head = reply.head.clone();
        assert_has(&head, &[&format!("x-request-id: {}", reply.json(200)["id"].as_str().unwrap())]);
    }
    let reply = server.client().await.generate(with_id("mine-2", request("a", 1))).await.unwrap();
    assert_eq!(reply.metadata().get("x-request-id").unwrap(), "mine-2");
    drop(reply);
    server.stop().await;

    let received = collector.received();
    let of = |span: &str, key: &str| attribute(&received.named(span)[0].attributes, key);
    let chat = |key: &str| of("POST /v1/chat/completions", key).expect(key);
    for (key, value) in [
        ("gen_ai.response.model", StringValue("llama".into())),
        ("gen_ai.request.top_k", IntValue(5)),
        ("gen_ai.request.temperature", DoubleValue(0.7)),
        ("gen_ai.request.choice.count", IntValue(2)),
        ("gen_ai.request.stream", BoolValue(true)),
        ("gen_ai.output.type", StringValue("json".into())),
        ("url.path", StringValue(CHAT.into())),
    ] {
        assert_eq!(chat(key), value, "{key}");
    }
    assert!(
        matches!(chat("gen_ai.response.time_to_first_chunk"), DoubleValue(seconds) if seconds > 0.0)
    );
    assert_eq!(
        format!("{:?}", chat("gen_ai.response.finish_reasons")).matches("StringValue").count(),
        2
    );
    assert_has(&format!("{:?}", chat("http.request.header.x-request-id")), &["mine-1"]);
    let metadata = of("queuellm.v1.InferenceService/Generate", "rpc.request.metadata.x-request-id");
    assert_has(&format!("{metadata:?}"), &["mine-2"]);
    assert_eq!(of("POST /v1/completions", "gen_ai.request.stream"), None);
}
