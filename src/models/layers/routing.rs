//! Which experts a row goes to: a function of its router's logits alone, computed on the host.

use crate::config::{MAX_EXPERTS, transformers};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, MAX_TENSORS};

/// How a router's logits become scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// A group of experts counts for its best score.
    Softmax,
    /// A group counts for the sum of its best two.
    Sigmoid,
    /// The square root of `ln(1 + exp(logit))`.
    SqrtSoftplus,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ExpertsConfig {
    pub count: usize,
    /// How many a row is routed to.
    pub used: usize,
    pub width: usize,
    pub scoring: Scoring,
    /// A row's experts all come from its best `groups_used` of these equal groups.
    pub groups: usize,
    pub groups_used: usize,
    /// The chosen scores are divided by their sum.
    pub normalise: bool,
    pub scale: f32,
}

impl ExpertsConfig {
    /// Normalised softmax routing with no groups. Any of `count_keys` may give the count.
    pub fn from_transformers(fields: &Fields, count_keys: &[&str], width: usize) -> Result<Self> {
        let count = transformers::expert_count(fields, count_keys)?;
        Ok(Self::plain(count, fields.required_count("num_experts_per_tok", MAX_EXPERTS)?, width))
    }

    /// Normalised softmax routing with no groups.
    pub fn from_gguf(fields: &Fields, width: usize) -> Result<Self> {
        let count = fields.required_count("expert_count", MAX_EXPERTS)?;
        Ok(Self::plain(count, fields.required_count("expert_used_count", MAX_EXPERTS)?, width))
    }

    /// Normalised softmax routing with no groups.
    pub fn plain(count: usize, used: usize, width: usize) -> Self {
        let scoring = Scoring::Softmax;
        Self { count, used, width, scoring, groups: 1, groups_used: 1, normalise: true, scale: 1.0 }
    }

