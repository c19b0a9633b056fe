//! Who waits, who goes first, and how a request leaves early.

use std::time::Duration;

use tokio_stream::{StreamExt, StreamMap};
use tonic::Code;

use super::*;
use crate::support::server::generate;
use crate::support::{arg, random_model};

/// A server with one place in a pass, and the request that holds it.
async fn occupied(args: &[&str]) -> (Server, Stream, TempDir) {
    let folder = long_model();
    let args = [&["--threads", "1", "--max-batch", "1"], args].concat();
    let server = Server::start(arg(folder.path()), &args);
    let mut holder = open(&server.client().await, endless()).await;
    first_delta(&mut holder).await;
    (server, holder, folder)
}

/// The order in which endless requests get the one place, each being cancelled when it does.
async fn order_of_service(mut waiting: StreamMap<&'static str, Stream>) -> Vec<&'static str> {
    let mut order = Vec::new();
    while let Some((name, response)) = waiting.next().await {
        if let Some(Event::Delta(_)) = response.unwrap().event {
            waiting.remove(name);
            order.push(name);
        }
    }
    order
}

#[tokio::test]
async fn a_full_queue_refuses_its_flooder_and_makes_room_for_another_caller() {
    let (server, _holder, _folder) = occupied(&["--queue-depth", "2"]).await;
    let flooder = server.client().await;
    let (_first, mut second) = (open(&flooder, endless()).await, open(&flooder, endless()).await);
    assert_refused(generate(&flooder, endless()).await, Code::ResourceExhausted, &["queue"]);

    next_event(&mut second).await.unwrap();
    let Some(Event::Progress(progress)) = next_event(&mut second).await.unwrap() else {
        panic!("a request that waits gets progress events");
    };
    assert_eq!((progress.phase(), progress.queue_position), (proto::Phase::Queued, 2));
    let now = health(&flooder).await;
    assert_eq!((now.queue_depth, now.running_requests), (2, 1));

    let _other = open(&server.client().await, endless()).await;
    assert_eq!(failure_of(&mut second).await.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn a_flood_does_not_shut_out_another_connection_or_named_caller() {
    let (server, holder, _folder) = occupied(&[]).await;
    let flooder = server.client().await;
    let mut waiting = StreamMap::new();
    for name in ["flood 1", "flood 2", "flood 3", "flood 4"] {
        waiting.insert(name, open(&flooder, endless()).await);
    }
    waiting.insert("connection", open(&server.client().await, endless()).await);
    let named = proto::GenerateRequest { caller: "named".into(), ..endless() };
    waiting.insert("named", open(&flooder, named).await);
    drop(holder);
    let order = order_of_service(waiting).await;
    assert_eq!(order[3..], ["flood 2", "flood 3", "flood 4"], "{order:?}");
}

#[tokio::test]
async fn higher_priority_goes_first() {
    let (server, holder, _folder) = occupied(&[]).await;
    let client = server.client().await;
    let mut waiting = StreamMap::new();
    for (name, priority) in [("low", -1), ("usual", 0), ("high", 2), ("usual, later", 0)] {
        waiting.insert(name, open(&client, proto::GenerateRequest { priority, ..endless() }).await);
    }
    drop(holder);
    assert_eq!(order_of_service(waiting).await, ["high", "usual", "usual, later", "low"]);
}

fn with_deadline(request: proto::GenerateRequest) -> tonic::Request<proto::GenerateRequest> {
    let mut request = tonic::Request::new(request);
    request.set_timeout(Duration::from_secs(3));
    request
}

#[tokio::test]
async fn cancellation_and_deadlines_free_a_request_while_weights_stream() {
    let folder = random_model(96 * MIB);
    let args = ["--threads", "1", "--memory", "96MiB", "--max-read-rate", "100MB/s"];
    let server = Server::start(arg(folder.path()), &args);
    let mut client = server.client().await;
    let reserved = health(&client).await.memory_reserved_bytes;

    let mut cancelled = open(&client, request("A", 200)).await;
    first_delta(&mut cancelled).await;
    let during = health(&client).await;
    assert_eq!((during.state(), during.running_requests), (proto::State::Ready, 1));
    assert!(during.pinned_bytes < during.weight_bytes && during.read_bytes_per_second > 0.0);
    assert!(during.seconds_since_last_layer.is_some());
    drop(cancelled);
    let passes = until_idle(&client).await.passes;
    assert!(passes < 100, "it went on for {passes} passes");

    let mut late = client.generate(with_deadline(request("A", 200))).await.unwrap().into_inner();
    assert_eq!(failure_of(&mut late).await.code(), Code::DeadlineExceeded);
    eventually("its memory is back", async || {
        (until_idle(&client).await.memory_reserved_bytes <= reserved).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_up_nobody_and_its_deadline_still_frees_it() {
    let folder = long_model();
    let server = Server::start(arg(folder.path()), &["--threads", "1"]);
    let (client, mut stalling) = (server.client().await, server.stalling_client().await);
    let _stalled = open(&stalling, endless()).await;
    let mut late = stalling.generate(with_deadline(endless())).await.unwrap().into_inner();

    assert_eq!(generate(&client, request("Hello", 32)).await.unwrap().token_ids.len(), 32);
    let one_is_left = async || (health(&client).await.running_requests == 1).then_some(());
    eventually("the late request is freed", one_is_left).await;
    assert_eq!(failure_of(&mut late).await.code(), Code::DeadlineExceeded);
}
