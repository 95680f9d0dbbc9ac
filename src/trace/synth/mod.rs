//! Synthetic traces, drawn from statistics: a file for each kind of traffic.

mod agents;
mod draw;
mod mixed;
mod rollouts;
mod script;
mod study;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
pub(crate) use study::synthesize;

use super::{MAX_REQUESTS, ShapeError, Trace};

/// The `type` of their rows.
pub(super) const SYNTHETIC: &str = "synthetic";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum SynthKind {
    /// The agentic-kvc study's statistics: 274 sessions, which all start within 600 s
    Study,
    /// Coding agents with long contexts, for --concurrent-sessions: 500 sessions
    Agents,
    /// Reinforcement learning, 8 samples to a task, which all start at once: 256 sessions
    Rollouts,
    /// 32 short chats per second, and a long document every 5 s: 29,000 sessions of one turn
    Mixed,
}

impl SynthKind {
    pub fn make(self, sessions: Option<u32>, seed: u64) -> Result<Trace, ShapeError> {
        let random = &mut Pcg64Mcg::seed_from_u64(seed);
        let count = |usual: u32, most_turns: usize| {
            let count = sessions.unwrap_or(usual);
            let most = MAX_REQUESTS / most_turns;
            if count as usize <= most {
                Ok(count)
            } else {
                Err(ShapeError(format!(
                    "--sessions could make more than the limit of {MAX_REQUESTS} requests: give at most {most}"
                )))
            }
        };
        Ok(match self {
            Self::Study => synthesize(sessions.unwrap_or(study::STUDY_SESSIONS), seed),
            Self::Agents => agents::make(count(agents::SESSIONS, agents::MOST_TURNS)?, random),
            Self::Rollouts => {
                rollouts::make(count(rollouts::SESSIONS, rollouts::MOST_TURNS)?, random)
            }
            Self::Mixed => mixed::make(count(mixed::SESSIONS, 1)?, random),
        })
    }
}
