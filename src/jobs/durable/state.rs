//! The states of a durable request, and the table of the requests that this process has to finish.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Weak;

use crate::journal::{JournalError, Problem};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::RequestHandle;

/// A request's state while its journal is open. `Halted` and `Ended` are final: a halted request goes
/// on when its journal is opened again.
#[derive(Clone)]
pub enum State {
    /// The journal is unfinished, and the engine does not have the request.
    Opened,
    Running(Weak<RequestHandle>),
    Halted(Halt),
    /// It finished, was cancelled, or reached its grammar's dead end. The journal says which.
    Ended,
}

impl State {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Halted(_) | Self::Ended)
    }
}

/// Why a request stopped before its end. It keeps its journal.
#[derive(Clone)]
pub struct Halt {
    pub error: ApiError,
    /// The cause will pass, so the request is tried again without a call.
    pub is_temporary: bool,
}

impl Halt {
    pub fn temporary(cause: impl Display) -> Self {
        let message = format!("{cause}; the request is kept, and will go on: send it again");
        Self { error: Kind::Unavailable.error(message), is_temporary: true }
    }

    pub fn lasting(error: impl Into<ApiError>) -> Self {
        Self { error: error.into(), is_temporary: false }
    }
}

impl From<JournalError> for Halt {
    fn from(error: JournalError) -> Self {
        let is_temporary = matches!(error.problem, Problem::Io(_) | Problem::Taken);
        Self { error: error.into(), is_temporary }
    }
}

enum Slot<T> {
    Running(T),
    /// With its key in [`Table::retries`].
    Waiting(u64),
}

/// The unfinished requests by id. Each is either running or waiting to be tried again, never both.
pub struct Table<T> {
    slots: HashMap<String, Slot<T>>,
    /// The waiting ids, oldest first.
    retries: BTreeMap<u64, String>,
}

impl<T: Clone> Table<T> {
    pub fn new() -> Self {
        Self { slots: HashMap::new(), retries: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn waiting(&self) -> usize {
        self.retries.len()
    }

    pub fn is_waiting(&self, id: &str) -> bool {
        matches!(self.slots.get(id), Some(Slot::Waiting(_)))
    }

    pub fn next_waiting(&self) -> Option<String> {
        self.retries.values().next().cloned()
    }

    pub fn running(&self, id: &str) -> Option<T> {
        self.slots.get(id).and_then(Slot::running)
    }

    pub fn all_running(&self) -> Vec<T> {
        self.slots.values().filter_map(Slot::running).collect()
    }

    pub fn set_running(&mut self, id: &str, request: T) {
        self.remove(id);
        self.slots.insert(id.to_owned(), Slot::Running(request));
    }

    /// Puts it last among those that wait.
    pub fn set_waiting(&mut self, id: &str) {
        self.remove(id);
        let turn = self.retries.last_key_value().map_or(0, |(last, _)| last + 1);
        self.retries.insert(turn, id.to_owned());
        self.slots.insert(id.to_owned(), Slot::Waiting(turn));
    }

    pub fn remove(&mut self, id: &str) {
        if let Some(Slot::Waiting(turn)) = self.slots.remove(id) {
            self.retries.remove(&turn);
        }
    }
}

impl<T: Clone> Slot<T> {
    fn running(&self) -> Option<T> {
        match self {
            Self::Running(request) => Some(request.clone()),
            Self::Waiting(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_one_state_and_retries_take_turns() {
        let mut table = Table::new();
        ["a", "b", "c", "a"].into_iter().for_each(|id| table.set_waiting(id));
        assert_eq!((table.len(), table.next_waiting().as_deref()), (3, Some("b")));
        table.set_running("b", 7);
        assert_eq!((table.len(), table.waiting(), table.running("b")), (3, 2, Some(7)));
        assert!(!table.is_waiting("b") && table.is_waiting("c") && table.running("c").is_none());
        table.set_waiting("b");
        assert!(table.all_running().is_empty());
        let turns = std::iter::from_fn(|| table.next_waiting().inspect(|id| table.remove(id)));
        assert_eq!(Vec::from_iter(turns), ["c", "a", "b"]);
        assert_eq!(table.len(), 0);
    }
}
