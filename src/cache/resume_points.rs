//! The lengths of a sequence from which another is likely to go on.
//!
//! Full attention can go on from anywhere. A windowed layer needs the blocks of its window there, and
//! a recurrent one a snapshot of its state, so those are set aside as the sequence passes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Group, Slots};
use queuellm_backend::PAGE_SLOTS;

/// A chat's next prompt differs in this one's last tokens, where the template opens the reasoning.
const GENERATION_PROMPT_TOKENS: usize = 8;

/// The pages just after a point let a prompt be resumed to the token.
pub const PAGES_AFTER_POINT: usize = 2;

/// The last point in a prompt that a later one is sure to share, if it goes on from this one.
pub fn prompt_end(prompt_len: usize) -> usize {
    prompt_len.saturating_sub(GENERATION_PROMPT_TOKENS) / PAGE_SLOTS * PAGE_SLOTS
}

/// The pages of a window that serve to go on from a kept prompt's end. The first is a full one, since
/// a file is found by its first page's tokens.
pub fn pages_at_end(group: &Group, prompt_len: usize) -> Range<usize> {
    let end = prompt_end(prompt_len);
    group.first_page(end).min((end / PAGE_SLOTS).saturating_sub(1))..prompt_len.div_ceil(PAGE_SLOTS)
}

#[derive(Default)]
pub struct ResumePoints {
    /// Multiples of a page, each with whether something depends on it. The others are guesses.
    points: BTreeMap<usize, bool>,
    /// Any snapshot will do, and the later the better.
    pub awaits_checkpoint: bool,
}

impl ResumePoints {
    pub fn add(&mut self, tokens: usize, is_required: bool) {
        *self.points.entry(tokens / PAGE_SLOTS * PAGE_SLOTS).or_default() |= is_required;
    }

    pub fn is_required(&self, at: usize) -> bool {
        self.points.get(&at) == Some(&true)
    }

    /// Those that a pass may reach, from a length of `len`, in ascending order.
    pub fn in_pass(&self, len: usize, slots: Slots) -> BTreeMap<usize, bool> {
        let mut points: BTreeMap<_, _> =
            self.points.range(len + 1..).map(|(&at, &it)| (at, it)).collect();
        if self.awaits_checkpoint {
            let last_certain = (slots.end - slots.nodes) / PAGE_SLOTS;
            points.insert(last_certain.max(len / PAGE_SLOTS + 1) * PAGE_SLOTS, true);
        }
        points.split_off(&(slots.end + 1));
        points
    }

    /// `None` if no point has this page in its window. Otherwise whether a required one does.
    pub fn needing(&self, group: &Group, page: usize) -> Option<bool> {
        let sees =
            |at: usize| (group.first_page(at)..at / PAGE_SLOTS + PAGES_AFTER_POINT).contains(&page);
        self.points.iter().filter(|(at, _)| sees(**at)).map(|(_, &is_required)| is_required).max()
    }
}
