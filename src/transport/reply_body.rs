//! A reply's body, read from its connection only when it is polled.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};

use super::connection::{Connection, closed_early};
use super::framing::{Framing, malformed};
use super::pool::Idle;

/// Its end frees the connection, and dropping it sooner closes that.
pub(crate) struct ReplyBody {
    connection: Option<Connection>,
    /// Where the connection goes afterwards, if it can be used again.
    idle: Option<Arc<Idle>>,
    framing: Framing,
    decoded: Vec<u8>,
}

impl ReplyBody {
    /// `start` is what came with the head.
    pub(super) fn new(
        connection: Connection,
        idle: Option<Arc<Idle>>,
        mut framing: Framing,
        start: &[u8],
    ) -> Self {
        let mut decoded = Vec::new();
        let has_excess = !framing.decode(start, &mut decoded).is_empty();
        let mut body = Self { connection: Some(connection), idle, framing, decoded };
        body.free_if_ended(has_excess);
        body
    }

    fn free_if_ended(&mut self, has_excess: bool) {
        if let Some(connection) = self.connection.take_if(|_| self.framing == Framing::Ended)
            && let Some(idle) = self.idle.take()
            && !has_excess
        {
            idle.keep(connection);
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = self.get_mut();
        while body.decoded.is_empty() {
            if body.framing == Framing::Malformed {
                return Poll::Ready(Some(Err(malformed("the reply's chunks are malformed"))));
            }
            let Some(connection) = &mut body.connection else { return Poll::Ready(None) };
            let decode = |bytes: &[u8]| {
                (!bytes.is_empty())
                    .then(|| !body.framing.decode(bytes, &mut body.decoded).is_empty())
            };
            match ready!(connection.poll_read(context, decode))? {
                Some(has_excess) => body.free_if_ended(has_excess),
                None if body.framing == Framing::UntilClosed => body.connection = None,
                None => return Poll::Ready(Some(Err(closed_early()))),
            }
        }
        Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut body.decoded).into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.framing == Framing::Ended && self.decoded.is_empty()
    }
}
