//! A heap whose large blocks go back to the system as they are freed, which glibc does when asked.
#![allow(unsafe_code, reason = "an allocator is unsafe to implement")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use memmap2::MmapMut;

use super::LARGE_BLOCK_BYTES;

/// No page is smaller, so a mapping has at least this alignment.
const PAGE_ALIGNMENT: usize = 4096;

/// Maps each large block on its own, and leaves the others to malloc.
pub struct Allocator;

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= LARGE_BLOCK_BYTES && layout.align() <= PAGE_ALIGNMENT
}

// SAFETY: a block's layout decides who made it and so who frees it, and either meets the layout.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match is_mapped(layout) {
            true => MmapMut::map_anon(layout.size())
                .map_or(null_mut(), |block| ManuallyDrop::new(block).as_mut_ptr()),
            // SAFETY: the caller's promises are the same.
            false => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same, and new mappings are zeroed.
        unsafe { if is_mapped(layout) { self.alloc(layout) } else { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `alloc` with this layout, and is no longer used.
        unsafe {
            match is_mapped(layout) {
                true => _ = libc::munmap(block.cast(), layout.size()),
                false => System.dealloc(block, layout),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block and the size, and a new block overlaps no other.
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            if !is_mapped(layout) && !is_mapped(resized) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(resized);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_and_its_alignment_as_it_grows_and_shrinks() {
        const LARGE: usize = LARGE_BLOCK_BYTES;
        let pattern = |len: usize| Vec::from_iter((0..len).map(|i| (i % 251) as u8));
        for (align, first) in [(1, 100), (64, LARGE), (1 << 20, LARGE)] {
            let layout = |size| Layout::from_size_align(size, align).unwrap();
            // SAFETY: each slice is of the block as it then is, and the block is freed once.
            unsafe {
                let (mut block, mut len) = (Allocator.alloc_zeroed(layout(first)), first);
                assert!(std::slice::from_raw_parts(block, len).iter().all(|&byte| byte == 0));
                for size in [LARGE - 1, LARGE, 3 * LARGE + 1, LARGE + 1, 7, 9] {
                    block.copy_from(pattern(len).as_ptr(), len);
                    block = Allocator.realloc(block, layout(len), size);
                    assert!(!block.is_null() && block.addr().is_multiple_of(align));
                    let kept = len.min(size);
                    assert!(std::slice::from_raw_parts(block, kept) == pattern(kept));
                    len = size;
                }
                Allocator.dealloc(block, layout(len));
            }
        }
        // SAFETY: the layout is not empty.
        let refused = unsafe { Allocator.alloc(Layout::from_size_align(1 << 62, 1).unwrap()) };
        assert!(refused.is_null());
    }
}
