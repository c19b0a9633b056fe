//! What the command line does to lines in OpenAI's format, and the spellings that they may have.

use super::*;
use crate::support::refusal;

#[test]
fn lines_may_have_a_numeric_id_no_url_and_members_of_their_own() {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2});
    let plain = json!({"prompt": "a", "max_tokens": 2});
    let strict = Batch::new(line("7", chat.clone()) + &line("b", plain.clone()));
    let lines = [
        json!({"custom_id": 7, "body": chat, "gold": {"n": [1]}, "id": "mine"}),
        json!({"custom_id": "b", "body": plain}),
    ];
    let mut batch = Batch::new(format!("{}\n{}\n", lines[0], lines[1]));
    strict.run(&[], 0);
    batch.run(&[], 0);
    let records = batch.records();
    let record = records.iter().find(|record| record["custom_id"] == 7).unwrap();
    assert_eq!((&record["gold"], &record["input_id"]), (&lines[0]["gold"], &json!("mine")));
    let answer = &record["response"]["body"]["choices"];
    assert_eq!(*answer, strict.results()["7"]["choices"]);
    assert_eq!(batch.results()["b"], strict.results()["b"]);
    assert_eq!(batch.run(&[], 0)["answered_before"], 2);

    batch.output.set_extension("csv");
    batch.run(&[], 0);
    let rows = tables::read_csv(&batch.output);
    assert_eq!(rows[0][..4], ["custom_id", "gold", "id", "answer"]);
    assert_eq!(rows[1][..3], ["7", r#"{"n":[1]}"#, "mine"]);
    assert_eq!(rows[1][3], answer[0]["message"]["content"]);
    assert_eq!(rows[2][..3], ["b", "", ""]);
}

#[test]
fn a_line_for_responses_gives_the_row_that_its_chat_does() {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let lines =
        [json!({"custom_id": 1, "body": chat}), json!({"custom_id": 2, "body": {"input": "Hi"}})];
    let mut batch = Batch::new(format!("{}\n{}\n", lines[0], lines[1]));
    batch.output.set_extension("csv");
    batch.run(&["-n2", "--temperature=0"], 0);
    assert_eq!(batch.run(&["-n3", "--temperature=0", "--redo"], 0)["answered"], 2);
    let rows = tables::read_csv(&batch.output);
    assert_eq!(rows[1][1..], rows[2][1..]);
    assert_eq!([&rows[2][3], &rows[2][5]], ["length", "3"]);
}

#[test]
fn a_file_with_no_usable_line_fails_before_the_model_opens_and_shows_a_good_one() {
    let bad = line("a", json!({"prompt": "a", "max_token": 2}));
    for (input, words) in [("", "it is empty"), ("\n \n", "it is empty"), (&bad, "max_tokens?")] {
        let mut batch = Batch { model: "./missing".into(), ..Batch::new(input) };
        let message = refusal(&mut batch.command(&[]));
        assert!(message.contains(words) && !batch.output.exists(), "{message}");
        fs::write(&batch.input, message.lines().last().unwrap()).unwrap();
        batch.model = model("llama");
        assert_eq!(batch.run(&["-n1"], 0)["answered"], 1);
    }
}

#[test]
fn the_options_of_run_are_defaults_that_a_line_overrides() {
    let [system, user] =
        ["system", "user"].map(|role| json!({"role": role, "content": "Be brief"}));
    let own = json!({"messages": [{"role": "system", "content": "Mine"}, user], "max_tokens": 2, "n": 1, "temperature": 0});
    let spelled = json!({"messages": [system, user], "max_tokens": 4, "n": 2, "temperature": 0.5});
    let bare = Batch::new(line("a", json!({"messages": [user]})) + &line("b", own.clone()));
    let full = Batch::new(line("a", spelled) + &line("b", own));
    bare.run(&["--system=Be brief", "-n4", "--samples=2", "--temperature=0.5"], 0);
    full.run(&[], 0);
    assert_eq!(bare.results(), full.results());
    assert!(refusal(&mut bare.command(&["--top-p=2"])).contains("--top-p"));
    assert!(refusal(&mut bare.command(&["--prompt={a}"])).contains("--prompt is for tables"));
}

#[test]
fn redo_answers_only_what_changed_or_was_cut() {
    let whole = line("whole", json!({"prompt": "w", "grammar": "root ::= \"x\""}));
    let cut = line("cut", json!({"prompt": "c", "ignore_eos": true}));
    let batch = Batch::new(
        [&whole, &cut, &short("same"), &short("edited"), &short("gone")]
            .map(String::as_str)
            .concat(),
    );
    batch.run(&["-n4"], 0);
    let edited = line("edited", json!({"prompt": "other", "max_tokens": 2}));
    let input = [short("new"), whole, cut, short("same"), edited].concat();
    fs::write(&batch.input, &input).unwrap();
    assert!(refusal(&mut batch.command(&["-n6"])).contains("--redo"));

    let summary = batch.run(&["-n6", "--redo"], 0);
    assert_eq!([&summary["answered"], &summary["answered_before"]], [3, 2]);
    let clean = Batch::new(input);
    clean.run(&["-n6"], 0);
    let choices = |batch: &Batch| {
        Vec::from_iter(batch.results().into_iter().map(|(id, it)| (id, it["choices"].clone())))
    };
    assert_eq!(choices(&batch), choices(&clean));
    assert_eq!(batch.run(&["-n6"], 0)["answered_before"], 5);
    let replaced =
        Batch { output: batch.output.with_added_extension("replaced"), ..Batch::new("") };
    assert_eq!(Vec::from_iter(replaced.results().into_keys()), ["cut", "edited", "gone"]);
    // An answer does not hold under a limit that would have cut it.
    assert_eq!(batch.run(&["-n1", "--redo"], 0)["answered"], 2);
}

#[test]
fn a_limit_and_shards_take_their_part_and_lose_nothing() {
    let input = String::from_iter(["a", "b", "c", "d", "e"].map(short));
    let batch = Batch::new(&input);
    assert_eq!(batch.run(&["--limit=2"], 0)["answered"], 2);
    assert_eq!(batch.run(&[], 0)["answered"], 3);
    let whole = batch.text();
    assert_eq!(batch.run(&["--limit=1", "--redo"], 0)["answered_before"], 1);
    assert_eq!(batch.text(), whole);
    let parts = ["--shard=0/2", "--shard=1/2"].map(|shard| {
        let part = Batch::new(&input);
        part.run(&[shard], 0);
        part.results()
    });
    assert_eq!(Vec::from_iter(parts[0].keys()), ["a", "b"]);
    assert_eq!(BTreeMap::from_iter(parts.into_iter().flatten()), batch.results());
}
