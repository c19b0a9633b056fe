//! `/v1/files`, and the rules that every route shares.

use std::io::Write;

use super::*;
use crate::support::{arg, peak_rss, temp_dir};

const FORM: &str = "content-type: multipart/form-data; boundary=edge";

fn form(fields: &[(&str, &str)], content: &[u8]) -> Vec<u8> {
    let part = |name: &str| format!("--edge\r\ncontent-disposition: form-data; name=\"{name}\"");
    let texts = fields.iter().map(|(name, text)| format!("{}\r\n\r\n{text}\r\n", part(name)));
    let head =
        format!("{}{}; filename=\"../in.jsonl\"\r\n\r\n", String::from_iter(texts), part("file"));
    [head.as_bytes(), content, b"\r\n--edge--\r\n"].concat()
}

pub fn upload(address: &str, content: &[u8]) -> Reply {
    request(address, "POST /v1/files", &[FORM], &form(&[("purpose", "batch")], content))
}

pub fn get(address: &str, path: &str) -> Reply {
    request(address, &format!("GET {path}"), &[], b"")
}

pub fn id_of(object: &Value) -> &str {
    object["id"].as_str().unwrap()
}

fn stored(server: &Server) -> usize {
    let entries = std::fs::read_dir(server.state_dir().join("files")).unwrap();
    entries.filter(|it| it.as_ref().unwrap().file_name() != "lock").count()
}

#[test]
fn every_route_needs_the_token_and_every_body_has_the_limit() {
    let folder = temp_dir();
    let token = folder.path().join("token");
    std::fs::write(&token, "secret\n").unwrap();
    let (_locked, locked) = http_server(&model("llama"), &["--token-file", arg(&token)]);
    let (_open, open) = http_server(&model("llama"), &["--memory=128MiB"]);
    let with_json = [
        "POST /v1/batches",
        "POST /v1/responses",
        "POST /v1/responses/input_tokens",
        "POST /v1/messages",
        "POST /v1/messages/count_tokens",
        "POST /tokenize",
        "POST /detokenize",
    ];
    let others = [
        "POST /v1/files",
        "GET /v1/files",
        "GET /v1/files/a",
        "DELETE /v1/files/a",
        "GET /v1/files/a/content",
        "GET /v1/batches",
        "GET /v1/batches/a",
        "POST /v1/batches/a/cancel",
    ];
    for start in with_json.into_iter().chain(others) {
        let status = |address, headers: &[&str]| request(address, start, headers, b"").status;
        assert_eq!(status(&locked, &[]), 401, "{start}");
        assert_eq!(status(&locked, &["authorization: Bearer wrong"]), 401, "{start}");
        assert_eq!(
            status(&locked, &["authorization: Bearer secret"]),
            status(&open, &[]),
            "{start}"
        );
        assert_eq!(status(&locked, &["x-api-key: wrong"]), 401, "{start}");
        assert_eq!(status(&locked, &["x-api-key: secret"]), status(&open, &[]), "{start}");
        assert_eq!(status(&open, &["origin: https://page.test"]), 403, "{start}");
    }
    let spaces = vec![b' '; 15 << 20];
    for start in with_json {
        let announced = ["content-length: 17000000", "expect: 100-continue"];
        assert!(
            request(&open, start, &announced, b"").text().contains("max_message_mib"),
            "{start}"
        );
        let reply = request(&open, start, &[], &spaces);
        assert!(
            reply.status == 413 && reply.text().contains("beyond the memory budget"),
            "{start}"
        );
    }
    let reply = request(&open, "PUT /v1/files/a", &[], b"");
    assert!(reply.head.contains("allow: get, delete\r\n"), "{}", reply.head);
}

#[test]
fn files_are_kept_listed_in_pages_and_deleted() {
    let (server, address) = http_server(&model("llama"), &[]);
    let contents = ["", "a\r\n--edg\r\n", "🦀"];
    let files = contents.map(|content| upload(&address, content.as_bytes()).json(200));
    for (file, content) in files.iter().zip(contents) {
        assert_eq!(
            (&file["bytes"], &file["filename"]),
            (&json!(content.len()), &json!("../in.jsonl"))
        );
        assert_eq!(get(&address, &format!("/v1/files/{}", id_of(file))).json(200), *file);
        assert_eq!(get(&address, &format!("/v1/files/{}/content", id_of(file))).text(), content);
    }
    let page = |query: &str| {
        let page = get(&address, &format!("/v1/files?{query}")).json(200);
        (page["data"].clone(), page["has_more"] == true)
    };
    assert_eq!(page("limit=2"), (json!([files[2], files[1]]), true));
    assert_eq!(page(&format!("limit=2&after={}", id_of(&files[1]))), (json!([files[0]]), false));
    assert_eq!(page("order=asc"), (json!(files), false));
    assert_eq!(page("purpose=batch_output"), (json!([]), false));
    assert_error(get(&address, "/v1/files?limit=0"), 400, "invalid_value", "limit");
    assert_error(get(&address, "/v1/files/..%2Flock/content"), 404, "not_found", "no file");

    let delete = |file| request(&address, &format!("DELETE /v1/files/{}", id_of(file)), &[], b"");
    assert_eq!(delete(&files[0]).json(200)["deleted"], true);
    assert_error(delete(&files[0]), 404, "not_found", "no file");
    assert_eq!(stored(&server), 4);

    let path = |file| server.state_dir().join(format!("files/{}.json", id_of(file)));
    let newer = with(files[1].clone(), json!({"queuellm": {"version": 2}}));
    std::fs::write(path(&files[1]), newer.to_string()).unwrap();
    std::fs::write(path(&files[2]), with(files[2].clone(), json!({"expires_at": 1})).to_string())
        .unwrap();
    assert_error(delete(&files[1]), 400, "invalid_value", "has version 2");
    assert_eq!(page(""), (json!([]), false));
}

