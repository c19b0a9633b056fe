//! The findings: a Markdown table that is printed a row at a time, or one JSON object at the end.

use std::fmt::Display;

use serde::Serialize;
use serde_json::json;

use crate::cli::output;
use queuellm_base::error::Result;

#[derive(Serialize)]
struct Finding {
    part: String,
    check: String,
    result: Outcome,
    detail: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    Failed,
    Note,
}

pub struct Table {
    pub failures: usize,
    /// Set for JSON.
    findings: Option<Vec<Finding>>,
}

impl Table {
    pub fn begin(is_json: bool) -> Result<Self> {
        if !is_json {
            print(["Part", "Check", "Result"], "Detail")?;
            output::print_line("|--------|--------------|--------|--------|")?;
        }
        Ok(Self { failures: 0, findings: is_json.then(Vec::new) })
    }

    /// A fact that is neither good nor bad.
    pub fn note(&mut self, part: &str, check: &str, detail: impl Display) -> Result<()> {
        self.record([part, check], Outcome::Note, detail.to_string())
    }

    pub fn add(&mut self, part: &str, check: &str, outcome: Result<String>) -> Result<()> {
        self.failures += usize::from(outcome.is_err());
        match outcome {
            Ok(detail) => self.record([part, check], Outcome::Ok, detail),
            Err(error) => self.record([part, check], Outcome::Failed, error.to_string()),
        }
    }

    fn record(&mut self, [part, check]: [&str; 2], result: Outcome, detail: String) -> Result<()> {
        let Some(findings) = &mut self.findings else {
            let result = match result {
                Outcome::Ok => "ok",
                Outcome::Failed => "FAILED",
                Outcome::Note => "",
            };
            return print([part, check, result], &detail);
        };
        findings.push(Finding { part: part.into(), check: check.into(), result, detail });
        Ok(())
    }

    /// Returns how many checks failed.
    pub fn end(self) -> Result<usize> {
        if let Some(findings) = self.findings {
            let report = json!({
                "version": env!("CARGO_PKG_VERSION"),
                "os": std::env::consts::OS,
                "arch": std::env::consts::ARCH,
                "failures": self.failures,
                "checks": findings,
            });
            output::print_line(format_args!("{report:#}"))?;
        }
        Ok(self.failures)
    }
}

fn print([part, check, result]: [&str; 3], detail: &str) -> Result<()> {
    let detail = detail.replace('\n', " ").replace('|', "\\|");
    let detail = output::printable(detail.trim());
    output::print_line(format_args!("| {part:<6} | {check:<12} | {result:<6} | {detail} |"))
}
