//! A slow request outlives its client's read timeout, and a late failure still has a status.

use std::io::{ErrorKind, Read, Write};

use super::tools::Nginx;
use super::*;
use crate::support::{arg, long_model};

const START: &str = "POST /v1/completions";
const SHORT: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

fn send_as(address: &str, agent: &str, body: &str) -> TcpStream {
    send(address, START, &[&format!("user-agent: {agent}")], body.as_bytes())
}

/// As an unknown client of HTTP/1.0, which returns once the status has come.
fn begin_http_10(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "{START} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{SHORT}", SHORT.len()).unwrap();
    let mut start = [0; 12];
    socket.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"HTTP/1.0 200");
    socket
}

fn final_reply(reply: Reply) -> Reply {
    if reply.status < 200 { final_reply(reply.next()) } else { reply }
}

#[tokio::test]
async fn interim_responses_lead_to_the_answer_or_to_a_failing_status() {
    let folder = long_model();
    for fails in [false, true] {
        let command = Server::command(arg(folder.path()), &["--drain-seconds=0"]);
        let (server, address, holder) = occupied(command).await;
        let stream = SHORT.replace('}', r#", "stream": true}"#);
        let asks = [("curl/8.0", SHORT), ("node", SHORT), ("OpenAI/Python 2.0", &stream)];
        let sockets = asks.map(|(agent, body)| send_as(&address, agent, body));
        let mut old = begin_http_10(&address);
        let replies = sockets.map(Reply::read);
        assert_eq!(replies.each_ref().map(|reply| reply.status), [100, 102, 100]);

        if fails {
            server.terminate()
        } else {
            drop(holder)
        }
        let [curl, node, stream] = replies.map(final_reply);
        let mut text = Vec::new();
        let ending = old.read_to_end(&mut text).map(drop).map_err(|error| error.kind());
        let text = String::from_utf8(text).unwrap();
        if fails {
            assert!(curl.retry_after() >= 5);
            for reply in [curl, node, stream] {
                assert_error(reply, 503, "unavailable", "stopped");
            }
            assert!(
                ending == Err(ErrorKind::ConnectionReset) && text.contains("stopped"),
                "{text}"
            );
        } else {
            let choices = curl.json(200)["choices"].clone();
            assert_eq!(node.json(200)["choices"], choices);
            assert_eq!(stream.events()[0]["choices"][0]["text"], choices[0]["text"]);
            assert!(ending.is_ok() && text.contains("choices"), "{text}");
        }
    }
}

#[tokio::test]
#[ignore = "needs python3 with openai, curl and nginx"]
async fn real_clients_outlive_their_timeouts_and_learn_of_a_late_failure_through_nginx_too() {
    let folder = long_model();
    let command = Server::command(arg(folder.path()), &["--drain-seconds=0"]);
    let (server, address, _holder) = occupied(command).await;
    let (_nginx, _, proxy) =
        Nginx::start([&server.address, &server.address, &address, &address]).await;
    let args = ["integration/http/late_failure.py", "14", &address, &proxy];
    let mut clients = Command::new("python3").args(args).spawn().unwrap();
    until_requests(&server, 1, 10).await;
    // Three interim responses take longer than the clients' read timeout.
    assert_eq!(Reply::read(send_as(&address, "curl/8.0", SHORT)).next().next().status, 100);
    server.terminate();
    assert!(clients.wait().unwrap().success());
}
