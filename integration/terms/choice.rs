//! Which term an answer gets under a grammar.

use serde_json::{Value, json};

use super::*;
use crate::support::http::{COMPLETIONS, post};
use crate::support::scripted::scripted_model;
use crate::support::{arg, fixture, run_json, temp_dir};

#[test]
fn the_whole_term_decides_and_not_its_first_token() {
    const END: &str = "<|im_end|>";
    let chains: &[&[&str]] = &[
        // It would sooner begin a sentence, but can end only the other term.
        &["?", "Q", "k"],
        &["?", "j", "v", END],
        // It capitalises a term, or puts a space before it, and then ends its sentence.
        &["!", "W", "x", "."],
        &[":", "Ġy", "x"],
        // It goes on past a term into a longer one.
        &["=", "g", "p", "v"],
    ];
    let folder = scripted_model("", ["<think>", "</think>"], chains);
    let grammar = folder.path().join("terms.gbnf");
    let text = |root: &str, prompt: &str, more: &[&str]| {
        let terms = r#"term ::= "Qq" | "jv" | "wx" | "yx" | "g" | "gpv" | "z!""#;
        std::fs::write(&grammar, format!("root ::= {root}\n{terms}")).unwrap();
        let args =
            ["--raw", "--temperature=0", "--max-tokens=12", "--grammar", arg(&grammar), prompt];
        run_json(arg(folder.path()), &[&args[..], more].concat())["text"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(text("term", "?", &["--plain-masking"]), "Qq");
    for (root, prompt, expected) in [
        ("term", "?", "jv"),
        ("term", "!", "wx"),
        ("term", ":", "yx"),
        ("term", "=", "gpv"),
        (r#"term "?" term"#, "!", "wx?jv"),
        (r#"[0-9] "?" term "=" term"#, "a", "0?jv=gpv"),
        // It ends a list in its own way, which is taken for the grammar's.
        (r#"term (", " term)*"#, "!", "wx"),
        (r#"term (", " term)* ".""#, "?", "jv."),
    ] {
        assert_eq!(text(root, prompt, &[]), expected, "{root} after {prompt}");
    }
    assert!(text(r#"term (", " term)* ".""#, "?", &["--plain-masking"]).contains(','));
}

#[tokio::test]
async fn greedy_decoding_gives_the_term_that_ranks_first() {
    let server = Server::start(&model("llama"), &[]);
    let client = server.client().await;
    // The short ones would always win under a random model.
    for terms in [&many_terms(40)[5..], &many_terms(1500)[95..]] {
        load(&client, Source::Terms(terms.join("\n"))).await;
        for prompt in ["Why", "The sky is", "Answer: ", "1, 2,"] {
            let plain =
                proto::GenerateRequest { prompt: Some(prompt.into()), ..Default::default() };
            let best = proto::RankRequest { top: Some(1), ..ranking(plain, terms) };
            let best = rank(&client, best).await.unwrap().ranking.remove(0);
            let chosen = answer(
                &client,
                proto::GenerateRequest { ignore_eos: false, ..request(prompt, 40) },
            )
            .await;
            assert_eq!(chosen.text, best.text, "after {prompt:?}");
            assert_eq!(chosen.token_ids[..best.token_ids.len()], best.token_ids);
        }
    }
}

#[tokio::test]
async fn sentences_keep_their_bits_however_they_are_scheduled() {
    let sentences = std::fs::read_to_string(fixture("../../config/terms.gbnf")).unwrap();
    let wide = Vec::from_iter(many_terms(90).iter().map(|term| format!("{term:?}"))).join("|");
    let wide = format!("root ::= term (\" \" term){{2}} [0-9] \":\" term\nterm ::= {wide}");
    for (index, name) in FAMILIES.iter().enumerate() {
        let (target, source) = (model(name), if index % 3 == 0 { &wide } else { &sentences });
        let sampling = proto::Sampling {
            temperature: Some(if index % 2 == 0 { 0.7 } else { 0.0 }),
            seed: Some(5),
            repetition_penalty: Some(1.2),
            ..Default::default()
        };
        let (sampling, max_tokens) = (Some(sampling), Some(18));
        let request =
            proto::GenerateRequest { sampling, max_tokens, top_logprobs: 2, ..tokens(27) };
        let mut answers = Vec::new();
        for args in [ROW_BY_ROW, &["--draft", &target, "--draft-nodes=40", "--threads=2"]] {
            let server = Server::start(&target, args);
            let client = server.client().await;
            load(&client, Source::Gbnf(source.clone())).await;
            let beside = proto::GenerateRequest { max_tokens: Some(2), ..request.clone() };
            let (own, short) =
                tokio::join!(answer(&client, request.clone()), answer(&client, beside));
            assert_eq!(short.token_ids, own.token_ids[..2], "{name}");
            assert_eq!(
                own.logprobs,
                scores_after(&client, &request.token_ids, &own.token_ids).await,
                "{name}"
            );
            answers.push(own);
        }
        let [slow, quick] = [0, 1].map(|at| answers[at].finished);
        assert_eq!(answers[0].bits(), answers[1].bits(), "{name}");
        assert_eq!(slow.grammar_mean_removed, quick.grammar_mean_removed);
        assert!(3 * quick.stats.unwrap().passes < slow.stats.unwrap().passes, "{name}");
    }
}

#[test]
fn with_rows_to_spare_a_term_takes_only_its_prompts_pass() {
    let folder = temp_dir();
    let list = folder.path().join("terms.txt");
    std::fs::write(&list, "fever\nasthma\ncough\nLyme disease\n").unwrap();
    let answer =
        run_json(&model("llama"), &["--grammar", arg(&list), "--draft-nodes=99", "Which?"]);
    assert_eq!((&answer["stats"]["passes"], &answer["finish_reason"]), (&json!(1), &json!("stop")));
}

#[test]
fn a_temperature_draws_terms_by_their_probabilities() {
    let mut server = Server::start(&model("llama"), &["--http=127.0.0.1:0"]);
    let (address, grammar) = (server.http_address(), r#"root ::= "The" | "He" | "No" | "You""#);
    let ranked =
        post(&address, "/v1/rank", &json!({"prompt": "Hi\n", "grammar": grammar})).json(200);
    let ranked = ranked["ranking"].as_array().unwrap();
    let draw = |temperature: f64, top_k: u32| -> Vec<Value> {
        let body = json!({
            "prompt": "Hi\n", "grammar": grammar, "temperature": temperature, "top_k": top_k,
            "n": 128, "seed": 1, "max_tokens": 1,
        });
        let mut reply = post(&address, COMPLETIONS, &body).json(200);
        reply["choices"].as_array_mut().unwrap().iter_mut().map(|it| it["text"].take()).collect()
    };
    for (temperature, top_k) in [(1.0, 4), (3.0, 2)] {
        let texts = draw(temperature, top_k);
        let weight = |at: usize| {
            let probability = ranked[at]["probability"].as_f64().unwrap();
            f64::from(at < top_k as usize) * probability.powf(1.0 / temperature)
        };
        for (at, candidate) in ranked.iter().enumerate() {
            let share = weight(at) / (0..4).map(weight).sum::<f64>();
            let count = texts.iter().filter(|&text| *text == candidate["text"]).count() as f64;
            let spread = (128.0 * share * (1.0 - share)).sqrt();
            assert!(
                (count - 128.0 * share).abs() <= 3.0 * spread,
                "{candidate}: {count} for {share}"
            );
        }
    }
}
