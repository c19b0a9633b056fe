//! Speculation in a wide job, with models that know the text that they are asked to continue.

use serde_json::json;

use super::width::{passes, run_within};
use super::{Batch, line};
use crate::budget::smallest_budget;
use crate::draft_head::{large_reciter, text_tokens};
use crate::support::{arg, model};

/// A line for each answer's length.
fn reciting(model: &str, lengths: &[usize]) -> Batch {
    let text = text_tokens();
    let request = |(id, max_tokens): (usize, &usize)| {
        let body = json!({
            "prompt": text[..1 + id % 2], "max_tokens": max_tokens,
            "temperature": 0, "seed": 1, "logprobs": 1,
        });
        line(&id.to_string(), body)
    };
    let input = String::from_iter(lengths.iter().enumerate().map(request));
    Batch { model: model.into(), ..Batch::new(input) }
}

#[test]
fn a_head_drafts_for_thousands_of_requests_within_the_budget() {
    let [plain, drafted] = [(); 2].map(|()| reciting(&model("reciter.gguf"), &[7; 4096]));
    let run = |batch: &Batch, args: &[&str]| {
        let wide = ["--max-batch=4096", "--prefill-chunk=8192"];
        passes(&run_within(768, &mut batch.command(&[&wide, args].concat())))
    };
    assert_eq!(run(&plain, &["--no-speculation"]), 7);
    let passes = run(&drafted, &["--draft", &model("mtp-reciter.gguf"), "--draft-nodes=4096"]);
    assert!(passes <= 5, "{passes} passes");
    assert!(drafted.results() == plain.results());
}

/// The disk is so slow that compute has room for many more rows than the last two answers have.
#[test]
fn drafts_take_the_rows_that_ended_answers_leave() {
    const LONG: usize = 24;
    let (folder, lengths) = (large_reciter(), [&[LONG; 2][..], &[2; 30]].concat());
    let [plain, drafted] = [(); 2].map(|()| reciting(arg(folder.path()), &lengths));
    assert!(passes(&plain.run(&["--no-speculation"], 0)) >= LONG as u64);
    let budget = smallest_budget(&plain.model, &["hi"]) + 20;
    let summary = run_within(budget, &mut drafted.command(&["--max-read-rate=20MB/s"]));
    assert!(passes(&summary) <= 2 * LONG as u64 / 3, "{summary}");
    assert!(drafted.results() == plain.results());
}
