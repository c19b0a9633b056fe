//! Pools the inputs of each run of tokens, which a short window keeps.

use super::view::View;
use crate::LayerCaches;
use queuellm_backend::{Backend, PoolShape};
use queuellm_base::error::Result;

impl<B: Backend> LayerCaches<'_, B> {
    /// Stores the rows' values and any gates. Each row of `out` that ends a pool of so many tokens gets that pool.
    pub fn pool(
        &mut self,
        (tokens, inputs): (usize, &[&B::Rows]),
        bias: Option<&B::Rows>,
        out: &mut B::Rows,
    ) -> Result<()> {
        let (backend, cache) = (self.backend, self.store_entries(inputs).own);
        let shape = PoolShape::of_inputs(cache.shape, tokens, inputs.len() > 1);
        let rows = self.sequences.iter().map(|(segment, _)| segment.rows.end).fold(0, usize::max);
        backend.pool_entries(shape, bias, &[], (rows, out));
        for sequence in 0..self.sequences.len() {
            let segment = self.sequences[sequence].0;
            let views = segment.rows.clone().zip(View::of_rows(segment));
            let ends =
                Vec::from_iter(views.filter(|(_, view)| view.len().is_multiple_of(shape.tokens)));
            let first_slots = ends.iter().filter_map(|(_, view)| view.last(shape.reach()).next());
            let Some(first) = first_slots.min() else { continue };
            let slots = first..segment.first_slot + segment.rows.len();
            self.pages_of(sequence).visit(
                cache,
                slots.clone(),
                usize::MAX,
                |places, entries| {
                    assert_eq!(places.len(), slots.len(), "one read holds the inputs of a pool");
                    let inputs = ends.iter().map(|(_, view)| {
                        Vec::from_iter(view.last(shape.reach()).map(|slot| entries[slot - first]))
                    });
                    let inputs = Vec::from_iter(inputs);
                    let pools =
                        ends.iter().zip(&inputs).map(|((row, _), inputs)| (*row, &inputs[..]));
                    backend.pool_entries(shape, bias, &Vec::from_iter(pools), (rows, out));
                    Ok(())
                },
            )?;
        }
        Ok(())
    }
}
