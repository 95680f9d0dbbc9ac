//! One HTTP/1.1 connection to a server, driven by the task that wants the reply.
//!
//! hyper's client would add a task, two channels and 26 KB of buffers to each open stream, and a
//! router holds thousands. This keeps no buffer between reads.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use http::{Method, Response};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Call;
use super::framing::{keeps_alive, malformed, parse_head};

const READ_BYTES: usize = 16 << 10;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub(super) struct Connection(pub Box<dyn Socket>);

/// How a reply begins.
pub(super) struct Opening {
    pub head: Response<()>,
    /// What came after the head, still framed.
    pub rest: Vec<u8>,
    pub is_reusable: bool,
}

#[derive(Debug)]
pub(super) struct NoReply {
    pub cause: io::Error,
    /// Some bytes came, so the server did get the request.
    pub had_begun: bool,
}

pub(super) fn closed_early() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed before the reply was whole")
}

fn request_head(call: &Call<'_>) -> Vec<u8> {
    let mut head = Vec::with_capacity(512);
    let mut add = |parts: &[&[u8]]| parts.iter().for_each(|part| head.extend_from_slice(part));
    let method = call.method.as_str();
    let base = call.address.base_path();
    let path = call.path.as_str();
    add(&[method.as_bytes(), b" ", base.as_bytes(), path.as_bytes(), b" HTTP/1.1\r\n"]);
    add(&[b"host: ", call.address.host_header().as_bytes(), b"\r\n"]);
    for (name, value) in call.headers {
        add(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
    }
    if call.method == Method::POST || !call.body.is_empty() {
        let mut digits = itoa::Buffer::new();
        add(&[b"content-length: ", digits.format(call.body.len()).as_bytes(), b"\r\n"]);
    }
    add(&[b"\r\n"]);
    head
}

impl Connection {
    /// Gives `take` the next bytes, which are none once the server has closed.
    pub fn poll_read<T>(
        &mut self,
        context: &mut Context<'_>,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Poll<io::Result<T>> {
        let mut room = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut room);
        ready!(Pin::new(&mut self.0).poll_read(context, &mut buffer))?;
        Poll::Ready(Ok(take(buffer.filled())))
    }

    /// False if the server has closed it, or has sent something unasked.
    pub fn is_quiet(&mut self) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        Pin::new(&mut self.0).poll_read(&mut context, &mut ReadBuf::new(&mut [0])).is_pending()
    }

    /// Sends a request and waits for its reply's head. A server may refuse a request before it has
    /// read it all, and then stop reading or close, so this listens while it writes.
    pub async fn exchange(&mut self, call: &Call<'_>) -> Result<Opening, NoReply> {
        let head = request_head(call);
        let mut unsent = Buf::chain(&head[..], &call.body[..]);
        let mut written = None;
        let mut received = Vec::new();
        let mut reply = None;
        let mut had_begun = false;
        let head = poll_fn(|context| {
            if written.is_none()
                && let Poll::Ready(outcome) = self.poll_write(context, &mut unsent)
            {
                written = Some(outcome.is_ok());
            }
            if reply.is_none() {
                reply = Some(ready!(self.poll_head(context, &mut received, &mut had_begun))?);
            }
            let head = reply.take_if(|head| written.is_some() || !head.status().is_success());
            head.map_or(Poll::Pending, |head| Poll::Ready(io::Result::Ok(head)))
        })
        .await;
        let head = head.map_err(|cause| NoReply { cause, had_begun })?;
        Ok(Opening {
            is_reusable: written == Some(true) && keeps_alive(&head),
            head,
            rest: received,
        })
    }

    fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        unsent: &mut impl Buf,
    ) -> Poll<io::Result<()>> {
        while unsent.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 2];
            let count = unsent.chunks_vectored(&mut slices);
            match ready!(Pin::new(&mut self.0).poll_write_vectored(context, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => unsent.advance(written),
            }
        }
        Pin::new(&mut self.0).poll_flush(context)
    }

    /// Passes over interim replies, and leaves in `received` what follows the head.
    fn poll_head(
        &mut self,
        context: &mut Context<'_>,
        received: &mut Vec<u8>,
        had_begun: &mut bool,
    ) -> Poll<io::Result<Response<()>>> {
        loop {
            let keep = |bytes: &[u8]| {
                received.extend_from_slice(bytes);
                bytes.len()
            };
            if ready!(self.poll_read(context, keep))? == 0 {
                return Poll::Ready(Err(closed_early()));
            }
            *had_begun = true;
            while let Some((head, length)) = parse_head(received)? {
                received.drain(..length);
                match head.status().as_u16() {
                    101 => return Poll::Ready(Err(malformed("the server switched protocols"))),
                    100..200 => {}
                    _ => return Poll::Ready(Ok(head)),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use http::HeaderMap;
    use http::uri::PathAndQuery;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;

    /// The server has answered already, and takes at most 1,000 bytes without reading.
    async fn exchange(body: &[u8], answer: &str) -> (Opening, Connection, DuplexStream) {
        let (ours, mut server) = tokio::io::duplex(1000);
        server.write_all(answer.as_bytes()).await.unwrap();
        let call = Call {
            address: &"http://worker:1/llm".parse().unwrap(),
            method: &Method::POST,
            path: &PathAndQuery::from_static("/x?y"),
            headers: &HeaderMap::from_iter([(http::header::ACCEPT, 7.into())]),
            body: &Bytes::copy_from_slice(body),
        };
        let mut connection = Connection(Box::new(ours));
        (connection.exchange(&call).await.unwrap(), connection, server)
    }

    #[tokio::test]
    async fn a_request_is_framed_and_interim_replies_are_passed_over() {
        let answer = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\n\r\nrest";
        let (opening, connection, mut server) = exchange(b"hi", answer).await;
        assert_eq!((opening.head.status().as_u16(), &opening.rest[..]), (201, &b"rest"[..]));
        drop(connection);
        let mut sent = String::new();
        server.read_to_string(&mut sent).await.unwrap();
        let head = "POST /llm/x?y HTTP/1.1\r\nhost: worker:1\r\naccept: 7\r\ncontent-length: 2";
        assert_eq!(sent, format!("{head}\r\n\r\nhi"));
    }

    #[tokio::test]
    async fn a_refusal_is_heard_from_a_server_that_has_stopped_reading() {
        let (opening, ..) = exchange(&[0; 5000], "HTTP/1.1 413 Too Large\r\n\r\n").await;
        assert_eq!((opening.head.status().as_u16(), opening.is_reusable), (413, false));
    }

    #[tokio::test]
    async fn a_connection_is_not_quiet_once_the_server_speaks_unasked_or_closes() {
        let (opening, mut connection, mut server) = exchange(b"", "HTTP/1.1 204 OK\r\n\r\n").await;
        assert!(opening.is_reusable && connection.is_quiet());
        server.write_all(b"H").await.unwrap();
        assert!(!connection.is_quiet());
        drop(server);
        assert!(!connection.is_quiet());
    }
}
