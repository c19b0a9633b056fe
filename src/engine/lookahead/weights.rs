//! What a row of logits says for a term: how likely each next token is, and that the term is over.

use crate::scoring::log_sum_exp;
use queuellm_text::{TokenId, Tokenizer};

/// A term that the model follows with another word may only be how its sentence begins.
const WORD_SHARE: f64 = 0.05;
/// Tokens below this log-probability are left out of a sum, which is then taken to be at least this.
const NEGLIGIBLE: f64 = -30.0;

/// What a token ends, by coming next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Boundary {
    Word,
    Clause,
    Sentence,
}

fn boundary(token: TokenId, tokenizer: &Tokenizer) -> Option<Boundary> {
    if tokenizer.end_tokens().contains(&token) {
        return Some(Boundary::Sentence);
    }
    let first = match tokenizer.token_bytes(token) {
        _ if tokenizer.is_control(token) => return None,
        [byte @ ..0x80, ..] => char::from(*byte),
        bytes => bytes.utf8_chunks().next()?.valid().chars().next()?,
    };
    match first {
        '.' | '!' | '?' | '\n' | '\r' | '。' | '！' | '？' => Some(Boundary::Sentence),
        ',' | ';' | ':' | '，' | '、' | '；' | '：' => Some(Boundary::Clause),
        _ => (!first.is_alphanumeric()).then_some(Boundary::Word),
    }
}

/// Whether a text is more than white space and punctuation.
pub fn has_word(text: &[u8]) -> bool {
    text.iter().any(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii())
}

pub struct Distribution<'a> {
    logits: &'a [f32],
    pub total: f64,
}

impl<'a> Distribution<'a> {
    pub fn of(logits: &'a [f32]) -> Self {
        Self { logits, total: log_sum_exp(logits) }
    }

    /// With the bits of [`crate::scoring::score`].
    pub fn logprob(&self, token: TokenId) -> f32 {
        let logit = self.logits.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        (f64::from(logit) - self.total).min(0.0) as f32
    }

    fn mass(&self, share: impl Fn(TokenId) -> f64) -> f64 {
        let all = (0..).zip(self.logits).map(|(token, &it)| (token, f64::from(it) - self.total));
        let counted = all.filter(|&(_, logprob)| logprob > NEGLIGIBLE);
        let masses = counted.map(|(token, logprob)| match share(token) {
            0.0 => 0.0,
            share => share * logprob.exp(),
        });
        masses.sum()
    }

    /// The log-probability that a term ends here. The sorted tokens in `longer` go on into longer terms,
    /// and `follows` says what the grammar has after this one.
    pub fn of_stop(
        &self,
        longer: &[TokenId],
        follows: impl Fn(TokenId) -> bool,
        tokenizer: &Tokenizer,
    ) -> f32 {
        let mass = self.mass(|token| match boundary(token, tokenizer) {
            _ if longer.binary_search(&token).is_ok() => 0.0,
            Some(Boundary::Sentence | Boundary::Clause) => 1.0,
            _ if follows(token) => 1.0,
            Some(Boundary::Word) => WORD_SHARE,
            None => 0.0,
        });
        mass.ln().clamp(NEGLIGIBLE, 0.0) as f32
    }

    /// The probability of ending the sentence in a way that `is_allowed` rules out.
    pub fn of_other_endings(
        &self,
        is_allowed: impl Fn(TokenId) -> bool,
        tokenizer: &Tokenizer,
    ) -> f64 {
        let ends = |token| boundary(token, tokenizer) == Some(Boundary::Sentence);
        self.mass(|token| f64::from(!is_allowed(token) && ends(token)))
    }
}

/// A guess at the chance that a search reaches a node whose log-probability is so far behind the best.
pub fn chance_behind(gap: f64) -> f32 {
    0.95 * (-gap.max(0.0) / 4.0).exp() as f32
}

/// The same for a child whose parent has no logits yet, and that leads to this share of its terms.
pub fn chance_of_share(share: f32) -> f32 {
    0.8 * share.sqrt()
}
