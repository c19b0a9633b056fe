//! The shape of a reply that may call tools: its stages, and the markup that leads from one to the
//! next. The grammar and the parser are both made from it, so they cannot disagree.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CallFormat, CallPosition};
use crate::{Channels, Elements, Part, ReasoningSyntax, Tags};

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// It may begin with reasoning.
    Undecided,
    /// At the same place, with thinking switched off.
    Direct,
    Reasoning,
    /// In reasoning that a thinking budget ends. The grammar begins after that.
    Budgeted,
    Answer,
}

/// What a reply may have in place of calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Text,
    Json,
    /// It must call.
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Before the choice between reasoning and the answer.
    Opening,
    Reasoning,
    /// After the token that ends reasoning, where more markup must follow.
    Reasoned,
    /// Text for the user that does not end the turn.
    Preamble,
    Answer,
    /// After the answer's element.
    Answered,
    /// The same after an empty one.
    Unanswered,
    End,
    Calls,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    /// Nothing comes before an exit.
    Markup,
    /// A little white space may.
    Blank,
    /// That, and then perhaps a value of the answer's schema.
    Json,
    Free(Part),
}

pub struct Exit {
    pub bytes: Vec<u8>,
    pub to: Stage,
    /// It may follow white space, but no other text.
    pub is_first_only: bool,
}

pub struct Place {
    pub body: Body,
    pub exits: Vec<Exit>,
    /// The turn may end after the body.
    pub may_end: bool,
}

/// The types other than strings that an argument may have.
#[derive(Debug, Clone, Copy, Default)]
pub struct Kinds {
    pub null: bool,
    pub boolean: bool,
    pub number: bool,
    pub array: bool,
    pub object: bool,
}

/// An argument's types, for a syntax that does not name them. If it may be a string, it is one unless
/// its text reads as one of `others`. The grammar allows no string that does.
pub struct ArgumentKinds {
    pub tool: String,
    /// Unset for the arguments that are not declared.
    pub key: Option<String>,
    pub may_be_string: bool,
    pub others: Kinds,
}

pub struct Reply {
    pub format: Arc<CallFormat>,
    pub start: Start,
    pub answer: Answer,
    pub arguments: Vec<ArgumentKinds>,
}

impl Reply {
    /// Where the output begins.
    pub fn first_stage(&self) -> Stage {
        match self.start {
            Start::Undecided | Start::Direct => Stage::Opening,
            Start::Reasoning | Start::Budgeted => Stage::Reasoning,
            Start::Answer => Stage::Answer,
        }
    }

