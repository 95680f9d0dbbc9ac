//! For how long a worker has had requests and generated nothing.

use std::time::Duration;

/// A worker that has had no request for this long is no longer suspected.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// Idle gaps don't end it, since impatient clients leave a frozen worker idle much of the time.
#[derive(Default)]
pub(super) struct Silence {
    pub length: Duration,
    last_sample: Option<Duration>,
    last_busy: Duration,
}

impl Silence {
    pub fn note(&mut self, now: Duration, is_busy: bool, has_generated: bool) {
        let elapsed = now - self.last_sample.replace(now).unwrap_or(now);
        if has_generated || now > self.last_busy + FORGOTTEN_AFTER {
            self.length = Duration::ZERO;
        } else if is_busy {
            self.length += elapsed;
        }
        if is_busy {
            self.last_busy = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_adds_up_over_idle_gaps_until_a_token_or_a_long_rest() {
        let length_after = |samples: &str| {
            let mut silence = Silence::default();
            for (second, sample) in (0..).zip(samples.chars()) {
                silence.note(Duration::from_secs(second), sample != '.', sample == 't');
            }
            silence.length.as_secs()
        };
        assert_eq!(length_after(".bb..b.b."), 4);
        assert_eq!(length_after(".bb..t.b."), 1);
        assert_eq!(length_after(&format!(".bb{}", ".".repeat(61))), 0);
    }
}
