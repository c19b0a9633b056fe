//! A whole reply that may call tools: its reasoning, its text, and the markup of its calls.

use std::sync::Arc;

use super::assembler::{DEAD, ONCE};
use super::{Spacing, Writer};
use crate::gbnf::automaton::{Automaton, Edge, NodeId, RETURN};
use crate::schema::keywords::Id;
use crate::schema::meter::{List, Result, refuse};
use crate::schema::regular::{self, Dfa};
use crate::schema::shapes::Schemas;
use crate::schema::tools::Callable;
use queuellm_text::calls::{
    ArgumentSyntax, Body, CallFormat, Exit, ID_BYTE, ID_LENGTH, INDEX_BYTE, Place, Reply, Stage,
};

/// What may come before markup that text may not precede. It is too little to pad with.
const BLANK: &str = r"[ \n]{0,3}";
/// As `trim_ascii` has it, with which the parser tells whether there has been text.
const ANY_BLANK: &str = r"[ \t\n\f\r]*";
const MOST_INDEX_DIGITS: usize = 4;
const DIGITS: (u8, u8) = (b'0', b'9');

/// `tools` has those that may be called, and whether several may. `answer` is the answer's schema.
pub fn write_reply<'a>(
    schemas: &'a Schemas<'a>,
    mut reply: Reply,
    (tools, is_parallel): (&[Callable<'_>], bool),
    answer: Option<(Id, Spacing)>,
) -> Result<Automaton> {
    let (mut writer, format) = (Writer::new(schemas)?, Arc::clone(&reply.format));
    // Each of these must match something.
    let mut roots = writer.meter.list();
    let mut json = None;
    if let Some((id, spacing)) = answer {
        writer.restyle(spacing)?;
        let value = writer.value(&[id], None)?;
        roots.push((value.entry, schemas.get(id).at))?;
        json = Some(value);
    }
    writer.restyle(match format.syntax.arguments {
        ArgumentSyntax::Json | ArgumentSyntax::Tagged(_) => Spacing::Spaced,
        ArgumentSyntax::FlexibleJson => Spacing::Flexible,
        ArgumentSyntax::Bare(quote) => Spacing::Bare(format.bytes(quote)[0]),
    })?;
    writer.closes_objects = true;
    let calls = writer.calls(&mut reply, (tools, is_parallel), &mut roots)?;

    let start = writer.out.allot()?;
    let mut stages = vec![(reply.first_constrained_stage(), start)];
    let mut done = 0;
    while let Some(&(stage, node)) = stages.get(done) {
        let place = reply.place(stage);
        // Those that only white space may precede, and the others.
        let mut exits = [Vec::new(), Vec::from_iter(place.may_end.then_some(RETURN))];
        for exit in &place.exits {
            let target = match stages.iter().find(|known| known.0 == exit.to) {
                _ if exit.to == Stage::Calls => calls,
                Some(known) => known.1,
                None => {
                    stages.push((exit.to, writer.out.allot()?));
                    stages[stages.len() - 1].1
                }
            };
            exits[usize::from(!exit.is_first_only)].push(writer.out.literal(&exit.bytes, target)?);
        }
        let (first, later) = (writer.out.fork(&exits[0])?, writer.out.fork(&exits[1])?);
        let ways = match (place.body, json) {
            (Body::Markup, _) => [first, later],
            (Body::Json, Some(value)) => {
                let value = writer.out.call(value, ONCE, later)?;
                let either = writer.out.fork(&[first, value])?;
                [writer.after_blank(either)?, DEAD]
            }
            (Body::Blank | Body::Json, _) => [writer.after_blank(first)?, DEAD],
            (Body::Free(_), _) => {
                let text = writer.free_text(&place)?;
                [writer.after_blank(first)?, writer.raw(&text, None, later)?]
            }
        };
        writer.out.set_fork(node, &ways)?;
        done += 1;
    }
    writer.meter.keep(reply.memory_bytes())?;
    let automaton = writer.finish(start, &roots)?;
    match automaton {
        Some(automaton) => Ok(Automaton { reply: Some(Arc::new(reply)), ..automaton }),
        None => refuse(0, "no call can follow the text that is to be continued"),
    }
}

impl Writer<'_> {
    fn after_blank(&mut self, next: NodeId) -> Result<NodeId> {
        self.raw(&regular::whole(BLANK, &self.meter)?, None, next)
    }

    /// Any text that does not spell one of a place's exits where the parser would take it.
    fn free_text(&self, place: &Place) -> Result<Dfa> {
        let mut text = Dfa::everything(&self.meter)?;
        for Exit { bytes, is_first_only, .. } in &place.exits {
            // No text spells a marker.
            let Ok(spelling) = str::from_utf8(bytes) else { continue };
            let anchor = if *is_first_only { format!("^{ANY_BLANK}") } else { String::new() };
            let pattern = anchor + &regular::escaped(spelling);
            text = text.without(&regular::search(&pattern, 0, &self.meter)?)?;
        }
        Ok(text)
    }

    /// All that follows the opening of calls. `roots` gets the start of each tool's arguments.
    fn calls(
        &mut self,
        reply: &mut Reply,
        (tools, is_parallel): (&[Callable<'_>], bool),
        roots: &mut List<(NodeId, u32)>,
    ) -> Result<NodeId> {
        let format = Arc::clone(&reply.format);
        let (syntax, call) = (format.syntax, self.out.allot()?);
        let separator = syntax.separator.filter(|_| is_parallel);
        // A model that writes the line end before another call may still end its turn instead.
        let space = separator.map_or("", |it| &it[..it.len() - it.trim_start().len()]);
        let ends = if syntax.close.is_empty() { ["", space] } else { [syntax.close; 2] };
        let ways = [
            self.markup(&format, separator.as_slice(), call)?,
            self.markup(&format, &ends, RETURN)?,
        ];
        let after_call = self.out.fork(&ways)?;
        let after_arguments = self.markup(&format, syntax.after_arguments, after_call)?;
        let mut names = self.meter.list();
        for tool in tools {
            let arguments = self.arguments(tool, reply, after_arguments)?;
            roots.push((arguments, self.schemas.get(tool.schema).at))?;
            let after_name = self.markup(&format, syntax.after_name, arguments)?;
            names.push(self.out.literal(tool.name.as_bytes(), after_name)?)?;
        }
        self.out.breadth += names.len();
        let name = self.out.fork(&names)?;
        let first = self.markup(&format, &[syntax.before_name], name)?;
        self.out.set_fork(call, &[first]).map(|()| call)
    }

    /// Reads any of these texts of the syntax.
    pub(super) fn markup(
        &mut self,
        format: &CallFormat,
        spellings: &[&str],
        next: NodeId,
    ) -> Result<NodeId> {
        let mut ways = self.meter.list();
        for spelling in spellings {
            let bytes = format.bytes(spelling);
            ways.push(bytes.iter().rev().try_fold(next, |next, &byte| self.symbol(byte, next))?)?;
        }
        self.out.fork(&ways.into_set())
    }

    fn symbol(&mut self, byte: u8, next: NodeId) -> Result<NodeId> {
        let edge = |(low, high), next| Edge { low, high, next };
        match byte {
            INDEX_BYTE => (0..MOST_INDEX_DIGITS).try_fold(DEAD, |more, _| {
                let after = self.out.fork(&[more, next])?;
                self.out.branch(&[edge(DIGITS, after)])
            }),
            ID_BYTE => (0..ID_LENGTH).try_fold(next, |next, _| {
                self.out.branch(&[DIGITS, (b'A', b'Z'), (b'a', b'z')].map(|it| edge(it, next)))
            }),
            _ => self.out.literal(&[byte], next),
        }
    }
}
