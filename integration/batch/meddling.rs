//! Another program changes a batch's files while it runs.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::{Child, Output, Stdio};

use super::resume::wait_for_lines;
use super::*;
use crate::support::server::eventually;
use crate::support::{long_model, signal};

const LINES: usize = 150;

fn numbered() -> Batch {
    Batch::new(String::from_iter((0..LINES).map(|n| short(&n.to_string()))))
}

fn start(batch: &Batch, args: &[&str]) -> Child {
    batch.command(args).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Runs `meddle` while the batch is stopped part of the way through, and returns how it ended.
fn run_meddled<T>(batch: &Batch, meddle: impl FnOnce() -> T) -> (Output, T) {
    let child = start(batch, &["-q", "--max-batch=1"]);
    wait_for_lines(batch, 3);
    signal(child.id(), libc::SIGSTOP);
    let is_under_way = batch.text().lines().count() < LINES;
    let made = meddle();
    signal(child.id(), libc::SIGCONT);
    assert!(is_under_way);
    (child.wait_with_output().unwrap(), made)
}

/// As `sed -i` does.
fn replace(path: &Path, text: &str) {
    let draft = path.with_extension("draft");
    fs::write(&draft, text).unwrap();
    fs::rename(draft, path).unwrap();
}

/// The file that the message names last.
fn named_in(output: &Output) -> PathBuf {
    stderr_of(output).rsplit('"').nth(1).unwrap().into()
}

#[test]
fn an_output_that_loses_records_gets_them_back() {
    let clean = numbered();
    clean.run(&[], 0);
    let changes: [fn(&Batch); 6] = [
        |batch| fs::remove_file(&batch.output).unwrap(),
        |batch| fs::rename(&batch.output, batch.output.with_extension("old")).unwrap(),
        |batch| replace(&batch.output, &batch.text()),
        |batch| fs::write(&batch.output, "").unwrap(),
        |batch| File::options().write(true).open(&batch.output).unwrap().set_len(99).unwrap(),
        |batch| fs::remove_dir_all(batch.folder.path()).unwrap(),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let batch = numbered();
        let (output, ()) = run_meddled(&batch, || change(&batch));
        let message = stderr_of(&output);
        assert!(output.status.success() && message.contains("written again"), "{message}");
        // A record that was about to be written lands after a cut, which makes that another content.
        let is_cut = matches!(number, 3 | 4);
        assert!(is_cut || !message.contains("changed file"), "change {number}: {message}");
        assert!(batch.results() == clean.results(), "change {number}");
    }
}

#[test]
fn what_another_program_wrote_is_kept_beside_the_whole_output() {
    let clean = numbered();
    clean.run(&[], 0);
    let changes: [fn(&Batch); 4] = [
        |batch| replace(&batch.output, &batch.text().replace("choices", "MINE")),
        |batch| fs::write(&batch.output, "MINE").unwrap(),
        |batch| write!(File::options().append(true).open(&batch.output).unwrap(), "MINE").unwrap(),
        // The same file and length, which only the comparison at the end of the run can see.
        |batch| {
            let file = File::options().write(true).open(&batch.output).unwrap();
            file.write_all_at(b"MINE", 0).unwrap();
        },
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let batch = numbered();
        let (output, ()) = run_meddled(&batch, || change(&batch));
        assert!(output.status.success(), "{}", stderr_of(&output));
        assert!(fs::read_to_string(named_in(&output)).unwrap().contains("MINE"), "change {number}");
        assert!(batch.results() == clean.results(), "change {number}");
    }
}

#[test]
fn an_earlier_runs_answers_survive_and_a_replaced_link_is_noticed() {
    let mut batch = Batch::new(short("0") + &short("1"));
    batch.run(&[], 0);
    let earlier = batch.text();
    fs::copy(&numbered().input, &batch.input).unwrap();
    let link = batch.output.with_extension("link");
    symlink(&batch.output, &link).unwrap();
    batch.output = link;
    let (output, ()) = run_meddled(&batch, || replace(&batch.output, ""));
    assert!(output.status.success(), "{}", stderr_of(&output));
    assert!(batch.text().starts_with(&earlier) && batch.results().len() == LINES);
}

#[test]
fn a_path_that_cannot_be_taken_back_fails_the_run_and_the_answers_are_saved() {
    let second_run = |path: &Path| File::create(path).inspect(|file| file.lock().unwrap()).ok();
    let folder = |path: &Path| fs::create_dir(path).map(|()| None).unwrap();
    let obstacles: [(fn(&Path) -> _, _); 2] =
        [(second_run, "another `queuellm batch`"), (folder, "no longer a file")];
    for (obstruct, cause) in obstacles {
        let mut batch = numbered();
        let (output, (before, _lock)) = run_meddled(&batch, || {
            let before = batch.text();
            fs::remove_file(&batch.output).unwrap();
            (before, obstruct(&batch.output))
        });
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr_of(&output).contains(cause), "{}", stderr_of(&output));
        assert!(fs::read(&batch.output).unwrap_or_default().is_empty());
        batch.output = named_in(&output);
        assert!(batch.text().starts_with(&before));
        batch.run(&[], 0);
        assert_eq!(batch.results().len(), LINES);
    }
}

#[test]
fn an_input_that_gains_a_line_is_no_success_until_that_is_answered() {
    let changes: [fn(&Path, &str); 2] = [replace, |path, text| {
        File::options().write(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
    }];
    for change in changes {
        let batch = numbered();
        let longer = fs::read_to_string(&batch.input).unwrap() + &short("new");
        let (output, ()) = run_meddled(&batch, || change(&batch.input, &longer));
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr_of(&output).contains("changed while"), "{}", stderr_of(&output));
        let summary = batch.run(&[], 0);
        assert_eq!([&summary["answered"], &summary["answered_before"]], [1, LINES]);
    }
}

#[tokio::test]
async fn files_that_are_removed_during_a_long_line_come_back_before_it_ends() {
    let folder = long_model();
    let endless = line("z", json!({"prompt": "z", "max_tokens": 200_000, "ignore_eos": true}));
    let batch = Batch { model: arg(folder.path()).into(), ..Batch::new(short("a") + &endless) };
    let mut child = start(&batch, &["-q"]);
    let journals = batch.output.with_added_extension("queuellm-journals");
    let is_all_there = async || {
        let text = fs::read_to_string(&batch.output).ok().filter(|text| text.ends_with('\n'));
        text.filter(|_| batch.journalled().into_iter().any(|tokens| tokens > 2))
    };
    let before = eventually("there is an answer and a journal", is_all_there).await;
    fs::rename(&journals, journals.with_extension("gone")).unwrap();
    fs::remove_file(&batch.output).unwrap();
    let after = eventually("both are back", is_all_there).await;
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(after, before);
}
