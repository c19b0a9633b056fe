//! Which rows of an n-gram table a token needs.

use std::ops::Range;

/// Each head has a range of the table's rows, and picks one by a hash of the token and those before it.
#[derive(Debug, Clone, PartialEq)]
pub struct NgramHash {
    /// For the token itself, and then for each one further back. The hash is the XOR of the products.
    pub multipliers: Vec<i64>,
    /// So many for bigrams, then as many for trigrams, and so on.
    pub heads: Vec<Range<usize>>,
    /// Stands for the tokens before a sequence's start.
    pub filler: u32,
    /// It also stands for all that came before itself.
    pub filler_hides_earlier: bool,
}

impl NgramHash {
    /// The longest n-gram, and the most heads.
    pub const MOST_TOKENS: usize = 8;
    pub const MOST_HEADS: usize = 256;

    /// Each head's row. `earlier` gives the tokens before `token`, the nearest first.
    pub fn rows(
        &self,
        token: u32,
        earlier: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = usize> {
        let earlier = earlier.take_while(|&it| it != self.filler || !self.filler_hides_earlier);
        let tokens = earlier.chain(std::iter::repeat(self.filler));
        let product = |token: u32, multiplier: i64| i64::from(token).wrapping_mul(multiplier);
        let mut hash = product(token, self.multipliers[0]);
        let orders = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        orders.zip(tokens.zip(&self.multipliers[1..])).flat_map(move |(heads, (token, &by))| {
            hash ^= product(token, by);
            let hash = hash;
            heads.iter().map(move |head| head.start + hash.rem_euclid(head.len() as i64) as usize)
        })
    }

    /// Each head's range, if all lie within a table of so many rows.
    pub fn ranges(starts: &[i64], sizes: &[i64], rows: usize) -> Option<Vec<Range<usize>>> {
        let range = |(&start, &size): (&i64, &i64)| {
            let (start, size) = (usize::try_from(start).ok()?, usize::try_from(size).ok()?);
            (size > 0 && start.checked_add(size)? <= rows).then(|| start..start + size)
        };
        starts.iter().zip(sizes).map(range).collect()
    }
}
