//! One run of a kernel: its buffers, its table of arguments, and the bytes that it says it touches.

use std::sync::Arc;

use super::kernel::{Kernel, MOST_BUFFERS};
use super::memory::{Mapping, View};

/// A table's lists follow so many words. One without lists stays under the size up to which MLX
/// allocates from its heap.
pub const ARGUMENT_WORDS: usize = 40;
/// An absent list, row or address.
pub const NONE: usize = u32::MAX as usize;
/// Metal promises more to every kernel, however many registers it takes.
pub const MOST_THREADS: usize = 256;
pub const LANES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The parts that are touched are declared apart.
    Address = 0,
    Read = 1,
    Write = 2,
    Update = 3,
}

struct Touch {
    address: [u32; 2],
    len: usize,
    stride: usize,
    count: usize,
    access: Access,
}

pub struct Launch {
    pub kernel: Kernel,
    pub buffers: Vec<Arc<Mapping>>,
    pub groups: [usize; 3],
    pub threads: usize,
    pub table: Vec<u32>,
    /// No later launch shares its command buffer.
    pub ends_batch: bool,
    arguments: usize,
    /// Kept only for counting, and for the emulator, which holds the kernel to them.
    touches: Option<Vec<Touch>>,
}

pub fn word(number: usize) -> u32 {
    u32::try_from(number).expect("a kernel's numbers have 32 bits")
}

/// Whole SIMD-groups for so many threads, or a full threadgroup.
pub fn threads_for(count: usize) -> usize {
    count.next_multiple_of(LANES).clamp(LANES, MOST_THREADS)
}

impl Launch {
    pub fn new(kernel: Kernel, keeps_touches: bool) -> Self {
        Self {
            kernel,
            buffers: Vec::new(),
            groups: [0; 3],
            threads: 0,
            table: vec![0; ARGUMENT_WORDS],
            ends_batch: false,
            arguments: 0,
            touches: keeps_touches.then(Vec::new),
        }
    }

    /// Gives the kernel a view's buffer, and returns the view's address. Metal forbids passing a buffer twice.
    pub fn address<'a>(&mut self, view: impl Into<Option<View<'a>>>, access: Access) -> [u32; 2] {
        let Some(View { mapping, start, len, stride, count }) = view.into() else {
            return [word(NONE); 2];
        };
        let index = self.buffers.iter().position(|own| own.id == mapping.id).unwrap_or_else(|| {
            self.buffers.push(Arc::clone(mapping));
            self.buffers.len() - 1
        });
        assert!(index < self.kernel.function.buffers(), "{:?} has too many buffers", self.kernel);
        let address = [start as u32, word((start >> 32) << 8 | index)];
        if let Some(touches) = self.touches.as_mut().filter(|_| access != Access::Address) {
            touches.push(Touch { address, len, stride, count, access });
        }
        address
    }

    /// Declares the bytes that the kernel touches at addresses which it works out itself.
    pub fn touch<'a>(&mut self, views: impl IntoIterator<Item = View<'a>>, access: Access) {
        if self.touches.is_some() {
            views.into_iter().for_each(|view| _ = self.address(view, access));
        }
    }

    fn push(&mut self, words: &[u32]) -> &mut Self {
        self.table[..ARGUMENT_WORDS][self.arguments..][..words.len()].copy_from_slice(words);
        self.arguments += words.len();
        self
    }

    /// The next argument is an address.
    pub fn pass<'a>(&mut self, view: impl Into<Option<View<'a>>>, access: Access) -> &mut Self {
        let address = self.address(view, access);
        self.push(&address)
    }

    pub fn numbers<const N: usize>(&mut self, numbers: [usize; N]) -> &mut Self {
        self.push(&numbers.map(word))
    }

    pub fn floats<const N: usize>(&mut self, floats: [f32; N]) -> &mut Self {
        self.push(&floats.map(f32::to_bits))
    }

    /// Adds a list, with some words for each item, and returns the number by which the kernel finds it.
    pub fn list<T, const N: usize>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut words: impl FnMut(&mut Self, T) -> [u32; N],
    ) -> usize {
        let start = self.table.len();
        for item in items {
            let words = words(self, item);
            self.table.extend(words);
        }
        start
    }

    /// What it reads and writes of the GPU's memory, if it reads each byte once.
    pub fn bytes_moved(&self) -> u64 {
        let bytes =
            |it: &Touch| it.len * it.count * if it.access == Access::Update { 2 } else { 1 };
        (4 * self.table.len() + self.touches.iter().flatten().map(bytes).sum::<usize>()) as u64
    }

    /// Ends the table with any touches and their number, and rounds it up so that MLX's cache has few sizes.
    pub fn seal(&mut self) {
        let mut tail = Vec::new();
        if let Some(touches) = self.touches.take() {
            for &Touch { address: [low, high], len, stride, count, access } in &touches {
                let sizes = [len as u32, word(len >> 32), word(stride), word(count)];
                tail.extend([low, high].into_iter().chain(sizes).chain([access as u32]));
            }
            tail.push(word(touches.len()));
        }
        let len = self.table.len() + tail.len();
        if len > ARGUMENT_WORDS {
            self.table.resize(len.next_power_of_two() - tail.len(), 0);
        }
        self.table.extend(tail);
    }
}

/// The buffers that a launch of scattered pages or entries has so far.
pub struct Bindings {
    ids: Vec<u64>,
    room: usize,
}

impl Bindings {
    /// The launch has so many other buffers.
    pub fn beside(others: usize) -> Self {
        Self { ids: Vec::new(), room: MOST_BUFFERS - others }
    }

    /// Takes in all of the views, or else none.
    pub fn admit<'a>(&mut self, views: impl IntoIterator<Item = View<'a>>) -> bool {
        let before = self.ids.len();
        for view in views {
            if !self.ids.contains(&view.mapping.id) {
                self.ids.push(view.mapping.id);
                if self.ids.len() > self.room {
                    self.ids.truncate(before);
                    return false;
                }
            }
        }
        true
    }

    /// Cuts items, each of which fits a launch, into runs that do.
    pub fn runs<'i, 'a, T, Views: IntoIterator<Item = View<'a>>>(
        others: usize,
        mut items: &'i [T],
        views: impl Fn(&'i T) -> Views,
    ) -> impl Iterator<Item = &'i [T]> {
        std::iter::from_fn(move || {
            let mut bindings = Self::beside(others);
            let len = items.iter().take_while(|&item| bindings.admit(views(item))).count();
            assert!(len > 0 || items.is_empty(), "an item has too many buffers");
            items.split_off(..len).filter(|run| !run.is_empty())
        })
    }
}
