//! The second promise, for searches.

use super::*;
use crate::budget::smallest_budget;
use crate::kv_cache::{kv_heavy_model, tight_server};
use crate::support::{arg, json_of, output_and_peak_rss, peak_rss, run_command, run_json};

#[test]
fn the_smallest_budget_holds_a_search_for_long_terms() {
    let folder = kv_heavy_model();
    let (model, list) = (arg(folder.path()), folder.path().join("terms.txt"));
    let terms = Vec::from_iter((0..6).map(|term| format!("{term}{}", "7".repeat(40))));
    std::fs::write(&list, terms.join("\n")).unwrap();
    let args = ["--grammar", arg(&list), "--max-tokens=50", "--draft-nodes=200", "--raw", "Hi"];
    let (budget, expected) = (smallest_budget(model, &args), run_json(model, &args));
    let (output, peak) =
        output_and_peak_rss(run_command(model, &args).arg(format!("--memory={budget}MiB")));
    assert!(peak <= budget << 20, "{peak} bytes in {budget} MiB");
    let tight = json_of(&output);
    assert_eq!(
        [&tight["token_ids"], &tight["logprobs"]],
        [&expected["token_ids"], &expected["logprobs"]]
    );
    assert!(terms.iter().any(|term| tight["text"] == *term), "{tight}");
}

#[tokio::test]
async fn rankings_share_a_budget_that_holds_none_of_their_trees() {
    let folder = kv_heavy_model();
    let model = arg(folder.path());
    let terms = Vec::from_iter((0..24).map(|term| format!("{term:02}{}", "7".repeat(30))));
    let request = |length| proto::RankRequest { exact: true, ..ranking(tokens(length), &terms) };
    let roomy = Server::start(model, &["--threads=1"]);
    let client = roomy.client().await;
    let expected = tokio::try_join!(rank(&client, request(5)), rank(&client, request(31))).unwrap();

    let (command, budget) = tight_server(model, 4, &[]);
    let server = Server::start_command(command);
    let client = server.client().await;
    let tight = tokio::try_join!(rank(&client, request(5)), rank(&client, request(31))).unwrap();
    assert_eq!(
        [outcome(&tight.0), outcome(&tight.1)],
        [outcome(&expected.0), outcome(&expected.1)]
    );
    assert!(tight.0.stats.unwrap().passes > 2);
    assert!(peak_rss(server.pid()).unwrap() <= budget);
}

#[tokio::test]
async fn a_hundred_thousand_terms_are_searched_within_the_budget() {
    let budget = smallest_budget(&model("llama"), &["Hi"]) + 100;
    let server = Server::start(&model("llama"), &[&format!("--memory={budget}MiB")]);
    let (client, terms) = (server.client().await, many_terms(100_000));
    load(&client, Source::Terms(terms.join("\n"))).await;
    let best = proto::RankRequest { top: Some(3), ..ranking(tokens(9), &[""; 0]) };
    let best = rank(&client, best).await.unwrap();
    assert!(best.complete && best.unexplored > 0.0 && best.stats.unwrap().lookahead_rows < 1000);
    assert_eq!(terms[best.ranking[0].index as usize], best.ranking[0].text);
    let sampling = Some(proto::Sampling { temperature: Some(0.0), ..Default::default() });
    let chosen = answer(&client, proto::GenerateRequest { sampling, ..tokens(9) }).await;
    assert_eq!(chosen.text, best.ranking[0].text);
    assert!(peak_rss(server.pid()).unwrap() <= budget << 20);
}
