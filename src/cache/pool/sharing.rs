//! Finds the pages that a sequence begins with, in memory and among the kept prefixes.

use std::cmp::Reverse;
use std::io;
use std::rc::Rc;

use super::Pool;
use crate::Block;
use crate::catalog::{Entry, Key, common_prefix};
use crate::file::Place;
use crate::kept::format::{self, Record};
use crate::kept::{Purpose, Run, touch};
use crate::scores::Scores;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_text::TokenId;

/// The pages that hold the start of some tokens. The last may hold other tokens too.
#[derive(Default)]
pub struct Match {
    pub keys: Vec<Key>,
    pub tokens: usize,
    /// How many of those have the scores that were asked for.
    pub scored: usize,
    /// A page of each kept file that this use renews.
    renewed: Vec<Place>,
}

/// A page that its sequence has finished with.
pub struct Sealed<'a, B: Backend> {
    pub parent: Key,
    pub index: usize,
    pub tokens: &'a [TokenId],
    pub scores: Scores,
    pub block: Block<B>,
    pub maker: u64,
    pub is_private: bool,
}

impl<B: Backend> Pool<B> {
    pub fn shares_prefixes(&self) -> bool {
        self.root.is_some()
    }

    /// Takes over an open block, and holds the page for its sequence.
    pub(crate) fn seal(&mut self, page: Sealed<'_, B>) -> Key {
        let Sealed { parent, index, tokens, scores, block, maker, is_private } = page;
        self.open -= 1;
        let key = self.hold_new(parent, index, tokens.into(), scores, maker);
        // Where two sequences computed one page, their bits are the same.
        self.catalog.update(key, |entry| {
            entry.block = entry.block.take().or(Some(block));
            entry.is_private = is_private && (entry.is_private || entry.maker == maker);
        });
        key
    }

    /// Holds what the catalog has of `tokens`, until it is released.
    pub(crate) fn find(&mut self, tokens: &[TokenId], score_width: usize) -> Match {
        let mut found = Match::default();
        let Some(mut parent) = self.root else { return found };
        for page in tokens.chunks(PAGE_SLOTS) {
            let Some((key, count)) = self.catalog.closest_child(parent, page) else { break };
            let entry = &self.catalog[key];
            if entry.is_lost() {
                break;
            }
            if found.scored == found.tokens {
                found.scored += entry.scores.positions_with(score_width).min(count);
            }
            self.catalog.update(key, |entry| entry.users += 1);
            found.keys.push(key);
            found.tokens += count;
            if count < PAGE_SLOTS {
                break;
            }
            parent = key;
        }
        found
    }

    /// Enters and holds what the kept files have of `tokens`. Its `scored` counts the tokens before
    /// the first file whose scores are poorer than the catalog's.
    pub(crate) fn find_kept(&mut self, tokens: &[TokenId], least: Purpose) -> Match {
        let (mut found, mut poorer_from) = (Match::default(), None);
        let Some(mut parent) = self.root else { return found };
        let (page, mut index) = (|index| tokens.chunks(PAGE_SLOTS).nth(index).unwrap_or(&[]), 0);
        while let Some(run) = self.kept.open(parent, &tokens[index * PAGE_SLOTS..], least) {
            let (first, Run { pages, is_renewed }) = (index, run);
            found.renewed.extend(is_renewed.then(|| pages[0].1.clone()));
            for (Record { tokens, scores, .. }, place) in pages {
                let count = common_prefix(&tokens, page(index));
                let known = self.catalog.get(parent.then(&tokens));
                // Its users may have computed without a lost page, so it stays lost until they go back.
                if count == 0 || known.is_some_and(Entry::is_lost) {
                    break;
                } else if known.is_some_and(|entry| !scores.covers(&entry.scores)) {
                    poorer_from.get_or_insert(first * PAGE_SLOTS);
                }
                let key = self.hold_new(parent, index, tokens, scores, 0);
                if self.catalog[key].place.as_ref().is_none_or(Place::is_spill) {
                    self.set_place(key, Some(place));
                }
                found.keys.push(key);
                found.tokens = index * PAGE_SLOTS + count;
                if count < PAGE_SLOTS {
                    break;
                }
                (parent, index) = (key, index + 1);
            }
            if index == first {
                break;
            }
        }
        touch(found.renewed.iter());
        Match { scored: poorer_from.unwrap_or(found.tokens), ..found }
    }

    /// Writes the pages of `tokens` that the files for this purpose lack, unless that adds fewer
    /// than `least` tokens.
    pub(crate) fn keep(&mut self, tokens: &[TokenId], purpose: Purpose, least: usize) {
        let would_expire_at_once = purpose == Purpose::Reused && self.kept.expiry.is_zero();
        if tokens.len() < least || self.kept.quota == 0 || would_expire_at_once {
            return;
        }
        let on_disk = self.find_kept(tokens, purpose);
        // Each file adds a share of those before it, so that a long chat does not take hundreds.
        let share = if purpose == Purpose::Checkpoint { 0 } else { on_disk.scored / 8 };
        if tokens.len() >= on_disk.scored + least.max(share) {
            self.write_missing(tokens, &on_disk, purpose);
        }
        self.release(&on_disk.keys, true);
    }

    /// Removes the checkpoints of `tokens`, but for those that a sequence still uses.
    pub(crate) fn discard_checkpoints(&mut self, tokens: &[TokenId]) {
        let Some(mut key) = self.root else { return };
        for page in tokens.chunks_exact(PAGE_SLOTS) {
            key = key.then(page);
            if self.catalog.get(key).is_none_or(|entry| entry.users == 0) {
                self.kept.remove_checkpoint(key);
            }
        }
    }

