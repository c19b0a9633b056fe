//! Finds blocks in the prefix store, and writes those that it lacks.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use super::sharing::{Match, pages_to_resume};
use super::{Held, Pool, Reach};
use crate::block_table::{BlockEntry, BlockId};
use crate::file::DiskLocation;
use crate::index::{Key, Node, common_prefix};
use crate::prefix_store::format::{self, PageRecord};
use crate::prefix_store::{Purpose, Run, touch};
use crate::resume_points::pages_at_end;
use crate::scores::Scores;
use crate::{Group, KvLayout};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_text::TokenId;

/// What the prefix store has of some tokens.
#[derive(Default)]
pub struct Stored {
    pub held: Held,
    /// By group and page, how many of the tokens its block has.
    counts: BTreeMap<(usize, usize), usize>,
    /// The first page of the first file whose scores are poorer than the index's.
    poorer_from: Option<usize>,
    /// A page of each file that this use renews.
    renewed: Vec<DiskLocation>,
}

impl Stored {
    /// How many of a page's tokens need no writing. The first group's files have the scores.
    fn count(&self, group: usize, page: usize) -> usize {
        let is_poorer = group == 0 && self.poorer_from.is_some_and(|first| page >= first);
        self.counts.get(&(group, page)).copied().filter(|_| !is_poorer).unwrap_or(0)
    }
}

impl<B: Backend> Pool<B> {
    /// Enters and holds what the files that last as long as those for `least` have of `tokens`.
    pub(crate) fn find_stored(&mut self, tokens: &[TokenId], least: Purpose) -> Stored {
        let mut found = Stored::default();
        let Some(root) = self.root.filter(|_| self.store.quota > 0) else { return found };
        // The key before each page, as far as it has been needed, and how many pages are held.
        let (mut parents, mut entered) = (vec![root], 0);
        let (pages, mut reach) = (Vec::from_iter(tokens.chunks(PAGE_SLOTS)), usize::MAX);
        for (group, sizes) in self.layout.clone().groups().iter().enumerate() {
            let mut page = 0;
            while page < pages.len().min(reach) {
                while parents.len() <= page {
                    parents.push(parents[parents.len() - 1].then(pages[parents.len() - 1]));
                }
                let rest = &tokens[page * PAGE_SLOTS..];
                let run = self.store.open(group, parents[page], rest, least);
                let whole = run.map_or(0, |run| {
                    for earlier in std::mem::replace(&mut entered, page).min(page)..page {
                        let key = self.enter_page(
                            parents[earlier],
                            pages[earlier],
                            Scores::default(),
                            false,
                        );
                        found.held.pages.push(key);
                    }
                    self.enter_run(run, (group, page, parents[page]), rest, &mut found)
                });
                // The files of a window or a state may begin at any page.
                match (sizes.is_full(), whole) {
                    (true, 0) => {
                        reach = page + usize::from(found.counts.contains_key(&(group, page)))
                    }
                    (true, _) => page += whole - 1,
                    (false, _) => {}
                }
                page += 1;
            }
        }
        touch(found.renewed.iter());
        found
    }

    /// Returns how many whole pages of `tokens` the run begins with.
    fn enter_run(
        &mut self,
        Run { pages, is_renewed }: Run,
        (group, first, mut parent): (usize, usize, Key),
        tokens: &[TokenId],
        found: &mut Stored,
    ) -> usize {
        found.renewed.extend(is_renewed.then(|| pages[0].1.clone()));
        let mut page = first;
        for ((record, location), wanted) in pages.into_iter().zip(tokens.chunks(PAGE_SLOTS)) {
            let PageRecord { tokens, scores, .. } = record;
            let count = common_prefix(&tokens, wanted);
            let id = BlockId { key: parent.then(&tokens), group };
            // Its users may have computed without a lost block, so it stays lost until they go back.
            if count == 0 || self.blocks.get(id).is_some_and(BlockEntry::is_lost) {
                break;
            }
            if group == 0 && self.index.get(id.key).is_some_and(|it| !scores.covers(&it.scores)) {
                found.poorer_from.get_or_insert(first);
            }
            found.held.pages.push(self.enter_page(parent, &tokens, scores, false));
            self.enter_block(id, page, 0);
            found.held.blocks.push(id);
            if self.blocks[id].location.as_ref().is_none_or(DiskLocation::is_spill) {
                self.set_location(id, Some(location));
            }
            let known = found.counts.entry((group, page)).or_default();
            *known = count.max(*known);
            if count < PAGE_SLOTS {
                break;
            }
            (parent, page) = (id.key, page + 1);
        }
        page - first
    }

