//! The Redis stream that all replicas add to and read. It keeps history for those that come later.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamRangeReply, StreamReadReply};
use redis::{AsyncConnectionConfig, RedisResult};

use crate::proxy::settings::RedisUrl;
use crate::routing::StateDelta;

const KEY: &str = "warmlane:facts";
const RECORD_KEY: &str = "warmlane:record-key";
/// An entry's delta is in a field that names its format, and this one goes beside it.
const RESPONSES: &str = "responses";
/// A stream that no replica adds to is dropped after this long.
const KEPT_SECONDS: u64 = 24 * 3600;
const TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_READ_MS: u64 = 1000;
const ENTRIES_A_READ: usize = 256;

/// Where an entry is in the stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64, u64);

impl Position {
    fn of(entry: &StreamId) -> Self {
        let (millis, count) = entry.id.split_once('-').unwrap_or_default();
        Self(millis.parse().unwrap_or(0), count.parse().unwrap_or(0))
    }
}

/// A delta and the stored responses that go with it, as bytes.
#[derive(Debug)]
pub(super) struct Entry {
    pub delta: Vec<u8>,
    pub responses: Vec<u8>,
}

impl Entry {
    /// `None` if it is in another release's format.
    fn of(entry: &StreamId) -> Option<Self> {
        Some(Self { delta: entry.get(StateDelta::FORMAT)?, responses: entry.get(RESPONSES)? })
    }
}

pub(super) struct Stream(MultiplexedConnection);

impl Stream {
    pub async fn connect(url: &RedisUrl) -> RedisResult<Self> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        url.0.get_multiplexed_async_connection_with_config(&config).await.map(Self)
    }

    /// Adds an entry, and drops the oldest down to about `most_entries`.
    pub async fn add(&mut self, entry: &Entry, most_entries: usize) -> RedisResult<()> {
        let mut commands = redis::pipe();
        let fields = (StateDelta::FORMAT, &entry.delta[..], RESPONSES, &entry.responses[..]);
        commands.cmd("XADD").arg((KEY, "MAXLEN", "~", most_entries, "*")).arg(fields);
        commands.cmd("EXPIRE").arg((KEY, KEPT_SECONDS)).exec_async(&mut self.0).await
    }

    /// The key for recordings: the one that Redis has, or else the one offered.
    pub async fn agree_on_key(&mut self, offered: [u8; 16]) -> RedisResult<[u8; 16]> {
        let mut commands = redis::pipe();
        commands.cmd("SET").arg((RECORD_KEY, &offered[..], "NX")).ignore();
        commands.cmd("EXPIRE").arg((RECORD_KEY, KEPT_SECONDS)).ignore();
        let (kept,): (Vec<u8>,) =
            commands.cmd("GET").arg(RECORD_KEY).query_async(&mut self.0).await?;
        Ok(kept.try_into().unwrap_or(offered))
    }

    pub async fn end(&mut self) -> RedisResult<Position> {
        let mut command = redis::cmd("XREVRANGE");
        let last: StreamRangeReply =
            command.arg((KEY, "+", "-", "COUNT", 1)).query_async(&mut self.0).await?;
        Ok(last.ids.first().map(Position::of).unwrap_or_default())
    }

    /// The next entries, or none if none comes soon.
    pub async fn read_after(
        &mut self,
        after: Position,
    ) -> RedisResult<Vec<(Position, Option<Entry>)>> {
        let mut command = redis::cmd("XREAD");
        command.arg(("COUNT", ENTRIES_A_READ, "BLOCK", LONGEST_READ_MS, "STREAMS", KEY));
        let reply: Option<StreamReadReply> =
            command.arg(format!("{}-{}", after.0, after.1)).query_async(&mut self.0).await?;
        let entries = reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids);
        Ok(entries.map(|entry| (Position::of(&entry), Entry::of(&entry))).collect())
    }
}
