//! Divides the memory that is not fixed among the workspace, KV, the draft and read-ahead. Pins get
//! whatever is left.

use super::Failure;
use super::admission::Parked;
use super::sequence::Sequence;
use super::worker::Worker;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_base::memory::{Bytes, GIB, MIB};
use queuellm_cache::{KvLayout, Prices};
use queuellm_models::Capacity;

/// The share of the budget that is left free for requests that arrive in mid-pass.
const INTAKE_SHARE: u64 = 64;
/// What KV that overflows anyway leaves for reading weights ahead, and at most what share.
const READ_AHEAD_BYTES: u64 = 32 * MIB;
const READ_AHEAD_SHARE: u64 = 6;
/// What a pass's rows may take by spilling KV: if that overflows anyway, and if it would not.
const PASS_SHARES: [f64; 2] = [2.0 / 3.0, 0.25];
/// Memory that no pin wants is still worth this share of its price, so that idle pages go in the end.
const UNWANTED_PRICE: f64 = 1.0 / 16.0;

/// What the workspace and KV leave for requests that arrive in mid-pass.
pub fn intake_bytes(budget: u64, max_batch: usize) -> u64 {
    if max_batch > 1 { budget / INTAKE_SHARE } else { 0 }
}

/// What KV that overflows anyway leaves of so much memory, for reading weights ahead.
pub fn read_ahead_bytes(flexible: u64) -> u64 {
    READ_AHEAD_BYTES.min(flexible / READ_AHEAD_SHARE)
}

/// What a pass's rows may take of so much memory by spilling KV.
pub fn pass_share(flexible: u64, overflows: bool) -> u64 {
    (flexible as f64 * PASS_SHARES[usize::from(!overflows)]) as u64
}

/// What the next pass may take.
#[derive(Clone, Copy)]
pub struct Room {
    /// For its workspace and the open pages together.
    total: u64,
    workspace: u64,
    stack_bytes: u64,
}

impl Room {
    /// What so many open stacks leave.
    pub fn beside(self, stacks: usize) -> u64 {
        self.workspace.min(self.total.saturating_sub(stacks as u64 * self.stack_bytes))
    }
}

impl<B: Backend> Worker<B> {
    /// What the workspace and KV could hold together.
    pub fn flexible_bytes(&self) -> u64 {
        let held = self.scratch.held_bytes() + self.pool.borrow().held_bytes();
        self.shared.working().available_beside(held)
    }

    /// The stacks that the running requests have open or will add, until each holds its `slots`.
    pub fn stacks_to_come(&self, slots: impl Fn(&Sequence<B>) -> usize) -> usize {
        self.running.iter().map(|sequence| sequence.kv.stacks_for(slots(sequence))).sum()
    }

    /// What the workspace and KV leave for arrivals, which need none of a device's memory.
    pub fn intake_bytes(&self) -> u64 {
        if self.shared.device.is_some() { 0 } else { self.host_intake_bytes() }
    }

    /// Whether a workspace fits beside so many open stacks.
    pub fn has_room(&self, room: Room, needed: Capacity, stacks: usize, others: u64) -> bool {
        self.scratch.bytes(needed) + others <= room.beside(stacks)
            && self.scratch.suits_host(needed, self.host_intake_bytes())
    }

    fn host_intake_bytes(&self) -> u64 {
        intake_bytes(self.shared.ledger.limit(), self.settings.limits.max_batch)
    }

    /// Whether the tokens that are known already outgrow memory.
    fn overflows(&self) -> bool {
        let usage = self.pool.borrow().usage();
        let stacks = usage.resident + self.stacks_to_come(|sequence| sequence.tokens.len());
        usage.streamed > 0 || stacks as u64 * self.model.kv.stack_bytes() > self.flexible_bytes()
    }

    /// What the workspace and KV leave alone if they can.
    pub fn headroom(&self) -> u64 {
        let read_ahead = read_ahead_bytes(self.flexible_bytes());
        let draft = self.speculator.as_ref().map(|speculator| speculator.appetite(&self.running));
        self.intake_bytes() + draft.unwrap_or(0) + u64::from(self.overflows()) * read_ahead
    }

    pub fn room(&self) -> Room {
        let (pool, stack_bytes) = (self.pool.borrow(), self.model.kv.stack_bytes());
        let (usage, flexible) =
            (pool.usage(), self.flexible_bytes().saturating_sub(self.headroom()));
        let beside = |stacks: usize| flexible.saturating_sub(stacks as u64 * stack_bytes);
        let share = pass_share(flexible, self.overflows());
        let total = beside(usage.resident).max(share.min(beside(usage.resident - usage.spillable)));
        let seats = self.scratch.floor_bytes();
        Room {
            total: total.max(seats + self.running.len() as u64 * stack_bytes),
            workspace: flexible.saturating_sub(pool.floor_bytes()).max(seats),
            stack_bytes,
        }
    }

