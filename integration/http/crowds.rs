//! Requests wait while memory and open files allow, and the rest are told why not.

use super::*;
use crate::support::process::{allow_many_files, limit_open_files};
use crate::support::server::proto;
use crate::support::{arg, long_model, peak_rss};

#[tokio::test]
#[ignore = "needs python3 with openai and grpcio-tools"]
async fn five_hundred_calls_at_once_from_each_default_client_are_all_answered() {
    allow_many_files();
    let folder = long_model();
    let command = Server::command(arg(folder.path()), &["--memory=384MiB"]);
    let (server, address, holder) = occupied(command).await;
    let args = ["integration/http/crowd.py", &address, &server.address, "500"];
    let mut clients = Command::new("python3").args(args).spawn().unwrap();
    until_requests(&server, 1, 1000).await;
    drop(holder);
    assert!(clients.wait().unwrap().success());
    assert!(peak_rss(server.pid()).unwrap() <= 384 << 20);
}

/// Sends requests that cannot begin until each is queued or refused. Returns how many were answered,
/// and the others' messages.
async fn flood(command: Command, count: usize) -> (Server, usize, String) {
    allow_many_files();
    let (server, address, holder) = occupied(command).await;
    let body = json!({"prompt": "a", "max_tokens": 1}).to_string();
    let open = |_| send(&address, "POST /v1/completions", &[], body.as_bytes());
    let sockets = Vec::from_iter((0..count).map(open));
    let replies = Vec::from_iter(sockets.into_iter().map(Reply::read));
    assert_eq!(request(&address, "GET /health", &[], b"").json(200)["state"], "STATE_READY");
    assert_eq!(health(&server.client().await).await.state(), proto::State::Ready);
    drop(holder);
    let (mut answered, mut refusals) = (0, String::new());
    for reply in replies {
        if reply.status == 200 {
            assert_eq!(reply.json(200)["usage"]["completion_tokens"], 1);
            answered += 1;
        } else {
            assert!((5..=60).contains(&reply.retry_after()));
            refusals += reply.json(429)["error"]["message"].as_str().unwrap();
        }
    }
    (server, answered, refusals)
}

#[tokio::test]
async fn a_flood_beyond_the_budget_is_told_to_come_again() {
    let folder = long_model();
    let command = Server::command(arg(folder.path()), &["--memory=192MiB"]);
    let (server, answered, refusals) = flood(command, 2000).await;
    assert!(answered > 400 && refusals.contains("the queue is full"), "{answered} {refusals}");
    assert!(peak_rss(server.pid()).unwrap() <= 192 << 20);
}

#[tokio::test]
async fn a_flood_beyond_the_open_files_is_told_why() {
    let folder = long_model();
    let mut command = Server::command(arg(folder.path()), &[]);
    limit_open_files(&mut command, 200);
    let (server, answered, refusals) = flood(command, 400).await;
    assert!(
        answered > 100 && refusals.contains("the limit on open files"),
        "{answered} {refusals}"
    );
    assert!(!server.log().contains("Too many open files"));
}