    /// Writes what it takes to go on from as much of `tokens` as it can, unless that adds fewer than
    /// `least` tokens to the files for this purpose. True if those will reach the end of `tokens`.
    pub(crate) fn store(&mut self, tokens: &[TokenId], purpose: Purpose, least: usize) -> bool {
        let would_expire_at_once = purpose == Purpose::Reused && self.store.expiry.is_zero();
        if tokens.len() < least || self.store.quota == 0 || would_expire_at_once {
            return false;
        }
        self.collect_written();
        let on_disk = self.find_stored(tokens, purpose);
        let found = self.find(tokens, 0);
        let (pages, limit) = (&found.pages[..], self.storable_len(&found));
        // A state's file is found by whole pages.
        let step = if self.layout.state_group().is_some() { PAGE_SLOTS } else { 1 };
        let reach = |limit| Reach { step, ..Reach::up_to(limit) };
        let len = self.resumable_len((pages, tokens), reach(limit), |id, _| self.blocks.has(id));
        let stored = self.resumable_len((pages, tokens), reach(len), |id, page| {
            on_disk.count(id.group, page) >= PAGE_SLOTS.min(len.saturating_sub(page * PAGE_SLOTS))
        });
        // Each file adds a share of those before it, so that a long chat does not take hundreds.
        let share = if purpose == Purpose::Checkpoint { 0 } else { stored / 8 };
        let is_written =
            len >= stored + least.max(share) && self.write_missing(pages, len, &on_disk, purpose);
        self.release_all(&Held { pages: found.pages, blocks: Vec::new() });
        self.release_all(&on_disk.held);
        tokens.len() == if is_written { len } else { stored }
    }

    /// How many of the tokens are public, and fit in the quota.
    fn storable_len(&self, found: &Match) -> usize {
        let (groups, mut total) = (self.layout.groups(), 0);
        let fitting = found.pages.iter().enumerate().take_while(|&(page, &key)| {
            let Node { tokens, scores, is_private, .. } = &self.index[key];
            let is_stored = |group: &&Group| match group.is_recurrent() {
                true => page == 0,
                false => {
                    group.is_full() || page < self.layout.kept_window_pages(group, found.tokens)
                }
            };
            for group in groups.iter().filter(is_stored) {
                let header = format::data_offset(format::record_bytes(group, tokens, scores));
                total += group.saved_block_bytes() + header;
            }
            // The last page may go on with another request's tokens.
            let has_others = *is_private && (page + 1) * PAGE_SLOTS > found.tokens;
            total <= self.store.quota && !has_others
        });
        found.tokens.min(fitting.count() * PAGE_SLOTS)
    }

    /// Removes the checkpoints of `tokens`, but for those that a sequence still uses.
    pub(crate) fn discard_checkpoints(&mut self, tokens: &[TokenId]) {
        let Some(mut key) = self.root else { return };
        for page in tokens.chunks_exact(PAGE_SLOTS) {
            key = key.then(page);
            for group in (0..self.layout.groups().len()).filter(|_| !self.index.is_in_use(key)) {
                self.store.remove_checkpoint(BlockId { key, group });
            }
        }
    }

    /// A later state makes an earlier one useless.
    pub(crate) fn discard_state_checkpoint(&mut self, key: Key) {
        if let Some(group) = self.layout.state_group() {
            self.store.remove_superseded(BlockId { key, group });
        }
    }

    /// Calls `then`, perhaps on another thread, once every file that has been begun is whole or has failed.
    pub fn after_writes(&mut self, then: impl FnOnce() + Send + 'static) {
        self.store.writer.follow_with(then);
    }

    /// Waits for the files that have been begun. True if that changed anything.
    pub(crate) fn finish_writes(&mut self) -> bool {
        self.store.writer.wait();
        self.collect_written()
    }

