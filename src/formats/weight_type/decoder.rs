//! A decoder is data, not code: it says where a block keeps its bits, and what they stand for. Each
//! backend has one routine that follows any decoder, on its own device.
//!
//! Every weight has a 4-bit *code*, and its value is
//! `levels[code] * unit * block scale * group scale * the scale that lies apart`.
//! A scale that the type lacks is 1.

/// The low half of each byte of a word.
pub const LOW_HALVES: u32 = 0x0f0f_0f0f;
/// Bit 3 of each of a word's eight codes.
pub const SIGN_BITS: u32 = 0x8888_8888;
/// Times seven signs, it puts each at [`SIGN_BITS`] of its column's code.
pub const SIGN_SPREADER: u32 = 0x0102_0408;
/// Times those, it leaves their parity in the top bit, which is the eighth column's sign.
pub const PARITY_SUMMER: u32 = 0x1111_1111;
/// The most fields that make an index, and a block's scale.
pub const INDEX_FIELDS: usize = 3;
pub const SCALE_FIELDS: usize = 4;

pub struct Decoder {
    /// What each code stands for, from -63 to 63.
    pub levels: [i8; 16],
    pub unit: f32,
    /// The columns that one index covers: 1 where the index is the code itself, or else 4 or 8.
    pub index_cols: usize,
    /// The parts of each index, the lowest bits first.
    pub index: &'static [Field],
    /// The codes that each index stands for. Byte `i` has column `i` in its low half, and column
    /// `i + 4` in its high half. That is also the order of [`Decoder::codes`].
    pub codebook: &'static [u32],
    /// For every eight columns, a bit for each, which becomes bit 3 of its code. A field of seven
    /// bits leaves out the eighth, which makes the count of ones even.
    pub signs: Field,
    /// The parts of an f16, the lowest bits first.
    pub block_scale: &'static [Field],
    /// For every `group_cols` columns (16 or 32), an index into `group_scales`.
    pub group: Field,
    pub group_cols: usize,
    pub group_scales: &'static [f32],
}

/// Numbers of `width` bits that recur in a block. Bits count from the lowest of the first byte.
#[derive(Clone, Copy)]
pub struct Field {
    pub width: usize,
    /// The bit at which each number begins.
    pub starts: &'static [u16],
}

/// `field!(4 bits at 8 * i, for i in 0..16)` is the low half of each of 16 bytes.
macro_rules! field {
    ($width:literal bits at $start:expr) => {
        field!($width bits at $start, for _index in 0..1)
    };
    ($width:literal bits at $start:expr, for $index:ident in 0..$count:literal) => {
        Field {
            width: $width,
            starts: &const {
                let (mut starts, mut $index) = ([0; $count], 0);
                while $index < $count {
                    starts[$index] = ($start) as u16;
                    $index += 1;
                }
                starts
            },
        }
    };
}
pub(super) use field;

impl Field {
    pub const NONE: Self = Self { width: 0, starts: &[] };

    #[inline]
    pub const fn is_present(self) -> bool {
        self.width > 0
    }

    #[inline(always)]
    pub fn read(self, block: &[u8], index: usize) -> usize {
        let (byte, bit) = (usize::from(self.starts[index] / 8), self.starts[index] % 8);
        let next = block.get(byte + 1).map_or(0, |&next| usize::from(next));
        (usize::from(block[byte]) | next << 8) >> bit & ((1 << self.width) - 1)
    }

    /// Joins the parts of a number.
    #[inline(always)]
    pub fn read_all(parts: &[Self], block: &[u8], index: usize) -> usize {
        parts.iter().rfold(0, |high, part| high << part.width | part.read(block, index))
    }

    /// Returns the width of the whole number.
    const fn check_all(parts: &[Self], count: usize, bytes: usize) -> usize {
        let Some((&Self { width, starts }, rest)) = parts.split_first() else { return 0 };
        assert!(width == 0 || starts.len() == count, "a field has the wrong count");
        let mut index = 0;
        while index < starts.len() {
            let start = starts[index] as usize;
            assert!(start + width <= 8 * bytes, "a field ends after its block");
            assert!(start % 8 + width <= 16, "a field spans more than two bytes");
            index += 1;
        }
        width + Self::check_all(rest, count, bytes)
    }
}

