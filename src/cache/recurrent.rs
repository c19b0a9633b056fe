//! One sequence's recurrent state, which unlike KV cannot be cut back.
//!
//! So draft tokens leave it alone. Their inputs are logged, and the accepted ones are replayed, which
//! needs no weights. Going back further takes a snapshot that was made on the way.

use std::rc::Rc;

use super::Group;
use queuellm_backend::{Backend, CacheSpec, DeltaShape, Recurrence, Rule, Segment, Step, Walk};
use queuellm_base::error::Result;

pub struct RecurrentState<B: Backend> {
    shape: DeltaShape,
    /// A page for each layer, once the sequence has a token.
    pub live: Vec<B::Page>,
    /// Pages that get a copy of the state when it reaches a length. The lengths ascend.
    pub snapshots: Vec<(usize, Vec<B::Page>)>,
    /// Each draft token's input to each layer, by its place in the tree.
    log: Vec<Vec<B::Rows>>,
    /// Each layer's, with its rule, for the replay.
    parameters: Vec<Option<(Rule, Rc<B::Rows>)>>,
}

impl<B: Backend> RecurrentState<B> {
    pub fn new(group: &Group) -> Self {
        let CacheSpec::Recurrent(shape) = group.spec else {
            unreachable!("its group is recurrent")
        };
        let (live, snapshots, log) = Default::default();
        Self { shape, live, snapshots, log, parameters: vec![None; group.layers] }
    }

    pub fn logged_nodes(&self) -> usize {
        self.log.len()
    }

    pub fn new_pages(&self, backend: &B) -> Result<Vec<B::Page>> {
        backend.new_pages(CacheSpec::Recurrent(self.shape), self.parameters.len())
    }

    pub fn grow(&mut self, backend: &B, nodes: usize) -> Result<()> {
        if self.live.is_empty() {
            self.live = self.new_pages(backend)?;
        }
        while self.log.len() < nodes {
            let rows = self.parameters.iter().map(|_| backend.new_rows(self.shape.input_width()));
            self.log.push(rows.collect::<Result<_>>()?);
        }
        Ok(())
    }

    pub fn shrink(&mut self, nodes: usize) {
        self.log.truncate(nodes);
        self.snapshots.clear();
    }

    /// Takes a layer as far as its last snapshot among a segment's rows, and returns the rest of its work.
    pub fn begin<'a>(
        &'a mut self,
        backend: &B,
        (layer, rule, parameters): (usize, Rule, &Rc<B::Rows>),
        (segment, input): (&Segment, &'a B::Rows),
        (rows, out): (usize, &mut B::Rows),
    ) -> Recurrence<'a, B> {
        let Segment { first_slot, committed, ref parents, .. } = *segment;
        let row_of = |slot: usize| segment.rows.start + slot - first_slot;
        let new_nodes = first_slot.saturating_sub(committed)..parents.len();
        for node in new_nodes.clone() {
            backend.gather(input, &[row_of(committed + node)], &mut self.log[node][layer]);
        }
        self.parameters[layer] = Some((rule, Rc::clone(parameters)));

        let step = |slot| Step { input, row: row_of(slot), output: Some(row_of(slot)) };
        let steps = (first_slot..committed).map(step).collect();
        let mut run = LayerRun { backend, rule, parameters, layer, out: Some((rows, out)) };
        let rest =
            run.up_to_snapshots(&mut self.live[layer], &mut self.snapshots, first_slot, steps);

        // A walk from the root to each leaf gives every new node its output.
        let (mut walks, mut is_done) = (Vec::from_iter(rest), vec![false; parents.len()]);
        for leaf in new_nodes.clone().rev() {
            if is_done[leaf] {
                continue;
            }
            // The parent of a tree with no committed prefix wraps around.
            let above = |&node: &usize| {
                (parents[node] as usize).checked_sub(committed).filter(|&it| it < node)
            };
            let mut steps = Vec::from_iter(std::iter::successors(Some(leaf), above).map(|node| {
                let is_wanted =
                    !std::mem::replace(&mut is_done[node], true) && node >= new_nodes.start;
                let output = is_wanted.then(|| row_of(committed + node));
                Step { input: &self.log[node][layer], row: 0, output }
            }));
            steps.reverse();
            walks.push(Walk { steps, is_first: committed == 0, is_committed: false });
        }
        Recurrence { state: &mut self.live[layer], walks }
    }

    /// Takes the state of a sequence of length `len` through these slots of its draft tree.
    pub fn commit_path(&mut self, backend: &B, len: usize, slots: &[usize]) {
        for (layer, state) in self.live.iter_mut().enumerate().filter(|_| !slots.is_empty()) {
            let &(rule, ref parameters) =
                self.parameters[layer].as_ref().expect("a pass logged the path");
            let step =
                |slot: &usize| Step { input: &self.log[slot - len][layer], row: 0, output: None };
            let steps = slots.iter().map(step).collect();
            let mut run = LayerRun { backend, rule, parameters, layer, out: None };
            if let Some(rest) = run.up_to_snapshots(state, &mut self.snapshots, len, steps) {
                run.walk(state, rest);
            }
        }
    }
}

struct LayerRun<'a, B: Backend> {
    backend: &'a B,
    rule: Rule,
    parameters: &'a B::Rows,
    layer: usize,
    out: Option<(usize, &'a mut B::Rows)>,
}

impl<B: Backend> LayerRun<'_, B> {
    fn walk<'s>(&mut self, state: &'s mut B::Page, walk: Walk<'s, B>) {
        let out = self.out.as_mut().map(|(rows, out)| (*rows, &mut **out));
        let sequences = &mut [Recurrence { state, walks: vec![walk] }];
        self.rule.apply(self.backend, self.parameters, sequences, out);
    }

    /// Takes a state of length `len` through `steps` as far as the last snapshot among them, and
    /// returns the walk that is left.
    fn up_to_snapshots<'s>(
        &mut self,
        state: &mut B::Page,
        snapshots: &mut [(usize, Vec<B::Page>)],
        mut len: usize,
        mut steps: Vec<Step<'s, B>>,
    ) -> Option<Walk<'s, B>> {
        let walk = |len, steps| Walk { steps, is_first: len == 0, is_committed: true };
        for (at, pages) in snapshots {
            if (len + 1..=len + steps.len()).contains(at) {
                let rest = steps.split_off(*at - len);
                self.walk(state, walk(len, steps));
                self.backend.copy_page(state, &mut pages[self.layer]);
                (len, steps) = (*at, rest);
            }
        }
        (!steps.is_empty()).then(|| walk(len, steps))
    }
}
