//! Rank, at each of its doors.

use serde_json::{Value, json};
use tonic::Code;

use super::*;
use crate::support::http::post;
use crate::support::{arg, queuellm, temp_dir};

#[tokio::test]
async fn log_probabilities_have_the_bits_of_each_candidate_alone() {
    let candidates = ["the", "the blue sky", "the blue sea", "Quixotic zigzags, 12"];
    for name in FAMILIES {
        let servers =
            [&["--threads=2"][..], ROW_BY_ROW].map(|args| Server::start(&model(name), args));
        let (wide, narrow) = (servers[0].client().await, servers[1].client().await);
        // With no token before the root, and with a tree that crosses a page.
        for (prompt, exact) in [(tokens(1), true), (tokens(29), false)] {
            let request = proto::RankRequest { exact, ..ranking(prompt.clone(), &candidates) };
            let ranked = rank(&wide, request.clone()).await.unwrap();
            assert_eq!((ranked.ranking.len(), ranked.stats.unwrap().passes), (4, 1), "{name}");
            assert!(ranked.complete && ranked.unexplored == 0.0);
            let total: f64 = ranked.ranking.iter().map(|it| it.probability).sum();
            assert!((total - 1.0).abs() < 1e-9 && ranked.ranking.is_sorted_by_key(|it| -it.score));
            for candidate in &ranked.ranking {
                let alone = scores_after(&wide, &prompt.token_ids, &candidate.token_ids).await;
                let text = String::from_iter(alone.iter().map(|it| &*it.text));
                assert_eq!([&*text, &candidate.text], [candidates[candidate.index as usize]; 2]);
                let alone = Vec::from_iter(alone.iter().map(|it| it.logprob));
                assert_eq!(candidate.token_logprobs, alone, "{name}: {text}");
                assert_eq!(candidate.logprob, alone.into_iter().map(f64::from).sum::<f64>());
                assert!(!exact || candidate.score == candidate.logprob);
            }
            let slowly = rank(&narrow, request).await.unwrap();
            assert_eq!(outcome(&slowly), outcome(&ranked), "{name}");
            assert_eq!(slowly.stats.unwrap().lookahead_rows, ranked.stats.unwrap().lookahead_rows);
            assert!(slowly.stats.unwrap().passes >= slowly.stats.unwrap().lookahead_rows);
        }
    }
}

#[tokio::test]
async fn a_search_finds_what_scoring_everything_does() {
    let terms = many_terms(300);
    let schedules = [&[][..], ROW_BY_ROW, &["--draft-nodes=70"]];
    let servers = schedules.map(|args| Server::start(&model("llama"), args));
    let client = servers[0].client().await;
    for exact in [false, true] {
        let all = proto::RankRequest { exact, ..ranking(tokens(9), &terms) };
        let all = rank(&client, all).await.unwrap();
        assert_eq!((all.ranking.len(), all.stats.unwrap().passes), (300, 1));

        for max_rows in [None, Some(2)] {
            let mut found = Vec::new();
            for server in &servers {
                let client = server.client().await;
                load(&client, Source::Terms(terms.join("\n"))).await;
                let of_grammar = ranking(tokens(9), &[""; 0]);
                found.push(
                    rank(&client, proto::RankRequest { max_rows, exact, ..of_grammar })
                        .await
                        .unwrap(),
                );
            }
            assert!(found.iter().all(|other| outcome(other) == outcome(&found[0])));
            let (best, unexplored, complete) = outcome(&found[0]);
            assert_eq!(complete, max_rows.is_none());
            let scored = |it: &proto::RankedCandidate| (it.index, it.score, it.logprob);
            if complete {
                assert!(best.iter().map(scored).eq(all.ranking[..10].iter().map(scored)));
                let rows = |it: &proto::RankResponse| it.stats.unwrap().lookahead_rows;
                assert!(2 * rows(&found[1]) < rows(&all), "{} of {}", rows(&found[1]), rows(&all));
            }
            // What was left out weighs no more than is said.
            let weight = |it: &proto::RankedCandidate| it.score.exp() / it.probability;
            let missed = 1.0 - weight(&best[0]) / weight(&all.ranking[0]);
            assert!(0.0 < missed && missed <= unexplored, "{missed} and {unexplored}");
        }
    }
}

