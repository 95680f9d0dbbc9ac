//! Which model a request is for, whose it is and how urgent, and the choice of requests by those.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::shape::ShapeError;
use super::{Request, Trace};

const MOST_LISTED: usize = 20;

static UNTAGGED: Tags = Tags { model: None, tenant: None, priority: 0 };

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tags {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    /// Lower goes first.
    #[serde(skip_serializing_if = "is_zero")]
    pub priority: i32,
}

pub(crate) fn is_zero(priority: &i32) -> bool {
    *priority == 0
}

impl Tags {
    pub(super) fn of_model(model: Arc<str>) -> Arc<Self> {
        Arc::new(Self { model: Some(model), ..Self::default() })
    }
}

impl Request {
    pub fn tags(&self) -> &Tags {
        self.tags.as_deref().unwrap_or(&UNTAGGED)
    }
}

/// An empty list lets every request through.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct TagFilter {
    pub models: Vec<Arc<str>>,
    pub tenants: Vec<Arc<str>>,
    pub priorities: Vec<i32>,
}

impl Trace {
    pub(super) fn filter(&mut self, filter: &TagFilter) -> Result<(), ShapeError> {
        self.keep_only("model", &filter.models, |tags| tags.model.clone())?;
        self.keep_only("tenant", &filter.tenants, |tags| tags.tenant.clone())?;
        self.keep_only("priority", &filter.priorities, |tags| Some(tags.priority))
    }

    /// A turn whose parent is left out follows its nearest ancestor that stays.
    fn keep_only<T: Ord + Display>(
        &mut self,
        field: &str,
        wanted: &[T],
        tag: impl Fn(&Tags) -> Option<T>,
    ) -> Result<(), ShapeError> {
        if wanted.is_empty() {
            return Ok(());
        }
        let present: BTreeSet<T> = self.requests.iter().filter_map(|r| tag(r.tags())).collect();
        if let Some(absent) = wanted.iter().find(|value| !present.contains(value)) {
            let names =
                present.iter().take(MOST_LISTED).map(|value| format!("{:?}", value.to_string()));
            let others = match Vec::from_iter(names).join(", ") {
                names if names.is_empty() => format!("the rows have no `{field}`"),
                names => format!("the trace has {names}"),
            };
            return Err(ShapeError(format!(
                "--only-{field}: no request has `{absent}`, and {others}"
            )));
        }
        let stays =
            |request: &Request| tag(request.tags()).is_some_and(|own| wanted.contains(&own));
        for index in 0..self.requests.len() {
            if let Some(parent) = self.requests[index].parent.map(|parent| &self.requests[parent])
                && !stays(parent)
            {
                let ancestor = parent.parent;
                let earlier_think = parent.think.unwrap_or(0.0);
                let request = &mut self.requests[index];
                (request.parent, request.think) =
                    (ancestor, request.think.map(|own| own + earlier_think));
            }
        }
        let before = self.requests.len();
        self.retain(|request, _| stays(request));
        self.notes
            .push(format!("kept {} of {before} requests (--only-{field})", self.requests.len()));
        Ok(())
    }

    /// What is said of a trace that mixes models, since a replay sends them all to one.
    pub fn models_caveat(&self) -> Option<String> {
        let models = self.requests.iter().filter_map(|request| request.tags().model.as_deref());
        let models = BTreeSet::from_iter(models).len();
        (models > 1)
            .then(|| format!("requests for {models} models are all sent to one (--only-model)"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Shaping, parse, write};

    const ROWS: &str = r#"
        {"chat_id":1,"parent_chat_id":-1,"timestamp":0,"input_length":9,"output_length":1,"model":"big","tenant":"a"}
        {"chat_id":2,"parent_chat_id":1,"timestamp":5,"input_length":9,"output_length":1,"time_to_parent_chat":2,"model":"small","priority":-3}
        {"chat_id":3,"parent_chat_id":2,"timestamp":9,"input_length":9,"output_length":1,"time_to_parent_chat":1,"model":"big","tenant":7}"#;

    fn filtered(only: TagFilter) -> Result<Trace, ShapeError> {
        Shaping { only, ..Shaping::default() }.apply(parse(ROWS), 0)
    }

    #[test]
    fn a_filter_keeps_a_sessions_turns_in_one_line() {
        let big = filtered(TagFilter { models: vec!["big".into()], ..Default::default() }).unwrap();
        let links = Vec::from_iter(big.requests.iter().map(|turn| (turn.parent, turn.think)));
        assert_eq!(links, [(None, None), (Some(0), Some(3.0))]);
        let urgent = filtered(TagFilter { priorities: vec![-3], ..Default::default() }).unwrap();
        assert_eq!((urgent.requests.len(), urgent.requests[0].parent), (1, None));
        let refusal = filtered(TagFilter { tenants: vec!["b".into()], ..Default::default() });
        assert!(refusal.unwrap_err().to_string().ends_with(r#"`b`, and the trace has "7", "a""#));
    }

    #[test]
    fn tags_are_written_back() {
        let trace = parse(ROWS);
        let mut text = Vec::new();
        write(&trace, &mut text).unwrap();
        let tags =
            |trace: &Trace| Vec::from_iter(trace.requests.iter().map(Request::tags).cloned());
        assert_eq!(tags(&parse(str::from_utf8(&text).unwrap())), tags(&trace));
    }

    #[test]
    fn fields_of_these_names_that_mean_something_else_never_stop_a_trace_from_opening() {
        let row = r#"{"timestamp":0,"input_length":9,"output_length":1"#;
        let odd = parse(&format!(
            r#"{row},"priority":"high","model":{{"a":[1]}},"Model":1.5,"tenant":[[]]}}"#
        ));
        assert_eq!(odd.digest(), parse(&format!("{row}}}")).digest());
        assert!(odd.notes[0].contains("`priority` is not a whole number"), "{:?}", odd.notes);
    }
}
