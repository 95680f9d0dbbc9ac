//! Reads what `serve --access-log` wrote.

use std::fs::File;
use std::io::{BufRead, Read};
use std::path::Path;

use indexmap::IndexSet;
use serde::Deserialize;

use crate::prefix::hash_bytes;
use crate::run::FileError;
use crate::trace::decode;

/// No line of ours comes near it.
const MOST_LINE_BYTES: u64 = 1 << 20;
const MOST_TENANTS: usize = 1000;

/// A line with any other word is unreadable, so that it doesn't pass for a loss.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Ok,
    ClientError,
    Refused,
    WorkerError,
    Unreachable,
    Timeout,
    Abandoned,
}

#[derive(Deserialize)]
struct Line {
    time: String,
    request_id: String,
    outcome: Outcome,
    e2e_ms: f64,
    session: Option<String>,
    tenant: Option<String>,
    status: Option<u16>,
    ttft_ms: Option<f64>,
    prompt_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    output_tokens: Option<u32>,
    estimated_prompt_tokens: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Served,
    /// It failed, was shed or was given up on. A bad request is none of those.
    Lost,
    BadRequest,
}

#[derive(Debug)]
pub(super) struct Request {
    pub session: u64,
    /// Its index in the log's list.
    pub tenant: Option<usize>,
    pub end: End,
    pub arrived_s: f64,
    pub ttft_ms: Option<f64>,
    pub e2e_ms: f64,
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}

#[derive(Debug, Default)]
pub(crate) struct AccessLog {
    pub(super) name: String,
    /// Each session's are together.
    pub(super) requests: Vec<Request>,
    pub(super) tenants: IndexSet<String>,
    pub(super) unreadable_lines: usize,
}

impl AccessLog {
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let unreadable = |error| FileError::new(path, error);
        let mut text = File::open(path).and_then(decode).map_err(unreadable)?;
        let mut log = Self { name: path.display().to_string(), ..Self::default() };
        let mut bytes = Vec::new();
        while (&mut text).take(MOST_LINE_BYTES).read_until(b'\n', &mut bytes).map_err(unreadable)?
            > 0
        {
            let is_read =
                serde_json::from_slice(&bytes).ok().and_then(|line| log.add(line)).is_some();
            log.unreadable_lines += usize::from(!is_read && !bytes.trim_ascii().is_empty());
            bytes.clear();
        }
        if log.tenants.len() > MOST_TENANTS {
            return Err(FileError::new(path, format!("it has over {MOST_TENANTS} tenants")));
        }
        if log.requests.is_empty() {
            let cause = "it has no access log's line for a request with a prompt: give a file of \
                `serve --access-log`, or a folder that compare or replay wrote";
            return Err(FileError::new(path, cause));
        }
        log.requests.sort_by_key(|request| request.session);
        Ok(log)
    }

    /// `None` if no router could have written it.
    fn add(&mut self, line: Line) -> Option<()> {
        let ended: jiff::Timestamp = line.time.parse().ok()?;
        let is_a_time = |ms: &f64| (0.0..1e12).contains(ms);
        (is_a_time(&line.e2e_ms) && line.ttft_ms.iter().all(is_a_time)).then_some(())?;
        let end = match (line.outcome, line.status) {
            (Outcome::Ok, _) => End::Served,
            (_, Some(429)) => End::Lost,
            // A stream that was kept alive has had its 200 before it is shed.
            (Outcome::ClientError, Some(..500)) | (Outcome::Refused, Some(400..500)) => {
                End::BadRequest
            }
            _ => End::Lost,
        };
        let prompt_tokens = line.prompt_tokens.or(line.estimated_prompt_tokens);
        // A request may be shed, or its key refused, before its body is read.
        let is_turned_away = end == End::Lost || line.status == Some(401);
        if prompt_tokens > Some(0) || prompt_tokens.is_none() && is_turned_away {
            self.requests.push(Request {
                session: hash_bytes(0, line.session.unwrap_or(line.request_id).as_bytes()),
                tenant: line.tenant.map(|name| self.tenants.insert_full(name).0),
                end,
                arrived_s: ended.as_duration().as_secs_f64() - line.e2e_ms / 1e3,
                ttft_ms: line.ttft_ms,
                e2e_ms: line.e2e_ms,
                prompt_tokens,
                cached_tokens: line.cached_tokens,
                output_tokens: line.output_tokens,
            });
        }
        Some(())
    }

    pub(super) fn tenant_of(&self, request: &Request) -> Option<&str> {
        Some(&self.tenants[request.tenant?])
    }
}
