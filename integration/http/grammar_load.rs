//! Requests that each bring a grammar of their own, in a budget that holds few of them.

use super::*;
use crate::budget::{costly_grammar, smallest_budget};
use crate::support::peak_rss;

/// What a server takes beyond `run`.
const SERVER_MIB: u64 = 20;

#[test]
fn the_grammars_of_waiting_requests_do_not_starve_the_first_in_line() {
    let llama = model("llama");
    let budget = smallest_budget(&llama, &["-n8", "hi"]) + SERVER_MIB + 16;
    let own = |index: usize| {
        let key = format!("key{index}");
        match index % 3 {
            0 => chat("hi", json!({"grammar": format!("root ::= \"{key}\" [a-z]+")})),
            1 => chat("hi", json!({"response_format": schema_format(json!({"required": [key]}))})),
            _ => chat(&key, json!({})),
        }
    };
    let choices = |reply: Reply| reply.json(200)["choices"].take();
    let (_roomy, address) = http_server(&llama, &[]);
    let expected = Vec::from_iter((0..72).map(|index| choices(post(&address, CHAT, &own(index)))));

    let (server, address) = http_server(&llama, &[&format!("--memory={budget}MiB")]);
    let start =
        |index| send(&address, &format!("POST {CHAT}"), &[], own(index).to_string().as_bytes());
    let sockets = Vec::from_iter((0..72).map(start));
    assert_eq!(Vec::from_iter(sockets.into_iter().map(Reply::read).map(choices)), expected);
    assert!(peak_rss(server.pid()).is_none_or(|peak| peak <= budget << 20));
}

#[test]
fn a_grammar_that_can_never_fit_is_refused_with_a_budget_that_holds_it() {
    let llama = model("llama");
    let budget = smallest_budget(&llama, &["-n8", "hi"]) + SERVER_MIB + 6;
    let body = chat("hi", json!({"grammar": costly_grammar()}));
    let (_server, address) = http_server(&llama, &[&format!("--memory={budget}MiB")]);
    let error = post(&address, CHAT, &body).json(413)["error"]["message"].take();
    let named =
        error.as_str().unwrap().rsplit_once("the smallest that works is ").expect("a budget").1;
    let (_server, address) = http_server(&llama, &[&format!("--memory={named}")]);
    post(&address, CHAT, &body).json(200);
}