    fn write_missing(&mut self, tokens: &[TokenId], on_disk: &Match, purpose: Purpose) {
        let found = self.find(tokens, 0);
        let page_bytes = |key: &Key| {
            let entry = &self.catalog[*key];
            self.layout.saved_block_bytes()
                + format::data_offset(format::record_bytes(
                    self.layout,
                    &entry.tokens,
                    &entry.scores,
                ))
        };
        let mut total = 0;
        // The last page may go on with another request's tokens.
        let ends_in_private = found.keys.last().is_some_and(|&key| self.catalog[key].is_private);
        let pages = if ends_in_private { found.tokens / PAGE_SLOTS } else { found.keys.len() };
        let within_quota = found.keys[..pages].iter().take_while(|key| {
            total += page_bytes(key);
            total <= self.kept.quota
        });
        let keys = &found.keys[..within_quota.count()];
        let missing = keys.get(on_disk.scored / PAGE_SLOTS..).unwrap_or(&[]);
        let mut rest = missing;
        while !rest.is_empty() {
            match self.write_run(rest, purpose) {
                Ok(count) => rest = &rest[count..],
                Err(cause) => {
                    if !std::mem::replace(&mut self.has_warned_of_keeping, true) {
                        let folder = self.kept.folder.display();
                        tracing::warn!("cannot keep a prompt's state in {folder}: {cause}");
                    }
                    break;
                }
            }
        }
        let written = missing.iter().filter_map(|&key| self.catalog[key].place.as_ref());
        touch(on_disk.renewed.iter().chain(written.filter(|place| !place.is_spill())));
        self.release(&found.keys, true);
    }

    /// Notes that a sequence was spared the computing of these pages.
    pub(crate) fn mark_reused(&mut self, keys: &[Key], is_private: bool) {
        for &key in keys {
            let was_reused = self.catalog.update(key, |entry| {
                entry.is_private &= is_private;
                std::mem::replace(&mut entry.was_reused, true)
            });
            if !was_reused {
                self.policy.note(true);
            }
        }
    }

    /// An open block that begins as a copy of a page. `None` if there is no room, or it was damaged.
    pub(crate) fn reopen(&mut self, key: Key) -> Result<Option<Vec<B::Page>>> {
        if !self.add_open(1) {
            return Ok(None);
        }
        let copy = self.copy_of(key);
        self.open -= usize::from(!matches!(copy, Ok(Some(_))));
        copy
    }

    /// Lets go of pages. Those that nobody else holds go idle, if they are worth remembering.
    pub(crate) fn release(&mut self, keys: &[Key], are_worth_remembering: bool) {
        for &key in keys {
            let Entry { was_reused, is_private, index, .. } = self.catalog[key];
            let rank = (self.policy.due(was_reused), Reverse(index));
            self.catalog.update(key, |entry| {
                (entry.users, entry.rank) = (entry.users - 1, rank);
                // A kept file is found again by its name, and must not stay open meanwhile.
                entry.place.take_if(|place| entry.users == 0 && !place.is_spill());
            });
            let is_idle = self.catalog.get(key).is_some_and(|entry| entry.users == 0);
            let may_stay = self.root.is_some() && !is_private;
            if is_idle && !(may_stay && (are_worth_remembering || was_reused)) {
                self.forget(key);
            }
        }
    }

    /// Holds a page, which it enters if it is new. Better scores replace poorer, if memory allows.
    fn hold_new(
        &mut self,
        parent: Key,
        index: usize,
        tokens: Rc<[TokenId]>,
        scores: Scores,
        maker: u64,
    ) -> Key {
        let key = parent.then(&tokens);
        if self.catalog.get(key).is_some() {
            self.catalog.update(key, |entry| entry.users += 1);
        } else {
            self.catalog.insert(key, Entry::new(parent, index, tokens, maker));
        }
        let known = &self.catalog[key].scores;
        let is_better = self.root.is_some() && scores.covers(known) && !known.covers(&scores);
        let bytes = self.catalog_memory.bytes() + scores.bytes();
        if is_better && self.catalog_memory.resize(bytes).is_ok() {
            self.catalog.update(key, |entry| entry.scores = scores);
        }
        key
    }

    /// Writes one file that begins with the first of these pages, and returns how many it took.
    fn write_run(&mut self, keys: &[Key], purpose: Purpose) -> io::Result<usize> {
        let Self { backend, layout, catalog, kept, meter, staging, .. } = self;
        let mut header_bytes = format::PREAMBLE_BYTES;
        let records = keys.iter().take(format::MOST_PAGES).map_while(|&key| {
            let Entry { tokens, scores, .. } = &catalog[key];
            header_bytes += format::record_bytes(*layout, tokens, scores);
            (header_bytes <= format::MOST_HEADER_BYTES).then(|| Record {
                tokens: Rc::clone(tokens),
                scores: scores.clone(),
                checksums: vec![0; layout.layers].into(),
            })
        });
        let mut damaged = None;
        let save = |page: usize, layer, buffer: &mut [u8]| {
            let saved = catalog[keys[page]].save(&**backend, layout.shape, layer, meter, buffer);
            damaged = matches!(saved, Ok(false)).then_some(keys[page]);
            match saved.map_err(io::Error::other)? {
                true => Ok(()),
                false => Err(io::Error::other("one of its pages is damaged")),
            }
        };
        let run = (catalog[keys[0]].parent, purpose);
        let written = kept.write(run, records.collect(), staging, save);
        damaged.into_iter().for_each(|key| self.condemn(key));
        let written = written?;
        let count = written.len();
        for (&key, (_, place)) in keys.iter().zip(written) {
            self.set_place(key, Some(place));
        }
        Ok(count)
    }
}