    /// Tells blocks of the files that now hold them. True if there were any files.
    pub(super) fn collect_written(&mut self) -> bool {
        let mut has_any = false;
        while let Some(written) = self.store.take_written() {
            has_any = true;
            let pages = written.inspect_err(|cause| self.warn_of_storing(cause));
            for (id, location) in pages.unwrap_or_default() {
                if self.blocks.has(id) {
                    self.set_location(id, Some(location));
                }
            }
        }
        has_any
    }

    fn warn_of_storing(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.has_warned_of_storing, true) {
            let folder = self.store.folder.display();
            tracing::warn!("cannot keep a prompt's state in {folder}: {cause}");
        }
    }

    /// False if a file could not be begun.
    fn write_missing(
        &mut self,
        pages: &[Key],
        len: usize,
        on_disk: &Stored,
        purpose: Purpose,
    ) -> bool {
        let (mut held, mut outcome, end) = (Held::default(), Ok(()), KvLayout::pages(len));
        let mut used = on_disk.renewed.clone();
        for (group, sizes) in self.layout.clone().groups().iter().enumerate() {
            let wanted = match purpose {
                _ if sizes.is_recurrent() => end - 1..end,
                // Whoever keeps a prompt may go on from any part of it.
                Purpose::Prefix if self.layout.keeps_whole_windows() => 0..end,
                Purpose::Prefix => pages_at_end(sizes, len),
                _ => pages_to_resume(sizes, len),
            };
            let id = |page: usize| BlockId { key: pages[page], group };
            let missing = Vec::from_iter(wanted.filter(|&page| {
                on_disk.count(group, page) < PAGE_SLOTS.min(len - page * PAGE_SLOTS)
                    && self.blocks.has(id(page))
            }));
            for &page in &missing {
                self.update(id(page), |entry| entry.users += 1);
                held.blocks.push(id(page));
            }
            for run in missing.chunk_by(|a, b| a + 1 == *b) {
                let ids = Vec::from_iter(run.iter().copied().map(id));
                let mut rest = &ids[..];
                while !rest.is_empty() && outcome.is_ok() {
                    outcome = self.write_run(rest, purpose).map(|(count, first)| {
                        rest = &rest[count..];
                        used.push(first);
                    });
                }
            }
        }
        if let Err(cause) = &outcome {
            self.warn_of_storing(&cause.to_string());
        }
        self.after_writes(move || touch(used.iter()));
        self.release_all(&held);
        outcome.is_ok()
    }

    /// Begins one file with the first of these blocks. Returns how many it took, and where the first will lie.
    fn write_run(
        &mut self,
        ids: &[BlockId],
        purpose: Purpose,
    ) -> io::Result<(usize, DiskLocation)> {
        let Self { backend, layout, index, blocks, store, meter, staging, .. } = self;
        let (group, mut header_bytes) = (ids[0].group, format::PREAMBLE_BYTES);
        let sizes = &layout.groups()[group];
        let records = ids.iter().take(format::MOST_PAGES).map_while(|id| {
            let Node { tokens, scores, .. } = &index[id.key];
            let scores = if group == 0 { scores.clone() } else { Scores::default() };
            header_bytes += format::record_bytes(sizes, tokens, &scores);
            let (tokens, checksums) = (Rc::clone(tokens), vec![0; sizes.checksums()].into());
            (header_bytes <= format::MOST_HEADER_BYTES).then_some(PageRecord {
                tokens,
                scores,
                checksums,
            })
        });
        let mut damaged = None;
        let save = |page: usize, layer, buffer: &mut [u8]| {
            let saved = blocks[ids[page]].save(&**backend, sizes, layer, meter, buffer);
            damaged = matches!(saved, Ok(false)).then_some(ids[page]);
            match saved.map_err(io::Error::other)? {
                true => Ok(()),
                false => Err(io::Error::other("one of its pages is damaged")),
            }
        };
        let records = Vec::from_iter(records);
        let (count, run) = (records.len(), (ids, index[ids[0].key].parent, purpose));
        let first = store.write(run, records, &mut staging[..sizes.saved_bytes], save);
        damaged.into_iter().for_each(|id| self.condemn(id));
        Ok((count, first?))
    }
}
