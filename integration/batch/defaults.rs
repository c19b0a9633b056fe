//! Lines that leave their limit, seed or date open, and outputs that were begun under 0.1's defaults.

use super::*;
use crate::budget::{costly_grammar, smallest_budget};
use crate::support::{copy_model, edit_json, long_model, output_and_peak_rss, refusal};

fn chat(id: &str, mut more: Value) -> String {
    more["messages"] = json!([{"role": "user", "content": id}]);
    line(id, more)
}

#[test]
fn chats_with_no_limit_share_their_passes_as_those_with_one_do() {
    let folder = long_model();
    let long = arg(folder.path());
    let budget = smallest_budget(long, &["hi"]) + 24;
    let run = |limit: Value| {
        let more = json!({"grammar": "root ::= [0-9]{600}", "max_tokens": limit, "logprobs": true});
        let lines: String = (0..8).map(|id| chat(&id.to_string(), more.clone())).collect();
        let batch = Batch { model: long.into(), ..Batch::new(lines) };
        let mut command = batch.command(&[&format!("--memory={budget}MiB"), "--no-speculation"]);
        let (output, peak) = output_and_peak_rss(&mut command);
        let summary = crate::support::json_of(&output);
        assert!(peak <= budget << 20 && summary["cut_short"] == 0, "{peak} {summary}");
        let choices = batch.results().into_values().map(|mut result| result["choices"].take());
        (summary["passes"].as_u64().unwrap(), Vec::from_iter(choices))
    };
    let ((open_passes, open), (_, limited)) = (run(json!(null)), run(json!(700)));
    assert!(open == limited && open_passes < 2 * 600, "{open_passes}");
}

#[test]
fn the_summary_counts_the_answers_that_were_cut_in_any_run() {
    let scoring = line("score", json!({"prompt": "a b", "max_tokens": 0}));
    let first = chat("a", json!({"max_tokens": 2, "n": 2, "ignore_eos": true})) + &scoring;
    let batch = Batch::new(&first);
    assert_eq!(batch.run(&[], 0)["cut_short"], 2);
    fs::write(&batch.input, first + &short("b") + &chat("c", json!({"grammar": "root ::= [0]"})))
        .unwrap();
    assert_eq!(batch.run(&[], 0)["cut_short"], 3);
}

#[test]
fn a_line_whose_grammar_can_never_fit_is_too_large_and_holds_nobody_up() {
    let large = |id| chat(id, json!({"grammar": format!("{}|\"{id}\"", costly_grammar())}));
    let batch = Batch::new([short("a"), large("b"), large("c"), short("d")].concat());
    let budget = smallest_budget(&batch.model, &["hi"]) + 10;
    let summary = batch.run(&[&format!("--memory={budget}MiB")], 1);
    assert_eq!([&summary["answered"], &summary["errors"]], [2, 2]);
    // One that was only short of memory for now would be `no_room`, after a wait.
    assert_eq!(batch.results()["b"]["error"], "request_too_large");
}

#[test]
fn a_batch_keeps_the_date_that_it_began_with() {
    let folder = copy_model("llama");
    edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        config["chat_template"] = json!("{{ strftime_now('%Y') }}");
    });
    let ask = |id| chat(id, json!({"max_tokens": 0, "return_token_ids": true}));
    let batch = Batch { model: arg(folder.path()).into(), ..Batch::new(ask("a")) };
    batch.run(&["--date=1999-12-31"], 0);
    fs::write(&batch.input, ask("a") + &ask("b")).unwrap();
    assert!(refusal(&mut batch.command(&["--date=2000-01-01"])).contains("the date 1999-12-31"));
    batch.run(&[], 0);
    assert_eq!(batch.results()["a"]["choices"], batch.results()["b"]["choices"]);
    assert_eq!(batch.records()[1]["queuellm"]["date"], "1999-12-31");
}

/// Version 0.1 wrote three of the records, and was stopped in the midst of the line `spaced`.
#[test]
fn a_batch_that_0_1_began_goes_on() {
    let old = data("batch-0.1");
    let batch = Batch::new(fs::read(old.join("in.jsonl")).unwrap());
    fs::copy(old.join("out.jsonl"), &batch.output).unwrap();
    let journals = batch.output.with_added_extension("queuellm-journals");
    let journal = fs::read_dir(old.join("journals")).unwrap().next().unwrap().unwrap();
    fs::create_dir(&journals).unwrap();
    fs::copy(journal.path(), journals.join(journal.file_name())).unwrap();
    let records = fs::read_to_string(journal.path()).unwrap();
    let records =
        records.lines().skip(1).map(|it| serde_json::from_str::<Value>(&it[17..]).unwrap());
    let tokens = records.filter_map(|record| record["tokens"].as_array().cloned()).flatten();
    let begun: String =
        tokens.map(|it| it["text"].as_str().unwrap_or_default().to_owned()).collect();
    assert!(begun.contains([' ', '\n', '\t']));

    let output = batch.command(&["--cpu-kernels=portable"]).output().unwrap();
    assert!(stderr_of(&output).contains("3 answers are from version 0.1"));
    let summary = crate::support::json_of(&output);
    assert_eq!([&summary["answered_before"], &summary["answered"]], [3, 1]);
    assert_eq!(summary["completion_tokens"], 512, "the journal has the limit that it began with");
    let text = batch.results()["spaced"]["choices"][0]["message"]["content"].clone();
    assert!(text.as_str().unwrap().starts_with(&begun));

    // Its own records are held to what a line means now.
    let described = fs::read_to_string(&batch.input).unwrap();
    fs::remove_file(&batch.output).unwrap();
    fs::write(&batch.input, described.lines().nth(2).unwrap()).unwrap();
    batch.run(&[], 0);
    fs::write(&batch.input, described.lines().nth(2).unwrap().replace("A flag", "A sign")).unwrap();
    assert!(refusal(&mut batch.command(&[])).contains("another request"));
}
