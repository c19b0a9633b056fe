//! Errors and warnings about a place in a grammar's source.

use super::GrammarError;
use super::location::Location;

const MAX_WARNINGS: usize = 20;

/// What is wrong with a source, and at which byte.
#[derive(Debug)]
pub struct Fault {
    at: usize,
    cause: String,
}

impl Fault {
    pub fn new(at: usize, cause: impl Into<String>) -> Self {
        Self { at, cause: cause.into() }
    }

    pub fn into_error(self, source: &str) -> GrammarError {
        GrammarError::Invalid(self.describe(source))
    }

    fn describe(&self, source: &str) -> String {
        format!("{}: {}", Location::of(source, self.at), self.cause)
    }
}

#[derive(Default)]
pub struct Warnings {
    first: Vec<Fault>,
    others: usize,
}

impl Warnings {
    pub fn add(&mut self, at: usize, cause: impl FnOnce() -> String) {
        if self.first.len() < MAX_WARNINGS {
            self.first.push(Fault::new(at, cause()));
        } else {
            self.others += 1;
        }
    }

    pub fn describe(mut self, source: &str) -> Vec<String> {
        self.first.sort_by_key(|warning| warning.at);
        let others = (self.others > 0).then(|| format!("and {} more warnings", self.others));
        self.first.iter().map(|warning| warning.describe(source)).chain(others).collect()
    }
}
