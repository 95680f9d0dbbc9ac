//! Several routers over one fleet. Each tells the others what its requests do, and decides alone.
//!
//! Whatever carries the [`StateDelta`]s must keep each sender's in order, and bring them back to the
//! sender too. It may lose some.

mod delta;
mod peer;
mod sharing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use self::delta::{Holding, InFlight};
pub(crate) use self::delta::{ReplicaId, StateDelta};
use self::peer::Peer;
pub(super) use self::peer::Update;
use super::picture::Picture;
use super::{Backlog, Fact, PoolId, Queue, RequestId, WaitReason};

const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(2);
/// A peer that is silent for this long is taken to be dead, and later is forgotten.
const SILENCE: Duration = Duration::from_secs(6);
const FORGOTTEN: Duration = Duration::from_secs(1800);
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PEERS: usize = 256;
/// Facts that can't be sent pile up to this many, and then the oldest are dropped.
const MAX_UNSENT: usize = 10_000;
const LATE: Duration = Duration::from_secs(2);
/// A turn at releasing held requests lasts two of a delta's trips, within these bounds.
const TURN: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_millis(500);
/// Ranks that are closer than this may seem to be in one order here and in the other there.
const SAME_RANK_SECONDS: f64 = 0.25;

#[derive(Debug)]
pub(super) struct Replicas {
    id: ReplicaId,
    in_flight: BTreeSet<RequestId>,
    unsent: VecDeque<(Duration, Fact)>,
    next_snapshot: Duration,
    /// The first held request, as the others were last told.
    announced_first: Option<RequestId>,
    /// How long a delta takes to arrive, lately.
    trip: Duration,
    peers: BTreeMap<ReplicaId, Peer>,
    next_roll_call: Duration,
}

impl Replicas {
    pub fn new(id: ReplicaId) -> Self {
        Self {
            id,
            in_flight: BTreeSet::new(),
            unsent: VecDeque::new(),
            next_snapshot: Duration::ZERO,
            announced_first: None,
            trip: Duration::ZERO,
            peers: BTreeMap::new(),
            next_roll_call: Duration::ZERO,
        }
    }

    /// Keeps a fact to be sent, if it is about one of this router's own requests or sessions.
    pub fn note(&mut self, now: Duration, fact: &Fact) {
        let is_news = match fact {
            Fact::Dispatched { request, .. } => self.in_flight.insert(*request),
            Fact::HandedOver { request } | Fact::FirstToken { request } => {
                self.in_flight.contains(request)
            }
            Fact::SessionEnded { .. } | Fact::SubAgentSeen { .. } => true,
            Fact::Ended { request, .. } => self.in_flight.remove(request),
            _ => false,
        };
        if is_news {
            if self.unsent.len() == MAX_UNSENT {
                self.unsent.pop_front();
            }
            self.unsent.push_back((now, fact.clone()));
        }
    }

    pub fn next_delta(&self, queue: &Queue) -> Duration {
        let first = || queue.first(WaitReason::is_the_policys).map(|(_, request)| request);
        let is_all_said = self.unsent.is_empty() && self.announced_first == first();
        if is_all_said { self.next_snapshot } else { Duration::ZERO }
    }

    pub fn delta(&mut self, now: Duration, picture: &Picture, queue: &Queue) -> StateDelta {
        let dated = self.unsent.front().map_or(now, |&(at, _)| at);
        let is_late = now.saturating_sub(dated) > LATE;
        let snapshot = (is_late || now >= self.next_snapshot).then(|| {
            self.next_snapshot = now + SNAPSHOT_INTERVAL;
            let count = |&request| {
                let is_decoding = picture.bookings.get(&request)?.decode.is_some();
                Some(InFlight { request, is_decoding })
            };
            self.in_flight.iter().filter_map(count).collect()
        });
        let first = queue.first(WaitReason::is_the_policys);
        self.announced_first = first.map(|(_, request)| request);
        StateDelta {
            from: self.id,
            dated,
            facts: self.unsent.drain(..).map(|(_, fact)| fact).collect(),
            is_late,
            snapshot,
            backlogs: Vec::new(),
            holding: first.map(|(rank, _)| Holding {
                requests: u32::try_from(queue.held_by_policy()).unwrap_or(u32::MAX),
                first_rank: rank.as_secs_f64() - now.as_secs_f64(),
            }),
        }
    }

    /// Says whether the fleet may have changed.
    pub fn hear(&mut self, delta: &StateDelta, is_current: bool, update: &mut Update<'_>) -> bool {
        let from = delta.from;
        let now = update.now;
        if from == self.id {
            if is_current && !delta.is_late {
                self.trip = now.saturating_sub(delta.dated).max(self.trip * 9 / 10);
            }
            return false;
        }
        if self.peers.len() == MAX_PEERS && !self.peers.contains_key(&from) {
            let silent = self.peers.iter().filter(|(_, peer)| !peer.is_live);
            let Some((&oldest, _)) = silent.min_by_key(|(_, peer)| peer.heard_at) else {
                return false;
            };
            self.peers.remove(&oldest);
        }
        let peer = self.peers.entry(from).or_insert_with(|| Peer::new(from, now));
        if is_current && !peer.is_live {
            // A newcomer needs to know what is running here.
            self.next_snapshot = self.next_snapshot.min(now);
        }
        peer.hear(delta, is_current, update);
        !delta.facts.is_empty() || delta.snapshot.is_some()
    }

    /// Lets the load of dead peers go. Says whether there were any.
    pub fn expire(&mut self, update: &mut Update<'_>) -> bool {
        if update.now < self.next_roll_call {
            return false;
        }
        self.next_roll_call = update.now + ROLL_CALL_INTERVAL;
        let mut any = false;
        self.peers.retain(|_, peer| {
            let silence = update.now.saturating_sub(peer.heard_at);
            if peer.is_live && silence >= SILENCE {
                peer.fall_silent(update);
                any = true;
            }
            silence < FORGOTTEN
        });
        any
    }

    pub fn live_peers(&self) -> usize {
        self.peers.values().filter(|peer| peer.is_live).count()
    }

    pub fn backlogs(&self) -> impl Iterator<Item = &(PoolId, Backlog)> {
        self.peers.values().filter(|peer| peer.holding.is_some()).flat_map(|peer| &peer.backlogs)
    }

    pub fn held_elsewhere(&self) -> usize {
        self.peers.values().filter_map(|peer| peer.holding).map(|h| h.requests as usize).sum()
    }

    /// When a held request that the policy would now send may go. Every replica sees a worker come
    /// free at once, so each waits long enough to hear from those whose requests rank before it.
    pub fn turn_of(&self, now: Duration, rank: Duration) -> Duration {
        let first_of = |(&id, peer): (&ReplicaId, &Peer)| {
            Some((peer.heard_at.as_secs_f64() + peer.holding?.first_rank, id))
        };
        let mut queue: Vec<_> = self.peers.iter().filter_map(first_of).collect();
        queue.push((rank.as_secs_f64(), self.id));
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));
        for alike in queue.chunk_by_mut(|a, b| b.0 - a.0 < SAME_RANK_SECONDS) {
            alike.sort_by_key(|&(_, id)| id);
        }
        let ahead = queue.iter().take_while(|&&(_, id)| id != self.id).count();
        now + self.trip.saturating_mul(2).clamp(*TURN.start(), *TURN.end()) * ahead as u32
    }
}
