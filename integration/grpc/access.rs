//! The bearer token, the Unix socket and the limit on connections.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;

use super::*;
use crate::support::arg;
use crate::support::server::generate;

#[tokio::test]
async fn a_token_guards_all_but_the_standard_health_check() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}open-sesame\r\n").unwrap();
    let server = llama_server(&["--token-file", arg(file.path()), "--log-level", "trace"]);
    let mut client = server.client().await;
    let authorised_by = |header: &str| {
        let mut request = tonic::Request::new(request("Hello", 1));
        request.metadata_mut().insert("authorization", header.parse().unwrap());
        request
    };
    for header in ["Bearer open-sesame", "bearer open-sesame"] {
        generate(&client, authorised_by(header)).await.unwrap();
    }
    for header in ["", "Bearer ", "Bearer open", "Bearer open-sesame2", "Basic open-sesame"] {
        assert_refused(generate(&client, authorised_by(header)).await, Code::Unauthenticated, &[]);
    }
    assert_refused(
        client.health(proto::HealthRequest {}).await,
        Code::Unauthenticated,
        &["Bearer"],
    );
    assert_refused(load_gbnf(&client, "", "root ::= \"a\"").await, Code::Unauthenticated, &[]);
    let mut reflection = ServerReflectionClient::new(server.channel().await);
    let asking = tokio_stream::once(ServerReflectionRequest::default());
    assert_refused(reflection.server_reflection_info(asking).await, Code::Unauthenticated, &[]);

    HealthClient::new(server.channel().await).check(HealthCheckRequest::default()).await.unwrap();
    assert!(!server.log().contains("sesame"));
}

#[tokio::test]
async fn a_unix_socket_is_private_and_takes_over_only_from_the_dead() {
    // The system's folder, since the path of a socket has to be short.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("q.sock");
    let args = ["--listen", &format!("unix:{}", arg(&path))];
    let refused_for = async |cause: &str| {
        let mut server = Server::spawn(Server::command(&model("llama"), &args));
        assert_eq!(server.exit_status().await.code(), Some(2));
        assert!(server.log().contains(cause));
    };

    fs::write(&path, "precious").unwrap();
    refused_for("not a socket").await;
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    fs::remove_file(&path).unwrap();

    let killed = llama_server(&args);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    refused_for("another server").await;
    generate(&killed.client().await, request("Hello", 1)).await.unwrap();
    drop(killed);
    assert!(path.exists());

    let mut successor = llama_server(&args);
    generate(&successor.client().await, request("Hello", 1)).await.unwrap();
    successor.stop().await;
    assert!(!path.exists());
}

#[tokio::test]
async fn connections_beyond_the_limit_are_told_why_until_one_leaves() {
    let mut command = Server::command(&model("llama"), &[]);
    command.env("QUEUELLM_SERVER_MAX_CONNECTIONS", "1");
    let server = Server::start_command(command);
    let list = async || server.client().await.list_grammars(proto::ListGrammarsRequest {}).await;
    let is_served = async || list().await.ok();
    let first = server.client().await;
    health(&first).await;
    assert_refused(list().await, Code::ResourceExhausted, &["server.max_connections is 1"]);
    assert_eq!(health(&server.client().await).await.state(), proto::State::Ready);
    drop(first);
    eventually("a new connection is served", is_served).await;
    let is_logged = async || server.log().contains("server.max_connections is 1").then_some(());
    eventually("the refusal is logged", is_logged).await;
}
