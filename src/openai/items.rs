//! An answer as a list of items, each of them reasoning, text or a tool call, and a stream of the
//! events in which they begin, grow and end. `/v1/responses` and `/v1/messages` both have this form.

use std::ops::Range;

use super::{Answer, Api, ApiError, Json, messages, responses};
use queuellm_engine::{Delta, Engine, Finished, RequestHandle};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ItemKind {
    Reasoning,
    Text,
    /// With its index among the calls.
    Call(usize),
}

/// An item, or a piece of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Item {
    /// Its place in the answer.
    pub index: usize,
    pub kind: ItemKind,
    bytes: Range<usize>,
    /// Text takes the scores of every token since the last text.
    pub scores: Range<usize>,
}

impl ItemKind {
    fn text(self, output: &Delta) -> &str {
        match self {
            Self::Reasoning => &output.reasoning,
            Self::Text => &output.text,
            Self::Call(index) => &output.tool_calls[index].arguments,
        }
    }
}

impl Item {
    /// For a call, that is its arguments.
    pub fn text<'a>(&self, output: &'a Delta) -> &'a str {
        &self.kind.text(output)[self.bytes.clone()]
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// With the item as it is before its first piece.
    Begin(Item),
    Extend(Item),
    End(Item),
}

/// The last item is open until the answer is over.
#[derive(Default)]
pub struct Items {
    pub all: Vec<Item>,
    /// How much of the output the items have: bytes of each text, calls, and scores.
    reasoning: usize,
    text: usize,
    calls: usize,
    scores: usize,
}

impl Items {
    pub fn of_whole(output: &Delta) -> Vec<Item> {
        let mut items = Self::default();
        items.advance(output, true);
        items.all
    }

    /// Takes what is new in `output`, which is all of the answer so far.
    fn advance(&mut self, output: &Delta, is_over: bool) -> Vec<Step> {
        let (mut steps, open) = (Vec::new(), self.all.last().map(|item| item.kind));
        let calls = (self.calls..output.tool_calls.len()).map(ItemKind::Call);
        for kind in open.into_iter().chain([ItemKind::Reasoning, ItemKind::Text]).chain(calls) {
            let (open, end) =
                (self.all.last().filter(|it| it.kind == kind), kind.text(output).len());
            let (is_open, taken) = (open.is_some(), open.map_or(0, |item| item.bytes.end));
            let start = match kind {
                ItemKind::Reasoning => std::mem::replace(&mut self.reasoning, end),
                ItemKind::Text => std::mem::replace(&mut self.text, end),
                ItemKind::Call(_) => taken,
            };
            let scores = self.scores..self.scores;
            if !is_open && (start < end || matches!(kind, ItemKind::Call(_))) {
                steps.extend(self.all.last().cloned().map(Step::End));
                let item = Item { index: self.all.len(), kind, bytes: start..start, scores };
                steps.push(Step::Begin(item.clone()));
                self.all.push(item);
            }
            if let Some(item) = self.all.last_mut().filter(|_| start < end) {
                let first = self.scores;
                self.scores = if kind == ItemKind::Text { output.logprobs.len() } else { first };
                (item.bytes.end, item.scores.end) = (end, self.scores);
                let piece = Item { bytes: start..end, scores: first..self.scores, ..item.clone() };
                steps.push(Step::Extend(piece));
            }
        }
        self.calls = output.tool_calls.len();
        if let Some(last) = self.all.last_mut().filter(|_| is_over) {
            last.scores.end = output.logprobs.len();
            steps.push(Step::End(last.clone()));
        }
        steps
    }
}

/// The one choice of an answer, as far as it has come.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub answer: &'a Answer,
    pub engine: &'a Engine,
    pub handle: &'a RequestHandle,
    pub output: &'a Delta,
    pub finished: Option<&'a Finished>,
}

impl<'a> Reply<'a> {
    pub fn of(answer: &'a Answer, engine: &'a Engine) -> Self {
        let choice = &answer.choices()[0];
        let (output, finished) = (choice.unwritten().1, choice.finished.as_ref());
        Self { answer, engine, handle: &choice.handle, output, finished }
    }
}

