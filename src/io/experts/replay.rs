//! The cache on the choices of a trained router, beside LRU and Belady's optimum. `benches/routing.py`
//! recorded them from Granite: eight prompts, each in one pass, and then its answer a token a pass.

use std::collections::{BTreeSet, HashMap};

use super::Demand;
use super::tests::{Rig, plan_of};

const LAYERS: usize = 24;
const EXPERTS: usize = 32;

/// One layer of one pass.
struct Request {
    layer: usize,
    rows: usize,
    demands: Vec<Demand>,
}

impl Request {
    fn keys(&self) -> impl Iterator<Item = usize> {
        self.demands.iter().map(|demand| self.layer * EXPERTS + demand.expert)
    }
}

fn requests() -> Vec<Request> {
    let bytes = std::fs::read(queuellm_base::in_checkout("integration/data/granite-routing.bin"));
    let values =
        Vec::from_iter(bytes.unwrap().as_chunks().0.iter().map(|it| u32::from_le_bytes(*it)));
    let (mut rest, mut requests) = (&values[..], Vec::new());
    while let [prompt, tokens, after @ ..] = rest {
        let masks;
        (masks, rest) = after.split_at(*tokens as usize * LAYERS);
        let (prompt, answer) = masks.split_at(*prompt as usize * LAYERS);
        for pass in [prompt].into_iter().chain(answer.chunks(LAYERS)) {
            requests.extend((0..LAYERS).map(|layer| {
                let masks = pass.iter().skip(layer).step_by(LAYERS);
                let rows = |expert| masks.clone().filter(|&mask| mask >> expert & 1 == 1).count();
                let demands = (0..EXPERTS).map(|expert| Demand { expert, rows: rows(expert) });
                Request {
                    layer,
                    rows: masks.len(),
                    demands: demands.filter(|it| it.rows > 0).collect(),
                }
            }));
        }
    }
    requests
}

/// The share of decoding's experts that `hits` finds in memory.
fn hit_rate(requests: &[Request], mut hits: impl FnMut(usize, &Request) -> usize) -> f64 {
    let each = requests.iter().enumerate().map(|(index, it)| (hits(index, it), it));
    let decoding = each.filter(|(_, request)| request.rows == 1);
    let (hits, all) = decoding.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1.demands.len()));
    hits as f64 / all as f64
}

/// For a cache that evicts the experts of least worth. An expert gets that whenever it is used.
fn reference(requests: &[Request], capacity: usize, worth: impl Fn(usize, usize) -> usize) -> f64 {
    let (mut held, mut order) = (HashMap::new(), BTreeSet::new());
    hit_rate(requests, |index, request| {
        let hits = request.keys().filter(|key| held.contains_key(key)).count();
        for key in request.keys() {
            held.insert(key, worth(index, key)).map(|old| order.remove(&(old, key)));
            order.insert((held[&key], key));
        }
        while held.len() > capacity {
            held.remove(&order.pop_first().unwrap().1);
        }
        hits
    })
}

fn ours(requests: &[Request], capacity: usize) -> f64 {
    let mut rig = Rig::of(plan_of(LAYERS, 4096, [1, EXPERTS, 8]), capacity);
    hit_rate(requests, |_, Request { layer, rows, demands }| {
        let hits = demands.iter().filter(|it| rig.cache.has(*layer, it.expert)).count();
        rig.cache.request(*layer, *rows, demands);
        demands.iter().for_each(|demand| rig.compute(*layer, demand.expert));
        hits
    })
}

#[test]
fn the_cache_beats_lru_on_a_trained_router() {
    let requests = requests();
    let mut uses = vec![Vec::new(); LAYERS * EXPERTS];
    for (index, request) in requests.iter().enumerate().filter(|(_, it)| it.rows == 1) {
        request.keys().for_each(|key| uses[key].push(index));
    }
    let nearness = |index: usize, key: usize| {
        let next = uses[key].get(uses[key].partition_point(|&other| other <= index));
        next.map_or(0, |next| requests.len() - next)
    };
    for eighths in [1, 2, 4, 6] {
        let capacity = LAYERS * EXPERTS * eighths / 8;
        let lru = reference(&requests, capacity, |index, _| index);
        let (ours, best) = (ours(&requests, capacity), reference(&requests, capacity, nearness));
        println!("holding {eighths}/8: LRU {lru:.3}, ours {ours:.3}, Belady {best:.3}");
        assert!(lru + 0.01 < ours && ours < best);
    }
}
