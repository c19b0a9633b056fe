//! What a row is asked, and the columns that it gains.

use super::*;
use crate::support::scripted::scripted_model;
use crate::support::{json_of, output_and_peak_rss, refusal, run_json};

#[test]
fn a_row_keeps_its_cells_and_gains_what_run_gives() {
    let batch = table(REVIEWS, ["csv", "csv"]);
    let options = ["--system=Be brief", "-n5", "--temperature=0"];
    batch.run(&[&[ASK][..], &options].concat(), 0);
    let (rows, input) = (read_csv(&batch.output), read_csv(&batch.input));
    let added =
        ["answer", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error"];
    assert_eq!(rows[0][3..], added);
    assert!(rows.iter().map(|row| &row[..3]).eq(&input));
    for row in &rows[1..] {
        let prompt = format!("Is it good? {}", row[1]);
        let run = run_json(&batch.model, &[&options[..], &[&prompt]].concat());
        let count = |key: &str| run[key].as_array().unwrap().len().to_string();
        assert_eq!(row[3].trim_start_matches('\''), run["text"]);
        assert_eq!(row[5], run["finish_reason"]);
        assert_eq!(row[6..], [count("prompt_token_ids"), count("token_ids"), String::new()]);
    }
}

#[test]
fn a_prompt_or_messages_column_needs_no_template_and_may_have_options() {
    let args = ["-n3", "--temperature=0", "--ignore-eos"];
    let messages =
        json!([{"role": "system", "content": "Rhyme"}, {"role": "user", "content": "Hi"}]);
    let rows = [
        json!({"prompt": "Hi", "answer": "gold"}),
        json!({"prompt": "Hi", "system": "Rhyme", "max_tokens": 6.0}),
        json!({"messages": messages, "max_tokens": 6}),
        json!({"messages": messages.to_string(), "max_tokens": "6"}),
    ];
    let input = json!(rows).to_string();
    let found = answers(&input, "json", &args);
    let run = |more: &[&str]| run_json(&model("llama"), &[&args[1..], more, &["Hi"]].concat());
    assert_eq!(
        [&found[0]["answer"], &found[0]["model_answer"]],
        [&json!("gold"), &run(&["-n3"])["text"]]
    );
    let rhyme = run(&["-n6", "--system=Rhyme"]);
    assert!(found[1..].iter().all(|row| row["model_answer"] == rhyme["text"]), "{found:?}");
    // Under a template they are only data.
    let found = answers(
        rows[1].to_string(),
        "jsonl",
        &[&args[..], &["--prompt={prompt}", "--raw"]].concat(),
    );
    assert_eq!(found[0]["answer"], run(&["-n3", "--raw"])["text"]);
}

#[test]
fn choices_give_the_likeliest_and_each_probability() {
    let args = [ASK, "--choices=yes, no,so\\, so", "--system=Be brief", "-n1", "--temperature=1"];
    let rows = answers(REVIEWS, "csv", &args);
    let choices = ["yes", "no", "so, so"];
    for row in &rows {
        let prompt = format!("Is it good? {}", row["text"].as_str().unwrap());
        let messages =
            json!([{"role": "system", "content": "Be brief"}, {"role": "user", "content": prompt}]);
        let body = json!({"messages": messages, "candidates": choices});
        let alone =
            Batch::new(json!({"custom_id": 1, "url": "/v1/rank", "body": body}).to_string());
        alone.run(&[], 0);
        let ranking = alone.records()[0]["response"]["body"]["ranking"].take();
        let shares = choices.map(|choice| row[format!("probability_{choice}")].as_f64().unwrap());
        assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-5, "{row}");
        assert_eq!(row["answer"], ranking[0]["text"]);
        for candidate in ranking.as_array().unwrap() {
            assert_eq!(
                candidate["probability"],
                shares[candidate["index"].as_u64().unwrap() as usize]
            );
        }
    }
    assert_ne!(rows[0]["probability_yes"], rows[1]["probability_yes"]);
    assert_eq!(answers(REVIEWS, "csv", &[&args[..], &["--max-batch=1"]].concat()), rows);
    let batch = table(REVIEWS, ["csv", "csv"]);
    assert!(refusal(&mut batch.command(&[ASK, "--choices=a,b,a"])).contains("twice"));
}

