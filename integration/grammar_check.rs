//! `queuellm grammar check`.

use std::fs;
use std::path::Path;

use crate::support::{data, queuellm, read_json, stderr_of, temp_dir};

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

fn check(grammar: impl AsRef<[u8]>, text: Option<&str>) -> Outcome {
    let folder = temp_dir();
    fs::write(folder.path().join("grammar"), grammar).unwrap();
    let mut command = queuellm();
    command.current_dir(&folder).args(["grammar", "check", "grammar"]);
    if let Some(text) = text {
        fs::write(folder.path().join("text"), text).unwrap();
        command.args(["--text-file", "text"]);
    }
    let output = command.output().unwrap();
    let (status, stderr) = (output.status.code().unwrap(), stderr_of(&output));
    Outcome { status, stdout: String::from_utf8(output.stdout).unwrap(), stderr }
}

fn example() -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/terms.gbnf")).unwrap()
}

#[test]
fn every_case_of_the_corpus_gets_its_exit_status() {
    for case in read_json(&data("grammar-cases.json")).as_array().unwrap() {
        let (name, grammar) = (&case["name"], case["gbnf"].as_str().unwrap());
        let alone = check(grammar, None);
        if case.get("error").is_some() {
            assert_eq!((alone.status, alone.stdout.as_str()), (2, ""), "{name}");
            assert!(alone.stderr.contains(", column "), "{name}: {}", alone.stderr);
            continue;
        }
        assert_eq!(alone.status, 0, "{name}: {}", alone.stderr);
        let needs_a_model = case["source"].as_str().unwrap().contains("TOKENS");
        for (texts, status) in [(&case["accept"], 0), (&case["reject"], 1)] {
            for text in texts.as_array().unwrap() {
                let expected = if needs_a_model { 2 } else { status };
                assert_eq!(check(grammar, text.as_str()).status, expected, "{name}: {text}");
            }
        }
    }
}

#[test]
fn a_rejection_says_where_and_what_could_have_come() {
    for (text, expected) in [
        ("loam is rich in organic carbon, nitrogen (total); clay lacks zinc.", "match"),
        ("loam lacks β-glucan.", "no match: line 1, column 18: unexpected \"an.\"; expected 'o'"),
        (
            "loam lacks zinc",
            "no match: line 1, column 16: the text ends too early; expected ',', '.' or ';'",
        ),
        (
            "loam lacks zinc.\n",
            "no match: line 1, column 17: only the final line end is too much; \
             expected the end of the text",
        ),
    ] {
        assert_eq!(check(example(), Some(text)).stdout.trim_end(), expected);
    }
}

#[test]
fn a_grammar_saved_on_windows_is_the_same_grammar() {
    let marked = format!("\u{feff}{}", example().replace('\n', "\r\n"));
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, marked.into_bytes()] {
        assert_eq!(check(bytes, Some("peat, drained contains Fe²⁺/Fe³⁺.")).status, 0);
    }
}

#[test]
fn warnings_go_to_stderr_and_do_not_fail() {
    let outcome = check("root ::= \"a\"\nspare ::= \"b\"\n", None);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (0, "ok: GBNF, 2 rules\n"));
    assert!(outcome.stderr.contains("line 2, column 1: rule spare is never used"));
}

#[test]
fn a_deeply_nested_text_is_checked() {
    let text = format!("{}{}", "(".repeat(50_000), ")".repeat(50_000));
    assert_eq!(check(r#"root ::= ("(" root ")")?"#, Some(&text)).status, 0);
}

#[test]
fn a_json_schema_is_checked_too() {
    let schema = r#"{"properties": {"depth": {"type": "integer"}}, "type": "object"}"#;
    assert_eq!(check(schema, None).stdout, "ok: JSON Schema\n");
    assert_eq!(check(schema, Some("{\n  \"depth\": 3\n}\n")).status, 0);
    let wrong = check(schema, Some("{\n  \"depth\": \"3\"\n}\n"));
    assert_eq!(wrong.status, 1);
    assert!(wrong.stdout.starts_with("no match: line 2, column 12: "), "{}", wrong.stdout);
    let cut = check(schema, Some("{\"depth\": 3\n")).stdout;
    assert!(cut.contains("the text ends too early"), "{cut}");
    let unsupported = check(r#"{"not": {"type": "string"}}"#, None);
    assert_eq!(unsupported.status, 2);
    assert!(unsupported.stderr.contains("\"not\" is not supported"), "{}", unsupported.stderr);
}

#[test]
fn files_that_cannot_be_read_are_bad_input() {
    for (args, cause) in
        [(&["absent.gbnf"][..], "cannot read"), (&["-", "--text-file", "-"], "cannot both come")]
    {
        let output = queuellm().args(["grammar", "check"]).args(args).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr_of(&output).contains(cause));
    }
}
