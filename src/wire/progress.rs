//! What has been seen of a reply so far, whichever way it is framed.

use super::fault::Fault;
use super::placement::Placement;
use crate::prefix::Usage;

/// How far a reply has got. Until it has begun, another worker's could take its place.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// At most an announcement has come, which the server makes before its engine sees the request.
    #[default]
    Announced,
    /// The engine has answered, as yet only with a role or a header.
    Prefilled,
    Begun,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Progress {
    pub phase: Phase,
    pub events: u32,
    /// One of them couldn't be parsed, and may have been the last.
    pub has_unread_event: bool,
    /// Events with generated tokens. One event may hold several.
    pub token_events: u32,
    /// The same for each choice, by its index, where every event is read.
    pub token_events_by_choice: Vec<u32>,
    /// The engine gave a reason for stopping.
    pub generation_ended: bool,
    /// That reason was its own, such as a pause or a shutdown.
    pub aborted: bool,
    /// The stream's own last event came.
    pub stream_ended: bool,
    pub usage: Usage,
    pub fault: Option<Fault>,
    /// The Responses API's `response.failed` came.
    pub response_failed: bool,
    pub response_id: Option<String>,
    /// What a router's comments have said.
    pub placement: Placement,
    /// The first choice's answer, if it was asked for.
    pub text: Option<String>,
}

impl Progress {
    /// Those that have had a token.
    pub fn choices(&self) -> u32 {
        self.token_events_by_choice.iter().filter(|&&events| events > 0).count().max(1) as u32
    }

    /// The longest choice's share of the output, if there are several. They decode side by side, and
    /// usage gives only their sum.
    pub fn longest_share(&self) -> Option<f64> {
        if self.token_events_by_choice.len() < 2 {
            return None;
        }
        let events = self.token_events_by_choice.iter().copied().map(f64::from);
        let longest = events.clone().reduce(f64::max)?;
        Some(longest / events.sum::<f64>())
    }
}
