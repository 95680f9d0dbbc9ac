//! A request's question to the router, and its answer.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Candidate, Choice, Class, RequestId, Score, SessionId, Term, WorkerId};
use crate::prefix::Prefix;

/// The workers that a request may use: by default, any.
#[derive(Debug, Clone, Default)]
pub struct Allowed {
    pub(crate) only: Option<Arc<HashSet<WorkerId, foldhash::fast::RandomState>>>,
    pub(crate) except: Vec<WorkerId>,
}

impl Allowed {
    /// Only these, such as the ones that serve its model.
    pub fn only(workers: impl IntoIterator<Item = WorkerId>) -> Self {
        Self { only: Some(Arc::new(workers.into_iter().collect())), except: Vec::new() }
    }

    /// The same less one, such as a worker that has already failed it.
    #[must_use]
    pub fn except(mut self, worker: WorkerId) -> Self {
        self.except.push(worker);
        self
    }

    pub(crate) fn admits(&self, worker: WorkerId) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&worker))
            && !self.except.contains(&worker)
    }
}

/// A request that wants a worker.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Arrival {
    /// Names it in later facts.
    pub request: RequestId,
    /// Its prompt.
    pub prefix: Arc<Prefix>,
    /// The session that it names. With none, one is inferred from the prompt.
    pub session: Option<SessionId>,
    /// Whether the driver will see its first token. If not, the router estimates when that came.
    pub streamed: bool,
    /// The workers that it may use.
    pub allowed: Allowed,
    /// Its priority and its tenant.
    pub class: Class,
    /// How long its earlier attempts were held, which counts towards the longest hold.
    pub(crate) held_before: Duration,
    pub(crate) may_be_held: bool,
    /// Those that it decodes side by side. The output that ends it is then that of the longest.
    pub(crate) sequences: u32,
}

impl Arrival {
    /// A streamed request that names no session and may use any worker.
    pub fn new(request: RequestId, prefix: Arc<Prefix>) -> Self {
        Self {
            request,
            prefix,
            session: None,
            streamed: true,
            allowed: Allowed::default(),
            class: Class::default(),
            held_before: Duration::ZERO,
            may_be_held: true,
            sequences: 1,
        }
    }
}

/// A decision that has been booked. The driver owes the router a [`Fact::Ended`] for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch {
    /// Where to send the request.
    pub worker: WorkerId,
    /// The policy's word for why.
    pub decision: &'static str,
    /// Prompt tokens that the worker is thought to have cached.
    pub predicted_hit: u32,
    /// The session, named or inferred.
    pub session: SessionId,
    /// The line of prompts that it continues, of which a named session may have several.
    pub conversation: SessionId,
    /// How long the request was held.
    pub held_for: Duration,
    /// The part of that which this attempt waited for room in a KV pool.
    pub held_for_room: Duration,
    /// The part which it waited for other requests' prefills.
    pub held_for_prefill: Duration,
    /// The conversation's last request went to another worker.
    pub moved: bool,
}

/// The router's answer to an [`Arrival`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// Send it now.
    Send(Dispatch),
    /// [`Router::poll`] will answer later.
    Held,
    /// No worker that it may use takes requests.
    NoWorker,
}

/// What the policy would do with a request, and why.
#[derive(Debug)]
#[non_exhaustive]
pub struct Explanation<'a> {
    /// What it would do.
    pub choice: Choice,
    /// Each worker that the request may use, with its score.
    pub scores: Vec<(Candidate<'a>, Score)>,
    /// For each of those, the parts of its score.
    pub terms: Vec<Vec<Term>>,
    /// For each of those, whether it has room, if the policy asks that.
    pub has_room: Vec<Option<bool>>,
}
