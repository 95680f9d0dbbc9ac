//! A delta as it lies in Redis: MessagePack, with hashes and counts and no text.
//!
//! Releases run side by side during an upgrade, so a change to these types is a new format. What
//! later releases have to add follows the entry as a second value, which earlier ones don't read.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::prefix::{Block, Prefix};
use crate::proxy::fleet::ResponseOwner;
use crate::routing::{
    Class, Fact, Holding, InFlight, Outcome, ReplicaId, RequestId, SessionId, StateDelta, TenantId,
    Usage, WorkerId,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    from: u64,
    dated: Duration,
    events: Vec<(u64, Event)>,
    is_late: bool,
    snapshot: Option<Vec<(u64, bool)>>,
    holding: Option<(u32, f64)>,
    responses: Vec<[u64; 3]>,
    #[serde(skip)]
    addenda: Vec<(usize, Addendum)>,
}

/// A fact, which goes with its place among all of the delta's.
#[derive(Serialize, Deserialize)]
enum Addendum {
    Classified { request: u64, priority: i32, tenant: u64, weight: f32 },
    SessionEnded(u64),
}

impl Addendum {
    fn of(fact: &Fact) -> Option<Self> {
        match *fact {
            Fact::Classified { request, class: Class { priority, tenant, weight } } => {
                Some(Self::Classified { request: request.0, priority, tenant: tenant.0, weight })
            }
            Fact::SessionEnded { session } => Some(Self::SessionEnded(session.0)),
            _ => None,
        }
    }

