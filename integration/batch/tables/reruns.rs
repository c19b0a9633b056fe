//! A table while it is being answered, after a kill, and after edits.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::*;
use crate::support::server::PATIENCE;
use crate::support::{long_model, refusal};

#[test]
fn finished_rows_can_be_read_during_the_run_and_survive_a_kill() {
    let folder = long_model();
    let rows = "prompt,max_tokens\nb,3\nendless,200000\na,3\n";
    let [clean, batch] =
        [(); 2].map(|()| Batch { model: arg(folder.path()).into(), ..table(rows, ["csv", "csv"]) });
    let args = ["-q", "--ignore-eos", "--temperature=1"];
    let mut child = batch.command(&args).stdout(Stdio::null()).spawn().unwrap();
    let start = Instant::now();
    while (!batch.output.exists() || read_csv(&batch.output).len() < 3)
        && start.elapsed() < PATIENCE
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    let second = batch.command(&[&args[..], &["--limit=1"]].concat()).output().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(stderr_of(&second).contains("another `queuellm batch` is writing it"));
    let early = read_csv(&batch.output);

    let [summary, _] = [&batch, &clean].map(|batch| {
        fs::write(&batch.input, rows.replace("200000", "4")).unwrap();
        batch.run(&args, 0)
    });
    assert_eq!([&summary["answered"], &summary["answered_before"]], [1, 2]);
    assert_eq!(batch.text(), clean.text());
    let mut whole = read_csv(&batch.output);
    whole.remove(2);
    assert_eq!(early, whole);
}

#[test]
fn redo_answers_only_the_rows_that_changed() {
    let args = [ASK, "-n4", "--temperature=1"];
    let with = |more: &'static str| [&args[..], &[more]].concat();
    let batch = table(numbered(0..5), ["csv", "csv"]);
    assert_eq!(batch.run(&with("--limit=2"), 0)["answered"], 2);
    assert_eq!(read_csv(&batch.output).len(), 3);
    assert_eq!(batch.run(&args, 0)["answered"], 3);

    // One is new, one is gone, one has another text, and one has only another id.
    let edited = numbered([9, 4, 0, 2, 3]).replace("review 2", "bad").replace("3,", "33,");
    fs::write(&batch.input, &edited).unwrap();
    let before = batch.text();
    assert!(refusal(&mut batch.command(&args)).contains("--redo"));
    assert_eq!(batch.text(), before);
    let summary = batch.run(&with("--redo"), 0);
    assert_eq!([&summary["answered"], &summary["answered_before"]], [2, 3]);
    let clean = table(edited, ["csv", "csv"]);
    clean.run(&args, 0);
    assert_eq!(batch.text(), clean.text());
}

#[test]
fn a_table_that_someone_else_wrote_is_never_lost() {
    let batch = table(REVIEWS, ["csv", "csv"]);
    fs::write(&batch.output, "mine").unwrap();
    assert!(refusal(&mut batch.command(&[ASK])).contains("remove it, or give another --output"));
    fs::remove_file(&batch.output).unwrap();
    batch.run(&[ASK, "-n2"], 0);
    let whole = batch.text();
    let others = || {
        let paths = fs::read_dir(batch.folder.path()).unwrap().map(|it| it.unwrap().path());
        let changed = paths.filter(|path| arg(path).contains(".changed-"));
        Vec::from_iter(changed.map(|path| fs::read_to_string(path).unwrap()))
    };
    batch.run(&[ASK, "-n2"], 0);
    assert!(others().is_empty());
    fs::write(&batch.output, "my notes").unwrap();
    assert_eq!(batch.run(&[ASK, "-n2"], 0)["passes"], 0);
    assert_eq!((batch.text(), others()), (whole.clone(), vec!["my notes".to_owned()]));
    batch.run(&["--prompt=Is it bad? {text}", "-n2", "--limit=1"], 0);
    assert!(read_csv(&batch.output).len() == 2 && others().contains(&whole));
}

#[test]
fn no_row_is_taken_for_the_header_or_left_out_for_being_empty() {
    let misspelt = table("id,review,type\n1,Great,text\n2,Poor,text\n", ["csv", "csv"]);
    assert!(refusal(&mut misspelt.command(&[ASK])).contains("review"));
    let batch = table("text\na;=1+1\n\"\"\n", ["csv", "csv"]);
    batch.run(&[ASK, "-n2"], 1);
    assert!(read_csv(&batch.output).len() == 3 && batch.text().contains("\"a;=1+1\""));
    let last = table("text\na\n\"\"\n", ["csv", "csv"]);
    last.run(&[ASK, "-n2", "--shard=1/2"], 1);
    assert_eq!(read_csv(&last.output).len(), 2);
}
