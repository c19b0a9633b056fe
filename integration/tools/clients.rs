//! The clients that people use, with their default arguments.

use std::process::Command;

use super::*;
use crate::support::{queuellm, succeeds};

fn clients_work(model: &str, name: &str) {
    let mut server = Server::start(model, &["--http=127.0.0.1:0", "--model-name", name]);
    let url = format!("http://{}/v1", server.http_address());
    succeeds(Command::new("python3").args(["integration/tools/clients.py", &url, name]));
}

#[test]
#[ignore = "needs python3 with openai, anthropic, langchain-openai and inspect-ai"]
fn clients_run_a_tool_loop_on_a_scripted_model() {
    clients_work(arg(caller().path()), "scripted");
}

#[test]
#[ignore = "needs those clients, and HuggingFaceTB/SmolLM3-3B, a 6.2 GB download"]
fn clients_run_a_tool_loop_on_smollm3() {
    const MODEL: &str = "HuggingFaceTB/SmolLM3-3B";
    succeeds(queuellm().args(["pull", MODEL]));
    clients_work(MODEL, "SmolLM3-3B");
}
