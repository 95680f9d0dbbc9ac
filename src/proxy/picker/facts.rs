//! Turns what a request says into the question that the dispatcher is asked.

use std::sync::Arc;
use std::time::Duration;

use crate::dispatch::{Arrival, ClientKey, ModelId, Needs, RouteId};
use crate::prefix::{hash_bytes, hash_pair};
use crate::proxy::fleet::Fleet;
use crate::proxy::settings::Tenant;
use crate::routing::{Class, Fact, SessionId};
use crate::wire::{Api, RequestView};

/// A count from text may be out by this factor, either way.
const TEXT_ERROR: f64 = 1.15;
/// Agents ask for far more output than they get, so only this much of it must fit.
const MOST_OUTPUT_TO_FIT: u32 = 4096;

/// It scopes a session whose model is unknown, and a parent, whose sub-agents may use any model.
const NO_MODEL: &str = "";

/// All that the picker needs of a request. A tokenizer would refine these before they are used.
#[derive(Debug)]
pub(crate) struct RequestFacts {
    pub api: Api,
    pub view: RequestView,
    /// A session that is named outside the body, which comes before one named in it.
    pub session: Option<SessionId>,
    /// The session that started that one as a sub-agent, and so on up.
    pub ancestors: Vec<SessionId>,
    pub tenant: Option<Arc<Tenant>>,
    pub class: Class,
    /// It came by a route that only SGLang has.
    pub needs_sglang: bool,
    pub route: RouteId,
    pub may_split: bool,
    pub key: Option<ClientKey>,
    pub body_digest: Option<u64>,
    /// When its client is sent a status, whether or not a worker has answered.
    pub status_due: Duration,
}

impl RequestFacts {
    fn named_session(&self) -> Option<SessionId> {
        self.session.or_else(|| Some(SessionId::named(self.view.session.as_ref()?.as_bytes())))
    }
}

/// The least that a request's longest prompt may be, and the context that it should have.
fn context_needed(view: &RequestView, generates: bool) -> (u32, u32) {
    let error = if view.prefix.is_token_ids() { 1.0 } else { TEXT_ERROR };
    let prompt = f64::from(view.prefix.longest_prompt());
    let output = view.max_output_tokens.unwrap_or(MOST_OUTPUT_TO_FIT).min(MOST_OUTPUT_TO_FIT);
    // With no limit on its output, a short prompt needn't keep off a short context.
    let output = if view.max_output_tokens.is_some() { output } else { output.min(prompt as u32) };
    let output = if generates { output } else { 0 };
    ((prompt / error) as u32, ((prompt * error) as u32).saturating_add(output))
}

/// A name means another session for each tenant, who can't then end or crowd another's, and for each
/// model, whose calls share no cache and may need other workers.
fn scoped(named: SessionId, tenant: Option<&Tenant>, model: &str) -> SessionId {
    let own = tenant.map_or(named.0, |tenant| hash_pair(named.0, tenant.class(None).tenant.0));
    SessionId(hash_bytes(own, model.as_bytes()))
}

/// Frees the room of a named session and its sub-agents, whichever models they have used.
pub(crate) fn finish_session(named: SessionId, tenant: Option<&Tenant>, fleet: &Fleet) {
    let catalog = fleet.registry.catalog.load();
    let models = catalog.names().chain([NO_MODEL]);
    let sessions = Vec::from_iter(models.map(|model| scoped(named, tenant, model)));
    fleet.dispatcher.with(|dispatcher, now| {
        for session in sessions {
            if dispatcher.router().knows_session(session) {
                dispatcher.apply(now, Fact::SessionEnded { session });
            }
        }
    });
}

/// Notes that a request's session is a sub-agent's, if it is.
pub(super) fn note_sub_agent(facts: &RequestFacts, arrival: &Arrival, fleet: &Fleet) {
    if facts.ancestors.is_empty() {
        return;
    }
    let Some(named) = facts.named_session() else { return };
    let names = [named].into_iter().chain(facts.ancestors.iter().copied());
    let of_any_model = names.map(|name| scoped(name, facts.tenant.as_deref(), NO_MODEL));
    let mut lineage = Vec::from_iter(arrival.session.into_iter().chain(of_any_model));
    lineage.dedup();
    fleet.dispatcher.with(|dispatcher, now| {
        for &[session, parent] in lineage.array_windows().rev() {
            dispatcher.apply(now, Fact::SubAgentSeen { session, parent });
        }
    });
}

/// Takes the facts' prefix.
pub(crate) fn arrival_of(facts: &mut RequestFacts, fleet: &Fleet) -> Arrival {
    let named = facts.named_session();
    let view = &mut facts.view;
    let catalog = fleet.registry.catalog.load();
    let name = view.model.as_deref();
    let sglangs_base = name.and_then(|name| catalog.sglangs_base_of(name));
    let is_forwarded =
        |name: &&str| !catalog.may_serve(name) && fleet.settings.load().forwards_unknown_models;
    let owner = view.previous_response.as_ref().and_then(|id| fleet.responses.find(id));
    let (prompt_tokens, context) = context_needed(view, facts.api.generates());
    let needs = Needs {
        model: sglangs_base.or(name).filter(|name| !is_forwarded(name)).map(ModelId::named),
        context,
        only: owner.map(|owner| owner.worker),
        sglang: facts.needs_sglang || sglangs_base.is_some(),
        route: facts.route,
        prompt_tokens,
    };
    // With no lists, `finish_session` could not know the model's name.
    let is_listed = catalog.names().next().is_some();
    let first_name = name.filter(|_| is_listed).map_or(NO_MODEL, |name| catalog.first_name(name));
    let session = named.map(|named| scoped(named, facts.tenant.as_deref(), first_name));
    Arrival {
        request: fleet.dispatcher.new_request(),
        session: session.or(owner.map(|owner| owner.session)),
        streamed: view.stream,
        needs,
        may_split: facts.may_split,
        class: facts.class,
        sequences: if facts.api.generates() { view.sequences() } else { 1 },
        generates: facts.api.generates(),
        uses_engine: facts.api != Api::Other,
        key: facts.key,
        body_digest: facts.body_digest,
        status_due: facts.status_due,
        prefix: Arc::new(std::mem::take(&mut view.prefix)),
    }
}
