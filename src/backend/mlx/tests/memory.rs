//! Memory is shared safely, freed when it is said to be, and within Metal's limits.

use super::*;
use crate::conformance::{download, upload};
use queuellm_formats::{Factors, Tensor};

#[test]
fn a_buffer_is_refilled_only_after_its_product() {
    let mlx = Mlx::open().unwrap();
    let mut buffer = mlx.buffer_allocator()(4).unwrap();
    buffer.copy_from_slice(&2f32.to_le_bytes());
    let (x, mut out) = (upload(&mlx, &[1.0], 1), mlx.new_rows(1).unwrap());
    let (ty, factors) = (WeightType::F32, Factors::default());
    let tensor = Tensor { file: 0, offset: 0, ty, rows: 1, cols: 1, factors };
    // No launch can start while this is held.
    let arrays = mlx.progress.arrays.lock();
    mlx.product(&x, Band::new(&buffer, 0, tensor, 0..1), 1, &mut out);
    mlx.fence(&buffer).unwrap();
    std::thread::scope(|scope| {
        // As a reader does.
        scope.spawn(|| buffer.copy_from_slice(&3f32.to_le_bytes()));
        std::thread::sleep(Duration::from_millis(20));
        drop(arrays);
    });
    assert_eq!(download(&mlx, out), [2.0]);
}

#[test]
fn memory_is_unmapped_by_the_time_that_it_is_dropped() {
    let mlx = Mlx::open().unwrap();
    let [mut x, y] = [(); 2].map(|()| upload(&mlx, &[1.0], 1));
    mlx.add(&mut x, &y);
    let mapping = Arc::downgrade(y.all().mapping);
    drop(y);
    assert!(mapping.upgrade().is_none());
    assert_eq!(download(&mlx, x), [2.0]);
}

#[test]
fn metal_never_has_more_buffers_than_it_allows() {
    let device = Device { resource_limit: Some(10), ..Device::open().unwrap() };
    let mlx = Mlx::new(device, Tuning::METAL).unwrap();
    let terms = Vec::from_iter((0..30u8).map(|term| upload(&mlx, &[term.into()], 1)));
    let mut sum = upload(&mlx, &[0.0], 1);
    terms.iter().chain(&terms).for_each(|term| mlx.add(&mut sum, term));
    assert_eq!(mlx.download(&mut sum).unwrap(), [870.0]);
    assert_eq!(mlx.progress.arrays.lock().len(), 9);
}

#[test]
fn slabs_keep_their_pages_as_they_move_and_gaps_stay_within_their_allowance() {
    const SLACK: usize = 60 << 10;
    let (mlx, random) = (open_with(Tuning { slack_bytes: SLACK, ..CRAMPED }), &mut Random::new(3));
    let specs = [4, 8, 40].map(|dim| CacheSpec::Attention(AttentionShape::new(1, 1, dim)));
    let (mut slabs, mut fewest_chunks) = (Vec::<(usize, Vec<(u8, Page)>)>::new(), f64::MAX);
    for step in 0..3000 {
        // It grows, and then shrinks to nothing.
        if random.below(3000) > step {
            let (spec, count) = (specs[random.below(3)], 1 + random.below(2));
            let len = mlx.saved_page_bytes(spec);
            let pages = mlx.new_pages(spec, count).unwrap().into_iter().map(|mut page| {
                let (mark, mut bytes) = (1 + random.below(255) as u8, vec![1; len]);
                mlx.save_page(&page, &mut bytes).unwrap();
                assert!(bytes == vec![0; len], "a new page holds an old one's bytes");
                mlx.load_page(&vec![mark; len], &mut page).unwrap();
                (mark, page)
            });
            slabs.push((len, pages.collect()));
        } else if !slabs.is_empty() {
            let (len, pages) = slabs.swap_remove(random.below(slabs.len()));
            for (mark, page) in pages {
                let mut bytes = vec![0; len];
                mlx.save_page(&page, &mut bytes).unwrap();
                assert!(bytes == vec![mark; len], "a page has changed");
            }
        }
        let (used, chunks) =
            (slabs.iter().map(|(len, pages)| len * pages.len()), mlx.pool.lock().sizes());
        assert!(chunks.iter().sum::<usize>() <= used.sum::<usize>() + SLACK);
        fewest_chunks = fewest_chunks.min(chunks.len() as f64 / slabs.len() as f64);
    }
    assert!(fewest_chunks < 0.7, "slabs do not share buffers");
    drop(slabs);
    assert!(mlx.pool.lock().sizes().is_empty());
}
