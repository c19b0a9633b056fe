//! A table that gives two bytes for every byte, laid out as each instruction set looks it up.

#[repr(C, align(64))]
pub struct BytePairs {
    pub(super) pairs: [[u8; 2]; 256],
    /// For each run of 16 entries in a half of the table, its XOR with the run before it: of the lower
    /// half's first bytes and second bytes, and then of the upper half's.
    #[cfg(target_arch = "x86_64")]
    pub(super) differences: [[[u8; 16]; 4]; 8],
    /// All first bytes, and all second bytes.
    #[cfg(target_arch = "aarch64")]
    pub(super) planes: [[u8; 256]; 2],
}

impl BytePairs {
    pub const fn new(pairs: [[u8; 2]; 256]) -> Self {
        Self {
            pairs,
            #[cfg(target_arch = "x86_64")]
            differences: {
                let (mut differences, mut at) = ([[[0; 16]; 4]; 8], 0);
                while at < 2 * 256 {
                    let (index, byte) = (at / 2, at % 2);
                    let before = if index % 128 < 16 { 0 } else { pairs[index - 16][byte] };
                    differences[index % 128 / 16][index / 128 * 2 + byte][index % 16] =
                        pairs[index][byte] ^ before;
                    at += 1;
                }
                differences
            },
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
