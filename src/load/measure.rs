//! Sends one streamed request, times its tokens and judges whether it succeeded.

use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::{BodyExt, Limited};
use tokio::time::{Instant, timeout, timeout_at};

use super::Access;
use super::body::{Forced, forced_chat, with_plain_output};
use crate::prefix::Usage;
use crate::run::{Decoding, RequestError, millis};
use crate::runtime::clock::Clock;
use crate::transport::{Address, Call, Client, ReplyBody, SendError, root_cause};
use crate::wire::{Api, Phase, Placement, Progress, ReplyWatcher, fault_in, header};

/// The cause of a request for which no connection could be made.
pub(crate) const UNREACHABLE: &str = "unreachable";
const MAX_ERROR_BYTES: usize = 1 << 20;
const TEMPLATE_PROBE_WORDS: u32 = 16;
/// Events with a token, beyond any forced length, after which a stream is taken to have no end.
const MAX_EXTRA_EVENTS: u32 = 1_000_000;
/// Events that are no further apart were sent together, and say nothing of the time to decode them.
const ONE_BURST: Duration = Duration::from_millis(5);

/// A server, and how to talk to it.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub client: Client,
    pub address: Address,
    pub access: Access,
}

/// A request to measure.
#[derive(Debug, Clone)]
pub(crate) struct Probe {
    pub api: Api,
    pub body: Bytes,
    pub headers: HeaderMap,
    /// The output length that the body forces, if it does.
    pub forced_tokens: Option<u32>,
    /// Keep the answer's text and the time of every event with a token.
    pub detailed: bool,
}

