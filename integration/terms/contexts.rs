//! An evaluation's choices, which share a context.

use serde_json::{Value, json};

use super::*;
use crate::support::http::{COMPLETIONS, post};
use crate::support::server::health;

#[tokio::test]
async fn choices_share_one_tree_and_get_what_each_would_alone() {
    let after = |context: u32, tail: &[u32]| [&tokens(context).token_ids[..], tail].concat();
    let other = |tail: &[u32]| [&[300; 9][..], tail].concat();
    // As lm-evaluation-harness orders them: the longest first, whatever their context.
    let prompts = [
        after(70, &[31, 32, 33]),
        after(70, &[31, 34]),
        other(&[5, 6]),
        after(70, &[31]),
        after(70, &[31]),
        after(70, &[]),
        other(&[7]),
        vec![9],
    ];
    for (name, max_tokens, schedule) in [
        ("llama", 1, &[][..]),
        ("llama", 0, ROW_BY_ROW),
        ("qwen3_next", 1, &[]),
        ("deepseek_v4", 1, &["--prefill-chunk=3"]),
    ] {
        let mut server = Server::start(&model(name), &[schedule, &["--http=127.0.0.1:0"]].concat());
        let (address, client) = (server.http_address(), server.client().await);
        let ask = |prompt: Value| {
            let body = json!({
                "prompt": prompt, "max_tokens": max_tokens, "echo": true, "logprobs": 1,
                "temperature": 0.8, "seed": 7, "repetition_penalty": 1.5,
            });
            post(&address, COMPLETIONS, &body).json(200)
        };
        let together = ask(json!(prompts));
        assert_eq!(together["usage"]["prompt_tokens_details"]["cached_tokens"], 4 * 70 + 9);
        assert!(!schedule.is_empty() || health(&client).await.passes <= 3);
        for (index, prompt) in prompts.iter().enumerate() {
            let mut alone = ask(json!(prompt))["choices"][0].take();
            alone["index"] = json!(index);
            assert_eq!(together["choices"][index], alone, "{name}");
        }
    }
}
