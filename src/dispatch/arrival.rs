//! A request that wants a worker, and what it needs of one.

use std::sync::Arc;
use std::time::Duration;

use crate::prefix::{Prefix, hash_bytes};
use crate::routing::{Class, Leg, RequestId, SessionId, Shape, WorkerId};

/// The name of a model or an adapter, as a hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelId(pub u64);

impl ModelId {
    /// The id of the model that workers list, and clients ask for, as `name`.
    pub fn named(name: &str) -> Self {
        Self(hash_bytes(0, name.as_bytes()))
    }
}

/// The path that a request came by, as a hash.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RouteId(pub u64);

/// A client's own API key, as a hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ClientKey(pub u64);

/// What a worker must be for a request to use it. It is judged afresh each time that the request is
/// offered, so a request that waits can use a worker that joins. By default any worker will do.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Needs {
    /// The worker serves this.
    pub model: Option<ModelId>,
    /// Its context is at least this long or, if no worker's is, the longest.
    pub context: u32,
    /// It is this one, for as long as that is in the fleet.
    pub only: Option<WorkerId>,
    /// It runs SGLang, if any worker of the model does.
    pub(crate) sglang: bool,
    pub(crate) route: RouteId,
    /// The least that the longest prompt can be. One that fits no worker is never held, so that its
    /// client hears so soon.
    pub(crate) prompt_tokens: u32,
}

/// A request that wants a worker.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Arrival {
    /// Names it in later calls.
    pub request: RequestId,
    /// Its prompt.
    pub prefix: Arc<Prefix>,
    /// The session that it names. With none, one is inferred from the prompt.
    pub session: Option<SessionId>,
    /// Whether the driver will see its first token. If not, the router estimates when that came.
    pub streamed: bool,
    /// The workers that it may use.
    pub needs: Needs,
    /// Its priority and its tenant.
    pub class: Class,
    /// Its prompt may be computed on a prefill worker. It must then be one prompt with one choice.
    pub may_split: bool,
    /// The sequences that it decodes side by side. The output that ends it is that of the longest.
    pub(crate) sequences: u32,
    /// A request that decodes nothing has no reason to be held by a policy.
    pub(crate) generates: bool,
    /// A worker's front end can go on tokenizing after its engine has hung, so only a request that
    /// reaches the engine shows the worker to be well.
    pub(crate) uses_engine: bool,
    /// The key that workers are given, if that is the client's own.
    pub(crate) key: Option<ClientKey>,
    /// Tells two bodies apart where their prompts can't: they are equal, or there are none.
    pub(crate) body_digest: Option<u64>,
    /// When its client is sent a status, answered or not. After that it can't be sent elsewhere.
    pub(crate) status_due: Duration,
}

impl Arrival {
    /// A streamed request that names no session and may use any worker.
    pub fn new(request: RequestId, prefix: Arc<Prefix>) -> Self {
        Self {
            request,
            prefix,
            session: None,
            streamed: true,
            needs: Needs::default(),
            class: Class::default(),
            may_split: true,
            sequences: 1,
            generates: true,
            uses_engine: true,
            key: None,
            body_digest: None,
            status_due: Duration::MAX,
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape {
            prefix: self.prefix.clone(),
            session: self.session,
            class: self.class,
            shows_first_token: self.shows_first_token(),
            sequences: self.sequences,
            leg: Leg::Whole,
        }
    }

    /// A batch's first token comes before most of its prefills.
    pub(super) fn shows_first_token(&self) -> bool {
        self.streamed && self.prefix.prompts() == 1
    }
}
