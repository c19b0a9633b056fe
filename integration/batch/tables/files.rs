//! Tables as spreadsheets and data frames save them, and files that cannot be read.

use super::*;
use crate::support::{BINARY, refusal, succeeds};

const ARGS: [&str; 3] = [ASK, "-n3", "--temperature=1"];

#[test]
fn every_way_to_save_a_table_gives_the_same_rows() {
    let clean = answers(REVIEWS, "csv", &ARGS);
    let cells = |row: &Value| json!({"id": row["id"], "text": row["text"], "stars": row["stars"]});
    let rows = Value::from_iter(clean.iter().map(cells));
    assert_eq!(rows[1], json!({"id": 2, "text": "He said \"no\"\nand left", "stars": -3}));
    let spelled = |separator: &str, end: &str| {
        REVIEWS
            .replace(", ", "¸")
            .replace("\nand", "¶")
            .replace(',', separator)
            .replace('\n', end)
            .replace('¸', ", ")
            .replace('¶', "\nand")
    };
    let utf16 = format!("\u{feff}{}", spelled("\t", "\r\n"));
    let lines = String::from_iter(rows.as_array().unwrap().iter().map(|row| format!("{row}\r\n")));
    for (extension, bytes) in [
        ("CSV", format!("\u{feff}sep=;\r\n{};;\r\n", spelled(";", "\r\n")).into_bytes()),
        ("txt", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("csv", format!("Reviews of 2026,,,\r\r{} ", spelled(", ", ",\r")).into_bytes()),
        ("json", format!("\u{feff}{rows:#}").into_bytes()),
        ("jsonl", lines.replace("null", "NaN").into_bytes()),
    ] {
        assert_eq!(answers(&bytes, extension, &ARGS), clean, "{}", String::from_utf8_lossy(&bytes));
    }
    let latin = Vec::from_iter(REVIEWS.chars().map(|c| c as u8));
    let batch = table(latin, ["csv", "csv"]);
    assert!(refusal(&mut batch.command(&ARGS)).contains("--encoding"));
    batch.run(&[&ARGS[..], &["--encoding=windows-1252"]].concat(), 0);
    assert!(batch.text().starts_with("\u{feff}id,text,") && batch.text().contains("très"));
}

#[test]
fn quotes_and_commas_stay_text_where_nothing_is_quoted() {
    let text = "\"Great\" film, really";
    for (extension, input) in
        [("tsv", format!("id\tText \n1\t{text}\n")), ("csv", format!("Text\n{text}\n"))]
    {
        assert_eq!(answers(input, extension, &ARGS)[0]["Text"], text);
    }
}

#[test]
fn a_table_works_in_a_pipeline() {
    let batch = table(REVIEWS, ["csv", "csv"]);
    batch.run(&ARGS, 0);
    let mut command = queuellm();
    command.args(["batch", "-q", "-i", "-", "-o", "-", "--model", &batch.model]).args(ARGS);
    let output = command.stdin(fs::File::open(&batch.input).unwrap()).output().unwrap();
    assert_eq!((output.status.code(), output.stdout), (Some(0), batch.text().into_bytes()));
}

#[test]
fn what_cannot_be_read_is_named_before_the_model_opens() {
    let long = format!("id,text\n1,\"a\n{}", "2,b\n".repeat(300_000));
    for (extensions, input, words) in [
        (
            ["csv", "csv"],
            "id,txet\n1,a\n",
            r#"only the columns "id", "txet"; did you mean {txet}?"#,
        ),
        (["csv", "csv"], "text,Id,text\na,1,b\n", r#"2 columns named "text""#),
        (["csv", "csv"], "id,text\n", "a good table is\ntext\nsome text"),
        (["csv", "csv"], "id,text\n1,\n", "no row that could be answered (row 1: "),
        (["csv", "csv"], "id,text\n1,a\n2,b, c\n", "row 2 of"),
        (["csv", "csv"], "id,text\r\n1,\"a\r\n2,\"b\"\r\n", "line 2 begins with a quote"),
        (["csv", "csv"], "id,text\n1,a\n2,\"b", "line 3 begins with a quote"),
        (["csv", "csv"], &long, "is a quote not closed?"),
        (["csv", "xlsx"], REVIEWS, "end its name with .csv"),
        (["xlsx", "csv"], "PK\x03\x04", "save its sheet as CSV"),
        (["json", "csv"], r#"{"text": {"0": "a"}}"#, r#"orient="records""#),
        (["json", "csv"], r#"[{"text": "a"},"#, "ends before its list does"),
        (["json", "csv"], r#"["a"]"#, "each row must be a JSON object"),
        (["jsonl", "csv"], "{\"text\": \"a\"}\n{\"text\": \"b\n{}", "line 2 of"),
        (["parquet", "csv"], "PAR1\x15\0\0\0\0\0\0\0", "is it whole?"),
    ] {
        let batch = Batch { model: "./missing".into(), ..table(input, extensions) };
        let message = refusal(&mut batch.command(&[ASK, "--memory=64MiB"]));
        assert!(message.contains(words), "{message}");
        assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 1, "{message}");
    }
    let message = refusal(&mut table(REVIEWS, ["csv", "csv"]).command(&[]));
    assert!(message.contains(r#""id", "text", "stars"; give a template"#), "{message}");
}

#[test]
#[ignore = "needs python3 with pandas, polars and pyarrow"]
fn data_frames_read_and_write_the_same_tables() {
    let folder = temp_dir();
    let script = "integration/batch/tables/data_frames.py";
    succeeds(Command::new("python3").args([script, BINARY, &model("llama"), arg(folder.path())]));
}
