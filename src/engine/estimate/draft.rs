//! Whether a draft model or a draft head earns its memory.
//!
//! How often a draft is right depends on the text, and only a run can measure that. So this takes the
//! *agreement*, the share of tokens at which the draft's first guess is the target's, as given. For each
//! it finds the best size of tree, and compares that with plain decoding that has the draft's memory.

use serde::Serialize;

use super::simulator::Simulator;
use super::trial::{Load, Trial};
use queuellm_backend::Backend;
use queuellm_io::Forecast;

/// What a small model of the target's family is taken to reach. The scheduler assumes as much.
const TYPICAL_AGREEMENT: f64 = 0.7;
const AGREEMENTS: [f64; 3] = [0.5, TYPICAL_AGREEMENT, 0.9];
/// A smaller gain is within the error of the estimate.
const LEAST_SPEEDUP: f64 = 1.1;
const TREE_SIZES: [usize; 16] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512];

#[derive(Serialize)]
pub struct DraftEstimate {
    /// `model` or `head`.
    pub kind: &'static str,
    pub typical_agreement: f64,
    pub alone: DraftGain,
    pub together: DraftGain,
}

#[derive(Clone, Serialize)]
pub struct DraftGain {
    pub requests: usize,
    /// With its KV of those requests.
    pub memory_bytes: u64,
    /// With no draft, and its memory given to weights and KV.
    pub plain_tokens_per_second: f64,
    /// It is clearly faster at the typical agreement.
    pub earns_its_memory: bool,
    /// The least at which it is, in steps of 0.05.
    pub least_agreement: Option<f64>,
    pub by_agreement: [Outcome; AGREEMENTS.len()],
}

#[derive(Clone, Copy, Serialize)]
pub struct Outcome {
    pub agreement: f64,
    /// In each request's tree. None means that the engine would not use the draft.
    pub nodes: usize,
    pub tokens_per_pass: f64,
    pub speedup: f64,
}

/// What a draft takes.
struct Costs {
    memory_bytes: u64,
    /// The seconds that a step of so many rows spends reading.
    read_seconds: Box<dyn Fn(usize) -> f64>,
}

impl<B: Backend> Simulator<'_, B> {
    /// `trial` is the draft's, and `requests` those of the job.
    pub fn draft(&mut self, trial: &Trial, requests: u64) -> DraftEstimate {
        let alone = self.draft_gain(trial, 1);
        let together = if requests == 1 { alone.clone() } else { self.draft_gain(trial, requests) };
        let kind = if self.profile.draft.is_some() { "model" } else { "head" };
        DraftEstimate { kind, typical_agreement: TYPICAL_AGREEMENT, alone, together }
    }

    fn draft_gain(&mut self, trial: &Trial, most_requests: u64) -> DraftGain {
        let (prompt, answer) = (self.job.prompt.len(), self.job.max_tokens.max(1));
        let (context, requests) = (prompt + answer / 2, self.batch_size(most_requests));
        let reserved = std::mem::take(&mut self.draft_bytes);
        let speed =
            |width: usize| width as f64 / self.pass(&[self.decoding(width, context)]).seconds();
        // An unused draft lends its memory to weights, but not to KV, so the batch stays narrower.
        let (plain, unused) = (speed(self.batch_size(most_requests)), speed(requests));

        let Costs { memory_bytes, read_seconds } = self.draft_costs(requests, context);
        self.draft_bytes = memory_bytes;
        let load =
            |rows_each, logits_each| Load { sequences: requests, rows_each, context, logits_each };
        let sizes = self.settings.draft_nodes.map_or(TREE_SIZES.into(), |all| vec![all / requests]);
        let sizes = sizes
            .into_iter()
            .filter(|&nodes| nodes > 0 && self.has_memory_for(load(1 + nodes, 1 + nodes)));
        let passes =
            Vec::from_iter(sizes.map(|it| (it, self.pass(&[load(1 + it, 1 + it)]).seconds())));
        self.draft_bytes = reserved;

        let step =
            |nodes: usize| trial.seconds(&[load(nodes, nodes)]).0 + read_seconds(requests * nodes);
        let reading_prompts = trial.seconds(&[load(prompt, 0)]).0 / answer as f64;
        let outcome = |agreement: f64| {
            let tree = likeliest_nodes(agreement, passes.last().map_or(0, |&(nodes, _)| nodes));
            let with_tree = passes.iter().map(|&(nodes, verifying)| {
                let tree = &tree[..nodes];
                // The prompt's pass gives the first token, and has no tree.
                let most = (answer - 1).max(1) as f64;
                let tokens = most.min(1.0 + tree.iter().map(|node| node.chance).sum::<f64>());
                let drafting: f64 = parents_by_depth(tree).into_iter().map(step).sum();
                let speed = requests as f64 / ((verifying + drafting) / tokens + reading_prompts);
                Outcome { agreement, nodes, tokens_per_pass: tokens, speedup: speed / plain }
            });
            let without =
                Outcome { agreement, nodes: 0, tokens_per_pass: 1.0, speedup: unused / plain };
            let may_stop = self.settings.draft_nodes.is_none();
            let all = with_tree.chain(may_stop.then_some(without));
            all.max_by(|a, b| a.speedup.total_cmp(&b.speedup)).unwrap_or(without)
        };
        let pays = |agreement: &f64| outcome(*agreement).speedup >= LEAST_SPEEDUP;
        DraftGain {
            requests,
            memory_bytes,
            plain_tokens_per_second: plain,
            earns_its_memory: pays(&TYPICAL_AGREEMENT),
            least_agreement: (1..20).map(|step| f64::from(step) / 20.0).find(pays),
            by_agreement: AGREEMENTS.map(outcome),
        }
    }

    /// The simulator must have no memory set aside for the draft.
    fn draft_costs(&self, requests: usize, context: usize) -> Costs {
        let (profile, rate) = (self.profile, self.contention.read_rate);
        let Some(Ok((head, budget))) = &profile.head else {
            let kv = profile.draft.as_ref().map_or(0, |draft| draft.kv.bytes(context));
            let memory_bytes = profile.fixed.draft + requests as u64 * kv;
            return Costs { memory_bytes, read_seconds: Box::new(|_| 0.0) };
        };
        // A head streams its own weights, of which it keeps what half of the spare memory holds. It also
        // reads the part of the target's output matrix that is not resident.
        let memory = self.pass(&[self.decoding(requests, context)]).memory;
        let spare = memory.pinned_weights + memory.cached_experts + memory.unused;
        let own = Forecast::new(&head.plan.own, spare / 2, self.settings.read_ahead, false);
        let absent = 1.0 - (memory.pinned_weights as f64 / self.weight_bytes as f64).min(1.0);
        let output = absent
            * head.model.plan.cycle_bytes().saturating_sub(head.plan.own.cycle_bytes()) as f64;
        let reads =
            (0..=10).map(|power| (1 << power, (own.pass_bytes(1 << power) as f64 + output) / rate));
        let reads = crate::cost_model::Curve::through(reads);
        let kv = requests as u64 * head.model.kv.bytes(context);
        Costs {
            memory_bytes: budget.least_bytes + own.resident_bytes + own.expert_cache_bytes + kv,
            read_seconds: Box::new(move |rows| reads.seconds(rows)),
        }
    }
}

