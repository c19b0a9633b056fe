//! The part of `plan`'s text that says whether a draft earns its memory.

use std::io::{self, Write};

use super::output::figure;
use queuellm_base::memory::Bytes;
use queuellm_engine::estimate::{DraftEstimate, DraftGain};

pub fn write(draft: Option<&DraftEstimate>, out: &mut dyn Write) -> io::Result<()> {
    let Some(DraftEstimate { kind, typical_agreement, alone, together }) = draft else {
        return writeln!(out, "\nSpeculation is not counted. It usually saves time.");
    };
    let columns = if together.requests > 1 { &[alone, together][..] } else { &[alone] };
    writeln!(out)?;
    let mut row = |label: &str, cell: &dyn Fn(&DraftGain) -> String| {
        let cells: String = columns.iter().map(|gain| format!("{:>14}", cell(gain))).collect();
        writeln!(out, "{label:<32}{cells}")
    };
    row(&format!("the draft {kind}"), &|gain| format!("{} at a time", gain.requests))?;
    row("  memory", &|gain| Bytes(gain.memory_bytes).to_string())?;
    row("  tokens a second without it", &|gain| figure(gain.plain_tokens_per_second))?;
    for (index, outcome) in alone.by_agreement.iter().enumerate() {
        row(&format!("  speed if {} right", percent(outcome.agreement)), &|gain| match gain
            .by_agreement[index]
        {
            it if it.nodes == 0 && it.speedup > 0.95 => "unused".into(),
            it => format!("{:.1} times", it.speedup),
        })?;
    }
    writeln!(out)?;
    for gain in columns {
        let verdict = if gain.earns_its_memory { "earns" } else { "does not earn" };
        let condition = match gain.least_agreement {
            Some(least) => format!("it pays if {} of its guesses are right", percent(least)),
            None => "it would not pay however well it guessed".into(),
        };
        writeln!(
            out,
            "For {} at a time, the draft {verdict} its memory: {condition}.",
            gain.requests
        )?;
    }
    let typical = percent(*typical_agreement);
    writeln!(
        out,
        "The verdict assumes {typical}. The speeds and times above it leave speculation out."
    )
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
