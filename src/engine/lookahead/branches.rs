//! Scores prompts that share a context, such as an evaluation's choices, as one request: the context
//! is its prompt, and their tails are a tree of rows. Each caller's handle gets what its own request would.

use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use super::rows::{Link, NodeId, ROOT, SLOT_BYTES};
use super::{CERTAIN, Context, DEEPEST, SearchCosts, Wanted};
use crate::channel::{EVENT_TOKENS, EventSender};
use crate::output::Output;
use crate::scoring::score;
use crate::sequence::Draw;
use crate::validate::Job;
use crate::{
    Engine, Event, Failure, FinishReason, Finished, Prompt, Request, RequestHandle, ResolvedParams,
    SampledToken, Scored,
};
use queuellm_cache::common_prefix;
use queuellm_text::{TokenId, Tokenizer};

/// The tails of some prompts, and then the scores of each one and any token that follows it.
pub struct Branches {
    tails: Vec<Vec<TokenId>>,
    outputs: Mutex<Vec<(Vec<Scored>, Option<SampledToken>)>>,
}

impl Branches {
    pub(crate) fn costs(&self, top: usize) -> SearchCosts {
        let nodes = 1 + self.tails.iter().map(Vec::len).sum::<usize>();
        let bytes = nodes * (2 * size_of::<Node>() + SLOT_BYTES + 64 + 16 * top);
        let depth = self.tails.iter().map(Vec::len).max().unwrap_or(0).max(1);
        SearchCosts { depth, bytes: bytes as u64, ..SearchCosts::default() }
    }
}

struct Node {
    link: Link,
    children: Vec<NodeId>,
    /// Of its token, once its parent is evaluated.
    scored: Option<Scored>,
    /// A prompt ends here, and a token is sampled after it.
    samples: bool,
    sampled: Option<SampledToken>,
    lacks_row: bool,
}

pub struct BranchScorer {
    branches: Arc<Branches>,
    /// Parents come first.
    nodes: Vec<Node>,
    /// The last node of each tail.
    ends: Vec<NodeId>,
}

impl BranchScorer {
    pub fn new(branches: Arc<Branches>, root: TokenId, samples: bool) -> Self {
        let node = |token, parent, depth| Node {
            link: Link { token, parent, depth },
            children: Vec::new(),
            scored: None,
            samples: false,
            sampled: None,
            lacks_row: depth == 0,
        };
        let (mut nodes, mut ends) = (vec![node(root, ROOT, 0)], Vec::new());
        for tail in &branches.tails {
            let mut at = ROOT as usize;
            for (depth, &token) in (1..).zip(tail) {
                let mut known = nodes[at].children.iter().map(|&child| child as usize);
                let child = known.find(|&child| nodes[child].link.token == token);
                let child = child.unwrap_or(nodes.len());
                if child == nodes.len() {
                    nodes[at].children.push(child as NodeId);
                    nodes[at].lacks_row = true;
                    nodes.push(node(token, at as NodeId, depth));
                }
                at = child;
            }
            nodes[at].samples = samples;
            nodes[at].lacks_row |= samples;
            ends.push(at as NodeId);
        }
        Self { branches, nodes, ends }
    }

    pub fn link(&self, node: NodeId) -> Link {
        self.nodes[node as usize].link
    }

    pub fn wanted(&self) -> impl Iterator<Item = Wanted> {
        (0..).zip(&self.nodes).filter(|(_, node)| node.lacks_row).map(|(id, _)| (id, CERTAIN))
    }

    pub fn evaluate(
        &mut self,
        id: NodeId,
        (logits, scratch): (&[f32], &mut [f32]),
        context: &Context<'_>,
    ) -> Result<(), Failure> {
        let (at, job) = (id as usize, context.job);
        if !std::mem::take(&mut self.nodes[at].lacks_row) {
            return Ok(());
        }
        for child in self.nodes[at].children.clone() {
            let child = &mut self.nodes[child as usize];
            child.scored = Some(score(logits, child.link.token, job.top_logprobs()));
        }
        if self.nodes[at].samples {
            let mut seen = context.seen.clone();
            seen.extend(self.path(id).map(|node| (node.link.token, 0)));
            let draw = Draw::first(job, &seen);
            self.nodes[at].sampled =
                Some(draw.sample(logits, scratch, &context.processor.tokenizer)?);
        }
        Ok(())
    }

    /// From a node towards the root, which is left out.
    fn path(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        let nodes = std::iter::successors(self.nodes.get(id as usize), |node| {
            self.nodes.get(node.link.parent as usize)
        });
        nodes.take_while(|node| node.link.depth > 0)
    }

    /// True once it has had all of its rows, and has handed over the scores.
    pub fn advance(&self) -> bool {
        let output = |&end: &NodeId| {
            let mut scores = Vec::from_iter(self.path(end).filter_map(|node| node.scored.clone()));
            scores.reverse();
            (scores, self.nodes[end as usize].sampled.clone())
        };
        let is_over = self.wanted().next().is_none();
        if is_over {
            *self.branches.outputs.lock() = self.ends.iter().map(output).collect();
        }
        is_over
    }
}

