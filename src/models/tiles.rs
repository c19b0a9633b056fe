//! Takes a wide pass through a layer a tile of rows at a time.
//!
//! Only the residual is held for every row, and what goes into a mixture. The first tile holds on to the
//! bands that it uses, so that each is still read once.
//!
//! Routed experts need the rows of all tiles. So a tile that comes to a mixture runs the later tiles from
//! within that call, the last one runs the experts, and the tiles then finish the layer in reverse order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::Capacity;
use super::mixture::EARLY_EXPERTS;
use super::pass::{BUFFERS, Buffer};
use super::run::Run;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_io::{BandSource, HeldBand};

/// The size of a model's tiles, and the memory of the bands that they share.
#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub logit_rows: usize,
    /// Of the largest layer without its routed experts, or of the largest expert.
    pub layer_bytes: u64,
    pub head_bytes: u64,
}

impl Tiling {
    pub fn held_bytes(self, capacity: Capacity, tile: Capacity) -> u64 {
        let layer = u64::from(tile.rows < capacity.rows) * self.layer_bytes;
        layer.max(u64::from(tile.logit_rows < capacity.logit_rows) * self.head_bytes)
    }
}

/// The buffer that holds a named one for every row of the pass.
pub fn all_rows(buffer: Buffer) -> Buffer {
    Buffer(BUFFERS + EARLY_EXPERTS + buffer.0)
}

/// The bands that later tiles will use. Unset while there are no later tiles.
pub struct HeldBands<B: Backend>(RefCell<Option<BTreeMap<usize, HeldBand<B::Buffer>>>>);

impl<B: Backend> Default for HeldBands<B> {
    fn default() -> Self {
        Self(RefCell::new(None))
    }
}

impl<B: Backend> HeldBands<B> {
    /// Lets go of every band. Those that are visited from now on are held if there are several tiles.
    pub fn restart(&self, tiles: usize) {
        self.0.replace((tiles > 1).then(BTreeMap::new));
    }

    pub fn visit(
        &self,
        source: &dyn BandSource<B::Buffer>,
        band: usize,
        visit: &mut dyn FnMut(&B::Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        let Some(held) = &mut *self.0.borrow_mut() else { return source.visit(band, visit) };
        if let Some((buffer, start)) = held.get(&band) {
            return visit(buffer, *start);
        }
        held.extend(source.visit_and_hold(band, visit)?.map(|buffer| (band, buffer)));
        Ok(())
    }
}

impl<B: Backend> Run<'_, '_, B> {
    /// Takes the tiles that have not begun through the layer.
    pub fn run_later_tiles(&mut self) -> Result<()> {
        while let Some(tile) = self.caches.as_mut().expect("a layer has caches").next_tile()? {
            self.enter_tile(tile, &[]);
            self.model.network.layers[self.work.layer](self)?;
            self.save_tile(&[]);
        }
        Ok(())
    }

    /// These buffers, and those that last from layer to layer.
    fn lasting_and<'o>(&self, others: &'o [Buffer]) -> impl Iterator<Item = Buffer> + use<'o, B> {
        let lasting = self.model.network.lasting();
        others.iter().filter(|it| !lasting.contains(it)).chain(lasting).copied()
    }

    /// Fills the residual, these other buffers and the rotary angles with a tile's rows.
    pub fn enter_tile(&mut self, tile: Range<usize>, others: &[Buffer]) {
        let rows = Vec::from_iter(tile.clone());
        (self.work.rows, self.work.tile) = (rows.len(), tile);
        for buffer in self.lasting_and(others) {
            self.gather(all_rows(buffer), &rows, buffer);
        }
        for (all, angles) in self.work.angles_of_all_rows.iter().zip(&mut self.work.angles) {
            self.model.backend.gather(all, &rows, angles);
        }
    }

    /// Copies the tile's residual, and these other buffers, to those of all rows.
    pub fn save_tile(&mut self, others: &[Buffer]) {
        let (first, rows) = (self.work.tile.start, self.work.capacity.rows);
        for buffer in self.lasting_and(others) {
            let all = &mut *self.write(all_rows(buffer));
            self.model.backend.copy_rows(&self.read(buffer), first, (rows, all));
        }
    }
}
