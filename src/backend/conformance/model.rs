//! The check at each start: the operations and weight types that one model uses, at its shapes.

use super::runner::{Check, attempt, checks};
use super::{attention, convolution, entries, heads, products, recurrent, rowwise};
use crate::{Backend, CacheSpec, EntryPurpose, HeadProduct, Rule};
use queuellm_base::error::Result;
use queuellm_formats::WeightType;

/// A matrix's type, rows and columns.
pub type MatrixShape = (WeightType, usize, usize);

/// What a model's passes do. No list has repeats.
#[derive(Debug, Clone, Default)]
pub struct Operations {
    /// Those with the most weights come first.
    pub products: Vec<MatrixShape>,
    pub head_products: Vec<(MatrixShape, HeadProduct)>,
    pub caches: Vec<CacheSpec>,
    pub rules: Vec<Rule>,
    pub norm_widths: Vec<usize>,
    pub has_streams: bool,
    pub weighs_streams: bool,
}

/// Returns how many checks passed. The error names the first that did not.
pub fn check_model<B: Backend>(backend: &B, model: &Operations) -> Result<usize> {
    let mut fixed: Vec<Check<B>> = checks!(
        B,
        rowwise::rope_matches_f64,
        rowwise::every_activation_matches_f64,
        rowwise::add_and_gather_are_exact,
        rowwise::rows_are_copied_beside_each_other,
        rowwise::scatter_add_is_exact,
        rowwise::centering_matches_f64,
        rowwise::a_run_of_operations_is_the_same_as_each_alone,
        heads::copy_heads_is_exact
    );
    if B::GROUP_ROWS > 0 {
        fixed.extend(checks!(B, products::grouped_products_are_those_made_alone));
    }
    if model.has_streams {
        fixed.extend(checks!(
            B,
            streams::sinkhorn_matches_f64,
            streams::stream_sums_and_updates_match_f64
        ));
    }
    if model.weighs_streams {
        fixed.extend(checks!(B, stream_weights::stream_weights_match_f64_whatever_the_other_rows));
    }
    if model.caches.iter().any(|spec| spec.entries().is_some()) {
        fixed.extend(checks!(
            B,
            entries::gathered_entries_attend_as_stored_slots_do,
            entries::pools_match_f64_and_do_not_depend_on_their_neighbours
        ));
    }

    let mut passed = 0;
    let mut run = |name: String, check: &dyn Fn()| attempt(&name, check).map(|()| passed += 1);
    for &shape @ (ty, rows, cols) in &model.products {
        let name = format!("a product with {rows} by {cols} weights of {ty:?}");
        run(name, &|| products::shape_matches_f64(backend, shape, &[1, 40]))?;
    }
    for &((ty, _, cols), map) in &model.head_products {
        let name = format!("a product by heads with weights of {ty:?}");
        run(name, &|| heads::shape_matches_f64(backend, (ty, cols), map))?;
    }
    for &width in &model.norm_widths {
        run(format!("a norm of {width}"), &|| rowwise::norm_matches_f64(backend, width, 1e-5))?;
    }
    for spec in &model.caches {
        if let Some(shape) = spec.attention().or_else(|| spec.entries()?.attention()) {
            run("attention".into(), &|| attention::shape_matches_f64(backend, shape))?;
        }
        if let Some(shape) = spec.entries()
            && let EntryPurpose::Scored { heads } = shape.purpose
        {
            let case = (heads, shape.width, 70, true);
            run("an indexer's scores".into(), &|| entries::scores_match_f64(backend, case))?;
        }
    }
    for &rule in &model.rules {
        run(format!("{rule:?}"), &|| match rule {
            Rule::Delta(shape) => recurrent::shape_matches_f64(backend, shape, 1e-4),
            Rule::Convolution(shape) => convolution::shape_matches_f64(backend, shape, 1e-4),
        })?;
    }
    fixed.iter().try_for_each(|check| check.run(backend))?;
    attempt("the kernels' variants", &|| backend.check_variants(model))?;
    Ok(passed + fixed.len())
}
