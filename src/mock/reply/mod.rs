//! A generation's progress, in the shapes that the engines give it for each API.

mod choices;
mod messages;
mod responses;
mod sglang;
mod shape;

use std::fmt::Write;

use serde_json::Value;

use self::choices::Choices;
use self::messages::Messages;
use self::responses::Responses;
use self::sglang::SglangGenerate;
use self::shape::Shape;
pub(super) use self::shape::{Heading, Sequence};
use super::worker::Generated;
use crate::wire::Api;

pub(super) struct Reply {
    pub heading: Heading,
    pub sequences: Vec<Sequence>,
}

fn written(events: impl IntoIterator<Item = Value>) -> String {
    let mut out = String::new();
    for event in events {
        // Writing to a string can't fail.
        if let Some(name) = event["type"].as_str() {
            let _ = writeln!(out, "event: {name}");
        }
        let _ = write!(out, "data: {event}\n\n");
    }
    out
}

fn shape_of(heading: &Heading) -> Box<dyn Shape + '_> {
    match heading.api {
        Api::Messages => Box::new(Messages(heading)),
        Api::Responses => Box::new(Responses(heading)),
        Api::Generate if heading.is_sglang => Box::new(SglangGenerate(heading)),
        _ => Box::new(Choices(heading)),
    }
}

impl Reply {
    pub fn progress(&self) -> Vec<Generated> {
        self.sequences.iter().map(|sequence| sequence.generated).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.generated.has_ended)
    }

    pub fn whole(mut self, ended: &[Generated]) -> Value {
        self.sequences.iter_mut().zip(ended).for_each(|(one, &ended)| one.generated = ended);
        shape_of(&self.heading).whole(&self.sequences)
    }

    pub fn announcement(&self) -> String {
        written(shape_of(&self.heading).announcement())
    }

    /// The events that come with the engine's first answer, even if that is an error.
    pub fn opening(&self) -> String {
        written(shape_of(&self.heading).opening(&self.sequences))
    }

    /// The events for what has happened since the last call.
    pub fn events(&mut self, now: &[Generated]) -> String {
        let shape = shape_of(&self.heading);
        let before = self.progress();
        self.sequences.iter_mut().zip(now).for_each(|(one, &now)| one.generated = now);
        let is_first = before.iter().all(|&one| one == Generated::default());
        let mut events = if is_first { shape.opening(&self.sequences) } else { Vec::new() };
        for (sequence, before) in self.sequences.iter_mut().zip(before) {
            let mut sent = before.tokens;
            while sent < sequence.generated.tokens {
                // A prefill gives one token, with no drafts.
                let most = if sent == 0 { 1 } else { self.heading.most_tokens_per_event };
                let last = sequence.generated.tokens.min(sent + most);
                events.push(shape.tokens(sequence, sent + 1..=last));
                sequence.token_events += 1;
                sent = last;
            }
            if sequence.generated.is_aborted && !before.is_aborted {
                events.extend(shape.abort(sequence));
            }
        }
        if !self.has_ended() {
            return written(events);
        }
        events.extend(shape.closing(&self.sequences));
        let has_done = !matches!(self.heading.api, Api::Messages | Api::Responses);
        written(events) + if has_done { "data: [DONE]\n\n" } else { "" }
    }
}