#[tokio::test]
async fn uploads_meet_their_limits_and_a_refused_one_leaves_nothing() {
    let mut command = Server::command(&model("llama"), &["--http=127.0.0.1:0"]);
    command.env("QUEUELLM_MAX_FILE_MIB", "2").env("QUEUELLM_FILE_QUOTA_MIB", "3");
    let mut server = Server::start_command(command);
    let address = server.http_address();
    let send_form = |body: &[u8]| request(&address, "POST /v1/files", &[FORM], body);
    let whole = form(&[], b"text");
    for (body, code, words) in [
        (form(&[("purpose", "fine-tune")], b""), "unsupported_parameter", r#"only as "batch""#),
        (form(&[("file", "")], b""), "invalid_value", "file is repeated"),
        (form(&[("expires_after[seconds]", "x")], b""), "invalid_value", "whole number"),
        (whole[..whole.len() - 12].to_vec(), "invalid_value", "incomplete"),
        (vec![b'x'; 1 << 20], "invalid_value", "never came"),
        (b"--edge--\r\n".to_vec(), "missing_required_parameter", "file is missing"),
    ] {
        assert_error(send_form(&body), 400, code, words);
    }
    assert_error(post(&address, "/v1/files", &json!({})), 400, "invalid_value", "multipart");
    for excess in [1, 1 << 20] {
        let reply = upload(&address, &vec![b'x'; (2 << 20) + excess]);
        assert_error(reply, 413, "request_too_large", "2MiB (server.max_file_mib)");
    }
    assert_eq!(stored(&server), 0);

    // An upload that is under way holds its share of the quota.
    let large = vec![b'x'; 2 << 20];
    let mut stalled = send(&address, "POST /v1/files", &[FORM, "content-length: 2000000"], b"");
    stalled.write_all(&whole[..20]).unwrap();
    let size =
        |entry: std::io::Result<std::fs::DirEntry>| entry.ok()?.metadata().ok().map(|it| it.len());
    let sizes = || std::fs::read_dir(server.state_dir().join("files")).unwrap().filter_map(size);
    eventually("the upload begins", async || sizes().find(|&size| size == 2_000_000)).await;
    assert_error(upload(&address, &large), 413, "quota_exceeded", "3MiB (server.file_quota_mib)");
    drop(stalled);
    eventually("the upload is removed", async || (stored(&server) == 0).then_some(())).await;
    // So does the input of a batch that has not ended, once its file has been deleted.
    let batch = server.state_dir().join(format!("batches/batch_{}", "0".repeat(32)));
    std::fs::create_dir_all(&batch).unwrap();
    std::fs::write(batch.join("input.jsonl"), &large).unwrap();
    assert_error(upload(&address, &large), 413, "quota_exceeded", "files take 2MiB");
    std::fs::remove_dir_all(batch).unwrap();
    let lasting = [("expires_after[anchor]", "created_at"), ("expires_after[seconds]", "3600")];
    let file = send_form(&form(&lasting, &large)).json(200);
    assert_eq!(file["expires_at"], file["created_at"].as_u64().unwrap() + 3600);
    assert_error(upload(&address, &large), 413, "quota_exceeded", "delete some files");
}

#[tokio::test]
async fn a_file_larger_than_the_budget_goes_to_the_disk_and_back() {
    let (server, address) = http_server(&model("llama"), &["--memory=128MiB"]);
    let client = server.client().await;
    let reserved = health(&client).await.memory_reserved_bytes;
    let content = "0123456789abcdefghijklmnopqrstuvwxyz.".repeat(3_700_000);
    let file = upload(&address, content.as_bytes()).json(200);
    let path = format!("/v1/files/{}/content", id_of(&file));
    let stalled = Vec::from_iter((0..3).map(|_| get(&address, &path)));
    assert!(get(&address, &path).text() == content);
    assert!(peak_rss(server.pid()).unwrap() <= 128 << 20);
    drop(stalled);
    let is_back = async || (health(&client).await.memory_reserved_bytes <= reserved).then_some(());
    eventually("all memory is given back", is_back).await;
}