impl Probe {
    pub fn forced(api: Api, body: Bytes, tokens: u32) -> Self {
        Self { api, body, headers: HeaderMap::new(), forced_tokens: Some(tokens), detailed: false }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Measurement {
    pub sent: Duration,
    /// When the engine first answered, perhaps with only a role.
    pub prefilled: Option<Duration>,
    pub first_token: Option<Duration>,
    pub last_token: Option<Duration>,
    /// When the engine first gave a reason for stopping.
    pub finished: Option<Duration>,
    pub end: Duration,
    pub usage: Usage,
    /// Empty unless the server is warmlane.
    pub placement: Placement,
    /// Of the first choice's events, and of each other's.
    pub token_times: Vec<Duration>,
    pub other_choices_times: Vec<Vec<Duration>>,
    /// Of the longest choice.
    pub decoding: Decoding,
    pub text: Option<String>,
    pub error: Option<RequestError>,
}

impl Measurement {
    fn decoding(&self, progress: &Progress) -> Decoding {
        let longest_share = progress.longest_share().unwrap_or(1.0);
        let of_longest = |all: u32| (f64::from(all) * longest_share).round() as u32;
        Decoding {
            span_ms: self.decoding_span(progress).map(millis),
            output_tokens: progress.usage.output_tokens.map(of_longest),
        }
    }

    /// Usage also counts the tokens that a parser hid or held back. If there are such, decoding
    /// may have begun as early as the role came, and gone on until the finish.
    fn decoding_span(&self, progress: &Progress) -> Option<Duration> {
        let shown = progress.token_events;
        let span_shown = self.last_token?.saturating_sub(self.first_token?);
        let counted = progress.usage.output_tokens.unwrap_or(0);
        // Each choice's last token ends it, and has no text.
        if counted <= shown.saturating_add(progress.choices()) {
            return Some(span_shown);
        }
        let mut span = self.finished.max(self.last_token)?.saturating_sub(self.prefilled?);
        // Some servers send the role before the prefill. Where most tokens were shown, the rest
        // took no longer each than those did.
        if shown > counted / 2 && span_shown > ONE_BURST {
            span = span.min(span_shown * (counted - 1) / (shown - 1));
        }
        (span > ONE_BURST).then_some(span)
    }

    /// Gives this time to every event that has none yet.
    fn note_token_times(&mut self, progress: &Progress, now: Duration) {
        let others = progress.token_events_by_choice.get(1..).unwrap_or_default();
        let first = if others.is_empty() {
            progress.token_events
        } else {
            progress.token_events_by_choice[0]
        };
        self.token_times.resize(first as usize, now);
        self.other_choices_times.resize_with(others.len(), Vec::new);
        for (times, &events) in self.other_choices_times.iter_mut().zip(others) {
            times.resize(events as usize, now);
        }
    }
}

/// What is asked of a reply's stream.
struct Wanted {
    detailed: bool,
    most_events: u32,
    /// When the next token must have come. Other bytes, such as keep-alive comments, don't count.
    by: Instant,
}

fn failure(cause: impl Into<String>, message: impl ToString) -> RequestError {
    RequestError { cause: cause.into(), message: message.to_string() }
}

impl Target {
    pub async fn measure(&self, mut probe: Probe, clock: Clock) -> Measurement {
        if self.access.is_llama_cpp && probe.forced_tokens.is_some() {
            probe.body = with_plain_output(&probe.body);
        }
        let mut measurement = Measurement { sent: clock.now(), ..Measurement::default() };
        let mut watcher = ReplyWatcher::reading(probe.detailed);
        let forced_tokens = probe.forced_tokens;
        let detailed = probe.detailed;
        let most_events = forced_tokens.unwrap_or(0).saturating_add(MAX_EXTRA_EVENTS);
        let wanted =
            Wanted { detailed, most_events, by: Instant::now() + self.access.token_timeout };
        let outcome = match self.open(probe, &mut measurement).await {
            Ok(body) => self.follow(body, &mut watcher, &mut measurement, wanted, clock).await,
            Err(error) => Err(error),
        };
        let progress = watcher.progress();
        let reported = progress
            .fault
            .as_ref()
            .map(|fault| RequestError::reported(None, fault.message.clone()));
        if measurement.placement.worker.is_none() {
            measurement.placement = progress.placement.clone();
        }
        Measurement {
            end: if measurement.end.is_zero() { clock.now() } else { measurement.end },
            usage: progress.usage,
            decoding: measurement.decoding(progress),
            text: progress.text.clone(),
            error: reported.or(outcome.and_then(|()| judge(progress, forced_tokens)).err()),
            ..measurement
        }
    }

    /// The tokens that the server's chat template adds to a message.
    pub async fn template_tokens(&self) -> u32 {
        let body = forced_chat(
            Forced::with_usage(self.access.model.as_deref(), 1),
            std::iter::repeat("yes"),
            TEMPLATE_PROBE_WORDS,
        );
        let mut probe = Probe::forced(Api::Chat, body, 1);
        probe.headers.insert(header::UNRECORDED, HeaderValue::from_static("1"));
        let measured = self.measure(probe, Clock::start(1.0)).await;
        measured.usage.prompt_tokens.map_or(0, |tokens| tokens.saturating_sub(TEMPLATE_PROBE_WORDS))
    }

    fn silence(&self) -> RequestError {
        RequestError::timeout(self.access.token_timeout)
    }

    async fn open(
        &self,
        probe: Probe,
        measurement: &mut Measurement,
    ) -> Result<ReplyBody, RequestError> {
        let path = PathAndQuery::from_static(if probe.api == Api::Chat {
            "/v1/chat/completions"
        } else {
            "/v1/completions"
        });
        let Probe { mut headers, body, .. } = probe;
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(self.access.key.as_ref().map(|key| (AUTHORIZATION, key.bearer())));
        let address = &self.address;
        let method = &Method::POST;
        let call = Call { address, method, path: &path, headers: &headers, body: &body };
        let response = timeout(self.access.token_timeout, self.client.send(call))
            .await
            .map_err(|_| self.silence())?;
        let cause = |error: &SendError| {
            if matches!(error, SendError::Broken(_)) { "connection_broken" } else { UNREACHABLE }
        };
        let (head, body) = response.map_err(|error| failure(cause(&error), error))?.into_parts();

        measurement.placement.read_headers(&head.headers);
        if head.status.is_success() {
            return Ok(body);
        }
        let page =
            timeout(self.access.token_timeout, Limited::new(body, MAX_ERROR_BYTES).collect()).await;
        let message = page
            .ok()
            .and_then(Result::ok)
            .map(|page| fault_in(&page.to_bytes()).message)
            .filter(|text| !text.is_empty());
        Err(RequestError::reported(
            Some(head.status.as_u16()),
            message.unwrap_or_else(|| head.status.to_string()),
        ))
    }

    async fn follow(
        &self,
        mut body: ReplyBody,
        watcher: &mut ReplyWatcher,
        seen: &mut Measurement,
        mut wanted: Wanted,
        clock: Clock,
    ) -> Result<(), RequestError> {
        while !watcher.progress().stream_ended {
            let Some(frame) =
                timeout_at(wanted.by, body.frame()).await.map_err(|_| self.silence())?
            else {
                watcher.finish();
                return Ok(());
            };
            let now = clock.now();
            let Ok(bytes) =
                frame.map_err(|error| failure("cut_short", root_cause(&error)))?.into_data()
            else {
                continue;
            };
            let before = watcher.progress().token_events;
            watcher.feed(&bytes);
            if watcher.progress().phase >= Phase::Prefilled {
                seen.prefilled.get_or_insert(now);
            }
            if watcher.progress().generation_ended {
                seen.finished.get_or_insert(now);
            }
            let new_events = watcher.progress().token_events - before;
            if new_events > 0 {
                (seen.first_token, seen.last_token) = (seen.first_token.or(Some(now)), Some(now));
                if wanted.detailed {
                    seen.note_token_times(watcher.progress(), now);
                }
                wanted.by = Instant::now() + self.access.token_timeout;
            }
            if watcher.progress().token_events > wanted.most_events {
                return Err(failure("long_output", "the stream seems to have no end"));
            }
        }
        seen.end = clock.now();
        // Reading to the body's end lets the connection be used again.
        tokio::spawn(timeout(Duration::from_secs(1), async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
        Ok(())
    }
}

/// Neither a 200 nor a `[DONE]` proves success.
fn judge(progress: &Progress, forced_tokens: Option<u32>) -> Result<(), RequestError> {
    let generated = progress.usage.output_tokens;
    let forced_tokens = forced_tokens.map(|each| each.saturating_mul(progress.choices()));
    if progress.events == 0 {
        Err(failure("not_streamed", "the reply had no server-sent events"))
    } else if !(progress.stream_ended || progress.generation_ended && generated.is_some()) {
        Err(failure("cut_short", "the stream stopped before its last event"))
    } else if progress.aborted {
        Err(failure("aborted", "the engine aborted the request, as it does to pause or shut down"))
    } else if progress.token_events == 0 {
        Err(failure("no_token", "the stream had no token"))
    } else if let Some((generated, forced)) =
        generated.zip(forced_tokens).filter(|(generated, forced)| generated != forced)
    {
        let cause = if generated < forced { "short_output" } else { "long_output" };
        Err(failure(cause, format!("{generated} of {forced} forced tokens were generated")))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The TPOT of a reply of 51 tokens whose role, first token, last token and finish came at these
    /// milliseconds.
    fn tpot_ms(times: [u64; 4], token_events: u32) -> Option<f64> {
        let [prefilled, first_token, last_token, finished] =
            times.map(|ms| Some(Duration::from_millis(ms)));
        let usage = Usage { output_tokens: Some(51), ..Usage::default() };
        let measured =
            Measurement { prefilled, first_token, last_token, finished, ..Measurement::default() };
        let progress = Progress { token_events, usage, ..Progress::default() };
        measured.decoding(&progress).tpot_ms()
    }

    #[test]
    fn tokens_that_were_not_shown_are_timed_from_the_role_to_the_finish() {
        assert_eq!(tpot_ms([100, 1100, 1100, 1100], 1), Some(20.0));
        assert_eq!(tpot_ms([100, 900, 1100, 1100], 11), Some(20.0));
        assert_eq!(tpot_ms([100, 100, 100, 1100], 1), Some(20.0));
    }

    #[test]
    fn a_role_that_comes_before_the_prefill_does_not_count_where_most_tokens_are_shown() {
        assert_eq!(tpot_ms([0, 100, 1100, 1100], 50), Some(20.0));
        assert_eq!(tpot_ms([0, 500, 1500, 1500], 50), Some(20.0));
        assert_eq!(tpot_ms([0, 500, 1460, 1500], 49), Some(20.0));
    }

    #[test]
    fn a_reply_that_comes_in_one_burst_has_no_tpot() {
        assert_eq!(tpot_ms([1100, 1100, 1100, 1100], 1), None);
        assert_eq!(tpot_ms([1100, 1100, 1101, 1101], 2), None);
    }
}
