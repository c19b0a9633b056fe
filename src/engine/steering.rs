//! The parameters that name tokens: `logit_bias`, `stop_token_ids`, and `min_tokens`, which defers every ending.

use super::validate::Job;
use super::{Params, Refusal};
use queuellm_text::TokenId;

/// With the most stop strings, a journal's opening still fits its line.
pub const MAX_BIASES: usize = 512;
pub const MAX_STOP_TOKENS: usize = 64;
const MAX_BIAS: f32 = 100.0;

impl Job {
    /// Applies `logit_bias` and `min_tokens` to the masked logits of the output token at `index`.
    pub fn steer(&self, logits: &mut [f32], index: usize, end_tokens: &[TokenId]) {
        let goes_past_ends = self.params.ignore_eos && self.constraint.is_none();
        self.params.steer(logits, index, if goes_past_ends { &[] } else { end_tokens });
    }
}

impl Params {
    fn steer(&self, logits: &mut [f32], index: usize, end_tokens: &[TokenId]) {
        for &(token, bias) in &self.logit_bias {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
        if index >= self.min_tokens as usize {
            return;
        }
        let endings = || end_tokens.iter().chain(&self.stop_token_ids);
        let goes_on = |(token, logit): (TokenId, &f32)| {
            logit.is_finite() && endings().all(|&ending| ending != token)
        };
        // A grammar that allows only an ending gets it.
        if (0..).zip(&*logits).any(goes_on) {
            for &token in endings() {
                if let Some(logit) = logits.get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
    }

    /// What the lists of tokens take in memory.
    pub fn steering_bytes(&self) -> usize {
        size_of_val(&self.logit_bias[..]) + size_of_val(&self.stop_token_ids[..])
    }

    /// The checks that need no model.
    pub(crate) fn check_steering(&self) -> Result<(), Refusal> {
        for (field, count, most) in [
            ("logit_bias", self.logit_bias.len(), MAX_BIASES),
            ("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKENS),
        ] {
            if count > most {
                return refuse(field, format!("must have at most {most} entries, but has {count}"));
            }
        }
        let is_out = |(_, bias): &&(TokenId, f32)| !(-MAX_BIAS..=MAX_BIAS).contains(bias);
        if let Some((token, bias)) = self.logit_bias.iter().find(is_out) {
            let range = format!("from -{MAX_BIAS} to {MAX_BIAS}");
            return refuse(
                "logit_bias",
                format!("must be {range}, but is {bias} for token {token}"),
            );
        }
        match (self.min_tokens, self.max_tokens) {
            (least, Some(most)) if least > most => refuse(
                "min_tokens",
                format!("must be at most max_tokens, which is {most}, but is {least}"),
            ),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_named_tokens(&self, vocab: usize) -> Result<(), Refusal> {
        let biased = self.logit_bias.iter().map(|&(token, _)| ("logit_bias", token));
        let stops = self.stop_token_ids.iter().map(|&token| ("stop_token_ids", token));
        match biased.chain(stops).find(|&(_, token)| token as usize >= vocab) {
            Some((field, token)) => {
                refuse(field, format!("must name tokens below {vocab}, but has {token}"))
            }
            None => Ok(()),
        }
    }
}

fn refuse(field: &'static str, problem: String) -> Result<(), Refusal> {
    Err(Refusal::Invalid { field, problem })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BANNED: f32 = f32::NEG_INFINITY;

    #[test]
    fn endings_wait_for_min_tokens_unless_the_mask_leaves_nothing_else() {
        let params = Params {
            logit_bias: vec![(0, 100.0), (2, -1.5), (3, 100.0)],
            min_tokens: 2,
            stop_token_ids: vec![1],
            ..Params::default()
        };
        for (index, mut logits, expected) in [
            (1, [1.0, 1.0, 1.0, BANNED], [BANNED, BANNED, -0.5, BANNED]),
            (2, [1.0, 1.0, 1.0, BANNED], [101.0, 1.0, -0.5, BANNED]),
            (0, [1.0, BANNED, BANNED, BANNED], [101.0, BANNED, BANNED, BANNED]),
        ] {
            params.steer(&mut logits, index, &[0]);
            assert_eq!(logits, expected);
        }
    }
}
