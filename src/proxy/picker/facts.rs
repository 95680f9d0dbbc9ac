//! Turns what a request says into the question that the routing core is asked.

use std::sync::Arc;

use crate::prefix::hash_bytes;
use crate::proxy::fleet::Fleet;
use crate::proxy::request::{Refusal, shortened};
use crate::routing::{Allowed, Arrival, SessionId};
use crate::wire::{Api, RequestView};

/// All that the picker needs of a request. A tokenizer would refine these before they are used.
#[derive(Debug)]
pub(crate) struct RequestFacts {
    pub api: Api,
    pub view: RequestView,
    /// A session that is named outside the body, which comes before one named in it.
    pub session: Option<SessionId>,
}

/// Takes the facts' prefix.
pub(crate) fn arrival_of(facts: &mut RequestFacts, fleet: &Fleet) -> Result<Arrival, Refusal> {
    let view = &mut facts.view;
    let model = view.model.as_deref().unwrap_or_default();
    let serving = fleet.registry.catalog.load().serving(view.model.as_deref());
    let mut only = serving.map_err(|_| Refusal::UnknownModel(shortened(model).to_owned()))?;
    let in_body = || view.session.as_ref().map(|name| SessionId::named(name.as_bytes()));
    // A client's calls to another model share no cache with these, and may need other workers.
    let mut session = facts
        .session
        .or_else(in_body)
        .map(|named| SessionId(hash_bytes(named.0, model.as_bytes())));
    if let Some(owner) = view.previous_response.as_ref().and_then(|id| fleet.responses.find(id))
        && fleet.registry.get(owner.worker).is_some()
    {
        only = Some(Arc::new([owner.worker].into_iter().collect()));
        session = session.or(Some(owner.session));
    }
    let prefix = Arc::new(std::mem::take(&mut view.prefix));
    Ok(Arrival {
        session,
        streamed: view.stream,
        // A batch of inputs looks like one long prompt, and has no decodes to be spaced out for.
        may_be_held: facts.api.generates(),
        allowed: Allowed { only, except: Vec::new() },
        ..Arrival::new(fleet.router.new_request(), prefix)
    })
}
