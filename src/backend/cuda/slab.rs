//! The pages of like layers, cut from as few blocks as the driver's rounding allows.

use std::sync::Arc;

use super::device::Memory;
use super::driver::Address;
use super::pool::{Block, Pool};
use queuellm_base::error::Result;

/// Rounding may add this share to what the pages would take one by one.
const WASTE_SHARE: u64 = 16;

/// The sole owner of its bytes of a slab, which is freed with its last page.
pub struct Page {
    slab: Arc<Block>,
    offset: usize,
    pub len: usize,
}

/// How many pages each block holds.
fn split(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let sizes = move |most| (0..count).step_by(most).map(move |first| most.min(count - first));
    let bytes = |most| sizes(most).map(|pages| Memory::footprint(pages * len)).sum::<u64>();
    let allowed = bytes(1) + bytes(1) / WASTE_SHARE;
    sizes((1..=count).rev().find(|&most| bytes(most) <= allowed).unwrap_or(1))
}

impl Page {
    pub fn slab_bytes(len: usize, count: usize) -> u64 {
        split(len, count).map(|pages| Memory::footprint(pages * len)).sum()
    }

    pub fn address(&self) -> Address {
        self.slab.address() + self.offset as u64
    }

    pub fn slab(pool: &Arc<Pool>, len: usize, count: usize) -> Result<Vec<Self>> {
        let mut pages = Vec::with_capacity(count);
        for count in split(len, count) {
            let slab = Arc::new(pool.block(count * len)?);
            let page = |index| Self { slab: Arc::clone(&slab), offset: index * len, len };
            pages.extend((0..count).map(page));
        }
        Ok(pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_is_split_only_where_rounding_would_waste_memory() {
        assert_eq!(Vec::from_iter(split(128 << 10, 80)), [80]);
        // Eighteen of these would take 2 MiB, and sixteen take half of that.
        assert_eq!(Vec::from_iter(split(64 << 10, 18)), [16, 2]);
    }
}
