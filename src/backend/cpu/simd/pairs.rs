//! A table that gives two bytes for every byte, laid out as each instruction set looks it up.

#[repr(C, align(64))]
pub struct BytePairs {
    pub(super) pairs: [[u8; 2]; 256],
    /// All first bytes, and all second bytes.
    #[cfg(target_arch = "aarch64")]
    pub(super) planes: [[u8; 256]; 2],
}

impl BytePairs {
    pub const fn new(pairs: [[u8; 2]; 256]) -> Self {
        Self {
            pairs,
            #[cfg(target_arch = "aarch64")]
            planes: {
                let (mut planes, mut index) = ([[0; 256]; 2], 0);
                while index < 256 {
                    [planes[0][index], planes[1][index]] = pairs[index];
                    index += 1;
                }
                planes
            },
        }
    }
}
