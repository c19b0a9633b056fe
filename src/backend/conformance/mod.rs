//! What every backend must do, as checks that panic when it does not.
//!
//! A backend's tests run them with `conformance_tests!`, and the program with [`runner::Check::run`].

pub mod attention;
pub mod convolution;
pub mod entries;
pub mod heads;
mod model;
pub mod products;
pub mod recurrent;
pub mod rowwise;
mod runner;
pub mod stream_weights;
pub mod streams;

pub use model::{MatrixShape, Operations, check_model};
pub use runner::every_check;

use super::Backend;

/// Calls the macro `$then` with `$first` and the name of every check.
macro_rules! with_every_check {
    ($then:ident, $first:tt) => {
        $then! {
            $first,
            products::small_products_match_f64,
            products::grouped_products_are_those_made_alone,
            products::products_match_f64,
            products::products_do_not_overflow_at_the_extremes,
            products::every_fp8_code_takes_its_scale,
            products::products_do_not_depend_on_rows_or_bands,
            products::a_nan_stays_in_its_row_of_a_product,
            rowwise::rms_norm_matches_f64,
            rowwise::rope_matches_f64,
            rowwise::a_partial_rope_leaves_the_rest_of_each_head,
            rowwise::every_activation_matches_f64,
            rowwise::add_and_gather_are_exact,
            rowwise::a_bias_is_added_to_every_row,
            rowwise::rows_are_copied_beside_each_other,
            rowwise::scatter_add_is_exact,
            rowwise::a_run_of_operations_is_the_same_as_each_alone,
            streams::sinkhorn_matches_f64,
            streams::stream_sums_and_updates_match_f64,
            streams::streams_do_not_depend_on_other_rows,
            heads::a_head_is_normalised_as_a_row_would_be,
            heads::copy_heads_is_exact,
            heads::small_head_products_match_f64,
            heads::head_products_match_f64,
            heads::head_products_do_not_depend_on_rows_or_bands,
            heads::aligned_head_products_match_f64_whatever_the_rows,
            rowwise::rowwise_results_do_not_depend_on_other_rows,
            recurrent::the_delta_rule_matches_f64,
            recurrent::a_state_does_not_depend_on_chunks_branches_or_copies,
            recurrent::a_long_walk_gives_what_single_steps_do,
            convolution::a_convolution_matches_f64,
            convolution::a_convolution_does_not_depend_on_chunks_branches_or_copies,
            stream_weights::stream_weights_match_f64_whatever_the_other_rows,
            rowwise::centering_matches_f64,
            entries::gathered_entries_attend_as_stored_slots_do,
            entries::scores_match_f64_and_do_not_depend_on_their_neighbours,
            entries::pools_match_f64_and_do_not_depend_on_their_neighbours,
            attention::attention_matches_f64,
            attention::usual_heads_match_f64,
            attention::a_sink_joins_the_softmax_once,
            attention::attention_does_not_depend_on_chunks_or_neighbours,
            attention::a_tree_node_attends_as_a_plain_position,
            attention::attention_does_not_depend_on_spans_or_where_pages_lie,
            attention::a_long_context_attends_as_its_blocks_do,
            attention::sequences_may_share_pages,
            attention::unseen_slots_never_leak,
            attention::equal_scores_give_the_mean_of_just_the_seen_values,
            attention::queries_may_be_beyond_the_range_of_f16,
            attention::an_infinite_value_reaches_only_the_rows_that_see_it,
            attention::wide_and_many_heads_match_f64_whatever_the_schedule
        }
    };
}
pub(crate) use with_every_check;

/// Defines a test for each check, which runs it on every backend that a call yields.
#[cfg(test)]
macro_rules! conformance_tests {
    ($(#[$attribute:meta])* $backends:ident $arguments:tt) => {
        $crate::conformance::with_every_check!(
            conformance_tests,
            { $(#[$attribute])* $backends $arguments }
        );
    };
    ($how:tt, $($module:ident::$check:ident),+) => {
        $(conformance_tests!($how $module::$check);)+
    };
    ({ $(#[$attribute:meta])* $backends:ident $arguments:tt } $module:ident::$check:ident) => {
        #[test]
        $(#[$attribute])*
        fn $check() {
            for backend in $backends $arguments {
                println!("{}", $crate::Backend::numerics_id(&backend, Default::default()));
                $crate::conformance::$module::$check(&backend);
            }
        }
    };
}
#[cfg(test)]
pub(crate) use conformance_tests;

/// A seeded generator (SplitMix64) that gives the same values on every platform.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }

    /// Values from -1 to 1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(1 << 24) as f32 / 8_388_608.0 - 1.0).collect()
    }
}

pub fn upload<B: Backend>(backend: &B, values: &[f32], cols: usize) -> B::Rows {
    let mut rows = backend.new_rows(values.len()).unwrap();
    backend.upload(values, cols, &mut rows);
    rows
}

pub fn download<B: Backend>(backend: &B, mut rows: B::Rows) -> Vec<f32> {
    backend.download(&mut rows).unwrap().to_vec()
}

#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (i, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(actual.to_bits() == expected.to_bits(), "{what}: [{i}] {actual} != {expected}");
    }
}

/// The tolerance is relative, and absolute for values below 1.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (i, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let close = (f64::from(actual) - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "{what}: [{i}] is {actual}, not {expected}");
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
