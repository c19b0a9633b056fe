//! Many callers at once: the server stays healthy, and within its budget.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::*;
use crate::support::peak_rss;
use crate::support::server::generate;

const BUDGET: u64 = 256 * MIB;

fn small_server() -> Server {
    llama_server(&["--memory", "256MiB"])
}

fn assert_peak_within_budget(server: &Server) {
    let peak = peak_rss(server.pid()).unwrap();
    assert!(peak <= BUDGET, "the peak was {} MiB", peak / MIB);
}

#[tokio::test]
async fn two_hundred_clients_are_all_served() {
    let server = small_server();
    let expected = generate(&server.client().await, request("Hello", 4)).await.unwrap().bits();
    let mut clients = Vec::new();
    for _ in 0..200 {
        clients.push(server.client().await);
    }
    let call = async |client: Client| (generate(&client, request("Hello", 4)).await, client);
    for (answer, _) in clients.into_iter().map(call).collect::<JoinSet<_>>().join_all().await {
        assert_eq!(answer.unwrap().bits(), expected);
    }
    assert_peak_within_budget(&server);
}

/// One client, whose behaviour and timing follow from its number.
async fn misbehave(server: &Server, number: u64) -> impl Future<Output = ()> + use<> {
    let random = (number + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    let pause = Duration::from_millis(random / 8 % 700);
    let (address, mut client) = (server.address.clone(), server.stalling_client().await);
    let mut long = proto::GenerateRequest { top_logprobs: 5, ..request("Hello", 500) };
    async move {
        match random % 5 {
            // Connects, and never gets to the end of the handshake.
            0 => {
                let mut socket = TcpStream::connect(address).await.unwrap();
                socket.write_all(b"PRI * HTTP/2.0\r\n").await.unwrap();
                tokio::time::sleep(pause).await;
            }
            // Stops reading, and then leaves.
            1 => {
                let _stream = open(&client, long).await;
                tokio::time::sleep(pause).await;
            }
            // Cancels in the middle of the answer or the queue.
            2 => drop(tokio::time::timeout(pause, generate(&client, long)).await),
            // Cancels in the middle of its upload.
            3 => {
                long.prompt = Some("x".repeat(3 * MIB as usize));
                drop(tokio::time::timeout(pause / 20, generate(&client, long)).await);
            }
            // Sets a deadline that it cannot meet.
            _ => {
                let mut request = tonic::Request::new(long);
                request.set_timeout(pause);
                let _stream = client.generate(request).await;
                tokio::time::sleep(2 * pause).await;
            }
        }
    }
}

#[tokio::test]
async fn clients_that_stall_and_cancel_leave_nothing_behind() {
    let server = small_server();
    let client = server.client().await;
    let expected = generate(&client, request("Hello", 8)).await.unwrap().bits();
    let (before, descriptors) = (until_idle(&client).await, server.descriptors());

    let mut crowd = JoinSet::new();
    for number in 0..200 {
        crowd.spawn(misbehave(&server, number).await);
    }
    crowd.join_all().await;

    eventually("memory and descriptors are back", async || {
        let now = until_idle(&client).await;
        let back = server.descriptors() <= descriptors
            && now.memory_reserved_bytes <= before.memory_reserved_bytes
            && now.memory_resident_bytes <= before.memory_resident_bytes + 8 * MIB;
        back.then_some(())
    })
    .await;
    assert_eq!(health(&client).await.state(), proto::State::Ready);
    assert_eq!(generate(&client, request("Hello", 8)).await.unwrap().bits(), expected);
    assert_peak_within_budget(&server);
}

#[tokio::test]
async fn large_messages_and_grammars_stay_within_the_budget() {
    let server = small_server();
    let (terms, good) = (term_list(20_000), request("Hello", 1));
    let mut flood = JoinSet::new();
    for number in 0..48 {
        let (client, terms, good) = (server.client().await, terms.clone(), good.clone());
        flood.spawn(async move {
            let large = match number % 6 {
                0 => return load_gbnf(&client, &format!("{number}"), &terms).await.map(drop),
                1 | 2 => request(&"x".repeat(15 * MIB as usize), 1),
                // Within the limit on a prompt's bytes, so it is tokenized before it is refused.
                3 => request(&"a b ".repeat(50_000), 1),
                // These two are far larger when decoded than on the wire.
                4 => proto::GenerateRequest { stop: vec![String::new(); 1 << 20], ..good },
                _ => proto::GenerateRequest { token_ids: vec![1; 4 << 20], ..good },
            };
            generate(&client, large).await.map(drop)
        });
    }
    for status in flood.join_all().await.into_iter().filter_map(Result::err) {
        assert!(
            matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted),
            "{status}"
        );
    }
    let client = server.client().await;
    generate(&client, good).await.unwrap();
    load_gbnf(&client, "", &terms).await.unwrap();
    assert_peak_within_budget(&server);
}

#[tokio::test]
async fn thousands_of_calls_on_one_connection_all_wait_and_are_answered() {
    const CALLS: u32 = 3000;
    let folder = long_model();
    let args = ["--threads=1", "--max-batch=1", "--memory=1GiB", "--no-speculation"];
    let server = Server::start(crate::support::arg(folder.path()), &args);
    let (client, watcher) = (server.client().await, server.client().await);
    let expected = generate(&client, request("a", 1)).await.unwrap().bits();
    let mut holder = open(&watcher, endless()).await;
    first_delta(&mut holder).await;
    let call = async |client: Client| generate(&client, request("a", 1)).await.unwrap().bits();
    let mut calls: JoinSet<_> = (0..CALLS).map(|_| call(client.clone())).collect();
    let all_wait = async || (health(&watcher).await.queue_depth == CALLS).then_some(());
    tokio::select! {
        () = eventually("all wait", all_wait) => {}
        early = calls.join_next() => panic!("one did not wait: {early:?}"),
    }
    drop(holder);
    assert!(calls.join_all().await.iter().all(|answer| *answer == expected));
    assert!(peak_rss(server.pid()).unwrap() <= 1024 * MIB);
}