    /// Checks the settings of a model in which so many layers have experts.
    pub fn check(self, fields: &Fields, layers: usize) -> Result<()> {
        let Self { count, used, groups, groups_used, .. } = self;
        let (candidates, all, limit) =
            (count / groups * groups_used, count * layers, MAX_TENSORS / 3);
        let problem = if !count.is_multiple_of(groups) || groups_used > groups {
            format!(
                "{count} experts cannot form {groups} equal groups of which {groups_used} are used"
            )
        } else if used > candidates {
            format!("a token cannot use {used} experts out of {candidates}")
        } else if all > limit {
            format!("the model has {all} experts, and the limit is {limit}")
        } else {
            return Ok(());
        };
        Err(fields.problem(problem))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pick {
    pub expert: usize,
    /// What the expert's result is multiplied by.
    pub weight: f32,
}

/// Exactly `config.used` experts, the best first. Ties go to the lowest id. `bias` may be empty.
pub fn route(config: &ExpertsConfig, logits: &[f32], bias: &[f32]) -> Vec<Pick> {
    let scores = scores(config.scoring, logits);
    weigh(config, &scores, choose(config, &ranks(&scores, bias), config.used))
}

/// The experts that [`route`] chooses and up to `more` that it nearly does, each with its lead over the
/// line between the two kinds. That is negative for the second kind.
pub fn margins(
    config: &ExpertsConfig,
    logits: &[f32],
    bias: &[f32],
    more: usize,
) -> Vec<(usize, f32)> {
    let ranks = match (config.groups, bias) {
        (1, []) => logits.to_vec(),
        _ => ranks(&scores(config.scoring, logits), bias),
    };
    let best = choose(config, &ranks, config.used + more);
    let [last, next] = [config.used - 1, config.used.min(best.len() - 1)].map(|at| ranks[best[at]]);
    best.into_iter().map(|expert| (expert, ranks[expert] - last.midpoint(next))).collect()
}

fn ranks(scores: &[f32], bias: &[f32]) -> Vec<f32> {
    let mut ranks = scores.to_vec();
    ranks.iter_mut().zip(bias).for_each(|(rank, bias)| *rank += bias);
    ranks
}

/// The best `count` experts of the best groups.
fn choose(config: &ExpertsConfig, ranks: &[f32], count: usize) -> Vec<usize> {
    let size = config.count / config.groups;
    let counted = if config.scoring == Scoring::Sigmoid { 2 } else { 1 };
    let group_rank =
        |group: &[f32]| best(group, 0..size, counted).into_iter().map(|i| group[i]).sum::<f32>();
    let group_ranks: Vec<_> = ranks.chunks(size).map(group_rank).collect();
    let groups = best(&group_ranks, 0..config.groups, config.groups_used);
    let candidates = groups.into_iter().flat_map(|group| group * size..(group + 1) * size);
    best(ranks, candidates, count)
}

/// The same for experts that a table has chosen. One that it names twice gets both weights.
pub fn route_to(config: &ExpertsConfig, logits: &[f32], chosen: &[u16]) -> Vec<Pick> {
    let chosen = chosen.iter().map(|&expert| usize::from(expert)).collect();
    let mut picks = weigh(config, &scores(config.scoring, logits), chosen);
    picks.sort_by_key(|pick| pick.expert);
    picks.dedup_by(|later, first| {
        let is_repeated = later.expert == first.expert;
        if is_repeated {
            first.weight += later.weight;
        }
        is_repeated
    });
    picks
}

fn weigh(config: &ExpertsConfig, scores: &[f32], chosen: Vec<usize>) -> Vec<Pick> {
    let total = match config.normalise {
        true => chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20,
        false => 1.0,
    };
    let pick = |expert| Pick { expert, weight: scores[expert] / total * config.scale };
    chosen.into_iter().map(pick).collect()
}

/// Rounding an f64 exponential gives the same bits with any system's maths library.
fn exp(value: f32) -> f32 {
    f64::from(value).exp() as f32
}

pub fn sigmoid(logit: &f32) -> f32 {
    1.0 / (1.0 + exp(-logit))
}

fn sqrt_softplus(logit: &f32) -> f32 {
    let logit = f64::from(*logit);
    (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt() as f32
}

fn scores(scoring: Scoring, logits: &[f32]) -> Vec<f32> {
    match scoring {
        Scoring::Sigmoid => logits.iter().map(sigmoid).collect(),
        Scoring::SqrtSoftplus => logits.iter().map(sqrt_softplus).collect(),
        Scoring::Softmax => {
            let greatest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let mut scores: Vec<_> = logits.iter().map(|&logit| exp(logit - greatest)).collect();
            let total: f32 = scores.iter().sum();
            scores.iter_mut().for_each(|score| *score /= total);
            scores
        }
    }
}

/// The `count` candidates with the greatest values, the greatest first.
fn best(values: &[f32], candidates: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    let mut best: Vec<_> = candidates.collect();
    if count < best.len() {
        best.select_nth_unstable_by(count, order);
        best.truncate(count);
    }
    best.sort_unstable_by(order);
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(scoring: Scoring) -> ExpertsConfig {
        ExpertsConfig {
            count: 6,
            used: 2,
            width: 1,
            scoring,
            groups: 3,
            groups_used: 1,
            normalise: true,
            scale: 3.0,
        }
    }

    fn experts(scoring: Scoring, logits: [f32; 6]) -> Vec<usize> {
        route(&config(scoring), &logits, &[]).iter().map(|pick| pick.expert).collect()
    }

    #[test]
    fn a_group_counts_for_its_best_score_or_its_best_two() {
        let logits = [-9.0, 2.0, 1.0, 1.5, 0.0, 0.0];
        assert_eq!(experts(Scoring::Softmax, logits), [1, 0]);
        assert_eq!(experts(Scoring::Sigmoid, logits), [3, 2]);
    }

    #[test]
    fn the_bias_chooses_but_does_not_weigh() {
        let picks = route(&config(Scoring::Sigmoid), &[0.0; 6], &[0.0, 0.0, 0.0, 0.0, 0.1, 0.4]);
        assert_eq!(picks, [5, 4].map(|expert| Pick { expert, weight: 1.5 }));
    }

    #[test]
    fn a_table_chooses_and_the_scores_weigh() {
        let config = ExpertsConfig { used: 3, ..config(Scoring::SqrtSoftplus) };
        // The scores of these two are 10 and 40, since softplus is all but the identity there.
        let picks = route_to(&config, &[9e9, 100.0, 0.0, 0.0, 1600.0, 0.0], &[1, 4, 1]);
        assert_eq!(picks, [Pick { expert: 1, weight: 1.0 }, Pick { expert: 4, weight: 2.0 }]);
    }

    #[test]
    fn ties_and_broken_logits_still_route() {
        for scoring in [Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus] {
            for logit in [0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert_eq!(experts(scoring, [logit; 6]), [0, 1]);
            }
        }
    }
}
