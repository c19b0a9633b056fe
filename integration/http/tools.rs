//! The official client, and nginx in front of two replicas.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use tonic::Code;

use super::*;
use crate::support::server::{Client, constrain, eventually, generate, health, proto};
use crate::support::{arg, server, succeeds, temp_dir};

#[test]
#[ignore = "needs python3 with openai"]
fn the_official_client_works_errors_included() {
    let mut command =
        Server::command(&model("llama"), &["--http=127.0.0.1:0", "--model-name=a/tiny"]);
    command.env("QUEUELLM_TOKEN", "secret");
    let mut server = Server::start_command(command);
    let url = format!("http://{}/v1", server.http_address());
    succeeds(Command::new("python3").args(["integration/http/official_client.py", &url, "secret"]));
}

pub struct Nginx {
    child: Child,
    _folder: tempfile::TempDir,
}

impl Nginx {
    /// Takes two replicas' gRPC addresses and then their HTTP ones, and returns its own of each.
    pub async fn start(upstreams: [&String; 4]) -> (Self, String, String) {
        let (grpc, http, folder) = (free_address(), free_address(), temp_dir());

        // The shipped file, on free ports and with nothing written outside the scratch folder.
        let mut config = fs::read_to_string("config/nginx.conf").unwrap();
        let ports = ["50050;", "8000;", "50051 max", "50052 max", "8001 max", "8002 max"];
        let addresses = [&grpc, &http].into_iter().chain(upstreams);
        for (shipped, address) in ports.into_iter().zip(addresses) {
            let rest = shipped.trim_start_matches(char::is_numeric);
            config = config.replace(&format!("127.0.0.1:{shipped}"), &format!("{address}{rest}"));
        }
        let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let paths = String::from_iter(kinds.map(|kind| format!("{kind}_temp_path {kind};")));
        let path = folder.path().join("nginx.conf");
        fs::write(&path, config.replace("\nhttp {", &format!("\nhttp {{ access_log off; {paths}")))
            .unwrap();
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-p", arg(folder.path()), "-c", arg(&path), "-g"]);
        // Only root heeds `user`, and not every system has the default group.
        command.arg(
        "daemon off; master_process off; user nobody daemon; pid nginx.pid; error_log stderr crit;",
    );
        let mut nginx = Self { child: command.spawn().expect("nginx is on PATH"), _folder: folder };
        eventually("nginx listens", async || {
            assert_eq!(nginx.child.try_wait().unwrap(), None);
            TcpStream::connect(&http).ok()
        })
        .await;
        (nginx, grpc, http)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn nginx_spreads_both_doors_over_two_replicas_and_survives_one() {
    let replica = || http_server(&model("llama"), &["--preload-grammar=terms=config/terms.gbnf"]);
    let ((first, first_http), (second, second_http)) = (replica(), replica());
    let upstreams = [&first.address, &second.address, &first_http, &second_http];
    let (_nginx, grpc, http) = Nginx::start(upstreams).await;

    let proxied = Client::connect(format!("http://{grpc}")).await.unwrap();
    let body = chat("Hello", json!({"grammar_name": "terms", "temperature": 0, "max_tokens": 12}));
    let request = Some(proto::GenerateRequest { ignore_eos: false, ..server::chat("Hello", 12) });
    let request = proto::ConstrainRequest { request, ..Default::default() };
    let by_http = async || {
        let answer = post(&http, CHAT, &body).json(200);
        answer["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
    };
    let by_grpc = async || constrain(&proxied, request.clone()).await.unwrap().text;
    let passes = async || {
        [health(&first.client().await).await.passes, health(&second.client().await).await.passes]
    };

    let expected = by_http().await;
    for over_http in [true, false] {
        let before = passes().await;
        for _ in 0..4 {
            assert_eq!(if over_http { by_http().await } else { by_grpc().await }, expected);
        }
        let after = passes().await;
        assert!(after[0] > before[0] && after[1] > before[1], "{before:?} and then {after:?}");
    }
    let chunks = post(&http, CHAT, &with(body.clone(), json!({"stream": true}))).events();
    let texts = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str());
    assert_eq!(String::from_iter(texts), expected);
    let bad = proto::GenerateRequest { max_tokens: Some(9999), ..server::request("a", 1) };
    assert_eq!(generate(&proxied, bad).await.unwrap_err().code(), Code::InvalidArgument);
    let change =
        proxied.clone().load_grammar(proto::LoadGrammarRequest::default()).await.unwrap_err();
    assert!(
        change.code() == Code::FailedPrecondition && change.message().contains("preloaded"),
        "{change}"
    );

    assert!(post(&http, "/v1/batches", &json!({})).json(400).to_string().contains("one replica"));

    drop(first);
    for _ in 0..3 {
        assert_eq!([by_http().await, by_grpc().await], [expected.as_str(); 2]);
    }
}
