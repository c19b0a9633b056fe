//! Attention under limits that make small contexts take the paths of long ones.

use super::{gpu, open};
use crate::conformance::attention as checks;
use crate::conformance::{Random, assert_same_bits, upload};
use crate::cuda::Cuda;
use crate::cuda::tiling::{Limits, MAX_HEAD_DIM};
use crate::{AttentionShape, Backend, KvType, PageRef, SOFTMAX_STATE, Segment, Span};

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
    checks::a_tree_node_attends_as_a_plain_position(cuda);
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
    let tokens = checks::tokens(shape, 37 * 64 + 5, &mut Random::new(1));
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

/// One is for the rows' operations and small tables, which storing shares with the rotation before it.
#[test]
#[ignore = "needs g++ or a GPU"]
fn a_row_is_stored_and_attends_in_few_launches() {
    let cuda = open_within(Limits::new(2, SHARED_BYTES));
    let shape = AttentionShape::new(1, 1, 8);
    let (qkv, page) = (upload(&cuda, &[1.0; 8], 8), cuda.new_page(shape).unwrap());
    let [mut state, mut out] = [SOFTMAX_STATE, 8].map(|len| cuda.new_rows(len).unwrap());
    // A longer context is split and joined, and a still longer one's table needs a copy.
    for (page_count, launches) in [(8, 2), (40, 3), (130, 4)] {
        let committed = page_count * crate::PAGE_SLOTS;
        let segment =
            &Segment { rows: 0..1, first_slot: committed - 1, committed, parents: Vec::new() };
        let (pages, mut last) =
            (&vec![PageRef::Held(&page); page_count], [cuda.new_page(shape).unwrap()]);
        let mut step = || {
            cuda.store(shape, [&qkv; 2], &mut [(segment, page_count - 1, &mut last)]);
            let span = Span { segment, first_page: 0, pages, opens: true, closes: true };
            cuda.attend(shape, &qkv, None, &[span], &mut state, &mut out);
            cuda.finish().unwrap();
            gpu::counts()
        };
        // In the first, scratch grows.
        if let (Some(before), Some(after)) = (step(), step()) {
            assert_eq!(after.launches - before.launches, launches, "{page_count} pages");
        }
    }
}