#[test]
fn samples_give_every_answer_and_their_majority() {
    let batch = table(numbered(0..6), ["csv", "jsonl"]);
    let grammar = batch.folder.path().join("abc.gbnf");
    fs::write(&grammar, "root ::= [abc]").unwrap();
    batch.run(&[ASK, "--samples=5", "--temperature=2", "--grammar", arg(&grammar)], 0);
    let mut all_votes = Vec::new();
    for row in batch.records() {
        let samples = [1, 2, 3, 4, 5].map(|n| &row[format!("sample_{n}")]);
        let votes = |answer: &Value| samples.iter().filter(|&&sample| sample == answer).count();
        let most = samples.map(votes).into_iter().max().unwrap();
        assert_eq!(Some(&row["answer"]), samples.into_iter().find(|&it| votes(it) == most));
        assert_eq!(row["votes"], most);
        all_votes.push(most);
    }
    assert!(all_votes.len() == 6 && all_votes.iter().any(|&votes| votes < 5), "{all_votes:?}");
}

#[test]
fn each_field_of_a_schema_gets_a_column_and_no_cell_is_a_formula() {
    let batch = table("=name,text\n-3.5,@home\n-x,=1+1\n", ["csv", "csv"]);
    let fields = json!({
        "score": {"const": -2}, "text": {"const": "+A1"}, "tags": {"const": ["a"]}, "reasoning": {"const": true},
    });
    let schema = json!({"type": "object", "properties": fields, "additionalProperties": false,
        "required": ["score", "text", "tags", "reasoning"]});
    let path = batch.folder.path().join("schema.json");
    fs::write(&path, schema.to_string()).unwrap();
    let args = [ASK, "--grammar", arg(&path)];
    batch.run(&args, 0);
    let rows = read_csv(&batch.output);
    assert_eq!(
        rows[0][..8],
        [
            "'=name",
            "text",
            "answer",
            "score",
            "answer_text",
            "tags",
            "answer_reasoning",
            "reasoning"
        ]
    );
    assert_eq!([&rows[1][..2], &rows[2][..2]], [["-3.5", "'@home"], ["'-x", "'=1+1"]]);
    assert_eq!(rows[1][3..7], ["-2", "'+A1", r#"["a"]"#, "true"]);

    let row = &answers(fs::read(&batch.input).unwrap(), "csv", &args)[1];
    let cells = ["text", "score", "answer_text", "tags", "answer_reasoning"].map(|name| &row[name]);
    assert_eq!(json!(cells), json!(["=1+1", -2, "+A1", ["a"], true]));
}

#[test]
fn reasoning_has_a_column_of_its_own() {
    let chain = ["?", "<think>", "h", "m", "</think>", "o", "k", "<|im_end|>"];
    let folder = scripted_model("{{ messages[0].content }}?", ["<think>", "</think>"], &[&chain]);
    let batch =
        Batch { model: arg(folder.path()).into(), ..table("prompt\na\n", ["csv", "jsonl"]) };
    batch.run(&["-n20", "--temperature=0"], 0);
    let row = &batch.records()[0];
    assert_eq!([&row["reasoning"], &row["answer"], &row["finish_reason"]], ["hm", "ok", "stop"]);
}

#[test]
fn a_row_that_cannot_be_answered_says_why_and_the_rest_go_on() {
    let batch =
        table(format!("id,text\n1,\n2,a\n3,{}\n4,a\n", "é ".repeat(9000)), ["csv", "jsonl"]);
    let output = batch.command(&[ASK, "-n2"]).output().unwrap();
    let said = stderr_of(&output);
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert!(said.contains("row 1: \"text\" is empty") && said.contains("row 3: "), "{said}");
    assert!(said.contains("1 of the rows make the same request"), "{said}");
    let rows = batch.records();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row["error"].is_null())),
        [false, true, false, true]
    );
    assert!(rows[1]["answer"].is_string() && rows[1]["answer"] == rows[3]["answer"]);
    assert_eq!(batch.run(&[ASK, "-n2"], 1)["repeated_rows"], 1);
    assert_eq!(batch.records(), rows);
}