/// The request that scores some prompts together. Dropping it cancels that.
pub struct SharedContext {
    trunk: RequestHandle,
    branches: Arc<Branches>,
    members: Vec<(Job, EventSender)>,
}

impl SharedContext {
    /// The most tokens that a prompt may have after the context.
    pub const MOST_TAIL_TOKENS: usize = DEEPEST;

    /// Passes the request's events on to the prompts' handles. Ready once they all have their last.
    pub fn poll(&mut self, context: &mut std::task::Context<'_>) -> Poll<()> {
        loop {
            let phase = self.trunk.phase();
            self.members
                .iter()
                .for_each(|(_, sender)| phase.into_iter().for_each(|it| sender.set_phase(it)));
            let event = std::task::ready!(self.trunk.poll(context));
            if let Event::Finished(trunk) = event {
                self.finish(&trunk);
                return Poll::Ready(());
            }
            self.members.iter().for_each(|(_, sender)| sender.post(event.clone()));
            if matches!(event, Event::Failed(_)) {
                return Poll::Ready(());
            }
        }
    }

    fn finish(&self, trunk: &Finished) {
        let tokenizer: &Tokenizer = self.trunk.tokenizer();
        let outputs = std::mem::take(&mut *self.branches.outputs.lock());
        const { assert!(Self::MOST_TAIL_TOKENS <= EVENT_TOKENS) };
        for (index, ((job, sender), (scores, sampled))) in
            self.members.iter().zip(outputs).enumerate()
        {
            if !scores.is_empty() {
                sender.post(Event::PromptScores { offset: trunk.prompt_tokens, scores });
            }
            let (mut output, mut reason) =
                (Output::new(job, None, tokenizer), FinishReason::Length);
            if let Some(sampled) = sampled {
                if tokenizer.end_tokens().contains(&sampled.token) && !job.params.ignore_eos {
                    reason = FinishReason::Stop;
                }
                output.push(sampled, tokenizer);
                output.finish(false);
            }
            output.take().into_iter().for_each(|delta| sender.post(Event::Delta(delta)));
            sender.post(Event::Finished(Finished {
                reason,
                prompt_tokens: job.prompt.len(),
                cached_tokens: if index == 0 { trunk.cached_tokens } else { trunk.prompt_tokens },
                output_tokens: job.max_tokens,
                reasoning_tokens: output.reasoning_tokens,
                ..trunk.clone()
            }));
        }
    }
}

impl Request {
    /// Whether it only scores its prompt, with at most one token after that.
    pub fn can_share_a_context(&self) -> bool {
        let params = &self.params;
        params.prompt_logprobs
            && params.max_tokens.is_some_and(|tokens| tokens <= 1)
            && params.stop.is_empty()
            && params.stop_token_ids.is_empty()
            && self.constraint.is_none()
            && !self.keep_prefix
    }
}

impl Engine {
    /// Submits `request` for each of `prompts`, with one seed. Nothing if they cannot go together now,
    /// and each is then to be submitted by itself, which says why.
    pub fn submit_sharing_a_context(
        &self,
        mut request: Request,
        prompts: &[&[TokenId]],
    ) -> Option<(SharedContext, Vec<RequestHandle>)> {
        let (shared, first) = (&self.shared, prompts.first()?);
        let common = prompts.iter().map(|prompt| common_prefix(first, prompt)).min()?;
        let fits = prompts.iter().all(|it| it.len() - common <= SharedContext::MOST_TAIL_TOKENS);
        if !fits || !request.can_share_a_context() {
            return None;
        }
        let (mut members, mut handles) = (Vec::new(), Vec::new());
        for prompt in prompts {
            let own = Request { prompt: Prompt::Tokens(prompt.to_vec()), ..request.clone() };
            let job = shared.processor.tokenize(shared.processor.check(own).ok()?).ok()?;
            request.params.sampling.seed = job.params.sampling.seed;
            // The handle and the tail are copies of the prompt.
            let bytes = 3 * shared.costs.queued(&job) + shared.costs.output(&job);
            let (sender, handle) = self.mirror(prompt, ResolvedParams::of(&job));
            sender.pay_with(shared.ledger.reserve(bytes).ok()?);
            members.push((job, sender));
            handles.push(handle);
        }
        let tails = prompts.iter().map(|prompt| prompt[common..].to_vec()).collect();
        let branches = Arc::new(Branches { tails, outputs: Mutex::default() });
        request.prompt = Prompt::Tokens(first[..common].to_vec());
        request.branches = Some(Arc::clone(&branches));
        let trunk = self.submit(request).ok()?;
        Some((SharedContext { trunk, branches, members }, handles))
    }
}
