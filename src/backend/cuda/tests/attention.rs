//! Attention under limits that make small contexts take the paths of long ones.

use super::open;
use crate::conformance::assert_same_bits;
use crate::conformance::attention as checks;
use crate::cuda::Cuda;
use crate::cuda::tiling::{Limits, MAX_HEAD_DIM};
use crate::{AttentionShape, KvType};

/// The least of any GPU.
const SHARED_BYTES: usize = 64 << 10;

/// On one multiprocessor, nothing is split.
const WHOLE: Limits = Limits::new(1, SHARED_BYTES);

/// Every tile is split, if its rows' partial results for one block fit in `partial_bytes`.
fn splitting(multiprocessors: usize, partial_bytes: usize) -> Limits {
    Limits { partial_bytes, unsplit_blocks: 0, ..Limits::new(multiprocessors, SHARED_BYTES) }
}

fn open_within(limits: Limits) -> Cuda {
    let cuda = open();
    cuda.attention.borrow_mut().limits = limits;
    cuda
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn split_positions_pass_the_checks_of_attention() {
    let cuda = &open_within(splitting(1000, 48 << 10));
    checks::a_sink_joins_the_softmax_once(cuda);
    checks::attention_does_not_depend_on_spans_or_where_pages_lie(cuda);
    checks::sequences_may_share_pages(cuda);
    checks::unseen_slots_never_leak(cuda);
    checks::equal_scores_give_the_mean_of_just_the_seen_values(cuda);
    checks::an_infinite_value_reaches_only_the_rows_that_see_it(cuda);
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn tiles_splits_and_rounds_change_no_bit_of_attention() {
    let new = AttentionShape::new;
    for shape in [
        new(6, 2, 10),
        AttentionShape { window: Some(66), ..new(2, 1, 128) },
        AttentionShape { latent: Some(512), scale: 0.04, ..new(18, 1, 576) },
        // Two slices of values, of which the second ends within a pair.
        AttentionShape { latent: Some(643), kv_type: KvType::Q8, ..new(2, 1, 650) },
    ] {
        let expected = checks::check_schedules(&open(), shape);
        // Room for everything, and for one block of seven rows at a time.
        let one_block = 7 * 4 * shape.heads * (shape.value_dim() + 16);
        for limits in [splitting(1000, 1 << 20), splitting(1000, one_block)] {
            let out = checks::check_schedules(&open_within(limits), shape);
            assert_same_bits(&out, &expected, &format!("{shape:?}, {limits:?}"));
        }
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_piece_may_have_many_blocks_and_a_join_many_pieces() {
    let shape = AttentionShape::new(1, 1, 8);
    let tokens = checks::tokens(shape, 37 * 64 + 5, &mut crate::conformance::Random::new(1));
    let (old, new) = tokens.split_at(tokens.len() - 1);
    let [whole, split] = [WHOLE, splitting(2, 1 << 20)].map(|limits| {
        let cuda = open_within(limits);
        let mut cache = checks::Cache::with_slots(&cuda, shape, tokens.len());
        cache.fill(old);
        cache.extend(old.len(), new)
    });
    assert_same_bits(&split, &whole, "37 blocks");
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn the_widest_head_fits_the_least_shared_memory() {
    let shape =
        AttentionShape { latent: Some(MAX_HEAD_DIM), ..AttentionShape::new(2, 1, MAX_HEAD_DIM) };
    checks::check_schedules(&open_within(WHOLE), shape);
}