    fn into_fact(self) -> Fact {
        match self {
            Self::Classified { request, priority, tenant, weight } => Fact::Classified {
                request: RequestId(request),
                class: Class { priority, tenant: TenantId(tenant), weight },
            },
            Self::SessionEnded(session) => Fact::SessionEnded { session: SessionId(session) },
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Event {
    Sent { worker: u64, session: Option<u64>, streamed: bool, prompt: Prompt },
    Began,
    Ended(#[serde(with = "OutcomeName")] Outcome, [Option<u32>; 3]),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outcome")]
enum OutcomeName {
    Completed,
    Cancelled,
    Failed,
}

#[derive(Serialize, Deserialize)]
struct Prompt {
    /// Each block's hash and length.
    blocks: Vec<(u64, u32)>,
    is_ragged: bool,
}

impl Prompt {
    fn of(prefix: &Prefix) -> Self {
        let blocks = prefix.blocks().iter().enumerate();
        Self {
            blocks: blocks.map(|(index, block)| (block.hash, prefix.block_len(index))).collect(),
            is_ragged: prefix.whole_blocks().len() < prefix.blocks().len(),
        }
    }

    fn into_prefix(self) -> Prefix {
        let mut end = 0_u32;
        let blocks = self.blocks.into_iter().map(|(hash, tokens)| {
            end = end.saturating_add(tokens);
            Block { hash, end }
        });
        Prefix::from_blocks(blocks.collect()).with_ragged_end(self.is_ragged)
    }
}

impl Event {
    fn of(fact: &Fact) -> Option<(u64, Self)> {
        Some(match *fact {
            Fact::Dispatched { request, worker, ref prefix, session, streamed } => {
                let (worker, session) = (worker.0, session.map(|session| session.0));
                (request.0, Self::Sent { worker, session, streamed, prompt: Prompt::of(prefix) })
            }
            Fact::FirstToken { request } => (request.0, Self::Began),
            Fact::Ended { request, outcome, usage } => {
                let counts = [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens];
                (request.0, Self::Ended(outcome, counts))
            }
            _ => return None,
        })
    }

    fn into_fact(self, request: RequestId) -> Fact {
        match self {
            Self::Sent { worker, session, streamed, prompt } => Fact::Dispatched {
                request,
                worker: WorkerId(worker),
                prefix: Arc::new(prompt.into_prefix()),
                session: session.map(SessionId),
                streamed,
            },
            Self::Began => Fact::FirstToken { request },
            Self::Ended(outcome, [prompt_tokens, cached_tokens, output_tokens]) => {
                let usage = Usage { prompt_tokens, cached_tokens, output_tokens };
                Fact::Ended { request, outcome, usage }
            }
        }
    }
}

impl Entry {
    pub fn of(delta: &StateDelta, responses: &[ResponseOwner]) -> Self {
        let count = |one: &InFlight| (one.request.0, one.is_decoding);
        Self {
            from: delta.from.0,
            dated: delta.dated,
            events: delta.facts.iter().filter_map(Event::of).collect(),
            is_late: delta.is_late,
            snapshot: delta.snapshot.as_ref().map(|snapshot| snapshot.iter().map(count).collect()),
            holding: delta.holding.map(|holding| (holding.requests, holding.first_rank)),
            responses: responses
                .iter()
                .map(|one| [one.response, one.worker.0, one.session.0])
                .collect(),
            addenda: (delta.facts.iter().enumerate())
                .filter_map(|(place, fact)| Some((place, Addendum::of(fact)?)))
                .collect(),
        }
    }

    /// What is still true of it after it has been kept back.
    pub fn made_late(self) -> Self {
        Self { is_late: true, snapshot: None, holding: None, ..self }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = rmp_serde::to_vec(self).expect("plain data can be written to memory");
        if !self.addenda.is_empty() {
            bytes.extend(rmp_serde::to_vec(&self.addenda).unwrap_or_default());
        }
        bytes
    }
}

pub(super) fn decode(mut bytes: &[u8]) -> Option<(StateDelta, Vec<ResponseOwner>)> {
    let entry: Entry = rmp_serde::from_read(&mut bytes).ok()?;
    let addenda: Vec<(usize, Addendum)> = rmp_serde::from_slice(bytes).unwrap_or_default();
    let count = |(request, is_decoding)| InFlight { request: RequestId(request), is_decoding };
    let fact = |(request, event): (u64, Event)| event.into_fact(RequestId(request));
    let mut facts = Vec::from_iter(entry.events.into_iter().map(fact));
    for (place, addendum) in addenda {
        facts.insert(place.min(facts.len()), addendum.into_fact());
    }
    let delta = StateDelta {
        from: ReplicaId(entry.from),
        dated: entry.dated,
        facts,
        is_late: entry.is_late,
        snapshot: entry.snapshot.map(|snapshot| snapshot.into_iter().map(count).collect()),
        holding: entry.holding.map(|(requests, first_rank)| Holding { requests, first_rank }),
    };
    let owner = |[response, worker, session]: [u64; 3]| ResponseOwner {
        response,
        worker: WorkerId(worker),
        session: SessionId(session),
    };
    Some((delta, entry.responses.into_iter().map(owner).collect()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::routing::{PolicySpec, Router, RouterSettings};

    fn sample() -> (StateDelta, Vec<ResponseOwner>) {
        let (request, worker) = (RequestId(3), WorkerId(9));
        let ids = Prefix::from_token_ids(&Vec::from_iter(0..200));
        let prefix = Arc::new(Prompt::of(&ids).into_prefix());
        let usage = Usage { prompt_tokens: Some(200), cached_tokens: None, output_tokens: Some(4) };
        let delta = StateDelta {
            from: ReplicaId(u64::MAX),
            dated: Duration::from_micros(1_500_001),
            facts: vec![
                Fact::Dispatched { request, worker, prefix, session: None, streamed: true },
                Fact::FirstToken { request },
                Fact::Ended { request, outcome: Outcome::Completed, usage },
            ],
            is_late: false,
            snapshot: Some(vec![InFlight { request: RequestId(4), is_decoding: true }]),
            holding: Some(Holding { requests: 2, first_rank: -0.5 }),
        };
        (delta, vec![ResponseOwner { response: 1, worker, session: SessionId(2) }])
    }

    #[test]
    fn an_entry_reads_back_as_it_was_written_and_keeps_its_format() {
        let (delta, responses) = sample();
        let bytes = Entry::of(&delta, &responses).encode();
        assert_eq!(format!("{:?}", decode(&bytes).unwrap()), format!("{:?}", sample()));
        let digest = crate::prefix::hash_bytes(0, &bytes);
        assert_eq!(digest, 18_439_546_604_702_743_505, "a new format needs a new field name");
    }

    #[test]
    fn classes_and_ended_sessions_keep_their_places_and_the_first_release_reads_past_them() {
        let (mut delta, responses) = sample();
        let plain = Entry::of(&delta, &responses).encode();
        let class = Class { priority: -2, tenant: TenantId(7), weight: 0.5 };
        delta.facts.insert(1, Fact::Classified { request: RequestId(3), class });
        delta.facts.push(Fact::SessionEnded { session: SessionId(2) });
        let bytes = Entry::of(&delta, &responses).encode();
        assert_eq!(format!("{:?}", decode(&bytes).unwrap().0), format!("{delta:?}"));
        assert_eq!(rmp_serde::from_slice::<Entry>(&bytes).unwrap().encode(), plain);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn a_damaged_entry_is_refused_or_harmless(at: prop::sample::Index, byte: u8) {
            let (delta, responses) = sample();
            let mut bytes = Entry::of(&delta, &responses).encode();
            *at.get_mut(&mut bytes) = byte;
            let policy = PolicySpec::preset("leastdelay").unwrap().build();
            let mut router = Router::new(policy, RouterSettings::default());
            router.share_as(ReplicaId(1));
            router.apply(Duration::ZERO, Fact::WorkerAdded { worker: WorkerId(9), kv_tokens: 1000 });
            decode(&bytes).inspect(|(delta, _)| router.hear(Duration::ZERO, delta, true));
            router.catch_up(Duration::from_secs(60));
            prop_assert_eq!(router.worker(WorkerId(9)).unwrap().requests(), 0);
        }
    }
}
