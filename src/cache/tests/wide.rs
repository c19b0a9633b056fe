//! Many sequences in one pass, which share pages and reads.

use super::*;

/// Gives every cache its last token in one pass. Returns their outputs, the reads that a layer made, and
/// the pages in those.
fn decode(rig: &Rig, caches: &mut [KvCache<Cpu>], all: &[Vec<u32>]) -> (Vec<f32>, usize, usize) {
    let (cpu, mut segments) = (&*rig.cpu, Vec::new());
    for (row, (cache, tokens)) in caches.iter_mut().zip(all).enumerate() {
        assert!(cache.grow(Slots::plain(tokens.len())).unwrap());
        segments.push(Segment { rows: row..row + 1, ..segment(tokens.len() - 1, tokens.len()) });
    }
    let mut read_plan = KvReadPlan::begin(&rig.pool, caches.iter(), 0).unwrap();
    let out = by_token(std::array::from_fn(|layer| {
        let mut inputs = Vec::from_iter(all.iter().map(|it| rows(cpu, it, it.len() - 1, layer)));
        let [q, k, v] = [(0, HEADS * DIM), (1, DIM), (2, DIM)].map(|(part, cols)| {
            let values =
                inputs.iter_mut().flat_map(|it| cpu.download(&mut it[part]).unwrap().to_vec());
            queuellm_backend::conformance::upload(cpu, &Vec::from_iter(values), cols)
        });
        let new = |width| cpu.new_rows(all.len() * HEADS * width).unwrap();
        let (mut softmax, mut out) = (new(SOFTMAX_STATE), new(DIM));
        let pages = segments.iter().zip(caches.iter_mut().map(KvCache::open_mut));
        let shape = rig.specs[layer].attention().unwrap();
        let mut layer = LayerCaches::new(cpu, &rig.layout, layer, pages).after(&mut read_plan);
        layer.attend(shape, [&q, &k, &v], None, &mut softmax, &mut out).unwrap();
        cpu.download(&mut out).unwrap().to_vec()
    }));
    let reads = read_plan.reads(0);
    (out, reads.len(), reads.iter().map(|read| read.pages.len()).sum())
}

/// As [`decode`], after each sequence has gone alone through all but its last token.
fn run(specs: [CacheSpec; LAYERS], blocks: u64, all: &[Vec<u32>]) -> (usize, usize) {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::new(folder.path(), "model", specs, blocks, 1000);
    let mut caches = Vec::from_iter(all.iter().map(|tokens| {
        let mut cache = KvCache::new(&rig.pool, tokens.len(), Retention::Shared);
        cache.adopt(tokens, None, false, |_| unreachable!("no scores were asked for")).unwrap();
        while cache.len() + 1 < tokens.len() {
            let end = (tokens.len() - 1).min(cache.len() + PAGE_SLOTS);
            rig.advance(&mut cache, &tokens[..end]).unwrap();
        }
        cache
    }));
    let (out, reads, pages) = decode(&rig, &mut caches, all);
    for (tokens, out) in all.iter().zip(out.chunks(WIDTH)) {
        assert!(rig.reference(tokens).ends_with(out));
    }
    (reads, pages)
}

#[test]
fn short_sequences_share_reads_and_a_spilled_prefix_is_read_once() {
    let all = Vec::from_iter((0..24).map(|own| [vec![99; 6 * PAGE_SLOTS], vec![own; 70]].concat()));
    // Memory holds the open pages and the prefix, and then the open pages and one more.
    assert_eq!(run(full(), 30, &all), (2, 48));
    assert_eq!(run(full(), 24, &all), (3, 54));
}

#[test]
fn sequences_that_part_anywhere_get_their_own_bits() {
    for seed in 0..6 {
        let mut dice = Dice(seed);
        let all = Vec::from_iter((0..9).map(|own| {
            let document = vec![100 + own / 4; 20 * dice.below(8)];
            [vec![99; 70 + 10 * dice.below(3)], document, vec![own; 2 + dice.below(70)]].concat()
        }));
        let specs = if seed % 3 == 2 { [attention(None), attention(Some(70))] } else { full() };
        run(specs, [10, 16, 80][dice.below(3)], &all);
    }
}
