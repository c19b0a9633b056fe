//! `queuellm doctor`.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::support::{arg, json_of, queuellm, refusal, stderr_of, temp_dir, terminate};

fn doctor(folder: &Path, size: &str) -> Command {
    let mut command = queuellm();
    command.args(["doctor", "--backend=cpu", "--size", size, "--dir", arg(folder)]);
    command
}

/// The result and the detail of a check.
fn finding<'a>(table: &'a str, check: &str) -> (&'a str, &'a str) {
    let mut rows = table.lines().map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
    let row = rows.find(|row| row[2] == check).unwrap_or_else(|| panic!("no {check}: {table}"));
    (row[3], row[4])
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

#[test]
fn a_sound_machine_passes_whatever_the_settings_and_nothing_is_left() {
    let folder = temp_dir();
    let mut command = doctor(folder.path(), "32MiB");
    let output =
        command.env("QUEUELLM_DRAFT", "/no/draft").env("QUEUELLM_MEMORY", "1MiB").output().unwrap();
    let table = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{table}{}", stderr_of(&output));
    for check in ["read rate", "products", "rowwise", "heads", "attention", "same answer"] {
        assert_eq!(finding(&table, check).0, "ok");
    }
    let (result, detail) = finding(&table, "streamed run");
    assert!(result == "ok" && detail.contains("MiB a pass"), "{table}");
    assert!(is_empty(folder.path()));
}

/// Starts the doctor, and returns once it has written its model.
fn begin(folder: &Path) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut child = doctor(folder, "1MiB").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("read rate")));
    (child, lines)
}

#[test]
fn a_run_that_fails_is_reported_with_its_cause_and_status_1() {
    let folder = temp_dir();
    let (mut child, lines) = begin(folder.path());
    let model = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    fs::write(model.join("model.safetensors"), "damaged").unwrap();
    let table = lines.map(Result::unwrap).collect::<Vec<_>>().join("\n");
    let (result, detail) = finding(&table, "streamed run");
    assert!(result == "FAILED" && detail.contains("model.safetensors"), "{table}");
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(is_empty(folder.path()));
}

#[test]
fn a_signal_leaves_nothing_behind() {
    let folder = temp_dir();
    let (mut child, _lines) = begin(folder.path());
    terminate(child.id());
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert!(is_empty(folder.path()));
}

#[test]
fn a_folder_or_a_size_that_cannot_work_is_refused() {
    let folder = temp_dir();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    assert!(refusal(&mut doctor(&file, "1MiB")).contains("give --dir"));
    for size in ["256", "1TB", "lots"] {
        assert!(refusal(&mut doctor(folder.path(), size)).contains("from 1MiB to 4GiB"));
    }
}

#[test]
fn the_json_report_has_every_finding_and_nothing_else_is_printed() {
    let folder = temp_dir();
    let report = json_of(&doctor(folder.path(), "1MiB").arg("--json").output().unwrap());
    assert!(report["version"] == env!("CARGO_PKG_VERSION") && report["failures"] == 0, "{report}");
    let checks = report["checks"].as_array().unwrap();
    let result = |name: &str| &checks.iter().find(|it| it["check"] == name).unwrap()["result"];
    assert_eq!(["device", "attention", "streamed run"].map(result), ["note", "ok", "ok"]);
}