#[test]
fn a_dry_run_shows_the_prompt_that_is_then_answered_and_plan_counts_it() {
    let batch = table(REVIEWS, ["csv", "jsonl"]);
    let args = [ASK, "--system=Be brief", "-n3", "--ignore-eos", "--samples=2", "--limit=2"];
    let command = |words: &[&str]| {
        let mut command = queuellm();
        command.args(words).args(["--model", &batch.model]).args(args);
        command
    };
    let dry = ["batch", "--dry-run", "-i", arg(&batch.input), "-o", arg(&batch.output)];
    let output = command(&dry).output().unwrap();
    let shown = String::from_utf8(output.stdout.clone()).unwrap();
    assert_eq!(command(&dry[..4]).output().unwrap().stdout, output.stdout);
    assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 1);
    assert!(shown.contains("Be brief") && shown.contains("Is it good? Good, très bon"), "{shown}");
    let run = |args: &[&str]| run_json(&batch.model, args)["prompt_token_ids"].clone();
    let chat = run(&["-n0", "--system=Be brief", "Is it good? Good, très bon"]);
    assert_eq!(run(&["-n0", "--raw", shown.strip_suffix('\n').unwrap()]), chat);

    let summary = batch.run(&args, 0);
    let said = format!("{} tokens, for row 1", batch.records()[0]["prompt_tokens"]);
    assert!(stderr_of(&output).contains(&said), "{}", stderr_of(&output));
    let plan = json_of(&command(&["plan", "--json", "-i", arg(&batch.input)]).output().unwrap());
    let job = &plan["job"];
    assert_eq!(
        [&job["requests"], &job["output_tokens"], &summary["completion_tokens"]],
        [4, 12, 12]
    );
    assert_eq!(job["prompt_tokens"], 2 * summary["prompt_tokens"].as_u64().unwrap());
    assert!(refusal(&mut command(&["plan"])).contains("need --input"));
}

#[test]
fn an_answer_depends_on_its_row_alone() {
    let args = [ASK, "-n6", "--temperature=1", "--samples=2"];
    let whole = answers(numbered(0..7), "csv", &args);
    let with = |more: &[&str]| answers(numbered(0..7), "csv", &[&args[..], more].concat());
    let draft = model("draft");
    assert_eq!(with(&["--max-batch=1", "--queue-depth=1", "--draft", &draft]), whole);
    assert_eq!(["--shard=0/2", "--shard=1/2"].map(|shard| with(&[shard])).concat(), whole);
    assert_eq!(with(&["--shard=0/9"]), [] as [Value; 0]);
    assert!(answers(numbered((2..7).rev()), "csv", &args).iter().eq(whole[2..].iter().rev()));
    assert_ne!(with(&["--seed=1"]), whole);
}

/// `benches/tables.py` has a million distinct rows.
#[test]
fn many_rows_need_no_more_memory_than_few() {
    const BUDGET: u64 = 96 << 20;
    let peaks = [1_000, 16_000].map(|count| {
        let rows = (0..count).map(|n| format!("{},{n:0500}\n", n % 50));
        let input = String::from_iter(["prompt,note\n".to_owned()].into_iter().chain(rows));
        let first = Batch { model: model("thinker"), ..table(input, ["csv", "parquet"]) };
        let second = Batch {
            input: first.output.clone(),
            model: model("thinker"),
            ..table("", ["csv", "parquet"])
        };
        [&first, &second].map(|batch| {
            let args = ["--raw", "-n1", "--no-speculation", "--memory", &BUDGET.to_string()];
            let (output, peak) = output_and_peak_rss(&mut batch.command(&args));
            assert_eq!(json_of(&output)["repeated_rows"], count - 50);
            peak
        })
    });
    // The rows' text alone is five times this.
    let slack = 3 << 19;
    let holds = |(few, many): (&u64, u64)| many <= BUDGET.min(few + slack);
    assert!(peaks[0].iter().zip(peaks[1]).all(holds), "{peaks:?}");
}
