//! Turns what a request says into the question that the routing core is asked.

use std::sync::Arc;

use crate::prefix::{hash_bytes, hash_pair};
use crate::proxy::fleet::Fleet;
use crate::proxy::request::{Refusal, shortened};
use crate::proxy::settings::Tenant;
use crate::routing::{Allowed, Arrival, Class, Fact, SessionId};
use crate::wire::{Api, RequestView};

/// A count from text may be out by this factor, either way.
const TEXT_ERROR: f64 = 1.15;
/// Agents ask for far more output than they get, so only this much of it must fit.
const MOST_OUTPUT_TO_FIT: u32 = 4096;

/// All that the picker needs of a request. A tokenizer would refine these before they are used.
#[derive(Debug)]
pub(crate) struct RequestFacts {
    pub api: Api,
    pub view: RequestView,
    /// A session that is named outside the body, which comes before one named in it.
    pub session: Option<SessionId>,
    pub tenant: Option<Arc<Tenant>>,
    pub class: Class,
    /// It came by a route that only SGLang has.
    pub needs_sglang: bool,
}

/// The least that a request's longest prompt may be, and the context that it should have.
fn context_needed(view: &RequestView) -> (u32, u32) {
    let error = if view.prefix.is_token_ids() { 1.0 } else { TEXT_ERROR };
    let prompt = f64::from(view.prefix.longest_prompt());
    let output = view.max_output_tokens.unwrap_or(MOST_OUTPUT_TO_FIT).min(MOST_OUTPUT_TO_FIT);
    // With no limit on its output, a short prompt needn't keep off a short context.
    let output = if view.max_output_tokens.is_some() { output } else { output.min(prompt as u32) };
    ((prompt / error) as u32, ((prompt * error) as u32).saturating_add(output))
}

/// A name means another session for each tenant, who can't then end or crowd another's, and for each
/// model, whose calls share no cache and may need other workers.
fn scoped(named: SessionId, tenant: Option<&Tenant>, model: &str) -> SessionId {
    let own = tenant.map_or(named.0, |tenant| hash_pair(named.0, tenant.class(None).tenant.0));
    SessionId(hash_bytes(own, model.as_bytes()))
}

/// Frees the room of a named session, whichever models it has used.
pub(crate) fn finish_session(named: SessionId, tenant: Option<&Tenant>, fleet: &Fleet) {
    let catalog = fleet.registry.catalog.load();
    let models = catalog.names().chain([""]);
    let sessions = Vec::from_iter(models.map(|model| scoped(named, tenant, model)));
    fleet.router.with(|router, now| {
        for session in sessions {
            if router.knows_session(session) {
                router.apply(now, Fact::SessionEnded { session });
            }
        }
    });
}

/// Takes the facts' prefix.
pub(crate) fn arrival_of(facts: &mut RequestFacts, fleet: &Fleet) -> Result<Arrival, Refusal> {
    let (view, catalog) = (&mut facts.view, fleet.registry.catalog.load());
    let model = view.model.as_deref().unwrap_or_default();
    let forwarded =
        || if fleet.settings.load().forwards_unknown_models { catalog.serving(None) } else { None };
    let serving = catalog.serving(view.model.as_deref()).or_else(forwarded);
    let serving = serving.ok_or_else(|| Refusal::UnknownModel(shortened(model).to_owned()))?;
    let (least_prompt, context) = context_needed(view);
    let mut only = serving.fitting(context);
    if facts.needs_sglang || catalog.is_sglangs_name(model) {
        only = catalog.sglang_among(only);
    }
    let in_body = || view.session.as_ref().map(|name| SessionId::named(name.as_bytes()));
    // With no lists, `finish_session` could not know the model's name.
    let first_name = if catalog.names().next().is_some() { catalog.first_name(model) } else { "" };
    let named = facts.session.or_else(in_body);
    let mut session = named.map(|named| scoped(named, facts.tenant.as_deref(), first_name));
    if let Some(owner) = view.previous_response.as_ref().and_then(|id| fleet.responses.find(id))
        && fleet.registry.get(owner.worker).is_some()
    {
        only = Some(Arc::new([owner.worker].into_iter().collect()));
        session = session.or(Some(owner.session));
    }
    let sequences = view.sequences();
    let prefix = Arc::new(std::mem::take(&mut view.prefix));
    Ok(Arrival {
        session,
        class: facts.class,
        // A batch's first token comes before most of its prefills.
        streamed: view.stream && prefix.prompts() == 1,
        // Pooling has no decodes to be spaced out for, and what no worker can take is refused soonest.
        may_be_held: facts.api.generates() && least_prompt < serving.longest_context(),
        sequences: if facts.api.generates() { sequences } else { 1 },
        allowed: Allowed { only, except: Vec::new() },
        ..Arrival::new(fleet.router.new_request(), prefix)
    })
}
