//! `queuellm status`, and what the server calls its model.

use std::fs;

use super::*;
use crate::support::http::post;
use crate::support::server::{generate, health};

#[tokio::test(flavor = "multi_thread")]
async fn status_shows_the_work_and_why_the_queue_waits() {
    let model = long_model();
    let (server, _) =
        start(Server::command(arg(model.path()), &["--max-batch=1", "--memory=1GiB"]));
    let fresh = text(&server, &["status"]);
    assert_has(&fresh, &["is ready", "0 running, 0 queued", "in use of 1GiB"]);
    assert!(!fresh.contains("limit") && !fresh.contains("NaN"), "{fresh}");

    let mut client = server.client().await;
    let answer = generate(&client, request("Once upon a time", 5)).await.unwrap();
    let activity = &object(&server, &["status"])["activity"];
    assert_eq!(
        [&activity["prompt_tokens"], &activity["output_tokens"]],
        [answer.finished.prompt_tokens, 5]
    );
    assert!(activity["output_tokens_per_second"].as_f64().unwrap() > 0.0);

    let _calls = [client.generate(endless("a")).await, client.generate(endless("b")).await];
    let is_full = |now: &Value| now["activity"]["queue_limit"] == "QUEUE_LIMIT_MAX_BATCH";
    eventually("one waits", async || Some(object(&server, &["status"])).filter(is_full)).await;
    assert_has(
        &text(&server, &["status"]),
        &["1 running, 1 queued (the next has waited", "--max-batch", "tokens a second"],
    );

    // An operator can still see and end the requests that a drain waits for.
    server.terminate();
    let draining = async || {
        Some(command(&server, &["status"]).output().unwrap()).filter(|it| !it.status.success())
    };
    let output = eventually("it drains", draining).await;
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&output.stdout), &["is draining"]);
    assert_has(&text(&server, &["requests", "cancel", "b"]), &["cancelled after 0 tokens"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_disk_is_named_as_the_limit() {
    let (server, _) = start(Server::command(&model("llama"), &["--max-read-rate=40kB/s"]));
    let mut client = server.client().await;
    let _call = client.generate(request("a", 1)).await.unwrap();
    let limit =
        async || Some(health(&client).await.activity?.speed_limit()).filter(|it| *it as i32 > 0);
    assert_eq!(eventually("a layer has run", limit).await, proto::SpeedLimit::Disk);
    assert_has(&text(&server, &["status"]), &["limit     the disk", "--memory"]);
}

#[test]
fn the_servers_own_settings_find_it_and_mistakes_are_named() {
    let folder = temp_dir();
    let (socket, config) = (tempfile::tempdir().unwrap(), folder.path().join("queuellm.toml"));
    let listen = format!("unix:{}/q.sock", arg(socket.path()));
    fs::write(folder.path().join("token"), "sesame\n").unwrap();
    fs::write(&config, format!("[server]\nlisten = {listen:?}\ntoken_file = \"token\"\n")).unwrap();
    let (server, http) =
        start(Server::command(&model("llama"), &["--config", arg(&config), "--listen", &listen]));
    let found = queuellm().args(["status", "--config", arg(&config)]).output().unwrap();
    assert_has(&stdout_of(&found), &[&format!("{listen} is ready")]);
    assert_has(&refusal(&mut command(&server, &["status"])), &["needs its token", "--token-file"]);
    let wrong = refusal(command(&server, &["requests"]).env("QUEUELLM_SERVER_TOKEN", "barley"));
    assert_has(&wrong, &["the bearer token is wrong"]);

    let failure = |address: &str| {
        let output = queuellm().args(["status", "--server", address]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        stderr_of(&output)
    };
    assert_has(&failure(&http), &["not its HTTP address"]);
    drop(server);
    assert_has(&failure(&listen), &["no server answers", "--server"]);
}

#[test]
fn replies_name_the_model_without_its_path_and_requests_may_use_either() {
    for (file, name) in [("llama", "llama"), ("mistral.gguf", "mistral")] {
        let path = model(file);
        let (_server, address) = start(Server::command(&path, &[]));
        assert_eq!(
            http::request(&address, "GET /v1/models", &[], b"").json(200)["data"][0]["id"],
            name
        );
        let ask = |model: &str| {
            post(&address, COMPLETIONS, &json!({"model": model, "prompt": "a", "max_tokens": 1}))
        };
        for asked in [&path, file, name] {
            assert_eq!(ask(asked).json(200)["model"], name);
        }
        assert!(!ask("other").json(404).to_string().contains("fixtures"));
    }
}
