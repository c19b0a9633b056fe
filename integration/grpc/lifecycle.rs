//! Starting, draining and failing.

use std::fs::{self, File};
use std::process::Command;

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::*;
use crate::support::server::{Answer, generate};
use crate::support::{arg, random_model, temp_dir};

/// What the Health RPC and grpc.health.v1 say.
async fn states(server: &Server) -> (proto::State, ServingStatus) {
    let channel = server.channel().await;
    let standard = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await;
    (health(&Client::new(channel)).await.state(), standard.unwrap().get_ref().status())
}

/// A server that cannot become ready until its grammar is written to the pipe in the folder.
fn held_at_start() -> (Server, TempDir) {
    let folder = temp_dir();
    let pipe = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let preload = format!("terms={}", arg(&pipe));
    (Server::listening(Server::command(&model("llama"), &["--preload-grammar", &preload])), folder)
}

#[tokio::test]
async fn it_listens_at_once_and_serves_when_ready() {
    let (mut server, folder) = held_at_start();
    assert_eq!(states(&server).await, (proto::State::Starting, ServingStatus::NotServing));
    let client = server.client().await;
    assert_refused(generate(&client, request("Hello", 1)).await, Code::Unavailable, &["starting"]);

    let mut standard = HealthClient::new(server.channel().await);
    let service = |name: &str| HealthCheckRequest { service: name.to_owned() };
    assert_refused(standard.check(service("other")).await, Code::NotFound, &[]);
    let watch = standard.watch(service("queuellm.v1.InferenceService")).await;
    let mut watch = watch.unwrap().into_inner();
    let mut next = async || watch.message().await.unwrap().unwrap().status();
    assert_eq!(next().await, ServingStatus::NotServing);

    fs::write(folder.path().join("pipe"), "root ::= \"yes\"").unwrap();
    assert_eq!(next().await, ServingStatus::Serving);
    assert_eq!(states(&server).await, (proto::State::Ready, ServingStatus::Serving));
    let now = health(&client).await;
    assert_eq!((now.model, &*now.backend), (model("llama"), "cpu"));
    assert!((1..=now.memory_budget_bytes).contains(&now.memory_resident_bytes));
    server.stop().await;
}

#[tokio::test]
async fn a_signal_while_starting_is_a_clean_exit() {
    held_at_start().0.stop().await;
}

#[tokio::test]
async fn bad_input_at_start_exits_with_2_and_the_cause() {
    let folder = temp_dir();
    let grammar = folder.path().join("bad.gbnf");
    fs::write(&grammar, "root ::= missing").unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let llama = model("llama");
    for (model, args, cause) in [
        (arg(folder.path()), &[][..], "no weights"),
        (&llama, &["--memory", "4MiB"], "4MiB"),
        (&llama, &["--listen", &taken], "cannot listen on"),
        (&llama, &["--preload-grammar", &format!("terms={}", arg(&grammar))], "missing"),
        (&llama, &["--token-file", arg(&folder.path().join("none"))], "server.token_file"),
    ] {
        let mut server = Server::spawn(Server::command(model, args));
        assert_eq!(server.exit_status().await.code(), Some(2));
        assert!(server.log().lines().last().unwrap().contains(cause), "{cause}");
    }
}

#[tokio::test]
async fn a_drain_finishes_what_was_accepted_and_refuses_the_rest() {
    let folder = long_model();
    let args = ["--threads", "1", "--max-batch", "1", "--drain-seconds", "600"];
    let mut server = Server::start(arg(folder.path()), &args);
    let client = server.client().await;
    let expected = generate(&client, request("Hello", 20)).await.unwrap();
    let mut holder = open(&client, endless()).await;
    first_delta(&mut holder).await;
    let queued = open(&client, request("Hello", 20)).await;

    server.terminate();
    server.wait_for_log("draining");
    assert_eq!(states(&server).await, (proto::State::Draining, ServingStatus::NotServing));
    assert_refused(generate(&client, request("Hello", 1)).await, Code::Unavailable, &["shutting"]);
    drop(holder);
    assert_eq!(Answer::read(queued).await.unwrap().bits(), expected.bits());
    assert_eq!(server.exit_status().await.code(), Some(0));
}

#[tokio::test]
async fn what_outlasts_the_drain_fails_with_a_status() {
    let folder = long_model();
    let mut server = Server::start(arg(folder.path()), &["--threads", "1", "--drain-seconds", "0"]);
    let mut running = open(&server.client().await, endless()).await;
    server.terminate();
    let status = failure_of(&mut running).await;
    assert_refused(Err::<(), _>(status), Code::Unavailable, &["stopped"]);
    assert_eq!(server.exit_status().await.code(), Some(0));
}

#[tokio::test]
async fn a_second_signal_stops_at_once() {
    let folder = long_model();
    let args = ["--threads", "1", "--drain-seconds", "600"];
    let mut server = Server::start(arg(folder.path()), &args);
    let _running = open(&server.client().await, endless()).await;
    server.terminate();
    server.wait_for_log("draining");
    server.terminate();
    assert_eq!(server.exit_status().await.code(), Some(1));
}

#[tokio::test]
async fn a_model_cut_short_fails_its_requests_and_turns_health_unhealthy() {
    let folder = random_model(96 * MIB);
    let mut server = Server::start(arg(folder.path()), &["--threads", "1", "--memory", "96MiB"]);
    let client = server.client().await;
    let mut running = open(&client, request("A", 1000)).await;
    first_delta(&mut running).await;
    let weights = File::options().write(true).open(folder.path().join("model.safetensors"));
    weights.unwrap().set_len(MIB).unwrap();

    let status = failure_of(&mut running).await;
    assert_refused(Err::<(), _>(status), Code::Unavailable, &["model.safetensors", "truncated"]);
    assert_eq!(states(&server).await, (proto::State::Unhealthy, ServingStatus::NotServing));
    assert!(health(&client).await.fault.contains("model.safetensors"));
    assert!(generate(&client, request("A", 1)).await.is_err());
    server.stop().await;
}
