//! Turns the tokens of a reply that may call tools into its texts and the pieces of its calls.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Delta;
use super::validate::Job;
use queuellm_text::TextStream;
use queuellm_text::calls::{ID_LENGTH, Reply, ReplyParser};

const ID_LETTERS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// A piece of a tool call. The first has the id and the name, and `arguments` add up to a JSON object.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ToolCallDelta {
    /// Counts the reply's calls from zero.
    pub index: u32,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub arguments: String,
}

impl ToolCallDelta {
    /// The length of its three texts.
    pub fn text_bytes(&self) -> usize {
        self.id.len() + self.name.len() + self.arguments.len()
    }
}

impl Delta {
    /// Joins a piece to the last one, if they are of one call.
    pub fn add_call(&mut self, piece: ToolCallDelta) {
        match self.tool_calls.last_mut().filter(|last| last.index == piece.index) {
            Some(last) => last.arguments += &piece.arguments,
            None => self.tool_calls.push(piece),
        }
    }

    /// For a durable request, the pieces of calls that each of its tokens added.
    pub fn calls_by_step(&self) -> impl Iterator<Item = Vec<ToolCallDelta>> {
        // The call that is being cut, and how much of its text has gone.
        let (mut calls, mut done) = (&self.tool_calls[..], 0);
        self.steps.iter().map(move |step| {
            let (mut pieces, mut left) = (Vec::new(), step.call_bytes as usize);
            while let Some(call) = calls.first().filter(|_| left > 0) {
                let (head, end) =
                    (call.id.len() + call.name.len(), call.text_bytes().min(done + left));
                let arguments = call.arguments[done.saturating_sub(head)..end - head].to_owned();
                let [id, name] = [&call.id, &call.name]
                    .map(|text| if done == 0 { text.clone() } else { String::new() });
                pieces.push(ToolCallDelta { index: call.index, id, name, arguments });
                left -= end - done;
                (calls, done) =
                    if end == call.text_bytes() { (&calls[1..], 0) } else { (calls, end) };
            }
            pieces
        })
    }
}

pub struct CallOutput {
    pub parser: ReplyParser,
    arguments: TextStream,
    /// The calls that have begun.
    pub count: u32,
    /// A hash of the seed and the prompt, so that ids repeat with the request, and differ by turn.
    key: u64,
}

impl CallOutput {
    pub fn new(reply: &Arc<Reply>, job: &Job) -> Self {
        let seed = job.params.sampling.seed.unwrap_or_default();
        Self {
            parser: ReplyParser::new(Arc::clone(reply)),
            arguments: TextStream::new(&[]),
            count: 0,
            key: job.prompt.iter().fold(mix(seed), |key, &token| mix(key ^ u64::from(token))),
        }
    }

    /// `name` is set if the piece begins a call.
    pub fn add(&mut self, name: Option<String>, json: &[u8], delta: &mut Delta) {
        let mut piece = ToolCallDelta::default();
        if let Some(name) = name {
            (piece.id, piece.name) = (self.next_id(), name);
            self.count += 1;
        }
        piece.index = self.count.saturating_sub(1);
        self.arguments.push(json, &mut piece.arguments);
        if piece.text_bytes() > 0 {
            delta.add_call(piece);
        }
    }

    fn next_id(&self) -> String {
        let base = ID_LETTERS.len() as u64;
        let digits = std::iter::successors(Some(mix(self.key ^ u64::from(self.count))), |it| {
            Some(it / base)
        });
        digits.take(ID_LENGTH).map(|it| char::from(ID_LETTERS[(it % base) as usize])).collect()
    }
}

/// A step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Step;

    #[test]
    fn merged_pieces_are_cut_back_into_those_of_each_token() {
        let piece = |index, name: &str, arguments: &str| ToolCallDelta {
            index,
            id: name.to_uppercase(),
            name: name.into(),
            arguments: arguments.into(),
        };
        let by_token = [
            vec![piece(0, "", "é\"")],
            vec![],
            vec![piece(0, "", "}"), piece(1, "f", "")],
            vec![piece(1, "", "{")],
            vec![piece(1, "", "}")],
            vec![piece(2, "g", "{}")],
        ];
        let mut delta = Delta::default();
        for pieces in &by_token {
            let call_bytes = pieces.iter().map(ToolCallDelta::text_bytes).sum::<usize>() as u32;
            delta.steps.push(Step { call_bytes, ..Step::default() });
            pieces.iter().for_each(|piece| delta.add_call(piece.clone()));
        }
        assert_eq!(delta.tool_calls.len(), 3);
        assert_eq!(Vec::from_iter(delta.calls_by_step()), by_token);
    }
}