impl Decoder {
    /// What a decoder has unless it says otherwise: no codebook, no signs and no scales.
    pub(super) const PLAIN: Self = Self {
        levels: [0; 16],
        unit: 1.0,
        index_cols: 1,
        index: &[],
        codebook: &[],
        signs: Field::NONE,
        block_scale: &[],
        group: Field::NONE,
        group_cols: 32,
        group_scales: &[],
    };

    /// The codes of a block's columns from `8 * eight` on, in the order of [`Decoder::codebook`].
    #[inline(always)]
    pub fn codes(&self, block: &[u8], eight: usize) -> u32 {
        let entry = |index| self.codebook[Field::read_all(self.index, block, index)];
        let four = |column: usize| {
            let start = usize::from(self.index[0].starts[8 * eight + column]);
            let bytes = block[start / 8..][..4].try_into().expect("four bytes");
            u32::from_le_bytes(bytes) >> (start % 8) & LOW_HALVES
        };
        let codes = match self.index_cols {
            8 => entry(eight),
            4 => entry(2 * eight) | entry(2 * eight + 1) << 4,
            _ if self.packs_neighbours() => {
                // From columns 0 to 7 in order, by two exchanges of 4-bit fields.
                let exchange = |word: u32, mask: u32, distance: u32| {
                    let differing = (word ^ word >> distance) & mask;
                    word ^ differing ^ differing << distance
                };
                exchange(exchange(four(0) | four(1) << 4, 0xff00, 8), 0x00f0_00f0, 4)
            }
            _ => four(0) | four(4) << 4,
        };
        match self.signs.is_present() {
            true => codes | self.sign_bits(self.signs.read(block, eight) as u32),
            false => codes,
        }
    }

    /// Where a word of codes has one of its eight columns.
    #[inline(always)]
    pub const fn shift_of(column: usize) -> usize {
        column % 4 * 8 + column / 4 * 4
    }

    /// What a value of [`Decoder::signs`] adds to a word of codes.
    #[inline(always)]
    pub fn sign_bits(&self, signs: u32) -> u32 {
        let seven = ((signs & 0x7f) * SIGN_SPREADER) & SIGN_BITS;
        let eighth =
            if self.signs.width == 7 { seven.wrapping_mul(PARITY_SUMMER) } else { signs << 24 };
        seven | eighth & 1 << 31
    }

    /// Whether neighbouring columns share a byte.
    #[inline]
    pub const fn packs_neighbours(&self) -> bool {
        self.index_cols == 1 && self.index[0].starts[1] == self.index[0].starts[0] + 4
    }

    /// Fails the build unless the decoder keeps to what every backend assumes.
    pub(super) const fn check(&self, values: usize, bytes: usize) {
        assert!(values.is_power_of_two() && 32 <= values && values <= 256 && bytes <= values);
        assert!(matches!(self.index_cols, 1 | 4 | 8) && matches!(self.group_cols, 16 | 32));
        assert!(self.index.len() <= INDEX_FIELDS && self.block_scale.len() <= SCALE_FIELDS);
        let index_bits = Field::check_all(self.index, values / self.index_cols, bytes);
        let group_bits = Field::check_all(&[self.group], values / self.group_cols, bytes);
        assert!(matches!(Field::check_all(&[self.signs], values / 8, bytes), 0 | 7 | 8));
        assert!(matches!(Field::check_all(self.block_scale, 1, bytes), 0 | 16));
        assert!(group_bits == 0 || self.group_scales.len() == 1 << group_bits);
        let mut code = 0;
        while code < 16 {
            assert!(self.levels[code].unsigned_abs() < 64, "a level is out of range");
            code += 1;
        }
        if self.index_cols > 1 {
            return assert!(self.codebook.len() == 1 << index_bits);
        }
        assert!(self.index.len() == 1 && index_bits == 4 && !self.signs.is_present());
        // The CPU takes four codes at a time, from four bytes in a row.
        let (starts, mut column) = (self.index[0].starts, 0);
        while column < values {
            let (first, byte) = match self.packs_neighbours() {
                true => (column & !6, column % 8 / 2),
                false => (column & !3, column % 4),
            };
            assert!(
                starts[column] % 4 == 0
                    && starts[column] as usize == starts[first] as usize + 8 * byte
            );
            column += 1;
        }
    }
}
