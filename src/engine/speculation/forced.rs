//! Proposes the text that a request's grammar leaves no choice about.

use queuellm_base::error::Result;

use super::calibration::Hint;
use super::proposer::{Context, Draft, Expansion, Proposer};

/// It also removes the hints that the grammar forbids, so it is asked last.
pub struct GrammarProposer;

impl Proposer for GrammarProposer {
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let tokenizer = &context.shared.processor.tokenizer;
        for Expansion { request, place, hints, .. } in expansions {
            let Some((constraint, place)) = drafts[*request].constraint.as_mut().zip(*place) else {
                continue;
            };
            if let [token, ref rest @ ..] = constraint.forced(place, tokenizer)[..] {
                hints.retain(|&(other, _)| other != token);
                hints.push((token, Hint::Forced { is_last: rest.is_empty() }));
            }
            hints.retain(|&(token, _)| constraint.allows(place, token));
        }
        Ok(())
    }
}
