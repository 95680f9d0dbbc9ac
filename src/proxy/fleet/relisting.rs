//! Lets a request for an unknown model have the workers' lists read again, at a bounded rate.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

/// Readings that find nothing new come this far apart, after a burst of a few.
const BETWEEN_READINGS: Duration = Duration::from_secs(1);
const BURST: u32 = 4;

#[derive(Debug, Default)]
struct Readings {
    asked_for: u64,
    begun: u64,
    /// When a whole burst will be allowed again.
    rested_at: Option<Instant>,
}

#[derive(Debug, Default)]
pub(crate) struct Relisting {
    readings: Mutex<Readings>,
    wanted: Notify,
    finished: watch::Sender<u64>,
}

impl Relisting {
    /// Returns after a reading that began after this call or, if too many have been asked for, after
    /// any that is under way.
    pub async fn ask(&self) {
        let reading = self.next_reading();
        let _ = self.finished.subscribe().wait_for(|&finished| finished >= reading).await;
    }

    fn next_reading(&self) -> u64 {
        let mut readings = self.readings.lock();
        let now = Instant::now();
        let rested_at = readings.rested_at.map_or(now, |at| at.max(now)) + BETWEEN_READINGS;
        if readings.asked_for == readings.begun && rested_at <= now + BURST * BETWEEN_READINGS {
            readings.asked_for += 1;
            readings.rested_at = Some(rested_at);
            self.wanted.notify_one();
        }
        readings.asked_for
    }

    /// Waits until a reading is wanted, and makes it. `read` says whether any list had changed.
    pub async fn serve_one(&self, read: impl Future<Output = bool>) {
        self.wanted.notified().await;
        let reading = {
            let mut readings = self.readings.lock();
            readings.begun = readings.asked_for;
            readings.begun
        };
        if read.await {
            self.readings.lock().rested_at = None;
        }
        self.finished.send_replace(reading);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn readings_for(asks: u32, apart: Duration, finds_news: bool) -> u64 {
        let relisting = Relisting::default();
        let asking = async {
            for _ in 0..asks {
                relisting.ask().await;
                tokio::time::sleep(apart).await;
            }
        };
        let serving = async {
            loop {
                relisting.serve_one(async { finds_news }).await;
            }
        };
        tokio::select! { () = asking => {}, () = serving => {} }
        *relisting.finished.borrow()
    }

    #[tokio::test(start_paused = true)]
    async fn fruitless_readings_are_rationed_and_fruitful_ones_are_not() {
        let apart = Duration::from_millis(10);
        assert_eq!(readings_for(1000, apart, false).await, 4 + 9);
        assert_eq!(readings_for(100, apart, true).await, 100);
    }
}
