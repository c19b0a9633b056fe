//! The numbers of NumPy's `default_rng(seed).integers(0, bound)`, from which a folder of DeepSeek-V4.1
//! has its hashes. The constants are those of NumPy's `SeedSequence` and of PCG64.

/// An endless run of numbers below `bound`, which must be above 2³².
pub fn integers(seed: u32, bound: u64) -> impl Iterator<Item = u64> {
    const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
    let [start, stream] = expand(seed);
    let increment = stream << 1 | 1;
    let step = move |state: &u128| Some(state.wrapping_mul(MULTIPLIER).wrapping_add(increment));
    let states = std::iter::successors(Some(increment.wrapping_add(start)), step).skip(2);
    let words = states.map(|it| ((it >> 64 ^ it) as u64).rotate_right((it >> 122) as u32));
    // Lemire's method: the high half of a product, unless its low half would bias the result.
    let products = words.map(move |word| u128::from(word) * u128::from(bound));
    products
        .filter(move |&it| it as u64 >= bound.wrapping_neg() % bound)
        .map(|it| (it >> 64) as u64)
}

/// A hash whose key changes with each use.
fn hasher(mut key: u32, multiplier: u32) -> impl FnMut(u32) -> u32 {
    move |word| {
        let keyed = word ^ key;
        key = key.wrapping_mul(multiplier);
        fold(keyed.wrapping_mul(key))
    }
}

fn fold(word: u32) -> u32 {
    word ^ word >> 16
}

/// The generator's first state and its stream.
fn expand(seed: u32) -> [u128; 2] {
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let other = hash(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(other));
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    [pool; 2].map(|words| {
        let [a, b, c, d] = words.map(|word| u128::from(hash(word)));
        b << 96 | a << 64 | d << 32 | c
    })
}