    /// Sizes the workspace and the caches for the planned rides. False if they do not fit.
    pub fn secure(&mut self, needed: Capacity) -> Result<bool> {
        let (open, headroom) = (self.stacks_to_come(Sequence::slots), self.headroom());
        let limit = self.room().beside(open);
        let has_trees = self.running.iter().any(|sequence| sequence.tree.riders() > 0);
        if has_trees && self.scratch.bytes(needed) > limit {
            return Ok(false);
        }
        self.running.iter_mut().for_each(|sequence| sequence.kv.shrink(sequence.slots()));
        let more = open - self.running.iter().map(|one| one.kv.open_stacks()).sum::<usize>();
        let others = more as u64 * self.model.kv.stack_bytes() + headroom;
        // A workspace that can shrink does so before any page is spilled.
        self.scratch.fit(needed, limit.min(self.scratch.ceiling().saturating_sub(others)));
        let growth = self.scratch.bytes(needed).saturating_sub(self.scratch.held_bytes());
        self.pool.borrow_mut().make_room(more, growth + headroom);
        for sequence in &mut self.running {
            if !sequence.kv.grow(sequence.slots())? {
                return Ok(false);
            }
        }
        let slack = self.scratch.held_bytes();
        Ok(self.scratch.fit(needed, limit.min(slack)))
    }

    /// Gives every running request a slot for one row. Where memory and disk cannot, the youngest
    /// are set aside, and one that is left alone fails.
    pub fn secure_seats(&mut self) -> Result<()> {
        let mut is_bare = false;
        while !self.grow_by_a_row()? {
            if !std::mem::replace(&mut is_bare, true) {
                self.give_up_extras();
            } else if self.running.len() > 1 {
                self.set_aside_youngest();
            } else {
                let cause = self.pool.borrow().fault().map(|fault| format!(": {fault}"));
                self.retire([Some(Err(Failure::Memory(format!(
                    "the request's KV cache has outgrown the {} memory budget{}",
                    Bytes(self.shared.working().limit()),
                    cause.unwrap_or_else(|| " and the spill quota".into()),
                ))))]);
            }
        }
        self.scratch.keep_seats(self.running.len());
        Ok(())
    }

    fn grow_by_a_row(&mut self) -> Result<bool> {
        for sequence in &mut self.running {
            if !sequence.kv.grow(sequence.kv.len() + 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn give_up_extras(&mut self) {
        self.scratch.keep_seats(self.running.len());
        self.scratch.fit(Capacity::default(), 0);
        self.speculator.iter_mut().for_each(|speculator| speculator.rest());
        for sequence in &mut self.running {
            sequence.kv.shrink(sequence.kv.len() + 1);
            sequence.drafting.drop_cache();
        }
    }

    /// Its pages go idle, so it computes again only those that others have needed the room of.
    pub fn set_aside_youngest(&mut self) {
        let Some(mut sequence) = self.running.pop() else { return };
        tracing::debug!("a request is set aside until there is room for its KV cache");
        sequence.kv.close(&sequence.tokens, None);
        let place = self.parked.partition_point(|other| other.sequence.is_older_than(&sequence));
        self.parked.insert(place, Parked { sequence, crowd: self.running.len() });
    }

    /// Lets idle pages go that are no longer worth their memory, and takes spilled ones back into
    /// memory that no weight has a use for.
    pub fn tend_pages(&mut self) -> Result<()> {
        let (ledger, headroom) = (&self.shared.ledger, self.headroom());
        let unwanted = ledger.spare().saturating_sub(self.cycle_bytes + self.cycle_bytes / 8);
        let discount = if ledger.spare() > self.cycle_bytes { UNWANTED_PRICE } else { 1.0 };
        let row_seconds = self.pace.compute.seconds(4 * PAGE_SLOTS) / (4 * PAGE_SLOTS) as f64;
        let mut pool = self.pool.borrow_mut();
        pool.charge_rent(Prices {
            byte_seconds: discount * self.pace.read_seconds(1),
            row_seconds,
        });
        // A little at a time, since nobody rides meanwhile.
        pool.reload(
            unwanted.min(self.shared.working().available()).saturating_sub(2 * headroom).min(GIB),
        )
    }

    /// What the engine could hand to callers that wait for memory, once this pass ends.
    pub fn yieldable_bytes(&self) -> u64 {
        if let Some(bytes) = self.scratch.optional_host_bytes() {
            return bytes;
        }
        let (pool, stack_bytes) = (self.pool.borrow(), self.model.kv.stack_bytes());
        let usage = pool.usage();
        let rides = self.stacks_to_come(|sequence| sequence.slots() + 1).max(self.running.len());
        let trees: usize = self.running.iter().map(|one| KvLayout::pages(one.tree.riders())).sum();
        let staying = (usage.resident + rides - trees).saturating_sub(usage.spillable) as u64;
        let kv = pool.held_bytes().saturating_sub(pool.floor_bytes().max(staying * stack_bytes));
        kv + self.scratch.held_bytes().saturating_sub(self.scratch.floor_bytes())
    }
}