    /// Where the grammar begins.
    pub fn first_constrained_stage(&self) -> Stage {
        match (self.start, self.format.reasoning) {
            (Start::Budgeted, Some(ReasoningSyntax::Tags(_))) => Stage::Answer,
            (Start::Budgeted, _) => Stage::Reasoned,
            _ => self.first_stage(),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        let names = |it: &ArgumentKinds| it.tool.len() + it.key.as_ref().map_or(0, String::len);
        self.arguments.iter().map(|it| 2 * size_of::<ArgumentKinds>() + 64 + names(it)).sum()
    }

    pub fn place(&self, stage: Stage) -> Place {
        match self.format.reasoning {
            _ if matches!(stage, Stage::End | Stage::Calls) => {
                Place { may_end: true, ..markup(Vec::new()) }
            }
            None => self.answer(),
            Some(ReasoningSyntax::Tags(tags)) => self.between_tags(stage, tags),
            Some(ReasoningSyntax::Channels(channels)) => self.in_channels(stage, channels),
            Some(ReasoningSyntax::Elements(elements)) => self.in_elements(stage, elements),
        }
    }

    fn between_tags(&self, stage: Stage, tags: Tags) -> Place {
        if stage == Stage::Reasoning {
            let mut place = self.reasoning(self.exit(&[tags.close], Stage::Answer));
            // Some models open a call without closing their reasoning.
            if self.start != Start::Budgeted {
                place.exits.extend(self.calls_at(CallPosition::AfterText));
            }
            return place;
        }
        let mut place = self.answer();
        if stage == Stage::Opening && self.may_think() {
            let label = if tags.after_open.trim().is_empty() { "" } else { tags.after_open };
            place.exits.push(first_only(self.exit(&[tags.open, label], Stage::Reasoning)));
        }
        place
    }

    fn in_channels(&self, stage: Stage, channels: Channels) -> Place {
        let Channels { start, channel, message, end, role, .. } = channels;
        let header = |name, to| self.exit(&[channel, name, message], to);
        match stage {
            Stage::Opening => {
                let mut exits = self.calls_at(CallPosition::InMarkup);
                let has_preamble = self.answer == Answer::Text;
                exits
                    .extend(self.may_think().then(|| header(channels.reasoning, Stage::Reasoning)));
                exits.extend(has_preamble.then(|| header(channels.preamble, Stage::Preamble)));
                exits.push(header(channels.answer, Stage::Answer));
                markup(exits)
            }
            Stage::Reasoning => self.reasoning(self.exit(&[end], Stage::Reasoned)),
            Stage::Reasoned => markup(vec![self.exit(&[start, role], Stage::Opening)]),
            Stage::Preamble => {
                Place { exits: vec![self.exit(&[end], Stage::Reasoned)], ..self.answer() }
            }
            _ => self.answer(),
        }
    }

    fn in_elements(&self, stage: Stage, elements: Elements) -> Place {
        let Elements { open, separator, close, reasoning, answer, turn } = elements;
        let mut calls = self.calls_at(CallPosition::InMarkup);
        match stage {
            Stage::Opening => {
                let think = self.exit(&[open, reasoning, separator], Stage::Reasoning);
                let mut exits = vec![self.exit(&[open, answer, separator], Stage::Answer)];
                exits.extend(self.may_think().then_some(think));
                markup(exits)
            }
            Stage::Reasoning => self.reasoning(self.exit(&[close], Stage::Reasoned)),
            Stage::Reasoned => markup(vec![
                self.exit(&[reasoning, separator, open, answer, separator], Stage::Answer),
            ]),
            Stage::Unanswered => markup(calls),
            Stage::Answered => {
                calls.retain(|_| self.answer == Answer::Text);
                calls.push(self.exit(&[close, turn, separator], Stage::End));
                markup(calls)
            }
            _ => {
                let (mut place, end) = (self.answer(), [close, answer, separator]);
                if self.answer != Answer::Text {
                    place.exits.push(first_only(self.exit(&end, Stage::Unanswered)));
                }
                if self.answer != Answer::Nothing {
                    place.exits.push(self.exit(&end, Stage::Answered));
                }
                place
            }
        }
    }

    fn may_think(&self) -> bool {
        matches!(self.start, Start::Undecided | Start::Reasoning)
    }

    fn reasoning(&self, end: Exit) -> Place {
        let may_end = self.answer == Answer::Text;
        Place { body: Body::Free(Part::Reasoning), exits: vec![end], may_end }
    }

    fn answer(&self) -> Place {
        let body = match self.answer {
            Answer::Text => Body::Free(Part::Text),
            Answer::Json => Body::Json,
            Answer::Nothing => Body::Blank,
        };
        let mut exits = self.calls_at(CallPosition::AfterText);
        exits.iter_mut().for_each(|exit| exit.is_first_only = self.answer != Answer::Text);
        exits.extend(self.calls_at(CallPosition::WholeAnswer).into_iter().map(first_only));
        Place { body, exits, may_end: self.answer != Answer::Nothing }
    }

    /// The ways into calls, if the syntax has them at this position. They are there even if no call
    /// is allowed, so that the text cannot spell one.
    fn calls_at(&self, position: CallPosition) -> Vec<Exit> {
        let syntax = self.format.syntax;
        let opens = syntax.open.iter().filter(|_| syntax.position == position);
        opens.map(|open| self.exit(&[open], Stage::Calls)).collect()
    }

    fn exit(&self, parts: &[&str], to: Stage) -> Exit {
        Exit { bytes: self.format.bytes(&parts.concat()), to, is_first_only: false }
    }
}

fn markup(exits: Vec<Exit>) -> Place {
    Place { body: Body::Markup, exits, may_end: false }
}

fn first_only(exit: Exit) -> Exit {
    Exit { is_first_only: true, ..exit }
}
