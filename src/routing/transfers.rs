//! The split requests whose KV has yet to reach one decode worker.

use super::Booking;

/// Times are estimates, in seconds.
#[derive(Debug, Default)]
pub(super) struct Transfers {
    pub requests: u32,
    /// What all of them will take on the worker's link.
    pub seconds: f64,
    /// The same for those whose prefill is over.
    pub begun_seconds: f64,
}

impl Transfers {
    pub fn expect(&mut self, booking: &Booking) {
        self.requests += 1;
        self.seconds += booking.transfer_seconds;
    }

    pub fn begin(&mut self, booking: &Booking) {
        self.begun_seconds += booking.transfer_seconds;
    }

    pub fn end(&mut self, booking: &Booking) {
        self.requests -= 1;
        self.seconds -= booking.transfer_seconds;
        if !booking.awaits_prefill {
            self.begun_seconds -= booking.transfer_seconds;
        }
        // Rounding errors would otherwise add up.
        if self.requests == 0 {
            *self = Self::default();
        }
    }
}