#[tokio::test]
async fn http_and_batches_give_the_same_ranking() {
    let mut server = Server::start(&model("thinker"), &["--http=127.0.0.1:0"]);
    let (address, client) = (server.http_address(), server.client().await);
    let prompt = proto::GenerateRequest { messages: chat("Hi", 0).messages, ..Default::default() };
    let ranked = rank(&client, ranking(prompt, &["no", "yes"])).await.unwrap();
    let entry = |it: &proto::RankedCandidate| {
        json!({
            "index": it.index, "text": it.text, "probability": it.probability as f32,
            "token_ids": it.token_ids,
        })
    };
    let expected = Vec::from_iter(ranked.ranking.iter().map(entry));
    let check = |body: &Value| {
        let entries = body["ranking"].as_array().unwrap().iter().map(|it| {
            let probability = it["probability"].as_f64().unwrap() as f32;
            json!({"index": it["index"], "text": it["text"], "probability": probability, "token_ids": it["token_ids"]})
        });
        assert_eq!(Vec::from_iter(entries), expected, "{body}");
        assert_eq!((&body["object"], &body["complete"]), (&json!("ranking"), &json!(true)));
        assert_eq!(body["usage"]["total_tokens"], ranked.prompt_tokens);
    };

    load(&client, Source::Gbnf(r#"root ::= "yes" | "no""#.into())).await;
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let bodies = [
        json!({"messages": messages, "candidates": ["no", "yes"]}),
        json!({"messages": messages, "grammar": r#"root ::= "yes" | "no""#}),
        json!({"messages": messages, "grammar_name": "terms"}),
    ];
    bodies.iter().for_each(|body| check(&post(&address, "/v1/rank", body).json(200)));

    let folder = temp_dir();
    let [input, list] = ["in.jsonl", "terms.txt"].map(|name| folder.path().join(name));
    let bodies = [&bodies[0], &bodies[1], &json!({"messages": messages})];
    let line = |(id, body): (usize, _)| json!({"custom_id": id.to_string(), "url": "/v1/rank", "body": body});
    let lines = Vec::from_iter(bodies.into_iter().enumerate().map(|it| line(it).to_string()));
    std::fs::write(&input, lines.join("\n")).unwrap();
    std::fs::write(&list, "no\nyes\n").unwrap();
    let output = folder.path().join("out.jsonl");
    let mut command = queuellm();
    command.args(["batch", "-q", "-m", &model("thinker"), "-i", arg(&input), "-o", arg(&output)]);
    command.args(["--grammar", arg(&list)]);
    // The second run finds every line answered.
    (0..2).for_each(|_| assert!(command.status().unwrap().success()));
    let records = std::fs::read_to_string(output).unwrap();
    let records = Vec::from_iter(records.lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(records.len(), 3);
    records.iter().for_each(|record| check(&record["response"]["body"]));
}

#[tokio::test]
async fn what_cannot_be_ranked_is_refused_with_its_cause() {
    let mut server = Server::start(&model("llama"), &["--http=127.0.0.1:0"]);
    let (address, client) = (server.http_address(), server.client().await);
    let none = ranking(tokens(3), &[""; 0]);
    assert_eq!(rank(&client, none.clone()).await.unwrap_err().code(), Code::FailedPrecondition);
    load(&client, Source::Gbnf(r#"root ::= "a" (", a")*"#.into())).await;
    let good = ranking(tokens(3), &["a", "b"]);
    let asking = |request| proto::RankRequest { request: Some(request), ..good.clone() };
    for (request, cause) in [
        (none, "grammar is not a list to rank"),
        (ranking(tokens(3), &["a", "b", "a"]), "have \"a\" twice"),
        (ranking(tokens(3), &["a", ""]), "must have 1 to 1024 bytes"),
        (ranking(tokens(3), &["7".repeat(128)]), "1 to 127 tokens"),
        (ranking(tokens(4095), &["77"]), "leaves 1 of the context"),
        (ranking(tokens(3), &many_terms(4097)), "top must be set"),
        (proto::RankRequest { top: Some(0), ..good.clone() }, "top must be from 1 to 4096"),
        (proto::RankRequest { grammar: "terms".into(), ..good.clone() }, "together with a grammar"),
        (
            asking(proto::GenerateRequest { max_tokens: Some(4), ..tokens(3) }),
            "max_tokens does not apply",
        ),
        (asking(proto::GenerateRequest { durable: true, ..tokens(3) }), "request.durable"),
        (asking(Default::default()), "request.prompt"),
    ] {
        let status = rank(&client, request).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(cause),
            "{status}"
        );
    }
    for (body, param) in [
        (json!({"prompt": "a"}), "candidates"),
        (json!({"prompt": "a", "candidates": []}), "candidates"),
        (json!({"prompt": "a", "candidates": ["a", 1]}), "candidates[1]"),
        (json!({"prompt": ["a", "b"], "candidates": ["a"]}), "prompt"),
        (json!({"prompt": "a", "candidates": ["a"], "stream": true}), "stream"),
        (json!({"candidates": ["a"]}), "messages"),
    ] {
        assert_eq!(post(&address, "/v1/rank", &body).json(400)["error"]["param"], param, "{body}");
    }

    let locked = Server::start(&model("llama"), &["--require-grammar"]);
    let status = rank(&locked.client().await, good).await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
}
