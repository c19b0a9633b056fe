//! Which rows of an n-gram table a token needs.

use std::ops::Range;
use std::sync::Arc;

use queuellm_base::error::Result;
use queuellm_formats::Fields;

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
    /// What is hashed in each token's place. Unset, that is its id.
    pub classes: Option<Arc<[u32]>>,
}

impl NgramHash {
    /// The longest n-gram, and the most heads.
    pub const MOST_TOKENS: usize = 8;
    pub const MOST_HEADS: usize = 256;
    /// The most tables in a model, and the most rows of a head and of a table.
    pub const MOST_TABLES: usize = 16;
    pub const MOST_HEAD_ROWS: usize = 1 << 30;
    pub const MOST_ROWS: usize = 1 << 40;

    /// Each head's row. `earlier` gives the tokens before `token`, the nearest first.
    pub fn rows(
        &self,
        token: u32,
        earlier: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = usize> {
        let earlier = earlier.take_while(|&it| it != self.filler || !self.filler_hides_earlier);
        let tokens = earlier.chain(std::iter::repeat(self.filler));
        let class = |token: u32| self.classes.as_ref().map_or(token, |it| it[token as usize]);
        let product =
            move |token, multiplier: i64| i64::from(class(token)).wrapping_mul(multiplier);
        let mut hash = product(token, self.multipliers[0]);
        let orders = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        orders.zip(tokens.zip(&self.multipliers[1..])).flat_map(move |(heads, (token, &by))| {
            hash ^= product(token, by);
            let hash = hash;
            heads.iter().map(move |head| head.start + hash.rem_euclid(head.len() as i64) as usize)
        })
    }

    /// The ranges of heads whose sizes are the primes from `least_rows` on, but for the first few.
    pub fn prime_ranges(least_rows: usize, skipped: usize) -> impl Iterator<Item = Range<usize>> {
        let is_prime = |&it: &usize| it > 1 && (2..=it.isqrt()).all(|by| !it.is_multiple_of(by));
        (least_rows..).filter(is_prime).skip(skipped).scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        })
    }

    /// So many multipliers and heads, as a GGUF lists them.
    pub fn listed(
        fields: &Fields,
        multipliers: usize,
        heads: usize,
    ) -> Result<(Vec<i64>, Vec<Range<usize>>)> {
        let list = |key, len: usize| {
            let wanted = format!("a list of {len} whole numbers");
            let list = fields.list::<i64>(key, &wanted)?.ok_or_else(|| fields.missing(key))?;
            (list.len() == len)
                .then_some(list)
                .ok_or_else(|| fields.refuse(key, &format!("but must be {wanted}")))
        };
        let (starts, sizes) =
            (list("ple.head_offsets", heads)?, list("ple.head_vocab_sizes", heads)?);
        let ranges = Self::ranges(&starts, &sizes, Self::MOST_ROWS);
        let ranges =
            ranges.ok_or_else(|| fields.problem("an n-gram head has no rows, or too many"))?;
        Ok((list("ple.layer_multipliers", multipliers)?, ranges))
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