#[derive(Clone, Copy)]
struct Node {
    /// That the target accepts it and all above it.
    chance: f64,
    depth: usize,
    /// It is its parent's likeliest child.
    is_first: bool,
}

/// The nodes of an endless tree, likeliest first. When a first guess is wrong, the second is right half
/// of the time, unless it would then be nearly as likely as the first.
fn likeliest_nodes(agreement: f64, count: usize) -> Vec<Node> {
    let second = agreement.min(1.0 - agreement) / 2.0;
    let children =
        |parent: Node| {
            [(agreement, true), (second, false), (second / 3.0, false)].map(|(share, is_first)| {
                Node { chance: parent.chance * share, depth: parent.depth + 1, is_first }
            })
        };
    let mut open = Vec::from(children(Node { chance: 1.0, depth: 0, is_first: true }));
    let take_likeliest = |_| {
        let best = (0..open.len()).max_by(|&a, &b| open[a].chance.total_cmp(&open[b].chance));
        let node = open.swap_remove(best.expect("every node adds children"));
        open.extend(children(node));
        node
    };
    (0..count).map(take_likeliest).collect()
}

/// The nodes that the draft reads in each step: those with a child, level by level from the root.
fn parents_by_depth(tree: &[Node]) -> Vec<usize> {
    let mut parents = vec![0; tree.iter().map(|node| node.depth).max().unwrap_or(0)];
    tree.iter().filter(|node| node.is_first).for_each(|node| parents[node.depth - 1] += 1);
    parents
}

#[test]
fn a_sure_draft_grows_a_chain_and_an_unsure_one_a_bush() {
    let tokens = |tree: &[Node]| tree.iter().map(|node| node.chance).sum::<f64>();
    let chain = likeliest_nodes(0.9, 4);
    assert_eq!(parents_by_depth(&chain), [1; 4]);
    assert!((tokens(&chain) - (0.9 + 0.81 + 0.729 + 0.6561)).abs() < 1e-9);
    // 0.4 and 0.2 under the root, 0.16 and 0.08 under the first, and 0.08 under the second.
    let bush = likeliest_nodes(0.4, 5);
    assert_eq!(parents_by_depth(&bush), [1, 2]);
    assert!((tokens(&bush) - 0.92).abs() < 1e-9);
}