pub type Members<'a> = Vec<(&'static str, Json<'a>)>;
/// An event's type, and its other members.
pub type Event<'a> = (&'static str, Members<'a>);

/// What a stream has sent. The answer keeps all of its output, since the last events repeat that.
#[derive(Default)]
pub struct EventStream {
    items: Items,
    sent: u64,
    is_over: bool,
}

impl EventStream {
    /// `None` for completions, which stream chunks.
    pub fn of(api: Api) -> Option<Self> {
        matches!(api, Api::Responses | Api::Messages).then(Self::default)
    }

    /// The events for all that has happened since the last call.
    pub fn news<'a>(&mut self, answer: &'a Answer, engine: &'a Engine) -> Json<'a> {
        let (reply, api) = (Reply::of(answer, engine), answer.completion.api);
        let (is_first, is_last) = (self.sent == 0, reply.finished.is_some());
        if std::mem::replace(&mut self.is_over, is_last) {
            return Json::raw("");
        }
        let (steps, mut events) = (self.items.advance(reply.output, is_last), Vec::new());
        if api == Api::Messages {
            events.extend(is_first.then(|| messages::first_event(reply)));
            events.extend(steps.iter().flat_map(|step| messages::events(reply, step)));
            events.extend(
                reply.finished.into_iter().flat_map(|end| messages::last_events(reply, end)),
            );
        } else {
            events.extend(is_first.then(|| responses::first_events(reply)).into_iter().flatten());
            let count = self.items.all.len();
            events.extend(steps.iter().flat_map(|step| responses::events(reply, step, count)));
            events.extend(is_last.then(|| responses::last_event(reply, &self.items.all)));
        }
        self.frames(api, events)
    }

    /// The events that end a stream whose request has failed.
    pub fn failure<'a>(
        &mut self,
        answer: &'a Answer,
        engine: &'a Engine,
        error: &ApiError,
    ) -> Json<'a> {
        let events = match answer.completion.api {
            Api::Messages => {
                vec![("error", vec![("error", Json::of(messages::error_object(error)))])]
            }
            _ => responses::failure_events(Reply::of(answer, engine), error).into(),
        };
        self.frames(answer.completion.api, events)
    }

    fn frames<'a>(&mut self, api: Api, events: Vec<Event<'a>>) -> Json<'a> {
        let first = self.sent;
        self.sent += events.len() as u64;
        Json::sequence((first..).zip(events).map(move |(number, (name, mut members))| {
            members.insert(0, ("type", Json::of(name)));
            members.extend((api == Api::Responses).then(|| ("sequence_number", Json::of(number))));
            Json::object(members).between(format!("event: {name}\ndata: "), "\n\n")
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_engine::ToolCallDelta;

    #[test]
    fn items_are_the_same_however_the_output_is_divided() {
        let text = |text: &str| Delta { text: text.into(), ..Delta::default() };
        let thought = |text: &str| Delta { reasoning: text.into(), ..Delta::default() };
        let call = |index, arguments: &str| {
            let piece = ToolCallDelta { index, arguments: arguments.into(), ..Default::default() };
            Delta { tool_calls: vec![piece], ..Delta::default() }
        };
        let pieces = [
            thought("a"),
            thought("é"),
            text("b"),
            text("c"),
            call(0, ""),
            call(0, "{}"),
            call(1, "{"),
        ];
        for cuts in 0..1 << pieces.len() {
            let (mut items, mut output, mut shown) =
                (Items::default(), Delta::default(), String::new());
            for (at, piece) in pieces.iter().enumerate() {
                output.extend(piece.clone());
                let is_over = at + 1 == pieces.len();
                let is_cut = cuts & 1 << at != 0 || is_over;
                for step in if is_cut { items.advance(&output, is_over) } else { Vec::new() } {
                    shown += &match step {
                        Step::Begin(item) => format!("<{}", item.index),
                        Step::Extend(piece) => piece.text(&output).into(),
                        Step::End(item) => format!("={}>", item.text(&output)),
                    };
                }
            }
            assert_eq!(shown, "<0aé=aé><1bc=bc><2{}={}><3{={>");
            assert_eq!(items.all, Items::of_whole(&output));
        }
    }
}
