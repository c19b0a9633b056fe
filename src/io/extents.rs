//! The runs of bytes that make a band, and where each lies in the band's buffer.

use std::ops::Range;

use super::Extent;
use queuellm_formats::Tensor;

/// A band's codes, scales and biases. Each is read into whole blocks of its own, one after another,
/// so the layout depends on the tensor and the rows alone.
#[derive(Debug, Clone, Copy)]
pub struct Extents([Extent; 3]);

impl Extents {
    pub fn of(tensor: Tensor, rows: Range<usize>) -> Self {
        Self(tensor.slice(rows).parts().map(|(place, len)| match len {
            0 => Extent { file: 0, offset: 0, len },
            _ => Extent { file: place.file, offset: place.offset, len },
        }))
    }

    /// Each extent that the type has, with the start of its blocks in the buffer.
    pub fn with_offsets(self) -> impl Iterator<Item = (Extent, usize)> {
        let present = self.0.into_iter().filter(|extent| extent.len > 0);
        present.scan(0, |next, extent| {
            Some((extent, std::mem::replace(next, *next + extent.buffer_len())))
        })
    }

    /// The file that has the codes.
    pub fn file(self) -> usize {
        self.0[0].file
    }

    /// Where the codes begin in the buffer. This is the band's start.
    pub fn start(self) -> usize {
        self.0[0].start()
    }

    /// Where each part lies, counted from the band's start. One that the type lacks is empty.
    pub fn parts(self) -> [Range<usize>; 3] {
        let mut parts = [0..0, 0..0, 0..0];
        for (part, (extent, offset)) in parts.iter_mut().zip(self.with_offsets()) {
            let start = offset + extent.start() - self.start();
            *part = start..start + extent.len;
        }
        parts
    }

    /// From the band's start to the end of its last part.
    pub fn span(self) -> usize {
        self.parts().into_iter().map(|part| part.end).max().unwrap_or(0)
    }

    /// Where the file has some bytes of one part, which count from the band's start.
    pub fn locate(self, bytes: Range<usize>) -> Extent {
        let mut parts = self.0.into_iter().zip(self.parts());
        let (whole, part) = parts.find(|(_, part)| bytes.end <= part.end).expect("inside a part");
        Extent {
            offset: whole.offset + (bytes.start - part.start) as u64,
            len: bytes.len(),
            ..whole
        }
    }

    /// Where the parts of some of these rows lie, counted from the band's start.
    pub fn parts_of(self, inner: Self) -> [Range<usize>; 3] {
        let parts = self.parts();
        std::array::from_fn(|i| {
            let start = parts[i].start + (inner.0[i].offset - self.0[i].offset) as usize;
            start..start + inner.0[i].len
        })
    }

    /// The size of the parts, without what aligns them.
    pub fn bytes(self) -> usize {
        self.0.iter().map(|extent| extent.len).sum()
    }

    pub fn buffer_len(self) -> usize {
        self.0.iter().map(|extent| extent.buffer_len()).sum()
    }
}
