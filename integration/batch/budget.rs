//! Memory follows the budget, and not the input.

use super::*;
use crate::support::{json_of, output_and_peak_rss};

const MIB: u64 = 1 << 20;

fn peak_of(batch: &Batch, args: &[&str]) -> (Value, u64) {
    let (output, peak) = output_and_peak_rss(&mut batch.command(args));
    (json_of(&output), peak)
}

#[test]
fn a_hundred_thousand_lines_need_no_more_memory_than_ten_thousand() {
    let peaks = [10_000, 100_000].map(|count| {
        let body = json!({"prompt": [7], "max_tokens": 1});
        let template = line("ID", body);
        let lines = (0..count).map(|n| template.replace("ID", &format!("request-{n:040}")));
        let batch = Batch { model: model("thinker"), ..Batch::new(String::from_iter(lines)) };
        ["answered", "answered_before"].map(|figure| {
            // Passes as wide as timing happens to make them would move the peak.
            let args = ["--memory=256MiB", "--no-speculation", "--max-batch=64"];
            let (summary, peak) = peak_of(&batch, &args);
            assert_eq!(summary[figure], count);
            peak
        })
    });
    // Sixteen bytes for each line would be more than this.
    let slack = MIB + MIB / 4;
    assert!(peaks[0].iter().zip(peaks[1]).all(|(few, many)| many <= few + slack), "{peaks:?}");
}

#[test]
fn a_tight_budget_delays_lines_and_fails_none() {
    let schema = |n: u32| json!({"type": "json_schema", "json_schema": {"schema": {"const": n}}});
    let bodies = (0..18).map(|n| match n % 3 {
        0 => json!({"prompt": "a", "response_format": schema(n), "max_tokens": 9}),
        1 => json!({"prompt": "b", "n": 24, "max_tokens": 4000, "logprobs": 20, "grammar": "root ::= [a-z]"}),
        _ => json!({"prompt": vec![n; 300], "max_tokens": 0, "echo": true, "logprobs": 64}),
    });
    let input = String::from_iter(bodies.enumerate().map(|(n, body)| line(&n.to_string(), body)));
    let (roomy, tight) = (Batch::new(&input), Batch::new(&input));
    roomy.run(&["--memory=1GiB"], 0);
    let (summary, peak) = peak_of(&tight, &["--memory=72MiB"]);
    assert!(peak <= 72 * MIB, "{summary}");
    assert!(tight.results() == roomy.results());
}
