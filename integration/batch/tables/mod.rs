//! `queuellm batch` on tables.

mod answers;
mod files;
mod reruns;

use std::path::Path;

use super::*;

const ASK: &str = "--prompt=Is it good? {text}";
const REVIEWS: &str =
    "id,text,stars\n1,\"Good, très bon\",4.5\n2,\"He said \"\"no\"\"\nand left\",-3\n3,fine,\n";

/// The input and the output have these extensions.
fn table(input: impl AsRef<[u8]>, [from, to]: [&str; 2]) -> Batch {
    let batch = Batch::new(input);
    let (input, output) = (batch.input.with_extension(from), batch.output.with_extension(to));
    fs::rename(&batch.input, &input).unwrap();
    Batch { input, output, ..batch }
}

/// With its header.
pub fn read_csv(path: &Path) -> Vec<Vec<String>> {
    let rows = csv::ReaderBuilder::new().has_headers(false).from_path(path).unwrap().into_records();
    rows.map(|row| row.unwrap().iter().map(str::to_owned).collect()).collect()
}

/// The rows that a run with these options writes as JSON lines.
#[track_caller]
fn answers(input: impl AsRef<[u8]>, from: &str, args: &[&str]) -> Vec<Value> {
    let batch = table(input, [from, "jsonl"]);
    batch.run(args, 0);
    batch.records()
}

/// A CSV file with a `text` for each number.
fn numbered(numbers: impl IntoIterator<Item = u32>) -> String {
    let rows = numbers.into_iter().map(|n| format!("{n},review {n}\n"));
    String::from_iter(["id,text\n".to_owned()].into_iter().chain(rows))
}
