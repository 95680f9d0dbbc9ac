//! A split request's way from its prefill worker to its decode worker.

use super::Simulation;
use super::agenda::{Step, Timer};
use super::flights::id_of;
use crate::dispatch::{AttemptError, KV_LEASE};
use crate::engine::{KvTransfer, Spent};
use crate::routing::Usage;

/// A prompt's blocks on a prefill worker, which wait to be pulled.
pub(super) struct Pinned {
    worker: usize,
    /// It runs only once no decode worker renews the lease.
    expiry: Timer,
}

impl Simulation<'_> {
    pub(super) fn hand_over(&mut self, index: usize, worker: usize, spent: Spent) {
        let now = self.now;
        self.account(index, now, spent);
        let Some(record) = self.flights.get(&index).map(|flight| &flight.record) else { return };
        let decode_worker = record.worker;
        let usage = self.clients.usage(Usage {
            prompt_tokens: Some(record.input_length),
            cached_tokens: record.cached_tokens,
            output_tokens: Some(1),
        });
        self.pinned.insert(index, Pinned { worker, expiry: Timer::default() });
        self.dispatcher_of(index).prefill_ended(now, id_of(index), Ok(usage));
        if let Some(worker) = decode_worker {
            self.submit(index, worker, Some(KvTransfer::Pull));
        }
    }

    /// Sends the plain request to its decode worker.
    pub(super) fn prefill_failed(&mut self, index: usize, error: AttemptError) {
        let now = self.now;
        self.dispatcher_of(index).prefill_ended(now, id_of(index), Err(error));
        let Some(flight) = self.flights.get_mut(&index) else { return };
        flight.record.prefill_worker = None;
        if let Some(worker) = flight.record.worker {
            self.submit(index, worker, None);
        }
    }

    /// Frees a request's blocks on its prefill worker, if it has any.
    pub(super) fn unpin(&mut self, index: usize) {
        let Some(Pinned { worker, mut expiry }) = self.pinned.remove(&index) else { return };
        self.agenda.set(&mut expiry, Step::Expiry(index), None);
        self.workers[worker].engine.iter_mut().for_each(|engine| engine.abort(index as u64));
        self.reschedule(worker);
    }

    /// For a request whose decode worker is gone, and can't say that its blocks are free.
    pub(super) fn leave_to_expire(&mut self, index: usize) {
        if let Some(Pinned { expiry, .. }) = self.pinned.get_mut(&index) {
            self.agenda.set(expiry, Step::Expiry(index), Some(self.now + KV_LEASE));
        }
    }

    /// Fails the requests whose KV a dead prefill worker had, as their decode workers would.
    pub(super) fn lose_pinned_blocks(&mut self, worker: usize) {
        let lost = self.pinned.iter().filter(|(_, pinned)| pinned.worker == worker);
        let mut lost = Vec::from_iter(lost.map(|(&index, _)| index));
        lost.sort_unstable();
        for index in lost {
            self.output_by_now(index);
            let is_pulling = self.pinned.get(&index).is_some_and(|it| !it.expiry.is_set());
            self.unpin(index);
            if is_pulling {
                self.abort(index);
                self.fail(index, AttemptError::Status { code: 500, retry_after: None }, None);
            }
        }
    }
}
