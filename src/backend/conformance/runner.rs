//! Runs the checks outside tests, where a failed assertion is a finding and not a crash.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use super::with_every_check;
use crate::Backend;
use queuellm_base::error::{Result, failed};

pub struct Check<B> {
    /// The operations that it is about: its module's name.
    pub group: &'static str,
    pub(super) name: &'static str,
    pub(super) body: fn(&B),
}

macro_rules! checks {
    ($backend:ty, $($module:ident::$check:ident),+) => {
        vec![$(Check::<$backend> {
            group: stringify!($module),
            name: stringify!($check),
            body: |backend| super::$module::$check(backend),
        }),+]
    };
}
pub(super) use checks;

pub fn every_check<B: Backend>() -> Vec<Check<B>> {
    with_every_check!(checks, B)
}

impl<B> Check<B> {
    pub fn run(&self, backend: &B) -> Result<()> {
        attempt(self.name, &|| (self.body)(backend))
    }
}

/// The error names the check, and the first value that was wrong.
pub fn attempt(name: &str, check: &dyn Fn()) -> Result<()> {
    thread_local!(static CHECKING: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !CHECKING.get() {
                report(panic);
            }
        }));
    });
    CHECKING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(check));
    CHECKING.set(false);
    outcome.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied()).unwrap_or("it panicked");
        failed!("{name}: {:.300}", text.replace('\n', " "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_check_is_an_error_that_names_it() {
        let check =
            Check::<u32> { group: "", name: "is_even", body: |n| assert!(n % 2 == 0, "{n}") };
        assert_eq!(check.run(&2), Ok(()));
        assert_eq!(check.run(&3), Err(failed!("is_even: 3")));
    }
}
