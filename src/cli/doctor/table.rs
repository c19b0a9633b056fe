//! The findings, as a Markdown table that is printed a row at a time.

use std::fmt::Display;

use crate::cli::output;
use queuellm_base::error::Result;

pub struct Table {
    pub failures: usize,
}

impl Table {
    pub fn begin() -> Result<Self> {
        print(["Part", "Check", "Result"], "Detail")?;
        output::print_line("|--------|--------------|--------|--------|")?;
        Ok(Self { failures: 0 })
    }

    /// A fact that is neither good nor bad.
    pub fn note(&self, part: &str, check: &str, detail: impl Display) -> Result<()> {
        print([part, check, ""], detail)
    }

    pub fn add(&mut self, part: &str, check: &str, outcome: Result<String>) -> Result<()> {
        match outcome {
            Ok(detail) => print([part, check, "ok"], detail),
            Err(error) => {
                self.failures += 1;
                print([part, check, "FAILED"], error)
            }
        }
    }
}

fn print([part, check, result]: [&str; 3], detail: impl Display) -> Result<()> {
    let detail = detail.to_string().replace('\n', " ").replace('|', "\\|");
    let detail = output::printable(detail.trim());
    output::print_line(format_args!("| {part:<6} | {check:<12} | {result:<6} | {detail} |"))
}
