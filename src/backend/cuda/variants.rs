//! The kernels that only large work reaches on a real GPU, tried on a model's types and heads at the start.

use super::Cuda;
use super::tiling::Limits;
use crate::conformance::attention::{Cache, tokens};
use crate::conformance::{Operations, Random, assert_same_bits, products};

impl Cuda {
    pub(super) fn compare_variants(&self, model: &Operations) {
        let rows = 128 * self.device.context.multiprocessors;
        for (index, &(ty, ..)) in model.products.iter().enumerate() {
            if model.products[..index].iter().all(|earlier| earlier.0 != ty) {
                products::shape_matches_f64(self, (ty, rows, 256), &[64, 128]);
            }
        }

        let own = self.attention.borrow().limits;
        let whole = Limits { multiprocessors: 1, ..own };
        let split = Limits { multiprocessors: 1 << 12, unsplit_blocks: 0, ..own };
        for spec in &model.caches {
            let Some(shape) = spec.attention().or_else(|| spec.entries()?.attention()) else {
                continue;
            };
            let tokens = tokens(shape, 70, &mut Random::new(1));
            let [expected, others @ ..] = [own, whole, split].map(|limits| {
                self.attention.borrow_mut().limits = limits;
                let mut cache = Cache::new(self, shape);
                cache.fill(&tokens[..65]);
                [cache.extend(65, &tokens[65..66]), cache.extend(66, &tokens[66..])].concat()
            });
            self.attention.borrow_mut().limits = own;
            others
                .iter()
                .for_each(|it| assert_same_bits(it, &expected, "attention, split or whole"));
        }
    }
}
